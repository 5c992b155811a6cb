"""A run's health as pictures, with a row for each layer or link and a column for each measured step.

Where there are too many of either, a cell shows the worst of those that it covers, so one bad step still shows.
"""

from __future__ import annotations

import base64
import re
import struct
import zlib
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from megatron.fp8lm.metrics.health_figures import WORDS, badness, layer_of, limit
from megatron.fp8lm.metrics.html import units
from megatron.fp8lm.metrics.metrics_reader import Metrics
from megatron.fp8lm.metrics.reports import FIGURES, LINKS

MOST_COLUMNS, MOST_ROWS = 64, 132
_MOST_MODULES = 36  # beyond this many, a layer's linear layers share a row
_MOST_LABELS, _ROW_PIXELS, _MOST_PIXELS = 18, 14, 500
# A cell is one byte: 0 where nothing was measured, and then LEVELS steps from sound to bad.
LEVELS, BEST_DB, DECADES = 121, 60, 6
TOP_SHARE = MappingProxyType({"underflow": 1.0, "saturation": 0.01})  # so that a warning is red on either map
RAMP = (  # by level; the light half is what a sound run shows
    (1, "f2f7f5"), (41, "cfe6df"), (61, "8fc7bd"), (79, "f3d779"), (91, "ec8a3c"), (106, "c22f2f"), (LEVELS, "4d0a26"),
)  # fmt: skip


@dataclass(frozen=True)
class Panel:
    title: str
    rows: list[str]
    labels: list[tuple[float, str]]  # for some rows: how far down, in per cent
    pixels: int
    cells: dict[str, str]  # by figure: its bytes, row by row, in base64
    images: dict[str, str]  # by figure: a PNG of them, in base64


@dataclass(frozen=True)
class Extreme:
    """The worst that one figure of one kind of tensor, or of one link, ever was."""

    text: str
    place: str
    is_beyond: bool


@dataclass(frozen=True)
class HealthMap:
    columns: list[str]  # the iterations that each covers
    span: tuple[str, str]
    panels: list[Panel]
    extremes: dict[str, list[Extreme | None]]  # by panel or link, for each of FIGURES


def level(figure: str, values: np.ndarray) -> np.ndarray:
    """From 1 to LEVELS: half a decibel or a twentieth of a decade each. NaN stays NaN."""
    if figure == "snr_db":
        share = 1 - values / BEST_DB
    else:
        share = 1 + np.log10(np.maximum(values, 1e-30) / TOP_SHARE[figure]) / DECADES
    return 1 + np.round((LEVELS - 1) * share.clip(0, 1))


