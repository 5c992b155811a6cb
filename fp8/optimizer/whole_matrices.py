"""From the rows that a rank stores to the matrices that Muon orthogonalises, and back.

A parameter may hold several matrices (experts; Q, K and V), and a matrix may be cut among tensor-parallel ranks. Those
ranks take as many parameters at a time as they are, a round. One all-to-all brings each parameter whole to one of them,
and another returns the pieces. So no rank repeats another's work, and each sends its own share twice, however many
they are.

The pieces are joined in rank order, which for gate and up is not the order of the whole matrix's rows. That does not
matter: orthogonalising commutes with any reordering of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8 import kernels
from fp8.distributed.link import Link
from fp8.formats import FORMAT_OF_DTYPE, Format
from fp8.qtensor import QTensor
from fp8.wire import Wire, row_bytes

# Of whole matrices, [count, outputs, inputs], which it may overwrite.
Transform = Callable[[torch.Tensor], torch.Tensor]
_BATCH_ELEMENTS = 1 << 26  # small matrices are transformed together, up to this many values


@dataclass(frozen=True)
class Peers:
    """Those `ranks` of a link that hold the pieces of the same matrices. All the link's ranks take each round."""

    link: Link
    ranks: range
    format: Format | None = None  # on the wire; None is the dtype of what is sent


@dataclass(frozen=True)
class MatrixLayout:
    """The matrices in a parameter's rows."""

    count: int = 1  # that lie one below the other
    height: int | None = None  # of each, where padding follows
    sections: tuple[int, ...] = ()  # the rows go round these heights, and each has a matrix of its own
    peers: Peers | None = None
    axis: int = 0  # along which each matrix is cut among the peers


def transform_pieces(pieces: torch.Tensor, layout: MatrixLayout, transform: Transform) -> None:
    """In place. `pieces` is [ranks, rows, columns]: one parameter, as each of its peers has it."""
    stacked = pieces.unflatten(1, (layout.count, -1))[:, :, : layout.height]
    sections = list(layout.sections) or [stacked.shape[2]]
    for batch in stacked.split(max(1, _BATCH_ELEMENTS * layout.count // pieces.numel()), 1):
        for section in batch.unflatten(2, (-1, sum(sections))).split(sections, 3):
            # From [rank, matrix, turn, row, column], the rank goes before the axis that it continues.
            ordered = section.movedim(0, 3 if layout.axis else 1)
            width = ordered.shape[3:].numel() if layout.axis else ordered.shape[4]
            ordered.copy_(transform(ordered.reshape(len(ordered), -1, width)).reshape(ordered.shape))


def transform_round(
    parameters: Iterable[torch.Tensor], jobs: Sequence[tuple[MatrixLayout, Transform]]
) -> Iterator[torch.Tensor]:
    """This rank's rows of some parameters, transformed. They have the same peers, and do not outnumber them.

    They are taken and given one at a time, and in between exist only as they travel.
    """
    peers = jobs[0][0].peers
    if peers is None:
        (rows,) = parameters
        transform_pieces(rows[None], *jobs[0])
        yield rows
        return
    message, forms = _joined(parameters, peers.format)
    link, place, first = peers.link, peers.ranks.index(peers.link.rank), peers.ranks.start
    sizes = [form.nbytes for form in forms]
    by_home, from_each = [0] * link.size, [0] * link.size
    by_home[first : first + len(jobs)] = sizes
    if place < len(jobs):
        from_each[first : peers.ranks.stop] = [sizes[place]] * len(peers.ranks)

    message = link.run(link.exchange(message, by_home, from_each), message.device)
    if place < len(jobs):
        form = forms[place]
        pieces = form.matrix(message).dequantize(form.dtype)
        transform_pieces(pieces.view(-1, form.rows, form.columns), *jobs[place])
        kernels.cast(QTensor(pieces), form.matrix(message))
        del pieces
    message = link.run(link.exchange(message, from_each, by_home), message.device)
    for form, returned in zip(forms, message.split(sizes), strict=True):
        yield form.matrix(returned).dequantize(form.dtype)


class _Form(NamedTuple):
    """One rank's rows of a parameter in a message."""

    rows: int
    columns: int
    dtype: torch.dtype
    format: Format

    @property
    def nbytes(self) -> int:
        return self.rows * row_bytes(self.columns, self.format)

    def matrix(self, message: torch.Tensor) -> QTensor:
        return Wire(message.view(-1, self.nbytes // self.rows), self.columns, self.format).matrix()


def _joined(parameters: Iterable[torch.Tensor], fmt: Format | None) -> tuple[torch.Tensor, list[_Form]]:
    parts, forms = [], []
    for rows in parameters:
        forms.append(_Form(rows.shape[0], rows.shape[1], rows.dtype, fmt or FORMAT_OF_DTYPE[rows.dtype]))
        parts.append(Wire.encode(QTensor(rows), forms[-1].format).buffer.view(-1))
    return torch.cat(parts), forms
