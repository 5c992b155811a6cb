"""The FP4 kernels' entry points. `reference` says what each computes."""

from __future__ import annotations

import torch

from fp8.formats import E2M1
from fp8.fp4 import reference
from fp8.fp4.packed import GROUP, Packed
from fp8.kernels import Noise
from fp8.kernels.operands import BLOCK, INT8, TENSOR, UNSCALED, Operands, noise_fields
from fp8.kernels.operators import operator
from fp8.qtensor import QTensor


def _packed(call: Operands, buffer: torch.Tensor, has_blocks: bool) -> tuple[Packed, tuple[object, ...]]:
    """Packed rows of the call's shape, and their description for the native module."""
    packed = Packed(buffer, call.columns, E2M1, has_blocks=has_blocks)
    if buffer.dtype is not torch.uint8 or buffer.dim() != 2 or packed.row_bytes < packed.scale_at + 4:
        raise ValueError(f"{buffer.dtype} {tuple(buffer.shape)} cannot hold packed rows of {call.columns} values")
    fields = call.data(buffer, "packed rows", call.rows, packed.row_bytes, 1, written=True)
    if fields[0] % 16 or (fields[3] % 16 and call.rows > 1):
        raise ValueError("packed rows must start at multiples of 16 bytes")
    return packed, ((*fields, INT8, UNSCALED, 0, 0, 0), has_blocks * packed.blocks_at, packed.scale_at)


@operator("buffer")
def fp4_pack(
    source: QTensor,
    buffer: torch.Tensor,
    has_blocks: bool,
    bounds: torch.Tensor | None,
    amaxes: torch.Tensor | None,
    noise: Noise | None,
    four_over_six: bool = False,
) -> None:
    if four_over_six and not (has_blocks and amaxes is None and noise is None):
        raise ValueError("four_over_six is for 1x16 blocks that are rounded to nearest")
    call = Operands(source.data, "source")
    target, rows = _packed(call, buffer, has_blocks)
    squares = -(-call.rows // GROUP) * -(-call.columns // GROUP)
    fields = (
        call.matrix(source, "source"),
        rows,
        0 if bounds is None else call.floats(bounds, "bounds", 2 * call.rows),
        0 if amaxes is None else call.floats(amaxes, "amaxes", squares),
        noise_fields(noise),
        four_over_six,
    )
    if not call.launch("fp4_pack", *fields):
        reference.pack(source, target, bounds, amaxes, noise, four_over_six)


@operator("target.data")
def fp4_unpack(buffer: torch.Tensor, has_blocks: bool, target: QTensor, scaled: bool) -> None:
    call = Operands(target.data, "target")
    source, rows = _packed(call, buffer, has_blocks)
    fields = call.target(target, "target")
    if fields[BLOCK] not in (UNSCALED, TENSOR):
        raise ValueError("target must be plain or under one scale")
    if not call.launch("fp4_unpack", rows, fields, scaled):
        reference.unpack(source, target, scaled)


@operator("grad")
def fp4_estimate(grad: torch.Tensor, weight: QTensor, buffer: torch.Tensor, k: float) -> None:
    call = Operands(grad, "grad")
    packed, rows = _packed(call, buffer, has_blocks=False)
    if not call.launch("fp4_estimate", call.target(QTensor(grad), "grad"), call.matrix(weight, "weight"), rows, k):
        reference.estimate(grad, weight, packed, k)
