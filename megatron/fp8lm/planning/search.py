"""The fastest layouts that fit, and the largest model that does. A flag that the user gave is never varied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from megatron.fp8lm.config import ModelConfig, RunConfig
from megatron.fp8lm.config.experts import EXPERT, EXPERT_TENSOR
from megatron.fp8lm.config.pipeline import UNEVEN
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning.job import (
    CHUNKS,
    CONTEXT,
    INTERLEAVED,
    MICRO,
    PIPELINE,
    TENSOR,
    Job,
    choices,
    joined,
    reference,
)
from megatron.fp8lm.planning.micro_batch import has_room
from megatron.fp8lm.planning.plan import Plan
from megatron.fp8lm.planning.planner import Planner

MICRO_BATCHES = (1, 2, 4, 8, 16, 32)
MOST_CHUNKS = 4  # of an interleaved stage
LEAST_CONTEXT_TOKENS = 4096  # of a sequence on each context-parallel rank; shorter shards save little memory


@dataclass(frozen=True)
class Found:
    flags: str  # to add to the job's
    plan: Plan


def _fits(plan: Plan) -> bool:
    return has_room(plan) if plan.config.training.optimize_for == "speed" else bool(plan.fits)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _splits(job: Job, planner: Planner) -> Iterator[tuple[str, int]]:
    """Flags for each way to split a model, with its number of stages. Tensor parallelism is up to 8, in a node."""
    assert job.gpus is not None and planner.cluster is not None
    base = reference(job)
    given = base.parallel
    tensors = [size for size in _divisors(job.gpus) if size <= 8 and planner.cluster.gpus_per_node % size == 0]
    for tensor in [given.tensor_model_parallel_size] if TENSOR in job.given else reversed(tensors):
        depths = [given.pipeline_model_parallel_size] if PIPELINE in job.given else _divisors(job.gpus // tensor)
        for stages in depths:
            ranks = job.gpus // stages
            contexts = [
                size for size in _divisors(ranks // tensor) if size * LEAST_CONTEXT_TOKENS <= base.model.seq_length
            ]
            dense = joined(choices(job, TENSOR, [tensor])[0], choices(job, PIPELINE, [stages])[0])
            for context in dict.fromkeys(["", *choices(job, CONTEXT, contexts[1:])]):
                for experts in _expert_splits(job, base.model, ranks):
                    yield joined(dense, context, experts), stages


def _expert_splits(job: Job, model: ModelConfig, ranks: int) -> list[str]:
    """Flags for a stage's `ranks`. Experts are divided only once they cannot be dealt any further."""
    if model.num_experts is None:
        return [""]
    splits = [(size, 1) for size in _divisors(math.gcd(model.num_experts, ranks))]
    splits += [(splits[-1][0], shards) for shards in _divisors(ranks // splits[-1][0])[1:] if shards <= 8]
    flags = (joined(*choices(job, EXPERT, [size]), *choices(job, EXPERT_TENSOR, [shards])) for size, shards in splits)
    return list(dict.fromkeys(flags))


def _hope(job: Job, flags: str, planner: Planner) -> tuple[RunConfig, float] | None:
    """The config and the most samples a second that it could reach; None if it is refused or cannot fit."""
    assert planner.cluster is not None
    if (config := job.with_flags(flags).config_if_valid()) is None:
        return None
    size, seconds = planner.at_best(config)
    return (config, config.training.batches.largest / seconds) if size <= planner.cluster.usable_bytes else None


def best_layouts(job: Job, planner: Planner, count: int = 5) -> list[Found]:
    """The fastest that fit. Layouts are planned in order of their hopes, until no other could be among them."""
    model, hopes = reference(job).model, []
    recomputing = [""] if "recompute_granularity" in job.given else ["", "--recompute-granularity full"]
    for split, stages in _splits(job, planner):
        interleaved = stages > 1 and not job.given & INTERLEAVED
        interleavings = ["", *choices(job, CHUNKS, range(2, MOST_CHUNKS + 1) if interleaved else ())]
        for chunks, recompute in itertools.product(dict.fromkeys(interleavings), recomputing):
            for micro_batch in choices(job, MICRO, MICRO_BATCHES):
                hope = _hope(job, flags := joined(split, chunks, micro_batch, recompute), planner)
                # A preset adds query groups where tensor parallelism needs them, which makes another model.
                if hope is None or hope[0].model != model:
                    break  # a larger micro-batch would neither fit nor divide the batch
                hopes.append((flags, *hope))

    found: list[Found] = []
    for flags, config, samples_per_s in sorted(hopes, key=lambda hope: -hope[2]):
        if len(found) == count and samples_per_s * model.seq_length < found[-1].plan.tokens_per_s:
            break
        if _fits(plan := planner.plan(config)):
            found = sorted([*found, Found(flags, plan)], key=lambda each: -each.plan.tokens_per_s)[:count]
    return found


def _scaled(model: ModelConfig, heads: int, tensor: int) -> tuple[str, int]:
    """The flags for this model's proportions with another number of heads, and its layers."""
    scale, unit = heads / model.num_attention_heads, 16 * tensor
    flags = f"--hidden-size {round(model.hidden_size * scale)} --num-attention-heads {heads} "
    flags += f"--ffn-hidden-size {max(1, round(model.ffn_hidden_size * scale / unit)) * unit}"
    for key in ("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"):
        if width := getattr(model, key):
            flags += f" --{key.replace('_', '-')} {max(1, round(width * scale / unit)) * unit}"
    if model.num_query_groups != model.num_attention_heads:
        flags += f" --num-query-groups {model.num_query_groups}"
    return flags, max(1, round(model.num_layers * scale))


def largest_model(job: Job, planner: Planner) -> Found | None:
    """The widest model of the job's proportions and size of head that fits, with as many more layers as then fit.

    Widths go in steps that tensor parallelism divides. The sequence and the batches stay as they are.
    """
    assert planner.cluster is not None and job.gpus is not None
    base, splits = reference(job), list(_splits(job, planner))
    if job.given & UNEVEN:
        raise UserError("--largest chooses the number of layers, so it cannot keep uneven pipeline stages")
    for key in ("moe_layer_freq", "window_attn_skip_freq"):
        if isinstance(getattr(base.model, key), tuple):
            raise UserError(f"--largest chooses the number of layers, so --{key.replace('_', '-')} cannot be a list")
    model, micro_batch = base.model, choices(job, MICRO, [1])[0]
    tensor = base.parallel.tensor_model_parallel_size
    if TENSOR not in job.given:
        tensor = math.gcd(planner.cluster.gpus_per_node, 8)
    step = math.lcm(tensor, model.num_query_groups if model.num_query_groups != model.num_attention_heads else 1)

    def hopeful(widths: str, layers: int) -> Iterator[tuple[str, RunConfig]]:
        """With at least this many layers, and as few more as a pipeline's equal stages allow."""
        for split, stages in sorted(splits, key=lambda split: (-layers % split[1], -split[1])):
            if (depth := layers + -layers % stages) <= 1.25 * layers:
                flags = joined(f"--num-layers {depth}", widths, split, micro_batch)
                if (hope := _hope(job, flags, planner)) is not None:
                    yield flags, hope[0]

    def fitting(widths: str, layers: int) -> Found | None:
        plans = (Found(flags, planner.plan(config)) for flags, config in hopeful(widths, layers))
        return next((found for found in plans if _fits(found.plan)), None)

    low, high = 0, None
    while high is None or high - low > 1:
        steps = max(1, 2 * low or model.num_attention_heads // step) if high is None else (low + high) // 2
        low, high = (steps, high) if any(hopeful(*_scaled(model, steps * step, tensor))) else (low, steps)
    for steps in range(low, 0, -1):
        widths, layers = _scaled(model, steps * step, tensor)
        if (best := fitting(widths, layers)) is None:
            continue
        while deeper := fitting(widths, best.plan.config.model.num_layers + 1):
            best = deeper
        return best
    return None
