"""Reads a metrics file as one run: what a restart abandoned is dropped, and what a kill cut short is passed over."""

from __future__ import annotations

import json
import math
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.fp8lm.data.json_values import TooDeep, parse_json
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.metrics_file import FORMAT_VERSION
from megatron.fp8lm.metrics.reports import EXPERT_FIGURES, FIGURES, PAUSES

_NUMBERS = (
    *("lm_loss", "valid_loss", "test_loss", "grad_norm", "learning_rate", "step_ms", "tokens_per_s"),
    *("tflops_per_gpu", "peak_memory_bytes", "wire_bytes", "consumed_samples", "skipped"),
    *("params_norm", "max_attention_logit", *PAUSES.values(), *EXPERT_FIGURES),
)
_RECORD_START = '{"iteration"'
MAX_LINE_CHARACTERS = 1 << 24  # the longest that a run writes, with health figures, take about 1.3 kB a layer


@dataclass(frozen=True)
class Survey:
    """A step's health, packed: a long run has millions of figures."""

    places: tuple[tuple[str, str], ...]  # (module, tensor), or ("", link)
    values: array[float]  # FIGURES, for each place in turn


@dataclass(frozen=True)
class LayerValues:
    """One figure of a step's "by_layer", packed."""

    layers: tuple[str, ...]
    values: array[float]


@dataclass(frozen=True)
class ExpertLoad:
    iteration: int
    layers: dict[str, array[float]]  # each expert's tokens


@dataclass
class Metrics:
    """Records by rising iteration, with NaN for null.

    A step's "health" is a `Survey`, and its "by_layer" holds `LayerValues`. Of its "timers" each one's most is kept,
    and of its "stragglers" the slowest.
    """

    steps: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)
    tests: list[dict[str, Any]] = field(default_factory=list)
    restarts: list[int] = field(default_factory=list)  # the iterations that the file went back to
    damaged_lines: list[int] = field(default_factory=list)
    pauses: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {key: [] for key in PAUSES.values()})
    expert_load: ExpertLoad | None = None  # the last alone, as each is large

    def add(self, record: dict[str, Any]) -> None:
        iteration = record["iteration"]
        kinds = {"lm_loss": self.steps, "valid_loss": self.validations, "test_loss": self.tests, **self.pauses}
        went_back = False
        if self.expert_load and record.keys() & {"lm_loss", "left_out"} and iteration <= self.expert_load.iteration:
            self.expert_load = None
        if load := record.pop("expert_load", None):
            self.expert_load = ExpertLoad(iteration, load)
        for key, records in kinds.items():
            # A step comes before the validation of its iteration, so repeating it abandons that too.
            first_dropped = iteration if record.keys() & {key, "lm_loss", "left_out"} else iteration + 1
            while records and records[-1]["iteration"] >= first_dropped:
                records.pop()
                went_back |= records is self.steps
            if key in record:
                records.append(record)
        if went_back:
            self.restarts.append(iteration)


def read_metrics(path: Path) -> Metrics:
    metrics, known_places = Metrics(), dict[Any, Any]()
    for number, line in _lines(path):
        try:
            record = _parse(line)
            if record is None:
                metrics.damaged_lines.append(number)
                # Joined files, or a crash that left zeros, put a whole record after the start of another.
                record = _parse(line[max(0, line.rfind(_RECORD_START)) :])
            if record is not None:
                metrics.add(_checked(record, known_places))
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    if not (metrics.steps or metrics.validations):
        raise UserError(f"{path} holds no logged step: give what --metrics-file wrote, one JSON object a line")
    return metrics


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as text:  # a kill can cut a character in two
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
                    raise UserError(f"{path}, line {number}: it is longer than {limit}, so it is no logged step")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}") from None


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = parse_json(line)
    except TooDeep:
        raise
    except ValueError:
        return None
    return record if isinstance(record, dict) and "iteration" in record else None


