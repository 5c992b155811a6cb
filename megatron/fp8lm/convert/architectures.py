"""A model's shape as Transformers' config.json gives it, in both directions.

Configs are written with the keys of Transformers 4, which release 5 and the inference servers all read.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.config.architecture import as_flag, model_defaults
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.convert import mixtures, positions
from megatron.fp8lm.convert.settings import Settings
from megatron.fp8lm.errors import UserError


@dataclass(frozen=True)
class Family:
    name: str  # of Transformers' class
    traits: Mapping[str, Any] = field(default_factory=dict)  # our settings that it fixes; see _STRUCTURE
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for its keys that a config.json leaves out
    biases: tuple[str, ...] = ()  # the keys by which its linear layers can have them
    windows: bool = False


# Each family has one value for each of these: that in its `traits`, or else the flag's default.
_STRUCTURE = (
    "normalization",
    "swiglu",
    "geglu",
    "qk_layernorm",
    "qk_layernorm_across_heads",
    "norm_placement",
    "scale_embeddings",
)
_LLAMA = MappingProxyType({"normalization": "RMSNorm", "swiglu": True})
_ATTENTION, _BOTH = ("attention_bias",), ("attention_bias", "mlp_bias")
FAMILIES = MappingProxyType(
    {
        "gpt2": Family("GPT2LMHeadModel", defaults={"tie_word_embeddings": True}),
        "gpt_neox": Family("GPTNeoXForCausalLM"),
        "llama": Family("LlamaForCausalLM", _LLAMA, biases=_BOTH),
        "mistral": Family("MistralForCausalLM", _LLAMA, {"num_key_value_heads": 8}, windows=True),
        "ministral": Family("MinistralForCausalLM", _LLAMA, {"num_key_value_heads": 8}, windows=True),
        "qwen2": Family("Qwen2ForCausalLM", _LLAMA, windows=True),
        "qwen3": Family(
            "Qwen3ForCausalLM", {**_LLAMA, "qk_layernorm": True}, {"head_dim": 128}, _ATTENTION, windows=True
        ),
        "olmo2": Family(
            "Olmo2ForCausalLM",
            {**_LLAMA, "qk_layernorm": True, "qk_layernorm_across_heads": True, "norm_placement": "post"},
            {"rms_norm_eps": 1e-5},
            _ATTENTION,
        ),
        "gemma3_text": Family(
            "Gemma3ForCausalLM",
            {
                "normalization": "RMSNorm",
                "apply_layernorm_1p": True,
                "geglu": True,
                "qk_layernorm": True,
                "norm_placement": "both",
                "scale_embeddings": True,
            },
            {
                "vocab_size": 262208,
                "num_attention_heads": 8,
                "num_key_value_heads": 4,
                "head_dim": 256,
                "max_position_embeddings": 131072,
                "tie_word_embeddings": True,
            },
            _ATTENTION,
            windows=True,
        ),
        "arcee": Family(
            "ArceeForCausalLM", {"normalization": "RMSNorm", "squared_relu": True}, {"rms_norm_eps": 1e-5}, _BOTH
        ),
        "mixtral": Family(
            "MixtralForCausalLM",
            _LLAMA,
            {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
            windows=True,
        ),
        "qwen3_moe": Family(
            "Qwen3MoeForCausalLM",
            {**_LLAMA, "qk_layernorm": True},
            {"num_key_value_heads": 4},
            _ATTENTION,
            windows=True,
        ),
        "olmoe": Family(
            "OlmoeForCausalLM",
            {**_LLAMA, "qk_layernorm": True, "qk_layernorm_across_heads": True},
            {"rms_norm_eps": 1e-5},
            _ATTENTION,
        ),
    }
)
CLASSES = MappingProxyType({kind: family.name for kind, family in FAMILIES.items()})
_SEQUENCE = 2048  # an imported model's default --seq-length, where it reaches that far
_ACTIVATIONS = ("swiglu", "geglu", "squared_relu")
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# Our field, and its key in GPT-2's config and in the others'.
_SIZES = (
    ("num_layers", "n_layer", "num_hidden_layers"),
    ("hidden_size", "n_embd", "hidden_size"),
    ("num_attention_heads", "n_head", "num_attention_heads"),
    ("ffn_hidden_size", "n_inner", "intermediate_size"),
    ("max_position_embeddings", "n_positions", "max_position_embeddings"),
)


def is_multimodal(values: Mapping[str, Any]) -> bool:
    """Whether the language model is a part of a larger one, as in Gemma 3 from 4B on."""
    return values.get("model_type") == "gemma3"


def read_config(values: Mapping[str, Any], origin: str) -> tuple[str, ModelConfig, int]:
    """The model's type, its shape and its vocabulary size."""
    if values.get("quantization_config"):
        raise UserError(f"{origin} is quantised (quantization_config): import the model that it was made from")
    if is_multimodal(values):
        outer = {"model_type": "gemma3_text", "tie_word_embeddings": values.get("tie_word_embeddings", True)}
        values = {**Settings(values, origin).part("text_config").values, **outer}
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"{origin} has the architecture {kind!r}, which is not supported: use {', '.join(FAMILIES)}")
    config = Settings({**FAMILIES[kind].defaults, **values}, origin)
    hidden = config.size("n_embd" if kind == "gpt2" else "hidden_size")
    inner = 4 * hidden if kind == "gpt2" else None
    sizes: dict[str, Any] = {
        ours: config.size(gpt2 if kind == "gpt2" else other, inner if ours == "ffn_hidden_size" else None)
        for ours, gpt2, other in _SIZES
    }
    heads = sizes["num_attention_heads"]
    model = ModelConfig(
        **sizes,
        **FAMILIES[kind].traits,
        num_query_groups=heads,
        kv_channels=hidden // heads,
        seq_length=0,
        untie_embeddings_and_output_weights=not config.get("tie_word_embeddings"),
    )
    read = {"gpt2": _read_gpt2, "gpt_neox": _read_neox, "gemma3_text": _read_gemma}.get(kind, _read_llama)
    model = read(config, model)
    if kind in mixtures.COUNTS:
        model = mixtures.read_mixture(config, model)
    return kind, replace(model, seq_length=min(model.max_position_embeddings, _SEQUENCE)), config.size("vocab_size")


