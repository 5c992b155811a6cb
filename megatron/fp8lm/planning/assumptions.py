"""The constants of a projection, each with the range that its sources leave. docs/planning.md names the sources.

All come from benchmarks of single kernels and collectives, or are assumed. None is fitted to a training run.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from megatron.fp8lm.config.values import Real

_LEAST_SHARE = 0.001
_SHARE = Real(1, with_zero=False, with_high=True)
_RELATIVE = Real(4, with_zero=False, with_high=True)  # to another constant
_AMOUNT = Real(1e6)

End = Literal["slow", "fast"]


def _constant(default: float | None, kind: Real, **ends: float) -> Any:
    return field(default=default, metadata={"kind": kind, **ends})


@dataclass(frozen=True)
class Assumptions:
    bf16: float = _constant(0.70, _SHARE, slow=0.61, fast=0.80)  # a GEMM's share of the dense peak
    fp8: float = _constant(0.62, _SHARE, slow=0.52, fast=0.76)  # the same, with one scale for each operand
    attention: float = _constant(0.39, _SHARE, slow=0.34, fast=0.47)  # of the BF16 peak: cuDNN's, at 2,048 tokens
    memory: float = _constant(0.80, _SHARE, slow=0.70, fast=0.92)  # a kernel's share of the memory bandwidth
    links: float = _constant(0.80, _SHARE, slow=0.70, fast=0.82)
    usable: float | None = _constant(None, _SHARE)  # tensors' share of the memory, in place of the last group below
    launch_us: float = _constant(45.0, _AMOUNT, slow=60.0, fast=30.0)  # the host's time for one operator
    collective_us: float = _constant(8.4, _AMOUNT, slow=20.0, fast=3.6)  # a collective's latency, before its hops

    # Other GEMMs' rates over that of `fp8`, and FlashAttention-2's over `attention` from Hopper on.
    tiles_by_squares: float = _constant(0.92, _RELATIVE, slow=0.87, fast=0.94)  # 1x128 scales by 128x128
    tiles_by_tiles: float = _constant(0.76, _RELATIVE, slow=0.72, fast=0.90)  # 1x128 by 1x128
    mxfp8: float = _constant(0.95, _RELATIVE, slow=0.90, fast=1.0)
    flash: float = _constant(0.65, _RELATIVE, slow=0.45, fast=0.70)
    attention_tokens: float = _constant(640.0, _AMOUNT)  # the sequence at which attention reaches half its best rate

    issue: float = _constant(0.64, _SHARE, slow=0.50, fast=0.80)  # our kernels' share of the peak instruction rate
    kernel_us: float = _constant(2.0, _AMOUNT, slow=4.0, fast=1.5)  # the least time that a kernel takes on the GPU
    collective_host_us: float = _constant(130.0, _AMOUNT, slow=180.0, fast=75.0)
    hop_us: float = _constant(3.4, _AMOUNT, slow=5.7, fast=1.9)  # latency for each other rank in the node
    network_hop_us: float = _constant(9.6, _AMOUNT, slow=14.0, fast=4.0)  # and for each other node
    # How much of the computation between a tensor-parallel message's start and its use hides it.
    overlap: float = _constant(0.0, Real(1, with_high=True), slow=0.0, fast=1.0)
    # Guarded scaling: the share of casts that are repeated, and a repeat's time over that of the cast.
    repairs: float = _constant(0.02, Real(1, with_high=True), slow=0.10, fast=0.001)
    repair_cost: float = _constant(3.0, _AMOUNT)

    # Experts: a grouped GEMM's rate over a dense one's, and the tokens of the busiest rank's experts over the mean.
    grouped: float = _constant(0.80, _RELATIVE, slow=0.60, fast=1.0)
    imbalance: float = _constant(1.0, Real(1 << 16, with_zero=False))

    # Memory that tensors cannot use.
    context_mib: float = _constant(500.0, _AMOUNT)
    communicator_mib: float = _constant(512.0, _AMOUNT)  # for each of NCCL's groups
    peer_mib: float = _constant(450.0, _AMOUNT)  # for each rank in the node that a group exchanges messages with
    gaps: float = _constant(0.03, Real(1))  # the share of the memory that the allocator cannot fill

    def ranges(self, known: Collection[str] = ()) -> dict[str, dict[End, float]]:
        """The ends of each constant that is uncertain: it is not `known`, and still has its default."""
        return {
            each.name: {"slow": each.metadata["slow"], "fast": each.metadata["fast"]}
            for each in fields(self)
            if "slow" in each.metadata and each.name not in known and getattr(self, each.name) == each.default
        }

    def at_end(self, end: End, known: Collection[str] = ()) -> Assumptions:
        """With every uncertain constant at one end of its range."""
        return replace(self, **{name: ends[end] for name, ends in self.ranges(known).items()})


def parse_constant(name: str, word: str) -> float:
    """Raises ValueError saying what is wanted."""
    kinds = {each.name: each.metadata["kind"] for each in fields(Assumptions)}
    if name not in kinds:
        raise ValueError(f"give NAME=VALUE with a name from {', '.join(kinds)}")
    number: float = kinds[name](word)
    if name == "imbalance" and number < 1:
        raise ValueError("the least imbalance is 1, for even routing")
    if number < _LEAST_SHARE and not kinds[name].with_zero:
        raise ValueError(f"the least share is {_LEAST_SHARE}")
    return number
