"""`fp8.initialize` moves a model and its optimizer to a level, and `fp8.revert` makes the model ordinary again."""

from __future__ import annotations

import fnmatch
import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from fp8 import _torch_private as private
from fp8 import hardware, selftest
from fp8.conversion import experts, guards, modules, summary
from fp8.conversion import optimizers as stock
from fp8.conversion.experts import ExpertsForward
from fp8.conversion.guards import RefusedMerge, RevertingMerge, WrapperGuard, refuse_wrappers
from fp8.conversion.modules import ApplyAroundWeights, LoadIntoWeights, PlainStateDict, is_managed, stand_in
from fp8.distributed.link import Link
from fp8.formats import Block, get_format
from fp8.fp4.gemms import Fp4Product, Nvfp4Product
from fp8.linear.gemms import NativeProduct, Product, head_product_for, product_for
from fp8.optimizer.builder import OptimizerBuilder, ParameterSpec, Replicas
from fp8.optimizer.data_parallel import BUCKET_ELEMENTS
from fp8.optimizer.muon import MuonRule, is_muon_group
from fp8.parameter import published
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import Kind, ParameterState, Storage, slot_of
from fp8.parameter.tensors import WatchedParameter, Weight
from fp8.recipe import Recipe

Model = TypeVar("Model", bound=nn.Module)


def initialize(
    model: Model,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    opt_level: str = "O2",
    *,
    exclude: Sequence[str] = (),
    quantize_frozen: bool = False,
    data_parallel: bool | dist.ProcessGroup = True,
    shard_optimizer: bool = False,
    overlap: bool = True,
    bucket_elements: int = BUCKET_ELEMENTS,
    seed: int = 0,
    spread_masters: bool = True,
    **overrides: Any,
) -> tuple[Model, Any]:
    """Convert `model` in place, and return it with the optimizer to use from now on (None if none was given).

    Call it once the model is on its device and in its dtype. `overrides` set single fields of the level's `Recipe`.

    `optimizer` is PyTorch's AdamW, Adam or Muon. Several, such as `[muon, adamw]`, become one with all their groups.

    `exclude` names modules, by shell-style patterns, that keep their own precision, as PEFT's adapters always do.
    Frozen weights are multiplied in FP8 but stay stored as they are, unless `quantize_frozen` rounds them for good.
    If `torch.distributed` is initialised, the model trains data-parallel over all ranks, or over the group in
    `data_parallel`: it refuses to be wrapped in DistributedDataParallel. `seed` keys stochastic rounding.
    `spread_masters` moves the masters of 16-bit weights within their rounding, which keeps first steps at their size.
    """
    device = _check_model(model)
    recipe, notices = hardware.resolve(Recipe.for_level(opt_level, **overrides), device)
    optimizers = stock.as_list(optimizer)
    groups = stock.parameter_groups(optimizers)
    trained = {id(p) for group in groups for p in group["params"] if p.requires_grad}
    if recipe.momentum != "auto" and not any(map(is_muon_group, groups)):
        raise ValueError("momentum has an effect only with torch.optim.Muon")
    if quantize_frozen and optimizer is None and all(p.requires_grad for p in model.parameters()):
        notices.append("quantize_frozen found no frozen weight: call model.requires_grad_(False) first")
    kept = _excluded(model, exclude) | guards.adapter_modules(model) | experts.routers(model)
    layers = modules.linear_layers(model)
    stacks = experts.expert_layers(model, kept)
    kinds = modules.parameter_kinds(model, [*layers.values(), *stacks.values()], kept)
    forwards = _experts_forwards(stacks, recipe, device)
    notices += dict.fromkeys(notice for forward in forwards.values() for notice in forward.notices())
    if stacks and recipe.fp4 != "off":
        notices.append("experts have no FP4 GEMMs: they are multiplied in the model's dtype")
    if optimizer is None and recipe.predicts_scales and any(p.requires_grad for p in model.parameters()):
        notices.append(f"{recipe.scaling} scaling learns at fp8.AdamW's steps: without it, each operand is measured")
    if recipe.product != "native" or recipe.fp4 != "off":
        notices += summary.notices(model, [*layers.values(), *stacks.values()], kept)
    converted = {
        name: (p, _storage(recipe, kinds[id(p)], p.dtype, by_default="embedding_weight" not in overrides))
        for name, p in model.named_parameters()
        if p.is_floating_point() and p.numel() and (id(p) in trained or (quantize_frozen and not p.requires_grad))
    }
    if "embedding_weight" not in overrides:
        notices += _flat_output_layers(converted, layers.values())
    muon = MuonRule(get_format(recipe.momentum_format))
    rules = stock.rules(groups, muon, kinds)
    for name, (parameter, storage) in converted.items():
        if storage.weight is not None:
            modules.check_swappable(name, parameter)
    selftest.check(recipe, device)
    if forwards:
        selftest.check_experts(recipe, device)
    on_muon = [name for name, (p, _) in converted.items() if id(p) in rules]
    settings = recipe, shard_optimizer, bucket_elements, seed, tuple(exclude), spread_masters, on_muon
    link = _link(model, trained, data_parallel, settings)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)

    # Nothing has been refused, so from here on the model changes.
    clock = Clock(seed)
    replicas = Replicas(link, sharded=shard_optimizer, overlap=overlap)
    builder = _convert_parameters(converted, rules, clock, replicas, spread=spread_masters)
    gemms = _convert_experts(forwards)
    kept |= {inner for forward in forwards.values() for inner in forward.module.modules()}  # they save by themselves
    gemms |= _convert_modules(model, layers, kinds, kept, recipe, device, clock, replicas.rank)
    guards.guard_merging(model, revert)
    if optimizer is None:
        return model, None
    refuse_wrappers(model)
    result = builder.optimizer(
        groups,
        defaults=stock.defaults(optimizers),
        gemms=gemms,
        adopt=_adopter(model, groups, muon, kinds, recipe, clock) if link is None else None,
        bucket_elements=bucket_elements,
        autoscale=recipe.grad_reduce == "autoscale",
        finish_with_backward=True,
        find_unused=True,
    )
    stock.take_over(optimizers, result)
    return model, result


