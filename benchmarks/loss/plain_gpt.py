"""The same architectures in plain PyTorch, written without any of the trainer's code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.data import Batch

if TYPE_CHECKING:
    from megatron.fp8lm.training.trainer import Trainer

Weights = dict[str, torch.Tensor]


def _norm(model: ModelConfig, weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    gain = weights[f"{name}.weight"] + model.apply_layernorm_1p
    if model.normalization == "RMSNorm":
        return x * (x.square().mean(-1, keepdim=True) + model.norm_epsilon).rsqrt() * gain
    return F.layer_norm(x, gain.shape, gain, weights[f"{name}.bias"], model.norm_epsilon)


def _linear(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _rotate(model: ModelConfig, x: torch.Tensor) -> torch.Tensor:
    """Channel i and channel i + width/2 are one complex number, turned by position / base^(2i/width)."""
    half = int(model.kv_channels * model.rotary_percent) // 2
    angles = torch.arange(x.shape[-2])[:, None] * model.rotary_base ** (-torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def _attention(model: ModelConfig, qkv: torch.Tensor) -> torch.Tensor:
    share = model.num_attention_heads // model.num_query_groups
    qkv = qkv.unflatten(-1, (model.num_query_groups, share + 2, model.kv_channels)).permute(0, 2, 3, 1, 4)
    q, k, v = qkv.split([share, 1, 1], 2)
    if model.position_embedding_type == "rope":
        q, k = _rotate(model, q), _rotate(model, k)
    scores = q @ k.mT / math.sqrt(model.kv_channels)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ v).permute(0, 3, 1, 2, 4).flatten(2)


def loss(model: ModelConfig, weights: Weights, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """`weights` holds whole tensors under megatron-core's names."""
    table = weights["embedding.word_embeddings.weight"]
    x = table[tokens]
    if model.position_embedding_type == "learned_absolute":
        x = x + weights["embedding.position_embeddings.weight"][: tokens.shape[1]]
    for layer in (f"decoder.layers.{index}" for index in range(model.num_layers)):
        qkv = _linear(
            weights, f"{layer}.self_attention.linear_qkv", _norm(model, weights, f"{layer}.input_layernorm", x)
        )
        x = x + _linear(weights, f"{layer}.self_attention.linear_proj", _attention(model, qkv))
        inner = _linear(weights, f"{layer}.mlp.linear_fc1", _norm(model, weights, f"{layer}.pre_mlp_layernorm", x))
        if model.swiglu:
            inner = F.silu(inner[..., : model.ffn_hidden_size]) * inner[..., model.ffn_hidden_size :]
        else:
            inner = F.gelu(inner, approximate="tanh" if model.openai_gelu else "none")
        x = x + _linear(weights, f"{layer}.mlp.linear_fc2", inner)
    logits = _norm(model, weights, "decoder.final_layernorm", x) @ weights.get("output_layer.weight", table).T
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def worst_difference(trainer: Trainer, batches: Iterator[Batch], steps: int) -> float:
    """Train a copy of a one-process FP32 trainer's weights with torch.optim.AdamW beside it, at a constant rate.

    Returns the largest relative difference in any step's loss or gradient norm.
    """
    config, adam = trainer.config, trainer.config.optimizer
    weights = {
        entry.name: entry.slot.parameter.detach()[: entry.partition.shape[0]].clone().requires_grad_()
        for entry in trainer.entries
    }
    groups = [{"params": [w], "weight_decay": adam.weight_decay * (w.dim() > 1)} for w in weights.values()]
    optimizer = torch.optim.AdamW(groups, adam.lr, (adam.adam_beta1, adam.adam_beta2), adam.adam_eps)
    differences = []
    for _ in range(steps):
        micro = [next(batches) for _ in range(config.training.batches.final // config.training.micro_batch_size)]
        value = loss(config.model, weights, torch.cat([b.tokens for b in micro]), torch.cat([b.labels for b in micro]))
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), adam.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        ours = trainer.train_step(iter(micro))
        differences += [ours.loss / value.item() - 1, ours.grad_norm / norm.item() - 1]
    return float(torch.tensor(differences).abs().max())
