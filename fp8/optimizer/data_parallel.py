"""Data parallelism: gradients are reduced, and sharded weights gathered, in buckets beside the computation.

This file decides when a bucket goes; `reductions` and `gathers` plan how, once. Neither bucket size nor overlap can
change a result.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fp8 import _torch_private as private
from fp8.distributed.link import Link, Pending, Stages
from fp8.kernels.transfers import upload
from fp8.optimizer.autoscale import AutoScale
from fp8.optimizer.gathers import gather_for
from fp8.optimizer.reductions import Means, Shared, reductions_for
from fp8.parameter.state import ParameterState

BUCKET_ELEMENTS = 40_000_000
_IN_FLIGHT = 2  # buckets under way at once, which bounds the memory of their messages


def _buckets(slots: Sequence[ParameterState], elements: int) -> list[list[ParameterState]]:
    buckets: list[list[ParameterState]] = []
    filled = elements
    for slot in slots:
        if filled >= elements:
            buckets.append([])
            filled = 0
        buckets[-1].append(slot)
        filled += slot.rows * slot.columns
    return buckets


class GradientReducer:
    """Averages gradients over a link: on every rank, or on the owner's alone for sharded slots."""

    def __init__(
        self,
        slots: Sequence[ParameterState],
        link: Link,
        *,
        bucket_elements: int = BUCKET_ELEMENTS,
        overlap: bool = True,
        autoscale: bool = False,
        late: Collection[ParameterState] = (),
        finish_with_backward: bool = False,
        find_unused: bool = False,
    ) -> None:
        """`slots` come in forward order. `late` ones wait for `finish`, as their caller still has copies to add.

        A parameter that no rank used gets a gradient of zeros, or, with `find_unused`, none.
        """
        self.link = link
        self.overlap = overlap
        self.finish_with_backward = finish_with_backward
        self.peers = [self]  # the reducers of all of an optimizer's groups, which finish together and in this order
        self._slots = list(slots)
        self._find_unused = find_unused
        early = [slot for slot in reversed(slots) if slot not in late]
        self.buckets = _buckets(early, bucket_elements) + _buckets([s for s in slots if s in late], bucket_elements)
        self.autoscales: list[AutoScale | None] = []
        for bucket in self.buckets:
            sizes = [slot.rows * slot.columns for slot in bucket if slot.storage.grad_link.scaled]
            self.autoscales.append(AutoScale(link, sizes, bucket[0].device) if autoscale and sizes else None)
        self.reductions = [reductions_for(bucket, link, autoscale=autoscale) for bucket in self.buckets]
        self._late = set(late)
        self._syncing = True
        self._unreduced = self._finish_queued = False
        self._callback: Callable[[], object] = lambda: None  # the queued one, for as long as its backward pass lives
        self._ready: set[ParameterState] = set()
        self._unused: set[ParameterState] = set()
        self._started = 0
        self._in_flight: list[Pending[None]] = []
        for slot in slots:
            slot.on_gradient = self._on_gradient

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this context only accumulate."""
        was = self._syncing
        self._syncing = False
        try:
            yield
        finally:
            self._syncing = was

    @property
    def interrupted(self) -> bool:
        """Between backward passes: whether the last one raised. `finish` then makes the calls that it still owed."""
        return self.finish_with_backward and (self._finish_queued or self._started > 0)

    def _on_gradient(self, slot: ParameterState) -> None:
        if self._finish_queued and self._callback() is None:
            if self._started:
                raise RuntimeError(
                    "an earlier backward pass raised while its gradients were being reduced: to skip that batch, "
                    "call optimizer.zero_grad() on every rank"
                )
            self._ready = set()
            self._finish_queued = False
        self._unreduced = True
        if not self._syncing:
            return
        if self.finish_with_backward:
            self._queue_finish()
        if slot in self._ready and any(slot in bucket for bucket in self.buckets[: self._started]):
            raise RuntimeError(
                f"{slot.name} got a second gradient while its first was being reduced, as a weight shared between "
                "reentrant checkpoints does: use use_reentrant=False, or overlap=False"
            )
        if self.overlap and slot not in self._late:
            self._ready.add(slot)
            # In a fixed order, so that ranks whose gradients arrive in different orders still agree.
            while self._started < len(self.buckets) and self._ready.issuperset(self.buckets[self._started]):
                self._start_next()

    def _queue_finish(self) -> None:
        if not self._finish_queued:
            callback = self._end_of_backward  # a new object, which autograd alone keeps
            self._finish_queued = True
            self._callback = weakref.ref(callback)
            private.queue_callback(callback)

    @private.disable_dynamo
    def _end_of_backward(self) -> None:
        self._finish_queued = False
        checkpoint = private.current_autograd_node()
        if checkpoint is None:
            self.finish()
            return
        # Only a reentrant checkpoint's inner pass has ended. The outer one goes on with the nodes before it.
        for node, _ in checkpoint.next_functions:
            if node is not None:
                _once_before(node, self._queue_finish)

    def _start_next(self) -> None:
        if len(self._in_flight) == _IN_FLIGHT:
            self._in_flight.pop(0).wait()
        for pending in self._in_flight:
            pending.advance()
        bucket = self.buckets[self._started]
        self._unused.update(slot for slot in bucket if slot.parameter.grad is None)
        for slot in bucket:
            slot.require_gradient()
            slot.grad.resume_local_sum()
            if slot.grad.probe is not None:
                slot.grad.probe.leaving(slot.grad.matrix)
        self._in_flight.append(self.link.start(self._reduce(self._started), bucket[0].device))
        self._started += 1

    def finish(self) -> None:
        """Reduce whatever has not been since the last backward pass, and wait for it."""
        if any(peer._unreduced for peer in self.peers):  # even where this rank has no gradient, a replica may have one
            for peer in self.peers:
                peer._unreduced = True
        for peer in self.peers:
            peer._finish()

    def _finish(self) -> None:
        while self._unreduced and self._started < len(self.buckets):
            self._start_next()
        for pending in self._in_flight:
            pending.wait()
        if self._find_unused and self._started:
            self._drop_unused()
        self._in_flight = []
        self._ready, self._unused = set(), set()
        self._started = 0
        self._unreduced = self._finish_queued = False

    def _drop_unused(self) -> None:
        """Take back the zeros of parameters that no rank used. A rank that used all of them never waits for this."""
        device = self._slots[0].device
        if self._unused:
            used = upload([slot not in self._unused for slot in self._slots], torch.uint8, device)
        else:
            used = torch.ones(len(self._slots), dtype=torch.uint8, device=device)
        Pending(self.link.all_reduce_plain(used, dist.ReduceOp.MAX)).wait()
        if self._unused:
            for slot, anywhere in zip(self._slots, used.tolist(), strict=True):
                if not anywhere:
                    slot.parameter.grad = None

    def _reduce(self, index: int) -> Stages[None]:
        """Average one bucket. `reductions` names the three ways in which a gradient can go."""
        autoscale = self.autoscales[index]
        yield from self._average(index, {}) if autoscale is None else self._average_autoscaled(index, autoscale)
        for slot in self.buckets[index]:
            slot.grad.hold_mean((slot.owned, self.link.size) if slot.sharded else None)

    def _average(self, index: int, shared: Shared) -> Stages[Means]:
        means: Means = {}
        for reduction in self.reductions[index]:
            means |= yield from reduction.stages(shared)
        return means

    def _average_autoscaled(self, index: int, autoscale: AutoScale) -> Stages[None]:
        """The FP8-LM paper's reduction: agree on scales, average under them, and count what saturated."""
        scaled = [slot for slot in self.buckets[index] if slot.storage.grad_link.scaled]
        wires = yield from autoscale.encode([slot.grad.matrix for slot in scaled])
        means = yield from self._average(index, dict(zip(scaled, wires, strict=True)))
        yield from autoscale.observe([means.get(slot) for slot in scaled])


