"""Puts the page together. The template escapes every value, so names and tensors stay text."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
import numpy as np

from megatron.fp8lm.metrics.html import chart, health_map, layer_map, spikes, summary, units
from megatron.fp8lm.metrics.html.runs import Curve, Run, Values, training_gap, validation_gap

_EXPERT_CHARTS = (  # the key in the metrics file, the title, the unit, and whether the axis starts at zero
    ("expert_imbalance", "Busiest expert over the mean", "", False),
    ("idle_experts", "Experts with no token", "", True),
    ("dropped_share", "Choices dropped", "%", True),
    ("load_balancing_loss", "Load-balancing loss", "", False),
    ("seq_load_balancing_loss", "Load-balancing loss by sequence", "", False),
    ("global_load_balancing_loss", "Load-balancing loss of the global batch", "", False),
    ("z_loss", "The routers' z-loss", "", True),
)


@dataclass(frozen=True)
class Paired:
    """What `fp8lm compare` puts first: its table, and gaps over several seeds. The runs are then one seed's."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]
    gaps: Mapping[str, Mapping[int, tuple[Values, Values, Values, Values]]]  # by title and run: x, mean, least, most


def _charts(runs: Sequence[Run], baseline: Run, paired: Paired | None) -> dict[str, list[chart.Chart]]:
    ends = [x[-1] for run in runs for x, _ in (run.logged("lm_loss"), run.validation()) if len(x)]
    end = max(1.0, *ends)

    def each(curve: Callable[[Run], Curve]) -> dict[int, Curve]:
        return {number: curve(run) for number, run in enumerate(runs)}

    def logged(key: str, divisor: float = 1.0) -> dict[int, Curve]:
        curves = each(lambda run: run.logged(key)).items()
        return {n: (x, y / divisor) for n, (x, y) in curves if any(key in step for step in runs[n].metrics.steps)}

    def measured(key: str) -> dict[int, Curve]:
        """Without the steps that did not measure it."""
        return {n: (x[np.isfinite(y)], y[np.isfinite(y)]) for n, (x, y) in logged(key).items()}

    def gaps(gap: Callable[[Run, Run], Curve]) -> dict[int, Curve]:
        return {number: gap(run, baseline) for number, run in enumerate(runs) if run is not baseline}

    by_set: dict[str, dict[int, Curve]] = {}
    for number, run in enumerate(runs):
        for name, curve in run.validation_sets().items():
            by_set.setdefault(name, {})[number] = curve
    peak = max((np.nan_to_num(y).max() for _, y in logged("peak_memory_bytes").values()), default=0)
    unit, unit_name = units.byte_unit(peak)
    sections = {
        "The gap over time": [
            chart.draw(
                title,
                "%",
                {number: gap[:2] for number, gap in by_run.items()},
                end,
                is_gap=True,
                spreads={number: gap[2:] for number, gap in by_run.items()},
            )
            for title, by_run in ({} if paired is None else paired.gaps).items()
        ],
        "Loss": [
            chart.draw("Training loss", "", logged("lm_loss"), end),
            chart.draw("Training loss above the baseline", "%", gaps(training_gap), end, is_gap=True),
            chart.draw("Validation loss", "", each(Run.validation), end),
            chart.draw("Validation loss above the baseline", "%", gaps(validation_gap), end, is_gap=True),
            *(chart.draw(f"Validation loss on set {name}", "", curves, end) for name, curves in by_set.items()),
            chart.draw("Gradient norm", "", logged("grad_norm"), end, with_zero=True),
            chart.draw("Learning rate", "", logged("learning_rate"), end, with_zero=True),
            chart.draw("Weight norm", "", measured("params_norm"), end),
            chart.draw("Largest attention logit", "", measured("max_attention_logit"), end, with_zero=True),
        ],
        "Experts": [
            chart.draw(title, unit, logged(key, 0.01 if unit == "%" else 1), end, with_zero=with_zero)
            for key, title, unit, with_zero in _EXPERT_CHARTS
        ],
        "Throughput and memory": [
            chart.draw("Throughput", "tokens/s", logged("tokens_per_s"), end, with_zero=True),
            chart.draw("Peak memory on any rank", unit_name, logged("peak_memory_bytes", unit), end, with_zero=True),
        ],
    }
    return {title: [drawn for drawn in charts if drawn is not None] for title, charts in sections.items()}


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def render(runs: Sequence[Run], baseline: Run, title: str, paired: Paired | None = None) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("page.js")
    with np.errstate(over="ignore", invalid="ignore"):  # a diverged run's figures may be anything
        return environment.from_string(_asset("page.html")).render(
            title=title,
            runs=runs,
            baseline=baseline,
            axis="samples" if baseline.by_samples else "iteration",
            summary=summary,
            paired=paired,
            sections=_charts(runs, baseline, paired),
            frame=chart,
            maps=[health_map.health_map(run.metrics) for run in runs],
            scale=health_map,
            layer_maps=[layer_map.layer_maps(run.metrics) for run in runs],
            spikes=[spikes.find_spikes(run.metrics) for run in runs],
            units=units,
            style=_asset("page.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
