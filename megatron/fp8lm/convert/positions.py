"""RoPE, its scalings and sliding windows as config.json gives them, in both directions."""

from __future__ import annotations

import math
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.convert.settings import Settings
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.rope_scaling import rope_magnitude

_LLAMA3_BANDS = MappingProxyType(
    {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
)
_FULL, _SLIDING = "full_attention", "sliding_attention"
_IN_ALL_LAYERS = ("mixtral", "qwen3_moe")  # these have no `layer_types`


def read_rope(config: Settings, model: ModelConfig, base: Any, share: Any = None) -> ModelConfig:
    """`base` and `share` come from Transformers 4's keys. `share` is None where whole heads always turn."""
    rope = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if share is None:
        share = rope.only("partial_rotary_factor", config.get("partial_rotary_factor", 1.0), 1.0)
    model = replace(
        model,
        position_embedding_type="rope",
        rotary_base=rope.size("rope_theta", base or 10000),
        rotary_percent=rope.real("partial_rotary_factor", share),
    )
    scaling = rope.only("rope_type", rope.get("type", "default"), "default", "linear", "llama3", "yarn")
    if scaling == "linear":
        return replace(model, rotary_seq_len_interpolation_factor=rope.positive("factor"))
    if scaling == "llama3":
        for key, value in _LLAMA3_BANDS.items():
            rope.only(key, value, value)
        return replace(model, use_rope_scaling=True, rope_scaling_factor=rope.positive("factor", 8.0))
    return _read_yarn(config, rope, model) if scaling == "yarn" else model


def _read_yarn(config: Settings, rope: Settings, model: ModelConfig) -> ModelConfig:
    key = "original_max_position_embeddings"
    original = config.size(key, rope.get(key, model.max_position_embeddings))
    factor = rope.positive("factor", model.max_position_embeddings / original)
    mscales = rope.real("mscale", 0), rope.real("mscale_all_dim", 0)
    if rope.get("attention_factor") is not None:
        growth = 0.1 * math.log(max(1.0, factor))
        magnitude = rope.positive("attention_factor") if growth else rope.only("attention_factor", 1.0, 1.0)
        # The magnitude is (1 + mscale * growth) / (1 + mscale_all_dim * growth).
        mscales = max(0.0, magnitude - 1) / (growth or 1), max(0.0, 1 / magnitude - 1) / (growth or 1)
    elif not all(mscales):  # Transformers reads the two only together
        mscales = 1.0, 0.0
    return replace(
        model,
        position_embedding_type="yarn",
        rotary_scaling_factor=factor,
        yarn_original_max_position_embeddings=original,
        yarn_beta_fast=rope.real("beta_fast", 0) or 32.0,
        yarn_beta_slow=rope.real("beta_slow", 0) or 1.0,
        yarn_correction_range_round_to_int=bool(rope.get("truncate", True)),
        mscale=mscales[0],
        mscale_all_dim=mscales[1],
    )


def read_gemma_rope(config: Settings, model: ModelConfig) -> ModelConfig:
    """The layers with a window have a RoPE of their own, which is never scaled."""
    by_kind = config.part("rope_parameters")
    sliding = by_kind.part(_SLIDING)
    sliding.only("rope_type", "default", "default")
    full = {**by_kind.part(_FULL).values, **config.part("rope_scaling").values}
    full.pop("truncate", None)  # Transformers does not read it there
    model = read_rope(Settings({"rope_parameters": full}, config.origin), model, config.get("rope_theta", 1_000_000))
    base = sliding.size("rope_theta", config.get("rope_local_base_freq", 10000))
    return replace(model, window_rotary_base=None if model.window_size is None else base)


def rope_scaling(model: ModelConfig) -> dict[str, Any] | None:
    """The value of `rope_scaling`."""
    if model.position_embedding_type == "yarn":
        yarn = {
            "rope_type": "yarn",
            "factor": model.rotary_scaling_factor,
            "original_max_position_embeddings": model.yarn_original_max_position_embeddings,
            "beta_fast": model.yarn_beta_fast,
            "beta_slow": model.yarn_beta_slow,
        }
        if not model.yarn_correction_range_round_to_int:
            yarn["truncate"] = False
        if (model.mscale, model.mscale_all_dim) != (1, 0):
            yarn["attention_factor"] = rope_magnitude(model)
        return yarn
    if model.use_rope_scaling:
        return {"rope_type": "llama3", "factor": model.rope_scaling_factor, **_LLAMA3_BANDS}
    if model.rotary_seq_len_interpolation_factor is not None:
        return {"rope_type": "linear", "factor": model.rotary_seq_len_interpolation_factor}
    return None


def read_window(config: Settings, model: ModelConfig) -> ModelConfig:
    """For an architecture that can have one."""
    kind, layers = str(config.get("model_type")), range(model.num_layers)
    qwen = kind.startswith("qwen")
    if config.values.get("sliding_window", 4096) is None or (qwen and not config.get("use_sliding_window")):
        return model
    if kind in _IN_ALL_LAYERS:
        slides = [True for _ in layers]
    elif (types := config.get("layer_types")) is not None:
        if not isinstance(types, list) or len(types) != len(layers) or any(t not in (_FULL, _SLIDING) for t in types):
            raise UserError(f"{config.origin}: layer_types must be {_FULL} or {_SLIDING} for each of its layers")
        slides = [each == _SLIDING for each in types]
    elif kind == "gemma3_text":
        slides = [(index + 1) % config.size("sliding_window_pattern", 6) > 0 for index in layers]
    else:
        slides = [not qwen or index >= config.real("max_window_layers", 28) for index in layers]
    if not any(slides):
        return model
    return replace(model, window_size=(config.size("sliding_window", 4096) - 1, 0), window_attn_skip_freq=_skip(slides))


def _skip(slides: list[bool]) -> int | tuple[int, ...] | None:
    """The simplest --window-attn-skip-freq that gives these layers a window."""
    if all(slides):
        return None
    period = slides.index(False) + 1
    periodic = all(each == (number % period > 0) for number, each in enumerate(slides, 1))
    return period if periodic else tuple(map(int, slides))


def sliding_layers(model: ModelConfig) -> list[bool]:
    return [model.window_of(number) is not None for number in range(1, model.num_layers + 1)]


def write_window(model: ModelConfig, kind: str) -> dict[str, Any]:
    """For an architecture that can have one. Older readers take the pattern from the keys beside `layer_types`."""
    slides = sliding_layers(model)
    window = model.window_of(slides.index(True) + 1) if any(slides) else None
    if kind in ("mistral", "mixtral"):
        return {"sliding_window": window}
    if kind == "qwen3_moe":
        return {"sliding_window": window, "use_sliding_window": window is not None, "max_window_layers": 0}
    values = {"sliding_window": window, "layer_types": [_SLIDING if each else _FULL for each in slides]}
    if kind.startswith("qwen"):
        if window is None:
            return {"use_sliding_window": False}
        return values | {"use_sliding_window": True, "max_window_layers": slides.index(True)}
    if kind == "gemma3_text":
        values["sliding_window"] = window or model.max_position_embeddings  # it builds that mask even for no layer
        if not isinstance(skip := _skip(slides), tuple):
            values["sliding_window_pattern"] = skip or len(slides) + 1
    return values