def png(cells: np.ndarray) -> bytes:
    stops, colours = [stop for stop, _ in RAMP], np.array([list(bytes.fromhex(colour)) for _, colour in RAMP])
    palette = np.stack([np.interp(range(LEVELS + 1), stops, channel) for channel in colours.T], 1).astype(np.uint8)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", cells.shape[1], cells.shape[0], 8, 3, 0, 0, 0),
        b"PLTE": palette.tobytes(),
        b"tRNS": b"\0",
        b"IDAT": zlib.compress(np.pad(cells, ((0, 0), (1, 0))).tobytes(), 9),  # each row begins with its filter
        b"IEND": b"",
    }
    framed = (struct.pack(">I", len(b)) + k + b + struct.pack(">I", zlib.crc32(k + b)) for k, b in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def short_name(module: str) -> str:
    layer = re.sub(r"^decoder\.layers\.(\d+)(?:\.\w+\.linear_(\w+))?$", r"layer \1 \2", module).strip()
    return (
        layer.removeprefix("embedding.")
        .replace("decoder.final_layernorm", "final norm")
        .replace("word_embeddings", "embedding")
        .replace("_embedding", "")
        .replace("_", " ")
    )


def _forward_order(module: str) -> int:
    number = re.match(r"decoder\.layers\.(\d{1,9})", module)
    return int(number[1]) if number else -1 if module.startswith("embedding.") else 10**9


def row_layout(rows: list[str]) -> tuple[list[tuple[float, str]], int]:
    """Labels for as many rows as have room, each with how far down it is in per cent, and the height in pixels."""
    pixels = min(_ROW_PIXELS * len(rows), max(len(rows), _MOST_PIXELS // len(rows) * len(rows)))
    every = 1 if pixels >= 12 * len(rows) else -(-len(rows) // _MOST_LABELS)
    return [(round(100 * (i + 0.5) / len(rows), 2), rows[i]) for i in range(0, len(rows), every)], pixels


def _panel(title: str, row_of: list[str], rows: list[str], values: np.ndarray, starts: np.ndarray) -> Panel:
    """`values` is [place, step, figure], and `row_of` each place's row."""
    group = -(-len(rows) // MOST_ROWS)
    index = np.array([rows.index(row) // group for row in row_of])
    if group > 1:
        rows = [f"{rows[i]} to {rows[min(i + group, len(rows)) - 1]}" for i in range(0, len(rows), group)]
    cells = {}
    for number, figure in enumerate(FIGURES):
        grid = np.zeros((len(rows), len(starts)))
        np.fmax.at(grid, index, np.fmax.reduceat(level(figure, values[:, :, number]), starts, axis=1))
        cells[figure] = grid.astype(np.uint8)
    return Panel(
        title,
        rows,
        *row_layout(rows),
        {figure: base64.b64encode(grid.tobytes()).decode() for figure, grid in cells.items()},
        {figure: base64.b64encode(png(grid)).decode() for figure, grid in cells.items()},
    )


def _extremes(part: str, modules: list[str], iterations: list[int], values: np.ndarray) -> list[Extreme | None]:
    found: list[Extreme | None] = []
    for number, figure in enumerate(FIGURES):
        bad = badness(figure, 1.0) * values[:, :, number]
        if np.isnan(bad).all():
            found.append(None)
            continue
        place, step = np.unravel_index(np.nanargmax(bad), bad.shape)
        value = float(values[place, step, number])
        where = f"{short_name(modules[place])} at {iterations[step]:,}".strip() if value or figure == "snr_db" else ""
        found.append(
            Extreme(units.health(figure, value), where, bad[place, step] > badness(figure, limit(part, figure)))
        )
    return found


def health_map(metrics: Metrics) -> HealthMap | None:
    surveys = {step["iteration"]: step["health"] for step in metrics.steps if step.get("health")}
    orders = {id(survey.places): survey.places for survey in surveys.values()}
    seen = dict.fromkeys(place for order in orders.values() for place in order)
    places = sorted(seen, key=lambda place: _forward_order(place[0]))
    if not places:
        return None
    number_of = {place: number for number, place in enumerate(places)}
    numbers = {key: [number_of[place] for place in order] for key, order in orders.items()}
    values = np.full((len(places), len(surveys), len(FIGURES)), np.nan, dtype=np.float32)
    for step, survey in enumerate(surveys.values()):
        values[numbers[id(survey.places)], step] = np.reshape(survey.values, (-1, len(FIGURES)))

    iterations = list(surveys)
    starts = np.arange(0, len(iterations), -(-len(iterations) // MOST_COLUMNS))
    covered = [part.tolist() for part in np.split(np.array(iterations), starts[1:])]
    modules = list(dict.fromkeys(module for module, _ in places if module))
    row_of = {module: short_name(module if len(modules) <= _MOST_MODULES else layer_of(module)) for module in modules}
    rows, panels, extremes = list(dict.fromkeys(row_of.values())), [], {}
    for tensor, words in WORDS.items():
        if own := [number_of[module, tensor] for module in modules if (module, tensor) in number_of]:
            names, title = [places[number][0] for number in own], f"{words.capitalize()}s"
            panels.append(_panel(title, [row_of[name] for name in names], rows, values[own], starts))
            extremes[title] = _extremes(tensor, names, iterations, values[own])
    if links := [link for link in LINKS if ("", link) in number_of]:
        panels.append(_panel("Links", links, links, values[[number_of["", link] for link in links]], starts))
    for link in links:
        extremes[f"{link.capitalize()} link"] = _extremes(link, [""], iterations, values[[number_of["", link]]])
    columns = [units.iterations(part) for part in covered]
    return HealthMap(columns, (f"{iterations[0]:,}", f"{iterations[-1]:,}"), panels, extremes)
