"""The page's tables: each run's headline figures, timers, traffic and skipped steps, and notes on its file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.html.runs import Curve, Run, Values, column, training_gap, validation_gap
from megatron.fp8lm.metrics.reports import PAUSES

HEADINGS = (
    *("Iterations", "Training loss", "Validation loss", "Tokens a second", "Peak memory", "Traffic a step"),
    "Skipped steps",
)
_MOST_FAULTS, _MOST_LISTED = 10, 5


@dataclass(frozen=True)
class Cell:
    text: str
    versus: str = ""  # the baseline


def _typical(values: Values, reduce: Callable[[Values], np.floating] = np.median) -> float:
    finite = values[np.isfinite(values)]
    return float(reduce(finite)) if len(finite) else math.nan


def _last_loss(curve: Curve) -> str:
    return units.MISSING if not len(curve[1]) else units.plain(curve[1][-1]) if curve[1][-1] == curve[1][-1] else "NaN"


def _gap_over_last(gaps: Curve, own: Curve, count: int) -> str:
    """It says where it was taken unless that is the run's end, as when the baseline stopped sooner."""
    x, gap = gaps
    if not len(x) or not np.isfinite(gap[-1]):
        return ""
    where = "" if x[-1] >= 0.99 * own[0][-1] else f" at {units.count(x[-1])}"
    return units.gap(_typical(gap[-count:], np.mean)) + where


def headline(run: Run, baseline: Run) -> list[Cell]:
    """In the order of HEADINGS."""
    steps, compared = run.metrics.steps, run is not baseline

    def with_ratio(key: str, show: Callable[[float], str], reduce: Callable[[Values], np.floating]) -> Cell:
        own, base = (_typical(column(r.metrics.steps, key), reduce) for r in (run, baseline))
        return Cell(show(own), f"{own / base:.2f}×" if compared and base > 0 and math.isfinite(own / base) else "")

    training, valid, gaps = run.logged("lm_loss"), run.validation(), training_gap(run, baseline)
    return [
        Cell(units.count(max(record["iteration"] for record in [*steps[-1:], *run.metrics.validations[-1:]]))),
        Cell(_last_loss(training), _gap_over_last(gaps, training, -(-len(gaps[0]) // 10)) if compared else ""),
        Cell(_last_loss(valid), _gap_over_last(validation_gap(run, baseline), valid, 1) if compared else ""),
        with_ratio("tokens_per_s", units.count, np.median),
        with_ratio("peak_memory_bytes", units.size, np.max),
        with_ratio("wire_bytes", units.size, np.median),
        Cell(units.count(_typical(column(steps, "skipped"), np.sum))),
    ]


def traffic(runs: Sequence[Run]) -> dict[str, list[tuple[int, float, str]]]:
    """For each link that carried anything: each run's number, the length of its bar in per cent, and its bytes."""
    by_link = [[step["wire_bytes_by_link"] for step in run.metrics.steps] for run in runs]
    links = dict.fromkeys(link for steps in by_link for step in steps[-1:] for link in step)
    sent = {link: [_typical(column(steps, link)) for steps in by_link] for link in links}
    most = max((size for sizes in sent.values() for size in sizes if size > 0), default=1)
    return {
        link: [(run, round(100 * size / most, 2), units.size(size)) for run, size in enumerate(sizes) if size >= 0]
        for link, sizes in sent.items()
        if any(size > 0 for size in sizes)
    }


def timers(runs: Sequence[Run]) -> dict[str, list[str]]:
    """For each timer, each run's median in milliseconds."""
    medians = []
    for run in runs:
        steps = [step["timers"] for step in run.metrics.steps if "timers" in step]
        own = {name: _typical(column(steps, name)) for name in dict.fromkeys(name for step in steps for name in step)}
        pauses = {name: column(run.metrics.pauses[key], key) for name, key in PAUSES.items()}
        medians.append(own | {name: _typical(times) for name, times in pauses.items() if len(times)})
    names = dict.fromkeys(name for own in medians for name in own)
    return {name: [units.plain(own.get(name, math.nan)) for own in medians] for name in names}


def slowest_ranks(run: Run) -> list[tuple[str, str, str, str, str]]:
    """Of the ranks that were most often the slowest: rank, host, how often, and their median time and ratio then."""
    reports = [step["stragglers"] for step in run.metrics.steps if "stragglers" in step]
    by_rank: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for slowest in reports:
        by_rank.setdefault((f"{slowest['rank']:.0f}", slowest["host"]), []).append(slowest)
    rows = []
    for (rank, host), own in sorted(by_rank.items(), key=lambda item: -len(item[1]))[:_MOST_LISTED]:
        milliseconds, ratio = (_typical(column(own, key)) for key in ("compute_ms", "ratio"))
        rows.append((rank, host, f"{len(own):,} of {len(reports):,}", units.plain(milliseconds), f"{ratio:.2f}×"))
    return rows


def _listed(items: Sequence[object], total: float | None = None) -> str:
    more = (len(items) if total is None or math.isnan(total) else total) - len(items[:_MOST_LISTED])
    return ", ".join(map(str, items[:_MOST_LISTED])) + (f" and {units.count(more)} more" if more > 0 else "")


def faults(run: Run) -> tuple[list[tuple[str, str, str, str]], int]:
    """Iteration, tensor, ranks and host of the first and the last few skipped steps, and how many there were."""
    every = [fault for step in run.metrics.steps for fault in step.get("non_finite") or ()]
    shown = every if len(every) <= _MOST_FAULTS else every[: _MOST_FAULTS // 2] + every[-_MOST_FAULTS // 2 :]
    rows = [
        (units.count(f["at"]), str(f.get("tensor", "")), _listed(f["ranks"], f["rank_count"]), str(f.get("host", "")))
        for f in shown
    ]
    return rows, len(every)


def notes(run: Run) -> list[str]:
    restarts, damaged, found = run.metrics.restarts, run.metrics.damaged_lines, []
    if restarts:
        found.append(f"went back to iteration {_listed(restarts)}; the later records count")
    if damaged:
        found.append(f"passed over {'lines' if damaged[1:] else 'line'} {_listed(damaged)}: cut off, or not a record")
    return found
