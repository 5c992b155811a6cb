"""Three ways to average a bucket of gradients over the replicas.

                     who sums a row       where its mean goes     for
    SumAtOwners      its owner            nowhere                 sharded slots among few ranks
    SumAndForward    any rank, evenly     to its owner            other sharded slots
    SumAndGather     any rank, evenly     to every rank           slots that are not sharded

A row is summed in rank order whoever sums it, and the format in which its mean travels does not depend on its bucket.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fp8 import kernels
from fp8.distributed.channel import even_cuts
from fp8.distributed.link import Link, Stages
from fp8.formats import FP32, Format
from fp8.optimizer import plans
from fp8.optimizer.plans import Delivery, End, Ranges, ScatterSum, copy_all, ranks_by_lane
from fp8.optimizer.sharding import Ints, Shares, ints
from fp8.parameter.state import ParameterState
from fp8.qtensor import QTensor
from fp8.quantization import quantize
from fp8.wire import Wire, row_bytes

_FEW_RANKS = 3  # up to this many, the one owner of a whole matrix takes in every rank's copy

Shared = Mapping[ParameterState, Wire]  # gradients that automatic scaling has encoded under scales that all ranks share
Means = dict[ParameterState, QTensor]  # the rows that this rank has summed


def reductions_for(bucket: Sequence[ParameterState], link: Link, *, autoscale: bool) -> list[Reduction]:
    """The reductions that average a bucket, to be run in this order."""
    groups: dict[type[Reduction], list[ParameterState]] = {SumAndForward: [], SumAtOwners: [], SumAndGather: []}
    for slot in bucket:
        spread = link.size > plans.MOST_DIRECT_RANKS or _has_one_owner_of_many(slot, link)
        groups[SumAndGather if not slot.sharded else SumAndForward if spread else SumAtOwners].append(slot)
    return [kind(slots, link, autoscale=autoscale) for kind, slots in groups.items() if slots]


def _has_one_owner_of_many(slot: ParameterState, link: Link) -> bool:
    return slot.one_owner and link.size > _FEW_RANKS


class Reduction(abc.ABC):
    """`shares` says which rank sums which rows, and `row_bytes` what a row of each slot takes on its way there."""

    def __init__(self, slots: Sequence[ParameterState], link: Link, *, autoscale: bool) -> None:
        self.slots = list(slots)
        self.link = link
        self._shares_scale = [autoscale and slot.storage.grad_link.scaled for slot in slots]
        self.row_bytes = self._row_bytes([slot.storage.grad_link for slot in slots])
        self.shares = self._summers()
        # A node's partial sum would be rounded, and could saturate, under a shared scale.
        self._sum = ScatterSum(link, self.shares, self.row_bytes, one_hop=autoscale)

    @abc.abstractmethod
    def _summers(self) -> Shares:
        """Which rank sums which rows."""

    @abc.abstractmethod
    def stages(self, shared: Shared) -> Stages[Means]:
        """Leave the mean in the rows that this rank owns. Returns its shares of the means of `shared` gradients."""

    def _row_bytes(self, formats: Sequence[Format]) -> Ints:
        layouts = zip(self.slots, formats, self._shares_scale, strict=True)
        return ints([row_bytes(slot.columns, fmt, shares_scale=shared) for slot, fmt, shared in layouts])

    def _even_runs(self) -> Shares:
        return Shares.even(ints([slot.rows for slot in self.slots]), self.row_bytes, ranks_by_lane(self.link))

    def _average(self, shared: Shared, targets: Sequence[QTensor]) -> Stages[Means]:
        wires = [shared.get(slot) or _outgoing(slot) for slot in self.slots]
        yield from self._sum.stages(wires, targets, 1 / self.link.size)
        summed = [self.slots[index] for index, _ in self._sum.held]
        return {slot: target for slot, target in zip(summed, targets, strict=True) if slot in shared}

    def _mean(self, slot: ParameterState, flat: torch.Tensor, rows: int, fmt: Format, shared: Shared) -> Wire:
        """Under a shared scale the sum is what is rounded: the mean differs from it in its scale alone."""
        scale = shared[slot].shared_scale if slot in shared else None
        return Wire(flat.view(rows, -1), slot.columns, fmt, None if scale is None else scale * (1 / self.link.size))


def _outgoing(slot: ParameterState) -> Wire:
    """A gradient as it is sent: the accumulator itself if it is in the link's format, and otherwise a rounded copy."""
    wire = slot.grad.wire
    fmt = slot.storage.grad_link
    return wire if wire.format is fmt else Wire.encode(slot.grad.matrix, fmt)


class SumAtOwners(Reduction):
    """A reduce-scatter by ownership. Means go straight to the accumulators, unless they must saturate."""

    def _summers(self) -> Shares:
        return Shares.of_cuts([slot.cuts for slot in self.slots])

    def stages(self, shared: Shared) -> Stages[Means]:
        targets = []
        for index, rows in self._sum.held:
            slot = self.slots[index]
            if slot in shared:
                own = shared[slot].buffer[rows.start : rows.stop]
                targets.append(self._mean(slot, own, len(rows), shared[slot].format, shared).matrix())
            else:
                targets.append(slot.owned_grad)
        means = yield from self._average(shared, targets)
        for slot, mean in means.items():
            kernels.cast(mean, slot.owned_grad)
        return means


