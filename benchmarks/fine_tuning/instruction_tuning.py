"""Published models instruction-tuned by `fp8lm sft` at O0 and O4, with the same data, order and hyperparameters.

The held-out loss is taken twice: as the run itself computes, and in BF16 from its masters, as an export would.
"""

from __future__ import annotations

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

from benchmarks.fine_tuning.pretrained import GPT2, SMOLLM2, fp8lm, imported
from benchmarks.runs import WORK, record

HELD_OUT = 64  # the file's last records
FLAGS = """
    --seq-length 256 --micro-batch-size 2 --train-iters 20 --lr 1e-4 --lr-warmup-iters 2 --adam-beta2 0.95
    --hidden-dropout 0 --attention-dropout 0 --log-interval 1 --num-workers 0 --no-save-optim
"""
LEVELS = {level: f"--opt-level {level}" for level in ("O0", "O4")}
# By default GPT-2's embeddings stay in BF16. This run shows why.
MORE_RUNS = {SMOLLM2: {}, GPT2: {"O4 with int8 embeddings": "--opt-level O4 --embedding-weight-format int8"}}


def held_out_losses(checkpoint: Path, data: Path, kept: Path, *flags: str) -> dict[str, Any]:
    """By precision: the checkpoint's own first, and BF16 last."""
    if not kept.exists():
        fp8lm("eval", "--load", checkpoint, "--conversations", data, "--seq-length", "256", "--output", kept, *flags)
    return {name: next(iter(files.values())) for name, files in json.loads(kept.read_text())["results"].items()}


def tune(model: str, folder: Path, flags: str) -> dict[str, Any]:
    run = folder / hashlib.sha256(f"{model} {FLAGS} {flags}".encode()).hexdigest()[:16]
    if not (run / "after.json").exists():  # an interrupted run resumes
        data = "--train-data-path", folder / "train.jsonl"
        fp8lm("sft", "--load", imported(model), "--save", run, *data, *FLAGS.split(), *flags.split())
    return held_out_losses(run, folder / "held_out.jsonl", run / "after.json")


def split(file: Path) -> Path:
    """A folder with the file's records as train.jsonl and held_out.jsonl."""
    content = file.read_bytes()
    folder, lines = WORK / f"tuning-{hashlib.sha256(content).hexdigest()[:16]}", content.strip().splitlines(True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_bytes(b"".join(lines[:-HELD_OUT]))
    (folder / "held_out.jsonl").write_bytes(b"".join(lines[-HELD_OUT:]))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines of 300 conversations or more")
    folder = split(parser.parse_args().file)
    results: dict[str, Any] = {}
    for model in (SMOLLM2, GPT2):
        kept = folder / model / "untuned.json"
        in_fp8, before = held_out_losses(imported(model), folder / "held_out.jsonl", kept, "--opt-level", "O4").values()
        rows = results[model] = {
            "held_out_tokens": before["items"],
            "loss_before": round(before["loss"], 4),
            "gap_percent_of_O4_before": round(100 * (in_fp8["loss"] / before["loss"] - 1), 3),
        }
        baseline = tune(model, folder, LEVELS["O0"])["BF16"]["loss"]
        for name, flags in (LEVELS | MORE_RUNS[model]).items():
            losses = [figures["loss"] for figures in tune(model, folder, flags).values()]
            rows[name] = {
                label: {"loss": round(loss, 4), "gap_percent": round(100 * (loss / baseline - 1), 3)}
                for label, loss in (("as_trained", losses[0]), ("masters_in_bf16", losses[-1]))
            }
            record("instruction_tuning", results)


if __name__ == "__main__":
    main()
