"""Exchanges that are worked out once, and then run at every step.

A plan holds sizes and no tensor, so it stays right when a sum widens or a weight moves. Running it takes a few calls
for each matrix: the pieces of one are cut by a single `split_with_sizes`, and pieces that adjoin are joined beforehand.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fp8 import _torch_private as private
from fp8 import kernels
from fp8.distributed.link import Link, Stages
from fp8.optimizer.sharding import Ints, Shares, ints, offsets, totals
from fp8.qtensor import QTensor
from fp8.wire import Wire

# Up to this many ranks, a bucket's shards go round them about evenly, so each rank exchanges its own rows.
# Among more, most ranks own none of a given matrix, and a bucket is cut into even runs whoever owns its rows.
MOST_DIRECT_RANKS = 32

Flat = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]  # flat bytes, by number


@dataclass(frozen=True, eq=False)
class Ranges:
    """Range i is `length[i]` bytes of flat tensor number `tensor[i]`, from `offset[i]` on."""

    tensor: Ints
    offset: Ints
    length: Ints

    @staticmethod
    def of(shares: Shares, row_bytes: Ints) -> Ranges:
        width = row_bytes[shares.matrix]
        return Ranges(shares.matrix, shares.start * width, shares.rows * width)

    @staticmethod
    def end_to_end(length: Ints, order: Ints) -> Ranges:
        """The ranges that `order` lists, laid in that order in one tensor. The others must not be used."""
        offset = np.zeros_like(length)
        offset[order] = offsets(length[order])
        return Ranges(np.zeros_like(length), offset, length)

    def __getitem__(self, chosen: Ints) -> Ranges:
        return Ranges(self.tensor[chosen], self.offset[chosen], self.length[chosen])

    def joined(self) -> Ranges:
        """The same bytes in the same order, in as few ranges as possible."""
        kept = self[np.flatnonzero(self.length)]
        begins = np.ones(len(kept.length), dtype=bool)
        begins[1:] = (np.diff(kept.tensor) != 0) | (np.diff(kept.offset) != kept.length[:-1])
        length = totals(np.cumsum(begins) - 1, kept.length, int(begins.sum()))
        return Ranges(kept.tensor[begins], kept.offset[begins], length)


class Pieces:
    """Cuts ranges, which are not empty and do not overlap, out of flat tensors of `sizes` bytes."""

    def __init__(self, ranges: Ranges, sizes: Ints) -> None:
        self.lengths: list[int] = ranges.length.tolist()
        self._splits: dict[int, list[int]] = {}
        order = np.zeros_like(ranges.length)
        count = 0
        for tensor in np.unique(ranges.tensor).tolist():
            inside = ranges.tensor == tensor
            starts = ranges.offset[inside]
            edges = np.unique(np.concatenate([ints([0, sizes[tensor]]), starts, starts + ranges.length[inside]]))
            self._splits[tensor] = np.diff(edges).tolist()
            order[inside] = count + np.searchsorted(edges, starts)
            count += len(edges) - 1
        self._order: list[int] = order.tolist()

    def of(self, tensors: Flat) -> list[torch.Tensor]:
        splits = [tensors[tensor].split_with_sizes(sizes) for tensor, sizes in self._splits.items()]
        return list(map(list(itertools.chain.from_iterable(splits)).__getitem__, self._order))

    def packed(self, tensors: Flat, device: torch.device) -> torch.Tensor:
        """The pieces end to end. A lone one is not copied."""
        pieces = self.of(tensors)
        if len(pieces) > 1:
            return torch.cat(pieces)
        return pieces[0] if pieces else torch.empty(0, dtype=torch.uint8, device=device)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        private.foreach_copy_(list(targets), list(sources))


def ranks_by_lane(link: Link) -> Ints:
    """Every node's first rank, then every node's second, and so on.

    If consecutive runs fall to ranks in this order, each hop's messages are consecutive too.
    """
    width = 1 if link.hops is None else link.hops[0].size
    return ints(np.arange(link.size).reshape(-1, width).T.reshape(-1))


def _sorted_by(peers: Ints, chosen: Ints) -> Ints:
    return chosen[np.argsort(peers[chosen], kind="stable")]


class _Hop:
    """One all-to-all of a sum. Range i holds `rows[i]` rows of `matrix[i]`, and goes to rank `peers[i]` of the link."""

    def __init__(self, link: Link, ranges: Ranges, sizes: Ints, matrix: Ints, rows: Ints, peers: Ints) -> None:
        self._link = link
        mine = peers == link.rank
        self._send = Pieces(ranges[ints(np.argsort(peers, kind="stable"))].joined(), sizes)
        self._send_sizes: list[int] = totals(peers, ranges.length, link.size).tolist()
        self._receive_sizes = [self._send_sizes[link.rank]] * link.size
        matrices, part = np.unique(matrix[mine], return_inverse=True)
        self.matrices: list[int] = matrices.tolist()  # those that this rank gets rows of
        self.rows: list[int] = totals(part, rows[mine], len(matrices)).tolist()
        self.sizes: list[int] = totals(part, ranges.length[mine], len(matrices)).tolist()

    def exchange(self, sources: Flat, device: torch.device) -> Stages[Sequence[torch.Tensor]]:
        """For each of `matrices`, every rank's bytes of it: [ranks, bytes]."""
        link = self._link
        received = yield from link.exchange(self._send.packed(sources, device), self._send_sizes, self._receive_sizes)
        return received.view(link.size, self._receive_sizes[0]).split_with_sizes(self.sizes, 1) if self.sizes else ()

    def add(self, wires: Sequence[Wire], parts: Sequence[torch.Tensor], sums: Sequence[QTensor], factor: float) -> None:
        for matrix, rows, part, target in zip(self.matrices, self.rows, parts, sums, strict=True):
            kernels.reduce(wires[matrix].like(part.view(self._link.size, rows, -1)).matrix(), target, factor)


