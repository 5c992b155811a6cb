"""Changing a user's modules in place. Their classes, names and parameter objects stay what they were."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from fp8 import _torch_private as private
from fp8.conversion import experts
from fp8.conversion.experts import ExpertsForward
from fp8.formats import E4M3, Block
from fp8.linear.activations import compact, saving_in_fp8
from fp8.linear.compiled import CompiledLinear, SavingInFp8, traced_compact
from fp8.linear.function import linear
from fp8.linear.gemms import Fp8Product, NativeProduct, Product
from fp8.parameter.mirror import Mirror
from fp8.parameter.state import Kind, slot_of
from fp8.parameter.stored import CHANGED_LAYOUT
from fp8.parameter.tensors import Weight, empty_parameter

_linear_outside_the_graph = private.disable_dynamo(linear)


def is_transposed_linear(module: nn.Module) -> bool:
    """Hugging Face's GPT-2 stores its linear layers as [inputs, outputs], in a class called Conv1D."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers whose forward pass is known to be one GEMM with their own weight."""
    # nn.MultiheadAttention never calls its output layer: it reads the weight itself.
    bypassed = {id(module.out_proj) for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in model.named_modules()
        if (type(module).forward is nn.Linear.forward or is_transposed_linear(module))
        and id(module) not in bypassed
        and "forward" not in module.__dict__
        and private.own_parameters(module).get("weight") is not None
    }


def parameter_kinds(model: nn.Module, layers: Collection[nn.Module], kept: Collection[nn.Module]) -> dict[int, Kind]:
    """The kind of each parameter, by its id. `layers` are linear layers and experts; `kept` stay out of FP8."""
    kinds: dict[int, Kind] = {id(p): "vector" if p.dim() < 2 else "other" for p in model.parameters()}
    for layer in layers:
        if experts.is_experts(layer):
            kinds.update({id(getattr(layer, name)): "experts" for name in experts.weight_names(layer)})
        else:
            kinds[id(layer.weight)] = "linear"
    head = model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None  # type: ignore[operator]
    heads = set(head.modules()) if isinstance(head, nn.Module) else set()  # PEFT wraps the layer, and may copy it
    for module in model.modules():
        if isinstance(module, nn.Embedding) and "weight" in private.own_parameters(module):
            kinds[id(module.weight)] = "embedding" if module.max_norm is None else "other"  # max_norm writes to it
        elif module in heads and module in layers:
            kinds[id(module.weight)] = "embedding"
    for module in kept:
        kinds.update({id(p): "other" for p in module.parameters(recurse=False) if p.dim() >= 2})
    return kinds


def check_swappable(name: str, parameter: nn.Parameter) -> None:
    """Raise now for what would stop `swap_in_fp8`, so that a model is never left half converted."""
    accumulator = torch.autograd.graph.get_gradient_edge(parameter).node if parameter.requires_grad else None
    holders = private.use_count(parameter) - (accumulator is not None)
    if weakref.getweakrefs(parameter) or holders > 1:
        raise RuntimeError(
            f"{name} is still in use, by a view, a compiled function or the graph of an earlier forward pass: "
            "delete those before calling fp8.initialize"
        )


def swap_in_fp8(parameter: nn.Parameter, block: Block) -> torch.Tensor:
    """Make `parameter` itself an uninitialised FP8 weight, so that every holder of it sees that. Returns its values."""
    other = empty_parameter(parameter.shape, parameter.dtype, parameter.device, block)
    other.requires_grad_(parameter.requires_grad)
    other.__dict__.update(parameter.__dict__)
    torch.utils.swap_tensors(parameter, other)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(parameter, hooks) is not None:
            setattr(parameter, hooks, getattr(parameter, hooks))  # setting them attaches them to the new tensor
    return other.detach()


def replace_forward(module: nn.Module, forward: LinearForward | ExpertsForward | CompactForward) -> None:
    """With a method: Dynamo tells other callables apart by identity, so would compile every layer anew."""
    module.forward = forward.__call__


