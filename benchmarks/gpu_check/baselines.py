"""The same eight layers in plain PyTorch, made as fast as PyTorch allows, in BF16 and with torchao's FP8.

Each layer and the loss are compiled, attention is SDPA's choice, gradients accumulate in BF16 (which is cheaper than
Megatron's FP32), and fused AdamW updates FP32 masters. None of fp8-lm's layers or kernels take part.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu_check.bench import Bench, Skipped
from benchmarks.gpu_check.schedule import MICRO_BATCH
from benchmarks.gpu_check.training import eight_layers, head_ms, measure, micro_batches, vocabulary
from megatron.fp8lm.config import parse
from megatron.fp8lm.config.schema import ModelConfig, RunConfig
from megatron.fp8lm.mcore_compat import import_core


class Layer(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        hidden, inner, self.heads = model.hidden_size, model.ffn_hidden_size, model.num_attention_heads
        self.first_norm, self.second_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.projection = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotate(heads: torch.Tensor) -> torch.Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (self.heads, 3, -1)).unbind(3)
        q, k, v = (heads.transpose(1, 2) for heads in (rotate(q), rotate(k), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self, model: ModelConfig, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(-(-words // 128) * 128, model.hidden_size)
        self.layers = nn.ModuleList(Layer(model) for _ in range(model.num_layers))
        self.norm = nn.LayerNorm(model.hidden_size)
        for name, parameter in self.named_parameters():
            if "norm" not in name:
                nn.init.normal_(parameter, std=model.init_method_std if parameter.dim() > 1 else 0.0)
        half = model.kv_channels // 2
        angles = torch.arange(model.seq_length)[:, None, None] * model.rotary_base ** (-torch.arange(half) / half)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(F.linear(self.norm(x), self.embedding.weight).flatten(0, 1).float(), labels.flatten())


def _stepper(bench: Bench, config: RunConfig, name: str) -> tuple[Callable[[], float], Callable[[], None]]:
    """A step, and both passes of the output layer and the loss on one micro-batch."""
    torch.manual_seed(0)
    with bench.device:
        model = GPT(config.model, vocabulary(config)).bfloat16()
    if name.startswith("torchao"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = replace(Float8LinearConfig.from_recipe_name(name.split()[1]), emulate=bench.cpu)
        convert_to_float8_training(model.layers, config=recipe)
    if not (bench.cpu and name.startswith("torchao")):  # the CPU mode has no time to capture torchao's graphs
        for layer in model.layers:
            layer.compile(backend=bench.compiler, fullgraph=True, dynamic=False)
    loss_of = torch.compile(model.loss, backend=bench.compiler, fullgraph=True, dynamic=False)
    weights: list[torch.Tensor] = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, grads, strict=True):
        master.grad = grad
    adam = config.optimizer
    optimizer = torch.optim.AdamW(masters, adam.lr, (adam.adam_beta1, adam.adam_beta2), fused=True)
    batches = micro_batches(config, bench.device)

    def step() -> float:
        total = torch.zeros((), device=bench.device)
        for batch in batches:
            x = model.embedding(batch.tokens)
            for layer in model.layers:
                x = layer(x, model.cos, model.sin)
            loss = loss_of(x, batch.labels) / len(batches)
            loss.backward()
            total += loss.detach()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(weights, adam.clip_grad, foreach=True)
            torch._foreach_copy_(grads, [weight.grad for weight in weights if weight.grad is not None])
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        model.zero_grad()
        return float(total)

    hidden = model.embedding(batches[0].tokens).detach()

    def head() -> None:
        loss_of(hidden.detach().requires_grad_(), batches[0].labels).backward()

    return step, head


def train(bench: Bench, name: str, micro_batch: int = MICRO_BATCH) -> dict[str, Any]:
    if name.startswith("torchao") and importlib.util.find_spec("torchao") is None:
        raise Skipped("torchao is not installed")
    config = parse(f"{eight_layers(bench)} --micro-batch-size {micro_batch}".split(), 1)
    import_core()  # `measure` needs it, and should not spend its turn on that
    if not bench.cpu:  # one layer compiles the code of all, in memory that leaves room for the other lanes
        _stepper(bench, replace(config, model=replace(config.model, num_layers=1)), name)[0]()
        bench.release()
    with bench.alone():
        step, head = _stepper(bench, config, name)
        result = measure(bench, config, step) | {"head_ms": head_ms(bench, config, head)}
        del step, head
        bench.release()
    return result
