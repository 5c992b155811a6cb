"""A call of each kernel, in each form that training uses."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from fp8 import kernels
from fp8.formats import BF16, E4M3, E5M2, FP16, FP32, INT8, Block, Format
from fp8.kernels import AdamState, AdamStep, Noise, reference
from fp8.kernels.cross_entropy import cross_entropy, reference_cross_entropy
from fp8.kernels.multi_tensor import adamw_alone
from fp8.qtensor import QTensor
from fp8.selftest.expert_cases import EXPERT_CASES
from fp8.selftest.fp4_cases import FP4_CASES
from fp8.selftest.harness import Arguments, Case, CaseOperands
from fp8.selftest.producer_cases import PRODUCER_CASES


def _cast(name: str, arguments: Callable[[CaseOperands], Arguments]) -> Case:
    return Case(f"cast {name}", kernels.cast, reference.cast, arguments)


def _accumulate(fmt: Format, make: CaseOperands) -> Arguments:
    return make.matrix(fmt, passes=2), make.matrix(BF16), Noise(1) if fmt.scaled else None


def _reduce(make: CaseOperands) -> Arguments:
    parts = [make.matrix(E4M3).tensors() for _ in range(2)]
    data = torch.stack([data.view(torch.uint8) for data, _ in parts]).view(E4M3.dtype)
    return QTensor(data, torch.stack([scale for _, scale in parts])), make.matrix(E4M3), 0.5


def _adamw(weight: Format, master: Format | None, grad: Format, m: Format, v: Format, make: CaseOperands) -> Arguments:
    values = make.values(make.rows, make.columns)
    if master is INT8:
        fine = make.counted(QTensor(make.values(make.rows, make.columns).mul_(4).to(torch.int8)), 2)
    else:
        fine = None if master is None else make.counted(make.stored(values, master), 2)
    reread = master in (None, INT8) or not weight.scaled
    stored = make.counted(make.stored(values, weight, Block.TILE if weight is INT8 else Block.SQUARE), 1 + reread)
    second = make.counted(make.stored(make.values(make.rows, make.columns).abs_(), v), 2)
    step = AdamStep(lr=0.25, beta1=0.5, beta2=0.75, eps=0.125, weight_decay=0.5)  # large, so that everything moves
    return stored, fine, make.matrix(grad), make.matrix(m, passes=2), second, step, make.floats(1, 0.5, 2, 2), Noise(2)


def _adamw_many(adamw: Callable[..., None], matrices: Arguments, step: AdamStep, factors: torch.Tensor) -> None:
    states = [AdamState(w, master, g, m, v, row) for row, (w, master, g, m, v) in enumerate(matrices)]
    adamw(states, step, factors.view(-1, 4), [3, 4, 5])


def _adamw_each(states: list[AdamState], step: AdamStep, factors: torch.Tensor, keys: list[int]) -> None:
    for state, key in zip(states, keys, strict=True):
        adamw_alone(reference.adamw, state, step, factors, key)


def _adamw_table(make: CaseOperands) -> Arguments:
    """Two matrices that share a launch, and one under a single scale, whose state is read twice."""
    *calls, (weight, *rest) = (_adamw(*_STATES[level], make) for level in ("O2", "O4", "O2"))
    for part in rest[:4]:
        make.counted(part)
    whole = make.stored(make.values(weight.rows, weight.columns), E4M3, Block.TENSOR)
    return [*(call[:5] for call in calls), (whole, *rest[:4])], rest[4], make.floats(*[1, 0.5, 2, 2] * 3)


def _row_squares_each(sources: list[QTensor], out: torch.Tensor) -> None:
    for source, part in zip(sources, out.chunk(len(sources)), strict=True):
        reference.row_squares(source, part)


def _multiply_each(targets: list[torch.Tensor], factor: torch.Tensor) -> None:
    for target in targets:
        reference.multiply(QTensor(target), factor)


def _cross_entropy(make: CaseOperands) -> Arguments:
    """The last three columns are padding."""
    words = make.columns - 3
    labels = torch.arange(make.rows, device=make.device) * 7 % words
    return make.matrix(BF16, passes=2).data, labels, 0, words, make.values(make.rows), make.values(make.rows)


_STATES = {
    "O0": (BF16, FP32, FP32, FP32, FP32),
    "O2": (E4M3, FP16, E4M3, E4M3, FP16),
    "O4": (E4M3, INT8, E4M3, E4M3, E4M3),
    "O4 without the residual": (E4M3, None, E4M3, E4M3, E4M3),
    "O3, embeddings": (INT8, FP16, BF16, E4M3, FP16),
    "O4, embeddings": (INT8, INT8, BF16, E4M3, E4M3),
    "O4 without the residual, embeddings": (INT8, None, BF16, E4M3, E4M3),
}
CASES = (
    _cast("bf16 to e4m3 tiles", lambda make: (make.matrix(BF16), make.matrix(E4M3))),
    _cast(
        "bf16 to e4m3 tiles, both layouts",
        lambda make: (make.matrix(BF16), make.operand(E4M3), make.operand(E4M3, transposed=True)),
    ),
    _cast(
        "bf16 to an e5m2 tensor, both layouts",
        lambda make: (
            make.matrix(BF16),
            make.matrix(E5M2, Block.TENSOR),
            make.matrix(E5M2, Block.TENSOR, transposed=True),
            make.floats(0),
        ),
    ),
    _cast("bf16 to e4m3 squares", lambda make: (make.matrix(BF16), make.matrix(E4M3, Block.SQUARE))),
    _cast("bf16 to int8 tiles", lambda make: (make.matrix(BF16), make.matrix(INT8))),
    _cast("int8 tiles to bf16", lambda make: (make.matrix(INT8), make.matrix(BF16))),
    _cast("e4m3 tiles to bf16", lambda make: (make.matrix(E4M3), make.matrix(BF16))),
    _cast("e4m3 tiles to their transpose", lambda make: (make.matrix(E4M3), None, make.operand(E4M3, transposed=True))),
    Case("amax", kernels.amax, reference.amax, lambda make: (make.matrix(BF16), make.floats(0))),
    Case(
        "transpose",
        kernels.transpose,
        reference.transpose,
        lambda make: (make.matrix(E4M3, Block.TENSOR).data, make.matrix(E4M3, Block.TENSOR, transposed=True).data),
    ),
    *(
        Case(f"accumulate in {to.name}", kernels.accumulate, reference.accumulate, functools.partial(_accumulate, to))
        for to in (E4M3, FP32)
    ),
    Case("reduce", kernels.reduce, reference.reduce, _reduce),
    Case(
        "row_squares",
        kernels.row_squares,
        reference.row_squares,
        lambda make: (make.matrix(E4M3), make.counted(make.values(make.rows))),
        exact=False,
    ),
    *(
        Case(f"adamw at {level}", kernels.adamw, reference.adamw, functools.partial(_adamw, *formats))
        for level, formats in _STATES.items()
    ),
    Case(
        "adamw_many",
        functools.partial(_adamw_many, kernels.adamw_many),
        functools.partial(_adamw_many, _adamw_each),
        _adamw_table,
    ),
    Case(
        "row_squares_many",
        kernels.row_squares_many,
        _row_squares_each,
        lambda make: ([make.matrix(E4M3), make.matrix(BF16)], make.counted(make.values(2 * make.rows))),
        exact=False,
    ),
    Case(
        "multiply_many",
        kernels.multiply_many,
        _multiply_each,
        lambda make: ([make.matrix(fmt, passes=2).data for fmt in (FP32, BF16)], make.floats(0.3)),
    ),
    Case("cross_entropy", cross_entropy, reference_cross_entropy, _cross_entropy, exact=False),
    *PRODUCER_CASES,
    *FP4_CASES,
    *EXPERT_CASES,
)
