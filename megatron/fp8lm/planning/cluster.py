"""The machines that a job is planned for, and the share of their quoted peaks that a projection counts on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from types import MappingProxyType

from fp8 import gpus
from fp8.gpus import Gpu
from megatron.fp8lm.config.schema import ParallelConfig
from megatron.fp8lm.planning.assumptions import Assumptions, End

__all__ = ["NETWORKS", "Assumptions", "Cluster"]

# Gbit/s between nodes, in one direction, with one adapter for each GPU.
NETWORKS = MappingProxyType({"ib-edr": 100, "ib-hdr": 200, "ib-ndr": 400, "ib-xdr": 800})


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu = field(default_factory=lambda: gpus.named("h100"))
    gpus_per_node: int = 8
    network_gbit_per_s: float = NETWORKS["ib-ndr"]  # for each GPU
    assumptions: Assumptions = field(default_factory=Assumptions)
    given: tuple[str, ...] = ()  # the constants that the user set, and
    measured: tuple[str, ...] = ()  # those from a report. Neither has a range.

    @property
    def usable_bytes(self) -> int:
        """The most that any job's tensors could use. A plan takes off what its layout needs as well."""
        assumed, whole = self.assumptions, self.gpu.memory_bytes
        if assumed.usable is not None:
            return int(whole * assumed.usable)
        return int(whole * (1 - assumed.gaps) - assumed.context_mib * 2**20)

    def at_end(self, end: End) -> Cluster:
        return replace(self, assumptions=self.assumptions.at_end(end, self.given + self.measured))

    def in_node(self, ranks: int, stride: int) -> int:
        """How many of `ranks` that lie `stride` apart share a node."""
        return min(ranks, self.gpus_per_node // stride if self.gpus_per_node % stride == 0 else 1)

    def replicas_in_node(self, parallel: ParallelConfig) -> int:
        """How many of the ranks that hold the same weights share a node."""
        return self.in_node(parallel.replicas, parallel.tensor_model_parallel_size)

    def context_ranks_in_node(self, parallel: ParallelConfig) -> int:
        """How many of the ranks that share a sequence also share a node."""
        return min(parallel.context_parallel_size, self.replicas_in_node(parallel))

    def latency(self, ranks: int, in_node: int | None = None) -> float:
        """Seconds that a collective takes whatever its size, among `ranks` of which `in_node` share each node."""
        assumed, near = self.assumptions, min(ranks, in_node or self.gpus_per_node)
        hops = (near - 1) * assumed.hop_us + (-(-ranks // near) - 1) * assumed.network_hop_us
        return (assumed.collective_us + hops) / 1e6

    def bytes_per_s(self, span: int, ranks: int) -> float:
        """What a large message reaches."""
        return self.peak_bytes_per_s(span, ranks) * self.assumptions.links

    def peak_bytes_per_s(self, span: int, ranks: int) -> float:
        """Within each run of `span` consecutive ranks of a job of `ranks`. The slowest hop of any run sets the pace."""

        def within(width: int) -> bool:
            return ranks <= width or width % span == 0

        if not within(self.gpus_per_node):
            rate = self.network_gbit_per_s / 8
        elif self.gpu.nvlink_gb_per_s is not None and within(self.gpu.nvlink_peers):
            rate = self.gpu.nvlink_gb_per_s
        else:
            rate = self.gpu.pcie_gb_per_s
        return rate * 1e9

    def describe(self) -> str:
        return f"{self.gpu.name}, {self.gpus_per_node} a node, {self.network_gbit_per_s:g} Gbit/s each between nodes"
