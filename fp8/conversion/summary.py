"""What precision is really in use, and which matrices FP8 GEMMs do not reach, and why.

Both are read from the converted objects, and not from the recipe that was asked for.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.utils import parametrize

from fp8 import _torch_private as private
from fp8 import hardware, kernels
from fp8.conversion import experts
from fp8.conversion.experts import ExpertsForward
from fp8.conversion.modules import LinearForward, is_transposed_linear, parameter_kinds, stand_in
from fp8.formats import INT8
from fp8.fp4.gemms import Fp4Product
from fp8.linear.gemms import Fp8Product, Product
from fp8.parameter.moments import holds_root
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight
from fp8.qtensor import QTensor

LARGE_SHARE = 0.2
_NAMES_SHOWN = 3


@dataclass
class LeftOut:
    """Counts of matrix elements: in all, and of those out of reach by reason and by name."""

    total: int = 0
    reasons: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def share(self) -> float:
        return sum(names.total() for names in self.reasons.values()) / max(self.total, 1)

    def lines(self) -> list[str]:
        """One for each reason, the weightiest first."""
        lines = []
        for reason, names in sorted(self.reasons.items(), key=lambda item: -item[1].total()):
            shown = ", ".join(name for name, _ in names.most_common(_NAMES_SHOWN))
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            share = names.total() / self.total
            lines.append(f"{f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the weights {reason} ({shown}{more})")
        return lines


def _reason(module: nn.Module, parent: nn.Module, parameter: nn.Parameter) -> str | None:
    """Why a matrix of this module would not be converted. None for an ordinary linear layer's."""
    if isinstance(module, nn.MultiheadAttention) or isinstance(parent, nn.MultiheadAttention):
        return "belong to nn.MultiheadAttention, which multiplies them itself"
    if isinstance(module, parametrize.ParametrizationList):
        return "are parametrised"
    if isinstance(module, private.ConvNd):
        return "belong to convolutions"
    if experts.is_experts(module):
        return experts.obstacle(module, parent)
    if parameter.dim() > 2:
        return "are parameters of three or more dimensions, other than those of Transformers' experts"
    if not (isinstance(module, nn.Linear) or is_transposed_linear(module)):
        return "belong to no nn.Linear"
    if private.own_parameters(module).get("weight") is not parameter:
        return "are not their layer's own weight, as under pruning or weight_norm"
    if "forward" in module.__dict__ or (
        isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
    ):
        return "belong to linear layers with their own forward"
    return None


def left_out(model: nn.Module, layers: Collection[nn.Module], kept: Collection[nn.Module]) -> LeftOut:
    """`layers` are those that are converted. The modules in `kept` were excluded on purpose, and are not counted."""
    kinds = parameter_kinds(model, layers, ())
    found = LeftOut()
    for name, parameter in model.named_parameters():
        path = name.split(".")
        module, parent = (model.get_submodule(".".join(path[:-up])) for up in (1, 2))
        looked_up = isinstance(module, nn.Embedding | nn.EmbeddingBag) or kinds[id(parameter)] == "embedding"
        if parameter.dim() < 2 or looked_up or module in kept:
            continue
        found.total += parameter.numel()
        converted = kinds[id(parameter)] in ("linear", "experts")
        if not converted and parameter.numel() and (reason := _reason(module, parent, parameter)):
            found.reasons[reason][re.sub(r"(?<![^.])\d+(?![^.])", "*", name)] += parameter.numel()
    return found


def notices(model: nn.Module, layers: Collection[nn.Module], kept: Collection[nn.Module]) -> list[str]:
    """A warning, if a large share is out of reach."""
    found = left_out(model, layers, kept)
    if found.share < LARGE_SHARE:
        return []
    return [
        f"{found.share:.0%} of the model's weights, embeddings aside, stay out of FP8 and are stored and multiplied in "
        f"the model's dtype: {'; '.join(found.lines())}. To accept that without a warning, exclude their modules"
    ]


def _stored(matrix: QTensor) -> str:
    return matrix.format.name if matrix.scale is None else f"{matrix.format.name}/{matrix.block.value}"


def _state(parameter: torch.Tensor) -> str:
    weight = _stored(parameter.stored) if isinstance(parameter, Weight) else str(parameter.dtype).removeprefix("torch.")
    slot = slot_of(parameter)
    if slot is None:
        return f"weight {weight}, no training state"
    master = "the weight" if slot.master is None else _stored(slot.master)
    if slot.master is not None and slot.master.format is INT8:
        master = "the weight + int8 residual"
    labels = {"exp_avg": "m"}
    if "exp_avg_sq" in slot.moments:
        labels["exp_avg_sq"] = "sqrt(v)" if holds_root(slot.exp_avg_sq) else "v"
    moments = "".join(f", {labels.get(name, name)} {_stored(moment)}" for name, moment in slot.moments.items())
    return f"weight {weight}, gradient {_stored(slot.grad.matrix)}, master {master}{moments}"


def describe_state(parameters: Iterable[torch.Tensor]) -> str:
    """The formats of some parameters' state: one line for each combination, with its number of parameters."""
    counts: Counter[str] = Counter()
    for parameter in parameters:
        counts[_state(parameter)] += parameter.numel()
    return "\n".join(f"{formats} ({count:,} parameters)" for formats, count in counts.most_common())


def describe_product(product: Product, device: torch.device) -> str:
    if isinstance(product, Fp4Product):
        return f"e2m1, {product.recipe.fp4}: {product.describe()}; {product.route.describe(device)}"
    if not isinstance(product, Fp8Product):
        return "the model's dtype"
    recipe = product.recipe
    formats = "e4m3, with e5m2 output gradients" if recipe.product == "hybrid" else "e4m3"
    wgrad = "" if recipe.fp8_wgrad else ", weight gradients in the model's dtype"
    return f"{formats}, {recipe.scaling_name}{wgrad}; {hardware.describe_products(device)}"


def describe(model: nn.Module) -> str:
    """The GEMMs, state and kernels of a model that has been through `fp8.initialize`."""
    device = next(model.parameters()).device
    products: Counter[str] = Counter()
    for module in model.modules():
        if isinstance(forward := stand_in(module), LinearForward):
            products[describe_product(forward.product, device)] += 1
        elif isinstance(forward, ExpertsForward):
            route = "in a loop" if forward.why_a_loop(forward.weights()[0].dtype) else "grouped"
            products[f"experts, {route}: {describe_product(forward.layers[0].product, device)}"] += 1
        elif isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
            products["the model's dtype"] += 1
    lines = [f"GEMMs: {how} ({count} layers)" for how, count in products.items()]
    layers = [module for module in model.modules() if isinstance(stand_in(module), LinearForward | ExpertsForward)]
    lines += [f"not in FP8: {line}" for line in left_out(model, layers, ()).lines() if layers]
    lines += [f"state: {line}" for line in describe_state(model.parameters()).splitlines()]
    return "\n".join([*lines, f"kernels: {kernels.describe(device)}"])
