"""The two operating points, memory and speed, beside BF16 and Megatron's FP8 flags under the same conditions."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from benchmarks.footprint.pages import table
from benchmarks.paper_tables.figures import GIB
from benchmarks.paper_tables.rows import GPUS, PRECISIONS
from benchmarks.paper_tables.speed_up import speed_up
from megatron.fp8lm.planning.job import Job
from megatron.fp8lm.planning.plan import Plan

if TYPE_CHECKING:
    from megatron.fp8lm.planning.planner import Planner

_COLUMNS = MappingProxyType(
    {"BF16": PRECISIONS["BF16"], "Megatron's FP8 flags, on our layers": PRECISIONS["TE"], "O4": PRECISIONS["O4"]}
)
_SPEED = "--optimize-for speed"
_PARTS = MappingProxyType(
    {
        "FP8 GEMMs": ("gemm_fp8", "gemm_tiles_by_squares", "gemm_tiles_by_tiles"),
        "BF16 GEMMs": ("gemm_bf16",),
        "attention": ("attention",),
        "summing gradients": ("accumulate",),
        "tensor link": ("tensor_link",),
    }
)
Points = Mapping[str, Mapping[str, Any]]  # by model


def _figures(plan: Plan, base: Plan) -> dict[str, Any]:
    return {
        "micro_batch": plan.config.training.micro_batch_size,
        "gib": round(plan.memory.peak / GIB, 2),
        "fits": plan.fits,
        "tokens_per_s_a_gpu": round(plan.tokens_per_s / plan.config.parallel.world_size),
        "speed_up": None if plan is base else [round(ratio, 3) for ratio in speed_up(plan, base)],
    }


def _shares_of_step(plan: Plan) -> dict[str, float]:
    assert plan.time is not None and plan.micro_batch is not None
    time, each = plan.time, plan.micro_batch
    seconds = {part: sum(each.gpu.get(name, 0) for name in names) for part, names in _PARTS.items()}
    seconds["other kernels"] = sum(each.gpu.values()) - sum(seconds.values())
    seconds["waiting for the host"] = max(0, each.host - sum(each.gpu.values()))
    seconds["pipeline messages"] = each.pipeline
    step = {part: value * time.micro_batches / each.total for part, value in seconds.items()}
    step |= {"pipeline bubble": time.bubble, "exchange and update": time.exchange + time.update}
    return {part: round(value / time.total, 4) for part, value in step.items()}


def operating_points(planner: Planner) -> Points:
    from megatron.fp8lm.planning.micro_batch import planned

    def plan(model: str, flags: str) -> Plan:
        config = Job.of(f"--preset gpt-{model.lower()} {flags}".split(), GPUS[model]).config()
        return planner.plan(planned(config, planner))

    points: dict[str, dict[str, Any]] = {}
    for model in GPUS:
        memory, speed = ({c: plan(model, f"{flags} {goal}") for c, flags in _COLUMNS.items()} for goal in ("", _SPEED))
        given = f"--micro-batch-size {memory['BF16'].config.training.micro_batch_size}"
        points[model] = {
            "memory": {column: _figures(each, memory["BF16"]) for column, each in memory.items()},
            "speed": {column: _figures(each, speed["BF16"]) for column, each in speed.items()},
            "equal_micro_batch": _figures(plan(model, f"{_COLUMNS['O4']} {_SPEED} {given}"), memory["BF16"]),
            "shares_of_step": _shares_of_step(speed["O4"]),
        }
    return points


def _cell(figures: Mapping[str, Any], *, bold: bool = False) -> str:
    memory = f"{figures['gib']:.1f} GiB" + " (too much)" * (not figures["fits"])
    if figures["speed_up"] is None:
        return f"{memory}, {figures['tokens_per_s_a_gpu']:,} tokens/s"
    (central, least, most), mark = figures["speed_up"], "**" * bold
    return f"{mark}{memory}, {central:.2f}×{mark} ({least:.2f}–{most:.2f})"


def blocks(points: Points) -> dict[str, str]:
    lines, equal = [], []
    for model, point in points.items():
        for label, row in ((f"GPT-{model} on {GPUS[model]}", point["memory"]), (f"with `{_SPEED}`", point["speed"])):
            sizes = [str(figures["micro_batch"]) for figures in row.values()]
            cells = (_cell(figures, bold=column == "O4") for column, figures in row.items())
            lines.append([label, *cells, sizes[0] if len(set(sizes)) == 1 else ", ".join(sizes)])
        equal.append([f"GPT-{model}", point["equal_micro_batch"]["micro_batch"], _cell(point["equal_micro_batch"])])
    shares = [point["shares_of_step"] for point in points.values()]
    return {
        "headline": table(("projected, for each H100", *_COLUMNS, "micro-batch"), lines),
        "equal micro batch": table(("model", "micro-batch", "memory, and speed over BF16"), equal),
        "shares of a step": table(
            ("share of a step", *(f"GPT-{model}" for model in points)),
            ([part, *(f"{each[part]:.1%}" if each[part] else "" for each in shares)] for part in shares[0]),
        ),
    }
