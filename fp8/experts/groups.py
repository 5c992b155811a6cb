"""Tokens sorted by their choices, as two tables of indices: where each row comes from, and where each choice went.

A group is an expert's tokens, or those for one rank. The tables are made on the device by a fixed number of operators.
An expert's group is padded with rows of zeros to whole blocks, so that no block of a weight gradient's operands spans
two experts.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fp8._torch_private import is_fake
from fp8.experts.forecast import Forecast
from fp8.formats import BLOCK_SIZE, round_up


def has_values(tensor: torch.Tensor) -> bool:
    """False while a planner traces shapes. A `Forecast` then gives the counts."""
    return not (tensor.is_meta or is_fake(tensor))


@dataclass(frozen=True, eq=False)
class Sorted:
    """Choices in the order of their groups. A choice outside [0, groups) belongs to none, and comes last."""

    keys: torch.Tensor  # the group of each, in that order
    order: torch.Tensor  # its index among the flattened choices
    starts: torch.Tensor  # of each group, and of those in none
    shape: torch.Size

    @staticmethod
    def of(choices: torch.Tensor, groups: int) -> Sorted:
        flat = choices.reshape(-1).int()
        keys, order = torch.where((flat < 0) | (flat > groups), groups, flat).sort(stable=True)
        starts = torch.searchsorted(keys, torch.arange(groups + 1, dtype=torch.int32, device=keys.device))
        return Sorted(keys, order, starts, choices.shape)

    def counts(self) -> torch.Tensor:
        return self.starts[1:] - self.starts[:-1]

    def tables(self, starts: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For groups that begin at `starts`: each row's choice (-1 for padding), and each choice's row (or `rows`).

        `starts` has one entry more than there are groups, which is at least `rows`.
        """
        shifts = (starts - self.starts).index_select(0, self.keys)
        places = (torch.arange(len(shifts), device=shifts.device) + shifts).clamp_max(rows)
        choices = places.new_full((rows + 1,), -1).scatter_(0, places, self.order)[:rows]
        return choices, torch.empty_like(places).scatter_(0, self.order, places).int().view(self.shape)


@dataclass(frozen=True, eq=False)
class Groups:
    """The rows that a rank's experts multiply, expert by expert."""

    choices: torch.Tensor  # [rows]: an index into the flattened choices, or -1 for padding
    tokens: torch.Tensor  # [rows] int32: the token, or -1
    places: torch.Tensor  # [tokens, k] int32: each choice's row, or `rows` for one that is not on this rank
    ends: torch.Tensor  # [experts] int32: where each expert's rows end
    spans: tuple[tuple[int, int], ...] | None  # each expert's first row and count of tokens; None for grouped GEMMs
    alignment: int

    @property
    def rows(self) -> int:
        return self.tokens.shape[0]

    @staticmethod
    def of(
        choices: torch.Tensor,
        experts: int,
        alignment: int,
        *,
        grouped: bool,
        counts: Sequence[int] | None = None,
        forecast: Forecast | None = None,
    ) -> Groups:
        """`counts` are the experts' numbers of tokens, if the host has them already.

        A loop needs them, and waits for the device if they are not given. Grouped GEMMs take as many rows as any
        routing could need: each expert gets at least one block, and the last expert what is left over.
        """
        ranked = Sorted.of(choices, experts)
        padded = ranked.counts().clamp_min(int(grouped)).add_(alignment - 1) // alignment * alignment
        spans = None
        if grouped:
            rows = (choices.numel() if counts is None else sum(counts)) + experts * alignment
        else:
            if counts is None and has_values(choices):
                counts = ranked.counts().tolist()
            if counts is None:
                counts = (forecast or Forecast()).counts(choices.numel(), experts)
            *firsts, rows = itertools.accumulate((round_up(count, alignment) for count in counts), initial=0)
            spans = tuple(zip(firsts, counts, strict=True))
        rows = round_up(rows, BLOCK_SIZE)  # few different shapes: kernels' launches are recorded for each
        starts = F.pad(F.pad(padded[:-1].cumsum(0), (1, 0)), (0, 1), value=rows)
        sources, places = ranked.tables(starts, rows)
        return Groups(sources, (sources // choices.shape[1]).int(), places, starts[1:].int(), spans, alignment)

    def of_rows(self, values: torch.Tensor) -> torch.Tensor:
        """A number for each row from one for each choice, with zeros for padding."""
        return F.pad(values.reshape(-1), (0, 1))[self.choices]

    def of_choices(self, values: torch.Tensor) -> torch.Tensor:
        """The reverse, with zeros for the choices that are not on this rank."""
        return F.pad(values, (0, 1))[self.places]

    def block_experts(self) -> torch.Tensor:
        """The expert of each run of `alignment` rows."""
        firsts = torch.arange(0, self.rows, self.alignment, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, firsts, right=True)
