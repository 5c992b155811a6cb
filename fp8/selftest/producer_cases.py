"""The fused producers' cases, as a layer calls them. Each call takes the kernels' module or the reference's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8.formats import BF16, BLOCK_SIZE, E4M3, Block, Format
from fp8.kernels import Noise, producer_reference, producers
from fp8.kernels.arguments import GATED, Dropout, Norm, Outputs, Rotation
from fp8.qtensor import QTensor
from fp8.selftest.harness import Arguments, Case, CaseOperands

_DROPOUT = Dropout(0.1, Noise(6))
_GROUP = 3 * BLOCK_SIZE  # a query, a key and a value of 128 channels


def _plain(make: CaseOperands, width: int | None = None) -> torch.Tensor:
    return make.counted(make.values(make.rows, width or make.columns).bfloat16())


def _vector(make: CaseOperands, parts: int = 1) -> torch.Tensor:
    return make.values(parts * make.columns).bfloat16()


def _operands(make: CaseOperands, width: int | None = None, summed: bool = False) -> Arguments:
    """Both layouts with column-major scales, and the column sums."""
    width = width or make.columns
    tiles = (make.stored(make.values(*shape), E4M3) for shape in ((make.rows, width), (width, make.rows)))
    laid_out = [make.counted(QTensor(t.data, t.tensors()[1].t().contiguous().t())) for t in tiles]
    return *laid_out, make.counted(make.values(-(-make.rows // BLOCK_SIZE), width)) if summed else None


def _out(target: QTensor, transposed: QTensor, sums: torch.Tensor | None) -> Outputs:
    return Outputs(target, transposed, sums=sums)


def _norm(make: CaseOperands) -> Arguments:
    return _vector(make), _vector(make), make.values(make.rows, 2).abs_().add_(0.5)


def _as_norm(gain: torch.Tensor, bias: torch.Tensor | None, statistics: torch.Tensor) -> Norm:
    return Norm(gain, bias, statistics, 1e-5, centred=bias is not None)


def _recast(ops: Any, source: QTensor, *out: Any) -> None:
    ops.recast(source, _out(*out), _DROPOUT)


def _rescale(ops: Any, source: QTensor, bound: torch.Tensor, target: QTensor, transposed: QTensor) -> None:
    ops.recast(source, Outputs(target, transposed, bound=bound))


def _rescaled(make: CaseOperands) -> Arguments:
    outputs = make.matrix(E4M3, Block.TENSOR), make.matrix(E4M3, Block.TENSOR, transposed=True)
    return make.matrix(E4M3), make.floats(30.0), *outputs


def _guard(ops: Any, source: QTensor, bound: torch.Tensor, guard: torch.Tensor, *out: QTensor) -> None:
    ops.recast(source, Outputs(out[0], out[1], bound=bound, guard=guard))


def _guarded(headroom: float, make: CaseOperands) -> Arguments:
    """A bound that is `headroom` times the amax."""
    source = make.matrix(BF16)
    outputs = make.matrix(E4M3, Block.TENSOR), make.matrix(E4M3, Block.TENSOR, transposed=True)
    return source, headroom * source.data.abs().amax().float(), make.floats(0, 0, 0), *outputs


def _activation(kind: str, backward: bool, fmt: Format, make: CaseOperands) -> Arguments:
    gated = kind in GATED
    inputs = make.matrix(fmt), make.matrix(fmt) if gated else None, None if gated or fmt.scaled else _vector(make)
    if not backward:
        return kind, inputs, _operands(make)
    return kind, (*inputs, _plain(make)), _operands(make, (1 + gated) * make.columns, summed=not gated)


def _activate(ops: Any, kind: str, inputs: Arguments, out: Arguments) -> None:
    (ops.activate if len(inputs) == 3 else ops.activate_backward)(kind, *inputs, _out(*out))


def _add_norm(ops: Any, x: Any, addend: Any, bias: Any, total: Any, norm: Any, target: Any, saved: Any) -> None:
    ops.add_norm(x, addend, bias, None, total, _as_norm(*norm), target, saved=saved)


def _added(make: CaseOperands, *, layer_norm: bool) -> Arguments:
    gain, shift, statistics = _norm(make)
    bias, shift, saved = (_vector(make), shift, None) if layer_norm else (None, None, make.matrix(E4M3))
    return _plain(make), _plain(make), bias, _plain(make), (gain, shift, statistics), make.operand(E4M3), saved


def _normed(make: CaseOperands) -> Arguments:
    return _plain(make), None, None, None, _norm(make), make.operand(E4M3), make.matrix(E4M3)


def _renormalize(ops: Any, source: QTensor, norm: Any, transposed: QTensor) -> None:
    ops.renormalize(source, _as_norm(*norm), Outputs(transposed=transposed))


def _norm_backward(ops: Any, grad: Any, source: Any, norm: Any, residual: Any, total: Any, sums: Any, out: Any) -> None:
    ops.norm_backward(grad, source, _as_norm(*norm), residual, total, sums, None, out)


def _norm_gradient(fmt: Format, make: CaseOperands) -> Arguments:
    sums = make.counted(make.values(3, max(1, min(256, make.rows // 16)), make.columns))
    return _plain(make), make.matrix(fmt), _norm(make), _plain(make), _plain(make), sums, make.operand(E4M3)


def _heads(make: CaseOperands) -> Arguments:
    groups = max(1, make.columns // _GROUP)
    heads = [_plain(make, groups * BLOCK_SIZE).view(make.rows, 1, groups, BLOCK_SIZE) for _ in range(3)]
    angles = make.values(make.rows, BLOCK_SIZE // 2)
    return *heads, make.counted(angles.cos()), make.counted(angles.sin())


def _packed_width(make: CaseOperands) -> int:
    return max(1, make.columns // _GROUP) * _GROUP


def _rotate(ops: Any, packed: torch.Tensor, heads: Any) -> None:
    ops.rotate(packed, Rotation(*heads))


def _rotate_heads(ops: Any, heads: Any) -> None:
    source, target, _, cos, sin = heads
    ops.rotate_heads(source.flatten(2).flatten(0, 1), cos, sin, target)


def _rotate_backward(ops: Any, heads: Any, *out: Any) -> None:
    ops.rotate_backward(Rotation(*heads), _out(*out))


def _case(name: str, call: Callable[..., None], arguments: Callable[[CaseOperands], Arguments]) -> Case:
    return Case(
        name, functools.partial(call, producers), functools.partial(call, producer_reference), arguments, exact=False
    )


PRODUCER_CASES = (
    _case("dropout + cast", _recast, lambda make: (make.matrix(BF16), *_operands(make, summed=True))),
    _case("tiles to one scale", _rescale, _rescaled),
    _case("guarded cast", _guard, functools.partial(_guarded, 2.0)),
    _case("guarded cast, repaired", _guard, functools.partial(_guarded, 0.01)),
    *(
        _case(
            f"{kind}{' backward' * backward}{' of tiles' * fmt.scaled} + cast",
            _activate,
            functools.partial(_activation, kind, backward, fmt),
        )
        for fmt in (BF16, E4M3)
        for kind in ("gelu", "gelu_tanh", "swiglu", "geglu", "squared_relu")
        for backward in (False, True)
    ),
    _case("LayerNorm + cast, saving", _add_norm, _normed),
    _case("add + LayerNorm + cast", _add_norm, functools.partial(_added, layer_norm=True)),
    _case("add + RMSNorm + cast, saving", _add_norm, functools.partial(_added, layer_norm=False)),
    _case(
        "rebuilt LayerNorm + cast",
        _renormalize,
        lambda make: (make.matrix(E4M3), _norm(make), make.operand(E4M3, transposed=True)),
    ),
    _case(
        "rebuilt LayerNorm + cast, 128x128",
        _renormalize,
        lambda make: (make.matrix(BF16), _norm(make), make.operand(E4M3, Block.SQUARE, transposed=True)),
    ),
    _case("LayerNorm backward + cast", _norm_backward, functools.partial(_norm_gradient, BF16)),
    _case("LayerNorm backward of tiles + cast", _norm_backward, functools.partial(_norm_gradient, E4M3)),
    _case("RoPE", _rotate, lambda make: (_plain(make, _packed_width(make)), _heads(make))),
    _case("RoPE of unpacked heads", _rotate_heads, lambda make: (_heads(make),)),
    _case(
        "RoPE backward + cast",
        _rotate_backward,
        lambda make: (_heads(make), *_operands(make, _packed_width(make), summed=True)),
    ),
)
