"""One training step on the CPU at hidden size 1024 and 2,048 tokens: plain FP32, fp8-lm's O2, and torchao's emulation.

The contenders take turns, and each keeps its best time, so that other load on the machine does not favour one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8
from benchmarks.runs import record
from fp8.hardware import cpu_multiplies_bf16

HIDDEN, HEADS, LAYERS, BATCH, LENGTH, ROUNDS = 1024, 16, 2, 8, 256, 5


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.mlp = nn.Sequential(
            nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).float().unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2).to(x.dtype)
        )
        return x + self.mlp(x)


def contender(kind: str, dtype: torch.dtype, **recipe: Any) -> Callable[[], None]:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(Block() for _ in range(LAYERS))).to(dtype)
    if kind == "torchao":
        model = convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if kind == "O2":
        model, optimizer = fp8.initialize(model, optimizer, "O2", **recipe)
    x = torch.randn(BATCH, LENGTH, HIDDEN, dtype=dtype, requires_grad=True)

    def step() -> None:
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def best_times(steps: dict[str, Callable[[], None]]) -> dict[str, float]:
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(ROUNDS):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def main() -> None:
    steps = {f"{kind}, FP32 model": contender(kind, torch.float32) for kind in ("plain", "O2", "torchao")}
    steps |= {f"{kind}, BF16 model": contender(kind, torch.bfloat16) for kind in ("O2", "torchao")}
    best = best_times(steps)
    models = ("FP32 model", "BF16 model")
    results = {
        "threads": torch.get_num_threads(),
        "cpu_multiplies_bf16": cpu_multiplies_bf16(),
        "seconds": {name: round(seconds, 3) for name, seconds in best.items()},
        "O2_over_plain_fp32": {m: round(best[f"O2, {m}"] / best["plain, FP32 model"], 3) for m in models},
        "torchao_over_O2": {m: round(best[f"torchao, {m}"] / best[f"O2, {m}"], 3) for m in models},
    }
    record("step_speed", results)


if __name__ == "__main__":
    main()
