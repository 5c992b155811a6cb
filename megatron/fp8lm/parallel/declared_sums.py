"""Checks a user's `summed_over` against the gradients themselves, in the first steps of each launch.

A wrong one leaves the loss looking right. Too little summing lets the tensor-parallel ranks' copies of a parameter
drift apart, and a checkpoint keeps only one of them. Too much multiplies its gradient by the number of ranks.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from fp8.parameter.state import ParameterState
from fp8.qtensor import QTensor
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.parameters import Entry
from megatron.fp8lm.parallel.topology import Topology

_STEPS = 3  # behind a parameter that starts at zero, the first gradients are zero
_TOLERANCE = 1e-3  # of a norm, between ranks whose kernels may add in different orders


class DeclaredSums:
    """For the layers' parameters that every tensor-parallel rank holds whole. `summed` are those that get summed."""

    def __init__(self, entries: Sequence[Entry], summed: Collection[ParameterState], topology: Topology) -> None:
        whole = [entry for entry in entries if entry.partition.axis is None and entry.name.startswith("decoder.")]
        self._summed = [entry for entry in whole if entry.slot in summed]
        self._unsummed = [entry for entry in whole if entry.slot not in summed]
        self._topology = topology
        self._norms: list[tuple[Entry, torch.Tensor]] = []
        self._steps_left = _STEPS

    def _note(self, entry: Entry, gradient: QTensor) -> None:
        if self._steps_left and entry.slot.take_gradient():
            self._norms.append((entry, gradient.dequantize().double().norm()))

    def before_sum(self) -> None:
        for entry in self._summed:
            self._note(entry, entry.slot.grad.matrix)

    def after_reduction(self) -> None:
        for entry in self._unsummed:
            self._note(entry, entry.slot.owned_grad)

    def check(self) -> None:
        """Waits for the device, and raises on all ranks or on none."""
        if not self._steps_left:
            return
        self._steps_left -= 1
        topology = self._topology
        own = {entry.name: (entry in self._summed, float(norm)) for entry, norm in self._norms}
        self._norms.clear()
        by_rank: list = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, ((topology.pp_rank, topology.replica_rank), own), topology.control)
        copies: dict[tuple[object, str, bool], list[float]] = {}
        for place, norms in by_rank:
            for name, (summed, norm) in norms.items():
                copies.setdefault((place, name, summed), []).append(norm)
        for (_, name, summed), norms in copies.items():
            if summed and len(norms) > 1 and 0 < min(norms) == max(norms) < float("inf"):
                raise UserError(
                    f"{name} has its whole gradient on every tensor-parallel rank, so a sum would count it "
                    f'{len(norms)} times: declare summed_over="sequence" if it acts on the residual stream, or "none"'
                )
            if not summed and max(norms) - min(norms) > _TOLERANCE * max(norms):
                raise UserError(
                    f"{name} has a different gradient on each tensor-parallel rank, so its copies would drift apart: "
                    'declare summed_over="sequence" if it acts on the residual stream, "tensor" if on heads or features'
                )
