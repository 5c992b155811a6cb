"""Validation loss with one byte on every link, under torchrun, against O0 in one process."""

from __future__ import annotations

from benchmarks.runs import BRIEF, SMALL, corpus_flags, record, train

LAYOUTS = {
    "TP=2 x PP=2 with SP": "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel",
    "DP=4": "--micro-batch-size 8 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
}


def main() -> None:
    base = f"{corpus_flags(__doc__)} {SMALL} {BRIEF}"
    baseline = train(base)
    gaps = {name: train(f"{base} --opt-level O3 {flags}", 4).gap(baseline) for name, flags in LAYOUTS.items()}
    record("loss_parallel", {"O0_valid_loss": baseline.valid_loss, "O3_gap_percent": gaps})


if __name__ == "__main__":
    main()