class ScatterSum:
    """`channel.scatter_sum`, for any shares that give a rank one run of a matrix at most, and with the same bits.

    `held` lists this rank's shares, as the matrix's index and its rows.
    """

    def __init__(self, link: Link, shares: Shares, row_bytes: Ints, *, one_hop: bool) -> None:
        ranges = Ranges.of(shares, row_bytes)
        matrix = shares.matrix
        rows = shares.rows
        peers = shares.rank
        sizes = totals(matrix, ranges.length, len(row_bytes))
        mine = np.flatnonzero(peers == link.rank)
        self.held = [(int(matrix[i]), range(shares.start[i], shares.start[i] + rows[i])) for i in mine]
        self._within: _Hop | None = None
        if link.hops is not None and not one_hop:
            within, link = link.hops
            self._within = _Hop(within, ranges, sizes, matrix, rows, peers % within.size)
            lane = np.flatnonzero(peers % within.size == within.rank)
            ranges, sizes = Ranges.end_to_end(ranges.length, lane)[lane], ints([ranges.length[lane].sum()])
            matrix = matrix[lane]
            rows = rows[lane]
            peers = peers[lane] // within.size
        self._last = _Hop(link, ranges, sizes, matrix, rows, peers)

    def stages(self, wires: Sequence[Wire], targets: Sequence[QTensor], multiplier: float) -> Stages[None]:
        """Write the sum of each share in `held`, times `multiplier`, to its target."""
        sources = [wire.buffer.view(-1) for wire in wires]
        device = wires[0].buffer.device
        if self._within is not None:
            sources = [(yield from self._sum_within_node(self._within, wires, sources))]
        self._last.add(wires, (yield from self._last.exchange(sources, device)), targets, multiplier)

    @staticmethod
    def _sum_within_node(hop: _Hop, wires: Sequence[Wire], sources: Sequence[torch.Tensor]) -> Stages[torch.Tensor]:
        parts = yield from hop.exchange(sources, sources[0].device)
        partial = sources[0].new_empty(sum(hop.sizes))
        layout = zip(hop.matrices, hop.rows, partial.split_with_sizes(hop.sizes), strict=True)
        hop.add(wires, parts, [wires[matrix].like(flat.view(rows, -1)).matrix() for matrix, rows, flat in layout], 1.0)
        return partial


@dataclass(frozen=True, eq=False)
class End:
    """One end of a `Delivery`: the rank that has each range, where it lies there, and this rank's tensors' sizes."""

    rank: Ints
    ranges: Ranges
    sizes: Ints


class Delivery:
    """Copies ranges of bytes, each from one rank to one other or to itself.

    With `hops` a range goes within its node first, so that NCCL needs buffers for no peers beyond those of a sum.
    """

    def __init__(self, link: Link, source: End, target: End, *, hops: tuple[Link, Link] | None) -> None:
        legs = [(link, source.rank, target.rank, source.rank, target.rank)]
        if hops is not None:
            within, across = hops
            (from_node, from_lane), (to_node, to_lane) = (np.divmod(end.rank, within.size) for end in (source, target))
            relay = from_node * within.size + to_lane
            legs = [(within, source.rank, relay, from_lane, to_lane), (across, relay, target.rank, from_node, to_node)]
        self._legs: list[tuple[Link, Pieces, list[int], list[int]]] = []
        ranges = source.ranges
        sizes = source.sizes
        length = source.ranges.length
        for hop, sender, receiver, from_peer, to_peer in legs:
            leaving = _sorted_by(to_peer, np.flatnonzero(sender == link.rank))
            arriving = _sorted_by(from_peer, np.flatnonzero(receiver == link.rank))
            send_sizes = totals(to_peer[leaving], length[leaving], hop.size)
            receive_sizes = totals(from_peer[arriving], length[arriving], hop.size)
            pieces = Pieces(ranges[leaving].joined(), sizes)
            self._legs.append((hop, pieces, send_sizes.tolist(), receive_sizes.tolist()))
            ranges = Ranges.end_to_end(length, arriving)
            sizes = receive_sizes.sum(keepdims=True)
        self._targets = Pieces(target.ranges[arriving].joined(), target.sizes)

    def stages(self, sources: Flat, targets: Flat, device: torch.device) -> Stages[None]:
        for link, pieces, send_sizes, receive_sizes in self._legs:
            sources = [(yield from link.exchange(pieces.packed(sources, device), send_sizes, receive_sizes))]
        copy_all(self._targets.of(targets), sources[0].split_with_sizes(self._targets.lengths))
