"""Which tensor went non-finite first, and on which rank.

A NaN or an infinity anywhere in a row of a GEMM's operand reaches every element of that row of the result. So one
column of each result is enough to watch, and it is read before ranks add their results and share the fault. A step
only raises marks on the device; they are fetched if it is skipped.

Faults travel forward through the layers, then backward, then into the gradients. The earliest mark in that order
cannot have been caused by any other, whichever micro-batches they came from and however stages interleave.
"""

from __future__ import annotations

import enum
import re
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from fp8 import kernels
from fp8.qtensor import QTensor
from megatron.fp8lm.metrics.reports import Origin
from megatron.fp8lm.model.parameters import Entry
from megatron.fp8lm.parallel.topology import Topology

_PER_LAYER, _PER_PHASE = 1 << 8, 1 << 32
_NOWHERE = torch.iinfo(torch.int64).max


class Phase(enum.IntEnum):
    WEIGHT = 0
    FORWARD = 1
    BACKWARD = 2
    GRADIENT = 3  # on one rank
    REDUCED = 4  # summed over data-parallel ranks


Site = tuple[Phase, int, str]  # when, at which place, and the tensor in words
Marks = tuple[torch.Tensor, ...]


class OriginFinder:
    def __init__(self, entries: Sequence[Entry], layers: int, topology: Topology) -> None:
        self._entries, self._layers, self._topology = entries, layers, topology
        self._marks: list[torch.Tensor] = []
        self._sites: list[tuple[int, str]] = []
        # A parameter's place in the whole model, which all ranks that hold it agree on.
        self.places: dict[str, int] = {}
        counts: dict[int, int] = {}
        for entry in entries:
            layer = self._layer_of(entry.name)
            counts[layer] = counts.get(layer, 0) + 1
            self.places[entry.name] = self.start_of(layer) + counts[layer]

    def _layer_of(self, name: str) -> int:
        if match := re.match(r"decoder\.layers\.(\d+)\.", name):
            return int(match[1])
        return -1 if name.startswith("embedding.") else self._layers

    @staticmethod
    def start_of(layer: int) -> int:
        """The place before all of a layer's parameters, and after all of those of the layer below."""
        return (layer + 1) * _PER_LAYER

    def marks(self, sites: Sequence[Site], shape: Sequence[int] = (), dtype: torch.dtype = torch.float32) -> Marks:
        """A tensor of zeros for each site, which its probe makes non-finite if what it watches is."""
        self._sites += [(_order(phase, place), tensor) for phase, place, tensor in sites]
        self._marks.append(torch.zeros(len(sites), *shape, dtype=dtype, device=self._topology.device))
        return self._marks[-1].unbind()

    def clear(self) -> None:
        for marks in self._marks:
            marks.zero_()

    @torch.no_grad()
    def find(self) -> Origin:
        """Collective, after a skipped step: it has left the weights and the gradients as they were."""
        topology, sites, stored = self._topology, list(self._sites), list[QTensor]()
        summed = " after its sum over data-parallel ranks" if topology.replicas > 1 else ""
        for entry in self._entries:
            place, slot = self.places[entry.name], entry.slot
            sites.append((_order(Phase.WEIGHT, place), f"the parameter {entry.name}"))
            sites.append((_order(Phase.REDUCED, place), f"the gradient of {entry.name}{summed}"))
            stored += [slot.owned_weight, slot.owned_grad]
        largest = torch.zeros(len(stored), dtype=torch.float32, device=topology.device)
        for matrix, out in zip(stored, largest.split(1), strict=True):
            kernels.amax(matrix, out)
        finite = torch.cat(
            [(m.isfinite().all(1) if m.dim() > 1 else m.isfinite()) for m in [*self._marks, largest]]
        ).tolist()
        own, tensor = min((site for site, good in zip(sites, finite, strict=True) if not good), default=(_NOWHERE, ""))

        orders = torch.zeros(dist.get_world_size(), dtype=torch.int64)
        orders[topology.rank] = own
        dist.all_reduce(orders, group=topology.control)
        if orders.min() == _NOWHERE:
            return Origin("the gradient norm", (), "")
        ranks = tuple((orders == orders.min()).nonzero().view(-1).tolist())
        first = [tensor, socket.gethostname()]
        dist.broadcast_object_list(first, group=topology.control, group_src=ranks[0])
        return Origin(first[0], ranks, first[1])


def _order(phase: Phase, place: int) -> int:
    return phase * _PER_PHASE + (place if phase <= Phase.FORWARD else _PER_PHASE - 1 - place)
