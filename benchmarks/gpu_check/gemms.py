"""Sustained rates of the twelve GEMMs of a GPT-7B layer, and of its attention.

A GPU that multiplies random data for a second slows its clock to its power limit, as it does in training. CaseOperands
are cast beforehand, so the rates are the ceiling of any speed-up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.gpu_check.bench import Bench, Skipped
from benchmarks.gpu_check.schedule import FAST_ACCUMULATION
from fp8 import hardware, kernels
from fp8.formats import E4M3, Block
from fp8.kernels.gemm import add_product, plain_matmul, scaled_matmul
from fp8.selftest.harness import CaseOperands

SUSTAINED_SECONDS = 1.0
_LINEARS = MappingProxyType({"qkv": (3, 1), "proj": (1, 1), "fc1": (4, 1), "fc2": (1, 4)})  # outputs, inputs / hidden


class Scaling(NamedTuple):
    left: Block
    right: Block
    available: Callable[[torch.device], bool]


def _has_one_scale(device: torch.device) -> bool:
    return device.type == "cpu" or hardware.has_fp8_products(device)


_SCALINGS = MappingProxyType(
    {
        "tensorwise": Scaling(Block.TENSOR, Block.TENSOR, _has_one_scale),
        FAST_ACCUMULATION: Scaling(Block.TENSOR, Block.TENSOR, _has_one_scale),
        "tiles by squares": Scaling(Block.TILE, Block.SQUARE, hardware.has_blockwise_products),
        "tiles by tiles": Scaling(Block.TILE, Block.TILE, hardware.has_blockwise_products),
        "mxfp8": Scaling(Block.TILE, Block.SQUARE, hardware.has_mxfp8_products),
    }
)


class Gemm(NamedTuple):
    """[m, k] @ [n, k].T"""

    linear: str
    role: str
    tokens: int
    m: int
    n: int
    k: int


def layer_gemms(hidden: int, tokens: int) -> Iterator[Gemm]:
    for linear, (outputs, inputs) in _LINEARS.items():
        yield Gemm(linear, "forward", tokens, tokens, outputs * hidden, inputs * hidden)
        yield Gemm(linear, "dX", tokens, tokens, inputs * hidden, outputs * hidden)
        yield Gemm(linear, "dW", tokens, outputs * hidden, inputs * hidden, tokens)


def _call(kind: str, gemm: Gemm, device: torch.device) -> Callable[[], object]:
    """BF16 operands lie as at O0: the backward pass reads transposed views, and adds dW to an FP32 sum."""
    make, (m, n, k) = CaseOperands(gemm.m, gemm.k, device, kernels.cast), gemm[-3:]
    if kind != "bf16":
        scaling = _SCALINGS[kind]
        a = make.as_operand(make.stored(make.values(m, k), E4M3, scaling.left))
        b = make.as_operand(make.stored(make.values(n, k), E4M3, scaling.right))
        return functools.partial(
            scaled_matmul, a, b, torch.bfloat16, mxfp8=kind == "mxfp8", fast_accum=kind == FAST_ACCUMULATION
        )
    if gemm.role == "dW":
        dy, x = make.values(k, m).bfloat16(), make.values(k, n).bfloat16()
        return functools.partial(add_product, make.values(m, n), dy.t(), x)
    weight = make.values(n, k) if gemm.role == "forward" else make.values(k, n).t()
    return functools.partial(plain_matmul, make.values(m, k).bfloat16(), weight.bfloat16())


def sustained(bench: Bench, kind: str) -> list[dict[str, Any]]:
    """Each GEMM at both numbers of tokens. FP8 GEMMs of one shape are the same call, and are timed once."""
    if kind != "bf16" and not _SCALINGS[kind].available(bench.device):
        raise Skipped(f"this GPU has no {kind} GEMM")
    hidden, token_counts = (32, (32, 128)) if bench.cpu else (4096, (4096, 16384))
    gemms = [gemm for tokens in token_counts for gemm in layer_gemms(hidden, tokens)]
    seconds: dict[object, float] = {}
    rows = []
    for gemm in gemms:
        if kind == FAST_ACCUMULATION and gemm.role != "forward":
            continue
        call = gemm if kind == "bf16" else gemm[-3:]
        if call not in seconds:
            seconds[call] = bench.sustained(_call(kind, gemm, bench.device), SUSTAINED_SECONDS)
        tflops = 2 * gemm.m * gemm.n * gemm.k / seconds[call] / 1e12
        rows.append({**gemm._asdict(), "us": round(seconds[call] * 1e6, 2), "tflops": float(f"{tflops:.4g}")})
    return rows


def attention(bench: Bench) -> dict[str, Any]:
    """Both passes on a micro-batch of two, laid out as the QKV GEMM leaves it, by the kernels that SDPA chooses."""
    sequence, batch, heads, channels = (16, 2, 2, 32) if bench.cpu else (2048, 2, 32, 128)
    packed = torch.randn(sequence, batch, heads, 3, channels, dtype=torch.bfloat16, device=bench.device)
    q, k, v = (part.permute(1, 2, 0, 3).requires_grad_() for part in packed.unbind(3))
    grad = torch.randn_like(packed[:, :, :, 0], memory_format=torch.contiguous_format).permute(1, 2, 0, 3)

    def both_passes() -> None:
        torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, is_causal=True), (q, k, v), grad)

    seconds = bench.sustained(both_passes, SUSTAINED_SECONDS)
    flops = 7 * grad.numel() * sequence  # two GEMMs forward and five backward, over the causal half
    return {
        "us": round(seconds * 1e6, 2),
        "tflops": float(f"{flops / seconds / 1e12:.4g}"),
        "kernels": bench.profile(both_passes, most=6),
    }
