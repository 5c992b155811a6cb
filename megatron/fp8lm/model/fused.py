"""The fused path: a layer's work before its attention and after it, each as one autograd function.

It computes what `Layer.plain` does. Between two GEMMs stands one kernel, which reads the first one's result and writes
the second one's operand in the layouts and the format that it needs. Autograd would put a 16-bit tensor there, so both
passes are written out.

    before   norm | QKV | RoPE
    after    cast | projection | add, norm | fc1 | activation | fc2 | add

QK-norm puts its own kernels between the split of QKV and RoPE. Where norms follow attention and the MLP, they and the
projection run as modules, and `FeedForward` takes the place of the second function.

The residual stream passes through both functions, so that its gradient is added inside the norms' kernels. A half
that has a module of the user's own, or a hook on one of its modules, runs in plain form.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from fp8 import _torch_private as private
from fp8.kernels import producers
from fp8.kernels.arguments import Rotation
from fp8.linear.function import LinearSteps
from fp8.linear.fused_casts import (
    Activated,
    ActivationGradient,
    FusedCast,
    Normalized,
    NormGradient,
    PackedGradient,
    Recast,
    Renormalized,
    activation_inputs,
)
from fp8.linear.saving import restore, save
from fp8.parameter.main_grad import add_to_running_sum
from megatron.fp8lm.model.modules import MLP, Activation, ParallelLinear, ResidualDropout, SelfAttention
from megatron.fp8lm.model.norm import Norm, by_token, no_norm, statistics_for

Grads = tuple[torch.Tensor | None, ...]


@dataclass(frozen=True)
class Half:
    """The modules whose weights and biases one of the functions takes, or the `obstacle` to fusing them."""

    holders: tuple[nn.Module | None, ...] = ()  # None for a norm that the layer lacks
    hooks: tuple[dict[int, Any], ...] = ()  # the live tables of every module whose `forward` the function replaces
    obstacle: str | None = None

    def parameters(self) -> list[torch.Tensor | None] | None:
        """The function's arguments, or None if this half must run in plain form."""
        if self.obstacle is not None or any(self.hooks):
            return None
        found: list[Any] = []
        for module in self.holders:  # no comprehension, as the host pays for each call in every layer
            found += (None, None) if module is None else (module.weight, module.bias)
        return found

    def describe(self) -> str:
        obstacle = self.obstacle or ("a module has a hook" if any(self.hooks) else None)
        return "fused" if obstacle is None else f"plain ({obstacle})"


def _half(layer: nn.Module, replaced: dict[str, tuple[type, str]], holders: str) -> Half:
    """`replaced` has, by its path, each module's stock class and the methods that the function stands in for."""
    modules = {}
    for path, (stock, methods) in replaced.items():
        if (module := attrgetter(path)(layer)) is no_norm:
            continue
        modules[path] = module
        for method in methods.split():
            if getattr(getattr(module, method, None), "__func__", None) is not getattr(stock, method):
                return Half(obstacle=f"{path} has its own {method}")
    hooks = tuple(table for module in modules.values() for table in private.call_hooks(module))
    return Half(tuple(modules.get(path) for path in holders.split()), hooks)


def is_pre_norm(layer: Any) -> bool:
    """Whether `AfterAttention` has the layer's form, with one norm, before the MLP."""
    after = layer.post_attention_layernorm, layer.post_mlp_layernorm
    return layer.pre_mlp_layernorm is not no_norm and all(norm is no_norm for norm in after)


def halves_of(layer: nn.Module) -> tuple[Half, Half]:
    """For a layer whose two residual lines are `Layer.plain`'s."""
    before = {
        "self_attention": (SelfAttention, "forward attend project"),
        "input_layernorm": (Norm, "forward"),
        "self_attention.linear_qkv": (ParallelLinear, "forward"),
        "self_attention.q_layernorm": (Norm, "forward"),
        "self_attention.k_layernorm": (Norm, "forward"),
    }
    after = {
        "self_attention": (SelfAttention, "forward"),
        "self_attention.linear_proj": (ParallelLinear, "forward"),
        "dropout": (ResidualDropout, "forward"),
        "pre_mlp_layernorm": (Norm, "forward"),
        "mlp": (MLP, "forward"),
        "mlp.linear_fc1": (ParallelLinear, "forward"),
        "mlp.activation_func": (Activation, "forward function"),
        "mlp.linear_fc2": (ParallelLinear, "forward"),
    }
    qk_norms = "self_attention.q_layernorm self_attention.k_layernorm"
    projection = "self_attention.linear_proj" if is_pre_norm(layer) else ""
    return (
        _half(layer, before, f"input_layernorm self_attention.linear_qkv {qk_norms}"),
        _half(layer, after, f"{projection} pre_mlp_layernorm mlp.linear_fc1 mlp.linear_fc2"),
    )


