"""The flags with which stock Megatron trained a checkpoint, under this project's names.

Megatron pickles its `argparse.Namespace` with the state that all ranks share. Reading it runs no code.
"""

from __future__ import annotations

import typing
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.checkpoint.megatron_format.index import Index
from megatron.fp8lm.checkpoint.megatron_format.pickles import Record
from megatron.fp8lm.config.flags import FLAGS
from megatron.fp8lm.config.schema import ModelConfig, TokenizerConfig
from megatron.fp8lm.config.values import LayerPattern, Window
from megatron.fp8lm.errors import UserError

_RENAMED = MappingProxyType(
    {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
)
# Any other value than these, or None, changes what the same weights compute in a way that is not built here.
_NEUTRAL = MappingProxyType(
    {
        "activation_func_clamp_value": None,
        "activation_func_tanh_clamp_scale": None,
        "apply_residual_connection_post_layernorm": False,
        "attention_output_gate": False,
        "attn_logit_softcapping": None,
        "glu_linear_offset": 0.0,
        "multi_latent_attention": False,
        "no_rope_freq": None,
        "qk_l2_norm": False,
        "quick_geglu": False,
        "rotary_interleaved": False,
        "softmax_type": "vanilla",
        "use_mup": False,
    }
)
_NEUTRAL_IN_MIXTURES = MappingProxyType(
    {
        "moe_apply_probs_on_input": False,
        "moe_latent_size": None,
        "moe_mlp_glu_interleave_size": None,
        "moe_num_hash_layers": 0,
        "moe_shared_expert_glu_interleave_size": None,
        "moe_shortcut_connection": False,
        "moe_use_norm_before_up_proj": False,
    }
)
_OFF_IF_NONE = ("window_size", "window_attn_skip_freq", "rotary_seq_len_interpolation_factor", "softmax_scale")
# Matters of the machine and of the layout, and the name of code, which a checkpoint must not choose.
_NOT_TAKEN = ("attention_backend", "padded_vocab_size", "spec")


def recorded_arguments(directory: Path) -> dict[str, Any]:
    """Empty if the checkpoint records none, as when `dist_checkpointing.save` was called on a model alone."""
    return arguments_in(Index(directory))


def arguments_in(index: Index) -> dict[str, Any]:
    """`recorded_arguments`, from an index that has been read."""
    arguments = index.common.get("args")
    values = arguments.state if isinstance(arguments, Record) else arguments
    return {_RENAMED.get(key, key): value for key, value in values.items()} if isinstance(values, dict) else {}


def model_settings(arguments: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """The fields of `ModelConfig` that `arguments` settle. A model that cannot be built here is refused."""
    neutral = _NEUTRAL | (_NEUTRAL_IN_MIXTURES if arguments.get("num_experts") else {})
    foreign = [key for key, value in neutral.items() if arguments.get(key) not in (None, value)]
    fields = [name for name in typing.get_type_hints(ModelConfig) if name not in _NOT_TAKEN]
    fields = [name for name in fields if arguments.get("num_experts") or not name.startswith("moe_")]
    values = {name: arguments[name] for name in fields if arguments.get(name) is not None}
    values |= {name: None for name in _OFF_IF_NONE if name in arguments and name not in values}
    if arguments.get("use_rotary_position_embeddings"):
        values["position_embedding_type"] = "rope"
    if values.get("add_bias_linear"):
        values.pop("add_qkv_bias", None)  # implied, and Megatron records it as set
    if arguments.get("group_query_attention") is False and "num_attention_heads" in values:
        values["num_query_groups"] = values["num_attention_heads"]  # Megatron leaves the unused default of 1 there
    for name, value in values.items():
        try:
            values[name] = None if value is None else _as_flag(name, value)
        except ValueError:
            foreign.append(name)
    if foreign:
        named = ", ".join(f"{key} = {arguments[key]!r:.40}" for key in foreign)
        raise UserError(f"{directory} was trained with {named}, which fp8-lm does not support")
    return values


def tokenizer_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the tokenizer's flags. Empty unless it is of a kind that can be built here."""
    try:
        names = [name for name in typing.get_type_hints(TokenizerConfig) if arguments.get(name) is not None]
        values = {name: _as_flag(name, arguments[name]) for name in names}
    except ValueError:
        return {}
    return values if "tokenizer_type" in values else {}


def _as_flag(name: str, value: object) -> Any:
    """`value`, checked as if the user had typed it."""
    flag = FLAGS.get("--" + name.replace("_", "-"))
    if isinstance(value, list | tuple) and flag is not None and isinstance(flag.kind, Window | LayerPattern):
        return flag.kind(str(list(value)))
    if isinstance(value, list | tuple) and flag is not None and flag.count == "many":
        return tuple(_as_flag(name, each) for each in value)
    if not isinstance(value, bool | int | float | str):
        raise ValueError(name)
    if flag is None or flag.kind is None:
        return bool(value)
    return flag.kind(str(int(value) if isinstance(value, float) and value.is_integer() else value))
