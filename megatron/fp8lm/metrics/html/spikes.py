"""The exact steps at which a run's loss or gradient norm leapt above its usual level.

A spike starts at a step that exceeds the median of the three before it by six standard deviations of the local noise,
and by a least amount. It lasts until the value is back under that bar.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.html.runs import Values
from megatron.fp8lm.metrics.metrics_reader import Metrics

MOST_SHOWN = 20
_BEFORE, _NOISE_STEPS, _DEVIATIONS = 3, 64, 6.0
_LONGEST = 100  # steps, after which a level that has not come back is the new usual one
_LEAST_RATIO = (("lm_loss", "loss", 1.02), ("grad_norm", "gradient norm", 2.0))


@dataclass(frozen=True)
class Spike:
    quantity: str
    first: int  # iterations
    last: int
    peak_at: int
    peak: float
    usual: float
    is_exact: bool  # or else the file holds only a mean over these iterations

    @property
    def where(self) -> str:
        """Without separators, to be pasted into a command."""
        if not self.is_exact:
            return f"somewhere in {self.first} to {self.last}"
        return str(self.first) if self.first == self.last else f"{self.first} to {self.last}, peak at {self.peak_at}"

    def __str__(self) -> str:
        values = f"{units.plain(self.peak)}, against {units.plain(self.usual)} before"
        return f"{self.quantity} spike at iteration {self.where}: {values}"


def _series(metrics: Metrics, key: str) -> tuple[Values, Values, Values]:
    """For each finite, positive value: the first and the last iteration that it covers, and the value."""
    points: list[tuple[int, int, float]] = []
    previous = 0
    for record in metrics.steps:
        end, each = record["iteration"], record.get("by_step", {}).get(key)
        if each is None:  # the logged loss is a mean since the record before, and the norm is the last step's
            points.append((previous + 1 if key == "lm_loss" else end, end, record.get(key, math.nan)))
        else:
            points += [(at, at, value) for at, value in enumerate(each, end - len(each) + 1) if at > previous]
        previous = end
    table = np.array(points, dtype=np.float64).reshape(-1, 3)
    first, last, values = table[table[:, 2] > 0].T
    return first, last, values


def _noise(y: Values) -> Values:
    """A standard deviation for each step, from the second differences around it, which a trend does not enter."""
    bends = np.abs(np.diff(y, 2))
    blocks = np.array_split(bends, max(1, len(bends) // _NOISE_STEPS))
    typical = np.repeat([np.median(block) for block in blocks], [len(block) for block in blocks])
    return np.pad(typical, 1, mode="edge") / (0.6745 * math.sqrt(6))


def _spikes_in(metrics: Metrics, key: str, quantity: str, least_ratio: float) -> Iterator[Spike]:
    first, last, values = _series(metrics, key)
    if len(values) <= 2 * _BEFORE:
        return
    y = np.log(values)
    usual = np.append(np.full(_BEFORE, np.inf), np.median(sliding_window_view(y[:-1], _BEFORE), axis=1))
    bar = usual + np.maximum(_DEVIATIONS * _noise(y), math.log(least_ratio))
    stop = 0
    for start in np.flatnonzero(y > bar).tolist():
        if start >= stop:
            stop = start + int(np.argmin(np.append(y[start : start + _LONGEST] > bar[start], False)))
            peak = start + int(y[start:stop].argmax())
            span = int(first[start]), int(last[stop - 1]), int(last[peak])
            exact = bool(first[start] == last[start])
            yield Spike(quantity, *span, float(values[peak]), math.exp(usual[start]), exact)


def find_spikes(metrics: Metrics) -> tuple[list[Spike], int]:
    """The highest of each quantity's spikes, by iteration, and how many there are in all."""
    found = [list(_spikes_in(metrics, *kind)) for kind in _LEAST_RATIO]
    highest = (sorted(spikes, key=lambda spike: -spike.peak / spike.usual)[:MOST_SHOWN] for spikes in found)
    return sorted((spike for spikes in highest for spike in spikes), key=lambda s: s.first), sum(map(len, found))
