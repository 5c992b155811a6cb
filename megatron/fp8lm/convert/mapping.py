"""Which rows of each of our parameters make which of Transformers' tensors. Import and export both follow it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MappingProxyType

import torch

from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS

POSITION_EMBEDDINGS, OUTPUT_LAYER = "embedding.position_embeddings.weight", "output_layer.weight"
_LAYER = (
    "input_layernorm",
    "self_attention.linear_qkv",
    "self_attention.linear_proj",
    "pre_mlp_layernorm",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)


@dataclass(frozen=True)
class _Names:
    base: str  # the prefix of all but the head, which some files leave out
    words: str
    layers: str
    layer: tuple[str, ...]  # in the order of _LAYER; several tensors are separated by spaces
    norm: str
    head: str = "lm_head"


_LLAMA = _Names(
    "model.",
    "embed_tokens",
    "layers",
    (
        "input_layernorm",
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attn.o_proj",
        "post_attention_layernorm",
        "mlp.gate_proj mlp.up_proj",
        "mlp.down_proj",
    ),
    "norm",
)
_GPT2 = _Names(
    "transformer.", "wte", "h", ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"), "ln_f"
)
_NEOX = _Names(
    "gpt_neox.",
    "embed_in",
    "layers",
    (
        "input_layernorm",
        "attention.query_key_value",
        "attention.dense",
        "post_attention_layernorm",
        "mlp.dense_h_to_4h",
        "mlp.dense_4h_to_h",
    ),
    "final_layer_norm",
    "embed_out",
)
NAMES = MappingProxyType({"gpt2": _GPT2, "gpt_neox": _NEOX, "llama": _LLAMA, "mistral": _LLAMA, "qwen2": _LLAMA})


@dataclass(frozen=True)
class Rule:
    name: str
    shape: tuple[int, ...]
    parts: dict[str, torch.Tensor | None]  # their tensors, and our rows that each holds; None for all, in order
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    absent: bool = False  # a bias that their architecture always has and this model lacks

    def their_shape(self, part: str) -> tuple[int, ...]:
        rows = self.parts[part]
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        return shape[::-1] if self.transposed else shape

    def split(self, values: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        for part, rows in self.parts.items():
            taken = values if rows is None else values[rows]
            yield part, (taken.t() if self.transposed else taken).contiguous()

    def join(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        stacked = torch.cat([read(part).t() if self.transposed else read(part) for part in self.parts])
        orders = [rows for rows in self.parts.values() if rows is not None]
        return stacked[torch.cat(orders).argsort()] if orders else stacked


def rules(kind: str, model: ModelConfig, vocab_size: int) -> list[Rule]:
    """For the whole model, in forward order."""
    names, hidden = NAMES[kind], model.hidden_size
    found = [Rule(WORD_EMBEDDINGS, (vocab_size, hidden), {f"{names.base}{names.words}.weight": None})]
    if model.position_embedding_type == "learned_absolute":
        found.append(
            Rule(POSITION_EMBEDDINGS, (model.max_position_embeddings, hidden), {f"{names.base}wpe.weight": None})
        )
    linears = _linears(kind, model)
    for index in range(model.num_layers):
        for module, theirs in zip(_LAYER, names.layer, strict=True):
            ours = f"decoder.layers.{index}.{module}"
            modules = [f"{names.base}{names.layers}.{index}.{name}" for name in theirs.split()]
            if module not in linears:
                found += _norm(ours, modules[0], model)
                continue
            shape, rows = linears[module]
            weights, biases = (
                {f"{m}.{end}": r for m, r in zip(modules, rows, strict=True)} for end in ("weight", "bias")
            )
            found.append(Rule(f"{ours}.weight", shape, weights, transposed=kind == "gpt2"))
            biased = model.add_bias_linear or (model.add_qkv_bias and module.endswith("qkv"))
            # Llama's attention has all of its biases or none.
            paired = kind == "llama" and model.add_qkv_bias and module.endswith("linear_proj")
            if biased or paired or names is not _LLAMA:
                found.append(Rule(f"{ours}.bias", shape[:1], biases, absent=not biased))
    found += _norm("decoder.final_layernorm", names.base + names.norm, model)
    if model.untie_embeddings_and_output_weights:
        found.append(Rule(OUTPUT_LAYER, (vocab_size, hidden), {f"{names.head}.weight": None}))
    return found


def _norm(ours: str, theirs: str, model: ModelConfig) -> list[Rule]:
    ends = ("weight", "bias") if model.normalization == "LayerNorm" else ("weight",)
    return [Rule(f"{ours}.{e}", (model.hidden_size,), {f"{theirs}.{e}": None}) for e in ends]


def _linears(kind: str, model: ModelConfig) -> dict[str, tuple[tuple[int, int], list[torch.Tensor | None]]]:
    """Each linear layer's shape, and the rows of each of their tensors."""
    hidden, inner, heads, groups = (
        model.hidden_size,
        model.ffn_hidden_size,
        model.num_attention_heads,
        model.num_query_groups,
    )
    # Ours go group by group: its queries, its key, its value. So do GPT-NeoX's, with one head to a group.
    rows = torch.arange((heads + 2 * groups) * model.kv_channels).view(groups, -1, model.kv_channels)
    apart = [rows[:, :-2].flatten(), rows[:, -2].flatten(), rows[:, -1].flatten()]
    qkv: list[torch.Tensor | None] = (
        [None] if kind == "gpt_neox" else [torch.cat(apart)] if kind == "gpt2" else [*apart]
    )
    fc1: list[torch.Tensor | None] = [*torch.arange(2 * inner).chunk(2)] if model.swiglu else [None]
    return {
        "self_attention.linear_qkv": ((rows.numel(), hidden), qkv),
        "self_attention.linear_proj": ((hidden, heads * model.kv_channels), [None]),
        "mlp.linear_fc1": ((len(fc1) * inner, hidden), fc1),
        "mlp.linear_fc2": ((hidden, inner), [None]),
    }
