"""The memory that RLHF holds from step to step, read from the storage of its tensors, scales included."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

import fp8
from fp8.parameter.tensors import Weight


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _weights(model: nn.Module) -> int:
    return _bytes(part for p in model.parameters() for part in (p.stored.tensors() if isinstance(p, Weight) else [p]))


def held_bytes(models: Mapping[str, nn.Module], optimizer: fp8.AdamW) -> dict[str, Any]:
    """The optimizer's part is the masters, or at O4 the residuals, and both moments."""
    state = [part for slot in optimizer.slots for part in (slot.master, slot.exp_avg, slot.exp_avg_sq)]
    return {
        "weights": {name: _weights(model) for name, model in models.items()},
        "optimizer": _bytes(tensor for part in state if part is not None for tensor in part.tensors()),
        "gradients": _bytes(slot.grad.wire.buffer for slot in optimizer.slots),
    }
