"""FP8-LM's automatic scaling: all ranks send a gradient under one shared scale, and its sum is held under that scale.

A factor mu for each tensor trades underflow in the addends against overflow in the sum. Sums that overflow saturate,
as in the paper; mu then halves. The default reduction has neither problem.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from fp8.distributed.link import Link, Stages
from fp8.formats import E4M3, SMALLEST_SCALE_EXPONENT
from fp8.qtensor import QTensor
from fp8.quantization import amax_of
from fp8.wire import Wire

SATURATED_SHARE = 1e-5  # mu halves when more than this share of a sum's entries sit at the format's largest value
GROWTH = 2 ** (1 / 1000)
_LARGEST_CODE = 0x7E


def initial_mu(ranks: int) -> float:
    return float(ranks**-0.5)


def shared_scale(amax: torch.Tensor, mu: torch.Tensor) -> torch.Tensor:
    """The scale under which the largest magnitude on any rank becomes mu times the format's largest value."""
    scale = (amax / (E4M3.largest * mu)).clamp_min(2.0**SMALLEST_SCALE_EXPONENT)
    return torch.where(amax.isfinite(), scale, torch.nan)


def saturated(matrix: QTensor) -> torch.Tensor:
    """How many entries sit at the format's largest magnitude."""
    return ((matrix.data.view(torch.uint8) & 0x7F) == _LARGEST_CODE).sum()


def next_mu(mu: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    return torch.where(share > SATURATED_SHARE, mu / 2, (mu * GROWTH).clamp_max(1.0))


class AutoScale:
    """The factors of one bucket's tensors."""

    def __init__(self, link: Link, sizes: Sequence[int], device: torch.device) -> None:
        self.link = link
        self.sizes = torch.tensor(sizes, dtype=torch.float32, device=device)
        self.mu = torch.full_like(self.sizes, initial_mu(link.size))
        self._next = self.mu.clone()
        self.saturated = torch.zeros_like(self.sizes)  # entries of each tensor's latest sum, over all ranks

    def encode(self, matrices: Sequence[QTensor]) -> Stages[list[Wire]]:
        """Agree on the scales in one collective, and requantise to them."""
        # A maximum need not carry NaN across ranks, but it does carry infinity.
        amax = torch.cat([amax_of(matrix) for matrix in matrices]).view(-1).nan_to_num(torch.inf, torch.inf)
        yield from self.link.all_reduce_plain(amax, dist.ReduceOp.MAX)
        scales = shared_scale(amax, self.mu).view(-1, 1, 1)
        return [Wire.encode(matrix, E4M3, scale) for matrix, scale in zip(matrices, scales, strict=True)]

    def observe(self, sums: Sequence[QTensor | None]) -> Stages[None]:
        """Count the saturated entries in every rank's share of the sums. None is a share of no rows."""
        nothing = torch.zeros((), dtype=torch.int64, device=self.sizes.device)
        counts = torch.stack([nothing if matrix is None else saturated(matrix) for matrix in sums]).float()
        yield from self.link.all_reduce_plain(counts)
        self.saturated.copy_(counts)
        self._next.copy_(next_mu(self.mu, counts / self.sizes))

    def advance(self, applied: torch.Tensor) -> None:
        """End a step; a skipped one changes nothing."""
        self.mu.copy_(torch.where(applied, self._next, self.mu))
