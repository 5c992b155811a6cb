"""How saved state returns to a parameter: byte for byte where the formats match, and requantised otherwise.

This is the one policy for an optimizer's `state_dict` and for the trainer's checkpoints. The weight and its master are
decided together, and so are the moments, because a residual or a second moment means little without its partner.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import torch

from fp8 import kernels
from fp8.formats import INT8, Block
from fp8.parameter.state import ParameterState
from fp8.qtensor import QTensor

Parts = Mapping[str, QTensor]  # the owned rows of a "weight", a "master" or moments, by name
Layout = tuple[torch.dtype, Block | None]  # a part's dtype, and the block of its scales if it has any
WEIGHT_PARTS = "weight", "master"


class Saved(Protocol):
    """One parameter's saved state. Rows are numbered as in this rank's whole matrix, not from its shard's start."""

    same_partition: bool  # whether it was divided among tensor-parallel ranks as it is now

    def chunks(self) -> Sequence[range]:
        """The owned rows, in runs of whole blocks that are small enough to read at once."""

    def layout(self, part: str) -> Layout | None:
        """How a part is stored, or None if it is not."""

    def stored(self, part: str, rows: range) -> QTensor:
        """A part's bytes and scales."""

    def values(self, rows: range) -> torch.Tensor:
        """The parameter's most precise values, in FP32."""

    def moment(self, name: str, rows: range) -> torch.Tensor:
        """A moment's values, in FP32."""


def restore_weight(slot: ParameterState, saved: Saved) -> bool:
    """Set the owned rows of the master and the weight. True if they came back byte for byte."""
    if copy_bytes(slot, saved, WEIGHT_PARTS):
        slot.refresh_weight()
        return True
    for rows in [slot.owned] if slot.storage.weight is Block.TENSOR else saved.chunks():
        slot.assign(saved.values(rows), rows.start)
    return False


def restore_moments(slot: ParameterState, saved: Saved) -> bool:
    """Set the owned rows of the moments. True if they came back byte for byte."""
    if copy_bytes(slot, saved, slot.moments):
        return True
    for rows in saved.chunks():
        slot.set_moments({name: saved.moment(name, rows) for name in slot.moments}, rows.start)
    return False


def copy_bytes(slot: ParameterState, saved: Saved, names: Collection[str]) -> bool:
    """Copy the named parts if all of them are stored alike, and say whether they were."""
    own = {name: part for name, part in stored_parts(slot).items() if name in names}
    if not saved.same_partition or any(saved.layout(name) != _layout(own.get(name)) for name in names):
        return False
    for name, part in own.items():
        for rows in saved.chunks():
            targets = _in_shard(slot, part, rows).tensors()
            for target, source in zip(targets, saved.stored(name, rows).tensors(), strict=True):
                target.copy_(source)
    return True


def master_parts(slot: ParameterState) -> dict[str, QTensor]:
    """The owned rows of the master and of the weight, unless that can be derived from a full master."""
    parts = {} if slot.master is None else {"master": slot.master}
    if slot.master is None or slot.master.format is INT8:
        parts["weight"] = slot.owned_weight
    return parts


def stored_parts(slot: ParameterState) -> dict[str, QTensor]:
    """What must be saved of a parameter: the owned rows of its moments and its `master_parts`."""
    return {**slot.moments, **master_parts(slot)}


def values_of(parts: Parts) -> torch.Tensor:
    """The FP32 values that some `master_parts` stand for."""
    if "weight" in parts:
        return kernels.master_values(parts["weight"], parts.get("master"))
    return parts["master"].dequantize()


def _layout(part: QTensor | None) -> Layout | None:
    return None if part is None else (part.data.dtype, None if part.scale is None else part.block)


def _in_shard(slot: ParameterState, part: QTensor, rows: range) -> QTensor:
    return part.slice_rows(rows.start - slot.owned.start, rows.stop - slot.owned.start)


class InMemory:
    """`stored_parts` of the rows that `slot` owns, in any formats, as a `Saved` of one chunk."""

    same_partition = True

    def __init__(self, slot: ParameterState, parts: Parts) -> None:
        self._slot = slot
        self._parts = parts

    def chunks(self) -> list[range]:
        return [self._slot.owned] if self._slot.owned else []

    def layout(self, part: str) -> Layout | None:
        return _layout(self._parts.get(part))

    def stored(self, part: str, rows: range) -> QTensor:
        return self._parts[part]

    def values(self, rows: range) -> torch.Tensor:
        return values_of(self._parts)

    def moment(self, name: str, rows: range) -> torch.Tensor:
        return self._slot.moments.decode(name, self._parts[name])
