"""The gap of the training loss over time, for some comparisons side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.comparisons import gap_over_time
from benchmarks.runs import ROOT

_POINTS = 10  # of each line, each the mean of the records in a tenth of the run


def plot_gaps(name: str, panels: Mapping[str, tuple[str, Mapping[str, Any]]], goal: float) -> None:
    """`panels` has each comparison's title and summary, by the comparison's name. `goal` is marked, in per cent."""
    figure = Figure(figsize=(1 + 3.3 * len(panels), 3.6), layout="constrained")
    colours: dict[str, str] = {}
    lines = {}
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (comparison, (title, summary)) in zip(row, panels.items(), strict=True):
        for level, figures in list(summary["levels"].items())[1:]:
            steps, gaps = gap_over_time(comparison, level, figures["seeds"])
            x = [part[-1] * summary["tokens"] / summary["steps"] / 1e6 for part in np.array_split(steps, _POINTS)]
            colour = colours.setdefault(level, f"C{len(colours)}")
            (lines[level],) = axes.plot(x, [part.mean() for part in np.array_split(gaps, _POINTS)], ".-", color=colour)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.axhline(goal, color="grey", linewidth=0.8, linestyle="--")
        axes.set(xlabel="million tokens", xlim=(0, None))
        axes.set_title(title, fontsize=9)
    row[0].set_ylabel("training loss above O0's, %")
    figure.legend(lines.values(), lines.keys(), loc="outside right center", fontsize=8)
    figure.savefig(ROOT / "benchmarks" / "results" / f"{name}.png", dpi=110)
