"""`--tensorboard-dir`: reports as scalars under Megatron's tags, so that its runs and ours share charts."""

from __future__ import annotations

import os
import socket
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from megatron.fp8lm.config.schema import LoggingConfig
from megatron.fp8lm.metrics import health_figures
from megatron.fp8lm.metrics.reports import EXPERT_LOSSES, PauseReport, StepReport, Timing, ValidationReport


def training_scalars(report: StepReport) -> dict[str, float]:
    """Those that are also worth plotting against samples."""
    return {
        "lm loss": report.lm_loss,
        "learning-rate": report.learning_rate,
        "batch-size": report.global_batch_size,
        "loss-scale": report.loss_scale,
        "grad-norm": report.grad_norm,
        **({} if report.params_norm is None else {"params-norm": report.params_norm}),
    }


def system_scalars(report: StepReport, options: LoggingConfig) -> dict[str, float]:
    values = {
        "iteration-time": report.step_ms / 1000,
        "tokens-per-second": report.tokens_per_s,
        "peak-memory-bytes": report.peak_memory_bytes,
        "wire-bytes": report.wire_bytes,
        **{f"wire-bytes/{link}": sent for link, sent in report.wire_bytes_by_link.items()},
        "skipped-iterations": report.skipped_iterations,
        **{name.replace("_", "-"): count for name, count in report.stale_scales.items()},
        **({} if report.health is None else health_figures.scalars(report.health)),
    }
    if report.gpu_memory is not None:
        values.update({name.replace("_", "-"): value for name, value in asdict(report.gpu_memory).items()})
    if options.log_throughput and report.tflops_per_gpu is not None:
        values["throughput"] = report.tflops_per_gpu
    if report.max_attention_logit is not None:
        values["max_attention_logit"] = report.max_attention_logit
    for name, value in report.expert_figures.items():
        values[name if name in EXPERT_LOSSES else name.replace("_", "-")] = value
    for figure, layers in report.by_layer.items():
        values.update({f"{figure.replace('_', '-')}-by-layer/{layer}": value for layer, value in layers.items()})
    if report.stragglers is not None:
        slowest = report.stragglers.slowest[0]
        values.update({"slowest-rank": slowest.rank, "slowest-rank-ratio": slowest.ratio})
    return values | timer_scalars(report.timers, options)


def timer_scalars(timers: Mapping[str, Timing], options: LoggingConfig) -> dict[str, float]:
    """In seconds, on the slowest rank."""
    shown = timers if options.log_timers_to_tensorboard else {}
    return {f"{name}-time": timing.max_ms / 1000 for name, timing in shown.items()}


def validation_scalars(report: ValidationReport, options: LoggingConfig) -> dict[str, float]:
    tag = "lm loss test" if report.on_test_set else "lm loss validation"
    sets = report.by_set().items()
    values = {f"{tag}{suffix}": own.loss for suffix, own in sets}
    if options.log_validation_ppl_to_tensorboard:
        values |= {f"{tag}{suffix} ppl": own.perplexity for suffix, own in sets}
    return values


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

    def pause(self, report: PauseReport) -> None:
        if values := timer_scalars({report.timer: report.timing}, self._options):
            self._write(report.iteration, values)
            self._writer.flush()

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
