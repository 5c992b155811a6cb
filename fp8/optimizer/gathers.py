"""Two ways to give every replica a bucket of sharded weights, as they are stored: bytes and scales alike."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from fp8.distributed.link import Link, Stages
from fp8.formats import Block
from fp8.optimizer import plans
from fp8.optimizer.plans import Delivery, End, Pieces, Ranges, copy_all
from fp8.optimizer.sharding import Ints, Shares, ints, offsets, totals
from fp8.parameter.state import ParameterState

_ALIGNMENT = 16  # NCCL moves this many bytes at a time where it can


def gather_for(bucket: Sequence[ParameterState], link: Link) -> GatherFromOwners | EvenOutAndGather:
    return (EvenOutAndGather if link.size > plans.MOST_DIRECT_RANKS else GatherFromOwners)(bucket, link)


def _stored_bytes(slots: Sequence[ParameterState]) -> list[torch.Tensor]:
    """Every weight's data and then the scales, which go last so that they put no data out of alignment."""
    weights = [slot.weight for slot in slots]
    parts = [weight.data for weight in weights] + [weight.scale for weight in weights if weight.scale is not None]
    return [part.view(-1).view(torch.uint8) for part in parts]


def _owned_bytes(slots: Sequence[ParameterState]) -> tuple[Shares, Ints]:
    """Who owns what of `_stored_bytes`, taken as matrices one byte wide, and the size of each."""
    data, scales = [], []
    for slot in slots:
        weight = slot.weight
        rows = ints(slot.cuts)
        data.append(rows * weight.columns * weight.data.element_size())
        if weight.scale is not None:
            heights = np.minimum(rows, 1) if weight.block is Block.TENSOR else -(-rows // weight.block.height)
            scales.append(heights * weight.scale.shape[1] * weight.scale.element_size())
    cuts = ints(data + scales)
    return Shares.of_cuts(cuts), cuts.sum(1)


class GatherFromOwners:
    """`channel.gather_pieces`, planned once: each rank sends what it owns, however much that is."""

    def __init__(self, slots: Sequence[ParameterState], link: Link) -> None:
        self.slots = list(slots)
        self.link = link
        owners, sizes = _owned_bytes(slots)
        ranges = Ranges(owners.matrix, owners.start, owners.rows)
        self.bytes_by_rank: list[int] = owners.bytes_by_rank(np.ones_like(sizes), link.size).tolist()
        self._own = Pieces(ranges[np.flatnonzero(owners.rank == link.rank)], sizes)
        by_rank = np.argsort(owners.rank, kind="stable")
        others = ints(by_rank[owners.rank[by_rank] != link.rank])
        self._targets = Pieces(ranges[others], sizes)
        rank = owners.rank[others]
        length = owners.rows[others]
        message_starts = offsets(totals(rank, length, link.size))
        self._sources = Pieces(Ranges(rank, offsets(length) - message_starts[rank], length), ints(self.bytes_by_rank))

    def stages(self) -> Stages[None]:
        stored = _stored_bytes(self.slots)
        gathered = yield from self.link.gather(self._own.packed(stored, stored[0].device), self.bytes_by_rank)
        copy_all(self._targets.of(stored), self._sources.of(gathered))


class EvenOutAndGather:
    """Owners first hand every rank an equal run of the bucket's bytes. One plain all-gather then lays it out whole."""

    def __init__(self, slots: Sequence[ParameterState], link: Link) -> None:
        self.slots = list(slots)
        self.link = link
        owners, sizes = _owned_bytes(slots)
        self._sizes: list[int] = sizes.tolist()
        self._total = total = sum(self._sizes)
        self._run = run = _ALIGNMENT * max(1, -(-total // (_ALIGNMENT * link.size)))
        self.bytes_by_rank = [run] * link.size
        ranks = ints(np.arange(link.size))
        pieces, holders = owners.split_by(Shares.of_runs(sizes, np.clip(total - ranks * run, 0, run), ranks))
        in_run = Ranges.end_to_end(pieces.rows, np.flatnonzero(holders == link.rank))
        source = End(pieces.rank, Ranges(pieces.matrix, pieces.start, pieces.rows), sizes)
        self._even_out = Delivery(link, source, End(holders, in_run, ints([run])), hops=link.hops)

    def stages(self) -> Stages[None]:
        stored = _stored_bytes(self.slots)
        run = stored[0].new_empty(self._run)
        yield from self._even_out.stages(stored, [run], run.device)
        gathered = yield from self.link.gather_equal(run)
        copy_all(stored, gathered[: self._total].split_with_sizes(self._sizes))
