"""From a few small traces to a whole job.

A layer's figures are the difference between two traces of different depth. A stage is the trace of a miniature that
has its ends (embedding, head or pipeline links), plus its other layers, plus its other outstanding micro-batches.
Nothing here knows what a layer holds or does.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from fp8.optimizer.plans import MOST_DIRECT_RANKS
from fp8.recipe import Recipe
from megatron.fp8lm.config import BatchSchedule, ParallelConfig, RunConfig
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.cost import Cost, Prices, Work
from megatron.fp8lm.planning.miniature import (
    LayerKind,
    fewest_replicas,
    micro_batches,
    miniature,
    most_held,
    stage_chunks,
    traced_replicas,
)
from megatron.fp8lm.planning.plan import Memory, Plan, Stage, links_of
from megatron.fp8lm.planning.recorder import Outcomes
from megatron.fp8lm.planning.reserve import reserve_for
from megatron.fp8lm.planning.timing import slowest_micro_batch, step_time
from megatron.fp8lm.planning.trace import Held, Phase, Trace, muon_cost, optimizer_shards, trace
from megatron.fp8lm.training.interval import flops_per_token
from megatron.fp8lm.training.optimizer import bucket_elements
from megatron.fp8lm.training.trainer import resolve_recipe

T = TypeVar("T")
PAYING_SPEED_UP = 1.1  # of a layer; below it, FP8 is not worth choosing for speed
_RECOMPUTING = 0.2  # a second forward pass adds more than this share to a layer's time


@dataclass(frozen=True)
class Part:
    """What one layer adds to a stage, or one chunk beside its layers."""

    parameters: tuple[Held, ...]
    saved: float
    lasting: float
    each: Cost
    once: Cost


def _less(whole: Trace | Part, part: Trace | Part, times: float, share: float = 1.0) -> Part:
    return Part(
        (),
        (whole.saved - part.saved * times) * share,
        (whole.lasting - part.lasting * times) * share,
        (whole.each - part.each * times) * share,
        (whole.once - part.once * times) * share,
    )


class Planner:
    """Plans jobs for one vocabulary on one cluster, or without one on CPUs. Jobs that share a trace take it once."""

    def __init__(self, vocab_size: int, cluster: Cluster | None) -> None:
        self.vocab_size, self.cluster = vocab_size, cluster
        self._gpu = None if cluster is None else Outcomes(cluster)
        self._known: dict[Any, Any] = {}

    def _once(self, key: Any, work: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = work()
        return self._known[key]

    def _trace(
        self, config: RunConfig, kind: LayerKind, depth: int, first: bool, last: bool, one_pass: bool = False
    ) -> Trace:
        small, stage = miniature(config, kind, depth, first, last, one_pass)
        parallel, cluster = config.parallel, self.cluster
        tensor = parallel.tensor_model_parallel_size
        speeds = [
            None if cluster is None else cluster.peak_bytes_per_s(span, parallel.world_size)
            for span in (tensor, tensor * parallel.context_parallel_size, parallel.expert_ranks)
        ]
        documents = small.data.masks_documents, small.data.restarts_positions
        key = small.model, small.parallel, small.precision, small.optimizer, small.training, documents, stage, *speeds
        return self._once(key, lambda: trace(small, self.vocab_size, stage, self._gpu, *speeds))

    def _layer(self, config: RunConfig, kind: LayerKind) -> tuple[Part, Part]:
        """A layer, and a chunk in the middle of a pipeline without its layers."""
        shallow, deep = (self._trace(config, kind, groups * kind.group, first=False, last=False) for groups in (1, 2))
        parameters = shallow.parameters[: len(shallow.parameters) // kind.group]
        layer = replace(_less(deep, shallow, 1, 1 / kind.group), parameters=parameters)
        return layer, _less(shallow, layer, kind.group)

    def resolved(self, config: RunConfig) -> tuple[RunConfig, list[str]]:
        """`config` with the recipe that the device will run, and the notices that training would print."""
        recipe, notices = resolve_recipe(config, torch.device("cpu") if self.cluster is None else self.cluster.gpu)
        if recipe.fp4 != "off" and self.cluster is not None:
            notices.append("no speed-up is projected for FP4: the step time counts its GEMMs at FP8's rate at best")
        return replace(config, precision=replace(config.precision, recipe=recipe)), notices

    def plan(self, config: RunConfig) -> Plan:
        if (last := config.precision.fp4_until_iteration) is None:
            return self._plan(config)
        phases = {"up to": config, "after": replace(config, precision=config.precision.at(last + 1))}
        when, plan = max(((when, self._plan(each)) for when, each in phases.items()), key=lambda p: p[1].memory.peak)
        notice = f"the figures are for the steps {when} --fp4-until-iteration {last}, which need the most memory"
        return replace(plan, notices=(*plan.notices, notice))

    def _plan(self, config: RunConfig) -> Plan:
        config, notices = self.resolved(config)
        layout = stage_chunks(config)
        notices += self._about_experts(config, layout)
        stages, work, held = zip(*(self._stage(config, layout, i) for i in range(len(layout))), strict=True)
        parameters = [each for of_stage in held for each in of_stage]
        with_moments = not config.checkpoint.no_save_optim
        plan = Plan(
            config=config,
            cluster=self.cluster,
            vocab_size=self.vocab_size,
            parameters=sum(each.count for each in parameters),
            checkpoint_bytes=sum(each.saved_values + each.saved_moments * with_moments for each in parameters),
            stages=stages,
            time=None,
            flops_per_token=flops_per_token(config.model, self.vocab_size),
            notices=(*config.notices, *notices),
        )
        if (cluster := self.cluster) is None:
            return plan
        slow, fast = (step_time(work, config, cluster.at_end(end)).total for end in ("slow", "fast"))
        return replace(
            plan,
            time=step_time(work, config, cluster),
            step_seconds_range=(fast, slow),
            micro_batch=slowest_micro_batch(work, config, cluster),
            reserve=reserve_for(config, cluster, max(stage.idle_in_pools for stage in stages)),
            work=work,
        )

    def _about_experts(self, config: RunConfig, layout: list[list[list[LayerKind]]]) -> list[str]:
        if config.model.num_experts is None:
            return []
        imbalance = 1 if self.cluster is None else self.cluster.assumptions.imbalance
        imbalance = min(imbalance, config.parallel.expert_model_parallel_size)
        notices = []
        if config.parallel.expert_model_parallel_size > 1 and imbalance == 1:
            notices.append("routing is taken to be even. A busier rank needs more: try --assume imbalance=2")
        elif imbalance > 1:
            notices.append(
                f"the figures are for a rank whose experts get up to {imbalance:g} times their share of tokens"
            )
        kinds = {kind for stage in layout for chunk in stage for kind in chunk}
        traces = [self._trace(config, kind, kind.group, first=False, last=False) for kind in kinds]
        reasons = sorted({reason for each in traces for reason in each.loop_reasons})
        return notices + [f"the experts' GEMMs run in a loop: {reason}" for reason in reasons]

    def at_best(self, config: RunConfig) -> tuple[float, float]:
        """The fewest bytes and seconds that a job could take, from single layers, whose traces many layouts share."""
        assert self.cluster is not None
        parallel, count = config.parallel, micro_batches(config)
        tensor, stages = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
        data = fewest_replicas(parallel) // parallel.context_parallel_size
        fewest = replace(
            config,
            parallel=replace(parallel, data_parallel_size=data, world_size=tensor * fewest_replicas(parallel)),
            training=replace(config.training, batches=BatchSchedule.constant(config.training.micro_batch_size * data)),
        )
        layout, prices = stage_chunks(config), Prices.of(config, self.cluster)
        by_stage = [[kind for chunk in stage for kind in chunk] for stage in layout]
        layers = {
            like: self._layer(self.resolved(fewest)[0], LayerKind(fp8=True, recomputed_in=0, like=like))[0]
            for like in {kind.like for kinds in by_stage for kind in kinds}
        }
        state = sum(
            held.weights + held.gradients + held.optimizer / _shards(parallel, of_experts=held.of_experts)
            for kind in by_stage[0]
            for held in layers[kind.like].parameters
        )
        saved = [sum(layers[kind.like].saved for kind in chunk if not kind.recomputed_in) for chunk in layout[0]]
        seconds = {like: prices.busy(layer.each) for like, layer in layers.items()}
        passes = [sum(seconds[k.like] * (1 + _RECOMPUTING * bool(k.recomputed_in)) for k in each) for each in by_stage]
        in_a_row = count * max(passes) + (sum(passes) - max(passes)) / len(layout[0])
        return state + most_held(saved, 0, stages, count), in_a_row

    def _stage(
        self, config: RunConfig, layout: list[list[list[LayerKind]]], index: int
    ) -> tuple[Stage, Work, tuple[Held, ...]]:
        parallel, chunks, count = config.parallel, layout[index], micro_batches(config)
        first, last, kinds = index == 0, index == len(layout) - 1, [kind for chunk in chunks for kind in chunk]
        layers = {kind: self._layer(config, kind)[0] for kind in set(kinds)}
        own = 0 if first else -1  # the chunk that the miniature stands for
        # The peak comes at this layer or after it. A chunk with only the embedding or the loss borrows one.
        top = (chunks[own] or kinds or [kind for stage in layout for chunk in stage for kind in chunk])[-1]
        layer, chunk_ends = self._layer(config, top)
        bucket, replicas = bucket_elements(parallel), parallel.replicas
        # The messages of two buckets can be alive together, so the miniature is deep enough to fill two.
        filling = math.ceil(2 * bucket / _elements(layer.parameters)) if replicas > 1 else 0
        depth = math.ceil(min(len(kinds), max(2 * top.group, filling)) / top.group) * top.group
        small = self._trace(config, top, depth, first, last, one_pass=count == 1)
        added = [*((layers[k], n) for k, n in Counter(kinds).items()), (layer, -depth), (chunk_ends, len(chunks) - 1)]

        ends = small.saved - depth * layer.saved if small.saved and len(chunks) == 1 else chunk_ends.saved
        saved = [ends + sum(layers[kind].saved for kind in chunk) for chunk in chunks]
        activations = most_held(saved, index, len(layout), count)
        deeper = saved[own] - ends - depth * layer.saved
        waiting = activations - max(phase.outstanding for phase in small.phases) * saved[own]
        lasting = sum(part.lasting * n for part, n in added)

        def elsewhere(phase: Phase) -> float:
            """What the real stage holds in this phase, and the miniature does not."""
            return lasting + phase.outstanding * deeper + (0 if phase.draining else waiting)

        beyond_state = max(phase.peak + elsewhere(phase) for phase in small.phases)
        pooled = max(phase.computing_peak + elsewhere(phase) for phase in small.phases) + small.stream_pools

        parameters = _with_layers(small.parameters, [held for kind in kinds for held in layers[kind].parameters])
        if peaks := [held.muon.peak for held in parameters if held.muon is not None]:
            updating = small.lasting + lasting + max(peaks)
            beyond_state, pooled = max(beyond_state, updating), max(pooled, updating + small.stream_pools)
        least = most = 0
        muon = Cost()
        for of_experts in (False, True):
            group = tuple(held for held in parameters if held.of_experts == of_experts)
            shards = _shards(parallel, of_experts=of_experts)
            low, high = self._once((group, shards), partial(optimizer_shards, group, shards))
            least, most = least + low, most + high
            muon += muon_cost(group, shards)
        memory = Memory(
            weights=sum(held.weights for held in parameters),
            gradients=sum(held.gradients for held in parameters),
            optimizer=most,
            activations=round(activations),
            buffers=round(beyond_state - activations),
        )
        each = sum((part.each * n for part, n in added), small.each)
        once = _among_all_replicas(sum((part.once * n for part, n in added), small.once), parameters, parallel) + muon
        sent = {link: round(getattr(each * count + once, link)) for link in links_of(parallel)}
        stage = Stage(len(kinds), memory, memory.peak - most + least, sent, round(pooled - beyond_state))
        dense, experts = _exchanged(parameters, parallel, parallel.replicas, gradients=True)
        return stage, Work(each, once, _elements(parameters) / bucket, experts / (dense + experts or 1)), parameters

    def warning(self, config: RunConfig) -> str | None:
        """A warning if FP8 GEMMs would gain too little over 16-bit ones. `config` has been resolved."""
        recipe = config.precision.recipe
        if self.cluster is None or recipe.product == "native" or recipe.fp4 != "off":
            return None
        wide = replace(config, precision=replace(config.precision, recipe=Recipe(), dtype="bf16"))
        model = config.model
        like = next((number for number in range(1, model.num_layers + 1) if model.has_experts(number)), 1)
        kind = LayerKind(fp8=True, recomputed_in=int(config.training.recompute_granularity == "full"), like=like)
        prices = Prices.of(config, self.cluster)
        costs = [self._layer(each, kind)[0].each for each in (wide, config)]
        before, after = map(prices.busy, costs)
        if before / after >= PAYING_SPEED_UP:
            return None
        if model.num_experts is not None:
            return (
                f"FP8 does not pay in speed for these experts: a layer is projected at {before / after:.2f} times "
                "BF16's. Memory and traffic still shrink; for speed, try --optimize-for speed or a larger micro-batch."
            )
        tokens = config.training.micro_batch_size * model.seq_length // config.parallel.context_parallel_size
        attention = prices.by_operator(costs[0].demands).get("attention", 0.0)
        if attention < min(before, after) and (before - attention) / (after - attention) >= PAYING_SPEED_UP:
            return (
                f"FP8 gains little speed on sequences of {model.seq_length:,} tokens: attention, which stays in 16 "
                f"bits, takes {attention / before:.0%} of a layer's time, so a layer is projected at "
                f"{before / after:.2f} times BF16's. Memory and traffic still shrink."
            )
        return (
            f"this model is too small for FP8 to pay in speed: a layer is projected at {before / after:.2f} times "
            f"BF16's. With hidden size {model.hidden_size}, {tokens:,} tokens a micro-batch and tensor parallelism "
            f"{config.parallel.tensor_model_parallel_size}, casts and launches take back what the GEMMs save. "
            "Memory and traffic still shrink; for speed, try a larger micro-batch or less tensor parallelism."
        )


def _elements(parameters: Sequence[Held]) -> int:
    return sum(held.rows * held.columns for held in parameters)


def _with_layers(small: Sequence[Held], layers: Sequence[Held]) -> tuple[Held, ...]:
    """A miniature's parameters in forward order, with other layers between its ends."""
    inside = [index for index, held in enumerate(small) if held.name.startswith("decoder.layers.")]
    if not inside:  # a stage with only the embedding or the loss
        return tuple(small)
    return *small[: inside[0]], *layers, *small[inside[-1] + 1 :]


