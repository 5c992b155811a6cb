"""Saving operands for a backward pass. Autograd gets their tensors, so that it frees, checks and offloads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8.qtensor import QTensor
from fp8.wire import Wire


def _emptied(values: Sequence[Any], tensors: list[torch.Tensor | None]) -> list[Any]:
    """What is left of each value once its tensors are appended to the list: None of a tensor, a tuple of a QTensor."""
    shells: list[Any] = [None] * len(values)
    for index, value in enumerate(values):
        kind = type(value)
        if kind is QTensor:
            tensors += value.data, value.scale
            shells[index] = value.block, value.shape
        elif kind is list or kind is tuple:
            shells[index] = _emptied(value, tensors)
        elif value is not None and isinstance(value, Wire):
            tensors.append(value.buffer)
            shells[index] = value.like(None)  # type: ignore[arg-type]
        else:
            tensors.append(value)
    return shells


def _filled(shells: list[Any], tensors: Iterator[torch.Tensor]) -> list[Any]:
    values = shells.copy()
    for index, shell in enumerate(shells):
        if shell is None:
            values[index] = next(tensors)
        elif type(shell) is tuple:
            values[index] = QTensor(next(tensors), next(tensors), *shell)
        else:
            values[index] = _filled(shell, tensors) if type(shell) is list else shell.like(next(tensors))
    return values


def save(ctx: Any, *values: Any) -> None:
    """Each value is a tensor, a QTensor, a Wire, None, or a list or tuple of values."""
    tensors: list[torch.Tensor | None] = []
    ctx.shells = _emptied(values, tensors)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> list[Any]:
    """What `save` was given, with lists for tuples."""
    return _filled(ctx.shells, iter(ctx.saved_tensors))