def stand_in(module: nn.Module) -> LinearForward | ExpertsForward | CompactForward | None:
    """What `replace_forward` gave the module, if anything."""
    forward = getattr(module.forward, "__self__", module.forward)
    return forward if isinstance(forward, LinearForward | ExpertsForward | CompactForward) else None


def is_managed(parameter: torch.Tensor | None) -> bool:
    """Whether a parameter is stored in FP8 or has training state, either of which fixes its shape, dtype and device."""
    return parameter is not None and (isinstance(parameter, Weight) or slot_of(parameter) is not None)


def is_converted(model: nn.Module) -> bool:
    """Whether any part of the model bears the marks of `fp8.initialize`."""
    stored = any(map(is_managed, model.parameters()))
    return stored or any(stand_in(module) for module in model.modules())


class LinearForward:
    """Stands in for a linear layer's `forward`."""

    def __init__(self, module: nn.Module, product: Product) -> None:
        self.module, self.product, self.transposed = module, product, is_transposed_linear(module)
        self.stored_in_fp8 = isinstance(module.weight, Weight) and module.weight.stored.format is E4M3
        self._prepare_compiling()

    def _prepare_compiling(self) -> None:
        self.compiled = None
        if isinstance(self.product, Fp8Product | NativeProduct):
            self.compiled = CompiledLinear(self.module, self.product, self.stored_in_fp8)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._prepare_compiling()  # a copy needs a handle of its own

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        module: Any = self.module
        weight = module.weight
        # Evaluation goes past the step's cached copy of a plain weight: it often swaps weights through .data.
        cached = isinstance(weight, Weight) or module.training or torch.is_grad_enabled()
        apply = linear
        if torch.compiler.is_compiling():
            if self.compiled is not None:
                return self.compiled(input, weight, module.bias, self.transposed, cached)
            apply = _linear_outside_the_graph
        weight = weight if cached else weight.detach()
        return apply(input, weight, module.bias, self.product, transposed=self.transposed)


class CompactForward:
    """Stands in for the `forward` of a norm or an activation function, so that it saves only its input, in FP8."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(type(self.module).forward, self.module)
        if kwargs or len(args) != 1:  # a conditional norm: its other inputs need their gradients too
            return forward(*args, **kwargs)
        parameters = list(self.module.parameters())
        if torch.compiler.is_compiling():
            return traced_compact(forward, args, parameters)
        return compact(forward, args[0], parameters)[0]


class GatedForward(CompactForward):
    """Stands in for the `forward` of a gated feed-forward block, whose elementwise product saves two large tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with SavingInFp8() if torch.compiler.is_compiling() else saving_in_fp8():
            return type(self.module).forward(self.module, *args, **kwargs)


def compact_forward(module: nn.Module) -> CompactForward | None:
    """What saves this module's activations in FP8, if it is of a kind that is known to allow it."""
    name = type(module).__name__
    if "forward" in module.__dict__ or getattr(module, "inplace", False):
        return None
    if name.endswith(("LayerNorm", "RMSNorm", "GELU", "GELUActivation", "GELUTanh", "SiLU", "SiLUActivation")):
        return None if any(True for _ in module.children()) else CompactForward(module)
    return GatedForward(module) if {"gate_proj", "up_proj", "down_proj"} <= set(private.own_modules(module)) else None


def guard_parameters(model: nn.Module) -> None:
    """Give each module with managed parameters, at any depth, the stand-ins below: any of them may be called first."""
    plain_state = PlainStateDict()
    for module in model.modules():
        if any(map(is_managed, module.parameters())):
            module.register_state_dict_post_hook(plain_state)
            module.__dict__.update(_apply=ApplyAroundWeights(module), _load_from_state_dict=LoadIntoWeights(module))


