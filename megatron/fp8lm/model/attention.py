"""Causal attention on PyTorch's SDPA, with rotary positions. Tensors are [sequence, batch, heads, channels]."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.packing import Packing


class Rotary:
    """RoPE in the half-split layout that Megatron and Hugging Face share. These FP32 tables serve all layers."""

    def __init__(self, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.width = int(model.kv_channels * model.rotary_percent)
        frequencies = model.rotary_base ** (-torch.arange(0, self.width, 2, dtype=torch.float32) / self.width)
        if model.use_rope_scaling:
            # Llama 3.1: slow channels, which turn less than once in 8,192 tokens, are slowed further; those that turn
            # more than four times are kept; the ones between are blended.
            kept = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / model.rope_scaling_factor)
        angles = torch.outer(torch.arange(model.seq_length, dtype=torch.float32), frequencies)
        self.cos, self.sin = angles.cos().to(device), angles.sin().to(device)


def rotate(x: torch.Tensor, cos: torch.Tensor | None, sin: torch.Tensor | None) -> torch.Tensor:
    """RoPE in plain PyTorch, computed in FP32. Without tables, x as it is."""
    if cos is None or sin is None:
        return x
    half = cos.shape[1]
    cos, sin = cos[: len(x), None, None], sin[: len(x), None, None]
    first, second, rest = x.float().split([half, half, x.shape[3] - 2 * half], 3)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 3).to(x.dtype)


class _CpuFlash(torch.autograd.Function):
    """The CPU's fused kernel in FP32, which is several times faster there, saving 16-bit tensors as a GPU would."""

    @staticmethod
    def forward(ctx: Any, *qkv: torch.Tensor) -> torch.Tensor:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*(x.float() for x in qkv), 0.0, True)
        out = out.permute(2, 0, 1, 3).to(qkv[0].dtype, memory_format=torch.contiguous_format).permute(1, 2, 0, 3)
        ctx.save_for_backward(*qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        wide = (x.float() for x in (grad, *ctx.saved_tensors))
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*wide, 0.0, True)


def describe_attention(model: ModelConfig, device: torch.device) -> str:
    if model.attention_backend in ("unfused", "local"):
        return "SDPA, unfused"
    if device.type == "cpu":
        return "SDPA, unfused (the CPU's fused kernel has no dropout)" if model.attention_dropout else "SDPA, fused"
    return {"auto": "SDPA's choice", "flash": "SDPA, FlashAttention", "fused": "SDPA, cuDNN"}[model.attention_backend]


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, backend: str, *, shapes_vary: bool = False
) -> torch.Tensor:
    """The heads' outputs side by side: [sequence, batch, heads * channels].

    On an H100 SDPA prefers cuDNN, which builds a plan for each new shape. So where `shapes_vary` from call to call,
    `auto` leaves cuDNN out, and FlashAttention comes first.
    """
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    unfused = backend in ("unfused", "local")
    if q.device.type == "cpu" and q.dtype != torch.float32 and not (dropout or unfused):
        out = _CpuFlash.apply(q, k, v)
    else:
        on_gpu = {"flash": SDPBackend.FLASH_ATTENTION, "fused": SDPBackend.CUDNN_ATTENTION} if q.is_cuda else {}
        lone_key = backend == "fused" and q.is_cuda and k.shape[2] == 1  # which cuDNN refuses; the result is v
        chosen: Any = SDPBackend.MATH if unfused or lone_key else on_gpu.get(backend)
        if backend == "auto" and shapes_vary:
            chosen = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with contextlib.nullcontext() if chosen is None else sdpa_kernel(chosen):
            grouped = k.shape[1] != q.shape[1]
            out = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)
    return out.permute(2, 0, 1, 3).flatten(2)


def has_varlen_kernel(device: torch.device, dtype: torch.dtype, channels: int, backend: str) -> bool:
    """Whether FlashAttention takes all of a micro-batch's examples in one call. Meta tensors trace that path."""
    if device.type == "cpu" or dtype == torch.float32 or backend not in ("auto", "flash") or channels % 8:
        return False
    if device.type == "meta":
        return True
    # Wider heads have a backward pass only on some GPUs.
    return channels <= 192 and torch.cuda.get_device_capability(device) >= (8, 0)


def attend_packed(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, backend: str, packing: Packing
) -> torch.Tensor:
    """`attend` within each example."""
    sequence, batch = q.shape[:2]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (q, k, v))
    if has_varlen_kernel(q.device, q.dtype, q.shape[-1], backend):
        bounds, longest = packing.bounds, max(packing.lengths)
        flash = torch.ops.aten._flash_attention_forward
        out = flash(q, k, v, bounds, bounds, longest, longest, dropout, True, False)[0]
    else:
        examples = zip(*(x[:, None].split(packing.lengths) for x in (q, k, v)), strict=True)
        out = torch.cat([attend(qs, ks, vs, dropout, backend, shapes_vary=True) for qs, ks, vs in examples])
    return out.reshape(batch, sequence, -1).transpose(0, 1)
