"""Collectives in a wire format: `Channel` for one matrix, and functions that put several into one message a rank.

A reduction is an all-to-all followed by a sum in FP32, in rank order. Adding in FP8 along a ring would round once
for every rank, and its error would grow with their number; this rounds once however many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fp8 import _torch_private as private
from fp8 import kernels
from fp8.distributed.link import Link, Pending, Stages
from fp8.formats import FORMAT_OF_DTYPE, Block, Format
from fp8.qtensor import QTensor
from fp8.quantization import as_tensor
from fp8.wire import Wire

Cuts = Sequence[Sequence[int]]  # cuts[i][r]: how many rows of matrix i fall to rank r, in rank order


def even_cuts(rows: int, ranks: int) -> list[int]:
    return [rows // ranks + (rank < rows % ranks) for rank in range(ranks)]


def scatter_sum(
    link: Link,
    wires: Sequence[Wire],
    cuts: Cuts,
    targets: Sequence[QTensor],
    multiplier: float = 1.0,
    one_hop: bool = False,
) -> Stages[None]:
    """Write this rank's rows of each matrix's sum over ranks, times `multiplier`, to its target.

    Wires under a shared scale need `one_hop`: a node's partial sum would be rounded, and could saturate, under it.
    """
    if link.hops is not None and not one_hop:
        within, link = link.hops
        lane = [cut[within.rank :: within.size] for cut in cuts]
        partial = [w.like(w.buffer.new_empty(sum(cut), w.row_bytes)) for w, cut in zip(wires, lane, strict=True)]
        yield from _hop(within, wires, cuts, [wire.matrix() for wire in partial], 1.0)
        wires = partial
        cuts = lane
    yield from _hop(link, wires, cuts, targets, multiplier)


def _hop(link: Link, wires: Sequence[Wire], cuts: Cuts, targets: Sequence[QTensor], multiplier: float) -> Stages[None]:
    """Piece p of each matrix goes to rank p modulo the link's size, which sums what it gets."""
    size = link.size
    sizes = [[rows * wire.row_bytes for rows in cut] for wire, cut in zip(wires, cuts, strict=True)]
    if len(wires) == 1 and len(cuts[0]) == size:
        send = wires[0].buffer.view(-1)
    else:
        pieces = [wire.buffer.view(-1).split(split) for wire, split in zip(wires, sizes, strict=True)]
        send = torch.cat([piece for rank in range(size) for matrix in pieces for piece in matrix[rank::size]])
    send_sizes = [sum(sum(split[rank::size]) for split in sizes) for rank in range(size)]
    received = yield from link.exchange(send, send_sizes, [send_sizes[link.rank]] * size)
    del send
    parts = received.view(size, send_sizes[link.rank]).split([sum(split[link.rank :: size]) for split in sizes], 1)
    for wire, part, target in zip(wires, parts, targets, strict=True):
        if part.numel():
            kernels.reduce(wire.like(part.unflatten(1, (target.rows, wire.row_bytes))).matrix(), target, multiplier)


def gather_pieces(link: Link, pieces: Sequence[Sequence[torch.Tensor]]) -> Stages[None]:
    """`pieces[i][r]` is flat bytes that are up to date on rank r. Copy each to every rank, in place."""
    by_rank = list(zip(*pieces, strict=True))
    sizes = [[piece.numel() for piece in held] for held in by_rank]
    gathered = yield from link.gather(torch.cat(by_rank[link.rank]), [sum(split) for split in sizes])
    others = [rank for rank in range(link.size) if rank != link.rank]
    arrived = (zip(by_rank[rank], gathered[rank].split(sizes[rank]), strict=True) for rank in others)
    pairs = [pair for message in arrived for pair in message if pair[0].numel()]
    if pairs:
        private.foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def forward_pieces(link: Link, pieces: Sequence[Sequence[torch.Tensor]], owners: Sequence[int]) -> Stages[None]:
    """As `gather_pieces`, but the pieces of matrix i are copied to rank `owners[i]` alone."""
    order = sorted(range(len(pieces)), key=owners.__getitem__)
    send_sizes = [0] * link.size
    for matrix, owner in zip(pieces, owners, strict=True):
        send_sizes[owner] += matrix[link.rank].numel()
    expected = [[pieces[i][rank] for i in order if owners[i] == link.rank] for rank in range(link.size)]
    send = torch.cat([pieces[i][link.rank] for i in order])
    received = yield from link.exchange(send, send_sizes, [sum(map(len, message)) for message in expected])
    targets = [piece for message in expected for piece in message if piece.numel()]
    if targets:
        private.foreach_copy_(targets, received.split([len(piece) for piece in targets]))


def wire_pieces(wire: Wire, cut: Sequence[int]) -> Sequence[torch.Tensor]:
    """A wire's bytes, rank by rank."""
    return wire.buffer.view(-1).split([rows * wire.row_bytes for rows in cut])


