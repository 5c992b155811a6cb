"""`fp8.initialize` for a loop written with Accelerate, which would otherwise wrap the model in DistributedDataParallel.

    model, optimizer = fp8.accelerate.initialize(accelerator, model, optimizer, "O2")
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

Only the given accelerator is changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from fp8.conversion import initialize as initialization
from fp8.optimizer.adamw import AdamW
from fp8.optimizer.clipping import clip_grad_norm_
from fp8.parameter.state import slot_of

Model = TypeVar("Model", bound=nn.Module)


def initialize(
    accelerator: Any, model: Model, optimizer: torch.optim.Optimizer, opt_level: str = "O2", **options: Any
) -> tuple[Model, AdamW]:
    """Move the model to the accelerator's device and convert it. Call it before `accelerator.prepare`."""
    kind = accelerator.distributed_type.value
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") or accelerator.parallelism_config is not None:
        raise ValueError("FSDP, DeepSpeed and parallelism_config are not supported: launch with plain data parallelism")
    if accelerator.mixed_precision == "fp8":
        raise ValueError('mixed_precision="fp8" would replace the converted layers: use "bf16" or "no"')
    if "data_parallel" in options:
        raise ValueError("data_parallel cannot be chosen: the accelerator deals its batches to all ranks")
    if optimizer is None:
        raise ValueError("for FP8 GEMMs alone, call fp8.initialize(model): the accelerator then needs no change")
    if any(model is prepared for prepared in accelerator._models):
        raise ValueError("this model has been prepared already: call fp8.accelerate.initialize first")
    model, converted = initialization.initialize(model.to(accelerator.device), optimizer, opt_level, **options)
    hand_over(accelerator, converted)
    if converted.gatherer is not None:
        accelerator.save_state = _refuse_saving
    return model, converted


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "save_state would keep rank 0's shard of the optimizer alone: "
        "with shard_optimizer, save through torch.distributed.checkpoint"
    )


def hand_over(accelerator: Any, optimizer: AdamW) -> None:
    """Leave autocast and compilation to the accelerator, and give reduction and clipping to the optimizer.

    Any other model is treated as before.
    """
    stock_prepare = accelerator.prepare_model
    stock_no_sync = accelerator.no_sync

    def is_ours(model: nn.Module) -> bool:
        return any(slot is not None and slot.optimizer is optimizer for slot in map(slot_of, model.parameters()))

    def prepare_model(model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        # `evaluation_mode` is all of the preparation except for DistributedDataParallel.
        return stock_prepare(model, device_placement, evaluation_mode=evaluation_mode or is_ours(model))

    def no_sync(model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return optimizer.no_sync() if is_ours(model) else stock_no_sync(model)

    def clip(parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> torch.Tensor:
        accelerator.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    accelerator.prepare_model = prepare_model
    accelerator.no_sync = no_sync
    accelerator.clip_grad_norm_ = clip
