"""Transformers' mixtures of experts, whose weights are stacked in two 3-D parameters a layer.

A module is recognised by the decorator that Transformers gives all of them, `use_experts_implementation`. That fixes
what its forward pass computes, and leaves the layout in attributes. Transformers is not imported.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from fp8 import _torch_private as private
from fp8 import hardware
from fp8.experts import ExpertLinear, ExpertSteps, grouped_obstacle, routed_experts
from fp8.linear.gemms import Product
from fp8.parameter.tensors import Weight

_DECORATOR_MODULE = "transformers.integrations.moe"


def _is_from_decorator(function: object) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == _DECORATOR_MODULE


def is_experts(module: nn.Module) -> bool:
    return _is_from_decorator(type(module).forward)


def weight_names(module: nn.Module) -> tuple[str, str]:
    """Of fc1 and fc2. Their biases, if any, have "_bias" after that."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def obstacle(module: nn.Module, parent: nn.Module) -> str | None:
    """Why these experts cannot be converted, to follow "the weights"."""
    names = weight_names(module)
    own = dict(module.named_parameters())
    if type(parent).__module__.startswith("peft."):
        return "belong to experts that PEFT adapts"
    if "forward" in module.__dict__:
        return "belong to experts with their own forward"
    if getattr(module, "has_post_expert_norm", False):
        return "belong to experts with a norm on each one's output"
    if own.keys() - {*names, *(f"{name}_bias" for name in names)} or any(name not in own for name in names):
        return "belong to experts with parameters other than two weights and their biases"
    return None


def expert_layers(model: nn.Module, kept: Collection[nn.Module]) -> dict[str, nn.Module]:
    """The stacks of experts that can be converted, and are not `kept` out."""
    return {
        name: module
        for name, module in model.named_modules()
        if is_experts(module)
        and module not in kept
        and obstacle(module, model.get_submodule(name.rpartition(".")[0])) is None
    }


def routers(model: nn.Module) -> set[nn.Module]:
    """The routers that are linear layers. Most are modules of their own kind, which nothing converts."""
    found: set[nn.Module] = set()
    for block in model.modules():
        counts = {getattr(child, "num_experts", None) for child in block.children() if is_experts(child)}
        children = (child for name, child in block.named_children() if name in ("gate", "router"))
        layers = (layer for child in children for layer in child.modules() if isinstance(layer, nn.Linear))
        found.update(layer for layer in layers if layer.out_features in counts)
    return found


class ExpertsForward:
    """Stands in for the `forward` of a stack of experts. A compiler leaves it out of its graph."""

    def __init__(self, module: Any, products: Sequence[Product], *, compact: bool) -> None:
        self.module = module
        self.compact = compact
        transposed = getattr(module, "is_transposed", False)
        self.layers = [
            ExpertLinear(product, weight.shape[2 if transposed else 1], transposed=transposed)
            for product, weight in zip(products, self.weights(), strict=True)
        ]

    def weights(self) -> list[torch.Tensor]:
        return [getattr(self.module, name) for name in weight_names(self.module)]

    def why_a_loop(self, dtype: torch.dtype) -> str | None:
        """None if GEMMs in this dtype are grouped."""
        weights = self.weights()
        shapes = [(weight.shape[1], weight.shape[1], weight.shape[2]) for weight in weights]
        return grouped_obstacle(self.layers[0].product, dtype, weights[0].device, len(weights[0]), shapes)

    def notices(self) -> list[str]:
        weight = self.weights()[0]
        reason = self.why_a_loop(weight.dtype) if hardware.is_gpu(weight.device) else None
        return (
            [] if reason is None else [f"experts are multiplied one after another, after a wait for the GPU: {reason}"]
        )

    def _activation(self) -> Any:
        module = self.module
        if not getattr(module, "has_gate", True):
            return module.act_fn
        gate = module._apply_gate
        is_silu = type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
        return "swiglu" if is_silu and _is_from_decorator(gate) else gate

    @private.disable_dynamo
    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        module = self.module
        kind = hidden_states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden_states.dtype
        # Evaluation goes past the step's cached copy of a plain weight, as a linear layer's does.
        cached = module.training or torch.is_grad_enabled()
        first, second = (w if cached or isinstance(w, Weight) else w.detach() for w in self.weights())
        biases = (getattr(module, f"{name}_bias", None) for name in weight_names(module))
        grouped = self.why_a_loop(dtype) is None
        fc1, fc2 = self.layers
        steps = ExpertSteps(len(first), fc1, fc2, self._activation(), compact=self.compact, grouped=grouped)
        y = routed_experts(hidden_states.to(dtype), top_k_index, top_k_weights, first, second, steps, *biases)
        return y.to(hidden_states.dtype)
