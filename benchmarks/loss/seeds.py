"""Validation loss of O4's two operating points against O0, over paired seeds."""

from __future__ import annotations

import statistics

from benchmarks.runs import STANDARD, corpus_flags, record, train

SEEDS = (1, 2, 3)
SETTINGS = {"O4 for speed": "--opt-level O4 --optimize-for speed", "O4": "--opt-level O4"}


def main() -> None:
    base = f"{corpus_flags(__doc__)} {STANDARD}"
    seeded = [base if seed == 1 else f"{base} --seed {seed}" for seed in SEEDS]
    results: dict[str, object] = {"O0_valid_loss": [train(flags).valid_loss for flags in seeded]}
    for name, setting in SETTINGS.items():
        runs = [train(f"{flags} {setting}") for flags in seeded]
        gaps = [run.gap(train(flags)) for run, flags in zip(runs, seeded, strict=True)]
        results[name] = {
            "gap_percent": {"mean": round(statistics.mean(gaps), 3), "by_seed": gaps},
            "scales_repaired": [sum(step.get("scales_repaired", 0) for step in run.steps) for run in runs],
        }
    record("loss_seeds", results)


if __name__ == "__main__":
    main()
