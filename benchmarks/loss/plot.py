"""Training loss of several runs beside a BF16 baseline, whole and as gaps."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from matplotlib.figure import Figure

from benchmarks.runs import ROOT, Run

SEQUENCE = 64  # of every loss benchmark that is plotted


def plot_losses(
    name: str, title: str, baseline: Run, runs: Mapping[str, Run], dashed: Collection[str], widest_gap: float
) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, close = figure.subplots(1, 2)
    tokens = [step["consumed_samples"] * SEQUENCE / 1e6 for step in baseline.steps]
    reference = [step["lm_loss"] for step in baseline.steps]
    whole.plot(tokens, reference, color="black", label="BF16 (O0)")
    for label, run in runs.items():
        losses = [step["lm_loss"] or math.nan for step in run.steps]
        style = {"linestyle": "--" if label in dashed else "-", "linewidth": 1.3}
        whole.plot(tokens, losses, label=label, **style)
        close.plot(tokens, [100 * (loss / base - 1) for loss, base in zip(losses, reference, strict=True)], **style)
    whole.set(xlabel="million tokens", ylabel="training loss", ylim=(min(reference) - 0.2, 6.5), title=title)
    close.axhline(0, color="black", linewidth=0.8)
    close.set(xlabel="million tokens", ylabel="gap to BF16, %", ylim=(-1, widest_gap), title="The same runs, close up")
    whole.legend(fontsize=8)
    figure.savefig(ROOT / "benchmarks" / "results" / f"{name}.png", dpi=110)
