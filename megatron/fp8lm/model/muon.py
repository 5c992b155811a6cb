"""Which of the model's parameters Muon updates, and which matrices each of them holds."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fp8.formats import INT8, get_format
from fp8.optimizer.muon import MuonRule, MuonStep
from fp8.optimizer.newton_schulz import NewtonSchulz, coefficients
from fp8.optimizer.whole_matrices import MatrixLayout, Peers
from megatron.fp8lm.config.schema import OptimizerConfig
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.parameters import Declared
from megatron.fp8lm.parallel.expert_parallel import ExpertPartition


def is_for_muon(declared: Declared) -> bool:
    """The linear layers' weights. Embeddings and the output layer are of another kind, and routers count as vectors."""
    return declared.kind in ("linear", "other") and declared.trained


def _expert_layout(partition: ExpertPartition, context: Context) -> MatrixLayout:
    peers, link = None, context.expert_parallel.link
    if link is not None and partition.shards > 1:
        first = link.rank - link.rank % partition.shards
        in_one_byte = context.recipe.dispatch_bwd_link != "native"
        peers = Peers(link, range(first, first + partition.shards), INT8 if in_one_byte else None)
    return MatrixLayout(len(partition.local_experts), partition.height, peers=peers, axis=partition.shard_axis)


def _layout(name: str, declared: Declared, context: Context, config: OptimizerConfig) -> MatrixLayout:
    partition, model, channel = declared.partition, context.model, context.channel
    if isinstance(partition, ExpertPartition):
        return _expert_layout(partition, context)
    peers = None
    if partition.axis is not None and partition.ranks > 1:
        peers = Peers(channel.link, range(partition.ranks), None if channel.format is None else INT8)
    head, queries = model.kv_channels, model.num_attention_heads // model.num_query_groups
    is_qkv = name.endswith("linear_qkv.weight") and partition.shape[0] == model.num_query_groups * (queries + 2) * head
    if is_qkv and config.muon_split_qkv_per_head:
        return MatrixLayout(partition.local_shape[0] // head)
    sections = (queries * head, head, head) if is_qkv and config.muon_split_qkv else ()
    return MatrixLayout(sections=sections, peers=peers, axis=partition.axis or 0)


def muon_rule(declared: Mapping[str, Declared], context: Context, config: OptimizerConfig) -> MuonRule | None:
    """The rule of every parameter that `is_for_muon`, or None under --optimizer adam."""
    if config.optimizer != "muon":
        return None
    iteration = NewtonSchulz(
        coefficients(config.muon_coefficient_type, config.muon_num_ns_steps),
        config.muon_scale_mode,
        config.muon_extra_scale_factor,
        torch.bfloat16 if config.muon_fp32_matmul_prec == "medium" else torch.float32,
    )
    return MuonRule(
        get_format(context.recipe.momentum_format),
        MuonStep(config.muon_momentum, config.muon_nesterov, iteration),
        {name: _layout(name, each, context, config) for name, each in declared.items() if is_for_muon(each)},
    )


def describe_muon(config: OptimizerConfig) -> str:
    """Empty under --optimizer adam."""
    if config.optimizer != "muon":
        return ""
    qkv = "each head" if config.muon_split_qkv_per_head else "Q, K and V" if config.muon_split_qkv else "QKV as one"
    return (
        f"Muon for the linear layers ({qkv}{' apart' * config.muon_split_qkv}), and AdamW for the rest\n"
        f"momentum {config.muon_momentum:g}{', Nesterov' * config.muon_nesterov}; {config.muon_num_ns_steps} "
        f"{config.muon_coefficient_type} steps in {'bf16' if config.muon_fp32_matmul_prec == 'medium' else 'fp32'}; "
        f"scale {config.muon_scale_mode} x {config.muon_extra_scale_factor:g}"
    )
