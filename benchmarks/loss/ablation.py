"""FP8-LM's precision-decoupling ablation beside O4's two modes, as figures and as one plot."""

from __future__ import annotations

import math

from benchmarks.loss.plot import plot_losses
from benchmarks.runs import BRIEF, SMALL, corpus_flags, record, train

PAPER = {  # master, m, v
    "paper: FP16 master, FP8 m, FP16 v": "fp16,e4m3,fp16",
    "paper: BF16 master": "bf16,e4m3,fp16",
    "paper: FP8 master": "e4m3,e4m3,fp16",
    "paper: FP8 v": "fp16,e4m3,e4m3",
}
OURS = {"O4 (5 bytes)": "--opt-level O4", "O4 without residual (4 bytes)": "--opt-level O4 --no-master-residual"}


def main() -> None:
    base = f"{corpus_flags(__doc__)} {SMALL} {BRIEF}"
    baseline = train(base)
    runs = {
        name: train(
            f"{base} --opt-level O1 --fp8-recipe tensorwise --fp8-format hybrid",
            entry=("-m", "benchmarks.loss.simulated_state", formats),
        )
        for name, formats in PAPER.items()
    }
    runs |= {name: train(f"{base} {flags}") for name, flags in OURS.items()}
    plot_losses("loss_ablation", "Measured, 0.26M layer parameters", baseline, runs, PAPER, 3)
    gaps = {name: run.gap(baseline) if math.isfinite(run.valid_loss) else "diverged" for name, run in runs.items()}
    record("loss_ablation", {"O0_valid_loss": baseline.valid_loss, "gap_percent": gaps})


if __name__ == "__main__":
    main()