def _number(value: Any, name: str) -> float:
    if value is None:
        return math.nan
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name} is {json.dumps(value)[:40]}, which is not a number")
    return value if abs(value) < sys.float_info.max else math.nan


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {json.dumps(value)[:40]}, which is not an object")
    return value


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{name} is {json.dumps(value)[:40]}, which is not a list")
    return value


def _checked(record: dict[str, Any], known_places: dict[Any, Any]) -> dict[str, Any]:
    if _number(record.get("version"), "version") > FORMAT_VERSION:
        raise ValueError(f"it has format {record['version']}, and this release reads {FORMAT_VERSION}: upgrade")
    iteration = _number(record["iteration"], "iteration")
    if not 0 <= iteration < 2**53 or iteration % 1:
        raise ValueError(f"iteration is {json.dumps(record['iteration'])[:40]}, which is not a count")
    checked = {sys.intern(key): value for key, value in record.items()}
    checked.update({key: _number(record[key], key) for key in _NUMBERS if key in record}, iteration=int(iteration))
    if "valid_losses" in record:
        sets = _mapping(record["valid_losses"], "valid_losses")
        checked["valid_losses"] = {name: _number(loss, name) for name, loss in sets.items()}
    links = _mapping(record.get("wire_bytes_by_link") or {}, "wire_bytes_by_link")
    checked["wire_bytes_by_link"] = {sys.intern(link): _number(sent, link) for link, sent in links.items()}
    faults = record.get("non_finite") or []
    for fault in faults if isinstance(faults, list) else [None]:
        fault = _mapping(fault, "an entry of non_finite")
        fault.update({key: _number(fault.get(key), key) for key in ("at", "rank_count")})
        if not isinstance(fault.setdefault("ranks", []), list):
            raise ValueError("the ranks of an entry of non_finite are not a list")
    if record.get("health") is not None:
        checked["health"] = _survey(_mapping(record["health"], "health"), known_places)
    return checked | _measurements(record, known_places)


def _measurements(record: dict[str, Any], known_places: dict[Any, Any]) -> dict[str, Any]:
    """The fields that only some runs or some steps have."""
    found: dict[str, Any] = {key: {} for key in ("by_step", "by_layer", "timers") if key in record}
    for key, steps in _mapping(record.get("by_step", {}), "by_step").items():
        found["by_step"][key] = array("d", (_number(value, key) for value in _list(steps, key)))
    for key, layers in _mapping(record.get("by_layer", {}), "by_layer").items():
        names = tuple(_mapping(layers, key))
        values = array("d", (_number(value, key) for value in layers.values()))
        found["by_layer"][key] = LayerValues(known_places.setdefault(names, names), values)
    for name, timing in _mapping(record.get("timers", {}), "timers").items():
        found["timers"][sys.intern(name)] = _number(_mapping(timing, name).get("max_ms"), name)
    if "expert_load" in record:
        found["expert_load"] = _expert_load(_mapping(record["expert_load"], "expert_load"))
    if "stragglers" in record:
        ranks = _list(_mapping(record["stragglers"], "stragglers").get("slowest"), "slowest")
        slowest = _mapping(next(iter(ranks), None), "the slowest rank")
        found["stragglers"] = {key: _number(slowest.get(key), key) for key in ("rank", "compute_ms", "ratio")}
        found["stragglers"]["host"] = str(slowest.get("host", ""))
    return found


def _expert_load(layers: dict[str, Any]) -> dict[str, array[float]]:
    load = {name: array("d", (_number(count, name) for count in _list(row, name))) for name, row in layers.items()}
    if len({len(row) for row in load.values()}) > 1:
        raise ValueError("the layers of expert_load differ in their number of experts")
    return load


def _survey(health: dict[str, Any], known_places: dict[Any, Any]) -> Survey:
    groups = {**_mapping(health.get("layers", {}), "layers"), "": health.get("links", {})}
    found = {(m, part): _mapping(f, part) for m, parts in groups.items() for part, f in _mapping(parts, m).items()}
    values = array("f", (_number(figures.get(name), name) for figures in found.values() for name in FIGURES))
    return Survey(known_places.setdefault(tuple(found), tuple(found)), values)
