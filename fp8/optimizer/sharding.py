"""Which data-parallel rank reduces, and may own, which rows of each parameter. No shard cuts a scale's block."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fp8.formats import BLOCK_SIZE

Ints = NDArray[np.int64]


def ints(values: object) -> Ints:
    return np.asarray(values, dtype=np.int64)


def offsets(lengths: Ints) -> Ints:
    """Where each piece starts, if they are laid end to end."""
    return np.cumsum(lengths) - lengths


def totals(keys: Ints, values: Ints, count: int) -> Ints:
    """The sum of the values for each key below `count`."""
    sums = np.zeros(count, dtype=np.int64)
    np.add.at(sums, keys, values)
    return sums


@dataclass(frozen=True, eq=False)
class Shares:
    """Which rank has which rows. Share i is `rows[i]` rows of matrix `matrix[i]` from row `start[i]`, on `rank[i]`.

    Shares are listed by matrix and then by row, and cover every row once.
    """

    matrix: Ints
    start: Ints
    rows: Ints
    rank: Ints

    @staticmethod
    def of_cuts(cuts: Sequence[Sequence[int]] | Ints) -> Shares:
        """`cuts[i][r]` rows of matrix i fall to rank r, in rank order."""
        table = ints(cuts)
        matrix, rank = np.nonzero(table)
        rows = table[matrix, rank]
        return Shares(matrix, offsets(rows) - offsets(table.sum(1))[matrix], rows, rank)

    @staticmethod
    def of_runs(heights: Ints, lengths: Ints, ranks: Ints) -> Shares:
        """Matrices of these heights, one below the other, cut into runs of `lengths[k]` rows for `ranks[k]`."""
        run, matrix, start, rows = _overlaps(lengths, heights)
        return Shares(matrix, start, rows, ranks[run])

    @staticmethod
    def even(heights: Ints, row_bytes: Ints, ranks: Ints) -> Shares:
        """One run of rows for each of `ranks`, in that order. A run is within one row of the mean in bytes."""
        ends = np.cumsum(heights * row_bytes)
        wanted = ends[-1] * np.arange(1, len(ranks)) // len(ranks)
        matrix = np.searchsorted(ends, wanted)
        width = row_bytes[matrix]
        edges = np.cumsum(heights)[matrix] - (ends[matrix] - wanted + width // 2) // width
        return Shares.of_runs(heights, np.diff(edges, prepend=0, append=heights.sum()), ranks)

    def split_by(self, other: Shares) -> tuple[Shares, Ints]:
        """These shares, cut wherever `other` cuts the same matrices, and the rank that `other` gives each piece."""
        theirs, own, skipped, rows = _overlaps(other.rows, self.rows)
        return Shares(self.matrix[own], self.start[own] + skipped, rows, self.rank[own]), other.rank[theirs]

    def bytes_by_rank(self, row_bytes: Ints, ranks: int) -> Ints:
        return totals(self.rank, self.rows * row_bytes[self.matrix], ranks)


def _overlaps(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Two ways to cut one line, as lengths. For each overlap: its piece in either, its start in the second's piece,
    and its length."""
    first_ends, second_ends = np.cumsum(first), np.cumsum(second)
    edges = np.unique(np.concatenate([ints([0]), first_ends, second_ends]))
    in_first, in_second = (np.searchsorted(ends, edges[:-1], "right") for ends in (first_ends, second_ends))
    return in_first, in_second, edges[:-1] - offsets(second)[in_second], np.diff(edges)


def place(matrices: Sequence[tuple[int, int, bool]], ranks: int) -> list[tuple[int, ...]]:
    """For each (rows, columns, must stay whole), the number of rows that fall to each rank, in rank order.

    A matrix is dealt out in runs of 128 rows, equally as far as they go. What is left over, and every matrix that stays
    whole, is taken from largest to smallest and given to the rank with the least so far. Loads then differ by at most
    the largest such piece.
    """
    cuts = np.zeros((len(matrices), ranks), dtype=np.int64)
    pieces = []  # (rows, how many, matrix)
    tails = []  # (rows, matrix)
    for index, (rows, _, whole) in enumerate(matrices):
        if whole:
            pieces.append((rows, 1, index))
            continue
        blocks, ragged = divmod(rows, BLOCK_SIZE)
        cuts[index] = blocks // ranks * BLOCK_SIZE
        pieces.append((BLOCK_SIZE, blocks % ranks, index))
        if ragged:
            tails.append((ragged, index))

    loads = [(0, rank) for rank in range(ranks)]
    for rows, count, index in sorted(pieces, key=lambda piece: -piece[0] * matrices[piece[2]][1]):
        for _ in range(count):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + rows * matrices[index][1], rank))
            cuts[index, rank] += rows
    return _place_tails(matrices, cuts, tails)


def _place_tails(
    matrices: Sequence[tuple[int, int, bool]], cuts: Ints, tails: list[tuple[int, int]]
) -> list[tuple[int, ...]]:
    """Give each matrix's last rows, fewer than 128, to the last rank that holds any of it.

    If that puts it more than 128 rows above the lightest rank, it hands that rank 128 rows.
    """
    loads = ints([columns for _, columns, _ in matrices]) @ cuts
    for rows, index in sorted(tails, key=lambda tail: -tail[0] * matrices[tail[1]][1]):
        cut = cuts[index]
        columns = matrices[index][1]
        lightest = int(loads.argmin())
        last = int(np.flatnonzero(cut).max(initial=lightest))
        fits = loads[last] + rows * columns <= loads[lightest] + BLOCK_SIZE * columns
        moves = [(last, rows)] if fits else [(last, rows - BLOCK_SIZE), (lightest, BLOCK_SIZE)]
        for rank, moved in moves:
            cut[rank] += moved
            loads[rank] += moved * columns
    return [tuple(cut.tolist()) for cut in cuts]
