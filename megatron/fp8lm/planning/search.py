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
_REFINED = 2  # layouts with which the other splits of the experts are tried


@dataclass(frozen=True)
class Found:
    flags: str  # to add to the job's
    plan: Plan


def _fits(plan: Plan) -> bool:
    return has_room(plan) if plan.config.training.optimize_for == "speed" else bool(plan.fits)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _splits(job: Job, planner: Planner) -> Iterator[tuple[str, int]]:
    """Flags for each way to split a model but for its experts, with its number of stages.

    Tensor parallelism is up to 8, in a node.
    """
    assert job.gpus is not None and planner.cluster is not None
    base = reference(job)
    given = base.parallel
    tensors = [size for size in _divisors(job.gpus) if size <= 8 and planner.cluster.gpus_per_node % size == 0]
    for tensor in [given.tensor_model_parallel_size] if TENSOR in job.given else reversed(tensors):
        depths = [given.pipeline_model_parallel_size] if PIPELINE in job.given else _divisors(job.gpus // tensor)
        for stages in depths:
            split = joined(choices(job, TENSOR, [tensor])[0], choices(job, PIPELINE, [stages])[0])
            yield split, stages
            for context in () if CONTEXT in job.given else _divisors(job.gpus // (tensor * stages))[1:]:
                if base.model.seq_length >= context * LEAST_CONTEXT_TOKENS:
                    yield joined(split, *choices(job, CONTEXT, [context])), stages


def _expert_splits(job: Job, planner: Planner, experts: int | None, stages: int) -> tuple[list[str], list[str]]:
    """Flags for the likeliest ways to split the experts, over a node and over a whole stage, and for the other ways.

    Experts are divided only once they cannot be dealt any further.
    """
    assert job.gpus is not None and planner.cluster is not None
    if experts is None:
        return [""], []

    def flags(size: int, shards: int = 1) -> str:
        return joined(*choices(job, EXPERT, [size]), *choices(job, EXPERT_TENSOR, [shards]))

    ranks = job.gpus // stages
    widest = math.gcd(experts, ranks)
    likeliest = dict.fromkeys([flags(math.gcd(widest, planner.cluster.gpus_per_node)), flags(widest)])
    others = [*map(flags, _divisors(widest)), *(flags(widest, n) for n in _divisors(ranks // widest) if n <= 8)]
    return list(likeliest), [each for each in dict.fromkeys(others) if each not in likeliest]


def _hope(job: Job, flags: str, planner: Planner) -> tuple[RunConfig, float] | None:
    """The config and the most samples a second that it could reach; None if it is refused or cannot fit."""
    assert planner.cluster is not None
    if (config := job.with_flags(flags).config_if_valid()) is None:
        return None
    size, seconds = planner.at_best(config)
    return (config, config.training.batches.largest / seconds) if size <= planner.cluster.usable_bytes else None


def best_layouts(job: Job, planner: Planner, count: int = 5) -> list[Found]:
    """The fastest that fit. Layouts are planned in order of their hopes, until no other could be among them.

    Tracing many experts on one rank is slow, so their less likely splits are tried only with the best of the rest.
    """
    model = reference(job).model
    hopes: list[tuple[str, RunConfig, float]] = []
    variants: dict[str, list[str]] = {}  # of a layout, with its experts split in the other ways
    recomputing = [""] if "recompute_granularity" in job.given else ["", "--recompute-granularity full"]
    for split, stages in _splits(job, planner):
        interleaved = stages > 1 and not job.given & INTERLEAVED
        interleavings = ["", *choices(job, CHUNKS, range(2, MOST_CHUNKS + 1) if interleaved else ())]
        likeliest, others = _expert_splits(job, planner, model.num_experts, stages)
        for experts, chunks, recompute in itertools.product(likeliest, dict.fromkeys(interleavings), recomputing):
            for micro_batch in choices(job, MICRO, MICRO_BATCHES):
                hope = _hope(job, flags := joined(split, experts, chunks, micro_batch, recompute), planner)
                # A preset adds query groups where tensor parallelism needs them, which makes another model.
                if hope is None or hope[0].model != model:
                    break  # a larger micro-batch would neither fit nor divide the batch
                hopes.append((flags, *hope))
                variants[flags] = [joined(split, other, chunks, micro_batch, recompute) for other in others]

    found = _fastest([], hopes, planner, count)
    others = list(dict.fromkeys(flags for each in found[:_REFINED] for flags in variants[each.flags]))
    hopes = [(flags, *hope) for flags in others if (hope := _hope(job, flags, planner)) is not None]
    return _fastest(found, hopes, planner, count)


def _fastest(
    found: list[Found], hopes: list[tuple[str, RunConfig, float]], planner: Planner, count: int
) -> list[Found]:
    for flags, config, samples_per_s in sorted(hopes, key=lambda hope: -hope[2]):
        if len(found) == count and samples_per_s * config.model.seq_length < found[-1].plan.tokens_per_s:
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
                experts = _expert_splits(job, planner, model.num_experts, stages)[0][-1]
                flags = joined(f"--num-layers {depth}", widths, split, experts, micro_batch)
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
