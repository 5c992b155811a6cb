"""Continued pretraining of SmolLM2-135M, whose outliers are real, with block scales and with the speed setting."""

from __future__ import annotations

import argparse
import hashlib
import statistics
from pathlib import Path

from benchmarks.fine_tuning.pretrained import SMOLLM2_BASE, fp8lm, imported
from benchmarks.runs import KEEP_LARGE_TENSORS, ROOT, WORK, record, train

FLAGS = """
    --use-checkpoint-args --bf16 --seq-length 256 --micro-batch-size 2 --global-batch-size 4 --train-iters 32
    --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine --lr-warmup-iters 4 --adam-beta2 0.95 --split 95,5,0
    --hidden-dropout 0 --attention-dropout 0 --log-interval 1 --eval-interval 100000 --eval-iters 16 --num-workers 0
"""
RUNS = {"O4 for speed": "--opt-level O4 --optimize-for speed", "O4": "--opt-level O4"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='JSON Lines with a "text" field, of 2 MB or more')
    corpus, model = parser.parse_args().corpus.resolve(), imported(SMOLLM2_BASE)
    prefix = (WORK / f"smollm2-{hashlib.sha256(corpus.read_bytes()).hexdigest()[:16]}").relative_to(ROOT)
    if not (ROOT / f"{prefix}_text_document.idx").exists():
        tokenizer = "--tokenizer-type", "SavedTokenizer", "--tokenizer-model", model / "iter_0000000" / "tokenizer"
        fp8lm("preprocess", "--input", corpus, "--output-prefix", prefix, "--append-eod", *tokenizer)
    common = f"--load {model} --data-path {prefix}_text_document {FLAGS}"
    runs = {name: train(f"{common} {flags}", malloc=KEEP_LARGE_TENSORS) for name, flags in RUNS.items()}
    results = {
        name: {
            "valid_loss": round(run.valid_loss, 4),
            "gap_to_O4_percent": run.gap(runs["O4"]),
            "mean_training_loss": round(statistics.mean(step["lm_loss"] for step in run.steps), 4),
            "scales_repaired": sum(step.get("scales_repaired", 0) for step in run.steps),
        }
        for name, run in runs.items()
    }
    record("loss_continued", results)


if __name__ == "__main__":
    main()
