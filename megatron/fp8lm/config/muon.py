"""The rules between Muon's flags and the others."""

from __future__ import annotations

from dataclasses import asdict, replace

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags.optimizer import MUON
from megatron.fp8lm.config.schema import OptimizerConfig, ParallelConfig


def shard_for_dist_muon(args: Arguments) -> None:
    if args["optimizer"] == "dist_muon":
        args.take({"use_distributed_optimizer": True}, "from --optimizer dist_muon")


def resolve_muon(args: Arguments, config: OptimizerConfig, parallel: ParallelConfig | None) -> OptimizerConfig:
    """`config` holds the flags' values as they were given."""
    if args.get("optimizer", "adam") == "adam":
        args.ignore_without(None, "no --optimizer muon", *(flag.key for flag in MUON))
        if args.readable("optimizer"):
            args.refuse_without(args["muon_momentum_dtype"] == "auto", "--optimizer muon", "muon_momentum_dtype")
        return OptimizerConfig(
            **{name: value for name, value in asdict(config).items() if not name.startswith("muon_")}
        )
    args.refuse_without(config.muon_split_qkv, "the absence of --muon-no-split-qkv", "muon_split_qkv_per_head")
    cut = (
        parallel is not None and max(parallel.tensor_model_parallel_size, parallel.expert_tensor_parallel_size or 1) > 1
    )
    if cut and args["muon_tp_mode"] == "blockwise":
        args.errors.append(
            f"{args.show('muon_tp_mode')} is refused: it would have orthogonalised each rank's piece alone, so that "
            "the result depends on the layout; use duplicated"
        )
    args.ignore_without(None, "matrices are orthogonalised whole, each on one rank", "muon_tp_mode")
    if args["num_experts"] and not args["moe_router_skip_muon"]:
        args.notices.append("Routers are updated by Adam, as in Megatron under --moe-router-skip-muon.")
    return replace(config, optimizer="muon")