def _storage(recipe: Recipe, kind: Kind, dtype: torch.dtype, *, by_default: bool) -> Storage:
    """`by_default`: the level chose the embeddings' format, so an older optimizer state may choose E4M3 instead."""
    storage = Storage.of(recipe, kind, dtype)
    if not by_default or storage.weight is not Block.TILE:
        return storage
    return replace(storage, former_weight=Storage.of(replace(recipe, embedding_weight="e4m3"), kind, dtype).weight)


def _flat_output_layers(converted: dict[str, tuple[nn.Parameter, Storage]], layers: Iterable[nn.Module]) -> list[str]:
    multiplied = {id(layer.weight) for layer in layers}
    return [
        f"{count} columns of the output layer {name} vary by less than one byte resolves, so the model would adapt to "
        'a rounding that its saved weights lack: pass embedding_weight="native", or "int8" to accept that'
        for name, (p, storage) in converted.items()
        if storage.weight is Block.TILE and id(p) in multiplied
        if (count := published.flat_columns(p.detach()[: published.SAMPLED_ROWS]))
    ]


def _convert_parameters(
    converted: dict[str, tuple[nn.Parameter, Storage]],
    rules: dict[int, MuonRule],
    clock: Clock,
    replicas: Replicas,
    *,
    spread: bool,
) -> OptimizerBuilder:
    """Convert one parameter at a time, so that no second copy of the model exists. Frozen ones get no state."""
    specs = {
        name: ParameterSpec(name, p.shape, storage, rule=rules.get(id(p)))
        for name, (p, storage) in converted.items()
        if p.requires_grad
    }
    builder = OptimizerBuilder(list(specs.values()), clock, [replicas])
    for name, (parameter, storage) in converted.items():
        if name in specs:
            grad = parameter.grad
            parameter.grad = None
            values = _values(parameter) if storage.weight is None else modules.swap_in_fp8(parameter, storage.weight)
            slot = builder.state(specs[name], parameter)
            slot.assign(values)
            slot.spreads = spread
            if spread:
                published.spread_masters(slot)
            slot.face_users()
            parameter.grad = grad
        elif storage.weight is not None:
            values = modules.swap_in_fp8(parameter, storage.weight)
            parameter.detach().copy_(values)
            parameter.track_aliases()  # type: ignore[attr-defined]
    return builder


