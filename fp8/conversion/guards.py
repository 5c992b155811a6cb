"""Guards against what other libraries would do to a converted model, out of the user's sight.

PyTorch's data-parallel wrappers are refused. DistributedDataParallel would overwrite each master with rank 0's FP8
rounding, and read gradients while they are being reduced. A trainer applies them itself, so the model must object.

PEFT's adapters are merged only in the model's own dtype. A frozen FP8 weight lies exactly on the FP8 grid, and most of
an adapter's update is smaller than half a step of that grid, so it would round away. Adapters are recognised by their
classes' names, so PEFT is not imported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fp8 import _torch_private as private
from fp8.parameter.tensors import Weight

_MESSAGE = (
    "a model trained by fp8.initialize does its own data parallelism, and cannot be wrapped in {}. Start one process "
    "for each device. Under a Transformers or TRL trainer, call fp8.hugging_face.prepare(trainer) in place of "
    "fp8.initialize, and under Accelerate fp8.accelerate.initialize. For FP8 GEMMs alone, which any wrapper takes, "
    "pass no optimizer"
)


class WrapperGuard:
    """Raises when the model is wrapped for data parallelism.

    DistributedDataParallel iterates over it, as its module's list of names to ignore, when it is built. As a forward
    pre-hook it catches a wrapper around some larger module, which never asks this one.
    """

    def __iter__(self) -> Iterator[str]:
        raise RuntimeError(_MESSAGE.format("DistributedDataParallel"))

    def __call__(self, model: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if model.__dict__.get("_is_replica"):
            raise RuntimeError(_MESSAGE.format("DataParallel"))
        if hasattr(model, "_get_fsdp_state"):
            raise RuntimeError(_MESSAGE.format("FSDP"))
        wrapper = private.active_ddp_module()
        if wrapper is not None and any(module is model for module in wrapper.modules()):
            raise RuntimeError(_MESSAGE.format("DistributedDataParallel"))


def refuse_wrappers(model: nn.Module) -> None:
    guard = WrapperGuard()
    model.__dict__["_ddp_params_and_buffers_to_ignore"] = guard
    model.register_forward_pre_hook(guard)


def _is_peft(module: nn.Module, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("peft.") for base in type(module).__mro__)


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that hold the adapters' own matrices: too thin for FP8 to save anything."""
    layers: list[Any] = [module for module in model.modules() if _is_peft(module, "BaseTunerLayer")]
    holders = [getattr(layer, name) for layer in layers for name in layer.adapter_layer_names]
    return {inner for holder in holders for inner in holder.modules()}


class RefusedMerge:
    """Stands in for the `merge` of an adapter's layer whose weight is stored in FP8."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "an adapter merged into an FP8 weight would be rounded away: "
            "use merge_and_unload(), or call fp8.revert(model) first"
        )


class RevertingMerge:
    """Stands in for `merge_and_unload`, which then returns an ordinary model."""

    def __init__(self, tuner: nn.Module, revert: Callable[[nn.Module], object]) -> None:
        self.tuner = tuner
        self.revert = revert

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        self.revert(self.tuner)
        tuner: Any = self.tuner
        return type(tuner).merge_and_unload(tuner, *args, **kwargs)


def guard_merging(model: nn.Module, revert: Callable[[nn.Module], object]) -> None:
    """`revert` makes a module and all within it ordinary again."""
    module: Any
    for module in model.modules():
        if _is_peft(module, "BaseTuner"):
            module.merge_and_unload = RevertingMerge(module, revert)
        elif _is_peft(module, "BaseTunerLayer") and any(isinstance(p, Weight) for p in module.parameters()):
            module.merge = RefusedMerge()
