"""Turning tensors into bytes and scales."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import torch

from fp8 import kernels
from fp8.formats import E2M1, Block, Format, get_format, scale_for
from fp8.qtensor import QTensor

if TYPE_CHECKING:
    from fp8.fp4.packed import Packed


def as_matrix(x: torch.Tensor | QTensor) -> QTensor:
    """What the kernels read: a stored matrix as it is, a plain tensor as an unscaled one."""
    return x if isinstance(x, QTensor) else QTensor.of(x)


def as_tensor(x: torch.Tensor | QTensor, dtype: torch.dtype) -> torch.Tensor:
    """Plain values in `dtype`, without a copy if they are that already."""
    if isinstance(x, QTensor):
        return x.data.to(dtype) if x.scale is None else x.dequantize(dtype)
    return x.to(dtype)


def amax_of(source: QTensor) -> torch.Tensor:
    """The largest magnitude, shaped like a whole-tensor scale."""
    amax = torch.zeros(1, 1, dtype=torch.float32, device=source.device)
    kernels.amax(source, amax)
    return amax


def store(source: QTensor, target: QTensor) -> QTensor:
    """Round `source` to nearest into `target`, under scales taken from the values themselves."""
    if target.scale is not None and target.block is Block.TENSOR:
        target.scale.copy_(scale_for(amax_of(source), target.format))
    kernels.cast(source, target)
    return target


@overload
def quantize(x: torch.Tensor | QTensor, fmt: Literal["e2m1"], block: str | Block | None = None) -> Packed: ...  # type: ignore[overload-overlap]
@overload
def quantize(x: torch.Tensor | QTensor, fmt: str | Format = "e4m3", block: str | Block | None = None) -> QTensor: ...
def quantize(x: torch.Tensor | QTensor, fmt: str | Format = "e4m3", block: str | Block | None = None) -> Any:
    """`x` in `fmt`, with one scale for each block: "1x128" along the last dimension, "128x128" or "tensor".

    "e2m1" is packed two to a byte, and its blocks are NVFP4's "1x16" or "16x16", "row" or "tensor". The first named
    are the defaults. Zeros come back exactly. A block that holds an infinity or a NaN decodes to NaN.
    """
    if hasattr(x, "decoded"):  # a parameter or a gradient that is stored in low precision
        x = x.decoded()
    if isinstance(x, torch.Tensor) and x.dtype == torch.float64:
        x = x.float()
    source = as_matrix(x)
    if fmt in (E2M1, E2M1.name):
        from fp8.fp4 import packing  # which is written in terms of this module

        return packing.quantize(source, block.value if isinstance(block, Block) else block or "1x16")
    target = QTensor.empty(source.rows, source.columns, get_format(fmt), Block(block or Block.TILE), source.device)
    return replace(store(source, target), shape=source.shape)


def transpose(source: QTensor) -> QTensor:
    """The exact transpose of one-byte 128x128 blocks, or of a one-byte matrix under one scale."""
    assert source.scale is not None and source.block is not Block.TILE
    data = torch.empty(source.columns, source.rows, dtype=source.data.dtype, device=source.device)
    kernels.transpose(source.data, data)
    return QTensor(data, source.scale.t(), source.block)
