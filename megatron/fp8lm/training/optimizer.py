"""The optimizer of a model, with its parameter groups and its data-parallel traffic."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch import nn

from fp8.optimizer.adamw import AdamW
from fp8.optimizer.data_parallel import BUCKET_ELEMENTS, GradientReducer, WeightGatherer
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import ParameterState
from fp8.parameter.tensors import slot_of
from megatron.fp8lm.config.schema import OptimizerConfig, ParallelConfig, RunConfig
from megatron.fp8lm.model.build import Model
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS
from megatron.fp8lm.parallel.topology import Topology


def _parameter_groups(model: Model, config: OptimizerConfig) -> list[dict[str, Any]]:
    """As in Megatron: no decay on vectors, and a rate of their own for the embedding and the output layer."""
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for entry in model.entries:
        decayed = entry.slot.parameter.dim() > 1
        decoupled = config.decoupled_lr is not None and entry.name in (WORD_EMBEDDINGS, "output_layer.weight")
        rates = {"max_lr": config.decoupled_lr, "min_lr": config.decoupled_min_lr} if decoupled else {}
        group = groups.setdefault((decayed, decoupled), {"params": [], "wd_mult": float(decayed), **rates})
        group["params"].append(entry.slot.parameter)
    return list(groups.values())


def bucket_elements(parallel: ParallelConfig) -> int:
    """As in Megatron, the default grows with the ranks, so that each one's piece of a message stays large."""
    return parallel.ddp_bucket_size or max(BUCKET_ELEMENTS, 1_000_000 * parallel.replicas)


def _await_weights(gatherer: WeightGatherer, slots: list[ParameterState], module: nn.Module, inputs: object) -> None:
    gatherer.wait(slots)


def build_optimizer(
    model: Model, config: RunConfig, topology: Topology, clock: Clock, late: list[ParameterState]
) -> AdamW:
    """The gradients of `late` are not final until the schedule ends."""
    parallel, slots = config.parallel, [entry.slot for entry in model.entries]
    bucket = bucket_elements(parallel)
    reducer = gatherer = None
    if topology.replicas > 1:
        reducer = GradientReducer(
            slots,
            topology.gradients,
            bucket_elements=bucket,
            overlap=parallel.overlap_grad_reduce,
            autoscale=model.context.recipe.grad_reduce == "autoscale",
            late=set(late),
        )
    if topology.replicas > 1 and parallel.use_distributed_optimizer:
        gatherer = WeightGatherer(slots, topology.weights, bucket)
        for chunk in model.chunks:
            ends = [module for module in chunk.children() if module is not chunk.decoder]
            for module in filter(None, [*ends, *chunk.decoder.layers, chunk.decoder.final_layernorm]):
                needed = [slot for slot in map(slot_of, module.parameters()) if slot is not None]
                module.register_forward_pre_hook(functools.partial(_await_weights, gatherer, needed))

    norm_group = dist.group.WORLD if gatherer is not None else topology.groups.mp
    adam = config.optimizer
    return AdamW(
        _parameter_groups(model, adam),
        slots,
        clock,
        defaults={"betas": (adam.adam_beta1, adam.adam_beta2), "eps": adam.adam_eps},
        histories={
            f"{name}.{operand}": history
            for name, product in model.products().items()
            for operand, history in product.histories().items()
        },
        reducer=reducer,
        gatherer=gatherer,
        norm_group=norm_group if dist.get_world_size(norm_group) > 1 else None,
    )
