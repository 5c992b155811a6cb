"""LayerNorm and RMSNorm, and the choice of activation function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8.formats import E4M3
from fp8.kernels import arguments as kernel
from fp8.linear.fused_casts import Normalized, NormGradient, Renormalized
from fp8.linear.saving import restore, save
from fp8.qtensor import QTensor
from fp8.quantization import quantize
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.parameters import Declared, Partition, SummedOver

Kept = tuple[QTensor, torch.Tensor, torch.Tensor | None, torch.Tensor]  # a norm's input, weight, bias and statistics


def by_token(x: torch.Tensor) -> torch.Tensor:
    """[tokens, features], as the kernels take them."""
    return x.contiguous().view(-1, x.shape[-1])


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Norm, x: torch.Tensor, gain: torch.Tensor, bias: Any) -> torch.Tensor:
        out, kept = module.normalize(x, gain, bias, training=any(ctx.needs_input_grad))
        save(ctx, *kept)
        ctx.module = module
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.module.gradients(grad, *restore(ctx))


def statistics_for(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.new_empty(tokens.shape[0], 2, dtype=torch.float32)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last dimension, which is the hidden size or else `width`, computed in FP32.

    `summed_over` is as in `Declared`: "tensor" for a norm of each head. With `saves_fp8`, the input is kept in E4M3 for
    the backward pass.
    """

    def __init__(
        self,
        model: ModelConfig,
        width: int | None = None,
        *,
        summed_over: SummedOver = "sequence",
        saves_fp8: bool = False,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centred = model.norm_epsilon, model.apply_layernorm_1p
        self.saves_fp8 = saves_fp8
        vector = Partition((width or model.hidden_size,))
        self.weight: Any = Declared(vector, fill=0.0 if self.zero_centred else 1.0, summed_over=summed_over)
        self.bias: Any = Declared(vector, summed_over=summed_over) if model.normalization == "LayerNorm" else None

    def bound(self, gain: torch.Tensor, bias: torch.Tensor | None, statistics: torch.Tensor) -> kernel.Norm:
        """The kernels' description of this norm, with its weight (`gain`) and bias as autograd handed them over."""
        return kernel.Norm(gain, bias, statistics, self.eps, bias is not None, float(self.zero_centred))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Norm.apply(self, x, self.weight, self.bias)

    def normalize(self, x: torch.Tensor, gain: torch.Tensor, bias: Any, *, training: bool) -> tuple[torch.Tensor, Kept]:
        """The forward pass without autograd, and what `gradients` takes after the output's gradient."""
        tokens, out = by_token(x), x.new_empty(x.shape)
        norm = self.bound(gain, bias, statistics_for(tokens))
        normalized = Normalized(tokens, norm, compact=training and self.saves_fp8)
        normalized.write(kernel.Outputs(QTensor(by_token(out))))
        return out, (normalized.saved, gain, bias, norm.statistics)

    def gradients(self, grad: torch.Tensor, saved: QTensor, *norm: Any) -> tuple[Any, ...]:
        """Those of the input, the weight and the bias."""
        gradient = NormGradient(by_token(grad), saved, self.bound(*norm))
        return gradient.plain().view(grad.shape), *gradient.vector_grads()[:2]


class SplitNorm(Norm):
    """A norm over `width` features, of which each tensor-parallel rank holds a part, with that part's weight.

    The ranks exchange two FP32 numbers a token in each pass.
    """

    def __init__(self, context: Context, width: int, *, saves_fp8: bool = False) -> None:
        super().__init__(context.model, width, saves_fp8=saves_fp8)
        self.link = context.channel.link
        own = context.partition((width,), 0)
        self.weight = Declared(own, fill=self.weight.fill)
        self.bias = None if self.bias is None else Declared(own)

    def _of_all_ranks(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each is [tokens], and comes back as [ranks, tokens]."""
        own = torch.stack(values)
        gathered = self.link.run(self.link.gather_equal(own.view(-1).view(torch.uint8)), own.device)
        return gathered.view(torch.float32).view(-1, *own.shape).unbind(1)

    def normalize(self, x: torch.Tensor, gain: torch.Tensor, bias: Any, *, training: bool) -> tuple[torch.Tensor, Kept]:
        tokens = by_token(x)
        norm = self.bound(gain, bias, statistics_for(tokens))
        variances, means = self._of_all_ranks(*torch.var_mean(tokens.float(), 1, correction=0))
        mean = means.mean(0) if norm.centred else torch.zeros_like(means[0])
        variance = (variances + (means - mean).square()).mean(0)
        torch.stack([mean, (variance + self.eps).rsqrt()], 1, out=norm.statistics)
        saved = quantize(tokens, E4M3) if training and self.saves_fp8 else QTensor(tokens)
        return Renormalized(QTensor(tokens), norm, x.dtype).plain().view(x.shape), (saved, gain, bias, norm.statistics)

    def gradients(self, grad: torch.Tensor, saved: QTensor, *norm: Any) -> tuple[Any, ...]:
        gain, bias, statistics = norm
        mean, inverse = statistics.chunk(2, 1)
        x, dy = (saved.dequantize(torch.float32) - mean) * inverse, by_token(grad).float()
        dx = dy * (gain.float() + float(self.zero_centred))
        along_one, along_x = (each.mean(0)[:, None] for each in self._of_all_ranks(dx.mean(1), (dx * x).mean(1)))
        if bias is not None:
            dx -= along_one
        dx = dx.addcmul_(x, along_x, value=-1).mul_(inverse).to(grad.dtype).view(grad.shape)
        return dx, x.mul_(dy).sum(0).to(gain.dtype), None if bias is None else dy.sum(0).to(bias.dtype)


def no_norm(x: torch.Tensor) -> torch.Tensor:
    """Stands where the flags put no norm."""
    return x


def qk_norm(context: Context, heads: int, *, saves_fp8: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """The norm of the queries or of the keys, which have so many `heads` in the whole model."""
    model = context.model
    if not model.qk_layernorm:
        return no_norm
    if not model.qk_layernorm_across_heads:
        return Norm(model, model.kv_channels, summed_over="tensor", saves_fp8=saves_fp8)
    if context.tp_size == 1:
        return Norm(model, heads * model.kv_channels, summed_over="none", saves_fp8=saves_fp8)
    return SplitNorm(context, heads * model.kv_channels, saves_fp8=saves_fp8)


def activation_for(model: ModelConfig) -> kernel.Activation:
    if model.gated:
        return "swiglu" if model.swiglu else "geglu"
    return "squared_relu" if model.squared_relu else "gelu_tanh" if model.openai_gelu else "gelu"
