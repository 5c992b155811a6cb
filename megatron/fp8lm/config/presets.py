"""Named sets of defaults, keyed like the flags. Any flag overrides them, and sizes that they derive follow it."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

_SHARED = {
    "position_embedding_type": "rope",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "bf16": True,
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "sequence_parallel": True,
    "lr": 3e-4,
    "lr_decay_style": "cosine",
    "lr_warmup_iters": 1000,
    "adam_beta2": 0.95,
    "weight_decay": 0.1,
    "eval_iters": 10,
    "log_interval": 10,
}
_MIN_LR_SHARE = 0.1
_GPT = {**_SHARED, "init_method_std": 0.0099, "vocab_size": 50257}
_LLAMA = {
    **_SHARED,
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
}


def _shape(layers: int, hidden: int, heads: int, tensor: int = 1, pipeline: int = 1) -> dict[str, int]:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": pipeline,
    }


def _budget(seq_length: int, micro_batch: int, batch_tokens: int, tokens: int = 100 * 10**9) -> dict[str, int]:
    return {
        "seq_length": seq_length,
        "micro_batch_size": micro_batch,
        "global_batch_size": batch_tokens // seq_length,
        "train_iters": tokens // batch_tokens,
    }


def _experts(count: int, chosen: int, *, aux_loss: float) -> dict[str, Any]:
    """Whole experts, dealt over one node."""
    return {
        "num_experts": count,
        "moe_router_topk": chosen,
        "moe_aux_loss_coeff": (aux_loss,),
        "expert_model_parallel_size": 8,
        "expert_tensor_parallel_size": 1,
    }


# The GPTs are those of FP8-LM (arXiv 2310.18313). The others have the released shapes and the 7B GPT's schedule.
PRESETS: Mapping[str, Mapping[str, Any]] = MappingProxyType(
    {
        "gpt-125m": {**_GPT, **_shape(12, 768, 12), **_budget(2048, 4, 2**20), "lr": 6e-4},
        "gpt-7b": {**_GPT, **_shape(32, 4096, 32), **_budget(2048, 2, 2**22)},
        "gpt-13b": {**_GPT, **_shape(40, 5120, 40, tensor=2), **_budget(2048, 2, 2**22)},
        "gpt-175b": {
            **_GPT,
            **_shape(96, 12288, 96, tensor=8, pipeline=4),
            **_budget(2048, 1, 2**20, tokens=40 * 10**9),
            "lr": 3e-5,
        },
        "llama2-7b": {
            **_LLAMA,
            **_shape(32, 4096, 32),
            **_budget(4096, 1, 2**22),
            "ffn_hidden_size": 11008,
            "tokenizer_type": "Llama2Tokenizer",
            "vocab_size": 32000,
        },
        "llama3-8b": {
            **_LLAMA,
            **_shape(32, 4096, 32),
            **_budget(8192, 1, 2**22),
            "ffn_hidden_size": 14336,
            "group_query_attention": True,
            "num_query_groups": 8,
            "rotary_base": 500000,
            "tokenizer_type": "HuggingFaceTokenizer",
            "vocab_size": 128256,
        },
        "qwen3-8b": {
            **_LLAMA,
            **_shape(36, 4096, 32),
            **_budget(4096, 1, 2**22),
            "ffn_hidden_size": 12288,
            "group_query_attention": True,
            "num_query_groups": 8,
            "qk_layernorm": True,
            "norm_epsilon": 1e-6,
            "rotary_base": 1000000,
            "tokenizer_type": "HuggingFaceTokenizer",
            "vocab_size": 151936,
        },
        "mixtral-8x7b": {
            **_LLAMA,
            **_shape(32, 4096, 32),
            **_budget(4096, 1, 2**22),
            **_experts(8, 2, aux_loss=0.02),
            "ffn_hidden_size": 14336,
            "group_query_attention": True,
            "num_query_groups": 8,
            "rotary_base": 1000000,
            "tokenizer_type": "Llama2Tokenizer",
            "vocab_size": 32000,
        },
        "qwen3-30b-a3b": {
            **_LLAMA,
            **_shape(48, 2048, 32),
            **_budget(4096, 1, 2**22),
            **_experts(128, 8, aux_loss=0.001),
            "ffn_hidden_size": 6144,
            "moe_ffn_hidden_size": 768,
            "kv_channels": 128,
            "group_query_attention": True,
            "num_query_groups": 4,
            "qk_layernorm": True,
            "norm_epsilon": 1e-6,
            "rotary_base": 1000000,
            "tokenizer_type": "HuggingFaceTokenizer",
            "vocab_size": 151936,
        },
    }
)

# A flag on the left withdraws the preset's value on the right.
_DISPLACES = (
    ("fp16", "bf16"),
    ("train_samples", "train_iters"),
    ("step_batch_size_schedule", "global_batch_size"),
    ("lr_warmup_samples", "lr_warmup_iters"),
    ("lr_warmup_fraction", "lr_warmup_iters"),
    ("lr_warmup_iters", "lr_warmup_fraction"),
    ("lr_warmup_samples", "lr_warmup_fraction"),
    ("vocab_file", "tokenizer_type"),
)


def undisplaced(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that no given flag contradicts."""
    withdrawn = {displaced for flag, displaced in _DISPLACES if flag in given}
    return {key: value for key, value in defaults.items() if key not in withdrawn}


def defaults_for(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's values, adjusted to the flags that were given with it."""
    preset = PRESETS[name]
    defaults, merged = undisplaced(preset, given), {**preset, **given}
    defaults["min_lr"] = merged["lr"] * _MIN_LR_SHARE
    defaults["overlap_param_gather"] = merged["use_distributed_optimizer"]
    scale = merged["hidden_size"] / preset["hidden_size"]
    for key in preset.keys() & {"ffn_hidden_size", "moe_ffn_hidden_size"}:
        defaults[key] = max(1, round(preset[key] * scale / 64)) * 64
    if "kv_channels" in preset:
        channels = preset["kv_channels"] * scale * preset["num_attention_heads"] / merged["num_attention_heads"]
        defaults["kv_channels"] = max(1, round(channels / 2)) * 2
    if "num_query_groups" in preset:
        # The fewest groups that keep the preset's share of the heads and can be split over tensor-parallel ranks.
        heads, tensor = merged["num_attention_heads"], merged["tensor_model_parallel_size"]
        least = heads * preset["num_query_groups"] / preset["num_attention_heads"]
        candidates = (heads // size for size in range(preset["num_attention_heads"], 0, -1) if heads % size == 0)
        defaults["num_query_groups"] = next((n for n in candidates if n >= least and n % tensor == 0), heads)
    return defaults
