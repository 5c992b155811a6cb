"""FP8-LM's precision-decoupling ablation beside O4's two modes, on one layer of the small model."""

from __future__ import annotations

from benchmarks.comparisons import compare, gaps
from benchmarks.runs import SMALL, corpus_flags, record

SHAPE = f"{SMALL} --num-layers 1 --micro-batch-size 32 --train-iters 768 --eval-iters 32"
PAPER = {  # master, m, v
    "the paper's recipe": "fp16,e4m3,fp16",
    "BF16 master": "bf16,e4m3,fp16",
    "FP8 master": "e4m3,e4m3,fp16",
    "FP8 v": "fp16,e4m3,e4m3",
}
SIMULATED = "O1 --fp8-recipe tensorwise --fp8-format hybrid"
OURS = {"O4": "O4", "O4 without the residual": "O4 --no-master-residual"}


def main() -> None:
    flags = f"{corpus_flags(__doc__)} {SHAPE}"
    for name, formats in PAPER.items():
        compare(
            "ablation", flags, {name: SIMULATED}, entry=("-m", "benchmarks.loss.simulated_state", formats, "compare")
        )
    record("loss_ablation", gaps(compare("ablation", flags, dict.fromkeys(PAPER, SIMULATED) | OURS)))


if __name__ == "__main__":
    main()
