"""A layer's routed experts. A rank's matrices lie one below the other in one parameter for fc1 and one for fc2, so the
work of the optimizer and of the host does not grow with their number."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from fp8 import hardware
from fp8.experts import ExpertLinear, ExpertLinks, ExpertSteps, grouped_obstacle, routed_experts
from fp8.experts.forecast import Forecast
from fp8.linear.gemms import product_for
from fp8.parameter.state import Kind
from fp8.probes import LinearProbe
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.norm import activation_for
from megatron.fp8lm.model.parameters import Declared


class StackedLinear(nn.Module):
    """One linear layer of each expert. `shape` is one expert's, which its shards divide along `shard_axis`."""

    def __init__(self, context: Context, shape: tuple[int, int], shard_axis: int, fp8: bool, parts: int = 1) -> None:
        super().__init__()
        model = context.model
        assert model.num_experts is not None
        role: Kind = "linear" if fp8 else "other"
        std = model.init_method_std / (math.sqrt(2 * model.num_layers) if shard_axis else 1)
        self.partition = context.expert_parallel.partition(model.num_experts, shape, shard_axis, parts)
        self.weight: Any = Declared(self.partition, role, std)
        self.bias: Any = None
        if model.add_bias_linear:
            self.bias = Declared(context.expert_parallel.partition(model.num_experts, shape[:1], 0, parts))
        self.product = product_for(context.recipe, context.device, fp8=fp8)
        self.probe: LinearProbe | None = None

    def gemms(self) -> ExpertLinear:
        return ExpertLinear(self.product, outputs=self.partition.height, probe=self.probe)


class Experts(nn.Module):
    def __init__(self, context: Context, fp8: bool) -> None:
        super().__init__()
        model, recipe, link = context.model, context.recipe, context.expert_parallel.link
        assert model.moe_ffn_hidden_size is not None
        self.context = context
        hidden, inner, parts = model.hidden_size, model.moe_ffn_hidden_size, 2 if model.gated else 1
        self.linear_fc1 = StackedLinear(context, (parts * inner, hidden), 0, fp8=fp8, parts=parts)
        self.linear_fc2 = StackedLinear(context, (hidden, inner), 1, fp8=fp8)
        self.held = self.linear_fc1.partition.local_experts
        self.saves_fp8 = fp8 and context.saves_fp8
        self.links = None
        if link is not None:
            self.links = ExpertLinks(
                link,
                dispatch=recipe.dispatch_fwd_link,
                combine=recipe.combine_fwd_link,
                combine_grad=recipe.combine_bwd_link,
                dispatch_grad=recipe.dispatch_bwd_link,
            )
        self.forecast: Forecast | None = None  # a planner sets its own
        self.obstacle: str | None = None
        self.choose_gemms(context.device)

    def choose_gemms(self, target: hardware.Target) -> None:
        """One grouped call a GEMM if `target` has one, and else a loop, whose reason is then in `obstacle`."""
        partitions = self.linear_fc1.partition, self.linear_fc2.partition
        shapes = [(each.height, each.padded_height, each.local_shape[1]) for each in partitions]
        self.obstacle = grouped_obstacle(self.linear_fc1.product, self.context.dtype, target, len(self.held), shapes)

    def forward(self, tokens: torch.Tensor, choices: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """Each token's experts' outputs, weighed by its gates and summed. Collective over the experts' link."""
        fc1, fc2, model = self.linear_fc1, self.linear_fc2, self.context.model
        steps = ExpertSteps(
            experts=len(self.held),
            fc1=fc1.gemms(),
            fc2=fc2.gemms(),
            activation=activation_for(model),
            compact=self.saves_fp8,
            grouped=self.obstacle is None,
            links=self.links,
            sums_in_place=True,
            forecast=self.forecast,
        )
        choices, gates = self.context.expert_parallel.to_shards(choices, gates, fc1.partition.experts)
        return routed_experts(tokens, choices, gates, fc1.weight, fc2.weight, steps, fc1.bias, fc2.bias)