def _values(parameter: nn.Parameter) -> torch.Tensor:
    """A copy of a parameter that keeps its storage, which from now on is laid out as a slot reads it."""
    if not parameter.is_contiguous():
        parameter.data = parameter.data.contiguous()
    return parameter.detach().clone()


def _adopter(
    model: nn.Module, groups: list[dict[str, Any]], muon: MuonRule, kinds: dict[int, Kind], recipe: Recipe, clock: Clock
) -> Callable[[nn.Parameter], ParameterState]:
    """A function that makes the state of a parameter that is unfrozen or added later, or lies outside the model."""

    def adopt(parameter: nn.Parameter) -> ParameterState:
        held = (p for group in groups for p in group["params"])
        names = (*model.named_parameters(), *((f"optimizer.{index}", p) for index, p in enumerate(held)))
        name = next(name for name, p in names if p is parameter)
        kind: Kind = "other" if parameter.dim() > 1 else "vector"  # a plain weight stays plain
        storage = Storage.of(recipe, kinds[id(parameter)] if isinstance(parameter, Weight) else kind, parameter.dtype)
        values = _values(parameter)
        spec = ParameterSpec(name, parameter.shape, storage, rule=stock.rules(groups, muon, kinds).get(id(parameter)))
        slot = OptimizerBuilder([spec], clock).state(spec, parameter)
        slot.assign(values)
        slot.face_users()
        for module in model.modules():
            if any(own is parameter for own in private.own_parameters(module).values()):
                _watch_cached_weight(module)
        return slot

    return adopt


def _check_model(model: nn.Module) -> torch.device:
    """The one device that the model is on."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ValueError("pass the model itself: fp8.initialize does its own data parallelism")
    if modules.is_converted(model):
        raise ValueError("this model has been through fp8.initialize already")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            raise ValueError(f"{name} is not an ordinary, materialised parameter")
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise ValueError(f"{name} is {parameter.dtype}: the model must be float32, bfloat16 or float16")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1:
        raise ValueError(f"the model's parameters must be on one device, and they are on {len(devices)}")
    return devices.pop()


def _excluded(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    kept: set[nn.Module] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [module for name, module in model.named_modules() if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"exclude pattern {pattern!r} matches no module")
        kept.update(inner for module in matches for inner in module.modules())
    return kept


def _link(model: nn.Module, trained: set[int], choice: bool | dist.ProcessGroup, settings: object) -> Link | None:
    """The data-parallel link, if there is one, with the model made equal across it."""
    if choice is False or not trained or not dist.is_initialized():
        return None
    link = Link(None if choice is True else choice)
    if link.size == 1:
        return None
    if trained != {id(p) for p in model.parameters() if p.requires_grad}:
        raise ValueError("data-parallel training needs the optimizer to hold exactly the model's trainable parameters")
    shapes = [(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()]
    digests: list[Any] = [None] * link.size
    dist.all_gather_object(digests, hashlib.sha256(repr((shapes, settings)).encode()).hexdigest(), link.group)
    if len(set(digests)) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise ValueError(f"ranks 0 and {other} passed different models or options to fp8.initialize")
    for tensor in (*model.parameters(), *model.buffers()):
        values = tensor.detach().contiguous()
        dist.broadcast(values, group=link.group, group_src=0)
        tensor.detach().copy_(values)
    return link.split_by_node() if link.size == dist.get_world_size() else link


def _watch_cached_weight(layer: nn.Module) -> None:
    forward = modules.stand_in(layer)
    if isinstance(forward, ExpertsForward):
        product, weights = forward.layers[0].product, forward.weights()
    elif isinstance(forward, modules.LinearForward):
        product, weights = forward.product, [layer.weight]  # type: ignore[list-item]
    else:
        return
    for weight in () if isinstance(product, NativeProduct) else weights:
        if type(weight) is nn.Parameter and slot_of(weight) is not None:
            weight.__class__ = WatchedParameter


def _experts_forwards(stacks: dict[str, nn.Module], recipe: Recipe, device: torch.device) -> dict[str, ExpertsForward]:
    """What will stand in for each stack's `forward`, if the recipe has anything in FP8 for it."""
    fp8 = recipe.fp4 == "off" and recipe.product != "native"
    compact = recipe.activations == "e4m3"
    if not (fp8 or compact or recipe.weight == "e4m3"):
        return {}
    return {
        name: ExpertsForward(stack, [product_for(recipe, device, fp8=fp8) for _ in range(2)], compact=compact)
        for name, stack in stacks.items()
    }


