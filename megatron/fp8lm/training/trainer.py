"""The state of a run on one rank, and the step that moves it on."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func

from fp8 import hardware
from fp8.kernels import Noise
from fp8.parameter.main_grad import Clock
from fp8.recipe import ONE_BYTE_MICRO_BATCHES, Recipe
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data.loader import Batch
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.health import Monitor
from megatron.fp8lm.metrics.reports import Health, Origin
from megatron.fp8lm.model.build import build_model, channel_over
from megatron.fp8lm.model.gpt import GPT
from megatron.fp8lm.parallel.declared_sums import DeclaredSums
from megatron.fp8lm.parallel.pipeline import StageCommunicator
from megatron.fp8lm.parallel.shared_grads import SharedGradients
from megatron.fp8lm.parallel.topology import Topology
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.training.divergence import DivergenceWatch
from megatron.fp8lm.training.experts import ExpertUpkeep
from megatron.fp8lm.training.inputs import DocumentMeter, prepare
from megatron.fp8lm.training.loss_scale import LossScale
from megatron.fp8lm.training.optimizer import build_optimizer
from megatron.fp8lm.training.timers import Timers


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    skipped: bool
    samples: int
    hopeless: bool  # skipped, and not for a loss scale that can still fall
    health: Health | None = None  # every --health-interval steps
    origin: Origin | None = None  # of a skipped step's fault
    iteration: int = 0  # that it completed
    attention_logits: dict[str, float] | None = None  # the largest in each layer, if they were measured


def resolve_recipe(config: RunConfig, device: hardware.Target) -> tuple[Recipe, list[str]]:
    """The recipe for this device and batch size, with a notice for each choice that was made."""
    training, asked = config.training, config.precision.recipe
    count = training.batches.largest // (training.micro_batch_size * config.parallel.data_parallel_size)
    try:
        recipe, notices = hardware.resolve(asked.for_micro_batches(count), device)
    except ValueError as error:
        raise UserError(f"--fp8-recipe: {error}") from None
    if asked.grad == "auto" and recipe.grad != "e4m3":
        notices.append(
            f"gradients accumulate in BF16, one more byte a parameter: a step has {count} micro-batches on each rank, "
            f"and one-byte sums are measured up to {ONE_BYTE_MICRO_BATCHES} (--main-grads-dtype e4m3 overrides)"
        )
    backend = config.model.attention_backend
    on_gpu = hardware.is_gpu(device)
    if on_gpu and backend in ("flash", "fused") and config.precision.dtype == "fp32":
        raise UserError(f"--attention-backend {backend} needs --bf16 or --fp16")
    if on_gpu and backend == "fused" and training.deterministic_mode:
        raise UserError("--attention-backend fused is cuDNN's, which is not deterministic: use flash")
    return recipe, notices


def recipe_after_fp4(config: RunConfig, device: hardware.Target) -> tuple[Recipe | None, list[str]]:
    """As `resolve_recipe`, for the steps after --fp4-until-iteration. None without that flag."""
    if (last := config.precision.fp4_until_iteration) is None:
        return None, []
    return resolve_recipe(replace(config, precision=config.precision.at(last + 1)), device)


class Trainer:
    """Its weights hold nothing until `initialize` is called or a checkpoint is loaded."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, topology: Topology) -> None:
        self.config, self.tokenizer, self.topology = config, tokenizer, topology
        self.recipe, self.notices = resolve_recipe(config, topology.device)
        self._after_fp4, later_notices = recipe_after_fp4(config, topology.device)
        self.notices += [notice for notice in later_notices if notice not in self.notices]
        self.iteration = self.consumed_samples = 0
        clock = Clock(config.training.seed)
        self.model = build_model(config, self.recipe, tokenizer.vocab_size, topology, clock)
        self.entries = self.model.entries
        tied = not config.model.untie_embeddings_and_output_weights
        self._copies = SharedGradients(self.entries, topology, self.recipe, config.parallel.sequence_parallel, tied)
        self.optimizer = build_optimizer(self.model, config, topology, clock, self._copies.slots)
        self._declared_sums = None
        if config.model.spec is not None and topology.tp_size > 1 and topology.control is not None:
            self._declared_sums = DeclaredSums(self.entries, set(self._copies.slots), topology)
        self.experts = ExpertUpkeep(self.model, config, topology) if config.model.num_experts else None
        self._schedule = asdict(config.schedule)
        self.scheduler = OptimizerParamScheduler(self.optimizer, **self._schedule)
        self.loss_scale = LossScale(config.precision)
        self.watch = DivergenceWatch(config.training, tokenizer.vocab_size)
        self._monitor = Monitor(config, self.model, self.optimizer, topology)
        self.timers = Timers(config, topology)
        self.documents = DocumentMeter()

        core = self.model.core
        core.timers = self.timers if self.timers.is_on else None
        core.no_sync_func = self.optimizer.no_sync
        core.grad_scale_func = lambda loss: loss * self.loss_scale.value
        channel = channel_over(topology.pipeline, self.recipe.pipeline_link)
        self._communicator = StageCommunicator(channel, core, topology.device)

    def initialize(self) -> None:
        self.model.initialize(self.optimizer.clock.seed)

    @property
    def reads_data(self) -> bool:
        return any(map(self._reads_data, self.model.chunks))

    def _reads_data(self, chunk: GPT) -> bool:
        """Under document masks, every layer must know where a row's documents start."""
        return chunk.pre_process or chunk.post_process or self.config.data.masks_documents

    @property
    def last_iteration(self) -> int:
        training = self.config.training
        if not training.counts_samples:
            return training.train_iters
        batches = training.batches.after(self.consumed_samples)
        if training.samples_in_epochs is not None:
            return self.iteration + batches.iterations_to_cover(training.samples_in_epochs - self.consumed_samples)
        return self.iteration + batches.iterations_for(max(0, training.train_samples - self.consumed_samples))

    @property
    def learning_rate(self) -> float:
        return self.scheduler.get_lr({})

    def _follow_fp4_schedule(self, iteration: int) -> None:
        if self._after_fp4 is not None and self.config.precision.at(iteration).recipe.fp4 == "off":
            self.model.leave_fp4(self._after_fp4)
            self._after_fp4 = None

    def _loss_grad(self, tokens: torch.Tensor, micro_batches: int) -> torch.Tensor:
        """The gradient that megatron-core's schedule will give the summed loss of a micro-batch of so many `tokens`."""
        core = self.model.core
        if core.calculate_per_token_loss:
            return core.grad_scale_func(torch.ones((), dtype=torch.float32, device=tokens.device))
        return core.grad_scale_func(tokens.clamp_min(1).float().mul_(micro_batches).reciprocal_())

    def _forward_step(
        self, micro_batches: int, batches: Iterator[Batch], chunk: GPT
    ) -> tuple[torch.Tensor, Callable[..., Any] | None]:
        if not self._reads_data(chunk):
            return self._monitor.watch_ends(chunk, chunk(None)), None
        with self.timers.span("batch-generator"):
            batch = next(batches)
        device, shard = self.topology.device, self.model.context.context_parallel
        tokens, labels, mask, packing, whole_mask = prepare(batch, self.config, self.tokenizer.eod, device, shard)
        if not chunk.post_process:
            return self._monitor.watch_ends(chunk, chunk(tokens, labels, mask, packing)), None
        if chunk.training:
            self.documents.add(packing)
        count = mask.sum()
        # The schedule divides by this count, so the context-parallel ranks' losses add up to the micro-batch's mean.
        counted = (count if shard is None else whole_mask.sum()).int()

        def loss_func(total: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            return total, counted, torch.stack([total.detach(), count])

        loss_grad = self._loss_grad(counted, micro_batches) if chunk.training else None
        return self._monitor.watch_ends(chunk, chunk(tokens, labels, mask, packing, loss_grad=loss_grad)), loss_func

    def _run_schedule(self, batches: Iterator[Batch] | None, samples: int, forward_only: bool) -> torch.Tensor:
        """Run a global batch through the pipeline. Returns this rank's part of (summed loss, tokens counted)."""
        config, topology, chunks = self.config, self.topology, self.model.chunks
        self._follow_fp4_schedule(self.iteration)  # as after loading
        for chunk in chunks:
            if chunk.training == forward_only:
                chunk.train(not forward_only)
        micro_batch = config.training.micro_batch_size
        schedule = get_forward_backward_func(topology.pp_size, config.parallel.virtual_pipeline_model_parallel_size)
        streams = [batches] * len(chunks)  # without document masks, one chunk at most of any rank reads it
        if batches is not None and config.data.masks_documents:
            streams = list(itertools.tee(batches, len(chunks)))
        micro_batches = samples // (micro_batch * topology.dp_size)
        totals = schedule(
            forward_step_func=functools.partial(self._forward_step, micro_batches),
            data_iterator=streams,
            model=chunks,
            num_microbatches=micro_batches,
            seq_length=config.model.seq_length // (topology.tp_size if config.parallel.sequence_parallel else 1),
            micro_batch_size=micro_batch,
            forward_only=forward_only,
            p2p_communicator=self._communicator,
            pg_collection=topology.groups,
        )
        if not totals or topology.tp_rank:
            return torch.zeros(2, dtype=torch.float64, device=topology.device)
        return torch.stack(totals).sum(0, dtype=torch.float64)

    def launch_step(self, batches: Iterator[Batch] | None, samples: int) -> torch.Tensor:
        """All of a step that runs on the device, without waiting for it. Returns (loss, gradient norm)."""
        config, topology, optimizer = self.config, self.topology, self.optimizer
        # Dropout depends on the seed and the step alone, so a resumed run needs no generator state.
        place = topology.pp_rank, topology.replica_rank
        torch.manual_seed(Noise.keyed(optimizer.clock.seed, self.iteration, *place).key)
        if self.experts is not None:
            self.experts.start(samples, self.loss_scale.value)
        totals = self._run_schedule(batches, samples, forward_only=False)
        with self.timers.span("all-grads-sync"):
            if self._declared_sums is not None:
                self._declared_sums.before_sum()
            self._copies.sum_gradients()
            optimizer.finish_gradients()
            if self._declared_sums is not None:
                self._declared_sums.after_reduction()
            if self.experts is not None:
                self.experts.scale_gradients()
        with self.timers.span("loss-all-reduce"):
            topology.sum_over_job(totals)
        if config.training.empty_unused_memory_level >= 1:
            torch.cuda.empty_cache()

        tokens = totals[1].clamp_min(1)
        # The reduction takes the mean over all replicas, where the context-parallel ranks' parts must be summed.
        per_token = config.training.calculate_per_token_loss
        factor = (topology.replicas / tokens).float() if per_token else float(topology.cp_size)
        with self.timers.span("optimizer"):
            optimizer.step(
                max_norm=config.optimizer.clip_grad,
                multiplier=factor / self.loss_scale.value,
                wait=not config.parallel.overlap_param_gather,
            )
        optimizer.zero_grad()
        if self.experts is not None:
            self.experts.finish(optimizer.applied)
        if config.training.empty_unused_memory_level >= 2:
            torch.cuda.empty_cache()
        return torch.stack([totals[0] / tokens, optimizer.grad_norm.double()])

    def train_step(self, batches: Iterator[Batch] | None) -> StepResult:
        """One step. If a gradient is not finite on any rank, all skip it: only the data moves on."""
        samples = self.config.training.batches.size_at(self.consumed_samples)
        monitor = self._monitor
        number = self.iteration + 1
        self._follow_fp4_schedule(number)
        with (
            monitor.observing(number),
            monitor.watching_logits(number, is_last=number == self.last_iteration),
            self.timers.step(self.iteration),
        ):
            launched = self.launch_step(batches, samples)
        loss, grad_norm = launched.tolist()  # the step's one wait for the device
        self.timers.read()
        if self._declared_sums is not None:
            self._declared_sums.check()
        skipped = not grad_norm < float("inf")
        hopeless = skipped and not self.loss_scale.can_fall
        self.loss_scale.update(skipped)
        if not skipped:
            self.scheduler.step(samples)
        self.iteration += 1
        self.watch.observe_step(self.iteration, self.consumed_samples, loss, skipped=skipped, hopeless=hopeless)
        self.consumed_samples += samples
        health, origin = monitor.findings(skipped)
        return StepResult(loss, grad_norm, skipped, samples, hopeless, health, origin, number, monitor.largest_logits())

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch] | None) -> float:
        """The mean loss per token over --eval-iters global batches."""
        training = self.config.training
        parts = [
            self._run_schedule(batches, training.batches.final, forward_only=True) for _ in range(training.eval_iters)
        ]
        totals = torch.stack(parts).sum(0)
        self.topology.sum_over_job(totals)
        return float(totals[0] / totals[1].clamp_min(1))

    @torch.no_grad()
    def batch_loss(self, batches: Iterator[Batch] | None, samples: int) -> float:
        """The mean loss per token over one global batch. Like `evaluate`, it changes no state."""
        totals = self._run_schedule(batches, samples, forward_only=True)
        self.topology.sum_over_job(totals)
        return float(totals[0] / totals[1].clamp_min(1))

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, apart from its tensors. Plain values, the same on every rank."""
        return {
            "iteration": self.iteration,
            "consumed_samples": self.consumed_samples,
            "seed": self.optimizer.clock.seed,
            "optimizer_steps": self.optimizer.clock.step,
            "schedule": self._schedule,
            "schedule_samples": self.scheduler.num_steps,
            "loss_scale": self.loss_scale.state_dict(),
            "divergence": self.watch.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        options, saved = self.config.checkpoint, state["schedule"]
        if options.use_checkpoint_opt_param_scheduler:
            self._schedule = saved
        elif saved != self._schedule and not options.override_opt_param_scheduler:
            detail = "; ".join(f"{k} was {saved[k]} and is {v}" for k, v in self._schedule.items() if saved[k] != v)
            raise UserError(
                f"the learning rate schedule differs from the checkpoint's ({detail}; steps count samples): pass "
                "--override-opt-param-scheduler to use the new one, or --use-checkpoint-opt-param-scheduler"
            )
        self.iteration, self.consumed_samples = state["iteration"], state["consumed_samples"]
        self.optimizer.clock.seed, self.optimizer.clock.step = state["seed"], state["optimizer_steps"]
        self.scheduler = OptimizerParamScheduler(self.optimizer, **self._schedule)
        self.scheduler.step(state["schedule_samples"])
        self.loss_scale.load_state_dict(state["loss_scale"])
        self.watch.load_state_dict(state.get("divergence"))
