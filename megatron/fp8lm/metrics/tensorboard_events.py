"""`--tensorboard-dir`."""

from __future__ import annotations

import os
import socket
import time
import uuid
from pathlib import Path

from megatron.fp8lm.config.schema import LoggingConfig
from megatron.fp8lm.metrics.reports import StepReport, ValidationReport
from megatron.fp8lm.metrics.scalars import system_scalars, training_scalars, validation_scalars


class TensorBoardEvents:
    """Writes each report at once. `SummaryWriter` does it in a thread, which a full disk ends with a traceback."""

    def __init__(self, directory: Path, options: LoggingConfig) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # slow to import, and many runs do without it
        from tensorboard.summary.writer.record_writer import RecordWriter

        directory.mkdir(parents=True, exist_ok=True)
        name = (
            f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        )
        self._writer = RecordWriter((directory / name).open("wb"))
        self._event, self._options = Event, options
        # No restart is marked on resume: TensorBoard would also purge the charts whose axis is samples.
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def step(self, report: StepReport) -> None:
        self._write(report.iteration, system_scalars(report, self._options))
        self._on_both_axes(report, training_scalars(report))

    def validation(self, report: ValidationReport) -> None:
        self._on_both_axes(report, validation_scalars(report, self._options))

    def close(self) -> None:
        self._writer.close()

    def _on_both_axes(self, report: StepReport | ValidationReport, values: dict[str, float]) -> None:
        self._write(report.iteration, values)
        self._write(report.consumed_samples, {f"{tag} vs samples": value for tag, value in values.items()})
        self._writer.flush()

    def _write(self, step: int, values: dict[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.write(event.SerializeToString())