def _convert_experts(forwards: dict[str, ExpertsForward]) -> dict[str, Product]:
    """Returns the GEMMs of each stacked weight, by its name."""
    gemms = {}
    for name, forward in forwards.items():
        modules.replace_forward(forward.module, forward)
        _watch_cached_weight(forward.module)
        for weight, layer in zip(experts.weight_names(forward.module), forward.layers, strict=True):
            gemms[f"{name}.{weight}"] = layer.product
    return gemms


def _convert_modules(
    model: nn.Module,
    layers: dict[str, nn.Module],
    kinds: dict[int, Kind],
    kept: set[nn.Module],
    recipe: Recipe,
    device: torch.device,
    clock: Clock,
    rank: int,
) -> dict[str, Product]:
    """Returns the GEMMs of each converted linear layer, by its name."""
    gemms = {}
    for name, layer in layers.items():
        kind = kinds[id(layer.weight)]
        head = kind == "embedding"
        product = head_product_for(recipe, device) if head else product_for(recipe, device, fp8=kind == "linear")
        if isinstance(product, Nvfp4Product):
            product.keys = clock, (name, rank)
        if not isinstance(product, NativeProduct) or isinstance(layer.weight, Weight):
            modules.replace_forward(layer, modules.LinearForward(layer, product))
            _watch_cached_weight(layer)
            gemms[name] = product
    modules.guard_parameters(model)
    for module in model.modules():
        if recipe.activations == "e4m3" and module not in kept and (forward := modules.compact_forward(module)):
            modules.replace_forward(module, forward)
    return gemms


def leave_fp4(model: nn.Module) -> None:
    """Give a model's FP4 layers the FP8 GEMMs of their level, between two steps. No state changes."""
    forwards = [forward for forward in map(stand_in, model.modules()) if isinstance(forward, modules.LinearForward)]
    recipes = {forward: forward.product.recipe for forward in forwards if isinstance(forward.product, Fp4Product)}
    if not recipes:
        raise ValueError("this model has no FP4 GEMMs")
    if any(recipe.product == "native" or recipe.predicts_scales for recipe in recipes.values()):
        raise ValueError("leave_fp4 needs FP8 GEMMs to go on with, as from O1 up, and no delayed or guarded scaling")
    device = next(model.parameters()).device
    resolved = {recipe: hardware.resolve(recipe.without_fp4(), device) for recipe in set(recipes.values())}
    for later, notices in resolved.values():
        selftest.check(later, device)
        for notice in notices:
            warnings.warn(notice, stacklevel=2)
    for forward, recipe in recipes.items():
        product = product_for(resolved[recipe][0], device)
        modules.replace_forward(forward.module, modules.LinearForward(forward.module, product))


_ADDED = (ApplyAroundWeights, LoadIntoWeights, PlainStateDict, RefusedMerge, RevertingMerge, WrapperGuard)


def revert(model: Model) -> Model:
    """Undo `fp8.initialize` in place. The weights take the values that `state_dict` gives, and ties stay.

    Trained and FP8 parameters become new objects, so the optimizer that `fp8.initialize` returned can no longer step.
    """
    converted = [p for p in model.parameters() if is_managed(p) or isinstance(p, WatchedParameter)]
    for optimizer in {slot.optimizer for slot in map(slot_of, converted) if slot is not None}:
        if optimizer is not None:
            optimizer.finish_weights()
            optimizer.register_step_pre_hook(_refuse_step)
    plain = {
        id(p): nn.Parameter(p.exported() if isinstance(p, Weight) else p.detach(), p.requires_grad) for p in converted
    }
    for module in model.modules():
        own = private.own_parameters(module)
        own.update({name: plain[id(p)] for name, p in own.items() if id(p) in plain})
        if stand_in(module) is not None:
            del module.forward
        for holder in (module.__dict__, private.state_dict_hooks(module), private.forward_pre_hooks(module)):
            for key in [key for key, value in holder.items() if isinstance(value, _ADDED)]:
                del holder[key]  # type: ignore[arg-type]
    return model


def _refuse_step(*_: object) -> None:
    raise RuntimeError("this optimizer's model has left FP8, through fp8.revert or a merge: make a new optimizer")
