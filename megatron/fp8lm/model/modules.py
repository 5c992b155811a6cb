"""The parts of a transformer layer, in plain form: each has a `forward`, and autograd finds its gradient.

Activations are [sequence, batch, hidden]. Under sequence parallelism the residual stream holds this rank's positions
only; a column-parallel linear gathers all of them, and a row-parallel one scatters them again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8.kernels import producers
from fp8.kernels.arguments import GATED, Dropout, Rotation
from fp8.linear.activations import compact
from fp8.linear.function import linear
from fp8.linear.fused_casts import Recast
from fp8.linear.gemms import product_for
from fp8.parameter.state import Kind
from fp8.probes import LinearProbe
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.attention import Rotary, attend, attend_packed, rotate
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.norm import activation_for, by_token, qk_norm
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.parameters import Declared, Partition
from megatron.fp8lm.model.span_attention import attend_spans
from megatron.fp8lm.parallel.context_parallel import AllGather

Heads = tuple[torch.Tensor, ...]  # queries, keys and values, each [sequence, batch, heads, channels]


class ParallelLinear(nn.Module):
    """A linear layer whose whole weight has `shape`, [outputs, inputs], with its GEMMs in the run's format if `fp8`.

    A "column" layer divides its outputs among the tensor-parallel ranks, in each of `parts` equal sections, and a "row"
    layer its inputs. A "replicated" one is whole on every rank, and reads the residual stream.
    """

    def __init__(
        self,
        context: Context,
        kind: Literal["column", "row", "replicated"],
        shape: tuple[int, int],
        bias: bool,
        fp8: bool,
        parts: int = 1,
    ) -> None:
        super().__init__()
        if kind not in ("column", "row", "replicated"):
            raise UserError(f'a ParallelLinear is "column", "row" or "replicated", and not {kind!r}')
        model = context.model
        role: Kind = "linear" if fp8 else "other"
        # Row layers write to the residual stream, so they start smaller in a deeper model.
        std = model.init_method_std / (math.sqrt(2 * model.num_layers) if kind == "row" else 1)
        if kind == "replicated":
            self.weight: Any = Declared(Partition(shape), role, std, summed_over="sequence")
        else:
            self.weight = Declared(context.partition(shape, 0 if kind == "column" else 1, parts=parts), role, std)
        self.bias: Any = None
        if bias and kind == "column":
            self.bias = Declared(context.partition(shape[:1], 0, parts=parts))
        elif bias:
            self.bias = Declared(Partition(shape[:1]), summed_over="sequence")
        self.dtype = context.dtype
        self.split = None if kind == "replicated" else context.split(kind)
        across = context.channel.link if kind == "row" and self.split is not None else None
        self.product = product_for(context.recipe, context.device, fp8=fp8, across=across)
        self.probe: LinearProbe | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias, self.product, split=self.split, probe=self.probe)


class CoreAttention(nn.Module):
    """Causal softmax attention over this rank's heads. Returns their outputs side by side."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.window = context.window
        self.scale = context.model.softmax_scale
        self.watch_logits: Callable[..., None] | None = None  # during a step that measures them

    def extra_repr(self) -> str:
        return "" if self.window is None else f"window={self.window}"

    def _attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        backend = self.context.model.attention_backend
        dropout = self.context.model.attention_dropout if self.training else 0.0
        shard = self.context.context_parallel
        if self.watch_logits is not None:
            spans = shard.spans if isinstance(shard, AllGather) else None
            self.watch_logits(q, k, spans=spans, packing=packing, window=self.window, scale=self.scale)
        with self.context.own_randomness(wanted=dropout > 0):
            if isinstance(shard, AllGather):
                return attend_spans(
                    q, k, v, shard.spans, dropout, backend, packing, window=self.window, scale=self.scale
                )
            if packing is not None:
                return attend_packed(q, k, v, dropout, backend, packing, window=self.window, scale=self.scale)
            return attend(
                q, k, v, dropout, backend, shapes_vary=not self.training, window=self.window, scale=self.scale
            )

    def _attend_saving(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing | None
    ) -> torch.Tensor:
        if self.context.recompute_attention and torch.is_grad_enabled():
            return checkpoint(self._attend, q, k, v, packing, use_reentrant=False)
        return self._attend(q, k, v, packing)

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        if (shard := self.context.context_parallel) is None:
            return self._attend_saving(q, k, v, packing)
        return shard.attend(functools.partial(self._attend_saving, packing=packing), q, k, v)