def _read_ungated(config: Settings, model: ModelConfig, key: str, default: str) -> ModelConfig:
    activation = config.only(key, default, "gelu", *_TANH_GELUS, "relu2")
    return replace(model, openai_gelu=activation in _TANH_GELUS, squared_relu=activation == "relu2")


def _read_gpt2(config: Settings, model: ModelConfig) -> ModelConfig:
    config.only("scale_attn_weights", True, True)
    config.only("scale_attn_by_inverse_layer_idx", False, False)
    config.only("add_cross_attention", False, False)
    return replace(
        _read_ungated(config, model, "activation_function", "gelu_new"),
        norm_epsilon=config.real("layer_norm_epsilon", 1e-5),
        hidden_dropout=config.real("resid_pdrop", 0.1),
        attention_dropout=config.real("attn_pdrop", 0.1),
    )


def _read_neox(config: Settings, model: ModelConfig) -> ModelConfig:
    config.only("use_parallel_residual", True, False)
    config.only("attention_bias", True, True)
    model = positions.read_rope(config, model, config.get("rotary_emb_base"), config.get("rotary_pct", 0.25))
    return replace(
        _read_ungated(config, model, "hidden_act", "gelu"),
        norm_epsilon=config.real("layer_norm_eps", 1e-5),
        hidden_dropout=config.real("hidden_dropout", 0.0),
        attention_dropout=config.real("attention_dropout", 0.0),
    )


def _read_shared(config: Settings, model: ModelConfig) -> ModelConfig:
    """What Llama and all its descendants say in the same words."""
    kind = config.get("model_type")
    family = FAMILIES[kind]
    biased = {key for key in family.biases if config.get(key)}
    if "mlp_bias" in biased:
        config.only("attention_bias", False, True)
    return replace(
        positions.read_window(config, model) if family.windows else model,
        num_query_groups=config.size("num_key_value_heads", model.num_attention_heads),
        kv_channels=config.size("head_dim", model.kv_channels),
        norm_epsilon=config.real("rms_norm_eps", 1e-6),
        add_bias_linear="mlp_bias" in biased,
        add_qkv_bias=kind == "qwen2" or biased == {"attention_bias"},
        hidden_dropout=0.0,
        attention_dropout=config.real("attention_dropout", 0.0),
    )


def _read_llama(config: Settings, model: ModelConfig) -> ModelConfig:
    activations = ("relu2",) if model.squared_relu else ("silu", "swish")
    config.only("hidden_act", activations[0], *activations)
    return positions.read_rope(config, _read_shared(config, model), config.get("rope_theta"))


def _read_gemma(config: Settings, model: ModelConfig) -> ModelConfig:
    config.only("hidden_activation", "gelu_pytorch_tanh", *_TANH_GELUS)
    config.only("use_bidirectional_attention", False, False)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        config.only(key, None, None)
    model = positions.read_gemma_rope(config, _read_shared(config, model))
    divisor = config.positive("query_pre_attn_scalar", 256)
    return replace(model, softmax_scale=None if divisor == model.kv_channels else divisor**-0.5)