def _once_before(node: torch.autograd.graph.Node, action: Callable[[], None]) -> None:
    def hook(_: object) -> None:
        handle.remove()
        action()

    handle = node.register_prehook(hook)


class WeightGatherer:
    """Sends each owner's rows of the weights to the other ranks, as they are stored."""

    def __init__(self, slots: Sequence[ParameterState], link: Link, bucket_elements: int = BUCKET_ELEMENTS) -> None:
        """`slots` come in forward order."""
        self.link = link
        self.buckets = _buckets(slots, bucket_elements)
        self.plan()
        self._bucket_of = {slot: index for index, bucket in enumerate(self.buckets) for slot in bucket}
        self._arrived = self._started = len(self.buckets)
        self._in_flight: list[Pending[None]] = []

    def plan(self) -> None:
        """Lay out the messages for the weights' present formats."""
        self.gathers = [gather_for(bucket, self.link) for bucket in self.buckets]

    def start(self) -> None:
        """The owned rows have changed. Nothing may read a weight before `wait` has been called for it."""
        self.wait()
        for slot in self._bucket_of:
            slot.changed()
        self._arrived = self._started = 0
        self._fill()

    def _fill(self) -> None:
        while self._started < len(self.buckets) and len(self._in_flight) < _IN_FLIGHT:
            gather = self.gathers[self._started]
            self._in_flight.append(self.link.start(gather.stages(), gather.slots[0].device))
            self._started += 1

    def wait(self, slots: Sequence[ParameterState] | None = None) -> None:
        """Wait until these weights, or all of them, are whole. Weights of other groups are passed over."""
        last = len(self.buckets) - 1 if slots is None else max((self._bucket_of.get(s, -1) for s in slots), default=-1)
        while self._arrived <= last:
            self._in_flight.pop(0).wait()
            self._arrived += 1
            self._fill()


@dataclass
class DataParallelGroup:
    """Parameters that have the same replicas, with what reduces their gradients and gathers their weights.

    `norm_group` holds the ranks whose counted, owned rows together make up these gradients once. It is None if this
    rank's alone do. Every rank must have the same groups in the same order, even those in which it holds nothing.
    """

    slots: Collection[ParameterState]
    reducer: GradientReducer | None = None
    gatherer: WeightGatherer | None = None
    norm_group: dist.ProcessGroup | None = None

    def sum_over_shards(self, value: torch.Tensor) -> None:
        """Add up, in place, a value to which each rank of `norm_group` contributes."""
        if self.norm_group is not None:
            dist.all_reduce(value, group=self.norm_group)
