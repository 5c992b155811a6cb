"""Moving tokens to their experts and back: `permute`, `combine` and `gate_backward`, each with its PyTorch reference.

Both moves are gathers, so no two threads write to one place and every run gives the same bits. An index that names no
row of the source stands for a row of zeros. Matrices are plain or in 1x128 blocks, and none may overlap another.
"""

from __future__ import annotations

import torch

from fp8.formats import BLOCK_SIZE, SMALLEST_SCALE_EXPONENT, Block
from fp8.kernels import reference
from fp8.kernels.operands import Fields, ProducerOperands
from fp8.kernels.operators import operator
from fp8.qtensor import QTensor

_STRIPE_ELEMENTS = 1 << 20  # the references work on this many values at a time, in FP32


def _stripes(rows: int, columns: int) -> list[slice]:
    height = max(1, _STRIPE_ELEMENTS // columns)
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def reference_permute(source: QTensor, rows: torch.Tensor, target: QTensor) -> None:
    """`permute` in plain PyTorch."""
    found = (rows >= 0) & (rows < source.rows)
    rows = rows * found
    size = source.data.element_size()
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[size]
    target.data.view(as_integers).copy_(source.data.view(as_integers).index_select(0, rows) * found[:, None])
    if source.scale is not None and target.scale is not None:
        target.scale.copy_(torch.where(found[:, None], source.scale[rows], 2.0**SMALLEST_SCALE_EXPONENT))


def _hadamard(values: torch.Tensor, width: int) -> torch.Tensor:
    """Sums and differences of values 1, 2, 4 ... places apart, in that order."""
    distance = 1
    while distance < width:
        low, high = values.unflatten(1, (-1, 2, distance)).unbind(2)
        values = torch.stack([low + high, low - high], 2).flatten(1)
        distance *= 2
    return values


def reference_combine(
    source: QTensor,
    places: torch.Tensor | None,
    weights: torch.Tensor | None,
    target: QTensor,
    hadamard: int = 1,
    multiplier: float = 1.0,
) -> None:
    """`combine` in plain PyTorch."""
    if places is None:
        places = torch.arange(target.rows, dtype=torch.int32, device=target.device)[:, None]
    for stripe in _stripes(target.rows, target.columns):
        total = torch.zeros(stripe.stop - stripe.start, target.columns, dtype=torch.float32, device=target.device)
        values = torch.empty_like(total)
        scale = None if source.scale is None else source.scale.new_empty(len(total), source.scale.shape[1])
        picked = QTensor(source.data.new_empty(total.shape), scale)
        for index, rows in enumerate(places[stripe].unbind(1)):
            reference_permute(source, rows, picked)
            reference.cast(picked, QTensor(values))
            if weights is not None:
                values *= weights[stripe, index, None]
            total = torch.where(((rows >= 0) & (rows < source.rows))[:, None], total + values, total)
        reference.cast(QTensor(_hadamard(total, hadamard) * multiplier), target.slice_rows(stripe.start, stripe.stop))


def reference_gate_backward(grad: torch.Tensor, values: torch.Tensor, gates: torch.Tensor, out: torch.Tensor) -> None:
    """`gate_backward` in plain PyTorch."""
    for stripe in _stripes(*grad.shape):
        out[stripe] = (grad[stripe].float() * values[stripe].float()).sum(1)
        for matrix in (grad, values):
            matrix[stripe] = matrix[stripe].float() * gates[stripe, None]


def _indices(call: ProducerOperands, indices: torch.Tensor, name: str, dimensions: int) -> int:
    fits = indices.dim() == dimensions and indices.shape[0] == call.rows and indices.is_contiguous()
    if indices.dtype is not torch.int32 or not fits:
        raise ValueError(
            f"{name} must be adjacent int32 in {dimensions} dimensions, the first of {call.rows}, "
            f"but are {indices.dtype} {tuple(indices.shape)}"
        )
    return call.address(indices, name, 4)


def _start(source: QTensor, target: QTensor) -> ProducerOperands:
    for name, matrix in (("source", source), ("target", target)):
        if matrix.scale is not None and matrix.block is not Block.TILE:
            raise ValueError(f"{name} must be plain or in {Block.TILE.value} blocks")
    call = ProducerOperands(target.data, "target")
    call.idle |= not source.rows  # which leaves nothing to read
    return call


def _source(call: ProducerOperands, source: QTensor) -> Fields:
    call.resize(source.rows, call.columns)
    return call.matrix(source, "source")


@operator("target")
def permute(source: QTensor, rows: torch.Tensor, target: QTensor) -> None:
    """target[r] = source[rows[r]], with its bytes and scales as they are."""
    call = _start(source, target)
    if source.data.dtype is not target.data.dtype or (source.scale is None) != (target.scale is None):
        raise ValueError("source and target must have one format, and both have scales or neither")
    fields = _indices(call, rows, "rows", 1), call.matrix(target, "target", written=True)
    if not call.launch("permute", _source(call, source), *fields):
        reference_permute(source, rows, target)
    elif not source.rows:
        target.zero_()


@operator("target")
def combine(
    source: QTensor,
    places: torch.Tensor | None,
    weights: torch.Tensor | None,
    target: QTensor,
    hadamard: int = 1,
    multiplier: float = 1.0,
) -> None:
    """target[t] = H(sum of weights[t, j] * source[places[t, j]]) * multiplier, added in order in FP32, rounded once.

    Without `places`, row t comes from row t. H is the Hadamard transform, with entries 1 and -1, of each run of
    `hadamard` columns. Applied twice it multiplies by that width.
    """
    call = _start(source, target)
    if not 1 <= hadamard <= BLOCK_SIZE or hadamard & (hadamard - 1) or call.columns % hadamard:
        raise ValueError(f"hadamard must be a power of two up to {BLOCK_SIZE} that divides {call.columns}: {hadamard}")
    if places is None and source.rows != target.rows:
        raise ValueError(f"without places the source must have {target.rows} rows, but it has {source.rows}")
    address = 0 if places is None else _indices(call, places, "places", 2)
    count = 1 if places is None else places.shape[1]
    terms = address, call.table(weights, "weights", call.rows, count), count
    written = call.target(target, "target")
    if not call.launch("combine", _source(call, source), *terms, written, hadamard, float(multiplier)):
        reference_combine(source, places, weights, target, hadamard, multiplier)
    elif not source.rows:
        target.zero_()


@operator("grad", "values", "out")
def gate_backward(grad: torch.Tensor, values: torch.Tensor, gates: torch.Tensor, out: torch.Tensor) -> None:
    """For y = gates[:, None] * values, whose gradient is `grad`: write the gates' gradient, in FP32, to `out`.

    `grad` then becomes the gradient of `values`, and `values` becomes y. The order of a row's additions is left open.
    """
    call = ProducerOperands(grad, "grad")
    matrices = call.plain(grad, "grad", written=True), call.plain(values, "values", written=True)
    vectors = call.table(gates, "gates", call.rows), call.table(out, "out", call.rows)
    if not call.launch("gate_backward", *matrices, *vectors):
        reference_gate_backward(grad, values, gates, out)
    elif not call.columns:
        out.zero_()
