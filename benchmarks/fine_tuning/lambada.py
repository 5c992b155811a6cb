"""Imported GPT-2 on all of LAMBADA through `fp8lm eval`, beside the figures that are published for it."""

from __future__ import annotations

import argparse
import hashlib
import json
from pathlib import Path

from benchmarks.fine_tuning.pretrained import GPT2, fp8lm, imported
from benchmarks.runs import WORK, record

QUOTED = {"acc": 0.3256, "perplexity": 40.05}  # lm-evaluation-harness's lambada_openai, in FP32
PRECISIONS = {
    "FP32": "--no-bf16",
    "BF16": "--bf16",
    "O2": "--opt-level O2",
    "O4": "--opt-level O4",
    "O2 with FP32 in place of BF16": "--opt-level O2 --no-bf16",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help='the 5,153 test passages, with "context" and "continuation"')
    file, measured = parser.parse_args().file.resolve(), {}
    for name, flags in PRECISIONS.items():
        kept = WORK / f"lambada-{hashlib.sha256(file.read_bytes() + flags.encode()).hexdigest()[:16]}.json"
        if not kept.exists():
            options = f"{flags} --no-baseline --batch-tokens 2048".split()
            fp8lm("eval", "--load", imported(GPT2), "--task-files", file, "--output", kept, *options)
        (tasks,) = json.loads(kept.read_text())["results"].values()
        (figures,) = tasks.values()
        measured[name] = {metric: round(value, 4) for metric, value in figures.items()}
        record("lambada", {"quoted": QUOTED, "measured": measured})


if __name__ == "__main__":
    main()