def weight_pieces(weight: QTensor, cut: Sequence[int]) -> list[Sequence[torch.Tensor]]:
    """A stored weight's bytes rank by rank, and then the bytes of its scales likewise."""
    row_bytes = weight.columns * weight.data.element_size()
    pieces: list[Sequence[torch.Tensor]] = [weight.data.view(-1).view(torch.uint8).split([n * row_bytes for n in cut])]
    if weight.scale is not None:
        heights = [min(rows, 1) if weight.block is Block.TENSOR else -(-rows // weight.block.height) for rows in cut]
        pieces.append(weight.scale.view(-1).view(torch.uint8).split([4 * n * weight.scale.shape[1] for n in heights]))
    return pieces


@dataclass(frozen=True)
class Channel:
    """A link with a wire format; with none, matrices travel in their own dtype. Rows are scattered and gathered.

    A matrix is encoded on the caller's stream. Were that left to the side stream, the GEMM that should overlap the
    transfer would take every SM before NCCL's kernel was ready. The `_now` forms are for results needed at once.
    """

    link: Link
    format: Format | None

    def encode(self, matrix: torch.Tensor) -> Wire:
        source = QTensor.of(matrix)
        wire = Wire.encode(source, self.format or FORMAT_OF_DTYPE[matrix.dtype])
        if self.link.probe is not None and self.format is not None:
            self.link.probe.encoded(source, wire.matrix())
        return wire

    def all_gather(self, wire: Wire) -> Pending[QTensor]:
        """Every rank's rows, in rank order and still encoded: a GEMM can read them as they are."""
        return self.link.start(self.all_gather_stages(wire), wire.buffer.device, keep=wire)

    def all_gather_now(self, wire: Wire) -> QTensor:
        return wire.like(self.link.run(self.link.gather_equal(wire.buffer), wire.buffer.device)).matrix()

    def reduce_scatter(self, matrix: torch.Tensor) -> Pending[torch.Tensor]:
        """This rank's share of the rows of the sum."""
        if self.format is None:
            return self.link.start(self.reduce_scatter_stages(matrix), matrix.device, keep=matrix)
        wire = self.encode(matrix)
        return self.link.start(self._scatter_sum(wire, matrix.dtype), matrix.device, keep=wire)

    def reduce_scatter_now(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.link.run(self.reduce_scatter_stages(matrix), matrix.device)

    def all_reduce(self, matrix: torch.Tensor) -> Pending[torch.Tensor]:
        """The sum, with the same bits on every rank. `matrix` may be overwritten."""
        if self.format is None:
            return self.link.start(self.all_reduce_stages(matrix), matrix.device, keep=matrix)
        wire = self.encode(matrix)
        return self.link.start(self._sum(wire, matrix.dtype), matrix.device, keep=wire)

    def all_reduce_now(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.link.run(self.all_reduce_stages(matrix), matrix.device)

    def all_gather_stages(self, wire: Wire) -> Stages[QTensor]:
        gathered = yield from self.link.gather_equal(wire.buffer)
        return wire.like(gathered).matrix()

    def reduce_scatter_stages(self, matrix: torch.Tensor) -> Stages[torch.Tensor]:
        if self.format is None and not matrix.is_cpu and matrix.shape[0] % self.link.size == 0:
            # NCCL's own sends the least. gloo's is an all-reduce in disguise and sends twice that.
            return self.link.reduce_scatter_plain(matrix)
        return self._scatter_sum(self.encode(matrix), matrix.dtype)

    def all_reduce_stages(self, matrix: torch.Tensor) -> Stages[torch.Tensor]:
        if self.format is not None:
            return (yield from self._sum(self.encode(matrix), matrix.dtype))
        matrix = matrix.contiguous()
        yield from self.link.all_reduce_plain(matrix)
        return matrix

    def _in_equal_shares(self, rows: int) -> bool:
        """Whether a sum of so many rows takes one all-to-all of equal parts, which needs no lists of sizes."""
        return self.link.hops is None and rows > 0 and rows % self.link.size == 0

    def _scatter_sum(self, wire: Wire, dtype: torch.dtype) -> Stages[torch.Tensor]:
        link = self.link
        buffer = wire.buffer
        rows, row_bytes = buffer.shape
        total = buffer.new_empty(rows // link.size + (link.rank < rows % link.size), wire.columns, dtype=dtype)
        if self._in_equal_shares(rows):
            parts = yield from link.exchange_equal(buffer.view(link.size, -1, row_bytes))
            kernels.reduce(wire.like(parts).matrix(), QTensor(total), 1.0)
        else:
            yield from scatter_sum(link, [wire], [even_cuts(rows, link.size)], [QTensor(total)])
        return total

    def _sum(self, wire: Wire, dtype: torch.dtype) -> Stages[torch.Tensor]:
        link = self.link
        if self._in_equal_shares(wire.rows):
            shares = wire.buffer.view(link.size, -1, wire.row_bytes)
            parts = yield from link.exchange_equal(shares)
            own = shares[link.rank]
            kernels.reduce(wire.like(parts).matrix(), wire.like(own).matrix(), 1.0)
            del parts
            wire = wire.like((yield from link.gather_equal(own)))
        else:
            yield from all_reduce_wires(link, [wire])
        return as_tensor(wire.matrix(), dtype)


def all_reduce_wires(link: Link, wires: list[Wire]) -> Stages[None]:
    """Replace each wire by its sum over the ranks."""
    cuts = [even_cuts(wire.rows, link.size) for wire in wires]
    shares = [wire.like(wire.buffer.split(cut)[link.rank]).matrix() for wire, cut in zip(wires, cuts, strict=True)]
    yield from scatter_sum(link, wires, cuts, shares)
    yield from gather_pieces(link, [wire_pieces(wire, cut) for wire, cut in zip(wires, cuts, strict=True)])
