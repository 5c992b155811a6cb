"""Reading health figures: the worst of many, when one is bad enough to say so, and their names in charts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import asdict
from types import MappingProxyType

from fp8.recipe import Recipe
from megatron.fp8lm.metrics.reports import FIGURES, TENSORS, Figures, Health, Origin

# Well-scaled E4M3 has 31 dB, E5M2 25 dB, FP4 16 to 21 dB, and a one-byte sum of 256 micro-batches 10 dB.
LEAST_SNR_DB, LEAST_SUM_SNR_DB = 12.0, 6.0
MOST_UNDERFLOW, MOST_SATURATION = 0.25, 1e-3
WORDS = MappingProxyType(
    {"input": "input", "weight": "weight", "output_grad": "output gradient", "weight_grad": "accumulated gradient"}
)
_MOST_RANKS_NAMED = 8


def worst(many: Iterable[Figures]) -> Figures:
    """Each figure at its worst."""
    every = list(many)
    return Figures(min(f.snr_db for f in every), max(f.underflow for f in every), max(f.saturation for f in every))


def limit(part: str, figure: str) -> float:
    """For one of `TENSORS` or `LINKS`."""
    least = LEAST_SUM_SNR_DB if part == "weight_grad" else LEAST_SNR_DB
    return {"snr_db": least, "underflow": MOST_UNDERFLOW, "saturation": MOST_SATURATION}[figure]


def badness(figure: str, value: float) -> float:
    """Higher is worse."""
    return -value if figure == "snr_db" else value


def layer_of(module: str) -> str:
    """ "decoder.layers.3" for each of its linear layers; any other module stands for itself."""
    match = re.match(r"decoder\.layers\.\d+", module)
    return match[0] if match else module


def scalars(health: Health) -> dict[str, float]:
    """For charts: each link, and each kind of tensor at its worst in the model and in each layer."""
    groups: dict[str, list[Figures]] = {f"health/{link}-link": [figures] for link, figures in health.links.items()}
    for module, tensors in health.layers.items():
        for tensor, figures in tensors.items():
            groups.setdefault(f"health/{tensor}", []).append(figures)
            groups.setdefault(f"health-by-layer/{layer_of(module)}/{tensor}", []).append(figures)
    return {f"{tag}/{name}": value for tag, group in groups.items() for name, value in asdict(worst(group)).items()}


def advice(part: str, recipe: Recipe) -> str:
    """The flags that would help one of `TENSORS` or `LINKS`, among those that the run lacks and would accept."""
    in_fp4 = recipe.fp4 != "off"
    # "auto" already has block scales on every device that can multiply them.
    one_scale = recipe.scaling in ("tensorwise", "delayed", "guarded") and not in_fp4
    blocks = {"--fp8-recipe blockwise gives outliers their own scales": one_scale}
    vectors = {"--fp4-scaling vector gives outliers their own scales": recipe.fp4_scaling == "tensor"}
    headroom = {"a larger --fp8-margin adds headroom to delayed scales": recipe.scaling == "delayed"}
    wider = recipe.product == "e4m3" and recipe.scaling != "mxfp8" and not in_fp4
    helpful = {
        "input": blocks | vectors | headroom,
        "weight": blocks | vectors,
        "output_grad": {"--fp8-format hybrid has more range": wider} | blocks | headroom,
        "weight_grad": {
            "--main-grads-dtype bf16 sums with less noise": recipe.grad in ("auto", "e4m3"),
            "--main-grads-dtype fp32 sums with less noise": recipe.grad == "bf16",
        },
        "gradients": {
            "--fp8-grad-reduce all-to-all cannot saturate": recipe.grad_reduce == "autoscale",
            "--grad-link-format bf16 is finer": recipe.grad_link == "e4m3",
            "--grad-link-format fp32 does not round": recipe.grad_link == "bf16",
        },
        "weights": {"weights travel as they are stored: see the layers' figures": True},
        "tensor": {"--tp-link-format native does not round": True},
        "sequence": {"--sp-link-format native does not round": True},
        "pipeline": {
            "--pp-link-format e4m3 has more range than int8": recipe.pipeline_link == "int8",
            "--pp-link-format native does not round": True,
        },
        "context": {
            "--cp-link-format e4m3 has more range than int8": recipe.context_link == "int8",
            "--cp-link-format native does not round": True,
        },
        "experts": {"--moe-dispatch-fwd-dtype native, or that of another transfer, does not round": True},
    }[part]
    last_resort = "No flag would round it more finely: compare the loss with that of a run in BF16"
    return "; ".join(text for text, applies in helpful.items() if applies) or last_resort


class HealthWarnings:
    """Says when a kind of tensor or a link crosses a limit, and again only after it has come back."""

    def __init__(self, recipe: Recipe | None = None) -> None:
        self._recipe = recipe or Recipe()
        self._standing: set[tuple[str, str]] = set()

    def lines(self, iteration: int, health: Health) -> list[str]:
        parts = {link: {f"the {link} link": figures} for link, figures in health.links.items()}
        for tensor in TENSORS:
            parts[tensor] = {f"the {WORDS[tensor]} of {m}": t[tensor] for m, t in health.layers.items() if tensor in t}
        lines, standing = [], set()
        for part, places in parts.items():
            for figure in FIGURES:
                bound = limit(part, figure)
                values = {place: getattr(figures, figure) for place, figures in places.items()}
                beyond = {
                    p: badness(figure, v) for p, v in values.items() if badness(figure, v) > badness(figure, bound)
                }
                if beyond:
                    standing.add((part, figure))
                if beyond and (part, figure) not in self._standing:
                    place = max(beyond, key=beyond.__getitem__)
                    others = f", the worst of {len(beyond)}" if len(beyond) > 1 else ""
                    finding = f"{place}{others and others + ','} {_finding(figure, values[place], bound)}"
                    lines.append(f" Warning at iteration {iteration}: {finding}. {advice(part, self._recipe)}.")
        self._standing = standing
        return lines


def _finding(figure: str, value: float, bound: float) -> str:
    if figure == "snr_db":
        return f"has a signal-to-noise ratio of {value:.1f} dB, below {bound:g} dB"
    fate = "rounded to zero" if figure == "underflow" else "clipped"
    return f"has {100 * value:.3g}% of its values {fate}, above {100 * bound:g}%"


def origin_text(origin: Origin) -> str:
    """Such as "the input of decoder.layers.0.mlp.linear_fc2, on rank 3 (node7)"."""
    if not origin.ranks:
        return origin.tensor
    first, *others = origin.ranks[:_MOST_RANKS_NAMED]
    ranks = ", ".join([f"{first} ({origin.host})", *map(str, others)])
    more = len(origin.ranks) - _MOST_RANKS_NAMED
    return f"{origin.tensor}, on rank{'s' if others else ''} {ranks}{f' and {more} more' if more > 0 else ''}"
