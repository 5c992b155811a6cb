"""A 2.7B-parameter GPT at O4 in one process: step, save, and resume in a new process. Needs 17 GB, and 9 GB of disk."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import ROOT, STANDARD, SYNTHETIC, TRAINER, WORK, read_run, record

# GPT-3's 2.7B shape, with its vocabulary and its table of positions.
SHAPE = """
    --num-layers 32 --hidden-size 2560 --ffn-hidden-size 10240 --num-attention-heads 32 --vocab-size 50257
    --position-embedding-type learned_absolute --max-position-embeddings 2048 --seq-length 64
    --micro-batch-size 1 --global-batch-size 1 --opt-level O4
    --lr 2e-5 --min-lr 2e-5 --lr-warmup-iters 0 --train-iters 4 --log-interval 1
"""


def main() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        metrics, saved = Path(folder, "metrics.jsonl"), Path(folder, "checkpoints")
        command = [sys.executable, *TRAINER, *f"{STANDARD} {SYNTHETIC} {SHAPE}".split(), "--metrics-file", str(metrics)]
        peaks = {}
        for name, flags in {
            "step and save": ["--save", saved, "--exit-interval", 2],
            "resume": ["--load", saved],
        }.items():
            # GNU time reports the peak of the whole process, which the trainer's log gives only up to its last step.
            timed = ["time", "--format", "peak %M", *command, *map(str, flags)]
            output = subprocess.run(
                timed, cwd=ROOT, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ).stdout
            peaks[name] = 1024 * int(re.findall(r"peak (\d+)$", output)[0])
        parameters = int(re.findall(r"([\d,]+) parameters in", output)[0].replace(",", ""))
        results = {
            "parameters": parameters,
            "loss_by_iteration": [[step["iteration"], step["lm_loss"]] for step in read_run(metrics).steps],
            "peak_resident_bytes": peaks,
            "checkpoint_bytes": sum(path.stat().st_size for path in saved.rglob("*") if path.is_file()),
        }
    record("large_model", results)


if __name__ == "__main__":
    main()
