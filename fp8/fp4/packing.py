"""Turning matrices into E2M1: under row scales as in the FP4 paper, or in blocks of 16 as in NVFP4.

The paper also clamps each row to its quantiles, and compensates with a sparse GEMM of what lies beyond them. A row of n
values has at most floor((n - 1)(1 - alpha)) + 1 beyond either quantile. So that residual has a fixed size, and nothing
here waits for the device.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from fp8.distributed.link import Link
from fp8.formats import E2M1, E4M3, SMALLEST_SCALE_EXPONENT
from fp8.fp4.kernels import fp4_pack
from fp8.fp4.packed import GROUP, Packed
from fp8.kernels import Noise
from fp8.qtensor import QTensor
from fp8.quantization import amax_of


@dataclass(frozen=True)
class Clamp:
    bounds: torch.Tensor  # [rows, 2], FP32: the lower and the upper quantile; NaN for a row that is not all finite
    excess: torch.Tensor  # [rows, places]: how far the least and the greatest values lie beyond them
    columns: torch.Tensor  # [rows, places]


def _from_all_ranks(own: torch.Tensor, link: Link) -> torch.Tensor:
    """[rows, 2, k] on each rank to [rows, 2, ranks * k]."""
    every = link.start(link.gather_equal(own.view(-1).view(torch.uint8)), own.device, keep=own).wait()
    return every.view(torch.float32).view(link.size, *own.shape).permute(1, 2, 0, 3).flatten(2)


def extremes(x: torch.Tensor, across: Link | None) -> torch.Tensor:
    """Each row's largest magnitude, [rows, 1]. With `across`, rows continue on the other ranks of that link."""
    own = torch.stack([x.amin(1, keepdim=True), x.amax(1, keepdim=True)], 1).float()
    return (own if across is None else _from_all_ranks(own, across)).abs().amax((1, 2))[:, None]


def clamp(x: torch.Tensor, alpha: float, across: Link | None) -> Clamp:
    """The 1 - alpha and alpha quantiles of each row, interpolated as `torch.quantile` does, by selection.

    Where a row is split, its extreme values are among each rank's own extreme ones, and only those travel.
    """
    width = x.shape[1] * (1 if across is None else across.size)
    position = (width - 1) * (1 - alpha)
    last = math.floor(position)  # counted from an end, the last value that can lie beyond the quantile
    needed = min(last + 2, width)
    least, greatest = (x.topk(min(needed, x.shape[1]), 1, largest=largest) for largest in (False, True))
    own = torch.stack([-least.values, greatest.values], 1).float()  # negated, the least are treated as the greatest
    ends = own if across is None else _from_all_ranks(own, across).topk(needed, 2).values
    limits = torch.lerp(ends[..., last], ends[..., needed - 1], position - last)
    limits = torch.where(ends[..., 0].isfinite().all(1, keepdim=True), limits, math.nan)  # clamping must not hide those
    excess = (own[..., : last + 1] - limits[..., None]).clamp_min_(0)
    excess[:, 0].neg_()
    limits[:, 0].neg_()
    columns = torch.cat([least.indices[:, : last + 1], greatest.indices[:, : last + 1]], 1)
    return Clamp(limits, excess.flatten(1), columns)


def residual_times(x: Packed, table: torch.Tensor) -> torch.Tensor:
    """The residual of x @ table: for each row, a weighted sum of a few of the table's rows."""
    weights = x.outlier_values.to(table.dtype, memory_format=torch.contiguous_format)
    return F.embedding_bag(x.outlier_columns.int(), table, per_sample_weights=weights, mode="sum")


