"""Tensors that came over a link, which the backward pass makes again instead of keeping them.

Attention would save its inputs as it reads them: decoded to 16 bits, and for the whole sequence if they were gathered.
Here autograd saves only where each input lies, whichever kernel runs, and the message is all that stays in memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

Tensors = tuple[torch.Tensor, ...]


class _Place(NamedTuple):
    """A view into the storage of one of the received tensors."""

    tensor: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class Received:
    """`receive` must give the same values in the same layout each time. It may be a collective."""

    def __init__(self, receive: Callable[[], Tensors]) -> None:
        self._receive = receive
        self.values = receive()

    def used_by(self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        """`function(*inputs)`, after which `values` is empty until the gradient of that result arrives.

        They are then received again on every rank alike, whether or not this rank's kernels have saved any of them.
        """
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            result = function(*inputs)
        self.release()
        if result.requires_grad:
            result.register_hook(self._restore)
        return result

    def release(self) -> None:
        self.values = ()

    def _restore(self, grad: torch.Tensor) -> None:
        self.values = self._receive()

    def _pack(self, saved: torch.Tensor) -> torch.Tensor | _Place:
        for index, values in enumerate(self.values):
            if saved.untyped_storage() is values.untyped_storage():
                return _Place(index, saved.size(), saved.stride(), int(saved.storage_offset()))
        return saved.detach()

    def _unpack(self, packed: torch.Tensor | _Place) -> torch.Tensor:
        if isinstance(packed, _Place):
            return self.values[packed.tensor].as_strided(packed.size, packed.stride, packed.offset)
        return packed
