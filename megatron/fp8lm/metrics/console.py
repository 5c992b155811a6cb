"""Megatron's log lines, which people parse, and a progress bar where a person is watching."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from datetime import datetime

from tqdm import tqdm

from fp8.recipe import Recipe
from megatron.fp8lm.metrics.health_figures import HealthWarnings, origin_text
from megatron.fp8lm.metrics.reports import (
    EXPERT_LOSSES,
    GpuMemory,
    Origin,
    PauseReport,
    RankTime,
    StepReport,
    Stragglers,
    Timing,
    ValidationReport,
)


def step_line(report: StepReport, train_iters: int, log_throughput: bool, now: datetime) -> str:
    fields = [
        f"iteration {report.iteration:8d}/{train_iters:8d}",
        f"consumed samples: {report.consumed_samples:12d}",
        f"elapsed time per iteration (ms): {report.step_ms:.1f}",
    ]
    if log_throughput and report.tflops_per_gpu is not None:
        fields.append(f"throughput per GPU (TFLOP/s/GPU): {report.tflops_per_gpu:.1f}")
    experts = report.expert_figures
    fields += [
        f"learning rate: {report.learning_rate:.6E}",
        f"global batch size: {report.global_batch_size:5d}",
        f"lm loss: {report.lm_loss:.6E}",
        *(f"{name}: {experts[name]:.6E}" for name in EXPERT_LOSSES if name in experts),
        f"loss scale: {report.loss_scale:.1f}",
        f"grad norm: {report.grad_norm:.3f}",
        *([] if report.params_norm is None else [f"params norm: {report.params_norm:.3f}"]),
        f"number of skipped iterations: {report.skipped_iterations:3d}",
        f"number of nan iterations: {report.nan_iterations:3d}",
        f"tokens per second: {report.tokens_per_s:.1f}",
        f"peak memory (MiB): {report.peak_memory_bytes / 2**20:.1f}",
        f"wire bytes per iteration: {report.wire_bytes:d}",
    ]
    fields += [f"stale {name.replace('_', ' ')}: {count}" for name, count in report.stale_scales.items()]
    if report.max_attention_logit is not None:
        fields.append(f"max attention logit: {report.max_attention_logit:.3f}")
    if experts:
        fields += [f"expert imbalance: {experts['expert_imbalance']:.3f}", f"idle experts: {experts['idle_experts']}"]
    if "dropped_share" in experts:
        fields.append(f"dropped share: {experts['dropped_share']:.2%}")
    if log_throughput:
        fields += [f"share of dense {kind.upper()} peak: {part:.1%}" for kind, part in report.utilisation.items()]
    return f" [{now:%Y-%m-%d %H:%M:%S.%f}]" + "".join(f" {text} |" for text in fields)


def timer_lines(timers: Mapping[str, Timing], option: str) -> str:
    """In Megatron's layout for each --timing-log-option."""
    lines = [{"max": "max time", "minmax": "(min, max) time", "all": "times"}[option] + " across ranks (ms):"]
    for name, timing in timers.items():
        if option == "all":
            lines += [f"  {name}:", *(f"     rank {rank:2d}: {ms:.2f}" for rank, ms in timing.by_rank.items())]
        else:
            value = f"{timing.max_ms:.2f}" if option == "max" else f"({timing.min_ms:.2f}, {timing.max_ms:.2f})"
            lines.append(f"    {name + ' ':.<48}: {value}")
    return "\n".join(lines)


def straggler_line(stragglers: Stragglers) -> str:
    def listed(ranks: tuple[RankTime, ...]) -> str:
        return ", ".join(f"rank {r.rank} ({r.host}) {r.compute_ms:.1f} ms, {r.ratio:.2f}x" for r in ranks)

    slowest, fastest = listed(stragglers.slowest), listed(stragglers.fastest)
    return f" own computation, and against the stage's median | slowest: {slowest} | fastest: {fastest} |"


def validation_line(report: ValidationReport) -> str:
    where = f"iteration {report.iteration}" + (f" on {report.label}" if report.label else "")
    return "\n".join(
        f" validation{suffix} loss at {where} | lm loss value: {own.loss:.6E} | lm loss PPL: {own.perplexity:.6E} |"
        for suffix, own in report.by_set().items()
    )


def retries_notice(memory: GpuMemory) -> str:
    return (
        " Warning: GPU memory is nearly full. PyTorch had to empty its cache and retry an allocation, which stalls the "
        f"GPU (retries: {memory.allocator_retries}; reserved: {memory.peak_reserved_bytes / 2**30:.1f} GiB; free: "
        f"{memory.free_device_bytes / 2**30:.1f} GiB). If allocator_retries stays above 0 in the metrics, lower "
        "--micro-batch-size or set NCCL_MAX_P2P_NCHANNELS=8."
    )


class Console:
    def __init__(
        self,
        train_iters: int,
        first_iteration: int,
        log_throughput: bool,
        with_bar: bool,
        recipe: Recipe | None = None,
        timing_option: str = "minmax",
    ) -> None:
        self._train_iters = train_iters
        self._log_throughput = log_throughput
        self._timing_option = timing_option
        self._warnings = HealthWarnings(recipe)
        self._warned_of_retries = False
        hidden = not (with_bar and sys.stderr.isatty())
        self._bar = tqdm(total=train_iters, initial=first_iteration, unit="step", leave=False, disable=hidden)

    def resume_at(self, iteration: int, last_iteration: int) -> None:
        self._train_iters = self._bar.total = last_iteration
        self._bar.initial = self._bar.n = self._bar.last_print_n = iteration

    def advance(self, iteration: int) -> None:
        self._bar.update(iteration - self._bar.n)

    def message(self, text: str) -> None:
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()  # a killed job must not take its last lines with it

    def step(self, report: StepReport) -> None:
        self._bar.set_postfix_str(f"loss {report.lm_loss:.4f}", refresh=False)
        self.advance(report.iteration)
        self.message(step_line(report, self._train_iters, self._log_throughput, datetime.now()))
        if report.timers:
            self.message(timer_lines(report.timers, self._timing_option))
        if report.stragglers is not None:
            self.message(straggler_line(report.stragglers))
        if report.skipped_iterations:
            steps = "1 step" if report.skipped_iterations == 1 else f"{report.skipped_iterations} steps"
            self.message(f" Skipped {steps} with a non-finite loss or gradient, which left the weights unchanged.")
        if report.gpu_memory is not None and report.gpu_memory.allocator_retries and not self._warned_of_retries:
            self._warned_of_retries = True
            self.message(retries_notice(report.gpu_memory))
        for line in [] if report.health is None else self._warnings.lines(report.iteration, report.health):
            self.message(line)

    def pause(self, report: PauseReport) -> None:
        self.message(timer_lines({report.timer: report.timing}, self._timing_option))

    def skipped(self, iteration: int, origin: Origin) -> None:
        self.message(f" Iteration {iteration} is skipped. First to go non-finite: {origin_text(origin)}.")

    def validation(self, report: ValidationReport) -> None:
        self.message(validation_line(report))

    def close(self) -> None:
        self._bar.close()
