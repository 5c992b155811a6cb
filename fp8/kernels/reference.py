"""Every kernel in plain PyTorch. This file defines the arithmetic; the native kernels equal it bit for bit.

Two things are left open: which NaN a NaN is, and the order of the additions in `row_squares`.
Kernels write into storage that the caller owns, and never read a value back to the host.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from fp8.formats import BLOCK_SIZE, FP32, INT8, Block, Format, scale_for
from fp8.kernels.arguments import AdamStep, Noise
from fp8.qtensor import QTensor

RESIDUAL_STEPS = 254  # an int8 residual of ±127 spans half the weight's last place either way
_MASK = 0xFFFFFFFF
# A draw acts through its top bits. Those of a hash and of these multiples of it are its high half, its low half and
# their sum, which are pairwise independent: one hash serves an element's two moments and its master.
_MASTER_DRAW, _SECOND_DRAW = 1 << 16, (1 << 16) + 1


def _scramble(x: torch.Tensor) -> torch.Tensor:
    return ((x ^ (x >> 15)) * (0x846CA68B - (1 << 32))) & _MASK


def _mix(x: torch.Tensor) -> torch.Tensor:
    """A 32-bit integer hash (Chris Wellons's lowbias32 constants), held in int64."""
    x = _scramble(((x ^ (x >> 16)) * 0x7FEB352D) & _MASK)
    return x ^ (x >> 16)


def uniform_draws(noise: Noise, like: torch.Tensor) -> torch.Tensor:
    """A uniform 32-bit draw for every element, held in int64.

    The key and the row are hashed in full. Along a row, one round scrambles a golden-ratio sequence from there.
    """
    rows = torch.arange(noise.row, noise.row + like.shape[0], device=like.device)[:, None]
    columns = torch.arange(noise.column, noise.column + like.shape[1], device=like.device)
    start = _mix((_mix(rows & _MASK) + (noise.key & _MASK)) & _MASK)
    return _scramble((start + (columns & _MASK) * (0x9E3779B9 - (1 << 32))) & _MASK)


def spacing(values: torch.Tensor, fmt: Format) -> torch.Tensor:
    """The distance between neighbouring values of `fmt` in each FP32 value's binade."""
    binade = (values.contiguous().view(torch.int32) & 0x7F800000).view(torch.float32)
    return binade.clamp_min(math.ldexp(1.0, fmt.min_exponent)) * math.ldexp(1.0, -fmt.mantissa_bits)


def _spread(scale: torch.Tensor, block: Block, rows: int, columns: int) -> torch.Tensor:
    """One scale for each element."""
    if block is Block.TENSOR:
        return scale
    if block is Block.SQUARE:
        scale = scale.repeat_interleave(BLOCK_SIZE, -2)[..., :rows, :]
    return scale.repeat_interleave(BLOCK_SIZE, -1)[..., :columns]


def _load(source: QTensor) -> torch.Tensor:
    values = source.data.to(torch.float32, copy=True)
    if source.scale is None:
        return values
    return values * _spread(source.scale, source.block, source.rows, source.columns)


def _block_amax(values: torch.Tensor, block: Block) -> torch.Tensor:
    height = BLOCK_SIZE if block is Block.SQUARE else 1
    down, across = block.grid(*values.shape)
    padded = F.pad(values.abs(), (0, across * BLOCK_SIZE - values.shape[1], 0, down * height - values.shape[0]))
    return padded.view(down, height, across, BLOCK_SIZE).amax((1, 3))


def _round(values: torch.Tensor, fmt: Format, draws: torch.Tensor | None) -> torch.Tensor:
    """To `fmt`: to nearest even, or, with draws, away from zero with the probability that makes it unbiased."""
    if draws is not None and fmt is not FP32:
        # Add noise to the bits that `fmt` lacks, and drop them. A subnormal is first lifted into the lowest normal
        # binade, which has the same spacing. In integers, no value that `fmt` holds can move, nor its largest overflow.
        normal, dropped = math.ldexp(1.0, fmt.min_exponent), 23 - fmt.mantissa_bits
        lift = (values.abs() < normal).float() * normal
        bits = (values.abs() + lift).view(torch.int32) + (draws >> (32 - dropped)).int()
        rounded = (bits & -(1 << dropped)).view(torch.float32) - lift
        values = torch.where(values.isfinite(), rounded.copysign(values), values)
    return values.round().nan_to_num(0.0).to(torch.int8) if fmt is INT8 else values.to(fmt.dtype)


def _encode(
    values: torch.Tensor, like: QTensor, draws: torch.Tensor | None = None, nonzero: torch.Tensor | None = None
) -> QTensor:
    """`values` in the format of `like`. Tiles and squares get new scales; a whole-tensor scale is taken as given.

    Finite values beyond a given scale saturate; infinities and NaNs become NaN.
    Where `nonzero` holds, the stored value is at least the format's smallest (its smallest normal if unscaled).
    """
    fmt, scale = like.format, like.scale
    if scale is not None:
        if like.block is not Block.TENSOR:
            scale = scale_for(_block_amax(values, like.block), fmt)
        scaled = values * _spread(scale.reciprocal(), like.block, *values.shape)
        values = torch.where(values.isfinite(), scaled.clamp(-fmt.largest, fmt.largest), math.nan)
    if nonzero is not None:
        floor = math.ldexp(1.0, fmt.min_exponent) if scale is None else fmt.smallest
        values = torch.where(nonzero, values.clamp_min(floor), values)
    return QTensor(_round(values, fmt, draws), scale, like.block)


def write(target: QTensor, encoded: QTensor, apply: torch.Tensor | None = None) -> None:
    """Copy bytes and scales, unless `apply`, which stays on the device, is false."""
    for old, new in zip(target.tensors(), encoded.tensors(), strict=True):
        if old.element_size() == 1:
            old, new = old.view(torch.uint8), new.view(torch.uint8)
        old.copy_(new if apply is None else torch.where(apply, new, old))


def _raise_amax(values: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(torch.maximum(out, values.abs().amax()))


def amax(source: QTensor, out: torch.Tensor) -> None:
    """Raise the one FP32 element of `out` to the largest magnitude in `source`. NaN beats everything."""
    _raise_amax(_load(source), out)


def cast(
    source: QTensor, target: QTensor | None, transposed: QTensor | None = None, amax: torch.Tensor | None = None
) -> None:
    """Decode `source` and round it to nearest into `target`, and its transpose into `transposed`, in one pass.

    Either side may be plain or scaled, so this quantises, decodes and re-tiles. Each output's blocks lie in its own
    orientation. `amax` is raised as by `amax`.
    """
    values = _load(source)
    if amax is not None:
        _raise_amax(values, amax)
    if target is not None:
        write(target, _encode(values, target))
    if transposed is not None:
        write(transposed, _encode(values.t().contiguous(), transposed))


def transpose(source: torch.Tensor, target: torch.Tensor) -> None:
    """Transpose a matrix of one-byte elements."""
    target.view(torch.uint8).copy_(source.view(torch.uint8).t())


def accumulate(target: QTensor, addend: QTensor, noise: Noise | None) -> None:
    """target += addend, added in FP32 and rounded stochastically if there is noise. `target` is plain or in tiles."""
    total = _load(target) + _load(addend)
    write(target, _encode(total, target, None if noise is None else uniform_draws(noise, total)))


def reduce(parts: QTensor, target: QTensor, multiplier: float) -> None:
    """target = (parts[0] + parts[1] + ...) * multiplier, added in that order in FP32 and rounded to nearest.

    `parts.data` is [parts, rows, columns], and its scales have the same leading dimension. Neither side is in squares.
    """
    values = _load(parts)
    total = values[0]
    for part in values[1:]:
        total = total + part
    write(target, _encode(total * multiplier, target))


def row_squares(source: QTensor, out: torch.Tensor) -> None:
    """out[r] = the FP32 sum of the squares of row r. The same input always gives the same bits."""
    out.copy_(_load(source).square().sum(1))


def multiply(target: QTensor, factor: torch.Tensor) -> None:
    """target *= factor for a plain matrix, in FP32 and rounded to nearest."""
    write(target, _encode(_load(target) * factor.view(()), target))


def is_residual(master: QTensor | None) -> bool:
    """Whether `master` holds only what the one-byte weight lacks."""
    return master is not None and master.format is INT8


def master_values(weight: QTensor, master: QTensor | None) -> torch.Tensor:
    """The FP32 values that the optimizer updates."""
    if master is None:
        return _load(weight)
    if is_residual(master):
        assert weight.scale is not None
        coarse = weight.data.float()
        fine = coarse + master.data.float() * (spacing(coarse, weight.format) * (1 / RESIDUAL_STEPS))
        return fine * _spread(weight.scale, weight.block, weight.rows, weight.columns)
    values = _load(master)
    if weight.scale is None:  # a plain weight can be written behind the optimizer's back, and then it wins
        values = torch.where(values.to(weight.data.dtype) == weight.data, values, weight.data.float())
    return values


def residual_of(values: torch.Tensor, weight: QTensor, draws: torch.Tensor | float = 0.5) -> torch.Tensor:
    """What the one-byte `weight`, the nearest rounding of `values`, lacks, in 254ths of its last place."""
    assert weight.scale is not None
    coarse = weight.data.float()
    scaled = values * _spread(weight.scale.reciprocal(), weight.block, weight.rows, weight.columns)
    steps = ((scaled - coarse) / spacing(coarse, weight.format) * RESIDUAL_STEPS + draws).floor()
    return steps.clamp(-127, 127).nan_to_num(0.0).to(torch.int8)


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
    """One AdamW step on stored state, in FP32, with every lossy store of state rounded stochastically.

    `weight` is plain, E4M3 in 128x128 blocks or under one scale, or int8 in 1x128 blocks. `master` is plain or in
    1x128 blocks, and the weight is then the nearest rounding of the stored master; or an unscaled int8 residual of a
    one-byte weight; or None, when the weight is its own master. `grad` and the moments are plain or in 1x128 blocks.
    A one-byte `exp_avg_sq` holds the root.

    `factors` is four FP32 values on the device: whether to step at all (0 or 1), the gradient's multiplier,
    1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t).

    A weight under one scale takes two calls. With `amax`, nothing is written, and `amax` is raised to the largest
    new weight. With `new_scale`, the weight is read under its own scale and written under the new one, which the
    caller then stores.
    """
    apply = factors[0] != 0
    root_stored = exp_avg_sq.data.element_size() == 1
    g = _load(grad) * factors[1]
    m = _load(exp_avg) * step.beta1 + g * (1 - step.beta1)
    v = _load(exp_avg_sq)
    v = (v * v if root_stored else v) * step.beta2 + (g * g) * (1 - step.beta2)
    root = v.double().sqrt().float()  # correctly rounded, which the vectorised FP32 root of some builds is not
    update = (m * factors[2]) / (root * factors[3] + step.eps)
    values = master_values(weight, master) * (1 - step.lr * step.weight_decay) - update * step.lr

    m_draws = uniform_draws(noise, values)
    v_draws, master_draws = (m_draws * _SECOND_DRAW) & _MASK, (m_draws * _MASTER_DRAW) & _MASK
    new_master = None
    if master is not None and not is_residual(master):
        new_master = _encode(values, master, master_draws)
        values = _load(new_master)
    if amax is not None:
        _raise_amax(torch.where(apply, values, 0.0), amax)
        return

    written = weight if new_scale is None else QTensor(weight.data, new_scale, Block.TENSOR)
    new_weight = _encode(values, written, master_draws if master is None else None)
    if master is not None:
        if new_master is None:
            new_master = QTensor(residual_of(values, new_weight, (master_draws >> 16).float() * 2.0**-16))
        write(master, new_master, apply)
    write(written, new_weight, apply)
    write(exp_avg, _encode(m, exp_avg, m_draws), apply)
    write(exp_avg_sq, _encode(root if root_stored else v, exp_avg_sq, v_draws, (m != 0) | (v != 0)), apply)
