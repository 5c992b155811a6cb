"""A rank's weights, masters and moments on their way into a checkpoint and out of one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from fp8.formats import Block
from fp8.parameter.published import spread_masters
from fp8.parameter.restore import WEIGHT_PARTS, Layout, restore_moments, restore_weight, stored_parts
from fp8.parameter.state import slot_shape
from fp8.qtensor import QTensor
from megatron.fp8lm.checkpoint.manifest import (
    Placement,
    StoredParameter,
    data_key,
    overlap,
    scale_key,
    scaling_prefix,
    shifted,
)
from megatron.fp8lm.checkpoint.reader import Checkpoint, stripes
from megatron.fp8lm.checkpoint.shards import Piece

if TYPE_CHECKING:
    from fp8.optimizer.adamw import AdamW
    from megatron.fp8lm.model.parameters import Entry, Partition
    from megatron.fp8lm.parallel.expert_parallel import ExpertPartition
    from megatron.fp8lm.parallel.topology import Topology


class Health(Protocol):
    """The divergence watch, as checkpoints use it."""

    @property
    def is_healthy(self) -> bool: ...

    def expect_another_level(self) -> None: ...


class TrainingState(Protocol):
    """The part of a trainer that checkpoints save and restore."""

    topology: Topology
    entries: list[Entry]
    optimizer: AdamW
    iteration: int
    consumed_samples: int

    @property
    def watch(self) -> Health: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def placement_of(entry: Entry) -> Placement:
    return _placement(entry.partition)


def _placement(partition: Partition) -> Placement:
    axis = 1 if len(partition.shape) == 1 else partition.axis or 0
    return Placement(*slot_shape(partition.local_shape), axis, tuple(partition.spans()), partition.first_column)


def collect(trainer: TrainingState, with_optimizer: bool) -> tuple[dict[str, StoredParameter], list[Piece]]:
    """What this rank writes, as views of the live state. Each element falls to one rank of the job."""
    topology, optimizer = trainer.topology, trainer.optimizer
    optimizer.finish_weights()
    steps = dict(zip(optimizer.slots, optimizer.steps.tolist(), strict=True))
    parameters, pieces = {}, []
    for position, entry in enumerate(trainer.entries):
        slot = entry.slot
        replicas = topology.replicas_of(entry.partition)
        falls_here = slot.sharded or position % replicas.size == replicas.rank
        if not (entry.primary and slot.owned and falls_here):
            continue
        parts = {part: held for part, held in stored_parts(slot).items() if with_optimizer or part in WEIGHT_PARTS}
        blocks = {part: None if held.scale is None else held.block.value for part, held in parts.items()}
        placements = {_tensor_rank(entry): placement_of(entry)}
        parameters[entry.name] = StoredParameter(entry.partition.shape, blocks, placements, int(steps[slot]))
        pieces += [piece for part, held in parts.items() for piece in _pieces(entry, part, held)]
    for name, values in optimizer.scaling_state().items() if with_optimizer else ():
        pieces.append(Piece(scaling_prefix(topology.rank) + name, tuple(values.shape), (0,) * values.dim(), values))
    return parameters, pieces


def _tensor_rank(entry: Entry) -> int:
    return 0 if entry.partition.axis is None else entry.partition.rank


def _pieces(entry: Entry, part: str, held: QTensor) -> Iterator[Piece]:
    slot, shape = entry.slot, entry.partition.shape
    for box in placement_of(entry).boxes(slot.owned):
        data = held.data[box._replace(rows=shifted(box.rows, -slot.owned.start)).local]
        corner = (box.global_row, box.global_column)[-len(shape) :]
        yield Piece(data_key(entry.name, part), shape, corner, data[0] if len(shape) == 1 else data)
    if held.scale is not None:
        down, across = held.block.grid(slot.rows, slot.columns)
        first = 0 if held.block is Block.TENSOR else held.block.grid(slot.owned.start, 1)[0]
        grid = (down, 1 if entry.partition.axis is None else entry.partition.ranks, across)
        yield Piece(scale_key(entry.name, part), grid, (first, _tensor_rank(entry), 0), held.scale.unsqueeze(1))


def restore(trainer: TrainingState, checkpoint: Checkpoint, with_optimizer: bool) -> bool:
    """Set the rows that this rank owns. True if all came back byte for byte, and none was requantised."""
    optimizer, exact, steps = trainer.optimizer, True, {}
    for entry in trainer.entries:
        slot = entry.slot
        steps[slot] = checkpoint.parameters[entry.name].steps if with_optimizer else 0
        if not slot.owned:
            continue
        saved = (_SavedExperts if entry.partition.of_experts else _SavedParameter)(entry, checkpoint)
        exact &= restore_weight(slot, saved)
        if with_optimizer:
            exact &= restore_moments(slot, saved)
        else:
            slot.moments.zero_()
            spread_masters(slot)
    optimizer.steps.copy_(torch.tensor([steps[slot] for slot in optimizer.slots]))
    return exact


class _SavedParameter:
    """A rank's piece of one parameter in a checkpoint, as `fp8.parameter.restore` reads it."""

    def __init__(self, entry: Entry, checkpoint: Checkpoint) -> None:
        self._entry = entry
        self._checkpoint = checkpoint
        placements = checkpoint.parameters[entry.name].placements
        self.same_partition = placements.get(_tensor_rank(entry)) == placement_of(entry)

    def chunks(self) -> list[range]:
        return stripes(self._entry.slot.owned, self._entry.slot.columns)

    def layout(self, part: str) -> Layout | None:
        return self._checkpoint.layout(self._entry.name, part)

    def stored(self, part: str, rows: range) -> QTensor:
        return self._checkpoint.stored(self._entry.name, part, _tensor_rank(self._entry), rows)

    def values(self, rows: range) -> torch.Tensor:
        return self._local(partial(self._checkpoint.values, self._entry.name), rows)

    def moment(self, name: str, rows: range) -> torch.Tensor:
        return self._local(partial(self._checkpoint.moment, self._entry.name, name), rows)

    def _local(self, read: Callable[[range, range], torch.Tensor], rows: range) -> torch.Tensor:
        return local_values(read, self._entry.partition, self._entry.slot.device, rows)


