"""A model's shape as Transformers' config.json gives it, in both directions.

Configs are written with the keys of Transformers 4, which release 5 and the inference servers all read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.errors import UserError

CLASSES = MappingProxyType(
    {
        "gpt2": "GPT2LMHeadModel",
        "gpt_neox": "GPTNeoXForCausalLM",
        "llama": "LlamaForCausalLM",
        "mistral": "MistralForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
    }
)
_SEQUENCE = 2048  # an imported model's default --seq-length, where it reaches that far
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LLAMA3_BANDS = MappingProxyType(
    {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
)
# Our field, and its key in GPT-2's config and in the others'.
_SIZES = (
    ("num_layers", "n_layer", "num_hidden_layers"),
    ("hidden_size", "n_embd", "hidden_size"),
    ("num_attention_heads", "n_head", "num_attention_heads"),
    ("ffn_hidden_size", "n_inner", "intermediate_size"),
    ("max_position_embeddings", "n_positions", "max_position_embeddings"),
)


class _Settings:
    """A config.json, whose mistakes and unsupported values are refused by name."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin = values, origin

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**53 or value % 1:
            raise UserError(f"{self.origin}: {key} must be a whole number above zero, not {value!r}")
        return int(value)

    def real(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 2**53:
            raise UserError(f"{self.origin}: {key} must be a number, not {value!r}")
        return float(value)

    def only(self, key: str, default: Any, *supported: Any) -> Any:
        value = self.get(key, default)
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise UserError(f"{self.origin} is not supported: its {key} is {value!r}, and fp8-lm has only {choices}")
        return value


def read_config(values: Mapping[str, Any], origin: str) -> tuple[str, ModelConfig, int]:
    """The model's type, its shape and its vocabulary size."""
    config, kind = _Settings(values, origin), values.get("model_type")
    if not isinstance(kind, str) or kind not in CLASSES:
        raise UserError(f"{origin} has the architecture {kind!r}, which is not supported: use {', '.join(CLASSES)}")
    if config.get("quantization_config"):
        raise UserError(f"{origin} is quantised (quantization_config): import the model that it was made from")
    hidden = config.size("n_embd" if kind == "gpt2" else "hidden_size")
    inner = 4 * hidden if kind == "gpt2" else None
    sizes: dict[str, Any] = {
        field: config.size(gpt2 if kind == "gpt2" else other, inner if field == "ffn_hidden_size" else None)
        for field, gpt2, other in _SIZES
    }
    heads = sizes["num_attention_heads"]
    model = ModelConfig(
        **sizes,
        num_query_groups=heads,
        kv_channels=hidden // heads,
        seq_length=0,
        untie_embeddings_and_output_weights=not config.get("tie_word_embeddings", kind == "gpt2"),
    )
    model = {"gpt2": _read_gpt2, "gpt_neox": _read_neox}.get(kind, _read_llama)(config, model)
    return kind, replace(model, seq_length=min(model.max_position_embeddings, _SEQUENCE)), config.size("vocab_size")


def _read_gpt2(config: _Settings, model: ModelConfig) -> ModelConfig:
    config.only("scale_attn_weights", True, True)
    config.only("scale_attn_by_inverse_layer_idx", False, False)
    config.only("add_cross_attention", False, False)
    return replace(
        model,
        openai_gelu=config.only("activation_function", "gelu_new", "gelu", *_TANH_GELUS) != "gelu",
        norm_epsilon=config.real("layer_norm_epsilon", 1e-5),
        hidden_dropout=config.real("resid_pdrop", 0.1),
        attention_dropout=config.real("attn_pdrop", 0.1),
    )


def _read_neox(config: _Settings, model: ModelConfig) -> ModelConfig:
    config.only("use_parallel_residual", True, False)
    config.only("attention_bias", True, True)
    return replace(
        _read_rope(config, model, config.get("rotary_emb_base"), config.get("rotary_pct", 0.25)),
        openai_gelu=config.only("hidden_act", "gelu", "gelu", *_TANH_GELUS) != "gelu",
        norm_epsilon=config.real("layer_norm_eps", 1e-5),
        hidden_dropout=config.real("hidden_dropout", 0.0),
        attention_dropout=config.real("attention_dropout", 0.0),
    )


def _read_llama(config: _Settings, model: ModelConfig) -> ModelConfig:
    kind, positions = config.get("model_type"), model.max_position_embeddings
    config.only("hidden_act", "silu", "silu", "swish")
    biased = kind == "llama" and bool(config.get("mlp_bias"))
    if kind == "llama":
        config.only("attention_bias", False, biased)
    # Within its window, sliding attention is full attention.
    sliding = kind == "mistral" or (kind == "qwen2" and config.get("use_sliding_window"))
    if sliding and config.values.get("sliding_window", 4096) is not None:
        positions = min(positions, config.size("sliding_window", 4096))
    return replace(
        _read_rope(config, model, config.get("rope_theta"), None),
        num_query_groups=config.size("num_key_value_heads", model.num_attention_heads),
        kv_channels=config.size("head_dim", model.kv_channels),
        max_position_embeddings=positions,
        normalization="RMSNorm",
        norm_epsilon=config.real("rms_norm_eps", 1e-6),
        swiglu=True,
        add_bias_linear=biased,
        add_qkv_bias=kind == "qwen2",
        hidden_dropout=0.0,
        attention_dropout=config.real("attention_dropout", 0.0),
    )


def _read_rope(config: _Settings, model: ModelConfig, base: Any, share: Any) -> ModelConfig:
    """`share` is None for an architecture that always turns whole heads."""
    values = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(values, dict):
        raise UserError(f"{config.origin}: the rotary settings must be an object, not {values!r}")
    rope = _Settings(values, config.origin)
    if rope.only("rope_type", rope.get("type", "default"), "default", "llama3") == "llama3":
        for key, value in _LLAMA3_BANDS.items():
            rope.only(key, value, value)
        model = replace(model, use_rope_scaling=True, rope_scaling_factor=rope.real("factor", 8.0))
    if share is None:
        share = rope.only("partial_rotary_factor", config.get("partial_rotary_factor", 1.0), 1.0)
    return replace(
        model,
        position_embedding_type="rope",
        rotary_base=rope.size("rope_theta", base or 10000),
        rotary_percent=rope.real("partial_rotary_factor", share),
    )


def write_config(model: ModelConfig, vocab_size: int, *, as_llama: bool = False) -> dict[str, Any]:
    """The config of the architecture that expresses this model.

    Llama can stand in for Qwen2, with a bias of zeros on the attention's output.
    """
    kind = _kind_of(model)
    kind = "llama" if as_llama and kind == "qwen2" else kind
    values: dict[str, Any] = {"architectures": [CLASSES[kind]], "model_type": kind, "vocab_size": vocab_size}
    values |= {gpt2 if kind == "gpt2" else other: getattr(model, field) for field, gpt2, other in _SIZES}
    values["tie_word_embeddings"] = not model.untie_embeddings_and_output_weights
    gelu = "gelu_new" if model.openai_gelu else "gelu"
    if kind == "gpt2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop"), model.hidden_dropout)
        others = {"activation_function": gelu, "layer_norm_epsilon": model.norm_epsilon}
        return values | others | dropouts | {"attn_pdrop": model.attention_dropout}

    values["attention_dropout"] = model.attention_dropout
    if model.use_rope_scaling:
        values["rope_scaling"] = {"rope_type": "llama3", "factor": model.rope_scaling_factor, **_LLAMA3_BANDS}
    if kind == "gpt_neox":
        rope = {"rotary_emb_base": model.rotary_base, "rotary_pct": model.rotary_percent}
        others = {"hidden_act": gelu, "layer_norm_eps": model.norm_epsilon, "hidden_dropout": model.hidden_dropout}
        return values | rope | others | {"use_parallel_residual": False}

    values |= {"num_key_value_heads": model.num_query_groups, "head_dim": model.kv_channels, "hidden_act": "silu"}
    values |= {"rms_norm_eps": model.norm_epsilon, "rope_theta": float(model.rotary_base)}
    biases = {"attention_bias": model.add_bias_linear or model.add_qkv_bias, "mlp_bias": model.add_bias_linear}
    return values | (biases if kind == "llama" else {"use_sliding_window": False})


def _kind_of(model: ModelConfig) -> str:
    positions = f"--position-embedding-type {model.position_embedding_type}"
    if model.swiglu:
        kind, family = "qwen2" if model.add_qkv_bias and not model.add_bias_linear else "llama", "--swiglu"
        lacking = {
            "--normalization LayerNorm": model.normalization != "RMSNorm",
            positions: model.position_embedding_type != "rope",
            f"--rotary-percent {model.rotary_percent}": model.rotary_percent != 1,
        }
    else:
        kind, family = "gpt_neox" if model.position_embedding_type == "rope" else "gpt2", "GELU"
        lacking = {
            "--normalization RMSNorm": model.normalization != "LayerNorm",
            positions: model.position_embedding_type == "none",
            "--group-query-attention": model.num_query_groups != model.num_attention_heads,
            f"--kv-channels {model.kv_channels}": model.kv_channels * model.num_attention_heads != model.hidden_size,
        }
    if named := [flag for flag, present in lacking.items() if present]:
        raise UserError(
            f"GPT-2, GPT-NeoX and Llama cannot express {family} with {' and '.join(named)}; "
            "--format megatron-core exports any architecture"
        )
    return kind
