"""Validation loss of each level against O0, with the same seed and hyperparameters."""

from __future__ import annotations

from benchmarks.runs import BRIEF, SMALL, STANDARD, corpus_flags, record, train


def main() -> None:
    corpus = corpus_flags(__doc__)
    base, small = f"{corpus} {STANDARD}", f"{corpus} {SMALL} {BRIEF}"
    results = {
        "standard": {
            "O0_valid_loss": train(base).valid_loss,
            "O4_without_residual_gap_percent": train(f"{base} --opt-level O4 --no-master-residual").gap(train(base)),
        },
        "small": {
            "O0_valid_loss": train(small).valid_loss,
            "gap_percent": {level: train(f"{small} --opt-level {level}").gap(train(small)) for level in ("O1", "O2")},
        },
    }
    record("loss_levels", results)


if __name__ == "__main__":
    main()
