"""The geometry of a line chart. Its size does not grow with the length of a run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.html.runs import Curve, Values

WIDTH, HEIGHT = 560, 280
LEFT, RIGHT, TOP, BOTTOM = 56, 540, 10, 240
MOST_POINTS = 240
_FEW_POINTS = 24  # so few are each marked
_LARGEST = 1e100  # a diverged run's figures are cut to this, so that sums of them stay finite


@dataclass(frozen=True)
class Line:
    run: int
    path: str
    band: str  # from the least to the most of the records behind each point
    dots: list[tuple[float, float]]
    faults: list[float]  # where a record was not finite
    readout: list[tuple[float, float, float | None]]  # position, x and y of each point


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    zero: float | None  # the height of the baseline, in a chart of gaps
    is_cut: bool  # whether some values lie off the scale


def ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """Round numbers in that range."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = max(least_step, next(power * m for m in (1, 2, 5, 10) if (high - low) / (power * m) <= 6))
    return [step * n for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def _thin(curve: Curve) -> tuple[Values, Values, Values, Values, Values]:
    """Runs of records as one point each: its x, the mean, least and most of its finite y, and how many were not."""
    x, y = curve[0], curve[1].clip(-_LARGEST, _LARGEST)
    starts = np.arange(0, len(x), -(-len(x) // MOST_POINTS))
    sizes, finite = np.diff(np.append(starts, len(x))), np.add.reduceat(np.isfinite(y), starts)
    mean = np.add.reduceat(np.nan_to_num(y), starts) / np.where(finite, finite, np.nan)
    middle = (np.add.reduceat(x, starts) / sizes).round()
    return middle, mean, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts), sizes - finite


def _y_range(curves: list[Values], with_zero: bool) -> tuple[float, float]:
    """All values, unless a spike or a diverged run would flatten everything else."""
    finite = [y[np.isfinite(y)].clip(-_LARGEST, _LARGEST) for y in curves if np.isfinite(y).any()] or [np.zeros(1)]
    low, high = min(y.min() for y in finite), max(y.max() for y in finite)
    usual = np.array([np.percentile(y, (10, 90), method="nearest") for y in finite])
    sizes = np.abs(usual).max(1)
    sane = usual[sizes <= 100 * sizes[sizes > 0].min()] if sizes.any() else usual
    floor, ceiling = sane.min(), sane.max()
    reach = 4 * max(ceiling - floor, 0.1 * abs(ceiling)) or math.inf
    low, high = max(low, floor - reach), min(high, ceiling + reach)
    if with_zero:
        low, high = min(low, 0), max(high, 0)
    margin = 0.05 * (high - low) if high - low > 1e-6 * abs(high) + 1e-30 else 0.05 * abs(high) + (abs(high) < 1e-20)
    return (0.0 if with_zero and low == 0 < high else float(low - margin)), float(high + margin)


def _path(xs: Values, ys: Values) -> str:
    """Broken wherever a value is missing."""
    joined = np.append(False, np.isfinite(ys[:-1]))
    points = zip(joined, xs, ys, strict=True)
    return "".join(f"{'L' if on else 'M'}{x:.1f} {y:.1f}{'' if on else 'h0'}" for on, x, y in points if y == y)


def draw(
    title: str,
    unit: str,
    curves: Mapping[int, Curve],
    end: float,
    with_zero: bool = False,
    is_gap: bool = False,
    spreads: Mapping[int, tuple[Values, Values]] | None = None,
) -> Chart | None:
    """`curves` are by the number of their run, and the axis runs from 0 to `end`. None if there is nothing to show.

    `spreads` has the least and the most behind each value of a curve that is a mean.
    """
    curves = {run: curve for run, curve in curves.items() if len(curve[0])}
    if not any(np.isfinite(y).any() for _, y in curves.values()):
        return None
    edges = [y for spread in (spreads or {}).values() for y in spread]
    low, high = _y_range([*(y for _, y in curves.values()), *edges], with_zero or is_gap)

    def across(x: Values | float) -> Values:
        return np.round(LEFT + (RIGHT - LEFT) * np.asarray(x) / end, 1)

    def down(y: Values | float) -> Values:
        return np.round(BOTTOM - (BOTTOM - TOP) * (np.clip(y, low, high) - low) / (high - low), 1)

    lines = []
    for run, curve in curves.items():
        x, mean, least, most, faults = _thin(curve)
        xs, ys, kept = across(x), down(mean), np.isfinite(mean)
        band = ""
        if spreads is not None:
            least, most = _thin((curve[0], spreads[run][0]))[2], _thin((curve[0], spreads[run][1]))[3]
        if (len(x) < len(curve[0]) or spreads is not None) and kept.any():
            band = _path(np.append(xs[kept], xs[kept][::-1]), down(np.append(most[kept], least[kept][::-1]))) + "z"
        dots = list(zip(xs[kept].tolist(), ys[kept].tolist(), strict=True)) if len(x) <= _FEW_POINTS else []
        values = [float(f"{value:.5g}") if value == value else None for value in mean]
        readout = list(zip(xs.tolist(), x.tolist(), values, strict=True))
        lines.append(Line(run, _path(xs, ys), band, dots, xs[faults > 0].tolist(), readout))
    return Chart(
        title,
        unit,
        [(float(across(x)), units.short(x)) for x in ticks(0, end, 1)],
        [(float(down(y)), units.short(y)) for y in ticks(low, high)],
        lines,
        float(down(0.0)) if is_gap else None,
        any(((y < low) | (y > high)).any() for _, y in curves.values()),
    )
