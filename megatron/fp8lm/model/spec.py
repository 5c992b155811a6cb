"""--spec MODULE NAME, and what any layer must be for the trainer to hold all of its state.

Layers declare their parameters and hold no storage, so all of a model's can be built on any rank, to count them.
"""

from __future__ import annotations

import functools
import importlib
import math
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fp8._torch_private import tree_leaves
from fp8.distributed.channel import Channel
from fp8.recipe import Recipe
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.attention import Rotary
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.layer import CoreAttention, Layer
from megatron.fp8lm.model.parameters import Declared


def layer_class(model: ModelConfig) -> type[Layer]:
    """The module is looked for on Python's path, and then in the working directory."""
    if model.spec is None:
        return Layer
    module, name = model.spec
    searched = len(sys.path)
    sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise UserError(f"--spec cannot import {module}: {error}") from None
    finally:
        del sys.path[sys.path.index(os.getcwd(), searched)]
    if found is None:
        raise UserError(f"--spec: {module} has no {name}")
    if not (isinstance(found, type) and issubclass(found, Layer)):
        raise UserError(
            f"--spec: {module}.{name} is no subclass of megatron.fp8lm.model.layer.Layer. megatron-core's ModuleSpecs "
            "cannot hold FP8 state: docs/layers.md shows how to write the layer"
        )
    if found.forward is not Layer.forward:
        raise UserError(f"--spec: {module}.{name} overrides forward, which is megatron-core's way in: override plain")
    return found


def declarations(root: nn.Module) -> Iterator[tuple[str, Declared]]:
    for prefix, module in root.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Declared):
                yield f"{prefix}.{attribute}".lstrip("."), value


def check_layer(layer: nn.Module) -> None:
    """Refuse state that would not be initialised, summed across ranks or saved."""
    owner = type(layer).__name__
    for name, _ in layer.named_parameters():
        raise UserError(
            f"{owner}.{name} is a torch.nn.Parameter, which says nothing of how it is split or summed: use "
            "ParallelLinear, Norm or Declared"
        )
    for name in layer.state_dict():
        raise UserError(f"{owner}.{name} is a buffer, which no checkpoint holds: register it with persistent=False")
    for prefix, module in layer.named_modules(prefix=owner):
        for attribute, value in vars(module).items():
            if isinstance(value, list | tuple | dict) and any(
                isinstance(leaf, Declared) for leaf in tree_leaves(value)
            ):
                raise UserError(f"{prefix}.{attribute} holds a Declared: give each an attribute of its own")
    named: dict[int, str] = {}
    for name, declared in declarations(layer):
        if named.setdefault(id(declared), name) != name:
            raise UserError(f"{owner}.{name} and {named[id(declared)]} are one Declared, and cannot share their values")
        if fault := declared.fault():
            raise UserError(f"{owner}.{name} {fault}")


def check_context_parallel(layer: nn.Module) -> None:
    """Refuse a layer whose attention would see this rank's tokens alone."""
    found = [module for module in layer.modules() if isinstance(module, CoreAttention)]
    if not found or any(type(module).forward is not CoreAttention.forward for module in found):
        raise UserError(
            "--context-parallel-size needs the stock CoreAttention, which exchanges tokens, and "
            f"{type(layer).__name__} replaces it"
        )


@dataclass(frozen=True)
class LayerOutline:
    parameters: Mapping[str, Declared]
    like: int  # the number, from 1, of the first layer that has the same modules and parameters
    layer: Layer  # for reading: it has no storage

    @property
    def count(self) -> int:
        return sum(math.prod(declared.partition.shape) for declared in self.parameters.values())

    @property
    def multiplied(self) -> int:
        """The weights that each token is multiplied by."""
        matrices = (declared for declared in self.parameters.values() if declared.kind in ("linear", "other"))
        model = self.layer.context.model
        sizes = [(math.prod(declared.partition.shape), declared.partition.of_experts) for declared in matrices]
        return sum(n * model.moe_router_topk // (model.num_experts or 1) if routed else n for n, routed in sizes)


@functools.lru_cache(maxsize=8)
def outline_layers(model: ModelConfig, tp_size: int = 1) -> tuple[LayerOutline, ...]:
    """Every layer of the whole model, checked for so many tensor-parallel ranks."""
    alone: Any = SimpleNamespace(rank=0, size=tp_size)
    device, kind = torch.device("meta"), layer_class(model)
    context = Context(
        model=model,
        recipe=Recipe(),
        dtype=torch.float32,
        device=device,
        channel=Channel(alone, None),
        sequence_parallel=False,
        vocab_size=1,
        fp8_layers=range(model.num_layers),
    )
    rotary = Rotary(model, context.dtype, device) if model.uses_rope else None
    outlines = []
    firsts: dict[object, int] = {}
    for number in range(1, model.num_layers + 1):
        layer = kind(context=context, rotary=rotary, offset=0, config=None, layer_number=number)
        check_layer(layer)
        parameters = dict(declarations(layer))
        signature = repr(layer), *((name, each.partition, each.kind) for name, each in parameters.items())
        outlines.append(LayerOutline(parameters, firsts.setdefault(signature, number), layer))
    return tuple(outlines)
