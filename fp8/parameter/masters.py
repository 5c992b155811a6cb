"""What a user's write to an FP8 weight does to its master, which holds finer digits than any read shows.

- Values that were read from the weight and come back unchanged, or slightly edited, keep those digits.
- A master that is overwritten after the weight was copied waits on the host until the next step, and returns if the
  copy is written back: that is how averaged weights are swapped in for an evaluation.
- Loading an optimizer's state never changes a weight. A saved master that does not belong to the present weight waits
  in the same way for the model's state, so the two load in either order.
- An int8 scale is no power of two, so a 16-bit read of the weight does not round back to the same bytes. Its scales
  wait too, for the rows of which this rank has no master.
"""

from __future__ import annotations

import math

import torch

from fp8 import kernels
from fp8.formats import FP32, INT8, Block
from fp8.parameter.published import spread_masters
from fp8.parameter.restore import WEIGHT_PARTS, InMemory, Parts, copy_bytes, master_parts, restore_weight, values_of
from fp8.parameter.state import ParameterState, weight_format
from fp8.qtensor import QTensor
from fp8.quantization import quantize

_WAITING = 2  # masters kept for one weight: enough for a swap within a swap


def copied(part: QTensor, device: torch.device | str) -> QTensor:
    data, *scale = (tensor.to(device, copy=True) for tensor in part.tensors())
    return QTensor(data, scale[0] if scale else None, part.block)


def weight_of(parts: Parts, block: Block) -> QTensor:
    """The one-byte weight when `parts` were its state. A full master gives it in these blocks."""
    return parts["weight"] if "weight" in parts else quantize(parts["master"], weight_format(block), block)


def _rounding(slot: ParameterState, parts: Parts, block: Block | None = None) -> torch.Tensor:
    """What a read of the FP8 weight showed when `parts` were its state."""
    return weight_of(parts, block or slot.weight.block).dequantize(slot.dtype)


def _set_aside(slot: ParameterState, parts: Parts) -> None:
    if slot.optimizer is not None:
        waiting = slot.optimizer.waiting_masters.setdefault(slot, [])
        waiting.append({name: copied(part, "cpu") for name, part in parts.items() if name in WEIGHT_PARTS})
        del waiting[:-_WAITING]


def _recall(slot: ParameterState, owned: torch.Tensor) -> Parts | None:
    """The waiting master of which these values are a copy."""
    waiting = [] if slot.optimizer is None else slot.optimizer.waiting_masters.get(slot, [])
    for index in reversed(range(len(waiting))):
        parts = {name: copied(part, slot.device) for name, part in waiting[index].items()}
        if any(torch.equal(owned, seen.float()) for seen in (values_of(parts).to(slot.dtype), _rounding(slot, parts))):
            return parts
    return None


def set_scales_aside(slot: ParameterState, scales: torch.Tensor) -> None:
    """Keep the scales of a whole int8 weight whose values may be written back."""
    if slot.optimizer is not None:
        waiting = slot.optimizer.waiting_scales.setdefault(slot, [])
        waiting.append(scales.to("cpu", copy=True))
        del waiting[:-_WAITING]


def _recall_bytes(slot: ParameterState, values: torch.Tensor) -> QTensor | None:
    """The int8 weight under waiting scales of which these values are a read."""
    for scales in reversed([] if slot.optimizer is None else slot.optimizer.waiting_scales.get(slot, [])):
        weight = QTensor(torch.ones_like(slot.weight.data), scales.to(slot.device), Block.TILE)
        weight.data.copy_((values / weight.dequantize()).round_().clamp_(-INT8.largest, INT8.largest))
        if torch.equal(weight.dequantize(slot.dtype).float(), values):
            return weight
    return None


def before_write(slot: ParameterState) -> None:
    """Set the master aside if the user holds a copy of the weight."""
    if slot.copied_at == slot.clock.step:
        if slot.master is not None and slot.owned:
            _set_aside(slot, master_parts(slot))
        if slot.storage.weight is Block.TILE and (slot.sharded or slot.master is None):
            set_scales_aside(slot, slot.weight.tensors()[1])
    slot.copied_at = None


