"""`fp8lm compare` for the benchmarks. Comparisons stay under runs/benchmarks, and go on where they stopped.

Delete that folder to measure again after a change to the code.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.runs import KEEP_LARGE_TENSORS, ROOT, WORK, launcher
from megatron.fp8lm.compare.flags import folder_name
from megatron.fp8lm.metrics.html.runs import Curve, Run, training_gap
from megatron.fp8lm.metrics.metrics_reader import read_metrics

COMPARE = ("-m", "megatron.fp8lm", "compare")


def folder_of(name: str) -> Path:
    return WORK / "compare" / name


def compare(
    name: str,
    flags: str,
    levels: Mapping[str, str],
    *,
    seeds: int = 1,
    ranks: int = 1,
    entry: Sequence[str] = COMPARE,
) -> dict[str, Any]:
    """The comparison's summary.json, with its levels by name. Each rank has one thread."""
    folder = folder_of(name)
    folder.mkdir(parents=True, exist_ok=True)
    own = ["--levels", *(f"{label}={level}" for label, level in levels.items()), "--seeds", str(seeds)]
    command = [*launcher(ranks), *entry, *shlex.split(flags), *own, "--output", str(folder.relative_to(ROOT))]
    with (folder / "log").open("a") as log:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **KEEP_LARGE_TENSORS}
        if subprocess.run(command, stdout=log, stderr=log, env=environment, cwd=ROOT).returncode:
            raise SystemExit(f"a comparison failed: see {folder / 'log'}")
    summary: dict[str, Any] = json.loads((folder / "summary.json").read_text())
    if summary["unfinished"]:
        raise SystemExit(f"the comparison in {folder} was stopped")
    summary["levels"] = {level.pop("name"): level for level in summary["levels"]}
    return summary


def gaps(summary: Mapping[str, Any]) -> dict[str, Any]:
    """What a benchmark records of a summary: each level's gaps, in per cent."""
    (_, baseline), *others = summary["levels"].items()

    def rounded(gap: dict[str, Any] | None) -> Any:
        return json.loads(json.dumps(gap), parse_float=lambda text: round(float(text), 3))

    return {
        "tokens": summary["tokens"],
        "O0_valid_loss": baseline["valid_loss"] and round(baseline["valid_loss"], 4),
        "valid_gap_percent": {name: rounded(level["valid_gap"]) for name, level in others},
        "training_gap_percent": {name: rounded(level["training_gap"]) for name, level in others},
    }


def gap_over_time(name: str, level: str, seeds: Sequence[int]) -> Curve:
    """Of the training loss, by iteration: the mean over the seeds."""

    def run(label: str, seed: int) -> Run:
        path = folder_of(name) / folder_name(label) / f"seed-{seed}" / "metrics.jsonl"
        return Run(label, path, read_metrics(path), by_samples=False)

    curves = [training_gap(run(level, seed), run("O0", seed)) for seed in seeds]
    return curves[0][0], sum(y for _, y in curves) / len(curves)  # type: ignore[return-value]
