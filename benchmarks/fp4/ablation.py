"""The FP4 paper's ablations on two small Llamas, at its learning rate; NVFP4's options; and controls for the estimator.

All FP4 runs are at O2. W4 is FP4 weights alone, and A4 FP4 inputs alone.
"""

from __future__ import annotations

import statistics
from typing import Any

from benchmarks.comparisons import compare, gap_over_time, gaps
from benchmarks.loss.plot import plot_gaps
from benchmarks.runs import BRIEF, SMALL, STANDARD, corpus_flags, record

LLAMA = """
    --normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --lr 3e-4 --min-lr 3e-5 --lr-warmup-iters 25 --eval-iters 32
"""
SIZES = {"fp4-small": f"{SMALL} {BRIEF} {LLAMA}", "fp4-medium": f"{STANDARD} --train-iters 384 {LLAMA}"}
TITLES = {"fp4-small": "0.33M layer parameters", "fp4-medium": "1.31M layer parameters"}
PAPER, NVFP4 = "O2 --fp4-recipe dge-occ", "O2 --fp4-recipe nvfp4"
WEIGHTS = f"{PAPER} --fp4-operands weights"
ESTIMATOR = {"W4": f"{WEIGHTS} --no-fp4-dge", "W4 k5": WEIGHTS}
BEST = {"NVFP4 both": f"{NVFP4} --fp4-four-over-six --fp4-remove-mean"}
AT_BOTH_SIZES = {
    **ESTIMATOR,
    "W4 k3": f"{WEIGHTS} --fp4-dge-k 3",
    "W4 k10": f"{WEIGHTS} --fp4-dge-k 10",
    "A4 OCC": f"{PAPER} --fp4-operands inputs",
    "DGE OCC": PAPER,
    **BEST,
}
# Random slopes would leave Adam 0.69 of its step: the mean of the slopes at k = 5, over their root mean square.
_SAME_EMBEDDINGS = "--decoupled-lr 3e-4 --decoupled-min-lr 3e-5"
SMALL_ALONE = {
    "OCC": f"{PAPER} --no-fp4-dge",
    "NVFP4": NVFP4,
    "NVFP4 4or6": f"{NVFP4} --fp4-four-over-six",
    "NVFP4 mean": f"{NVFP4} --fp4-remove-mean",
    "W4 k5 BF16": f"{WEIGHTS} --weight-format native",
    "W4 slower": f"{ESTIMATOR['W4']} --lr 2.07e-4 --min-lr 2.07e-5 {_SAME_EMBEDDINGS}",
    "W4 k5 faster": f"{WEIGHTS} --lr 4.35e-4 --min-lr 4.35e-5 {_SAME_EMBEDDINGS}",
}
SHUFFLED = {"W4 shuffled": WEIGHTS}
WINDOW = range(193, 257)  # the steps over which batch sizes are compared


def by_batch(small: str) -> dict[int, Any]:
    """The training gap with and without the estimator, by the tokens in a step."""
    names = {32: "fp4-small"}
    for rows in (8, 128):
        names[rows] = f"fp4-batch-{rows}"
        sizes = f"--global-batch-size {rows} --micro-batch-size {min(rows, 16)}"
        compare(names[rows], f"{small} --steps {WINDOW[-1]} {sizes} --eval-iters 0", ESTIMATOR)

    def gap(name: str, level: str) -> float:
        curve = zip(*gap_over_time(name, level, [1]), strict=True)
        return round(statistics.fmean(value for step, value in curve if int(step) in WINDOW), 3)

    return {64 * rows: {level: gap(names[rows], level) for level in ESTIMATOR} for rows in sorted(names)}


def main() -> None:
    corpus = corpus_flags(__doc__)
    flags = {name: f"{corpus} {shape}" for name, shape in SIZES.items()}
    panels = {name: (TITLES[name], compare(name, flags[name], AT_BOTH_SIZES)) for name in SIZES}
    small = flags["fp4-small"]
    compare("fp4-small", small, SHUFFLED, entry=("-m", "benchmarks.fp4.shuffled_slopes"))
    results = {
        "small": gaps(compare("fp4-small", small, AT_BOTH_SIZES | SMALL_ALONE | SHUFFLED)),
        "medium": gaps(panels["fp4-medium"][1]),
        "small_at_rate_5e-3": gaps(compare("fp4-high-rate", f"{small} --lr 5e-3 --min-lr 5e-4", ESTIMATOR)),
        "training_gap_percent_by_tokens_a_step": by_batch(small),
    }
    record("fp4_ablation", results)
    plot_gaps("fp4_ablation", panels, goal=1.0)


if __name__ == "__main__":
    main()
