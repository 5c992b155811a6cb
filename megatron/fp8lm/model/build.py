"""This rank's share of the model, with the training state of each parameter."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8.distributed.channel import Channel
from fp8.distributed.link import Link
from fp8.formats import get_format
from fp8.fp4.gemms import Fp4Product
from fp8.linear.gemms import Product, product_for
from fp8.optimizer.builder import OptimizerBuilder, ParameterSpec, Replicas
from fp8.optimizer.muon import MuonRule
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import Storage
from fp8.parameter.tensors import empty_parameter
from fp8.recipe import Recipe
from megatron.fp8lm.config.pipeline import chunk_layers
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.mcore_compat import building_model
from megatron.fp8lm.model.attention import Rotary
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.experts.balance import Balance
from megatron.fp8lm.model.gpt import GPT, core_config
from megatron.fp8lm.model.muon import is_for_muon, muon_rule
from megatron.fp8lm.model.parameters import Declared, Entry
from megatron.fp8lm.model.spec import check_context_parallel, outline_layers
from megatron.fp8lm.model.transformer_engine import check_engine, exchange_layers
from megatron.fp8lm.parallel.context_parallel import context_parallel
from megatron.fp8lm.parallel.expert_parallel import ExpertParallel
from megatron.fp8lm.parallel.topology import Topology

DTYPES = MappingProxyType({"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16})
_DENSE, _EXPERTS, _UNTRAINED = range(3)  # the data-parallel groups


def channel_over(link: Link, fmt: str) -> Channel:
    return Channel(link, None if fmt == "native" else get_format(fmt))


Site = tuple[str, nn.Module, str, Declared]  # a parameter's name, and the module and attribute where it will stand


class Outline(NamedTuple):
    """This rank's modules, before they have any parameters."""

    core: Any
    context: Context
    chunks: list[GPT]
    sites: list[Site]


@dataclass(frozen=True)
class Model:
    """Chunks and entries are in forward order. Weights hold nothing until `initialize` or a checkpoint fills them."""

    core: Any
    context: Context
    chunks: list[GPT]
    entries: list[Entry]
    declared: dict[str, Declared]
    builder: OptimizerBuilder | None = None  # which made the entries' states, and will make their optimizer

    def initialize(self, seed: int) -> None:
        for entry in self.entries:
            entry.slot.assign(self.declared[entry.name].initial_values(entry.name, seed, self.context.device))

    def leave_fp4(self, recipe: Recipe) -> None:
        """From now on, multiply as `recipe` says wherever the GEMMs are FP4."""
        for _, module in _named_modules(self.chunks):
            if isinstance(getattr(module, "product", None), Fp4Product):
                module.product = product_for(recipe, self.context.device)

    def products(self) -> dict[str, Product]:
        """Each linear layer's GEMMs, by the layer's name."""
        return {name: module.product for name, module in _named_modules(self.chunks) if hasattr(module, "product")}


def _named_modules(chunks: list[GPT]) -> Iterator[tuple[str, Any]]:
    """Layers are numbered as in the whole model."""
    for chunk in chunks:
        for name, module in chunk.named_modules():
            if layer := re.fullmatch(r"decoder\.layers\.(\d+)(.*)", name):
                name = f"decoder.layers.{chunk.first_layer + int(layer[1])}{layer[2]}"
            yield name, module


def _check_adopted(adopted: dict[str, nn.Parameter], declared: dict[str, Declared]) -> None:
    """A parameter that another release added or renamed would otherwise never be initialised or trained."""
    theirs = {(name, tuple(parameter.shape)) for name, parameter in adopted.items()}
    ours = {(name, value.partition.local_shape) for name, value in declared.items() if ".layers." in name}
    if theirs != ours:
        detail = ", ".join(f"{name} {list(shape)}" for name, shape in sorted(theirs ^ ours)[:4])
        raise UserError(f"this Transformer Engine's layers have other parameters than fp8-lm knows: {detail}")


def _balance(config: RunConfig, topology: Topology) -> Balance | None:
    if config.model.num_experts is None:
        return None
    sequence = topology.tensor if config.parallel.sequence_parallel else None
    return Balance(
        config.model, topology.device, sequence=sequence, context=topology.context, replicas=topology.gradients
    )


def dtype_of(declared: Declared, context: Context) -> torch.dtype:
    return context.dtype if declared.trained else torch.float32


