"""The steps since the last log line, summed up into a report."""

from __future__ import annotations

import contextlib
import math
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from fp8 import gpus
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.health.norms import layer_norms
from megatron.fp8lm.metrics import Reporter, StepReport
from megatron.fp8lm.metrics.reports import GpuMemory, PauseReport
from megatron.fp8lm.model.spec import outline_layers
from megatron.fp8lm.training.trainer import StepResult, Trainer


def flops_per_token(model: ModelConfig, vocab_size: int, document_length: float | None = None) -> int:
    """Of a forward and a backward pass, as Megatron counts them: causal attention at half, and no recomputation.

    Under document masks, `document_length` is the mean over tokens of their document's length.
    """
    weights = sum(layer.multiplied for layer in outline_layers(model))
    length = document_length or model.seq_length
    reaches = [min(model.window_of(number + 1) or length, length) for number in range(model.num_layers)]
    keys_twice = sum(reach * (2 - reach / length) for reach in reaches)  # the first queries do not fill their window
    attention = round(keys_twice) * model.num_attention_heads * model.kv_channels
    head = model.hidden_size * model.embeddings(vocab_size)
    return 6 * (weights + attention + head)


def peak_memory(device: torch.device) -> int:
    """The most that tensors have taken on a GPU; on a CPU, the process's peak resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError, IndexError):  # unlike getrusage's, this figure is not inherited from a parent
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class GpuMemoryGauge:
    """Reads the allocator's and the driver's counters, without waiting for the GPU."""

    def __init__(self, device: torch.device, control: dist.ProcessGroup | None) -> None:
        self._device, self._control = device, control
        self._retries = self._retries_so_far()

    def _retries_so_far(self) -> int:
        return int(torch.cuda.memory_stats(self._device).get("num_alloc_retries", 0))

    def read(self) -> GpuMemory:
        """Collective."""
        before, self._retries = self._retries, self._retries_so_far()
        free, _ = torch.cuda.mem_get_info(self._device)
        worst = torch.tensor([torch.cuda.max_memory_reserved(self._device), -free, self._retries - before])
        dist.all_reduce(worst, dist.ReduceOp.MAX, self._control)
        reserved, negated_free, retries = worst.tolist()
        return GpuMemory(reserved, -negated_free, retries)


class Interval:
    def __init__(self, trainer: Trainer, reporter: Reporter | None = None) -> None:
        """`reporter` is told how long each timed pause took."""
        self._trainer = trainer
        self._reporter = reporter
        self._meters = trainer.topology.meters()
        device = trainer.topology.device
        self._gpu = gpus.from_device_name(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        self._gauge = GpuMemoryGauge(device, trainer.topology.control) if device.type == "cuda" else None
        self._stale_so_far = 0
        self._restart()

    def _restart(self) -> None:
        self.results: list[StepResult] = []
        self._started = time.perf_counter()
        for meter in self._meters.values():
            meter.sent = 0

    @contextlib.contextmanager
    def paused(self, timer: str | None = None) -> Iterator[None]:
        """Validation and saving count towards neither the time nor the traffic of a step. Collective with a `timer`."""
        trainer = self._trainer
        trainer.optimizer.finish_weights()
        sent = [meter.sent for meter in self._meters.values()]
        since = time.perf_counter()
        with contextlib.nullcontext() if timer is None else trainer.timers.range(timer):
            yield
        if timer is not None and self._reporter is not None and trainer.config.logging.timing_log_level:
            timing = trainer.timers.across_ranks(1000 * (time.perf_counter() - since))
            self._reporter.pause(PauseReport(trainer.iteration, timer, timing))
        self._started += time.perf_counter() - since
        for meter, count in zip(self._meters.values(), sent, strict=True):
            meter.sent = count

    def _stale_scales(self) -> dict[str, int]:
        """Collective. A stage that has only BF16 layers predicts no scale, and still takes part."""
        trainer, own = self._trainer, self._trainer.optimizer.stale_scales
        if not trainer.recipe.predicts_scales or trainer.config.precision.transformer_impl != "local":
            return {}
        total = torch.tensor(0 if own is None else int(own))
        dist.all_reduce(total, group=trainer.topology.control)
        before, self._stale_so_far = self._stale_so_far, int(total)
        return {"scales_repaired" if trainer.recipe.scaling == "guarded" else "scales_clipped": int(total) - before}

    def _document_length(self) -> float | None:
        """Collective. As `flops_per_token` takes it."""
        if not self._trainer.config.data.masks_documents:
            return None
        sums = self._trainer.documents.take()
        dist.all_reduce(sums, group=self._trainer.topology.control)
        return float(sums[1] / sums[0].clamp_min(1))

    def _by_step(self) -> dict[str, list[float]]:
        """So that the report can name the exact step of a spike. A record of one step needs none."""
        results = {result.iteration: result for result in self.results}
        steps = [results.get(iteration) for iteration in range(min(results), self._trainer.iteration + 1)]
        losses = [math.nan if step is None else step.loss for step in steps]
        norms = [math.nan if step is None else step.grad_norm for step in steps]
        return {"lm_loss": losses, "grad_norm": norms} if len(steps) > 1 else {}

    def _by_layer(self) -> dict[str, Mapping[str, float]]:
        """Collective. Gradients are read where the last step left them."""
        trainer, last = self._trainer, self.results[-1]
        figures: dict[str, Mapping[str, float]] = {}
        if trainer.config.logging.log_params_norm or last.health is not None:
            figures.update(layer_norms(trainer.model, trainer.topology, last.grad_norm))
        if last.attention_logits:
            figures["max_attention_logit"] = last.attention_logits
        return figures

    def report(self) -> StepReport:
        """Collective. Traffic is what all ranks sent together, and memory the most on any rank."""
        trainer, results = self._trainer, self.results
        config, topology, seconds = trainer.config, trainer.topology, time.perf_counter() - self._started
        trainer.optimizer.finish_weights()
        sent = torch.tensor([meter.sent for meter in self._meters.values()])
        peak = torch.tensor(peak_memory(topology.device))
        dist.all_reduce(sent, group=topology.control)
        dist.all_reduce(peak, dist.ReduceOp.MAX, topology.control)
        taken = [result for result in results if not result.skipped] or results
        tokens_per_s = sum(result.samples for result in results) * config.model.seq_length / seconds
        flops = flops_per_token(config.model, trainer.tokenizer.vocab_size, self._document_length()) * tokens_per_s
        tflops = flops / config.parallel.world_size / 1e12
        numbered = enumerate(results, trainer.iteration - len(results) + 1)
        by_step, by_layer = self._by_step(), self._by_layer()
        experts = None
        if trainer.experts is not None:
            occasion = results[-1].health is not None or trainer.iteration == trainer.last_iteration
            experts, of_layers = trainer.experts.report(with_load=occasion)
            by_layer.update(of_layers)
        timers, stragglers = trainer.timers.report(len(results))
        logits = by_layer.get("max_attention_logit")
        self._restart()
        return StepReport(
            iteration=trainer.iteration,
            consumed_samples=trainer.consumed_samples,
            global_batch_size=results[-1].samples,
            learning_rate=trainer.learning_rate,
            lm_loss=sum(result.loss for result in taken) / len(taken),
            grad_norm=taken[-1].grad_norm,
            step_ms=1000 * seconds / len(results),
            tokens_per_s=tokens_per_s,
            peak_memory_bytes=int(peak),
            wire_bytes_by_link=dict(zip(self._meters, (sent // len(results)).tolist(), strict=True)),
            loss_scale=trainer.loss_scale.value,
            tflops_per_gpu=tflops,
            utilisation={} if self._gpu is None else self._gpu.utilisation(tflops),
            skipped_iterations=sum(result.skipped for result in results),
            nan_iterations=sum(math.isnan(result.loss) for result in results),
            origins={iteration: result.origin for iteration, result in numbered if result.origin is not None},
            health=results[-1].health,
            stale_scales=self._stale_scales(),
            gpu_memory=None if self._gauge is None else self._gauge.read(),
            by_step=by_step,
            by_layer=by_layer,
            params_norm=math.hypot(*by_layer["params_norm"].values()) if config.logging.log_params_norm else None,
            max_attention_logit=max(logits.values()) if logits else None,
            timers=timers,
            stragglers=stragglers,
            experts=experts,
        )
