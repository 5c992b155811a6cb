"""Projections for Qwen3-30B-A3B on 8 and 16 H100s, with the experts dealt over a node: O4 beside BF16."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks.runs import record
from megatron.fp8lm.planning.cluster import Assumptions, Cluster
from megatron.fp8lm.planning.command import planner_for
from megatron.fp8lm.planning.job import Job
from megatron.fp8lm.planning.plan import Plan

JOB = "--preset qwen3-30b-a3b"
RECOMPUTED = "--micro-batch-size 8 --recompute-granularity full"
SETTINGS = {
    "O0": "--opt-level O0",
    "O4": "--opt-level O4",
    "O4 for speed": "--opt-level O4 --optimize-for speed",
    "O0, recomputed": f"--opt-level O0 {RECOMPUTED}",
    "O4, recomputed": f"--opt-level O4 {RECOMPUTED}",
    "O4 for speed, recomputed": f"--opt-level O4 --optimize-for speed {RECOMPUTED}",
}


def figures(plan: Plan, uneven: Plan) -> dict[str, Any]:
    assert plan.micro_batch is not None
    each, gpus = plan.micro_batch, plan.config.parallel.world_size
    return {
        "micro_batch": plan.config.training.micro_batch_size,
        "state_gib": round(plan.memory.state / 2**30, 1),
        "peak_gib": round(plan.memory.peak / 2**30, 1),
        "peak_gib_at_twice_the_load": round(uneven.memory.peak / 2**30, 1),
        "usable_gib": round(plan.usable_bytes / 2**30, 1),
        "fits": plan.fits,
        "tokens_per_s_per_gpu": [round(rate / gpus) for rate in (plan.tokens_per_s, *plan.tokens_per_s_range)],
        "expert_gib_per_rank": round(plan.stages[0].sent["experts"] / 2**30),
        "idle_share": round(1 - sum(seconds for name, seconds in each.gpu.items() if name != "idle") / each.total, 2),
    }


def main() -> None:
    config, cluster = Job.of(JOB.split(), 8).config(), Cluster()
    even, uneven = (planner_for(config, replace(cluster, assumptions=Assumptions(imbalance=x))) for x in (1, 2))
    from megatron.fp8lm.planning.micro_batch import planned

    results: dict[str, Any] = {"kind": "projected", "job": JOB}
    for gpus in (8, 16):
        configs = {
            name: planned(Job.of(f"{JOB} {flags}".split(), gpus).config(), even) for name, flags in SETTINGS.items()
        }
        results[f"{gpus} H100s"] = {name: figures(even.plan(each), uneven.plan(each)) for name, each in configs.items()}
    record("experts_plan", results)


if __name__ == "__main__":
    main()
