"""Projections for Llama 3 8B at 131,072 tokens on eight H100s: O4 beside BF16, in fixed layouts and in the best."""

from __future__ import annotations

from typing import Any

from benchmarks.runs import record
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.command import planner_for
from megatron.fp8lm.planning.job import Job
from megatron.fp8lm.planning.plan import Plan

JOB = "--preset llama3-8b --seq-length 131072 --max-position-embeddings 131072 --global-batch-size 32"
LAYOUTS = {
    "context 8, a2a": "--context-parallel-size 8",
    "context 8, a2a, recomputed": "--context-parallel-size 8 --recompute-granularity full",
    "context 8, all_gather": "--context-parallel-size 8 --cp-comm-type all_gather",
    "tensor 8": "--tensor-model-parallel-size 8",
}


def figures(plan: Plan) -> dict[str, Any]:
    assert plan.micro_batch is not None
    gpu = plan.micro_batch.gpu
    return {
        "peak_gib": round(plan.memory.peak / 2**30, 1),
        "activations_gib": round(plan.memory.activations / 2**30, 1),
        "usable_gib": round(plan.usable_bytes / 2**30, 1),
        "fits": plan.fits,
        "tokens_per_s_per_gpu": [round(rate / 8) for rate in (plan.tokens_per_s, *plan.tokens_per_s_range)],
        "sent_gib_per_rank": {link: round(size / 2**30, 1) for link, size in plan.stages[0].sent.items() if size},
        "attention_share": round(gpu["attention"] / sum(gpu.values()), 3),
    }


def main() -> None:
    planner = planner_for(Job.of(JOB.split(), 8).config(), Cluster())
    from megatron.fp8lm.planning.search import best_layouts

    results: dict[str, Any] = {"kind": "projected", "job": JOB}
    for level in ("O0", "O4"):
        job = Job.of([*JOB.split(), "--opt-level", level], 8)
        results[level] = {
            name: figures(planner.plan(job.with_flags(flags).config())) for name, flags in LAYOUTS.items()
        }
        best = best_layouts(job, planner, count=1)[0]
        results[level]["fastest that fits"] = {"flags": best.flags, **figures(best.plan)}
    record("context_plan", results)


if __name__ == "__main__":
    main()
