"""Figures by layer as pictures, with a row for each layer and a column for each step that measured them, or expert."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.html.health_map import LEVELS, MOST_COLUMNS, png, row_layout, short_name
from megatron.fp8lm.metrics.metrics_reader import Metrics

TITLES = MappingProxyType(
    {
        "grad_norm": "Gradient norm",
        "params_norm": "Weight norm",
        "max_attention_logit": "Largest attention logit",
        "expert_imbalance": "Busiest expert over the mean",
    }
)
_MOST_EXPERTS = 512  # columns
_MOST_DECADES = 6


@dataclass(frozen=True)
class LayerMap:
    """Colours run from `low` to `high` on a logarithmic scale. A cell shows the largest value that it covers."""

    title: str
    rows: list[str]
    labels: list[tuple[float, str]]
    pixels: int
    columns: list[str]  # the iterations, or experts, that each covers
    span: tuple[str, str]
    low: float
    high: float
    largest: str  # its value, layer and iteration
    cells: str  # a byte each, row by row, in base64
    image: str  # a PNG of them, in base64
    axis: str = "iteration"


def layer_maps(metrics: Metrics) -> list[LayerMap]:
    maps = [*(_layer_map(metrics, figure) for figure in TITLES), _load_map(metrics)]
    return [drawn for drawn in maps if drawn is not None]


def _load_map(metrics: Metrics) -> LayerMap | None:
    if (load := metrics.expert_load) is None:
        return None
    values = np.array(list(load.layers.values()))
    title = f"Tokens of each expert at iteration {load.iteration:,}"
    return _draw(title, list(load.layers), list(range(values.shape[1])), values, "expert")


def _layer_map(metrics: Metrics, figure: str) -> LayerMap | None:
    surveys = {s["iteration"]: s["by_layer"][figure] for s in metrics.steps if figure in s.get("by_layer", ())}
    layers = list(
        dict.fromkeys(layer for names in dict.fromkeys(s.layers for s in surveys.values()) for layer in names)
    )
    row_of = {layer: row for row, layer in enumerate(layers)}
    values = np.full((len(layers), len(surveys)), np.nan)
    for column, survey in enumerate(surveys.values()):
        values[[row_of[layer] for layer in survey.layers], column] = survey.values
    return _draw(TITLES[figure], layers, list(surveys), values, "iteration")


def _draw(title: str, layers: list[str], numbers: list[int], values: np.ndarray, axis: str) -> LayerMap | None:
    """`values` has a row for each of `layers`, and a column for each of `numbers`."""
    if not (positive := values[values > 0]).size:
        return None
    high = float(positive.max())
    low = min(max(float(positive.min()), high / 10**_MOST_DECADES), high / 1.01)
    rows = [short_name(layer) for layer in layers]
    most = MOST_COLUMNS if axis == "iteration" else _MOST_EXPERTS
    starts = np.arange(0, len(numbers), -(-len(numbers) // most))
    shares = np.log(np.fmax.reduceat(values, starts, axis=1).clip(low, high) / low) / np.log(high / low)
    cells = np.nan_to_num(1 + np.round((LEVELS - 1) * shares)).astype(np.uint8)
    covered = [part.tolist() for part in np.split(np.array(numbers), starts[1:])]
    row, column = np.unravel_index(np.nanargmax(values), values.shape)
    return LayerMap(
        title,
        rows,
        *row_layout(rows),
        columns=[units.iterations(part) for part in covered],
        span=(f"{numbers[0]:,}", f"{numbers[-1]:,}"),
        low=low,
        high=high,
        largest=f"{units.plain(high)} in {rows[row]} at {numbers[column]:,}",
        cells=base64.b64encode(cells.tobytes()).decode(),
        image=base64.b64encode(png(cells)).decode(),
        axis=axis,
    )
