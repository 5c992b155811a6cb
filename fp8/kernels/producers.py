"""Entry points of the kernels that compute a GEMM's operand, in FP32, and round it in the same pass.

`producer_reference` says what each computes. Operands follow the rules of `dispatch`, but none may overlap an output,
except as `rotate` and `rotate_heads` say. Tensors that are not QTensors are plain: FP32, BF16 or FP16.
"""

from __future__ import annotations

from types import MappingProxyType

import torch

from fp8.kernels import producer_reference as reference
from fp8.kernels.arguments import GATED, Activation, Dropout, Norm, Outputs, Rotation
from fp8.kernels.operands import ProducerOperands, dropout_fields
from fp8.kernels.operators import operator
from fp8.qtensor import QTensor

# Numbered as in csrc/producers.h.
_COPY, _NORM, _UNROTATE = 0, 1, 5
_ACTIVATIONS = MappingProxyType({"gelu": 2, "gelu_tanh": 3, "swiglu": 4, "geglu": 3, "squared_relu": 6})
_OUTPUTS = "out.target", "out.transposed", "out.amax", "out.sums", "out.guard"


@operator(*_OUTPUTS, replayed=True)
def recast(source: QTensor, out: Outputs, dropout: Dropout | None = None) -> None:
    """`source` itself, after dropout: a cast that also gives a bias's gradient."""
    call = ProducerOperands(source.data, "source")
    first = call.matrix(source, "source"), (), ()
    if not call.launch("produce", _COPY, call.outputs(out), first, (), (), dropout_fields(dropout), (), ()):
        reference.recast(source, out, dropout)


@operator(*_OUTPUTS, "saved", "saved_up", replayed=True)
def activate(
    kind: Activation,
    source: QTensor,
    up: QTensor | None,
    bias: torch.Tensor | None,
    out: Outputs,
    saved: QTensor | None = None,
    saved_up: QTensor | None = None,
) -> None:
    """A function of source + bias, or a gated one of a gate and `up`, whose biases lie side by side.

    `saved` and `saved_up` take the function's inputs, bias included, in E4M3 with 1x128 blocks.
    """
    call, first, second = _inputs(kind, source, up, bias, saved, saved_up)
    if not call.launch("produce", _ACTIVATIONS[kind], call.outputs(out), first, second, (), (), (), ()):
        reference.activate(kind, source, up, bias, out, saved, saved_up)


@operator(*_OUTPUTS, replayed=True)
def activate_backward(
    kind: Activation, source: QTensor, up: QTensor | None, bias: torch.Tensor | None, grad: torch.Tensor, out: Outputs
) -> None:
    """The gradient of `activate`'s input. A gated one's is twice as wide: the gate's, and then that of `up`."""
    call, first, second = _inputs(kind, source, up, bias, None, None)
    grad_fields = call.plain(grad, "grad")
    call.resize(call.rows, call.columns * (1 if up is None else 2))
    if not call.launch("produce", _ACTIVATIONS[kind], call.outputs(out), first, second, grad_fields, (), (), ()):
        reference.activate_backward(kind, source, up, bias, grad, out)


def _inputs(
    kind: str,
    source: QTensor,
    up: QTensor | None,
    bias: torch.Tensor | None,
    saved: QTensor | None,
    saved_up: QTensor | None,
) -> tuple[ProducerOperands, object, object]:
    if kind not in _ACTIVATIONS:
        raise ValueError(f"unknown activation {kind!r}: choose from {', '.join(_ACTIVATIONS)}")
    if (kind in GATED) != (up is not None) or (up is None and saved_up is not None):
        raise ValueError("swiglu and geglu take a second input, up, and the other activations do not")
    call = ProducerOperands(source.data, "source")
    parts = 1 if up is None else 2
    first = call.matrix(source, "source"), call.vector(bias, "bias", 0, parts), call.saved(saved, "saved")
    if up is None:
        return call, first, ()
    return call, first, (call.matrix(up, "up"), call.vector(bias, "bias", 1, 2), call.saved(saved_up, "saved_up"))


@operator("total", "norm.statistics", "target", "amax", "saved", "guard", replayed=True)
def add_norm(
    source: torch.Tensor,
    addend: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    dropout: Dropout | None = None,
    total: torch.Tensor | None = None,
    norm: Norm | None = None,
    target: QTensor | None = None,
    amax: torch.Tensor | None = None,
    bound: torch.Tensor | None = None,
    saved: QTensor | None = None,
    guard: torch.Tensor | None = None,
) -> None:
    """total = source + dropout(addend + bias), and target = norm(total), with its statistics; the rest as in `Outputs`.

    Either step may be left out. The norm sees `total` as it is stored, and `saved` takes that in E4M3 with 1x128
    blocks.
    """
    if (addend is None) != (total is None) or (addend is None and not (bias is None and dropout is None)):
        raise ValueError("a total, a bias and dropout need an addend, and an addend needs a total")
    if norm is None and not (target is None and amax is None and saved is None):
        raise ValueError("a target, an amax and a saved input need a norm")
    call = ProducerOperands(source, "source")
    call.resize(*source.shape)
    fields = (
        *(call.plain(source, "source"), call.plain(addend, "addend"), call.vector(bias, "bias")),
        *(dropout_fields(dropout), call.plain(total, "total", written=True), call.saved(saved, "saved")),
        *(call.norm(norm), call.result(target, "target"), call.scalar(amax, "amax"), call.scalar(bound, "bound")),
        call.guard(guard, bound, target),
    )
    if not call.launch("add_norm", *fields):
        reference.add_norm(source, addend, bias, dropout, total, norm, target, amax, bound, saved, guard)


