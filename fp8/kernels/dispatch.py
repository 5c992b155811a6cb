"""Each kernel's entry point: check the operands, then run it natively or through the reference.

`reference` says what each computes. Empty, meta and fake operands are checked and then left alone. An output may be
the very same matrix as an input that is not transposed; any other overlap between operands is the caller's error.
"""

from __future__ import annotations

import torch

from fp8.formats import Block
from fp8.kernels import reference, striped
from fp8.kernels.arguments import AdamStep, Noise
from fp8.kernels.operands import BLOCK, E4M3, FORMAT, INT8, TENSOR, UNSCALED, Fields, Operands, noise_fields
from fp8.kernels.operators import operator
from fp8.qtensor import QTensor


def amax(source: QTensor, out: torch.Tensor) -> None:
    """Raise the one FP32 element of `out` to the largest magnitude in `source`. NaN beats everything."""
    cast(source, None, None, out)


@operator("target", "transposed", "amax", replayed=True)
def cast(
    source: QTensor, target: QTensor | None, transposed: QTensor | None = None, amax: torch.Tensor | None = None
) -> None:
    """Decode `source` and round it to nearest into `target`, and its transpose into `transposed`, in one pass."""
    call = Operands(source.data, "source")
    fields = (
        call.matrix(source, "source"),
        () if target is None else call.target(target, "target", squares=True),
        () if transposed is None else call.target(transposed, "transposed", squares=True, transposed=True),
        0 if amax is None else call.floats(amax, "amax", 1),
    )
    if not call.launch("cast", *fields):
        striped.cast(source, target, transposed, amax)


@operator("target", replayed=True)
def transpose(source: torch.Tensor, target: torch.Tensor) -> None:
    """Transpose a matrix of one-byte elements."""
    if source.element_size() != 1 or target.element_size() != 1:
        raise TypeError(f"transpose takes one-byte elements, not {source.dtype} and {target.dtype}")
    call = Operands(source, "source")
    as_bytes = INT8, UNSCALED, 0, 0, 0
    old = call.data(source, "source", call.rows, call.columns, 1, written=False) + as_bytes
    new = call.data(target, "target", call.columns, call.rows, 1, written=True) + as_bytes
    if not call.launch("transpose", old, new):
        reference.transpose(source, target)


@operator("target", replayed=True)
def accumulate(target: QTensor, addend: QTensor, noise: Noise | None) -> None:
    """target += addend, added in FP32 and rounded stochastically if there is noise. No 128x128 blocks."""
    call = Operands(target.data, "target")
    if not call.launch("accumulate", call.target(target, "target"), call.matrix(addend, "addend"), noise_fields(noise)):
        striped.accumulate(target, addend, noise)


@operator("target", replayed=True)
def reduce(parts: QTensor, target: QTensor, multiplier: float) -> None:
    """target = (parts[0] + parts[1] + ...) * multiplier, added in that order in FP32 and rounded to nearest.

    `parts.data` is [parts, rows, columns], and its scales have the same leading dimension, unless one serves them all.
    """
    data, scale = parts.data, parts.scale
    call = Operands(data, "parts", 3)
    count = data.shape[0]
    scale_stride = 0
    if not count:
        raise ValueError("there are no parts to reduce")
    if scale is not None:
        if parts.block is Block.SQUARE:
            raise ValueError(f"parts cannot be in {Block.SQUARE.value} blocks")
        if scale.dim() == 3 and scale.shape[0] == count:
            scale_stride = scale.stride(0)
            scale = scale[0]
        elif parts.block is not Block.TENSOR:
            raise ValueError(f"there are {count} parts, but their scales have shape {tuple(scale.shape)}")
    first = call.matrix(QTensor(data[0], scale, parts.block), "parts")
    strides = count, data.stride(0) * data.element_size(), scale_stride
    if not call.launch("reduce", first, strides, call.target(target, "target"), float(multiplier)):
        striped.reduce(parts, target, multiplier)


@operator("out")
def row_squares(source: QTensor, out: torch.Tensor) -> None:
    """out[r] = the FP32 sum of the squares of row r. The same input always gives the same bits."""
    call = Operands(source.data, "source")
    if out.dtype is not torch.float32 or out.shape != (call.rows,) or (call.rows > 1 and not out.stride(0)):
        raise ValueError(f"out must be {call.rows} separate float32, but is {out.dtype} {tuple(out.shape)}")
    if not call.launch("row_squares", call.matrix(source, "source"), call.address(out, "out", 4), out.stride(0)):
        striped.row_squares(source, out)
    elif not call.columns:
        out.zero_()


@operator("weight", "master", "exp_avg", "exp_avg_sq", "amax")
def adamw(
    weight: QTensor,
    master: QTensor | None,
    grad: QTensor,
    exp_avg: QTensor,
    exp_avg_sq: QTensor,
    step: AdamStep,
    factors: torch.Tensor,
    noise: Noise,
    new_scale: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
) -> None:
    """One AdamW step on stored state. `reference.adamw` describes the formats, `factors` and the two-call protocol."""
    call = Operands(weight.data, "weight")
    matrices = adamw_fields(call, weight, master, grad, exp_avg, exp_avg_sq)
    if new_scale is not None and matrices[0][BLOCK] != TENSOR:
        raise ValueError("new_scale belongs to a weight under one scale")
    fields = (
        *matrices,
        step_fields(step),
        call.floats(factors, "factors", 4),
        noise_fields(noise),
        0 if new_scale is None else call.floats(new_scale, "new_scale", 1),
        0 if amax is None else call.floats(amax, "amax", 1),
    )
    if not call.launch("adamw", *fields):
        striped.adamw(weight, master, grad, exp_avg, exp_avg_sq, step, factors.view(4), noise, new_scale, amax)


def adamw_fields(
    call: Operands, weight: QTensor, master: QTensor | None, grad: QTensor, exp_avg: QTensor, exp_avg_sq: QTensor
) -> tuple[Fields, ...]:
    """The five matrices of an AdamW step, checked."""
    weight_fields = call.target(weight, "weight", squares=True)
    if master is None:
        master_fields: Fields = ()
    elif master.data.dtype is torch.int8:
        master_fields = call.matrix(master, "master", written=True)
        if master_fields[BLOCK] != UNSCALED or weight_fields[FORMAT] not in (E4M3, INT8):
            raise ValueError("an int8 master is a residual: it has no scales, and needs an e4m3 or int8 weight")
    else:
        master_fields = call.target(master, "master")
        if master_fields[BLOCK] == TENSOR:
            raise ValueError("master must be plain or in 1x128 blocks")
    moments = call.target(exp_avg, "exp_avg"), call.target(exp_avg_sq, "exp_avg_sq")
    return weight_fields, master_fields, call.matrix(grad, "grad"), *moments


def step_fields(step: AdamStep) -> tuple[float, ...]:
    """The constants of an AdamW step for a native kernel, worked out in FP64 as the reference does."""
    return step.lr, step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.eps, 1 - step.lr * step.weight_decay
