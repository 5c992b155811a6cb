"""A start from published weights, which lie on a 16-bit grid and were never trained in one byte.

**Ties.** One BF16 value in 16 lies exactly between two E4M3 values, so the smallest step would tip half of those, and
the weights that GEMMs read would move several times as far as their masters. A run's own masters lie anywhere between
two E4M3 values, and a step tips a share of them that is in proportion to its size. `spread_masters` gives published
weights that property: each master moves at random among the values that have its 16-bit rounding and its E4M3 rounding.

**Flat columns.** GPT-2's output layer has columns that hold nearly one value for all tokens. They meet activations in
the hundreds, so their small differences count, and no one-byte format resolves them. `flat_columns` finds them.
"""

from __future__ import annotations

import torch

from fp8 import kernels
from fp8.formats import BF16, BLOCK_SIZE, E4M3, FP16, FP32, INT8, Block, Format
from fp8.kernels import Noise
from fp8.kernels.reference import RESIDUAL_STEPS, uniform_draws
from fp8.parameter.state import ParameterState
from fp8.qtensor import QTensor
from fp8.quantization import quantize

SAMPLED_ROWS = 2048  # enough of an output layer for `flat_columns`
_OFFSET_STEPS = 16  # a flat column this many int8 steps from zero is an offset, and not an unused feature


def _last_place(fmt: Format) -> int:
    """A format's spacing in FP32's last places, which is how all distances are counted here."""
    return 1 << FP32.mantissa_bits - fmt.mantissa_bits


def spread_masters(slot: ParameterState) -> None:
    """Spread the owned masters of an E4M3 weight, in each 128 rows that came from BF16 or FP16 and hold a tie.

    No weight changes. The noise is keyed by the seed, the name and the position, so shards and replicas agree.
    """
    weight, master = slot.owned_weight, slot.master
    if master is None or weight.format is not E4M3 or weight.data.is_meta:
        return
    key = Noise.keyed(slot.clock.seed, "spread", slot.name, slot.part).key
    for start in range(0, weight.rows, BLOCK_SIZE):
        rows = start, min(start + BLOCK_SIZE, weight.rows)
        _spread(weight.slice_rows(*rows), master.slice_rows(*rows), Noise(key, slot.owned.start + start))


def _spread(weight: QTensor, master: QTensor, noise: Noise) -> None:
    residual = master.format is INT8
    step = _last_place(E4M3) // RESIDUAL_STEPS + 1 if residual else _last_place(master.format)
    values = kernels.master_values(weight, master)
    magnitudes = weight.data.float().abs()
    normal = magnitudes > 2.0**E4M3.min_exponent  # below, E4M3's spacing and a residual's step are no longer relative
    # A residual is finer than the grids by a factor that is no power of two, so it holds their values to half a step.
    slack = step // 2 + 1 if residual else 0
    for grid in (BF16, FP16):
        reach = (_last_place(grid) // 2 - 1 - slack) // step  # the steps that keep the 16-bit rounding
        published = values.to(grid.dtype).float().view(torch.int32)
        if reach and not (((values.view(torch.int32) - published).abs() > 2 * slack) & normal).any():
            break
    else:
        return
    within = published & _last_place(E4M3) - 1
    ties = (within == _last_place(E4M3) // 2) & normal
    if not ties.any():
        return

    draws = uniform_draws(noise, values)
    # A weight is rounded from the unrounded sum with its residual, so there a master left on a tie would still tip.
    least = int(residual)
    offsets = ((((draws >> 1) * (reach + 1 - least) >> 31) + least) * step).int()
    # A tie moves towards the even value that it was rounded to, and 448 must not outgrow its block's scale.
    inwards = torch.where(ties, published & _last_place(E4M3) == 0, (draws >> 12) & 1 == 0)
    inwards |= (magnitudes == E4M3.largest) & (within == 0)
    moved = (published + torch.where(inwards, -offsets, offsets)).view(torch.float32)
    if residual:  # just below a power of two its step is twice as long, and can overshoot
        spread = QTensor(kernels.residual_of(moved, weight))
        kept = kernels.master_values(weight, spread).to(grid.dtype) == values.to(grid.dtype)
        master.data.copy_(torch.where(normal & kept, spread.data, master.data))
    else:
        kernels.cast(QTensor(torch.where(normal, moved, values)), master)


def flat_columns(rows: torch.Tensor) -> int:
    """How many columns of an output layer are offsets that vary by less than int8's step, judged by some `rows`."""
    if len(rows) < BLOCK_SIZE:
        return 0
    values = rows.detach().float()
    scale = quantize(values, INT8, Block.TILE).scale
    assert scale is not None
    step = scale.mean(0).repeat_interleave(BLOCK_SIZE)[: values.shape[1]]
    deviation, mean = torch.std_mean(values, 0)
    return int(((deviation > 0) & (deviation < step) & (mean.abs() > _OFFSET_STEPS * step)).sum())
