"""A mixture of experts as the config.json of Mixtral, Qwen3-MoE or OLMoE gives it, in both directions."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.config.architecture import model_defaults
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.convert.settings import Settings
from megatron.fp8lm.errors import UserError

# The key of each family's number of experts. Transformers reads either name in all three.
COUNTS = MappingProxyType({"mixtral": "num_local_experts", "qwen3_moe": "num_experts", "olmoe": "num_experts"})
_ABSENT_IN_ALL = (
    "moe_shared_expert_intermediate_size",
    "moe_router_score_function",
    "moe_router_group_topk",
    "moe_router_enable_expert_bias",
)


def read_mixture(config: Settings, model: ModelConfig) -> ModelConfig:
    kind = config.get("model_type")
    config.only("clip_qkv", None, None)
    qwen, mixtral = kind == "qwen3_moe", kind == "mixtral"
    model = replace(
        model,
        num_experts=config.size(COUNTS[kind], config.get("num_experts", config.get("num_local_experts"))),
        moe_ffn_hidden_size=config.size("moe_intermediate_size" if qwen else "intermediate_size"),
        moe_layer_freq=_read_layers(config, model.num_layers) if qwen else 1,
        moe_router_topk=config.size("num_experts_per_tok", 2 if mixtral else 8),
        moe_router_pre_softmax=not (mixtral or config.get("norm_topk_prob")),
        moe_aux_loss_coeff=(config.real("router_aux_loss_coef", 0.01 if kind == "olmoe" else 0.001),),
        moe_input_jitter_eps=config.real("router_jitter_noise", 0.0) or None if mixtral else None,
    )
    if model.moe_router_topk == 1 and not model.moe_router_pre_softmax:
        raise UserError(
            f"{config.origin} is not supported: one expert a token, with a gate of 1, cannot train a router"
        )
    return model


def _read_layers(config: Settings, layers: int) -> int | tuple[int, ...]:
    dense, step = config.get("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        raise UserError(f"{config.origin}: mlp_only_layers must be a list of layers, not {dense!r}")
    marks = tuple(int(index not in dense and (index + 1) % step == 0) for index in range(layers))
    return 1 if all(marks) else marks


def write_mixture(model: ModelConfig, kind: str) -> dict[str, Any]:
    losses = dict(zip(model.moe_router_load_balancing_type, model.moe_aux_loss_coeff, strict=False))
    values: dict[str, Any] = {
        COUNTS[kind]: model.num_experts,
        "moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size": model.moe_ffn_hidden_size,
        "num_experts_per_tok": model.moe_router_topk,
        "router_aux_loss_coef": sum(coefficient for name, coefficient in losses.items() if name != "none"),
    }
    if kind == "mixtral":
        return values | {"router_jitter_noise": model.moe_input_jitter_eps or 0.0}
    values["norm_topk_prob"] = not model.moe_router_pre_softmax
    return values | ({"decoder_sparse_step": 1, "mlp_only_layers": _dense_layers(model)} if kind == "qwen3_moe" else {})


def _dense_layers(model: ModelConfig) -> list[int]:
    return [index for index in range(model.num_layers) if not model.has_experts(index + 1)]


def unexpressed(model: ModelConfig, kind: str) -> dict[str, bool]:
    """For each setting of the experts, whether this family lacks the model's value."""
    defaults = model_defaults()
    return {key: getattr(model, key) != defaults[key] for key in _ABSENT_IN_ALL} | {
        "moe_router_topk_scaling_factor": model.moe_router_topk_scaling_factor not in (None, 1),
        "moe_router_pre_softmax": kind == "mixtral" and model.moe_router_pre_softmax,
        "moe_layer_freq": kind != "qwen3_moe" and bool(_dense_layers(model)),
    }
