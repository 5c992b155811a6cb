"""The fused path: a layer's work before its attention and after it, each as one autograd function.

It computes what `Layer.plain` does. Between two GEMMs stands one kernel, which reads the first one's result and writes
the second one's operand in the layouts and the format that it needs. Autograd would put a 16-bit tensor there, so both
passes are written out.

    before   norm | QKV | RoPE
    after    cast | projection | add, norm | fc1 | activation | fc2 | add

The residual stream passes through both functions, so that its gradient is added inside the norms' kernels. A half
that has a module of the user's own, or a hook on one of its modules, runs in plain form.
"""

from __future__ import annotations

from dataclasses import dataclass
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
from megatron.fp8lm.model.norm import Norm, by_token, statistics_for

Grads = tuple[torch.Tensor | None, ...]


@dataclass(frozen=True)
class Half:
    """The modules whose weights and biases one of the functions takes, or the `obstacle` to fusing them."""

    holders: tuple[nn.Module, ...] = ()
    hooks: tuple[dict[int, Any], ...] = ()  # the live tables of every module whose `forward` the function replaces
    obstacle: str | None = None

    def parameters(self) -> list[torch.Tensor | None] | None:
        """The function's arguments, or None if this half must run in plain form."""
        if self.obstacle is not None or any(self.hooks):
            return None
        return [parameter for module in self.holders for parameter in (module.weight, module.bias)]

    def describe(self) -> str:
        obstacle = self.obstacle or ("a module has a hook" if any(self.hooks) else None)
        return "fused" if obstacle is None else f"plain ({obstacle})"


def _half(layer: nn.Module, replaced: dict[str, tuple[type, str]], holders: str) -> Half:
    """`replaced` has, by its path, each module's stock class and the methods that the function stands in for."""
    modules = {}
    for path, (stock, methods) in replaced.items():
        module = modules[path] = layer.get_submodule(path)
        for method in methods.split():
            if getattr(getattr(module, method, None), "__func__", None) is not getattr(stock, method):
                return Half(obstacle=f"{path} has its own {method}")
    hooks = tuple(table for module in modules.values() for table in private.call_hooks(module))
    return Half(tuple(modules[path] for path in holders.split()), hooks)


def halves_of(layer: nn.Module) -> tuple[Half, Half]:
    """For a layer whose two residual lines are `Layer.plain`'s."""
    before = {
        "self_attention": (SelfAttention, "forward attend project"),
        "input_layernorm": (Norm, "forward"),
        "self_attention.linear_qkv": (ParallelLinear, "forward"),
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
    return (
        _half(layer, before, "input_layernorm self_attention.linear_qkv"),
        _half(layer, after, "self_attention.linear_proj pre_mlp_layernorm mlp.linear_fc1 mlp.linear_fc2"),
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


class BeforeAttention(torch.autograd.Function):
    """Returns x as it came, and queries, keys and values as [sequence, batch, heads, channels].

    `training` is whether a backward pass follows. `gain` and `shift` are the norm's weight and bias.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: Any, training: bool, x: torch.Tensor, gain: Any, shift: Any, weight: Any, bias: Any
    ) -> tuple[torch.Tensor, ...]:
        attention, tokens = layer.self_attention, by_token(x)
        compact = training and layer.saves_fp8
        site = _Site(attention.linear_qkv, weight, bias, training=training, rebuilds=compact)
        normalized = Normalized(
            tokens, layer.input_layernorm.bound(gain, shift, statistics_for(tokens)), compact=compact
        )
        packed, kept = site.forward(normalized, weight, bias)
        save(ctx, kept, normalized.saved, (gain, shift, normalized.norm.statistics))
        ctx.layer, ctx.site = layer, site
        return x, *attention.unpack(packed, x.shape[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, residual: torch.Tensor, *heads: torch.Tensor) -> Grads:
        layer, site = ctx.layer, ctx.site
        kept, saved, vectors = _take(ctx)
        norm = layer.input_layernorm.bound(*vectors)
        queries, keys, values = (grad if grad.stride(3) == 1 else grad.contiguous() for grad in heads)
        dy = PackedGradient(Rotation(queries, keys, values, *layer.self_attention.tables), summed=site.has_bias)
        dx, dw = site.backward(dy, kept, Renormalized(saved, norm, dy.dtype))
        gradient = NormGradient(dx, saved, norm, by_token(residual))
        dx = gradient.plain().view(residual.shape)
        d_gain, d_shift, _ = gradient.vector_grads()
        d_gain, d_shift, db = map(add_to_running_sum, (*vectors[:2], site.bias), (d_gain, d_shift, dy.column_sums()))
        return None, None, dx, d_gain, d_shift, dw, db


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
