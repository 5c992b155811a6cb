"""Runs on a common axis, and the gaps between their losses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron.fp8lm.metrics.metrics_reader import Metrics

Values = NDArray[np.float64]
Curve = tuple[Values, Values]  # rising x, and y with NaN where it was not finite


def column(records: Sequence[dict[str, Any]], key: str) -> Values:
    return np.array([record.get(key, np.nan) for record in records], dtype=np.float64)


def _sample_counts(metrics: Metrics) -> Curve | None:
    """Samples consumed by iteration, from 0 on, if the file says."""
    iterations, samples = (np.append(0, column(metrics.steps, key)) for key in ("iteration", "consumed_samples"))
    return (iterations, samples) if len(samples) > 1 and (np.diff(samples) > 0).all() else None


def batches_differ(every: Sequence[Metrics]) -> bool:
    """Whether equal iterations stand for unequal amounts of data, so that runs must be compared by samples."""
    counts = [count for metrics in every if (count := _sample_counts(metrics)) is not None]
    if len(counts) < len(every):
        return False
    for iterations, samples in counts[1:]:
        _, own, first = np.intersect1d(iterations, counts[0][0], return_indices=True)
        end = min(iterations[-1], counts[0][0][-1])
        ends = np.interp(end, iterations, samples), np.interp(end, *counts[0])
        if (samples[own] != counts[0][1][first]).any() or not np.isclose(*ends, rtol=0.01):
            return True
    return False


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    metrics: Metrics
    by_samples: bool  # or by iteration

    def _positions(self, records: Sequence[dict[str, Any]]) -> Values:
        iterations = column(records, "iteration")
        counts = _sample_counts(self.metrics) if self.by_samples else None
        return iterations if counts is None else np.interp(iterations, *counts).round()

    def logged(self, key: str) -> Curve:
        return self._positions(self.metrics.steps), column(self.metrics.steps, key)

    def validation(self) -> Curve:
        return self._positions(self.metrics.validations), column(self.metrics.validations, "valid_loss")

    def validation_sets(self) -> dict[str, Curve]:
        """Each set of --multiple-validation-sets, by name."""
        records: dict[str, list[dict[str, Any]]] = {}
        for record in self.metrics.validations:
            for name, loss in record.get("valid_losses", {}).items():
                records.setdefault(name, []).append({"iteration": record["iteration"], "loss": loss})
        return {name: (self._positions(own), column(own, "loss")) for name, own in records.items()}


def _edges(x: Values) -> Values:
    """A logged loss is the mean since the record before. The first is taken to cover as much as the second."""
    return np.append(max(0, 2 * x[0] - x[1]) if len(x) > 1 else 0, x)


def _means(curve: Curve, edges: Values) -> Values:
    """Over the intervals between `edges`; NaN for one that touches a loss that was not finite."""
    own, loss = _edges(curve[0]), curve[1]
    # Each sum covers one interval alone: in a running total, a diverged step would swamp all later ones.
    cuts = np.union1d(own[(own > edges[0]) & (own < edges[-1])], edges)
    pieces = loss[np.searchsorted(own, cuts[1:]) - 1] * np.diff(cuts)
    return np.add.reduceat(pieces, np.searchsorted(cuts, edges[:-1])) / np.diff(edges)


def _percent_above(values: Values, baseline: Values) -> Values:
    return 100 * (values / np.where(baseline == 0, np.nan, baseline) - 1)


def training_gap(run: Run, baseline: Run) -> Curve:
    """In per cent, over the same data, at the intervals of whichever run logs less often."""
    curves = run.logged("lm_loss"), baseline.logged("lm_loss")
    if not all(len(x) for x, _ in curves):
        return np.empty(0), np.empty(0)
    both = [_edges(x) for x, _ in curves]
    start, end = max(edges[0] for edges in both), min(edges[-1] for edges in both)
    edges = np.unique(min((edges[(edges >= start) & (edges <= end)] for edges in both), key=len))
    if len(edges) < 2:
        return np.empty(0), np.empty(0)
    return edges[1:], _percent_above(_means(curves[0], edges), _means(curves[1], edges))


def validation_gap(run: Run, baseline: Run) -> Curve:
    """In per cent, where both runs validated."""
    (x, loss), (base_x, base_loss) = run.validation(), baseline.validation()
    shared, own, base = np.intersect1d(x, base_x, return_indices=True)
    return shared, _percent_above(loss[own], base_loss[base])
