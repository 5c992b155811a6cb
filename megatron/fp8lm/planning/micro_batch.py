"""The micro-batch that `--optimize-for speed` takes where the user gave none.

Summing a weight's gradient and launching a layer's kernels cost the same for any number of tokens, so the largest
micro-batch that fits is the fastest. Under a pipeline fewer micro-batches also mean a larger bubble, so there the
projected step time decides. The choice depends on the flags and the kind of device alone, so all ranks make the same.
"""

from __future__ import annotations

import bisect
import functools
import math
import os
from dataclasses import replace
from typing import Any

import psutil
import torch
import torch.distributed as dist

from fp8 import gpus
from megatron.fp8lm.checkpoint import DamagedCheckpoint
from megatron.fp8lm.checkpoint.loading import choose_source
from megatron.fp8lm.checkpoint.manifest import Manifest, has_manifest
from megatron.fp8lm.config import RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.parallel.topology import choose_device
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.plan import Plan
from megatron.fp8lm.planning.planner import Planner
from megatron.fp8lm.planning.text import size

_FILLED = 0.95  # of a GPU's usable memory: a plan leaves out operators' workspaces and the steps that measure health
_FILLED_ON_CPU = 0.5  # of a node's memory, among its ranks
_IMBALANCE = 2.0  # that a mixture's micro-batch leaves room for, as routing is far from even early in a run


def candidates(config: RunConfig) -> list[int]:
    """The micro-batches that divide every global batch of the run, smallest first."""
    parallel = config.parallel
    in_turn = parallel.pipeline_model_parallel_size if parallel.virtual_pipeline_model_parallel_size else 1
    most = math.gcd(*(batch for _, batch in config.training.batches.stages)) // (parallel.data_parallel_size * in_turn)
    low = [count for count in range(1, math.isqrt(most) + 1) if most % count == 0]
    return sorted({*low, *(most // count for count in low)})


def _with_micro_batch(config: RunConfig, count: int, reason: str | None = None) -> RunConfig:
    training = replace(config.training, micro_batch_size=count, micro_batch_chosen=True)
    if reason is None:
        return replace(config, training=training)
    notice = (
        f"--optimize-for speed chose micro-batch {count}, {reason}. The global batch stays {training.batches.final}."
    )
    return replace(config, training=training, notices=(*config.notices, notice))


def _room(plan: Plan) -> float:
    if plan.cluster is not None:
        return _FILLED * plan.usable_bytes
    return _FILLED_ON_CPU * psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def has_room(plan: Plan) -> bool:
    """Whether a plan fits with the margin that the speed setting keeps."""
    return plan.memory.peak <= _room(plan)


def planned(config: RunConfig, planner: Planner) -> RunConfig:
    """`config` with its micro-batch chosen for the planner's devices, and a notice that says why."""
    if config.training.micro_batch_chosen:
        return config
    counts, cluster = candidates(config), planner.cluster
    if config.model.num_experts is not None and cluster is not None and "imbalance" not in cluster.given:
        uneven = replace(cluster.assumptions, imbalance=_IMBALANCE)
        planner = Planner(planner.vocab_size, replace(cluster, assumptions=uneven))
    plan = functools.cache(lambda count: planner.plan(_with_micro_batch(config, count)))
    fitting = counts[: bisect.bisect(counts, False, key=lambda count: not has_room(plan(count)))]
    if not fitting:
        count, reason = 1, "though even that may not fit; --optimize-for memory needs less"
    elif config.parallel.pipeline_model_parallel_size > 1 and planner.cluster is not None:
        count = max(fitting, key=lambda count: plan(count).tokens_per_s)
        reason = "the fastest that fits, as the pipeline's bubble grows with it"
    else:
        count = fitting[-1]
        reason = "the largest that divides a rank's batch" if count == counts[-1] else "the largest that fits"
    device = "this CPU's memory" if planner.cluster is None else planner.cluster.gpu.name
    memory = f"{size(plan(count).memory.peak)} projected, of {size(_room(plan(count)))} allowed in {device}"
    return _with_micro_batch(config, count, f"{reason} ({memory})")


def _what_sets_memory(config: RunConfig) -> tuple[object, ...]:
    training = config.training
    recomputation = training.recompute_granularity, training.recompute_method, training.recompute_num_layers
    precision = config.precision
    if config.parallel.context_parallel_size == 1:  # an unused link, whose format older checkpoints do not record
        precision = replace(precision, recipe=replace(precision.recipe, context_link="native"))
    if config.model.num_experts is None:  # likewise
        unused: dict[str, Any] = {f"{a}_{b}_link": "native" for a in ("dispatch", "combine") for b in ("fwd", "bwd")}
        precision = replace(precision, recipe=replace(precision.recipe, **unused))
    return (
        config.model,
        config.parallel,
        precision,
        recomputation,
        training.moe_layer_recompute,
        config.optimizer.optimizer,
    )


def _of_resumed_run(config: RunConfig) -> int | None:
    """The micro-batch of the checkpoint that this run resumes, if nothing that it was chosen for has changed."""
    source = choose_source(config.checkpoint, config)
    for path in () if source.options.finetune else source.candidates:
        try:
            run = Manifest(path).run if has_manifest(path) else {}
        except DamagedCheckpoint:
            continue
        saved = RunConfig.from_dict(run["config"]) if "state" in run else None
        if saved is None or saved.training.optimize_for != "speed":
            return None
        count = saved.training.micro_batch_size
        same = _what_sets_memory(saved) == _what_sets_memory(config)
        return count if same and count in candidates(config) else None
    return None


def _this_cluster(device: torch.device) -> Cluster | None:
    """A GPU that is not in the table is planned with its own memory and capability, at an H100's speeds."""
    if device.type != "cuda":
        return None
    seen = torch.cuda.get_device_properties(device)
    gpu = gpus.from_device_name(seen.name) or replace(
        gpus.named("h100"), name=seen.name, capability=(seen.major, seen.minor), memory_mib=seen.total_memory >> 20
    )
    return Cluster(gpu, max(Cluster.gpus_per_node, gpu.nvlink_peers))


def for_this_machine(config: RunConfig, vocab_size: int) -> RunConfig:
    """`config` as it will train here. Call it before joining the job: a plan needs a process group of its own."""
    if config.training.micro_batch_chosen:
        return config
    if (count := _of_resumed_run(config)) is not None:
        return _with_micro_batch(config, count, "as in the checkpoint")
    if candidates(config) == [1]:
        return _with_micro_batch(config, 1, "the only one that divides a rank's batch")
    if dist.is_initialized():
        raise UserError("--optimize-for speed cannot plan once torch.distributed is set up: give --micro-batch-size")
    return planned(config, Planner(vocab_size, _this_cluster(choose_device(config.parallel))))
