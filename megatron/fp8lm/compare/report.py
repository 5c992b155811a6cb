"""A comparison's summary as text, as JSON and as a page."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from megatron.fp8lm.compare.flags import FIGURES, PAGE
from megatron.fp8lm.compare.runs import VERSION, write_file
from megatron.fp8lm.compare.summary import CONFIDENCE, Gap, Level, Summary
from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.html.page import Paired, render
from megatron.fp8lm.metrics.html.runs import Curve, Run, Values, training_gap, validation_gap

_HEADINGS = "level", "seeds", "validation loss", "gap", "training gap", "state", "peak memory", "traffic", "tokens/s"


def _gap(gap: Gap | None) -> str:
    if gap is None:
        return units.MISSING
    return f"{gap.mean:+.2f}%" + ("" if gap.margin is None else f" ± {gap.margin:.2f}")


def _row(level: Level, baseline: Level) -> list[str]:
    def with_ratio(name: str, show: Callable[[float], str]) -> str:
        own, base = getattr(level, name), getattr(baseline, name)
        return show(own) + (f" ({own / base:.2f}x)" if level is not baseline and base > 0 and own >= 0 else "")

    gaps = ["", ""] if level is baseline else [_gap(level.valid_gap), _gap(level.training_gap)]
    return [
        level.name,
        str(len(level.seeds)) + (f" (and {len(level.diverged_seeds)} DIVERGED)" if level.diverged_seeds else ""),
        f"{level.valid_loss:.4f}" if math.isfinite(level.valid_loss) else units.MISSING,
        *gaps,
        *(with_ratio(name, units.size) for name in ("state_bytes", "peak_memory_bytes", "wire_bytes")),
        with_ratio("tokens_per_s", units.count),
    ]


def _notes(summary: Summary) -> list[str]:
    baseline, *others = summary.levels
    ranks = f"{summary.ranks} {'ranks' if summary.ranks > 1 else 'rank'}"
    notes = [
        f"Measured on {summary.device}, {ranks}: {summary.parameters:,} parameters, {summary.steps:,} steps and "
        f"{summary.tokens:,} tokens a run, against {baseline.name} in {summary.dtype}.",
        "A gap is the loss above the baseline's with the same seed: in the last validation, and over the last tenth of "
        "training.",
    ]
    if any(len(level.seeds) > 1 for level in others):
        notes.append(f"± is its {CONFIDENCE:.0%} confidence interval over the seeds.")
    if any(len(level.seeds) == 1 for level in others):
        notes.append("One seed gives no interval, and its gap may be chance: raise --seeds.")
    notes.append("State is weights, gradients and optimizer on the fullest rank. Traffic is of all ranks in a step.")
    if summary.device == "CPU":
        notes.append("A CPU emulates FP8 GEMMs, and its peak memory is the process's: neither says how a GPU does.")
    for level in summary.levels:
        if seeds := ", ".join(map(str, level.diverged_seeds)):
            notes.append(f"{level.name} diverged with seed {seeds}. The figures leave those pairs out.")
    return notes


def _over_seeds(gaps: list[Curve]) -> tuple[Values, Values, Values, Values]:
    """Where every seed has a value: the position, the mean, the least and the most."""
    x = gaps[0][0]
    for other, _ in gaps[1:]:
        x = np.intersect1d(x, other)
    table = np.stack([y[np.isin(own, x)] for own, y in gaps])
    return x, table.mean(0), table.min(0), table.max(0)


def _page(summary: Summary, rows: list[list[str]], notes: list[str]) -> str:
    shown = [pairs for pairs in summary.pairs.values() if pairs]
    charts: dict[str, Callable[[Run, Run], Curve]] = {"Training": training_gap, "Validation": validation_gap}
    gaps = {
        f"{kind} loss above the baseline, over all seeds": {
            number: _over_seeds([gap(*pair) for pair in pairs]) for number, pairs in enumerate(shown) if number
        }
        for kind, gap in charts.items()
    }
    runs = [pairs[0][0] for pairs in shown]
    return render(runs, runs[0], "Precision compared", Paired(_HEADINGS, rows, notes, gaps))


def _figures(summary: Summary) -> str:
    values = {"version": VERSION, **asdict(replace(summary, pairs={}))}
    del values["pairs"]
    return json.dumps(json.loads(json.dumps(values), parse_constant=lambda _: None), indent=1) + "\n"


def write_report(summary: Summary, output: Path | None, legend: Sequence[str] = ()) -> str:
    """Write the figures and the page to any `output`, and return the text to print."""
    baseline, lines = summary.levels[0], [""]
    if output is not None:
        write_file(output / FIGURES, _figures(summary))
    if baseline.seeds:
        rows, notes = [_row(level, baseline) for level in summary.levels], [*legend, *_notes(summary)]
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
        for name, *cells in (list(_HEADINGS), *rows):
            lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
        lines += ["", *notes]
        if output is not None:
            write_file(output / PAGE, _page(summary, rows, notes))
            lines.append(f"wrote {output / PAGE} and {output / FIGURES}")
    elif baseline.diverged_seeds:
        lines.append(f"{baseline.name} itself has diverged, so there is nothing to compare with: lower --lr.")
    if summary.unfinished:
        lines.append(f"Stopped with {summary.unfinished} of the runs unfinished: the same command goes on from here.")
    return "\n".join(lines)