def _shards(parallel: ParallelConfig, *, of_experts: bool) -> int:
    """The ranks among which a parameter's masters and moments are divided."""
    return (parallel.expert_replicas if of_experts else parallel.replicas) if parallel.use_distributed_optimizer else 1


def _exchanged(
    parameters: Sequence[Held], parallel: ParallelConfig, replicas: int, *, gradients: bool
) -> tuple[float, float]:
    """The elements that a rank would send of its dense parameters and of its experts, in a job of so many `replicas`.

    Of n, a rank sends all but its own nth, and one more nth of each gradient that has a single owner. Among many, a
    sharded job forwards that much of every gradient and weight.
    """
    sharded = parallel.use_distributed_optimizer
    of_experts = replicas * parallel.tensor_model_parallel_size // parallel.expert_ranks

    def sent(held: Held, ranks: int) -> float:
        forwarded = sharded and (ranks > MOST_DIRECT_RANKS or (gradients and held.one_scale))
        return held.rows * held.columns * (1 - 1 / ranks) * (1 + forwarded / ranks)

    dense = sum(sent(held, replicas) for held in parameters if not held.of_experts)
    return dense, sum(sent(held, of_experts) for held in parameters if held.of_experts)


def _among_all_replicas(traced: Cost, parameters: Sequence[Held], parallel: ParallelConfig) -> Cost:
    """A miniature has few replicas."""
    if (few := traced_replicas(parallel)) == parallel.replicas:
        return traced

    def growth(*, gradients: bool) -> float:
        real, small = (sum(_exchanged(parameters, parallel, n, gradients=gradients)) for n in (parallel.replicas, few))
        return real / small

    gradients, weights = traced.gradients * growth(gradients=True), traced.weights * growth(gradients=False)
    return replace(traced, gradients=gradients, weights=weights)
