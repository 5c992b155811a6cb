"""One parameter's gradient, summed over micro-batches in the form in which it is later sent."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from fp8 import kernels
from fp8.formats import BF16, FP32, Format
from fp8.kernels import Noise
from fp8.kernels.gemm import add_product, can_add_product, plain_matmul
from fp8.probes import GradientProbe
from fp8.qtensor import QTensor
from fp8.wire import Wire

_PLAIN = torch.bfloat16, torch.float32, torch.float16
_BF16_STALLS = 256  # a BF16 sum of this many equal addends, rounded to nearest, ignores the next


@dataclass
class Clock:
    """What every stochastic rounding of a run is keyed by. `step` counts optimizer steps, skipped ones included."""

    seed: int = 0
    step: int = 0


class Accumulator:
    """A running sum. One-byte sums round stochastically, as small addends would otherwise vanish."""

    def __init__(self, wire: Wire, clock: Clock, label: tuple[object, ...], widen_after: int | None = None) -> None:
        """`label` tells this sum's noise from every other's. After `widen_after` addends it moves to BF16 for good."""
        self.wire, self.matrix = wire, wire.matrix()
        self.clock, self.label, self.widen_after = clock, label, widen_after
        self.addends = 0
        self.probe: GradientProbe | None = None
        # After a reduce-scatter: the rows that hold the mean, and over how many ranks. The other rows are stale.
        self.scattered: tuple[range, int] | None = None

    def _as_matrix(self, values: torch.Tensor) -> QTensor:
        matrix = values.reshape(self.matrix.data.shape)
        if matrix.dtype in _PLAIN and not matrix.requires_grad and matrix.is_contiguous():
            return QTensor(matrix)
        return QTensor.of(matrix)

    def overwrite(self, values: torch.Tensor) -> None:
        """Start a new sum."""
        addend = self._as_matrix(values)
        kernels.cast(addend, self.matrix)
        self.addends, self.scattered = 1, None
        if self.probe is not None:
            self.probe.added(addend, self.matrix)

    def zero(self) -> None:
        self.matrix.zero_()
        self.addends, self.scattered = 0, None

    def add(self, values: torch.Tensor) -> None:
        if self.addends == 0:
            self.overwrite(values)
            return
        if self.scattered is not None:
            self.resume_local_sum()
        if self.addends == self.widen_after:
            warnings.warn(
                f"more than {self.widen_after} micro-batches in a step: gradients now accumulate in BF16, "
                "one more byte a parameter, because a one-byte sum grows noisier with its length",
                stacklevel=1,
            )
            self.convert(BF16)
        noise = None
        if self.matrix.scale is not None or (self.addends >= _BF16_STALLS and self.matrix.format is BF16):
            noise = Noise.keyed(self.clock.seed, self.clock.step, "grad", self.addends, *self.label)
        addend = self._as_matrix(values)
        kernels.accumulate(self.matrix, addend, noise)
        self.addends += 1
        if self.probe is not None:
            self.probe.added(addend, self.matrix)

    def add_product(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Have the GEMM a @ b add itself to the sum. False, with nothing added, if the caller must `add` it instead."""
        fmt = self.matrix.format
        rounds_to_nearest = fmt is FP32 or (fmt is BF16 and self.addends < _BF16_STALLS)
        if not (rounds_to_nearest and can_add_product(fmt.dtype, a.dtype)):
            return False
        self.resume_local_sum()
        add_product(self.matrix.data, a, b, overwrite=not self.addends)
        self.addends += 1
        if fmt is not FP32 and self.probe is not None and getattr(self.probe, "wants_addends", True):
            # Multiplied again for the probe alone, so that observing changes no bit of the sum.
            self.probe.added(QTensor.of(plain_matmul(a, b.t())), self.matrix)
        return True

    def resume_local_sum(self) -> None:
        """After a reduce-scatter, make the mean over ranks of this sum equal the mean that was scattered."""
        if self.scattered is None:
            return
        owned, ranks = self.scattered
        self.multiply(ranks)
        self.matrix.slice_rows(0, owned.start).zero_()
        self.matrix.slice_rows(owned.stop, self.matrix.rows).zero_()
        self.scattered = None

    def hold_mean(self, scattered: tuple[range, int] | None) -> None:
        """A reduction has filled this sum, even if this rank added nothing to it."""
        self.addends, self.scattered = max(self.addends, 1), scattered

    def convert(self, fmt: Format) -> None:
        """Hold this and all later sums in another format."""
        self.wire = Wire.encode(self.matrix, fmt)
        self.matrix, self.widen_after = self.wire.matrix(), None

    def multiply(self, factor: torch.Tensor | float) -> None:
        """Scale the sum. Where it has scales only they change, so nothing is rounded again."""
        (self.matrix.data if self.matrix.scale is None else self.matrix.scale).mul_(factor)

    def whole(self) -> QTensor:
        """All of the sum, which a rank no longer has after a reduce-scatter."""
        if self.scattered is not None:
            raise RuntimeError("this gradient is sharded across ranks: clip it with fp8.clip_grad_norm_")
        return self.matrix

    def norm(self) -> torch.Tensor:
        squares = torch.zeros(self.matrix.rows, dtype=torch.float32, device=self.matrix.device)
        kernels.row_squares(self.whole(), squares)
        return squares.sum().sqrt()
