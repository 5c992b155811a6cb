"""Validation loss at O4 with one byte on the context link, under torchrun, against O0 in one process."""

from __future__ import annotations

from benchmarks.runs import BRIEF, SMALL, corpus_flags, record, train

LAYOUTS = {
    "one process": (1, ""),
    "a2a, 2 ranks": (2, "--context-parallel-size 2 --cp-comm-type a2a"),
    "all_gather, 2 ranks": (2, "--context-parallel-size 2 --cp-comm-type all_gather"),
}


def main() -> None:
    base = f"{corpus_flags(__doc__)} {SMALL} {BRIEF} --seq-length 128 --global-batch-size 16"
    baseline = train(base)
    gaps = {
        name: train(f"{base} --opt-level O4 {flags}", ranks).gap(baseline) for name, (ranks, flags) in LAYOUTS.items()
    }
    record("context_loss", {"O0_valid_loss": baseline.valid_loss, "O4_gap_percent": gaps})


if __name__ == "__main__":
    main()
