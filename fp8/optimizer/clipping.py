"""The gradient norm, read from gradients as they are stored, and clipping by it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from fp8 import _torch_private as private
from fp8 import kernels
from fp8.kernels import Table
from fp8.optimizer.data_parallel import DataParallelGroup
from fp8.parameter.state import ParameterState, slot_of
from fp8.qtensor import QTensor


class Gradients:
    """The norm or the scaling of many gradients in one launch. The kernels' tables are cached between calls."""

    def __init__(self) -> None:
        self._sums: list[QTensor] = []
        self._counted: Table[QTensor] = Table()
        self._factors: Table[torch.Tensor] = Table()
        self._rows = 0

    def _choose(self, slots: Sequence[ParameterState]) -> None:
        sums = [slot.grad.matrix for slot in slots]
        if sums != self._sums:
            self._counted = Table(slot.owned_grad for slot in slots if slot.counted and slot.owned and slot.columns)
            self._factors = Table(total.data if total.scale is None else total.scale for total in sums)
            self._sums = sums
            self._rows = sum(matrix.rows for matrix in self._counted)

    def squared_norm(self, slots: Sequence[ParameterState], device: torch.device) -> torch.Tensor:
        """This rank's part of the squared norm, in FP64 so that the way rows are dealt to ranks does not show."""
        self._choose(slots)
        squares = torch.empty(self._rows, dtype=torch.float32, device=device)
        kernels.row_squares_many(self._counted, squares)
        return squares.sum(dtype=torch.float64)

    def multiply(self, slots: Sequence[ParameterState], factor: torch.Tensor) -> None:
        """Scale each gradient, as `Accumulator.multiply` does."""
        self._choose(slots)
        kernels.multiply_many(self._factors, factor)


class GroupedGradients:
    """`Gradients` over all ranks and all data-parallel groups. A slot that is in no later group is in the first."""

    def __init__(self, groups: Sequence[DataParallelGroup]) -> None:
        self._groups = groups
        self._gradients = [Gradients() for _ in groups]
        self._group_of = {slot: index for index, group in enumerate(groups) for slot in group.slots}

    def _by_group(self, slots: Sequence[ParameterState]) -> list[list[ParameterState]]:
        members: list[list[ParameterState]] = [[] for _ in self._groups]
        for slot in slots:
            members[self._group_of.get(slot, 0)].append(slot)
        return members

    def squared_norm(self, slots: Sequence[ParameterState], device: torch.device) -> torch.Tensor:
        """Collective. The whole squared norm, with each element counted once."""
        parts = []
        for group, gradients, members in zip(self._groups, self._gradients, self._by_group(slots), strict=True):
            parts.append(gradients.squared_norm(members, device))
            group.sum_over_shards(parts[-1])
        return sum(parts[1:], parts[0])

    def multiply(self, slots: Sequence[ParameterState], factor: torch.Tensor) -> None:
        for gradients, members in zip(self._gradients, self._by_group(slots), strict=True):
            gradients.multiply(members, factor)


def squared_norm(slots: Sequence[ParameterState], device: torch.device) -> torch.Tensor:
    """`Gradients.squared_norm`, for a single use."""
    return Gradients().squared_norm(slots, device)


def clip_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    return (max_norm / (norm + 1e-6)).clamp_max(1.0)


@private.disable_dynamo
@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_`, in FP32 whatever the model's dtype, and right for sharded gradients too.

    Returns the norm before clipping. With a sharded optimizer every rank must call it.
    """
    every = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if norm_type != 2:
        return torch.nn.utils.clip_grad_norm_(every, max_norm, norm_type, error_if_nonfinite)
    slots = [slot for slot in map(slot_of, every) if slot is not None]
    for optimizer in {slot.optimizer for slot in slots if slot.optimizer is not None}:
        optimizer.finish_gradients()
    slots = [slot for slot in slots if slot.take_gradient()]
    others = [p.grad for p in every if slot_of(p) is None and p.grad is not None]
    if not slots and not others:
        return torch.tensor(0.0)

    owner = slots[0].optimizer if slots else None
    gradients = Gradients() if owner is None else owner.clipped
    total = gradients.squared_norm(slots, slots[0].device if slots else others[0].device)
    for grad in others:
        total += torch.linalg.vector_norm(grad.float()).double().square()
    norm = total.sqrt().float()
    if error_if_nonfinite and not bool(norm.isfinite()):
        raise RuntimeError("the gradient norm is not finite, so the gradients cannot be clipped")
    factor = clip_factor(norm, max_norm)
    gradients.multiply(slots, factor)
    for grad in others:
        grad.mul_(factor)
    return norm