class _Site:
    """One linear layer in one pass. With `rebuilds`, its input is not kept but produced again for dW."""

    def __init__(
        self, module: ParallelLinear, weight: torch.Tensor, bias: Any, *, training: bool, rebuilds: bool = False
    ) -> None:
        self.steps = LinearSteps(module.product, module.dtype, module.split, probe=module.probe, sums_in_place=True)
        self.training, self.needs_dw = training, training and weight.requires_grad
        self.rebuilds, self.bias, self.has_bias = rebuilds, bias, bias is not None

    def forward(self, x: FusedCast, weight: torch.Tensor, bias: torch.Tensor | None = None) -> tuple[torch.Tensor, Any]:
        y, kept = self.steps.forward(x, weight, bias, keep=self.needs_dw and not self.rebuilds, record=self.training)
        return y, (weight, kept)

    def backward(self, dy: FusedCast, saved: list[Any], again: FusedCast | None = None) -> tuple[torch.Tensor, Any]:
        """dX and dW. It empties `saved`, which frees the input before the rest of the pass."""
        x, weight = saved.pop(), saved.pop()
        if self.rebuilds and again is not None:
            again.scale, x = x, again  # the forward pass's scale spares a search for the amax
        dx, dw = self.steps.backward(
            dy, weight, x if self.needs_dw else None, rebuilt=self.rebuilds, dx_dtype=self.steps.dtype
        )
        assert dx is not None
        return dx, dw


def _take(ctx: Any) -> list[Any]:
    """The saved values. Autograd lets go of them, unless the graph is retained."""
    values = restore(ctx)
    ctx.maybe_clear_saved_tensors()
    return values


def _normed_linear(
    norm: Any, linear: ParallelLinear, x: torch.Tensor, parameters: Sequence[Any], *, training: bool, compact: bool
) -> tuple[_Site, torch.Tensor, Any]:
    """linear(norm(x)), and what the backward pass takes. `parameters` are the two modules' weights and biases."""
    gain, shift, weight, bias = parameters
    tokens = by_token(x)
    site = _Site(linear, weight, bias, training=training, rebuilds=compact and norm is not no_norm)
    if norm is no_norm:
        y, kept = site.forward(Recast(tokens), weight, bias)
        return site, y, (kept, None, ())
    normalized = Normalized(tokens, norm.bound(gain, shift, statistics_for(tokens)), compact=compact)
    y, kept = site.forward(normalized, weight, bias)
    return site, y, (kept, normalized.saved, (gain, shift, normalized.norm.statistics))


def _normed_linear_backward(
    norm: Any, site: _Site, dy: Any, saved: list[Any], residual: torch.Tensor | None
) -> tuple[Any, ...]:
    """The gradient of x, with `residual` added, and those of the `parameters`."""
    kept, x, vectors = saved
    if norm is no_norm:
        dx, dw = site.backward(dy, kept)
        dx = dx if residual is None else dx + residual
        return dx, None, None, dw, add_to_running_sum(site.bias, dy.column_sums())
    bound = norm.bound(*vectors)
    dx, dw = site.backward(dy, kept, Renormalized(x, bound, dy.dtype))
    gradient = NormGradient(dx, x, bound, residual)
    dx = gradient.plain()
    d_gain, d_shift, _ = gradient.vector_grads()
    d_gain, d_shift, db = map(add_to_running_sum, (*vectors[:2], site.bias), (d_gain, d_shift, dy.column_sums()))
    return dx, d_gain, d_shift, dw, db


def _qk_norm(
    attention: Any, norm: Any, heads: torch.Tensor, parameters: Sequence[Any], *, training: bool
) -> tuple[torch.Tensor, Any]:
    """The queries or the keys after their norm and RoPE, and what the backward pass takes."""
    kept = ()
    if norm is not no_norm:
        out, kept = norm.normalize(attention.norm_rows(heads), *parameters, training=training)
        heads = out.view(heads.shape)
    cos, sin = attention.tables
    if cos is not None:
        producers.rotate_heads(by_token(heads.flatten(2)), cos, sin, heads)
    return heads, kept


