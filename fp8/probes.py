"""What layers, links and accumulators show to an observer. The trainer's health figures come from these.

A probe only reads, never waits for the device, and keeps no reference to what it is shown.
"""

from __future__ import annotations

from typing import Literal, Protocol

import torch

from fp8.qtensor import QTensor

Role = Literal["input", "grad"]  # X, and dY


class Rounded(Protocol):
    """A matrix in any stored form."""

    def dequantize(self) -> torch.Tensor:
        """The matrix's values."""


class LinearProbe(Protocol):
    def wants(self, role: Role) -> bool:
        """Whether to call `rounded` in this pass. It is rare, so the exact values may be computed just for that."""

    def rounded(self, role: Role, exact: torch.Tensor, rounded: Rounded, first_row: int = 0) -> None:
        """The matrix `exact` enters a GEMM as the rows of `rounded` from `first_row` on."""

    def multiplied(self, role: Role, result: torch.Tensor) -> None:
        """In every pass: this rank's own X @ W.T or dY @ W, before any sum over ranks."""


class LinkProbe(Protocol):
    def encoded(self, exact: QTensor, message: QTensor) -> None:
        """`exact` travels as `message`."""


class GradientProbe(Protocol):
    """Watches a gradient's sum. With a false `wants_addends`, it is spared the addends that cost a GEMM to show."""

    def added(self, addend: QTensor, total: QTensor) -> None:
        """`total` is the running sum, which has just taken in `addend`."""

    def leaving(self, total: QTensor) -> None:
        """`total` is this rank's whole gradient, about to be reduced across data-parallel ranks."""
