"""Causal attention on PyTorch's SDPA, with rotary positions. Tensors are [sequence, batch, heads, channels].

A `window` is the number of tokens that a query sees, its own included. `scale` multiplies the logits, and is
1 / sqrt(channels) if None.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8 import _torch_private as private
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.rope_scaling import rope_frequencies, rope_magnitude

_BLOCK_QUERIES = 256  # that attend at once under a mask, where there is no FlashAttention


class Rotary:
    """RoPE's FP32 tables, in the half-split layout that Megatron and Hugging Face share.

    They serve all layers, unless those with a sliding window have their own: `windowed`.
    """

    def __init__(
        self, model: ModelConfig, dtype: torch.dtype, device: torch.device, spans: Sequence[range] | None = None
    ) -> None:
        """The tables have a row for each position of `spans`, which a context-parallel rank holds, or else for all."""
        self.width = int(model.kv_channels * model.rotary_percent)
        positions = torch.cat([torch.arange(span.start, span.stop) for span in spans or [range(model.seq_length)]])
        angles = torch.outer(positions.float(), rope_frequencies(model, self.width))
        self.cos, self.sin = ((table * rope_magnitude(model)).to(device) for table in (angles.cos(), angles.sin()))
        self.windowed = None if model.window_rotary_base is None else Rotary(_of_windows(model), dtype, device, spans)


def _of_windows(model: ModelConfig) -> ModelConfig:
    """A window does not grow with the context, so its RoPE is not stretched."""
    assert model.window_rotary_base is not None
    return replace(
        model,
        position_embedding_type="rope",
        rotary_base=model.window_rotary_base,
        use_rope_scaling=False,
        rotary_seq_len_interpolation_factor=None,
        window_rotary_base=None,
    )


def rotate(x: torch.Tensor, cos: torch.Tensor | None, sin: torch.Tensor | None) -> torch.Tensor:
    """RoPE in plain PyTorch, computed in FP32. Without tables, x as it is."""
    if cos is None or sin is None:
        return x
    half = cos.shape[1]
    cos, sin = cos[: len(x), None, None], sin[: len(x), None, None]
    first, second, rest = x.float().split([half, half, x.shape[3] - 2 * half], 3)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 3).to(x.dtype)


class _CpuFlash(torch.autograd.Function):
    """The CPU's fused kernel in FP32, which is several times faster there, saving 16-bit tensors as a GPU would.

    It is causal, unless it has an additive FP32 `mask`.
    """

    @staticmethod
    def forward(ctx: Any, mask: torch.Tensor | None, scale: float | None, *qkv: torch.Tensor) -> torch.Tensor:
        ctx.options = {"is_causal": mask is None, "attn_mask": mask, "scale": scale}
        flash = private.cpu_flash_attention
        out, lse = flash(*(x.float() for x in qkv), 0.0, **ctx.options)
        out = out.permute(2, 0, 1, 3).to(qkv[0].dtype, memory_format=torch.contiguous_format).permute(1, 2, 0, 3)
        ctx.save_for_backward(*qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wide = (x.float() for x in (grad, *ctx.saved_tensors))
        flash = private.cpu_flash_attention_backward
        return None, None, *flash(*wide, 0.0, **ctx.options)


def describe_attention(model: ModelConfig, device: torch.device) -> str:
    if model.attention_backend in ("unfused", "local"):
        return "SDPA, unfused"
    if device.type == "cpu":
        return "SDPA, unfused (the CPU's fused kernel has no dropout)" if model.attention_dropout else "SDPA, fused"
    return {"auto": "SDPA's choice", "flash": "SDPA, FlashAttention", "fused": "SDPA, cuDNN"}[model.attention_backend]


def describe_window(model: ModelConfig, dtype: torch.dtype, device: torch.device) -> str:
    """For the start-up table: empty without a window."""
    windows = [window for number in range(model.num_layers) if (window := model.window_of(number + 1))]
    if not windows:
        return ""
    kernel = f"SDPA, under a mask for {_BLOCK_QUERIES} queries at a time"
    if windows[0] >= model.seq_length:
        kernel = "no sequence is longer, so it is full attention"
    elif has_varlen_kernel(device, dtype, model.kv_channels, model.attention_backend):
        kernel = "FlashAttention"
    return f"{windows[0]:,} tokens in {len(windows)} of {model.num_layers} layers; {kernel}"


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout: float,
    backend: str,
    *,
    shapes_vary: bool = False,
    window: int | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """The heads' outputs side by side: [sequence, batch, heads * channels].

    There may be fewer queries than keys: they are then the last positions.

    On an H100 SDPA prefers cuDNN, which builds a plan for each new shape. So where `shapes_vary` from call to call,
    `auto` leaves cuDNN out, and FlashAttention comes first.
    """
    queries, keys = q.shape[0], k.shape[0]
    window = keys if window is None else min(window, keys)
    if queries == keys == window:
        return _sdpa(q, k, v, dropout, backend, shapes_vary=shapes_vary, scale=scale)
    if has_varlen_kernel(q.device, q.dtype, q.shape[-1], backend):
        by_row = (x.transpose(0, 1) for x in (q, k, v))
        out = flash_attention(*by_row, None, None, queries, keys, dropout=dropout, window=window, scale=scale)
        return out.transpose(0, 1).flatten(2)
    # With a block's queries reversed, its mask depends on the sum of the indices alone, and is a view of one vector.
    height = min(queries, _BLOCK_QUERIES)
    dtype = torch.float32 if _widens(q, dropout, backend) else q.dtype
    diagonals = F.pad(q.new_zeros(window, dtype=dtype), (height - 1, height - 1), value=-torch.inf)
    outputs = []
    for start, block in zip(range(keys - queries, keys, height), q.split(height), strict=True):
        seen = slice(max(0, start - window + 1), start + len(block))
        width = seen.stop - seen.start
        mask = diagonals.as_strided((len(block), width), (1, 1), height - 1 + window - width)
        out = _sdpa(block.flip(0), k[seen], v[seen], dropout, backend, shapes_vary=True, scale=scale, mask=mask)
        outputs.append(out.flip(0))
    return torch.cat(outputs)


def _widens(q: torch.Tensor, dropout: float, backend: str) -> bool:
    """Whether `_CpuFlash` serves."""
    return q.device.type == "cpu" and q.dtype != torch.float32 and not dropout and backend not in ("unfused", "local")


def _sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout: float,
    backend: str,
    *,
    shapes_vary: bool,
    scale: float | None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """One call of SDPA: causal, or under the additive `mask`."""
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    if _widens(q, dropout, backend):
        return _CpuFlash.apply(mask, scale, q, k, v).permute(2, 0, 1, 3).flatten(2)
    on_gpu = {"flash": SDPBackend.FLASH_ATTENTION, "fused": SDPBackend.CUDNN_ATTENTION} if q.is_cuda else {}
    lone_key = backend == "fused" and q.is_cuda and k.shape[2] == 1  # which cuDNN refuses; the result is v
    chosen: Any = SDPBackend.MATH if backend in ("unfused", "local") or lone_key else on_gpu.get(backend)
    if backend == "auto" and shapes_vary:
        chosen = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if mask is not None and q.is_cuda:
        mask = mask.clone(memory_format=torch.contiguous_format)  # the fused kernels need an aligned start
    grouped = k.shape[1] != q.shape[1]
    with contextlib.nullcontext() if chosen is None else sdpa_kernel(chosen):
        out = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=grouped,
        )
    return out.permute(2, 0, 1, 3).flatten(2)


def has_varlen_kernel(device: torch.device, dtype: torch.dtype, channels: int, backend: str) -> bool:
    """Whether `flash_attention` serves, for packed examples and windows. Meta tensors trace that path."""
    if device.type == "cpu" or dtype == torch.float32 or backend not in ("auto", "flash") or channels % 8:
        return False
    if device.type == "meta":
        return channels <= 256
    # The backward pass of wider heads needs the shared memory of a data-centre GPU.
    capability = torch.cuda.get_device_capability(device)
    roomy = capability == (8, 0) or (9, 0) <= capability < (12, 0)
    return capability >= (8, 0) and channels <= (256 if roomy else 192)


def flash_attention(*arguments: Any, dropout: float, window: int | None, scale: float | None) -> torch.Tensor:
    """FlashAttention's own operator, whose last query sees the last key.

    `arguments` are q, k and v, the bounds of the queries and of the keys, and the longest row of each. The tensors
    are [tokens, heads, channels], or [batch, sequence, heads, channels] where the bounds are None.
    """
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return private.flash_attention_forward(*arguments, dropout, True, False, scale=scale, **sides)[0]


def attend_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout: float,
    backend: str,
    packing: Packing,
    *,
    window: int | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """`attend` within each example."""
    sequence, batch = q.shape[:2]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (q, k, v))
    options: dict[str, Any] = {"window": window, "scale": scale}
    if has_varlen_kernel(q.device, q.dtype, q.shape[-1], backend):
        bounds, longest = packing.bounds, max(packing.lengths)
        out = flash_attention(q, k, v, bounds, bounds, longest, longest, dropout=dropout, **options)
    else:
        examples = zip(*(x[:, None].split(packing.lengths) for x in (q, k, v)), strict=True)
        out = torch.cat([attend(qs, ks, vs, dropout, backend, shapes_vary=True, **options) for qs, ks, vs in examples])
    return out.reshape(batch, sequence, -1).transpose(0, 1)
