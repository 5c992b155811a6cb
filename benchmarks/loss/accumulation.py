"""What summing many micro-batches in one byte costs. The batch is the same throughout; only its division changes."""

from __future__ import annotations

from benchmarks.runs import SMALL, corpus_flags, record, train

BATCH = 256
SHAPE = f"--num-layers 1 --seq-length 16 --global-batch-size {BATCH} --train-iters 150 --eval-iters 16"
SHAPE += " --lr 3e-3 --min-lr 3e-4 --lr-warmup-iters 15"


def main() -> None:
    base = f"{corpus_flags(__doc__)} {SMALL} {SHAPE}"
    baseline = train(f"{base} --micro-batch-size {BATCH}")
    gaps: dict[str, dict[int, float]] = {"e4m3": {}, "bf16": {}}
    for fmt, by_count in gaps.items():
        for count in (4, 16, 64, 256):
            flags = f"{base} --opt-level O2 --main-grads-dtype {fmt} --micro-batch-size {BATCH // count}"
            by_count[count] = train(flags).gap(baseline)
    record("loss_accumulation", {"O0_valid_loss": baseline.valid_loss, "O2_gap_percent_by_micro_batches": gaps})


if __name__ == "__main__":
    main()
