"""The calls into cuBLAS and cuDNN that every level makes, against plain FP32 arithmetic on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MappingProxyType

import torch
import torch.nn.functional as F

from fp8.kernels import reference
from fp8.kernels.gemm import add_product
from fp8.selftest.harness import CPU, SHAPE, CaseOperands, _difference

_HEADS = 2
_CHANNELS = 128


def _plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


def _both_passes(attend: Callable[..., torch.Tensor], operands: torch.Tensor) -> list[torch.Tensor]:
    """The output and the three gradients, each as one row. `operands` are q, k, v and the output's gradient."""
    *qkv, grad = (operand.permute(1, 2, 0, 3) for operand in operands)
    out = attend(*(operand.requires_grad_() for operand in qkv))
    return [result.detach().cpu().float().flatten() for result in (out, *torch.autograd.grad(out, qkv, grad))]


def check_attention(device: torch.device) -> str | None:
    """One sequence, laid out as the trainer's are, through the kernel that PyTorch picks for it."""
    with torch.inference_mode(mode=False), torch.enable_grad():
        generator = torch.Generator().manual_seed(0)
        operands = torch.randn(4, SHAPE[0], 1, _HEADS, _CHANNELS, generator=generator).bfloat16()
        actual = _both_passes(functools.partial(F.scaled_dot_product_attention, is_causal=True), operands.to(device))
        expected = _both_passes(_plain_attention, operands.float())
    for name, got, wanted in zip(("the output", "dQ", "dK", "dV"), actual, expected, strict=True):
        # Rounding errors follow the terms of a sum, which may be far larger than the sum, so only norms compare.
        distance = float((got - wanted).norm() / wanted.norm())
        if not distance <= 0.03:
            return f"{name} is {distance:.0%} away from the reference"
    return None


def check_added_product(dtype: torch.dtype, device: torch.device) -> str | None:
    """A weight gradient from BF16 operands, added in place to a sum in `dtype`."""
    tokens, outputs = SHAPE
    inputs = 400
    make = CaseOperands(tokens, outputs, CPU, reference.cast)
    dy, x = make.values(tokens, outputs).bfloat16(), make.values(tokens, inputs).bfloat16()
    product = dy.float().t() @ x.float()
    before = product.flip(0).to(dtype)
    total = before.to(device, copy=True)
    add_product(total, dy.to(device).t(), x.to(device))
    return _difference(total.cpu().float(), before + product, exact=False)


LIBRARY_CHECKS: MappingProxyType[str, Callable[[torch.device], str | None]] = MappingProxyType(
    {
        "attention, forward and backward": check_attention,
        "GEMM added to an FP32 sum": functools.partial(check_added_product, torch.float32),
        "GEMM added to a BF16 sum": functools.partial(check_added_product, torch.bfloat16),
    }
)
