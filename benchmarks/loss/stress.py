"""Attempts to break O4, and the measurements behind its choices. One seed each, on the small models."""

from __future__ import annotations

from benchmarks.loss.accumulation import SHAPE as MANY
from benchmarks.runs import BRIEF, SMALL, corpus_flags, record, train

MODES = {"O4": "--opt-level O4", "O4 without residual": "--opt-level O4 --no-master-residual"}
ONE_LAYER = "--num-layers 1 --micro-batch-size 32"
CONDITIONS = {
    "rate 1e-5": f"{BRIEF} {ONE_LAYER} --lr 1e-5 --min-lr 1e-6",
    "rate 1e-4": f"{BRIEF} {ONE_LAYER} --lr 1e-4 --min-lr 1e-5",
    "4.2M tokens": f"--train-iters 2048 {ONE_LAYER}",
}
EMBEDDINGS = {"BF16 weights": "--embedding-weight-format native", "FP8 output products": "--fp8-output-proj"}


def main() -> None:
    base = f"{corpus_flags(__doc__)} {SMALL}"
    brief = f"{base} {BRIEF}"
    choices = {name: train(f"{brief} {flags}") for name, flags in MODES.items()}
    choices |= {f"O4 with {name}": train(f"{brief} --opt-level O4 {flags}") for name, flags in EMBEDDINGS.items()}
    for variant in ("feedback", "feedback-stochastic"):
        entry = ("-m", "benchmarks.loss.simulated_state", variant)
        choices[variant] = train(f"{brief} --opt-level O4 --main-params-dtype fp32", entry=entry)
    gaps = {
        name: {mode: train(f"{base} {flags} {level}").gap(train(f"{base} {flags}")) for mode, level in MODES.items()}
        for name, flags in CONDITIONS.items()
    }
    whole = train(f"{base} {MANY} --micro-batch-size 256")
    gaps["128 micro-batches, summed in one byte"] = {
        mode: train(f"{base} {MANY} --micro-batch-size 2 --main-grads-dtype e4m3 {level}").gap(whole)
        for mode, level in MODES.items()
    }
    choice_gaps = {name: run.gap(train(brief)) for name, run in choices.items()}
    record("loss_stress", {"stress_gap_percent": gaps, "choices_gap_percent": choice_gaps})


if __name__ == "__main__":
    main()
