"""Small copies between the host and a device that the host does not wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8._torch_private import is_fake


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.tensor(values, device=device)`, which would wait until the device's stream has drained."""
    staged = torch.tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda" and not is_fake(staged):
        staged = staged.pin_memory()  # PyTorch does not reuse pinned memory before the copy is done
    return staged.to(device, non_blocking=True)


class Download:
    """A tensor's present values on their way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._arrived: torch.cuda.Event | None = None
        self._values = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        if tensor.is_cuda:
            self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    def poll(self) -> Any:
        """The values as a list, or None while they have not arrived."""
        if self._arrived is not None and not self._arrived.query():
            return None
        return self._values.tolist()