@operator(*_OUTPUTS, replayed=True)
def renormalize(source: QTensor, norm: Norm, out: Outputs) -> None:
    """A norm's output again, from its saved input and the statistics that `add_norm` found."""
    call = ProducerOperands(source.data, "source")
    first = call.matrix(source, "source"), (), ()
    if not call.launch("produce", _NORM, call.outputs(out), first, (), (), (), call.norm(norm), ()):
        reference.renormalize(source, norm, out)


@operator("total", "sums", "target", "amax", "guard", replayed=True)
def norm_backward(
    grad: torch.Tensor,
    source: QTensor,
    norm: Norm,
    residual: torch.Tensor | None,
    total: torch.Tensor,
    sums: torch.Tensor,
    dropout: Dropout | None = None,
    target: QTensor | None = None,
    amax: torch.Tensor | None = None,
    bound: torch.Tensor | None = None,
    guard: torch.Tensor | None = None,
) -> None:
    """total = the gradient of the norm's input + residual, and target = dropout(total); the rest as in `Outputs`.

    `sums` is FP32, [planes, groups, columns], with at most as many groups as rows. Summed over the groups, its one to
    three planes are the weight's gradient, the bias's gradient, and the target's column sums.
    """
    call = ProducerOperands(grad, "grad")
    call.resize(*grad.shape)
    if sums.dim() != 3 or not 1 <= sums.shape[0] <= 3 or not min(call.rows, 1) <= sums.shape[1] <= call.rows:
        raise ValueError(f"sums must have 1 to 3 planes of 1 to {call.rows} groups, but is {tuple(sums.shape)}")
    planes, groups = sums.shape[:2]
    fields = (
        *(call.plain(grad, "grad"), call.matrix(source, "source"), call.plain(residual, "residual"), call.norm(norm)),
        *(call.plain(total, "total", written=True), dropout_fields(dropout), call.result(target, "target")),
        *(call.scalar(amax, "amax"), call.scalar(bound, "bound")),
        call.guard(guard, bound, target),
        (call.table(sums, "sums", planes, groups, call.columns), planes, groups),
    )
    if not call.launch("norm_backward", *fields):
        reference.norm_backward(grad, source, norm, residual, total, sums, dropout, target, amax, bound, guard)


@operator("rotation.queries", "rotation.keys", "rotation.values", replayed=True)
def rotate(packed: torch.Tensor, rotation: Rotation) -> None:
    """Unpack queries, keys and, if asked for, values, and turn the first two. They may be views of their own places."""
    call = ProducerOperands(rotation.queries, "queries", 4)
    fields = call.rotation(rotation, written=True)
    if packed.dtype is not rotation.queries.dtype:
        raise TypeError(f"packed is {packed.dtype}, but the queries are {rotation.queries.dtype}")
    call.idle |= not call.rows
    if not call.launch("rotate", call.plain(packed, "packed"), fields):
        reference.rotate(packed, rotation)


@operator("target", replayed=True)
def rotate_heads(source: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, target: torch.Tensor) -> None:
    """RoPE of heads that are already unpacked. `source` has a token to a row, and may be a view of `target`.

    `target` and the tables are like those of a `Rotation`. With -sin, this is its own backward pass.
    """
    call = ProducerOperands(target, "target", 4)
    fields = call.queries_alone(target, cos, sin)
    if source.dtype is not target.dtype:
        raise TypeError(f"source is {source.dtype}, but the target is {target.dtype}")
    call.idle |= not call.rows
    if not call.launch("rotate", call.plain(source, "source"), fields):
        reference.rotate_heads(source, cos, sin, target)


@operator(*_OUTPUTS, replayed=True)
def rotate_backward(grads: Rotation, out: Outputs) -> None:
    """The gradient of `rotate`'s packed input, from those of queries, keys and values."""
    if grads.values is None:
        raise ValueError("the values' gradient is needed too")
    call = ProducerOperands(grads.queries, "queries", 4)
    fields = call.rotation(grads, written=False)
    call.idle |= not call.rows
    if not call.launch("produce", _UNROTATE, call.outputs(out), (), (), (), (), (), fields):
        reference.rotate_backward(grads, out)
