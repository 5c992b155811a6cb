"""The trainer's optimizer: Megatron's parameter groups, and the hooks that wait for gathered weights."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from torch import nn

from fp8.optimizer.adamw import AdamW
from fp8.optimizer.data_parallel import BUCKET_ELEMENTS, WeightGatherer
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import ParameterState, slot_of
from megatron.fp8lm.config.schema import OptimizerConfig, ParallelConfig, RunConfig
from megatron.fp8lm.model.build import Model
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS, Entry
from megatron.fp8lm.parallel.topology import Topology


def _is_decayed(entry: Entry, config: OptimizerConfig) -> bool:
    if entry.name.startswith("embedding."):  # a tied output layer has this name too
        return config.embedding_weight_decay
    if ".q_layernorm." in entry.name or ".k_layernorm." in entry.name:
        return config.apply_wd_to_qk_layernorm
    return entry.slot.parameter.dim() > 1


def _parameter_groups(model: Model, config: OptimizerConfig) -> list[dict[str, Any]]:
    """As in Megatron: no decay on vectors, and a learning rate of their own for embedding and output layer."""
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for entry in model.entries:
        if not entry.trained:
            continue
        decayed = _is_decayed(entry, config)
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
    """The gradients of `late` are not final until the schedule ends. `topology` and `clock` must be the model's."""
    assert model.builder is not None, "the model must come from build_model"
    adam = config.optimizer
    optimizer = model.builder.optimizer(
        _parameter_groups(model, adam),
        defaults={"betas": (adam.adam_beta1, adam.adam_beta2), "eps": adam.adam_eps},
        gemms=model.products(),
        bucket_elements=bucket_elements(config.parallel),
        autoscale=model.context.recipe.grad_reduce == "autoscale",
        late=late,
    )
    for gatherer, chunk in itertools.product(optimizer.gatherers, model.chunks):
        ends = [module for module in chunk.children() if module is not chunk.decoder]
        for module in filter(None, [*ends, *chunk.decoder.layers, chunk.decoder.final_layernorm]):
            needed = [slot for slot in map(slot_of, module.parameters()) if slot is not None]
            module.register_forward_pre_hook(functools.partial(_await_weights, gatherer, needed))
    return optimizer
