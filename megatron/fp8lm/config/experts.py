"""The flags of mixtures of experts, checked against each other and against the ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.schema import ModelConfig, ParallelConfig

EXPERT, EXPERT_TENSOR = "expert_model_parallel_size", "expert_tensor_parallel_size"
TRANSFER_KEYS = ("moe_dispatch_fwd_dtype", "moe_combine_fwd_dtype", "moe_combine_bwd_dtype", "moe_dispatch_bwd_dtype")
_DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {field.name: field.default for field in fields(ModelConfig) if field.name.startswith("moe_")}
)


def resolve_experts(args: Arguments, model: ModelConfig) -> ModelConfig:
    """`model` has the flags' values as they were read. A dense model gets the defaults back."""
    if not model.num_experts:
        if args.readable("num_experts"):
            others = "moe_layer_recompute", "moe_per_layer_logging", EXPERT_TENSOR
            args.ignore_without(None, "no --num-experts", *_DEFAULTS, *others)
            args.refuse_without(args.get(EXPERT, 1) == 1, "--num-experts", EXPERT)
        return replace(model, num_experts=None, **_DEFAULTS)
    model = replace(
        model,
        moe_ffn_hidden_size=model.moe_ffn_hidden_size or model.ffn_hidden_size,
        moe_layer_freq=_layer_pattern(args, model),
        moe_router_load_balancing_type=_several(model.moe_router_load_balancing_type),
        moe_aux_loss_coeff=_several(model.moe_aux_loss_coeff),
    )
    _check_choice(args, model)
    _check_balancing(args, model)
    shared = model.moe_shared_expert_intermediate_size
    args.refuse_without(shared, "--moe-shared-expert-intermediate-size", "moe_shared_expert_gate")
    args.ignore_without(model.moe_expert_capacity_factor, "no token is dropped", "moe_token_drop_policy")
    return model


def _several(value: Any) -> tuple[Any, ...]:
    """Megatron records a list of one as its element."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _layer_pattern(args: Arguments, model: ModelConfig) -> int | tuple[int, ...]:
    pattern, shown = model.moe_layer_freq, args.show("moe_layer_freq")
    if isinstance(pattern, int):
        return pattern
    if len(pattern) != model.num_layers:
        args.errors.append(f"{shown} lists {len(pattern)} layers, for {args.show('num_layers')}")
    elif not any(pattern):
        args.errors.append(f"{shown} leaves no layer with experts: remove --num-experts for a dense model")
    else:
        return tuple(pattern)
    return 1


def _check_choice(args: Arguments, model: ModelConfig) -> None:
    assert model.num_experts is not None
    topk, groups, kept = model.moe_router_topk, model.moe_router_num_groups, model.moe_router_group_topk
    shown, softmax = args.show("moe_router_topk", topk), model.moe_router_score_function == "softmax"
    if topk > model.num_experts:
        args.errors.append(f"{shown} is above {args.show('num_experts')}")
    if topk == 1 and softmax and not model.moe_router_pre_softmax:
        args.errors.append(f"{shown} needs --moe-router-pre-softmax: a softmax over one expert has no gradient")
    args.ignore_without(softmax, "the scores are no softmax", "moe_router_pre_softmax")
    args.ignore_without(kept, "no --moe-router-group-topk", "moe_router_num_groups")
    if kept is None or not args.readable("moe_router_num_groups"):
        return
    limit = args.show("moe_router_group_topk")
    if groups is None:
        args.errors.append(f"{limit} needs --moe-router-num-groups")
    elif model.num_experts % groups:
        args.errors.append(f"{args.show('num_experts')} is not a multiple of {args.show('moe_router_num_groups')}")
    elif kept > groups:
        args.errors.append(f"{limit} is above {args.show('moe_router_num_groups')}")
    elif kept > topk:
        args.errors.append(f"{limit} is above {shown}, so no expert would count towards a group's score")
    elif topk > (within := kept * model.num_experts // groups):
        args.errors.append(f"{shown} is above the {within} experts that {limit} leaves")


def _check_balancing(args: Arguments, model: ModelConfig) -> None:
    kinds, coefficients = model.moe_router_load_balancing_type, model.moe_aux_loss_coeff
    shown = args.show("moe_router_load_balancing_type", "aux_loss")
    if len(set(kinds)) != len(kinds):
        args.errors.append(f"{shown} names a loss twice")
    elif len(kinds) != len(coefficients) and args.readable("moe_router_load_balancing_type", "moe_aux_loss_coeff"):
        args.errors.append(f"{args.show('moe_aux_loss_coeff', 0)} must have one value for each of {shown}")
    args.ignore_without(kinds != ("none",), "no auxiliary loss", "moe_aux_loss_coeff")
    biased = model.moe_router_enable_expert_bias
    if biased and model.moe_router_score_function == "softmax" and args.readable("moe_router_score_function"):
        args.errors.append(
            f"{args.show('moe_router_enable_expert_bias')} needs --moe-router-score-function sigmoid or sqrtsoftplus"
        )
    args.ignore_without(biased, "no --moe-router-enable-expert-bias", "moe_router_bias_update_rate")
    if not (biased or model.moe_router_force_load_balancing or any(coefficients) or kinds == ("none",)):
        args.notices.append(
            "Nothing balances the experts: see --moe-aux-loss-coeff and --moe-router-enable-expert-bias."
        )
    if model.moe_router_force_load_balancing:
        args.notices.append("--moe-router-force-load-balancing routes at random: the run measures speed, not loss.")


def expert_ranks(args: Arguments, model: ModelConfig | None, tensor: int) -> int:
    """The ranks that together hold one copy of a layer's experts."""
    return args.get(EXPERT, 1) * args.get(EXPERT_TENSOR, tensor) if model and model.num_experts else 1


def resolve_expert_layout(args: Arguments, model: ModelConfig | None, parallel: ParallelConfig) -> ParallelConfig:
    """Experts are laid over the ranks of a pipeline stage anew, whatever those do for attention."""
    if model is None or not model.num_experts:
        return replace(parallel, expert_model_parallel_size=1, expert_tensor_parallel_size=None)
    tensor, stages = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    shards, holders = args.get(EXPERT_TENSOR, tensor), expert_ranks(args, model, tensor)
    divided = args.show(EXPERT_TENSOR, shards)
    if model.num_experts % args.get(EXPERT, 1):
        args.errors.append(f"{args.show('num_experts')} is not a multiple of {args.show(EXPERT)}")
    if parallel.world_size % (holders * stages):
        args.errors.append(
            f"{args.show(EXPERT, 1)} × {divided} × {args.show('pipeline_model_parallel_size', 1)} needs a multiple of "
            f"{holders * stages} ranks, and this run has {parallel.world_size}"
        )
    if (width := model.moe_ffn_hidden_size or 0) % shards:
        args.errors.append(f"{args.show('moe_ffn_hidden_size', width)} is not a multiple of {divided}")
    if (model.moe_shared_expert_intermediate_size or 0) % tensor:
        shared = args.show("moe_shared_expert_intermediate_size")
        args.errors.append(f"{shared} is not a multiple of {args.show('tensor_model_parallel_size')}")
    if shards > 1 and model.add_bias_linear:
        args.errors.append(
            f"{divided} cannot divide experts that have biases: pass --expert-tensor-parallel-size 1 or "
            "--disable-bias-linear"
        )
    return replace(parallel, expert_tensor_parallel_size=shards)