def _or_core_attention(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Keeps the released call `attention(q, k, v, packing)`, which is now `core_attention`'s."""

    def either(self: SelfAttention, q: torch.Tensor, k: Any = ..., v: Any = None, packing: Any = ...) -> torch.Tensor:
        if v is None:  # `packing` has no default: a layer that forgot it would lose its document masks
            return forward(self, q, *(given for given in (k, packing) if given is not ...))
        return self.core_attention(q, k, v, None if packing is ... else packing)

    return either


class SelfAttention(nn.Module):
    """Rows of the QKV weight go group by group, as in megatron-core: a group's queries, its key, its value."""

    def __init__(self, context: Context, rotary: Rotary | None, fp8: bool) -> None:
        super().__init__()
        self.context = context
        self.tables = (None, None) if rotary is None else (rotary.cos, rotary.sin)
        model = context.model
        rows = (model.num_attention_heads + 2 * model.num_query_groups) * model.kv_channels
        qkv_bias = model.add_bias_linear or model.add_qkv_bias
        self.linear_qkv = ParallelLinear(context, "column", (rows, model.hidden_size), bias=qkv_bias, fp8=fp8)
        self.q_layernorm: Any = qk_norm(context, model.num_attention_heads, saves_fp8=fp8 and context.saves_fp8)
        self.k_layernorm: Any = qk_norm(context, model.num_query_groups, saves_fp8=fp8 and context.saves_fp8)
        self.core_attention = CoreAttention(context)
        shape = model.hidden_size, model.num_attention_heads * model.kv_channels
        self.linear_proj = ParallelLinear(context, "row", shape, bias=model.add_bias_linear, fp8=fp8)

    @_or_core_attention
    def forward(self, x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        return self.linear_proj(self.attend(x, packing))

    def attend(self, x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        """The outputs of this rank's heads, side by side, for all positions."""
        q, k, v = self.project(x)
        return self.core_attention(rotate(q, *self.tables), rotate(k, *self.tables), v, packing)

    def project(self, x: torch.Tensor) -> Heads:
        """This rank's queries, keys and values, after any QK-norm and before RoPE."""
        model = self.context.model
        queries = model.num_attention_heads // model.num_query_groups
        grouped = self.linear_qkv(x).unflatten(2, (-1, queries + 2, model.kv_channels))
        q, k, v = (part.flatten(2, 3).contiguous() for part in grouped.split([queries, 1, 1], 3))
        return self.q_layernorm(self.norm_rows(q)).view(q.shape), self.k_layernorm(self.norm_rows(k)).view(k.shape), v

    def norm_rows(self, heads: torch.Tensor) -> torch.Tensor:
        """With a last dimension that QK-norm takes as one: a head, or all of this rank's."""
        return heads.flatten(2) if self.context.model.qk_layernorm_across_heads else heads

    def unpack(self, packed: torch.Tensor, batch: int, *, split_only: bool = False) -> Heads:
        """For the fused path: `project`'s split and RoPE in one kernel. The heads may lie in `packed`, QKV's output.

        With `split_only` nothing turns, and each of the three is contiguous.
        """
        model = self.context.model
        queries = model.num_attention_heads // model.num_query_groups
        grouped = packed.view(len(packed) // batch, batch, -1, queries + 2, model.kv_channels)
        if queries == 1 and not split_only:  # attention reads the heads where they lie
            q, k, v = (grouped.select(3, slot) for slot in range(3))
            if self.tables[0] is not None:
                producers.rotate(packed, Rotation(q, k, None, *self.tables))
            return q, k, v
        positions, _, groups = grouped.shape[:3]
        q, k, v = (packed.new_empty(positions, batch, n * groups, model.kv_channels) for n in (queries, 1, 1))
        producers.rotate(packed, Rotation(q, k, v) if split_only else Rotation(q, k, v, *self.tables))
        return q, k, v


class Activation(nn.Module):
    """The MLP's nonlinearity. With `saves_fp8`, its input is kept in E4M3 for the backward pass."""

    def __init__(self, kind: str, *, saves_fp8: bool) -> None:
        super().__init__()
        self.kind, self.saves_fp8 = kind, saves_fp8

    def function(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind in GATED:
            gate, up = x.chunk(2, -1)
            return (F.silu(gate) if self.kind == "swiglu" else F.gelu(gate, approximate="tanh")) * up
        if self.kind == "squared_relu":
            return F.relu(x).square()
        return F.gelu(x, approximate="tanh" if self.kind == "gelu_tanh" else "none")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return compact(self.function, x)[0] if self.saves_fp8 else self.function(x)


class MLP(nn.Module):
    def __init__(self, context: Context, fp8: bool) -> None:
        super().__init__()
        model = context.model
        hidden, inner, bias = model.hidden_size, model.ffn_hidden_size, model.add_bias_linear
        parts = 2 if model.gated else 1  # gate and up
        self.activation = activation_for(model)
        self.linear_fc1 = ParallelLinear(context, "column", (parts * inner, hidden), bias=bias, fp8=fp8, parts=parts)
        self.activation_func = Activation(self.activation, saves_fp8=fp8 and context.saves_fp8)
        self.linear_fc2 = ParallelLinear(context, "row", (hidden, inner), bias=bias, fp8=fp8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear_fc2(self.activation_func(self.linear_fc1(x)))


class _Dropped(torch.autograd.Function):
    """The mask is a hash of its key, so the backward pass makes it again and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        ctx.dropout = dropout
        return Recast(by_token(x), dropout).plain().view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Dropped.apply(grad, ctx.dropout), None


class ResidualDropout(nn.Module):
    """--hidden-dropout of what is added to the residual stream, with the masks that the fused path draws."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dropout = self.context.residual_dropout(x.shape[0] * x.shape[1], training=self.training)
        return x if dropout is None else _Dropped.apply(x, dropout)
