"""The FP4 kernels in plain PyTorch. The native ones equal `pack` and `unpack` bit for bit, and `estimate` to the
rounding of a power."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from fp8.formats import E2M1, E4M3
from fp8.fp4.packed import GROUP, Packed
from fp8.kernels import Noise, reference
from fp8.qtensor import QTensor

STEEPEST = 3.0  # the estimator's slope is infinite halfway between two points, so it is capped


def _nearest(m: torch.Tensor) -> torch.Tensor:
    """The place of a magnitude among 0, 0.5, 1, 1.5, 2, 3, 4, 6. Ties go to the even place, and NaN to zero."""
    passed = (m > 0.25, m >= 0.75, m > 1.25, m >= 1.75, m > 2.5, m >= 3.5, m > 5)
    return torch.stack(passed).sum(0, dtype=torch.uint8)


def _stochastic(m: torch.Tensor, noise: Noise) -> torch.Tensor:
    """The fractional place is the least of three straight lines. A uniform draw is added, and the fraction dropped."""
    place = torch.minimum(torch.minimum(2 * m, m + 2), 0.5 * m + 4)
    draws = (reference.uniform_draws(noise, m) >> 16).float() * 2.0**-16
    return (place + draws).nan_to_num(0.0).clamp(0, 7).to(torch.uint8)


def _point(place: torch.Tensor) -> torch.Tensor:
    return torch.maximum(torch.maximum(place / 2, place - 2), 2 * place - 8)


def _block_code(wanted: torch.Tensor) -> torch.Tensor:
    return torch.where(wanted < E4M3.largest, wanted, E4M3.largest).to(E4M3.dtype).view(torch.uint8)


def _rounding_error(values: torch.Tensor, scale: torch.Tensor, code: torch.Tensor) -> torch.Tensor:
    """Each block's squared error under the block scales `code`. It is summed in integers, so in any order."""
    block = code.view(E4M3.dtype).float()
    m = values.abs() / (scale * block).repeat_interleave(GROUP, 1)
    off = (m - _point(_nearest(m).float())).abs()
    steps = (torch.where(off < 2, off, 2.0) * 4096).int()
    return steps.square().unflatten(1, (-1, GROUP)).sum(2).float() * block * block


def pack(
    source: QTensor,
    target: Packed,
    bounds: torch.Tensor | None,
    amaxes: torch.Tensor | None,
    noise: Noise | None,
    four_over_six: bool = False,
) -> None:
    """Write the codes and block scales of `target`, whose row scales are in place.

    Rows are first clamped to their `bounds`, [rows, 2]. A block's scale brings its largest magnitude, or that of its
    16x16 block in `amaxes`, to 6. With noise, block scales round up, because saturation would bias the result.
    With `four_over_six`, it brings it to 4 where that errs less: E2M1 has no point between 4 and 6.
    """
    values = source.dequantize().view(source.data.shape)
    if bounds is not None:
        low, high = bounds.split(1, 1)
        values = torch.where(values < low, low, values)
        values = torch.where(values > high, high, values)
    values = F.pad(values, (0, target.groups * GROUP - source.columns))
    unit = target.scale
    if target.block_scales is not None:
        amax = values.abs().unflatten(1, (-1, GROUP)).amax(2)
        if amaxes is not None:
            amax[:, : amaxes.shape[1]] = amaxes.repeat_interleave(GROUP, 0)[: source.rows]
        wanted = amax / (E2M1.largest * unit)
        code = _block_code(wanted)
        if noise is not None:
            code = code + ((code < 126) & (code.view(E4M3.dtype).float() < wanted))
        if four_over_six:
            four = _block_code(amax / (4 * unit))
            better = _rounding_error(values, unit, four) < _rounding_error(values, unit, code)
            code = torch.where(better & (code > 0), four, code)
        target.block_scales.view(torch.uint8).copy_(code)
        unit = torch.where(code > 0, unit * code.view(E4M3.dtype).float(), math.inf).repeat_interleave(GROUP, 1)
    m = values.abs() / unit
    codes = (_nearest(m) if noise is None else _stochastic(m, noise)) + 8 * values.signbit().to(torch.uint8)
    target.codes.copy_(codes[:, 0::2] | codes[:, 1::2] << 4)


def unpack(source: Packed, target: QTensor, scaled: bool) -> None:
    """Codes times block scales, and if `scaled` times row scales, into a plain matrix or one under a given scale."""
    codes = torch.stack([source.codes & 15, source.codes >> 4], 2).flatten(1)
    values = _point((codes & 7).float()) * (1 - 2 * (codes >> 3).float())
    if source.block_scales is not None:
        values = values * source.block_scales.float().repeat_interleave(GROUP, 1)
    values = values[:, : source.columns]
    reference.cast(QTensor(values * source.scale if scaled else values), target, None, None)


def slope(scaled: torch.Tensor, k: float) -> torch.Tensor:
    """The differentiable gradient estimator: the slope of a smooth staircase through the E2M1 points."""
    m = torch.where(scaled.abs() < E2M1.largest, scaled.abs(), E2M1.largest)
    steps = m * torch.where(m < 2, 2.0, torch.where(m < 4, 1.0, 0.5))
    return ((2 * steps.frac() - 1).abs() ** (1 / k - 1) / k).clamp_max(STEEPEST)


def estimate(grad: torch.Tensor, weight: QTensor, packed: Packed, k: float) -> None:
    """Multiply the plain `grad` by the slope at `weight`, in units of the row scales of its `packed` form."""
    grad.copy_(grad * slope(weight.dequantize().view(grad.shape) / packed.scale, k))
