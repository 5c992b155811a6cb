"""Rules among the flags of the model's positions, windows, norms and activation function."""

from __future__ import annotations

from dataclasses import MISSING, fields, replace
from typing import Any

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.schema import ModelConfig

YARN = (
    "rotary_scaling_factor",
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
    "mscale",
    "mscale_all_dim",
)
_POSITIONS, _LINEAR = "position_embedding_type", "rotary_seq_len_interpolation_factor"


def model_defaults() -> dict[str, Any]:
    return {field.name: field.default for field in fields(ModelConfig) if field.default is not MISSING}


def as_flag(key: str, value: object) -> str:
    """A model's setting, for a message."""
    name = "--" + key.replace("_", "-")
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if key == "window_size" and isinstance(value, tuple):
        return f"{name} {value[0]},{value[1]}"
    return f"{name} {list(value) if isinstance(value, tuple) else value}"


def check_architecture_flags(args: Arguments) -> None:
    if args.readable(_POSITIONS):
        kind = args[_POSITIONS]
        rotary = "rotary_base", "rotary_percent", "no_position_embedding", "window_rotary_base"
        args.refuse_without(kind in ("rope", "yarn"), "--position-embedding-type rope", *rotary)
        args.refuse_without(kind == "rope", "--position-embedding-type rope", "use_rope_scaling", _LINEAR)
        args.refuse_without(kind == "yarn", "--position-embedding-type yarn", *YARN)
    args.refuse_without(args["use_rope_scaling"], "--use-rope-scaling", "rope_scaling_factor")
    if args.readable("window_size"):
        args.refuse_without(args["window_size"], "--window-size", "window_attn_skip_freq", "window_rotary_base")
    args.refuse_without(args["qk_layernorm"], "--qk-layernorm", "qk_layernorm_across_heads")
    args.at_most_one("swiglu", "geglu", "squared_relu", "openai_gelu")


def settle_architecture(args: Arguments, model: ModelConfig) -> ModelConfig:
    """Check the settings against the model's sizes. YaRN replaces any other scaling that a checkpoint had."""
    rotated = int(model.kv_channels * model.rotary_percent)
    if model.uses_rope and (rotated == 0 or rotated % 2):
        args.errors.append(
            f"RoPE turns pairs of channels, but {args.show('rotary_percent', 1.0)} of a head's "
            f"{model.kv_channels} (--kv-channels) is {rotated}"
        )
    if isinstance(marks := model.window_attn_skip_freq, tuple) and len(marks) != model.num_layers:
        flag = args.show("window_attn_skip_freq")
        args.errors.append(f"{flag} marks {len(marks)} layers, and {args.show('num_layers')} needs a mark for each")
    if model.position_embedding_type != "yarn":
        return model
    if model.rotary_base == 1:
        args.errors.append("--position-embedding-type yarn needs a --rotary-base above 1")
    if model.yarn_beta_fast < model.yarn_beta_slow:
        args.errors.append(f"{args.show('yarn_beta_fast', 32)} is below {args.show('yarn_beta_slow', 1)}")
    return replace(model, use_rope_scaling=False, rotary_seq_len_interpolation_factor=None)
