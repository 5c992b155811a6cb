"""The probes that fill tallies during a measured step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from fp8 import kernels
from fp8.formats import BLOCK_SIZE, FP32
from fp8.fp4.packed import Packed
from fp8.parameter.state import ParameterState
from fp8.probes import Role, Rounded
from fp8.qtensor import QTensor
from megatron.fp8lm.health import tally

# How many values are sampled, at least: of each message, of each weight on each rank, and of each gradient.
_MESSAGE_ELEMENTS, _WEIGHT_ELEMENTS, _GRADIENT_ELEMENTS = 1 << 18, 1 << 20, 1 << 14


class LayerMeter:
    """A linear layer's operands, whole, the first time that each passes: the rare value that clips is not missed."""

    def __init__(self) -> None:
        self._pending: dict[Role, torch.Tensor] = {}
        self._after_input: Callable[[], None] | None = None

    def start(self, inputs: torch.Tensor, grads: torch.Tensor, after_input: Callable[[], None] | None) -> None:
        self._pending, self._after_input = {"input": inputs, "grad": grads}, after_input

    def stop(self) -> None:
        self._pending, self._after_input = {}, None

    def wants(self, role: Role) -> bool:
        return role in self._pending

    def rounded(self, role: Role, exact: torch.Tensor, rounded: Rounded, first_row: int = 0) -> None:
        tally.compare(self._pending.pop(role), exact.detach(), rounded, first_row)
        if role == "input" and self._after_input is not None:
            self._after_input()


class MessageMeter:
    """Some rows of every message that this rank rounds for an activation link."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parts: list[torch.Tensor] = []  # one each, as messages are rounded on more than one stream

    def encoded(self, exact: QTensor, message: QTensor) -> None:
        stride = tally.sample_stride(exact.rows, exact.columns, _MESSAGE_ELEMENTS)
        self._parts.append(tally.empty(self._device))
        tally.add(self._parts[-1], tally.sample(exact, stride), tally.sample(message, stride))

    def add_to(self, total: torch.Tensor) -> None:
        if self._parts:
            total += tally.pool(self._parts)


class GradientMeter:
    """Some rows of a matrix's gradient: summed in FP32 beside the accumulator, and again as they leave this rank."""

    def __init__(self, slot: ParameterState) -> None:
        self.slot = slot
        self._stride = tally.sample_stride(slot.rows, slot.columns, _GRADIENT_ELEMENTS)
        self._exact: torch.Tensor | None = None
        self._held: torch.Tensor | None = None
        self.sent: torch.Tensor | None = None

    def added(self, addend: QTensor, total: QTensor) -> None:
        if total.format is not FP32:
            values = tally.sample(addend, self._stride)
            self._exact = values if self._exact is None else self._exact.add_(values)
            self._held = tally.sample(total, self._stride)

    def leaving(self, total: QTensor) -> None:
        if self.slot.storage.grad_link is not FP32:
            self.sent = tally.sample(total, self._stride)

    def add_sum_to(self, total: torch.Tensor) -> None:
        if self._exact is not None and self._held is not None:
            tally.add(total, self._exact, self._held)

    def tally_of_mean(self, exact: torch.Tensor) -> torch.Tensor:
        """`exact` is the mean of every rank's `sent`. Each rank compares the rows that fall to it."""
        share, total = self.slot.share, tally.empty(exact.device)
        rows = slice(-(-share.start // self._stride), -(-share.stop // self._stride))
        if rows.start < rows.stop:
            tally.add(total, exact[rows], tally.sample(self.slot.grad.matrix, self._stride)[rows])
        return total


def weight_tally(slot: ParameterState, turn: int, packed: Packed | None = None) -> torch.Tensor:
    """Some stripes of a weight, as stored or as `packed`, against its master. Each turn takes the next stripes."""
    total = tally.empty(slot.device)
    if slot.share and (slot.master is not None or packed is not None):
        height = BLOCK_SIZE * max(1, _WEIGHT_ELEMENTS // (BLOCK_SIZE * slot.columns))
        starts = range(slot.share.start, slot.share.stop, height)
        low = starts[turn % len(starts)]
        high = min(low + height, slot.share.stop)
        weight, first = slot.weight.slice_rows(low, high), slot.owned.start
        master = None if slot.master is None else slot.master.slice_rows(low - first, high - first)
        used = weight if packed is None else replace(packed, buffer=packed.buffer[low:high], shape=None)
        tally.add(total, kernels.master_values(weight, master), used.dequantize())
    return total
