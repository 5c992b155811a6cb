"""Published models for the benchmarks, imported once under runs/benchmarks."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from benchmarks.runs import KEEP_LARGE_TENSORS, ROOT, WORK, launcher

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_BASE = "HuggingFaceTB/SmolLM2-135M"


def fp8lm(*words: str | Path) -> None:
    """Run a command on one thread."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **KEEP_LARGE_TENSORS}
    subprocess.run([*launcher(1), "-m", "megatron.fp8lm", *words], check=True, cwd=ROOT, env=environment)


def imported(model: str) -> Path:
    """Its checkpoint, relative to the repository."""
    folder = WORK / model.replace("/", "--")
    if not (folder / "iter_0000000").exists():
        fp8lm("import-hf", "--model", model, "--save", folder)
    return folder.relative_to(ROOT)
