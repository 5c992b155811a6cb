"""`fp8lm compare`: train the same steps at O0 and at other levels, with paired seeds, and report the differences."""

from __future__ import annotations

from collections.abc import Sequence

from megatron.fp8lm.compare.flags import COMPARE, Comparison, parse_comparison
from megatron.fp8lm.config.flags import help_text
from megatron.fp8lm.environment import world_size
from megatron.fp8lm.stopping import StopConditions

__all__ = ["Comparison", "main", "parse_comparison"]


def main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(help_text(COMPARE))
        return
    comparison = parse_comparison(argv, world_size())
    with StopConditions(comparison.stopping) as stop:  # it may fork, so it comes before anything can open CUDA
        from megatron.fp8lm.compare.training import run_comparison

        run_comparison(comparison, stop)