class _SumAndSend(Reduction):
    """A reduction whose means are written end to end, as one message. `mean_bytes` is what a row of each takes."""

    def __init__(self, slots: Sequence[ParameterState], link: Link, *, autoscale: bool) -> None:
        super().__init__(slots, link, autoscale=autoscale)
        self._formats = [self._mean_format(*pair) for pair in zip(slots, self._shares_scale, strict=True)]
        self.mean_bytes = self._row_bytes(self._formats)
        self._held_sizes = [len(rows) * int(self.mean_bytes[index]) for index, rows in self._sum.held]

    def _mean_format(self, slot: ParameterState, shares_scale: bool) -> Format:
        """The format in which a mean travels on."""
        return slot.storage.grad_link

    def _average_to_message(self, shared: Shared) -> Stages[tuple[torch.Tensor, Means]]:
        message = torch.empty(sum(self._held_sizes), dtype=torch.uint8, device=self.slots[0].device)
        targets = [
            self._mean(self.slots[index], flat, len(rows), self._formats[index], shared).matrix()
            for (index, rows), flat in zip(self._sum.held, message.split_with_sizes(self._held_sizes), strict=True)
        ]
        return message, (yield from self._average(shared, targets))

    def _is_stored_as_sent(self, index: int) -> bool:
        return self.slots[index].grad.wire.format is self._formats[index] and not self._shares_scale[index]


class SumAndForward(_SumAndSend):
    """Every rank sums an even part, and passes the means to their owners, so that no rank takes in much more than
    the others."""

    def __init__(self, slots: Sequence[ParameterState], link: Link, *, autoscale: bool) -> None:
        super().__init__(slots, link, autoscale=autoscale)
        self.owners = Shares.of_cuts([slot.cuts for slot in slots])
        pieces, summers = self.owners.split_by(self.shares)
        ranges = Ranges.of(pieces, self.mean_bytes)
        in_message = Ranges.end_to_end(ranges.length, np.flatnonzero(summers == link.rank))
        skipped = ints([slot.owned.start for slot in slots]) * self.mean_bytes
        in_owned_rows = Ranges(ranges.tensor, ranges.offset - skipped[ranges.tensor], ranges.length)
        self._owned = {index: len(slot.owned) for index, slot in enumerate(slots) if slot.owned}
        self._forward = Delivery(
            link,
            End(summers, in_message, ints([sum(self._held_sizes)])),
            End(pieces.rank, in_owned_rows, ints([len(slot.owned) for slot in slots]) * self.mean_bytes),
            hops=link.hops if link.size > plans.MOST_DIRECT_RANKS else None,
        )

    def _summers(self) -> Shares:
        if self.link.size > plans.MOST_DIRECT_RANKS:
            return self._even_runs()
        return Shares.of_cuts([even_cuts(slot.rows, self.link.size) for slot in self.slots])

    def _mean_format(self, slot: ParameterState, shares_scale: bool) -> Format:
        """The format that gives the same bits as `SumAtOwners`, for a slot that either reduction may get."""
        if shares_scale or _has_one_owner_of_many(slot, self.link):
            return slot.storage.grad_link
        # Only its owner knows whether a sum has widened, so that one rounds the mean.
        return slot.storage.grad if slot.storage.widen_after is None else FP32

    def stages(self, shared: Shared) -> Stages[Means]:
        message, means = yield from self._average_to_message(shared)
        targets = {}
        for index, rows in self._owned.items():
            slot = self.slots[index]
            if self._is_stored_as_sent(index):
                targets[index] = slot.grad.wire.buffer[slot.owned.start : slot.owned.stop].view(-1)
            else:
                targets[index] = message.new_empty(rows * int(self.mean_bytes[index]))
        yield from self._forward.stages([message], targets, message.device)
        for index, rows in self._owned.items():
            if not self._is_stored_as_sent(index):
                slot = self.slots[index]
                mean = self._mean(slot, targets[index], rows, self._formats[index], shared)
                kernels.cast(mean.matrix(), slot.owned_grad)
        return means


class SumAndGather(_SumAndSend):
    """An all-reduce: every rank sums an even run of the bucket's rows, and all of them gather the means."""

    def __init__(self, slots: Sequence[ParameterState], link: Link, *, autoscale: bool) -> None:
        super().__init__(slots, link, autoscale=autoscale)
        sizes = self.shares.bytes_by_rank(self.mean_bytes, link.size)
        # Gathered across nodes and then within one, the runs lie in their own order.
        self._gathers: list[tuple[Link, list[int]]] = [(link, sizes.tolist())]
        if link.hops is not None:
            within, across = link.hops
            by_node = sizes.reshape(across.size, within.size)
            self._gathers = [(across, by_node[:, within.rank].tolist()), (within, by_node.sum(0).tolist())]
        self._whole_sizes: list[int] = (ints([slot.rows for slot in slots]) * self.mean_bytes).tolist()

    def _summers(self) -> Shares:
        return self._even_runs()

    def stages(self, shared: Shared) -> Stages[Means]:
        gathered, means = yield from self._average_to_message(shared)
        for link, sizes in self._gathers:
            gathered = yield from link.gather_flat(gathered, sizes)
        targets, sources = [], []
        for index, (slot, flat) in enumerate(
            zip(self.slots, gathered.split_with_sizes(self._whole_sizes), strict=True)
        ):
            narrow = slot.storage.grad
            fmt = self._formats[index]
            # A replica that saw fewer micro-batches has not widened, and this one must stay equal to it.
            rounds = slot.grad.wire.format is not narrow and (fmt is not narrow or self._shares_scale[index])
            if self._is_stored_as_sent(index) and not rounds:
                targets.append(slot.grad.wire.buffer.view(-1))
                sources.append(flat)
            else:
                mean = self._mean(slot, flat, slot.rows, fmt, shared).matrix()
                kernels.cast(quantize(mean, narrow) if rounds else mean, slot.grad.matrix)
        copy_all(targets, sources)
        return means