class _SavedExperts(_SavedParameter):
    """No block spans two experts, so their bytes also serve at another --expert-model-parallel-size."""

    def __init__(self, entry: Entry, checkpoint: Checkpoint) -> None:
        super().__init__(entry, checkpoint)
        saved, own = checkpoint.parameters[entry.name], cast("ExpertPartition", entry.partition)
        self._holders: list[tuple[int, range]] = []  # ranks of the saved run, and which of our rows each one's are
        ranks = len(saved.placements)
        whole_experts = ranks % own.shards == 0 and own.experts % (ranks // own.shards) == 0
        one_scale = Block.TENSOR.value in saved.parts.values()
        if self.same_partition or one_scale or not whole_experts or len(own.shape) == 1:
            return
        then = [replace(own, rank=rank, ranks=ranks) for rank in range(own.rank % own.shards, ranks, own.shards)]
        if all(saved.placements.get(each.rank) == _placement(each) for each in then):
            self.same_partition = True
            for each in then:
                first = (each.local_experts.start - own.local_experts.start) * own.padded_height
                self._holders.append((each.rank, range(first, first + each.local_shape[0])))

    def stored(self, part: str, rows: range) -> QTensor:
        if not self._holders:
            return super().stored(part, rows)
        pieces = [
            self._checkpoint.stored(self._entry.name, part, rank, shifted(shared, -held.start))
            for rank, held in self._holders
            if (shared := overlap(rows, held))
        ]
        data, *scale = (torch.cat(each) for each in zip(*(piece.tensors() for piece in pieces), strict=True))
        return QTensor(data, scale[0] if scale else None, pieces[0].block)


def local_values(
    read: Callable[[range, range], torch.Tensor], partition: Partition, device: torch.device, rows: range | None = None
) -> torch.Tensor:
    """A rank's matrix, or some rows of it, from a reader of global rows and columns."""
    placement = _placement(partition)
    rows = range(placement.rows) if rows is None else rows
    values = torch.zeros(len(rows), placement.columns, dtype=torch.float32, device=device)
    for box in placement.boxes(rows):
        down = shifted(box.rows, box.global_row - box.rows.start)
        across = shifted(box.columns, box.global_column - box.columns.start)
        values[box._replace(rows=shifted(box.rows, -rows.start)).local].copy_(read(down, across))
    return values