def _unchanged(parameter: torch.Tensor, result: torch.Tensor) -> bool:
    """A move to "cpu:0", which Accelerate makes on CPU ranks, copies a tensor and changes nothing about it."""
    if result is parameter:
        return True
    alike = (result.dtype, result.device, result.shape) == (parameter.dtype, parameter.device, parameter.shape)
    return alike and result.is_contiguous() and torch.allclose(result, parameter, rtol=0, atol=0, equal_nan=True)


class _Checked:
    """A function for `_apply` that is known to leave all managed parameters as they are."""

    def __init__(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.fn = fn

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.fn(tensor)


def _applied(module: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool) -> nn.Module:
    stock = private.apply_method(type(module))
    return stock(module, fn) if recurse else stock(module, fn, recurse=False)


class ApplyAroundWeights:
    """Stands in for `_apply`, which `to` and its kin call. It refuses before any parameter within has changed."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        module = self.module
        if not isinstance(fn, _Checked):
            managed = list(filter(is_managed, module.parameters(recurse)))
            with torch.no_grad():  # FP8 weights first, as they refuse what works in place on the others
                changes = not all(
                    _unchanged(p, fn(p)) for p in sorted(managed, key=lambda p: not isinstance(p, Weight))
                )
            if changes and any(isinstance(p, Weight) or p.grad is not None for p in managed):
                raise RuntimeError(CHANGED_LAYOUT)
            if changes:  # plain parameters can leave, say for inference; the optimizer then refuses to step
                return _applied(module, fn, recurse)
            fn = _Checked(fn)
        # PyTorch would swap them for copies without their hooks.
        hidden = {name: held for name, held in private.own_parameters(module).items() if is_managed(held)}
        private.own_parameters(module).update(dict.fromkeys(hidden))
        try:
            return _applied(module, fn, recurse)
        finally:
            private.own_parameters(module).update(hidden)


class LoadIntoWeights:
    """Stands in for `_load_from_state_dict`. It tells FP8 weights that they are being loaded, and not edited."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        module = self.module
        if metadata.get("assign_to_params_buffers") or torch.__future__.get_swap_module_params_on_conversion():
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if is_managed(parameter) and prefix + name in state:
                    raise RuntimeError(
                        f"loading with assign=True, or by swapping, would replace {prefix + name} and lose what "
                        "fp8.initialize made of it: do that before, or load by copying"
                    )
        weights: list[Any] = [held for held in private.own_parameters(module).values() if isinstance(held, Weight)]
        try:
            for weight in weights:
                weight.loading = True
            private.load_method(type(module))(module, state, prefix, metadata, *rest)
        finally:
            for weight in weights:
                weight.loading = False


class _WeightEntry:
    """The original of a state dict's mirror. It does not keep the model alive."""

    def __init__(self, weight: Weight) -> None:
        self.weight: Callable[[], Any] = weakref.ref(weight)

    def stamp(self) -> object:
        weight = self.weight()
        return None if weight is None else (weight.stamp(),)

    def read(self) -> torch.Tensor:
        return self.weight().exported()

    def write(self, values: torch.Tensor) -> None:
        self.weight().overwrite(values, loading=True)


class PlainStateDict:
    """A `state_dict` hook that puts float tensors, as mirrors, in the place of FP8 weights. Tied weights share one."""

    def __init__(self) -> None:
        self._exported: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for key, weight in _detached_weights(module, state, prefix):
            values = self._exported.get(id(weight))
            if values is None or not any(values is entry for entry in state.values()):
                values = self._exported[id(weight)] = Mirror.of(_WeightEntry(weight))
            state[key] = values


def _detached_weights(module: nn.Module, state: dict[str, Any], prefix: str) -> Iterator[tuple[str, Weight]]:
    """At any depth, since a weight may have moved to a module without the hook. `keep_vars` leaves none detached."""
    for name, weight in module.named_parameters(remove_duplicate=False):
        entry = state.get(prefix + name)
        if isinstance(weight, Weight) and isinstance(entry, Weight) and entry is not weight:
            yield prefix + name, weight
