"""The FP4 paper's ablation on a small Llama, beside NVFP4, as figures and as one plot. FP8 and FP4 runs are at O2."""

from __future__ import annotations

from benchmarks.loss.plot import plot_losses
from benchmarks.runs import BRIEF, SMALL, corpus_flags, record, train

LLAMA = "--normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights"
PAPER = "--fp4-recipe dge-occ"
RUNS = {
    "FP8": "",
    "FP4, one scale a tensor": f"{PAPER} --no-fp4-dge --no-fp4-occ --fp4-scaling tensor",
    "FP4, vector-wise": f"{PAPER} --no-fp4-dge --no-fp4-occ",
    "+ DGE": f"{PAPER} --no-fp4-occ",
    "+ OCC": f"{PAPER} --no-fp4-dge",
    "+ OCC at 0.97": f"{PAPER} --no-fp4-dge --fp4-occ-alpha 0.97",
    "+ DGE + OCC": PAPER,
    "+ DGE + OCC, from BF16 weights": f"{PAPER} --weight-format native",
    "NVFP4": "--fp4-recipe nvfp4",
}


def main() -> None:
    base = f"{corpus_flags(__doc__)} {SMALL} {BRIEF} {LLAMA}"
    baseline = train(base)
    runs = {name: train(f"{base} --opt-level O2 {flags}") for name, flags in RUNS.items()}
    plot_losses("fp4_ablation", "Measured, Llama with 0.33M layer parameters", baseline, runs, ["FP8", "NVFP4"], 6)
    gaps = {name: run.gap(baseline) for name, run in runs.items()}
    record("fp4_ablation", {"O0_valid_loss": baseline.valid_loss, "gap_percent": gaps})


if __name__ == "__main__":
    main()
