"""The transformer layer that megatron-core's block is built from, and the base of a user's own (--spec).

`Layer.plain` is the definition. `fused` computes the same with fewer kernels, for each half that it can serve.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import nn

from megatron.fp8lm.model.attention import Rotary
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.experts.mixture import MixtureOfExperts
from megatron.fp8lm.model.fused import AfterAttention, BeforeAttention, FeedForward, Half, halves_of, is_pre_norm
from megatron.fp8lm.model.modules import MLP, Activation, CoreAttention, ParallelLinear, ResidualDropout, SelfAttention
from megatron.fp8lm.model.norm import Norm, no_norm
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.parameters import Declared, Partition

# All that a user's layer is made from.
__all__ = [
    "MLP",
    "Activation",
    "Context",
    "CoreAttention",
    "Declared",
    "Layer",
    "MixtureOfExperts",
    "Norm",
    "Packing",
    "ParallelLinear",
    "Partition",
    "ResidualDropout",
    "Rotary",
    "SelfAttention",
]


class Layer(nn.Module, BaseTransformerLayer):
    """A transformer layer. `layer_number` counts from 1 within its chunk, and `offset` layers come before the chunk.

    A subclass replaces modules after calling `__init__`, or overrides `plain`. It builds them from `self.context`
    and `self.rotary`, which have this layer's window and RoPE tables.
    """

    def __init__(
        self, context: Context, rotary: Rotary | None, offset: int, config: Any, layer_number: int, **unused: Any
    ) -> None:
        super().__init__()
        self.layer_number = context.model.every_layer_like or offset + layer_number  # in the whole model
        if (window := context.model.window_of(self.layer_number)) is not None:
            context = replace(context, window=window)
            rotary = rotary and (rotary.windowed or rotary)
        self.context = context
        self.rotary = rotary
        self.config = config
        self.fp8 = self.layer_number - 1 in context.fp8_layers
        self.saves_fp8 = self.fp8 and context.saves_fp8
        self.input_layernorm = self._norm("pre")
        self.self_attention = SelfAttention(context, rotary, fp8=self.fp8)
        self.post_attention_layernorm = self._norm("post")
        self.pre_mlp_layernorm = self._norm("pre")
        self.mlp: nn.Module
        if context.model.has_experts(self.layer_number):
            self.mlp = MixtureOfExperts(context, self.layer_number, fp8=self.fp8)
        else:
            self.mlp = MLP(context, fp8=self.fp8)
        self.post_mlp_layernorm = self._norm("post")
        self.dropout = ResidualDropout(context)

    def _norm(self, place: str) -> Any:
        model = self.context.model
        return Norm(model, saves_fp8=self.saves_fp8) if model.norm_placement in (place, "both") else no_norm

    def plain(self, x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        x = x + self.dropout(self.post_attention_layernorm(self.self_attention(self.input_layernorm(x), packing)))
        return x + self.dropout(self.post_mlp_layernorm(self.mlp(self.pre_mlp_layernorm(x))))

    @functools.cached_property
    def halves(self) -> tuple[Half, Half]:
        """What the fused path can do before attention, and after it."""
        if not self.context.model.layer_fusion:
            return (Half(obstacle="--no-layer-fusion"),) * 2
        if type(self).plain is not Layer.plain:
            return (Half(obstacle=f"{type(self).__name__} has its own form"),) * 2
        before, after = halves_of(self)
        return before, Half(obstacle="experts") if isinstance(self.mlp, MixtureOfExperts) else after

    @functools.cached_property
    def _mixtures(self) -> list[MixtureOfExperts]:
        return [module for module in self.modules() if isinstance(module, MixtureOfExperts)]

    def forward(
        self, hidden_states: torch.Tensor, packed_seq_params: Packing | None = None, **unused: Any
    ) -> tuple[torch.Tensor, None]:
        """The block also passes a mask and rotary tables, which are always None, and expects a context back."""
        x, packing = hidden_states, packed_seq_params
        for mixture in self._mixtures:  # told here, so that a subclass's `plain` need not pass it on
            mixture.padding = None if packing is None else packing.padding
        first, second = self.halves
        before, after = first.parameters(), second.parameters()
        if before is None and after is None:
            return self.plain(x, packing), None
        attention, training = self.self_attention, torch.is_grad_enabled()
        if before is None:
            attended = attention.attend(self.input_layernorm(x), packing)
        else:
            x, *heads = BeforeAttention.apply(self, training, x, *before)
            attended = attention.core_attention(*heads, packing)
        if after is not None and is_pre_norm(self):
            return AfterAttention.apply(self, training, x, attended, *after), None
        x = x + self.dropout(self.post_attention_layernorm(attention.linear_proj(attended)))
        y = self.mlp(self.pre_mlp_layernorm(x)) if after is None else FeedForward.apply(self, training, x, *after)
        return x + self.dropout(self.post_mlp_layernorm(y)), None