def residual_transposed_times(x: Packed, table: torch.Tensor) -> torch.Tensor:
    """(The residual of x).T @ table. Outliers are put in order of their columns, so that no sum needs atomics."""
    columns, order = x.outlier_columns.int().flatten().sort(stable=True)
    starts = torch.searchsorted(columns, torch.arange(x.columns, dtype=torch.int32, device=x.device))
    weights = x.outlier_values.to(table.dtype).flatten()[order]
    return F.embedding_bag(order // x.outliers, table, starts, per_sample_weights=weights, mode="sum")


BLOCKS = ("1x16", "16x16", "row", "tensor")
_ROOM_FOR_FOUR = 256.0  # the largest block scale for 6, so that the one for 4, half as large again, is in E4M3 too


def _scale(amax: torch.Tensor, largest: float) -> torch.Tensor:
    """NaN for a magnitude that is not finite: the row then decodes to NaN, and saturation cannot hide the fault."""
    scale = (amax / largest).clamp_min(math.ldexp(1.0, SMALLEST_SCALE_EXPONENT))
    return torch.where(amax.isfinite(), scale, math.nan)


def pack_rows(
    x: torch.Tensor,
    *,
    one_scale: bool = False,
    alpha: float | None = None,
    compensate: bool = True,
    across: Link | None = None,
    noise: Noise | None = None,
) -> Packed:
    """A matrix with each row's largest magnitude brought to 6, or with `one_scale` the largest of them all.

    With `alpha`, rows are first clamped to their quantiles, and what is cut off is kept if `compensate`. With `across`,
    rows continue on that link's other ranks, and get the bounds and scales of the whole rows.
    """
    source = QTensor.of(x)
    if not source.data.numel():
        return Packed.allocate(source.rows, source.columns, source.device)
    clamped = None if alpha is None else clamp(source.data, alpha, across)
    amax = extremes(source.data, across) if clamped is None else clamped.bounds.abs().amax(1, keepdim=True)
    places = clamped.columns.shape[1] if clamped is not None and compensate else 0
    packed = Packed.allocate(source.rows, source.columns, source.device, outliers=places)
    packed.scale.copy_(_scale(amax.amax() if one_scale else amax, E2M1.largest))
    fp4_pack(
        source,
        packed.buffer,
        has_blocks=False,
        bounds=None if clamped is None else clamped.bounds,
        amaxes=None,
        noise=noise,
    )
    if clamped is not None and compensate:
        packed.outlier_values.copy_(clamped.excess)
        packed.outlier_columns.copy_(clamped.columns)
    return packed


def pack_blocks(
    source: QTensor, *, squares: bool = False, noise: Noise | None = None, four_over_six: bool = False
) -> Packed:
    """NVFP4: an E4M3 scale for each 16 values of a row, under one FP32 scale.

    With `squares` 16 rows share them, so that the transpose is a matrix of the same kind, with the same values. With
    `four_over_six` (arXiv 2512.02010) each block's largest magnitude becomes 4 or 6, whichever errs less.
    """
    packed = Packed.allocate(source.rows, source.columns, source.device, has_blocks=True)
    largest_block_scale = _ROOM_FOR_FOUR if four_over_six else E4M3.largest
    packed.scale.copy_(_scale(amax_of(source), E2M1.largest * largest_block_scale))
    pack = functools.partial(fp4_pack, source, packed.buffer, has_blocks=True, bounds=None, noise=noise)
    if not (squares and source.data.numel()):
        pack(amaxes=None, four_over_six=four_over_six)
        return packed

    values = source.dequantize().view(source.data.shape)
    amaxes = F.max_pool2d(values.abs()[None], GROUP, ceil_mode=True)[0]

    def error(trial: torch.Tensor) -> torch.Tensor:
        pack(amaxes=trial)
        return F.avg_pool2d(packed.dequantize().sub_(values).square_()[None], GROUP, ceil_mode=True)[0]

    if four_over_six:
        for_four = amaxes * (E2M1.largest / 4)
        amaxes = torch.where(error(for_four) < error(amaxes), for_four, amaxes)
    pack(amaxes=amaxes)
    return packed


def quantize(source: QTensor, block: str, noise: Noise | None = None) -> Packed:
    """What `fp8.quantize` does for E2M1."""
    if block not in BLOCKS:
        raise ValueError(f"e2m1 has no {block!r} blocks: choose from {', '.join(BLOCKS)}")
    if block in ("1x16", "16x16"):
        packed = pack_blocks(source, squares=block == "16x16", noise=noise)
    else:
        packed = pack_rows(source.dequantize(), one_scale=block == "tensor", noise=noise)
    return replace(packed, shape=source.shape)
