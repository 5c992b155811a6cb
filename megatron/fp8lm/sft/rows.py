"""Examples packed into rows of the sequence length, and the rows in the order that a run reads them."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from megatron.fp8lm.data.order import Piece
from megatron.fp8lm.sft.template import Example

Row = Sequence[Example]


class SourcedExample(Example):
    """An example that knows the record it was made from."""

    path: str
    line: int


def pack(examples: Sequence[Example], length: int, seed: int) -> list[Row]:
    """Each example, in random order, goes whole into the fullest row that has room. Its last token is only a label."""
    rows: list[list[Example]] = []
    spaces: list[int] = []  # in order, each size of free space that some row has
    having: dict[int, list[list[Example]]] = {}
    for index in np.random.RandomState(seed).permutation(len(examples)):
        needed = len(examples[index].ids) - 1
        if (at := bisect.bisect_left(spaces, needed)) == len(spaces):
            rows.append(row := [])
            space = length
        else:
            row = having[space := spaces[at]].pop()
            if not having[space]:
                del having[spaces.pop(at)]
        row.append(examples[index])
        if space - needed not in having:
            bisect.insort(spaces, space - needed)
        having.setdefault(space - needed, []).append(row)
    return [*rows]


class Rows:
    """`count` samples: the rows in a new order each epoch, and after the last epoch empty ones, which have no loss.

    Without a `seed` they keep their order. NumPy promises never to change the stream of `RandomState`.
    """

    def __init__(self, rows: Sequence[Row], length: int, count: int, epochs: int | None, seed: int | None) -> None:
        self._rows, self._length, self._count, self._epochs, self._seed = rows, length, count, epochs, seed
        self._order = functools.lru_cache(2)(self._order_in)

    def __len__(self) -> int:
        return self._count

    def _order_in(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(len(self._rows))
        return np.random.RandomState([self._seed, epoch]).permutation(len(self._rows))

    def _row(self, index: int) -> Row:
        epoch, place = divmod(index, len(self._rows))
        return self._rows[self._order(epoch)[place]] if self._epochs is None or epoch < self._epochs else ()

    def pieces(self, index: int) -> list[Piece]:
        examples = cast(Sequence[SourcedExample], self._row(index))
        return [Piece(example.path, f"line {example.line}", 0, example.ids) for example in examples]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = self._row(index)
        tokens, labels, positions = np.zeros((3, self._length), dtype=np.int64)
        mask, start = np.zeros(self._length, dtype=np.float32), 0
        for ids, learned in row:
            span = slice(start, start := start + len(ids) - 1)
            tokens[span], labels[span], mask[span], positions[span] = (
                ids[:-1],
                ids[1:],
                learned[1:],
                range(len(ids) - 1),
            )
        positions[start:] = range(self._length - start)  # the padding is an example of its own
        padding = np.arange(self._length) >= start
        fields = {"tokens": tokens, "labels": labels, "loss_mask": mask, "positions": positions, "padding": padding}
        return {name: torch.from_numpy(values) for name, values in fields.items()}