def _qk_norm_backward(attention: Any, norm: Any, grad: torch.Tensor, kept: list[Any]) -> tuple[Any, ...]:
    """The gradients of `_qk_norm`'s heads, weight and bias."""
    cos, sin = attention.tables
    if cos is not None:
        turned, grad = by_token(grad.flatten(2)), grad.new_empty(grad.shape)
        producers.rotate_heads(turned, cos, -sin, grad)
    if norm is no_norm:
        return grad, None, None
    dx, *vectors = norm.gradients(attention.norm_rows(grad), *kept)
    return dx.view(grad.shape), *map(add_to_running_sum, kept[1:3], vectors)


class BeforeAttention(torch.autograd.Function):
    """Returns x as it came, and queries, keys and values as [sequence, batch, heads, channels].

    `training` is whether a backward pass follows. `gain` and `shift` are the norm's, `weight` and `bias` QKV's, and
    `qk` the weights and biases of the norms of queries and of keys.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: Any, training: bool, x: torch.Tensor, gain: Any, shift: Any, weight: Any, bias: Any, *qk: Any
    ) -> tuple[torch.Tensor, ...]:
        attention, compact = layer.self_attention, training and layer.saves_fp8
        site, packed, kept = _normed_linear(
            layer.input_layernorm,
            attention.linear_qkv,
            x,
            (gain, shift, weight, bias),
            training=training,
            compact=compact,
        )
        ctx.layer, ctx.site = layer, site
        if attention.q_layernorm is no_norm and attention.k_layernorm is no_norm:
            save(ctx, kept)
            return x, *attention.unpack(packed, x.shape[1])
        q, k, v = attention.unpack(packed, x.shape[1], split_only=True)
        del packed
        q, q_kept = _qk_norm(attention, attention.q_layernorm, q, qk[:2], training=training)
        k, k_kept = _qk_norm(attention, attention.k_layernorm, k, qk[2:], training=training)
        save(ctx, kept, q_kept, k_kept)
        return x, q, k, v

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, residual: torch.Tensor, *heads: torch.Tensor) -> Grads:
        layer, site, attention = ctx.layer, ctx.site, ctx.layer.self_attention
        kept, *qk_kept = _take(ctx)
        dq, dk, dv = [grad if grad.stride(3) == 1 else grad.contiguous() for grad in heads]
        if qk_kept:
            dq, *q_grads = _qk_norm_backward(attention, attention.q_layernorm, dq, qk_kept.pop(0))
            dk, *k_grads = _qk_norm_backward(attention, attention.k_layernorm, dk, qk_kept.pop())
            rotation = Rotation(dq, dk, dv)
        else:
            q_grads = k_grads = [None, None]
            rotation = Rotation(dq, dk, dv, *attention.tables)
        dy = PackedGradient(rotation, summed=site.has_bias)
        dx, *grads = _normed_linear_backward(layer.input_layernorm, site, dy, kept, by_token(residual))
        return None, None, dx.view(residual.shape), *grads, *q_grads, *k_grads


class FeedForward(torch.autograd.Function):
    """mlp(pre_mlp_layernorm(x)), given the weights and biases of the norm, fc1 and fc2."""

    @staticmethod
    def forward(ctx: Any, layer: Any, training: bool, x: torch.Tensor, *parameters: Any) -> torch.Tensor:
        mlp, compact = layer.mlp, training and layer.saves_fp8
        kind, (weight, bias) = mlp.activation_func.kind, parameters[4:]
        fc1, y, fc1_kept = _normed_linear(
            layer.pre_mlp_layernorm, mlp.linear_fc1, x, parameters[:4], training=training, compact=compact
        )
        fc2 = _Site(mlp.linear_fc2, weight, bias, training=training, rebuilds=compact)
        activated = Activated(kind, activation_inputs(kind, y), None, x.dtype, compact=compact)
        y, fc2_kept = fc2.forward(activated, weight)
        save(ctx, fc1_kept, fc2_kept, activated.saved)
        ctx.layer, ctx.sites, ctx.kind = layer, (fc1, fc2), kind
        return (y if bias is None else y.add_(bias)).view(x.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Grads:
        fc1, fc2 = ctx.sites
        fc1_kept, fc2_kept, inner = _take(ctx)
        dy = Recast(by_token(grad), summed=fc2.has_bias)
        dx, fc2_dw = fc2.backward(dy, fc2_kept, Activated(ctx.kind, inner, None, grad.dtype))
        dh = ActivationGradient(ctx.kind, inner, None, dx, summed=fc1.has_bias)
        dx, *grads = _normed_linear_backward(ctx.layer.pre_mlp_layernorm, fc1, dh, fc1_kept, None)
        return None, None, dx.view(grad.shape), *grads, fc2_dw, add_to_running_sum(fc2.bias, dy.column_sums())


class AfterAttention(torch.autograd.Function):
    """Takes the weights and biases of the projection, the norm, fc1 and fc2, and returns the layer's output."""

    @staticmethod
    def forward(
        ctx: Any, layer: Any, training: bool, x: torch.Tensor, attended: torch.Tensor, *parameters: Any
    ) -> torch.Tensor:
        proj_weight, proj_bias, gain, shift, fc1_weight, fc1_bias, fc2_weight, fc2_bias = parameters
        mlp, tokens = layer.mlp, by_token(x)
        kind = mlp.activation_func.kind
        compact = training and layer.saves_fp8
        proj = _Site(layer.self_attention.linear_proj, proj_weight, proj_bias, training=training)
        fc1 = _Site(mlp.linear_fc1, fc1_weight, fc1_bias, training=training, rebuilds=compact)
        fc2 = _Site(mlp.linear_fc2, fc2_weight, fc2_bias, training=training, rebuilds=compact)
        dropouts = [layer.context.residual_dropout(len(tokens), training=layer.training) for _ in range(2)]
        norm = layer.pre_mlp_layernorm.bound(gain, shift, statistics_for(tokens))

        y, proj_kept = proj.forward(Recast(by_token(attended)), proj_weight)
        normalized = Normalized(tokens, norm, compact=compact, addend=y, bias=proj_bias, dropout=dropouts[0])
        y, fc1_kept = fc1.forward(normalized, fc1_weight)
        tokens, norm_saved = normalized.total, normalized.saved
        del normalized
        activated = Activated(kind, activation_inputs(kind, y), fc1_bias, x.dtype, compact=compact)
        y, fc2_kept = fc2.forward(activated, fc2_weight)
        inner = activated.saved, activated.saved_bias
        del activated
        out = x.new_empty(x.shape)
        producers.add_norm(tokens, y, fc2_bias, dropouts[1], by_token(out))

        save(ctx, proj_kept, fc1_kept, fc2_kept, norm_saved, (gain, shift, norm.statistics), inner)
        ctx.layer, ctx.sites, ctx.kind = layer, (proj, fc1, fc2), kind
        ctx.dropouts, ctx.attended_shape = dropouts, attended.shape
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Grads:
        proj, fc1, fc2 = ctx.sites
        kind, residual = ctx.kind, by_token(grad)
        proj_kept, fc1_kept, fc2_kept, norm_saved, vectors, (inner, inner_bias) = _take(ctx)
        norm = ctx.layer.pre_mlp_layernorm.bound(*vectors)

        dy = Recast(residual, ctx.dropouts[1], summed=fc2.has_bias)
        dx, fc2_dw = fc2.backward(dy, fc2_kept, Activated(kind, inner, inner_bias, grad.dtype))
        dh = ActivationGradient(kind, inner, inner_bias, dx, summed=fc1.has_bias)
        dx, fc1_dw = fc1.backward(dh, fc1_kept, Renormalized(norm_saved, norm, grad.dtype))
        fc1_db = dh.column_sums()
        del dh, inner
        gradient = NormGradient(dx, norm_saved, norm, residual, ctx.dropouts[0], summed=proj.has_bias)
        dx, proj_dw = proj.backward(gradient, proj_kept)
        d_gain, d_shift, proj_db, fc1_db, fc2_db = map(
            add_to_running_sum,
            (*vectors[:2], proj.bias, fc1.bias, fc2.bias),
            (*gradient.vector_grads(), fc1_db, dy.column_sums()),
        )

        inputs = gradient.total.view(grad.shape), dx.view(ctx.attended_shape)
        return None, None, *inputs, proj_dw, proj_db, d_gain, d_shift, fc1_dw, fc1_db, fc2_dw, fc2_db
