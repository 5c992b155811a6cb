"""The model's shape, and how it is divided among the ranks."""

from __future__ import annotations

import math

from fp8._moved import forwarding
from megatron.fp8lm.config.architecture import check_architecture_flags, settle_architecture
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.experts import EXPERT, EXPERT_TENSOR, expert_ranks, resolve_expert_layout, resolve_experts
from megatron.fp8lm.config.long_context import CONTEXT, resolve_comm_type
from megatron.fp8lm.config.pipeline import resolve_pipeline
from megatron.fp8lm.config.schema import ModelConfig, ParallelConfig

__getattr__ = forwarding(__name__)
_TENSOR, _PIPELINE = "tensor_model_parallel_size", "pipeline_model_parallel_size"


def resolve_model(args: Arguments) -> ModelConfig | None:
    check_architecture_flags(args)
    if args["num_query_groups"] == args["num_attention_heads"]:
        args.ignore_without(args["group_query_attention"], "each head has its own keys anyway", "num_query_groups")
    else:
        args.refuse_without(args["group_query_attention"], "--group-query-attention", "num_query_groups")
    if not args.require("num_layers", "hidden_size", "num_attention_heads", "seq_length"):
        return None

    hidden, heads = args["hidden_size"], args["num_attention_heads"]
    if args["kv_channels"] is None and hidden % heads:
        args.errors.append(f"{args.show('hidden_size')} is not a multiple of {args.show('num_attention_heads')}")
        return None
    # SwiGLU has three matrices for GELU's two, so Megatron narrows it to keep the parameter count.
    ffn = max(64, 8 * hidden // 3 // 64 * 64) if args["swiglu"] or args["geglu"] else 4 * hidden
    derived = {"kv_channels": hidden // heads, "ffn_hidden_size": ffn, "max_position_embeddings": args["seq_length"]}
    groups = args.get("num_query_groups", 1) if args["group_query_attention"] else heads
    model = ModelConfig(**derived | args.values_for(ModelConfig, num_query_groups=groups, spec=_spec(args)))

    if heads % groups:
        args.errors.append(f"{args.show('num_attention_heads')} is not a multiple of {args.show('num_query_groups')}")
    if model.seq_length > model.max_position_embeddings:
        args.errors.append(f"{args.show('seq_length')} is above {args.show('max_position_embeddings')}")
    return resolve_experts(args, settle_architecture(args, model))


def _spec(args: Arguments) -> tuple[str, str] | None:
    """`--spec local` is Megatron's name for the stock layer."""
    words = tuple(args["spec"] or ())
    if len(words) == 2 and all(part.isidentifier() for part in (*words[0].split("."), words[1])):
        return words
    if words not in ((), ("local",)):
        args.errors.append("--spec takes a module's dotted name and a class in it, as in --spec my_layers.gated Layer")
    return None


def resolve_parallel(args: Arguments, world_size: int, model: ModelConfig | None) -> ParallelConfig | None:
    args.refuse_without(args["dry_run"], "--dry-run: a real run has as many ranks as torchrun starts", "gpus")
    if args["overlap_param_gather"] and not args["use_distributed_optimizer"]:
        args.errors.append("--overlap-param-gather needs --use-distributed-optimizer")
    if not args.readable(_TENSOR, _PIPELINE, CONTEXT, EXPERT, EXPERT_TENSOR, "gpus"):
        return None
    tensor, pipeline = args.get(_TENSOR, 1), args.get(_PIPELINE, 1)
    args.ignore_without(tensor > 1 or not args["sequence_parallel"], "one tensor-parallel rank", "sequence_parallel")
    chunks = resolve_pipeline(args, None if model is None else model.num_layers, pipeline)
    if model is not None:
        _check_tensor_split(args, model, tensor)

    comm_type = resolve_comm_type(args, model, tensor)
    sample_ranks = tensor * pipeline * args.get(CONTEXT, 1)
    if args["dry_run"]:
        fewest = math.lcm(sample_ranks, pipeline * expert_ranks(args, model, tensor))
        world_size = args.get("gpus", fewest if world_size == 1 else world_size)
    if world_size % sample_ranks:
        keys = [_TENSOR, _PIPELINE, CONTEXT] if args.get(CONTEXT, 1) > 1 else [_TENSOR, _PIPELINE]
        sizes = " × ".join(args.show(key, 1) for key in keys)
        args.errors.append(f"{sizes} needs a multiple of {sample_ranks} ranks, and this run has {world_size}")
        return None
    across_replicas = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather", "ddp_bucket_size")
    holders = min(tensor, expert_ranks(args, model, tensor)) if model and model.num_experts else tensor
    args.ignore_without(world_size > holders * pipeline, "one data-parallel rank", *across_replicas)
    values = args.values_for(
        ParallelConfig,
        world_size=world_size,
        data_parallel_size=world_size // sample_ranks,
        cp_comm_type=comm_type,
        sequence_parallel=bool(args["sequence_parallel"]) and tensor > 1,
        **chunks,
    )
    return resolve_expert_layout(args, model, ParallelConfig(**values))


def _check_tensor_split(args: Arguments, model: ModelConfig, tensor: int) -> None:
    sizes = {"num_attention_heads": model.num_attention_heads, "ffn_hidden_size": model.ffn_hidden_size}
    if model.num_query_groups != model.num_attention_heads:
        sizes["num_query_groups"] = model.num_query_groups
    if args["sequence_parallel"]:
        sizes["seq_length"] = model.seq_length
    for key, size in sizes.items():
        if size % tensor:
            args.errors.append(f"{args.show(key, size)} is not a multiple of {args.show(_TENSOR)}")
