"""What stands in a layer in place of its MLP: the router, the experts, and the shared expert."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8.distributed.channel import Channel
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.experts.routed import Experts
from megatron.fp8lm.model.experts.router import Router
from megatron.fp8lm.model.modules import MLP
from megatron.fp8lm.model.parameters import Declared, Partition
from megatron.fp8lm.parallel.expert_parallel import all_rows, own_rows


class SharedExperts(MLP):
    """An ordinary MLP, divided among the tensor-parallel ranks, that every token passes."""

    def __init__(self, context: Context, fp8: bool) -> None:
        model = context.model
        assert model.moe_shared_expert_intermediate_size is not None
        narrower = replace(model, ffn_hidden_size=model.moe_shared_expert_intermediate_size)
        super().__init__(replace(context, model=narrower), fp8)
        self.gate_weight: Any = None
        if model.moe_shared_expert_gate:
            row = Partition((1, model.hidden_size))
            self.gate_weight = Declared(row, std=model.init_method_std, summed_over="sequence")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        return y if self.gate_weight is None else y * F.linear(x, self.gate_weight).sigmoid()


class MixtureOfExperts(nn.Module):
    """`layer_number` counts from 1 in the whole model. Its layer sets `padding` to the `Packing`'s before a pass."""

    def __init__(self, context: Context, layer_number: int, fp8: bool) -> None:
        super().__init__()
        self.context = context
        self.router = Router(context, layer_number)
        self.experts = Experts(context, fp8=fp8)
        shared = context.model.moe_shared_expert_intermediate_size is not None
        self.shared_experts = SharedExperts(context, fp8=fp8) if shared else None
        self.padding: torch.Tensor | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        context, padding = self.context, self.padding
        if padding is not None and context.sequence_parallel:
            padding = padding.chunk(context.tp_size)[context.channel.link.rank]
        if context.recompute_experts and torch.is_grad_enabled():
            return checkpoint(self._mix, x, padding, use_reentrant=True)
        return self._mix(x, padding)

    def _mix(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        y = self._routed(x.flatten(0, 1), *self.router(x, padding)).view(x.shape)
        return y if self.shared_experts is None else y + self.shared_experts(x)

    def _routed(self, tokens: torch.Tensor, choices: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        context = self.context
        if context.sequence_parallel or context.tp_size == 1:
            return self.experts(tokens, choices, gates)
        # Every tensor-parallel rank has all tokens, and each must reach its experts once.
        channel, exact = context.channel, Channel(context.channel.link, None)
        own = self.experts(own_rows(tokens, channel), own_rows(choices, exact, -1), own_rows(gates, exact))
        return all_rows(own, channel, len(tokens))