def overwrite(slot: ParameterState, values: torch.Tensor, *, loading: bool) -> None:
    """Take a user's FP32 values for the whole weight. Those that come from a state dict are never taken for edits."""
    rows = slice(slot.owned.start, slot.owned.stop)
    values = values.reshape(slot.rows, slot.columns)
    recalled = _recall(slot, values[rows]) if slot.owned else None
    whole = _recall_bytes(slot, values) if recalled is not None or slot.master is None or not slot.owned else None
    if recalled is not None or whole is not None:
        before_write(slot)
        slot.assign(values)
        if whole is not None:
            for target, source in zip(slot.weight.tensors(), whole.tensors(), strict=True):
                target.copy_(source)
        if recalled is not None:
            restore_weight(slot, InMemory(slot, recalled))
        return
    rounded, master = slot.weight.dequantize(slot.dtype).float(), slot.master_values()
    exported = master.to(slot.dtype).float()
    if torch.equal(values, rounded) or (not slot.sharded and torch.equal(values, exported)):
        return
    merged = values.clone()
    merged[rows] = _with_finer_digits(values[rows], master, exported, rounded[rows], loading=loading)
    before_write(slot)
    slot.assign(merged)
    if loading and slot.spreads and slot.clock.step == 0:
        spread_masters(slot)


def _with_finer_digits(
    values: torch.Tensor, master: torch.Tensor, exported: torch.Tensor, rounded: torch.Tensor, *, loading: bool
) -> torch.Tensor:
    """`values`, with what the master knows beyond the read from which they were computed, if there was one."""
    nonzero = values != 0
    for seen in (exported, rounded):  # a mask, a clamp or new rows; chance leaves far fewer than a quarter unchanged
        unchanged = (values == seen) & nonzero
        if 4 * int(unchanged.sum()) > int(nonzero.sum()):
            return torch.where(unchanged, master, values)
    if loading:
        return values
    # A small edit, as in `p.data = 0.999 * p.data`. Values near the master would contain its finer digits, and an edit
    # of the rounding does not. The bound on the edit's size keeps the noise in that test under a sixth.
    edit, finer = values - rounded, master - rounded
    energy, bound = finer.square().sum(), min(8.0, math.sqrt(values.numel()) / 6)
    if edit.square().sum() < bound**2 * energy and (edit * finer).sum() < energy / 2:
        return torch.where(nonzero, master + edit, values)
    return values


def load(slot: ParameterState, parts: Parts) -> None:
    """Take the master from an optimizer's saved state, without changing what the weight stands for."""
    if not slot.owned:
        return
    if slot.weight.scale is None:  # where a plain weight is not its master's rounding, the weight counts
        if slot.master is not None and not copy_bytes(slot, InMemory(slot, parts), WEIGHT_PARTS):
            kernels.cast(QTensor(values_of(parts)), slot.master)
    elif belongs(slot, parts):
        restore_weight(slot, InMemory(slot, parts))
    else:
        _set_aside(slot, parts)


def belongs(slot: ParameterState, parts: Parts, block: Block | None = None) -> bool:
    """Whether the present weight is the saved one, as the model's dtype and this level's master have rounded it.

    `block` is the saved weight's, where that is known to differ from the present one.
    """
    rounded = _rounding(slot, parts, block)
    if torch.equal(slot.owned_weight.dequantize(slot.dtype), rounded):
        return True
    present, limits = slot.master_values(), torch.finfo(slot.dtype)
    relative = limits.eps + (0.0 if slot.storage.master is FP32 else 2.0**-10)
    integers = slot.weight.format is INT8

    def matches(saved: torch.Tensor) -> bool:
        allowed = relative * (saved.abs() + 2.0**-10 * saved.abs().max() + limits.tiny)
        if integers and slot.storage.master in (INT8, None):  # whose steps are the same for all values
            allowed += saved.abs().max() / INT8.largest ** (1 if slot.master is None else 2)
        return bool(((present - saved).abs() <= allowed).all())

    # A sharded model saves its weights' own values, and int8 does not round those to the very same bytes.
    return matches(values_of(parts)) or (integers and matches(rounded.float()))
