"""The counts of tokens that the host would read from the device, for a trace whose tensors have no values."""

from __future__ import annotations

import math


class Forecast:
    """Takes all choices to be equally likely. Each call stands for one read, for which the host would wait."""

    def counts(self, choices: int, experts: int) -> list[int]:
        """The tokens of each expert, where one rank has them all."""
        return even_counts(choices, experts)

    def traffic(self, tokens: int, top_k: int, experts: int, ranks: int) -> tuple[list[int], list[int], list[int]]:
        """The rows that a rank sends to each rank and receives from each, and the tokens of each of its `experts`."""
        total = experts * ranks
        missed = math.comb(total - experts, top_k) / math.comb(total, top_k) if top_k <= total else 0.0
        rows = [math.ceil(tokens * (1 - missed))] * ranks
        return rows, rows, even_counts(tokens * top_k, experts)


def even_counts(total: int, groups: int) -> list[int]:
    return [total // groups + (group < total % groups) for group in range(groups)]
