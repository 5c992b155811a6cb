"""What summing the most micro-batches in one byte costs. The batch is O0's; only its division changes."""

from __future__ import annotations

from benchmarks.comparisons import compare, gaps
from benchmarks.runs import SMALL, corpus_flags, record
from fp8.recipe import ONE_BYTE_MICRO_BATCHES as BATCH

SHAPE = f"""
    --num-layers 1 --seq-length 16 --global-batch-size {BATCH} --micro-batch-size {BATCH} --train-iters 150
    --eval-iters 16 --lr 3e-3 --min-lr 3e-4 --lr-warmup-iters 15
"""


def main() -> None:
    levels = {f"{count} micro-batches": f"O4 --micro-batch-size {BATCH // count}" for count in (1, BATCH)}
    record("loss_accumulation", gaps(compare("accumulation", f"{corpus_flags(__doc__)} {SMALL} {SHAPE}", levels)))


if __name__ == "__main__":
    main()
