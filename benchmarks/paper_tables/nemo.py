"""The planner against runs that NVIDIA measured with NeMo 25.02 on H100s. No constant comes from them.

The layouts and speeds are quoted from llama3.1/README.md in github.com/NVIDIA/dgxc-benchmarking, at 741c886.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.footprint.pages import table
from benchmarks.paper_tables.rows import PRECISIONS
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.command import planner_for
from megatron.fp8lm.planning.job import Job

_8B = """--preset llama3-8b --tokenizer-type NullTokenizer --vocab-size 128256 --seq-length 8192
    --micro-batch-size 1 --global-batch-size 128"""
_70B = f"""{_8B} --num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672
    --tensor-model-parallel-size 4 --pipeline-model-parallel-size 8 --num-virtual-stages-per-pipeline-rank 5"""
_FP8 = f"{PRECISIONS['TE']} --keep-fp8-transpose-cache"


@dataclass(frozen=True)
class Run:
    name: str
    gpus: int
    flags: str  # our nearest job
    tokens_per_s: float  # quoted, for the whole job


RUNS = (
    Run("Llama 3.1 8B, BF16", 8, f"{_8B} {PRECISIONS['BF16']}", 85_459),
    Run("Llama 3.1 8B, FP8", 8, f"{_8B} {_FP8}", 112_388),
    Run("Llama 3.1 70B, FP8", 64, f"{_70B} {_FP8}", 106_346),
)


def project() -> dict[str, dict[str, Any]]:
    """Tokens a second on each GPU."""
    configs = [Job.of(run.flags.split(), run.gpus).config() for run in RUNS]
    planner, results = planner_for(configs[0], Cluster()), {}
    for run, config in zip(RUNS, configs, strict=True):
        plan = planner.plan(config)
        results[run.name] = {
            "quoted": int(run.tokens_per_s / run.gpus + 0.5),
            "projected": [round(rate / run.gpus) for rate in (plan.tokens_per_s, *plan.tokens_per_s_range)],
        }
    return results


def as_table(results: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for run in RUNS:
        quoted, (central, low, high) = results[run.name]["quoted"], results[run.name]["projected"]
        error = f"{central / quoted - 1:+.1%}".replace("-", "−")
        lines.append([run.name, run.gpus, f"{quoted:,}", f"{central:,} ({low:,} to {high:,})", error])
    return table(("tokens/s a GPU", "H100s", "NeMo, quoted", "ours, projected", "difference"), lines)


if __name__ == "__main__":
    print(as_table(project()))
