"""Figure 1: the largest GPT that fits, against the number of GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from benchmarks.footprint.pages import table
from benchmarks.paper_tables.rows import OUR_NAMES, PRECISIONS
from megatron.fp8lm.planning.job import Job

if TYPE_CHECKING:
    from megatron.fp8lm.planning.planner import Planner

GPU_COUNTS = (8, 16, 32, 64, 128)
# Each precision's label and colour. The colours stay apart for colour-blind readers.
_LINES = MappingProxyType(
    {
        "BF16": ("BF16 (O0)", "#555555"),
        "TE": ("O0 with FP8 flags", "#E69F00"),
        "FP8-LM": ("the paper's recipe (O3)", "#56B4E9"),
        "O4": ("O4", "#0058A3"),
    }
)
Sizes = Mapping[str, Mapping[str, Any]]  # by precision and number of GPUs: parameters and flags


def largest_models(planner: Planner) -> Sizes:
    from megatron.fp8lm.planning.search import largest_model

    sizes: dict[str, dict[str, Any]] = {precision: {} for precision in PRECISIONS}
    for precision, flags in PRECISIONS.items():
        for gpus in GPU_COUNTS:
            found = largest_model(Job.of(f"--preset gpt-175b {flags}".split(), gpus), planner)
            assert found is not None
            sizes[precision][str(gpus)] = {"parameters": found.plan.parameters, "flags": found.flags}
    return sizes


def long_context(planner: Planner) -> str:
    """The one point of the figure that the paper's text gives."""
    lines = []
    for precision, flags in PRECISIONS.items():
        jobs = (Job.of(f"--preset gpt-175b {flags} --seq-length {length}".split(), 32) for length in (2048, 4096))
        plans = (planner.plan(job.config()) for job in jobs)
        lines.append(
            [
                OUR_NAMES[precision],
                *(f"{p.memory.peak / 2**30:.1f} p, {'fits' if p.fits else 'too much'}" for p in plans),
            ]
        )
    return table(("175B on 32 H100s, GiB", "2,048 tokens", "4,096 tokens"), lines)


def as_table(sizes: Sizes) -> str:
    lines = (
        [OUR_NAMES[name], *(f"{size['parameters'] / 1e9:,.0f} p" for size in each.values())]
        for name, each in sizes.items()
    )
    return table(("billions of parameters", *(f"{gpus} GPUs" for gpus in GPU_COUNTS)), lines)


def draw(sizes: Sizes, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.3), dpi=110, layout="constrained")
    axes = figure.subplots()
    ends = {name: each[str(GPU_COUNTS[-1])]["parameters"] / 1e9 for name, each in sizes.items()}
    top, label_at = 1.08 * max(ends.values()), 0.0
    for precision in sorted(ends, key=ends.__getitem__):
        label, colour = _LINES[precision]
        billions = [size["parameters"] / 1e9 for size in sizes[precision].values()]
        axes.plot(GPU_COUNTS, billions, color=colour, marker="o", markersize=4, linewidth=2)
        label_at = max(ends[precision], label_at + 0.075 * top)  # close lines must not share a place
        text = f"{ends[precision]:,.0f}B  {label}"
        axes.text(GPU_COUNTS[-1] + 4, label_at, text, color=colour, va="center", fontweight="bold")
    axes.set(xlim=(0, GPU_COUNTS[-1] + 2), ylim=(0, top), xticks=GPU_COUNTS)
    axes.set(xlabel="H100 GPUs of 80 GB", ylabel="billions of parameters")
    axes.set_title("The largest GPT that fits, projected (2,048 tokens, no recomputation)", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#E5E5E5")
    figure.savefig(path, metadata={"Software": None})
