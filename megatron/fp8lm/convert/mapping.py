"""Which rows of each of our parameters make which of Transformers' tensors. Import and export both follow it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import torch

from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS

POSITION_EMBEDDINGS, OUTPUT_LAYER = "embedding.position_embeddings.weight", "output_layer.weight"
_QKV, _PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
_Q_NORM, _K_NORM = "self_attention.q_layernorm", "self_attention.k_layernorm"
_LAYER = "input_layernorm", _QKV, _PROJECTION, "pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2"


@dataclass(frozen=True)
class _Names:
    base: str  # the prefix of all but the head, which some files leave out
    words: str
    layers: str
    layer: Mapping[str, str]  # theirs by ours; several tensors are separated by spaces
    norm: str
    head: str = "lm_head"
    mixture: str = "mlp"  # holds the router, `gate`, and the `experts`
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def changing(self, modules: Mapping[str, str | None]) -> _Names:
        """With these in each layer, and without those that are None."""
        return replace(self, layer={ours: name for ours, name in {**self.layer, **modules}.items() if name})


def _layer(*names: str) -> dict[str, str]:
    return dict(zip(_LAYER, names, strict=True))


_LLAMA = _Names(
    "model.",
    "embed_tokens",
    "layers",
    _layer(
        "input_layernorm",
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attn.o_proj",
        "post_attention_layernorm",
        "mlp.gate_proj mlp.up_proj",
        "mlp.down_proj",
    ),
    "norm",
)
_QWEN3 = _LLAMA.changing({_Q_NORM: "self_attn.q_norm", _K_NORM: "self_attn.k_norm"})
_GEMMA3 = _QWEN3.changing(
    {
        "post_attention_layernorm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }
)
_GPT2 = _Names(
    "transformer.", "wte", "h", _layer("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"), "ln_f"
)
_NEOX = _Names(
    "gpt_neox.",
    "embed_in",
    "layers",
    _layer(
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
NAMES = MappingProxyType(
    {
        "gpt2": _GPT2,
        "gpt_neox": _NEOX,
        **dict.fromkeys(("llama", "mistral", "ministral", "qwen2"), _LLAMA),
        **dict.fromkeys(("qwen3", "qwen3_moe", "olmoe"), _QWEN3),
        "mixtral": replace(_LLAMA, mixture="block_sparse_moe", expert=("w1", "w3", "w2")),
        "olmo2": _GEMMA3.changing({"input_layernorm": None, "pre_mlp_layernorm": None}),
        "gemma3_text": _GEMMA3,
        "arcee": _LLAMA.changing({"mlp.linear_fc1": "mlp.up_proj"}),
    }
)


@dataclass(frozen=True)
class Rule:
    name: str
    shape: tuple[int, ...]
    parts: dict[str, torch.Tensor | None]  # their tensors, and our rows that each holds; None for all, in order
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    absent: bool = False  # a bias that their architecture always has and this model lacks
    stacked: int = 0  # the number of experts, where one 3-D tensor of theirs holds them all

    def their_shape(self, part: str) -> tuple[int, ...]:
        if self.stacked:
            return self.stacked, self.shape[0] // self.stacked, self.shape[1]
        rows = self.parts[part]
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        return shape[::-1] if self.transposed else shape

    def split(self, values: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        for part, rows in self.parts.items():
            taken = values if rows is None else values[rows]
            yield part, (taken.t() if self.transposed else taken).contiguous().view(self.their_shape(part))

    def join(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        joined = torch.cat([read(part).t() if self.transposed else read(part) for part in self.parts])
        orders = [rows for rows in self.parts.values() if rows is not None]
        return joined[torch.cat(orders).argsort()] if orders else joined.view(self.shape)


def rules(kind: str, model: ModelConfig, vocab_size: int, *, stacked: bool = False) -> list[Rule]:
    """For the whole model, in forward order. Experts are apart, as published, or `stacked`, as they are once loaded."""
    names, hidden = NAMES[kind], model.hidden_size
    found = [Rule(WORD_EMBEDDINGS, (vocab_size, hidden), {f"{names.base}{names.words}.weight": None})]
    if model.position_embedding_type == "learned_absolute":
        found.append(
            Rule(POSITION_EMBEDDINGS, (model.max_position_embeddings, hidden), {f"{names.base}wpe.weight": None})
        )
    linears = _linears(kind, model)
    for index in range(model.num_layers):
        for module, theirs in names.layer.items():
            ours = f"decoder.layers.{index}.{module}"
            modules = [f"{names.base}{names.layers}.{index}.{name}" for name in theirs.split()]
            if module not in linears:
                found += _norm(ours, modules[0], model, _norm_width(module, model))
                continue
            if module.startswith("mlp.") and model.has_experts(index + 1):
                continue
            shape, rows = linears[module]
            weights, biases = (
                {f"{m}.{end}": r for m, r in zip(modules, rows, strict=True)} for end in ("weight", "bias")
            )
            found.append(Rule(f"{ours}.weight", shape, weights, transposed=kind == "gpt2"))
            biased = model.add_bias_linear or (model.add_qkv_bias and module == _QKV)
            # But for Qwen2's, their attention has all of its biases or none.
            paired = kind != "qwen2" and model.add_qkv_bias and module == _PROJECTION
            if biased or paired or kind in ("gpt2", "gpt_neox"):
                found.append(Rule(f"{ours}.bias", shape[:1], biases, absent=not biased))
        if model.has_experts(index + 1):
            found += _mixture(names, model, index, stacked=stacked)
    found += _norm("decoder.final_layernorm", names.base + names.norm, model, hidden)
    if model.untie_embeddings_and_output_weights:
        found.append(Rule(OUTPUT_LAYER, (vocab_size, hidden), {f"{names.head}.weight": None}))
    return found


def _mixture(names: _Names, model: ModelConfig, index: int, *, stacked: bool) -> list[Rule]:
    count, inner, hidden = model.num_experts, model.moe_ffn_hidden_size, model.hidden_size
    assert count is not None and inner is not None
    ours = f"decoder.layers.{index}.mlp"
    theirs = f"{names.base}{names.layers}.{index}.{'mlp' if stacked else names.mixture}"
    found = [Rule(f"{ours}.router.weight", (count, hidden), {f"{theirs}.gate.weight": None})]
    for linear, shape, modules, stack in (
        ("linear_fc1", (count * 2 * inner, hidden), names.expert[:2], "gate_up_proj"),
        ("linear_fc2", (count * hidden, inner), names.expert[2:], "down_proj"),
    ):
        name = f"{ours}.experts.{linear}.weight"
        if stacked:
            found.append(Rule(name, shape, {f"{theirs}.experts.{stack}": None}, stacked=count))
        else:
            parts = [f"{theirs}.experts.{expert}.{module}.weight" for expert in range(count) for module in modules]
            found.append(Rule(name, shape, dict(zip(parts, torch.arange(shape[0]).chunk(len(parts)), strict=True))))
    return found


def _norm_width(module: str, model: ModelConfig) -> int:
    heads = {_Q_NORM: model.num_attention_heads, _K_NORM: model.num_query_groups}
    if module not in heads:
        return model.hidden_size
    return model.kv_channels * (heads[module] if model.qk_layernorm_across_heads else 1)


def _norm(ours: str, theirs: str, model: ModelConfig, width: int) -> list[Rule]:
    ends = ("weight", "bias") if model.normalization == "LayerNorm" else ("weight",)
    return [Rule(f"{ours}.{e}", (width,), {f"{theirs}.{e}": None}) for e in ends]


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
    fc1: list[torch.Tensor | None] = [*torch.arange(2 * inner).chunk(2)] if model.gated else [None]
    return {
        _QKV: ((rows.numel(), hidden), qkv),
        _PROJECTION: ((hidden, heads * model.kv_channels), [None]),
        "mlp.linear_fc1": ((len(fc1) * inner, hidden), fc1),
        "mlp.linear_fc2": ((hidden, inner), [None]),
    }
