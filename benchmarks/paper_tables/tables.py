"""The tables of docs/paper-tables.md. A cell ends in q if it is quoted, p if projected and m if measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from benchmarks.footprint.pages import table
from benchmarks.paper_tables.figures import Figures
from benchmarks.paper_tables.rows import OUR_NAMES, Row, Setting

TOLERANCE = 0.10
_DIGITS = MappingProxyType({"tflops": 0, "least": 2, "most": 2})


@dataclass(frozen=True)
class Results:
    rows: Sequence[Row]
    projected: Mapping[Setting, Figures]
    measured: Mapping[Setting, Figures]  # of the jobs that have run


def notes_for(figure: str, setting: Setting, above: bool) -> str:
    """The page's notes that explain a difference in this direction; empty if none does."""
    fp8_lm = setting.precision == "FP8-LM"
    if figure in ("memory", "most", "least") and not above:
        return "A" + ", B" * fp8_lm + ", C" * (figure == "least" and setting.model == "175B")
    if figure in ("samples", "tflops") and above:
        return "D" + ", E" * fp8_lm
    if figure == "weight_traffic" and fp8_lm and not above:
        return "F"
    return "G" if figure == "activation_traffic" and above else ""


def _cell(figures: Mapping[str, float] | None, figure: str, label: str) -> str:
    if figures is None or figure not in figures:
        return ""
    value = figures[figure]
    return f"{value:,.{_DIGITS.get(figure, 1)}f} {label}" if value >= 0.5 or not value else f"{value:.2g} {label}"


def _difference(row: Row, figure: str, ours: float) -> str:
    if row.setting.shrunk:
        return "shrunk"
    share = ours / row.quoted[figure] - 1
    notes = notes_for(figure, row.setting, share > 0) or "UNEXPLAINED"
    return f"{share:+.0%}".replace("-", "−") + f" ({notes})" * (abs(share) > TOLERANCE)


def _comparison(results: Results, figure: str) -> str:
    """With columns for measurements once a job has run."""
    lines, any_run = [], any(figure in figures for figures in results.measured.values())
    for row in (row for row in results.rows if figure in row.quoted):
        setting, both = row.setting, (row.setting, row.setting.at("O4"))
        ours, at_o4 = (_cell(results.projected[each], figure, "p") for each in both)
        difference = _difference(row, figure, results.projected[setting][figure])
        runs = [_cell(results.measured.get(each), figure, "m") for each in both] * any_run
        papers = setting.model, setting.micro_batch, setting.precision, _cell(row.quoted, figure, "q")
        lines.append([*papers, OUR_NAMES[setting.precision], ours, difference, at_o4, *runs])
    header = "model", "micro-batch", "the paper's row", "its figure", "our job", "ours", "difference", "O4"
    return table(header + ("ours, measured", "O4, measured") * any_run, lines)


def _by_micro_batch(results: Results) -> str:
    """Two micro-batch sizes split a memory figure into what grows with the samples and what does not."""
    lines, rows = [], [row for row in results.rows if row.setting.precision == "FP8-LM"]
    for few, many in zip(rows[::2], rows[1::2], strict=True):
        cells, sizes = [], (few.setting.micro_batch, many.setting.micro_batch)
        for label, low, high in (
            ("q", few.quoted, many.quoted),
            ("p", results.projected[few.setting], results.projected[many.setting]),
        ):
            slope = (high["memory"] - low["memory"]) / (sizes[1] - sizes[0])
            cells += [f"{slope:.1f} {label}", f"{low['memory'] - sizes[0] * slope:.1f} {label}"]
        lines.append([few.setting.model, *cells, _cell(results.projected[few.setting], "state", "p")])
    return table(("model", "paper, a sample", "paper, fixed", "ours, a sample", "ours, fixed", "ours, state"), lines)


def _baselines(results: Results) -> list[Row]:
    return [row for row in results.rows if row.setting.precision == "BF16"]


def _speed_ups(results: Results) -> str:
    quoted, lines = {row.setting: row.quoted for row in results.rows}, []
    for base in (row.setting for row in _baselines(results)):
        columns = (quoted, "TE"), (results.projected, "TE"), (quoted, "FP8-LM"), (results.projected, "FP8-LM")
        cells = [
            f"{source[base.at(precision)]['samples'] / source[base]['samples']:.2f} {'q' if source is quoted else 'p'}"
            for source, precision in (*columns, (results.projected, "O4"))
        ]
        lines.append([base.model, *cells])
    return table(("model", "the paper's TE", OUR_NAMES["TE"], "the paper's FP8-LM", "O3", "O4"), lines)


def blocks(results: Results) -> dict[str, str]:
    figures = dict.fromkeys(figure for row in results.rows for figure in row.quoted)
    return {
        **{figure: _comparison(results, figure) for figure in figures},
        "by micro batch": _by_micro_batch(results),
        "speed ups": _speed_ups(results),
    }