def declare_model(config: RunConfig, recipe: Recipe, vocab_size: int, topology: Topology) -> Outline:
    """`recipe` is the run's, resolved for the device."""
    shape, parallel, precision = config.model, config.parallel, config.precision
    if (shape.padded_vocab_size or vocab_size) < vocab_size:
        raise UserError(f"--padded-vocab-size {shape.padded_vocab_size} is below the tokenizer's {vocab_size} tokens")
    dtype, device = DTYPES[precision.dtype], topology.device
    fp8_layers = range(precision.num_layers_at_start_in_bf16, shape.num_layers - precision.num_layers_at_end_in_bf16)
    if shape.every_layer_like and fp8_layers:
        fp8_layers = range(shape.every_layer_like)
    shard = None
    if topology.context is not None:
        channel = channel_over(topology.context, recipe.context_link)
        shard = context_parallel(parallel.cp_comm_type, channel, shape.seq_length)
    context = Context(
        model=shape,
        recipe=recipe,
        dtype=dtype,
        device=device,
        channel=channel_over(
            topology.tensor, recipe.sequence_link if parallel.sequence_parallel else recipe.tensor_link
        ),
        sequence_parallel=parallel.sequence_parallel,
        vocab_size=shape.embeddings(vocab_size),
        fp8_layers=fp8_layers,
        recompute_attention=config.training.recompute_granularity == "selective",
        context_parallel=shard,
        expert_parallel=ExpertParallel(topology.expert_link, parallel.expert_tensor_parallel_size or 1),
        balance=_balance(config, topology),
        recompute_experts=config.training.moe_layer_recompute,
    )
    if shape.spec is not None:  # every rank sees every layer's faults, and sees them outside megatron-core's builder
        for outline in outline_layers(shape, topology.tp_size):
            if shard is not None:
                check_context_parallel(outline.layer)
    core = core_config(config, dtype)
    spans = None if shard is None else shard.spans
    rotary = Rotary(shape, dtype, device, spans) if shape.uses_rope else None
    virtual = parallel.virtual_pipeline_model_parallel_size
    stages = range(virtual) if virtual else [None]
    layers = chunk_layers(shape.num_layers, parallel)[topology.groups.pp.rank() :: topology.pp_size]
    with building_model():
        chunks = [
            GPT(core, context, rotary, topology.groups, stage, held) for stage, held in zip(stages, layers, strict=True)
        ]

    sites: list[Site] = [
        (f"{name}.{attribute}", module, attribute, value)
        for name, module in _named_modules(chunks)
        for attribute, value in vars(module).items()
        if isinstance(value, Declared)
    ]
    return Outline(core, context, chunks, sites)


def _spec(name: str, declared: Declared, context: Context, topology: Topology, muon: MuonRule | None) -> ParameterSpec:
    """The gradient norm counts one copy of what several model-parallel ranks hold."""
    partition = declared.partition
    return ParameterSpec(
        declared.tied_to or name,
        partition.local_shape,
        Storage.of(context.recipe, declared.kind, dtype_of(declared, context)),
        part=partition.rank,
        counted=declared.tied_to is None and (partition.axis is not None or topology.tp_rank == 0),
        group=_UNTRAINED if not declared.trained else _EXPERTS if partition.of_experts else _DENSE,
        rule=muon if is_for_muon(declared) else None,
    )


def _replicas(config: RunConfig, topology: Topology, specs: list[ParameterSpec]) -> list[Replicas]:
    """By a `ParameterSpec`'s group. A group without a link costs nothing, so it need not be on every rank."""
    dense = Replicas(
        topology.gradients,
        sharded=config.parallel.use_distributed_optimizer,
        overlap=config.parallel.overlap_grad_reduce,
        weights_link=topology.weights,
        model_parallel=topology.groups.mp,
        everyone=dist.group.WORLD,
    )
    groups = [dense]
    if (experts := topology.experts) is not None:
        groups.append(replace(dense, link=experts.gradients, weights_link=experts.weights, model_parallel=experts.copy))
    if any(spec.group == _UNTRAINED for spec in specs):
        groups += [Replicas()] * (_UNTRAINED + 1 - len(groups))
    return groups


def build_model(config: RunConfig, recipe: Recipe, vocab_size: int, topology: Topology, clock: Clock) -> Model:
    """The declared model, with storage for its parameters and their training state."""
    engine = config.precision.transformer_impl == "transformer_engine"
    if engine:
        check_engine(config, recipe, topology.device)
    core, context, chunks, sites = declare_model(config, recipe, vocab_size, topology)
    dtype, device = context.dtype, context.device
    adopted = exchange_layers(chunks, config, recipe, dtype, topology) if engine else {}
    if engine:
        _check_adopted(adopted, {name: declared for name, *_, declared in sites})
    muon = muon_rule({name: declared for name, *_, declared in sites}, context, config.optimizer)
    specs = [_spec(name, declared, context, topology, muon) for name, *_, declared in sites]
    builder = OptimizerBuilder(specs, clock, _replicas(config, topology, specs))
    entries, by_name = [], {}
    for (_, module, attribute, declared), spec in zip(sites, specs, strict=True):
        if (parameter := adopted.get(spec.name)) is None:
            parameter = empty_parameter(spec.shape, dtype_of(declared, context), device, spec.storage.weight)
            setattr(module, attribute, parameter)
        slot = builder.state(spec, parameter)
        if not declared.trained:
            parameter.requires_grad_(False)
            slot.grad.zero()
        details = declared.summed_over, declared.kind, declared.trained
        entries.append(Entry(spec.name, slot, declared.partition, spec.counted, *details))
        by_name[spec.name] = declared
    return Model(core, context, chunks, entries, by_name, builder)
