"""Reports as named scalars, under Megatron's tags so that its runs and ours share charts."""

from __future__ import annotations

from dataclasses import asdict

from megatron.fp8lm.config.schema import LoggingConfig
from megatron.fp8lm.metrics import health_figures
from megatron.fp8lm.metrics.reports import StepReport, ValidationReport


def training_scalars(report: StepReport) -> dict[str, float]:
    """Those that are also worth plotting against samples."""
    return {
        "lm loss": report.lm_loss,
        "learning-rate": report.learning_rate,
        "batch-size": report.global_batch_size,
        "loss-scale": report.loss_scale,
        "grad-norm": report.grad_norm,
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
    return values


def validation_scalars(report: ValidationReport, options: LoggingConfig) -> dict[str, float]:
    tag = "lm loss test" if report.on_test_set else "lm loss validation"
    perplexity = {f"{tag} ppl": report.perplexity} if options.log_validation_ppl_to_tensorboard else {}
    return {tag: report.loss, **perplexity}
