"""`--metrics-file`: one strict JSON object a line.

The file is only ever appended to. Steps that a restart repeats appear again, and the later record counts.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron.fp8lm.metrics.reports import PAUSES, PauseReport, StepReport, Timing, ValidationReport

FORMAT_VERSION = 1
_RECORD_START = b'{"iteration":'
_LONGEST_RECORD = 1 << 22  # health figures take about 1.3 kB a layer
_MOST_RANKS = 64
_MOST_STEPS = 100_000  # of one log interval, whose last are kept


class MetricsFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            _end_on_a_whole_line(path)
        self._file = path.open("a", encoding="utf-8")

    def step(self, report: StepReport) -> None:
        origins = [
            {"at": at, "tensor": o.tensor, "ranks": o.ranks[:_MOST_RANKS], "rank_count": len(o.ranks), "host": o.host}
            for at, o in report.origins.items()
        ]
        occasional = {
            "tflops_per_gpu": report.tflops_per_gpu,
            "utilisation": dict(report.utilisation),
            "non_finite": origins,
            "health": report.health and asdict(report.health),
            "by_step": {key: [*map(_rounded, steps[-_MOST_STEPS:])] for key, steps in report.by_step.items()},
            "by_layer": {key: {n: _rounded(v) for n, v in layers.items()} for key, layers in report.by_layer.items()},
            "timers": {name: _timing(timing) for name, timing in report.timers.items()},
            "stragglers": report.stragglers and asdict(report.stragglers),
            "expert_load": report.experts and dict(report.experts.load),
        }
        measured = {"params_norm": report.params_norm, "max_attention_logit": report.max_attention_logit}
        self._write(
            iteration=report.iteration,
            lm_loss=report.lm_loss,
            grad_norm=report.grad_norm,
            step_ms=report.step_ms,
            tokens_per_s=report.tokens_per_s,
            peak_memory_bytes=report.peak_memory_bytes,
            **({} if report.gpu_memory is None else asdict(report.gpu_memory)),
            wire_bytes=report.wire_bytes,
            wire_bytes_by_link=dict(report.wire_bytes_by_link),
            learning_rate=report.learning_rate,
            consumed_samples=report.consumed_samples,
            skipped=report.skipped_iterations,
            **report.stale_scales,
            **report.expert_figures,
            **{key: value for key, value in measured.items() if value is not None},
            **{key: value for key, value in occasional.items() if value},
        )

    def validation(self, report: ValidationReport) -> None:
        losses: dict[str, Any] = {"test_loss" if report.on_test_set else "valid_loss": report.loss}
        if report.sets:
            losses["valid_losses"] = {name: loss if math.isfinite(loss) else None for name, loss in report.sets.items()}
        self._write(iteration=report.iteration, **losses)

    def left_out(self, iteration: int) -> None:
        """For --iterations-to-skip. It takes the place of any earlier record of that step."""
        self._write(iteration=iteration, left_out=True)

    def pause(self, report: PauseReport) -> None:
        self._write(iteration=report.iteration, **{PAUSES[report.timer]: report.timing.max_ms})

    def close(self) -> None:
        self._file.close()

    def _write(self, **record: Any) -> None:
        for key, value in record.items():
            if isinstance(value, float) and not math.isfinite(value):
                record[key] = None
        self._file.write(json.dumps({**record, "version": FORMAT_VERSION}, allow_nan=False) + "\n")
        self._file.flush()


def _rounded(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _timing(timing: Timing) -> dict[str, Any]:
    return {key: value for key, value in asdict(timing).items() if value != {}}


def _end_on_a_whole_line(path: Path) -> None:
    """Drop a record that a kill cut short. Any other unfinished line is someone's text, so it is kept."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LONGEST_RECORD))
        tail = file.read().rpartition(b"\n")[2]
        if not tail:
            return
        if _RECORD_START.startswith(tail[: len(_RECORD_START)]) and not _is_json(tail):
            file.truncate(size - len(tail))
        else:
            file.write(b"\n")


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
