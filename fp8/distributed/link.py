"""A process group that moves bytes, and counts them. The backend never adds one-byte values: it only carries them.

A collective of several stages is a generator that starts a transfer, yields its handle, and carries on once that has
arrived. `Pending` runs one beside the computation. The handle is None for a transfer that was queued on the current
stream, which needs no waiting for.

Only transfers of CPU tensors are made with `async_op`. With it, PyTorch would run NCCL on the group's own stream, at
normal priority. Without it NCCL's kernel is queued on the current stream, and the host still does not wait.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from fp8.probes import LinkProbe

T = TypeVar("T")
Stages = Generator[Any, None, T]
Waiting = Callable[[], AbstractContextManager[Any]]  # entered wherever the computation waits for a collective


def run(stages: Stages[T]) -> T:
    """All stages, one after another, on the current stream."""
    try:
        while True:
            if (transfer := next(stages)) is not None:
                transfer.wait()
                del transfer  # which holds its buffers, and the next stage can reuse them
    except StopIteration as finished:
        result: T = finished.value
        return result


class Pending(Generic[T]):
    """A collective under way. `wait` returns its result.

    On a GPU every stage is queued at once on a side stream, as waiting there blocks a stream and not the host. On a
    CPU a stage starts when `advance` or `wait` is called, so all ranks start them in the same order.

    No stream is recorded on any tensor, which would delay the reuse of its memory. Messages are allocated, sent and
    freed in the side stream's order, and inputs are held here until the stream that made them has waited for it.
    """

    _done: torch.cuda.Event | None = None

    def __init__(
        self,
        stages: Stages[T],
        stream: torch.cuda.Stream | None = None,
        keep: object = None,
        waiting: Waiting | None = None,
    ) -> None:
        """`keep` holds the inputs, which the allocator must not reuse while the side stream reads them."""
        self._stages: Stages[T] | None = stages if stream is None else None
        self._transfer: Any = None
        self._keep = keep
        self._waiting = waiting
        if stream is None:
            self.advance()
            return
        # This wait also makes it safe for the side stream to reuse its own earlier results once they are freed.
        self._origin = torch.cuda.current_stream(stream.device)
        stream.wait_stream(self._origin)
        with torch.cuda.stream(stream):
            self._result: T = run(stages)
            self._done = stream.record_event()

    def advance(self) -> None:
        """Wait for the transfer in flight, if there is one, and start the next stage."""
        if self._stages is None:
            return
        if self._transfer is not None:
            if self._waiting is None:
                self._transfer.wait()
            else:
                with self._waiting():
                    self._transfer.wait()
            self._transfer = None  # which holds its buffers, and the next stage can reuse them
        try:
            self._transfer = next(self._stages)
        except StopIteration as finished:
            self._result = finished.value
            self._stages = self._transfer = None

    def wait(self) -> T:
        while self._stages is not None:
            self.advance()
        if self._done is not None:
            current = torch.cuda.current_stream(self._origin.device)
            if self._waiting is None:
                current.wait_event(self._done)
            else:
                with self._waiting():
                    current.wait_event(self._done)
            if current != self._origin:
                self._origin.wait_event(self._done)
        self._keep = self._done = None
        return self._result

    def __del__(self) -> None:
        """Wait for a collective that an exception left behind, as it may still be writing to its inputs."""
        if self._done is not None:
            self._origin.wait_event(self._done)


_FEW_HOLDERS = 16
# PyTorch renamed these two, and warns about the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


@dataclass
class Meter:
    """Payload bytes that this rank has sent to others."""

    sent: int = 0
    waiting: Waiting | None = None  # set by whoever times the link


class Link:
    """The ranks of `group`. With `hops`, ranks exchange within their node first and across nodes second."""

    def __init__(self, group: dist.ProcessGroup | None = None, meter: Meter | None = None) -> None:
        self.group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("this rank is not a member of the process group")
        self.meter = meter or Meter()
        self.probe: LinkProbe | None = None
        self.hops: tuple[Link, Link] | None = None  # within this rank's node, and across nodes
        self._stream: torch.cuda.Stream | None = None

    def split_by_node(self, node: object = None, **group_options: Any) -> Link:
        """Use two hops if the group spans several nodes with the same number of its ranks, above one, on each.

        Every rank of the job must call this, each on its own link. `node` defaults to the host and torchrun's node.
        """
        node = (socket.gethostname(), os.environ.get("GROUP_RANK")) if node is None else node
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (tuple(dist.get_process_group_ranks(self.group or dist.group.WORLD)), node))
        mine = []
        for members in sorted({members for members, _ in everyone}):
            nodes = [everyone[rank][1] for rank in members]
            width = nodes.count(nodes[0])
            regular = all(nodes.count(at) == width and at == nodes[i - i % width] for i, at in enumerate(nodes))
            if not regular or width in (1, len(members)):
                continue
            within = [members[start : start + width] for start in range(0, len(members), width)]
            for ranks in within + [members[offset::width] for offset in range(width)]:
                group: Any = dist.new_group(list(ranks), **group_options)
                if dist.get_rank() in ranks:
                    mine.append(Link(group, self.meter))
        if mine:
            self.hops = mine[0], mine[1]
        return self

    def start(self, stages: Stages[T], device: torch.device, keep: object = None) -> Pending[T]:
        """Set a collective going beside the computation."""
        if device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(device, priority=-1)
        return Pending(stages, self._stream if device.type == "cuda" else None, keep, self.meter.waiting)

    def run(self, stages: Stages[T], device: torch.device) -> T:
        """The result of a collective that nothing overlaps. On a GPU it needs no side stream, and no events."""
        if self.meter.waiting is None:
            return run(stages)
        with self.meter.waiting():
            return run(stages)

    def exchange(self, send: torch.Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Stages[Any]:
        """All-to-all of flat bytes. Returns what arrived, in rank order."""
        received = send.new_empty(sum(receive_sizes))
        self.meter.sent += sum(send_sizes) - send_sizes[self.rank]
        sizes = list(receive_sizes), list(send_sizes)
        yield dist.all_to_all_single(received, send, *sizes, self.group, async_op=send.is_cpu)
        return received

    def exchange_equal(self, send: torch.Tensor) -> Stages[Any]:
        """All-to-all in which `send[r]` goes to rank r. Returns what arrived, in the same shape."""
        received = send.new_empty(send.shape)
        self.meter.sent += (self.size - 1) * send.nbytes // self.size
        yield dist.all_to_all_single(received, send, group=self.group, async_op=send.is_cpu)
        return received

    def gather_equal(self, own: torch.Tensor) -> Stages[Any]:
        """All-gather of as many bytes from each rank, joined along the first dimension."""
        gathered = own.new_empty(self.size * own.shape[0], *own.shape[1:])
        self.meter.sent += (self.size - 1) * own.nbytes
        yield dist.__dict__[_ALL_GATHER](gathered, own, self.group, async_op=own.is_cpu)
        return gathered

    def gather_flat(self, own: torch.Tensor, sizes: Sequence[int]) -> Stages[Any]:
        """All-gather, in one hop, of `sizes[r]` flat bytes from rank r, which are about equal. Returns them joined."""
        if min(sizes) == max(sizes) > 0:
            return (yield from self.gather_equal(own))
        return (yield from self.exchange(own.repeat(self.size), [own.numel()] * self.size, sizes))

    def gather(self, own: torch.Tensor, sizes: Sequence[int]) -> Stages[Any]:
        """All-gather of `sizes[r]` flat bytes from rank r, with no padding on the wire. Returns each rank's bytes."""
        if len(set(sizes)) == 1 and sizes[0]:
            return (yield from self.gather_equal(own)).split(list(sizes))
        holders = [rank for rank, size in enumerate(sizes) if size]
        if len(holders) <= _FEW_HOLDERS and max(sizes) * self.size > 2 * sum(sizes):
            # An all-to-all would need a copy for each rank on the holder, and send them all through its one link.
            held = [own if rank == self.rank else own.new_empty(size) for rank, size in enumerate(sizes)]
            self.meter.sent += (self.size - 1) * own.numel()
            for rank in holders:
                yield dist.broadcast(held[rank], group=self.group, async_op=own.is_cpu, group_src=rank)
            return held
        if self.hops is None:
            received = yield from self.exchange(own.repeat(self.size), [own.numel()] * self.size, sizes)
            return received.split(list(sizes))
        within, across = self.hops
        lanes = [list(sizes[offset :: within.size]) for offset in range(within.size)]
        lane = torch.cat((yield from across.gather(own, lanes[within.rank])))
        gathered = yield from within.gather(lane, [sum(sizes) for sizes in lanes])
        pieces = [block.split(sizes) for block, sizes in zip(gathered, lanes, strict=True)]
        return [pieces[rank % within.size][rank // within.size] for rank in range(self.size)]

    def all_reduce_plain(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Stages[None]:
        """The backend's own all-reduce, in place, counted as a ring sends it."""
        self.meter.sent += 2 * (self.size - 1) * tensor.numel() * tensor.element_size() // self.size
        yield dist.all_reduce(tensor, op, self.group, async_op=tensor.is_cpu)

    def reduce_scatter_plain(self, matrix: torch.Tensor) -> Stages[Any]:
        """The backend's own reduce-scatter, of as many rows to each rank. Returns this rank's rows of the sum."""
        total = matrix.new_empty(matrix.shape[0] // self.size, matrix.shape[1])
        self.meter.sent += (self.size - 1) * total.nbytes
        yield dist.__dict__[_REDUCE_SCATTER](total, matrix.contiguous(), group=self.group, async_op=matrix.is_cpu)
        return total