def write_config(model: ModelConfig, vocab_size: int, *, as_llama: bool = False) -> dict[str, Any]:
    """The config of the architecture that expresses this model.

    Llama can stand in for a Qwen2 without a window, with a bias of zeros on the attention's output.
    """
    kind = _kind_of(model)
    kind = "llama" if as_llama and kind == "qwen2" else kind
    _check_expressed(kind, model)
    values: dict[str, Any] = {"architectures": [CLASSES[kind]], "model_type": kind, "vocab_size": vocab_size}
    values |= {gpt2 if kind == "gpt2" else other: getattr(model, ours) for ours, gpt2, other in _SIZES}
    values["tie_word_embeddings"] = not model.untie_embeddings_and_output_weights
    activation = "relu2" if model.squared_relu else "gelu_new" if model.openai_gelu else "gelu"
    if kind == "gpt2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop"), model.hidden_dropout)
        others = {"activation_function": activation, "layer_norm_epsilon": model.norm_epsilon}
        return values | others | dropouts | {"attn_pdrop": model.attention_dropout}

    values["attention_dropout"] = model.attention_dropout
    if scaling := positions.rope_scaling(model):
        values["rope_scaling"] = scaling
    if kind == "gpt_neox":
        values |= {"rotary_emb_base": model.rotary_base, "rotary_pct": model.rotary_percent, "hidden_act": activation}
        others = {"layer_norm_eps": model.norm_epsilon, "hidden_dropout": model.hidden_dropout}
        return values | others | {"use_parallel_residual": False}

    family = FAMILIES[kind]
    values |= {"num_key_value_heads": model.num_query_groups, "head_dim": model.kv_channels}
    values |= {"rms_norm_eps": model.norm_epsilon, "rope_theta": float(model.rotary_base)}
    biases = {"attention_bias": model.add_bias_linear or model.add_qkv_bias, "mlp_bias": model.add_bias_linear}
    values |= {key: biases[key] for key in family.biases}
    values |= positions.write_window(model, kind) if family.windows else {}
    values |= mixtures.write_mixture(model, kind) if kind in mixtures.COUNTS else {}
    if kind != "gemma3_text":
        return values | {"hidden_act": "silu" if model.swiglu else activation}
    return values | {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": round(_logit_divisor(model)),
        "rope_local_base_freq": float(model.window_rotary_base or model.rotary_base),
    }


def _logit_divisor(model: ModelConfig) -> float:
    """Attention's logits are divided by the square root of this."""
    return model.kv_channels if model.softmax_scale is None else model.softmax_scale**-2


def _kind_of(model: ModelConfig) -> str:
    """The architecture that comes nearest."""
    if model.num_experts is not None:
        return "olmoe" if model.qk_layernorm_across_heads else "qwen3_moe" if model.qk_layernorm else "mixtral"
    if model.geglu:
        return "gemma3_text"
    if not model.swiglu:
        if model.squared_relu and model.normalization == "RMSNorm":
            return "arcee"
        return "gpt_neox" if model.uses_rope else "gpt2"
    if model.qk_layernorm:
        return "olmo2" if model.qk_layernorm_across_heads else "qwen3"
    if model.add_qkv_bias and not model.add_bias_linear:
        return "qwen2"
    slides = positions.sliding_layers(model)
    return "mistral" if all(slides) else "ministral" if any(slides) else "llama"


def _check_expressed(kind: str, model: ModelConfig) -> None:
    if model.spec is not None:
        raise UserError(f"Transformers has no architecture for a layer of your own: --spec {' '.join(model.spec)}")
    family, gemma, gpt = FAMILIES[kind], kind == "gemma3_text", kind in ("gpt2", "gpt_neox")
    fixed = model_defaults() | dict(family.traits)
    slides, divisor = any(positions.sliding_layers(model)), _logit_divisor(model)
    lacking = {key: getattr(model, key) != fixed[key] for key in _STRUCTURE} | {
        "position_embedding_type": model.position_embedding_type == "none" if gpt else not model.uses_rope,
        "rotary_percent": not gpt and model.rotary_percent != 1,
        "rotary_seq_len_interpolation_factor": model.use_rope_scaling and model.rotary_seq_len_interpolation_factor,
        "yarn_correction_range_round_to_int": gemma and not model.yarn_correction_range_round_to_int,
        "num_query_groups": gpt and model.num_query_groups != model.num_attention_heads,
        "kv_channels": gpt and model.kv_channels * model.num_attention_heads != model.hidden_size,
        "softmax_scale": not math.isclose(divisor, round(divisor) if gemma else model.kv_channels, rel_tol=1e-5),
        "window_size": slides and not family.windows,
        "window_rotary_base": slides and not gemma and model.window_rotary_base,
    }
    if kind in mixtures.COUNTS:
        lacking |= mixtures.unexpressed(model, kind)
        lacking["add_qkv_bias"] = model.add_qkv_bias and not family.biases
        lacking["window_attn_skip_freq"] = slides and not all(positions.sliding_layers(model))
        lacking["kv_channels"] = kind == "olmoe" and model.kv_channels * model.num_attention_heads != model.hidden_size
    named = [as_flag(key, getattr(model, key)) for key, differs in lacking.items() if differs]
    if model.add_bias_linear and not gpt and "mlp_bias" not in family.biases:
        named.append("biases (no --disable-bias-linear)")
    if gemma and slides and model.window_rotary_base is None and positions.rope_scaling(model):
        named.append("a scaled RoPE in its windows (no --window-rotary-base)")
    if named:
        activation = next((as_flag(key, True) for key in _ACTIVATIONS if getattr(model, key)), "GELU")
        context = "" if kind in mixtures.COUNTS else f"{activation} with "  # which chose a dense model's family
        raise UserError(
            f"Transformers' nearest architecture, {family.name}, cannot express {context}{' and '.join(named)}; "
            "--format megatron-core exports whatever Megatron has flags for"
        )
