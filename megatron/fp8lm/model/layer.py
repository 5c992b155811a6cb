"""The transformer layer that megatron-core's block is built from. Activations are [sequence, batch, hidden]."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8.kernels import producers
from fp8.kernels.arguments import Rotation
from fp8.linear.gemms import product_for
from fp8.probes import LinearProbe
from megatron.fp8lm.model.attention import Rotary, attend, attend_packed
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.fused import AfterAttention, BeforeAttention
from megatron.fp8lm.model.norm import Norm, activation_for
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.parameters import Declared, Partition


class ParallelLinear(nn.Module):
    """A column layer divides its outputs among the tensor-parallel ranks, and a row layer its inputs.

    Like the other parts of a layer it holds parameters and settings, and `halves` runs it.
    """

    def __init__(
        self,
        context: Context,
        kind: Literal["column", "row"],
        shape: tuple[int, int],
        bias: bool,
        fp8: bool,
        parts: int = 1,
    ) -> None:
        super().__init__()
        model, column = context.model, kind == "column"
        # Row layers write to the residual stream, so they start smaller in a deeper model.
        std = model.init_method_std / (1 if column else math.sqrt(2 * model.num_layers))
        partition = context.partition(shape, 0 if column else 1, parts=parts)
        self.weight: Any = Declared(partition, "linear" if fp8 else "other", std)
        outputs = context.partition(shape[:1], 0, parts=parts) if column else Partition(shape[:1])
        self.bias: Any = Declared(outputs) if bias else None
        self.dtype, self.split = context.dtype, context.split(kind)
        across = None if column or self.split is None else context.channel.link
        self.product = product_for(context.recipe, context.device, fp8, across)
        self.probe: LinearProbe | None = None


class SelfAttention(nn.Module):
    """Rows of the QKV weight go group by group, as in megatron-core: a group's queries, its key, its value."""

    def __init__(self, context: Context, rotary: Rotary | None, fp8: bool) -> None:
        super().__init__()
        self.context = context
        self.tables = (None, None) if rotary is None else (rotary.cos, rotary.sin)
        model = context.model
        rows = (model.num_attention_heads + 2 * model.num_query_groups) * model.kv_channels
        qkv_bias = model.add_bias_linear or model.add_qkv_bias
        self.linear_qkv = ParallelLinear(context, "column", (rows, model.hidden_size), qkv_bias, fp8)
        shape = model.hidden_size, model.num_attention_heads * model.kv_channels
        self.linear_proj = ParallelLinear(context, "row", shape, model.add_bias_linear, fp8)

    def unpack(self, packed: torch.Tensor, batch: int) -> tuple[torch.Tensor, ...]:
        """Queries, keys and values, turned by their positions. They may lie in `packed`, the QKV product."""
        model = self.context.model
        queries = model.num_attention_heads // model.num_query_groups
        grouped = packed.view(len(packed) // batch, batch, -1, queries + 2, model.kv_channels)
        if queries == 1:  # attention reads the heads where they lie
            q, k, v = (grouped.select(3, slot) for slot in range(3))
            if self.tables[0] is not None:
                producers.rotate(packed, Rotation(q, k, None, *self.tables))
            return q, k, v
        positions, _, groups = grouped.shape[:3]
        q, k, v = (packed.new_empty(positions, batch, n * groups, model.kv_channels) for n in (queries, 1, 1))
        producers.rotate(packed, Rotation(q, k, v, *self.tables))
        return q, k, v

    def _core(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        model = self.context.model
        dropout = model.attention_dropout if self.training else 0.0
        with self.context.own_randomness(dropout > 0):
            if packing is not None:
                return attend_packed(q, k, v, dropout, model.attention_backend, packing)
            return attend(q, k, v, dropout, model.attention_backend, shapes_vary=not self.training)

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing | None = None
    ) -> torch.Tensor:
        if self.context.recompute_attention and torch.is_grad_enabled():
            return checkpoint(self._core, q, k, v, packing, use_reentrant=False)
        return self._core(q, k, v, packing)


class MLP(nn.Module):
    def __init__(self, context: Context, fp8: bool) -> None:
        super().__init__()
        model, parts = context.model, 2 if context.model.swiglu else 1
        hidden, inner, bias = model.hidden_size, model.ffn_hidden_size, model.add_bias_linear
        self.linear_fc1 = ParallelLinear(context, "column", (parts * inner, hidden), bias, fp8, parts)
        self.linear_fc2 = ParallelLinear(context, "row", (hidden, inner), bias, fp8)
        self.activation = activation_for(model)


class Layer(nn.Module, BaseTransformerLayer):
    """A pre-norm layer. `layer_number` counts from 1 within its chunk, and `offset` layers come before the chunk."""

    def __init__(
        self, context: Context, rotary: Rotary | None, offset: int, config: Any, layer_number: int, **unused: Any
    ) -> None:
        super().__init__()
        self.context, self.config, self.layer_number = context, config, offset + layer_number
        fp8 = self.layer_number - 1 in context.fp8_layers
        self.saves_fp8 = fp8 and context.recipe.activations == "e4m3"
        self.input_layernorm = Norm(context.model)
        self.self_attention = SelfAttention(context, rotary, fp8)
        self.pre_mlp_layernorm = Norm(context.model)
        self.mlp = MLP(context, fp8)

    def forward(
        self, hidden_states: torch.Tensor, packed_seq_params: Packing | None = None, **unused: Any
    ) -> tuple[torch.Tensor, None]:
        """The block also passes a mask and rotary tables, which are always None, and expects a context back."""
        attention, mlp, training = self.self_attention, self.mlp, torch.is_grad_enabled()
        before = _parameters(self.input_layernorm, attention.linear_qkv)
        after = _parameters(attention.linear_proj, self.pre_mlp_layernorm, mlp.linear_fc1, mlp.linear_fc2)
        x, *heads = BeforeAttention.apply(self, training, hidden_states, *before)
        return AfterAttention.apply(self, training, x, attention(*heads, packed_seq_params), *after), None


def _parameters(*modules: Norm | ParallelLinear) -> list[torch.Tensor | None]:
    return [parameter for module in modules for parameter in (module.weight, module.bias)]
