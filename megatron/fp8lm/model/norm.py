"""LayerNorm and RMSNorm, and the choice of activation function."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fp8.kernels import arguments as kernel
from fp8.linear.fused_casts import Normalized, NormGradient
from fp8.linear.saving import restore, save
from fp8.qtensor import QTensor
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.parameters import Declared, Partition, SummedOver


def by_token(x: torch.Tensor) -> torch.Tensor:
    """[tokens, features], as the kernels take them."""
    return x.contiguous().view(-1, x.shape[-1])


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Norm, x: torch.Tensor, gain: torch.Tensor, bias: Any) -> torch.Tensor:
        tokens, out = by_token(x), x.new_empty(x.shape)
        compact = module.saves_fp8 and any(ctx.needs_input_grad)
        normalized = Normalized(tokens, module.bound(gain, bias, statistics_for(tokens)), compact=compact)
        normalized.write(kernel.Outputs(QTensor(by_token(out))))
        save(ctx, normalized.saved, gain, bias, normalized.norm.statistics)
        ctx.module = module
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, *norm = restore(ctx)
        gradient = NormGradient(by_token(grad), saved, ctx.module.bound(*norm))
        return None, gradient.plain().view(grad.shape), *gradient.vector_grads()[:2]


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


def activation_for(model: ModelConfig) -> kernel.Activation:
    return "swiglu" if model.swiglu else "gelu_tanh" if model.openai_gelu else "gelu"
