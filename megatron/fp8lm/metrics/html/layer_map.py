"""Norms and attention logits as pictures, with a row for each layer and a column for each step that measured them."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.html.health_map import LEVELS, MOST_COLUMNS, png, row_layout, short_name
from megatron.fp8lm.metrics.metrics_reader import Metrics

TITLES = MappingProxyType(
    {"grad_norm": "Gradient norm", "params_norm": "Weight norm", "max_attention_logit": "Largest attention logit"}
)
_MOST_DECADES = 6


@dataclass(frozen=True)
class LayerMap:
    """Colours run from `low` to `high` on a logarithmic scale. A cell shows the largest value that it covers."""

    title: str
    rows: list[str]
    labels: list[tuple[float, str]]
    pixels: int
    columns: list[str]  # the iterations that each covers
    span: tuple[str, str]
    low: float
    high: float
    largest: str  # its value, layer and iteration
    cells: str  # a byte each, row by row, in base64
    image: str  # a PNG of them, in base64


def layer_maps(metrics: Metrics) -> list[LayerMap]:
    return [drawn for figure in TITLES if (drawn := _layer_map(metrics, figure)) is not None]


def _layer_map(metrics: Metrics, figure: str) -> LayerMap | None:
    surveys = {s["iteration"]: s["by_layer"][figure] for s in metrics.steps if figure in s.get("by_layer", ())}
    layers = list(
        dict.fromkeys(layer for names in dict.fromkeys(s.layers for s in surveys.values()) for layer in names)
    )
    row_of = {layer: row for row, layer in enumerate(layers)}
    values = np.full((len(layers), len(surveys)), np.nan)
    for column, survey in enumerate(surveys.values()):
        values[[row_of[layer] for layer in survey.layers], column] = survey.values
    if not (positive := values[values > 0]).size:
        return None
    high = float(positive.max())
    low = min(max(float(positive.min()), high / 10**_MOST_DECADES), high / 1.01)
    iterations, rows = list(surveys), [short_name(layer) for layer in layers]
    starts = np.arange(0, len(iterations), -(-len(iterations) // MOST_COLUMNS))
    shares = np.log(np.fmax.reduceat(values, starts, axis=1).clip(low, high) / low) / np.log(high / low)
    cells = np.nan_to_num(1 + np.round((LEVELS - 1) * shares)).astype(np.uint8)
    covered = [part.tolist() for part in np.split(np.array(iterations), starts[1:])]
    row, column = np.unravel_index(np.nanargmax(values), values.shape)
    return LayerMap(
        TITLES[figure],
        rows,
        *row_layout(rows),
        columns=[units.iterations(part) for part in covered],
        span=(f"{iterations[0]:,}", f"{iterations[-1]:,}"),
        low=low,
        high=high,
        largest=f"{units.plain(high)} in {rows[row]} at {iterations[column]:,}",
        cells=base64.b64encode(cells.tobytes()).decode(),
        image=base64.b64encode(png(cells)).decode(),
    )
