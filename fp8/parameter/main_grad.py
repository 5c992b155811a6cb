"""A parameter's gradient (Megatron's `main_grad`), summed over micro-batches in the form in which it is later sent.

`Accumulator.add` adds dW to the sum, and is where a gradient is rounded. Every route ends there:

    a step's first micro-batch    autograd sets `.grad`, and its hook calls `ParameterState.take_gradient`
    later ones, by autograd       `.grad` is now a `Gradient`, whose `+=` is `add`
    later ones, by our layers     `running_sum` or `add_to_running_sum`, which skip autograd's `+=`
    the output layer              adds each chunk's dW in its forward pass

Transformer Engine's GEMM cannot call it, so it borrows the buffer through `Accumulator.lend`. Once all is added,
`sum_across_ranks` and the data-parallel reduction replace the sum by its total or its mean over ranks.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8 import kernels
from fp8.formats import BF16, FP32, Format
from fp8.kernels import Noise
from fp8.kernels.gemm import add_product, can_add_product, plain_matmul
from fp8.parameter.stored import Stored, plain
from fp8.probes import GradientProbe
from fp8.qtensor import QTensor
from fp8.quantization import amax_of
from fp8.wire import Wire

aten = torch.ops.aten
Gemm = tuple[torch.Tensor, torch.Tensor]  # (a, b) stands for a @ b, not yet computed
_FLOATS = torch.bfloat16, torch.float32, torch.float16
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
        self.wire = wire
        self.matrix = wire.matrix()
        self.clock = clock
        self.label = label
        self.widen_after = widen_after
        self.addends = 0
        self.probe: GradientProbe | None = None
        # After a reduce-scatter: the rows that hold the mean, and over how many ranks. The other rows are stale.
        self.scattered: tuple[range, int] | None = None

    def _as_matrix(self, values: torch.Tensor) -> QTensor:
        matrix = values.reshape(self.matrix.data.shape)
        if matrix.dtype in _FLOATS and not matrix.requires_grad and matrix.is_contiguous():
            return QTensor(matrix)
        return QTensor.of(matrix)

    def add(self, values: torch.Tensor | Gemm, *, restart: bool = False) -> None:
        """Add `values`, a dW, to the sum. With `restart`, what the sum held is dropped first.

        dW may be a `Gemm` if `takes_gemm` says so. That GEMM then adds its own result, and dW never exists.
        """
        if restart:
            self.addends = 0
            self.scattered = None
        elif self.scattered is not None:
            self.resume_local_sum()
        if self.addends == self.widen_after:
            self._widen()

        total = self.matrix
        addend = None
        if type(values) is tuple:
            a, b = values
            add_product(total.data, a, b, overwrite=not self.addends)
            if self.probe is not None and total.format is not FP32 and getattr(self.probe, "wants_addends", True):
                # Multiplied again for the probe alone, so that observing changes no bit of the sum.
                addend = QTensor.of(plain_matmul(a, b.t()))
        else:
            addend, noise = self._as_matrix(values), None  # type: ignore[arg-type]
            if not self.addends:
                kernels.cast(addend, total)
            else:
                if total.scale is not None or (self.addends >= _BF16_STALLS and total.format is BF16):
                    noise = Noise.keyed(self.clock.seed, self.clock.step, "grad", self.addends, *self.label)
                kernels.accumulate(total, addend, noise)
        self.addends += 1
        if self.probe is not None and addend is not None:
            self.probe.added(addend, total)

    def takes_gemm(self, dtype: torch.dtype) -> bool:
        """Whether a GEMM of operands in `dtype` can add into the sum, which it does by rounding to nearest."""
        fmt = self.matrix.format
        return (fmt is FP32 or (fmt is BF16 and self.addends < _BF16_STALLS)) and can_add_product(fmt.dtype, dtype)

    def lend(self) -> torch.Tensor:
        """The FP32 buffer, for another library's GEMM to add into. A later `add` keeps what that has added."""
        if self.matrix.format is not FP32:
            raise ValueError(f"another library's GEMM can add only to an FP32 sum, not to {self.matrix.format.name}")
        self.addends = max(self.addends, 1)
        return self.matrix.data

    def overwrite(self, values: torch.Tensor) -> None:
        """Replace the sum's values. The count of addends keys the rounding of later ones, so it does not go back."""
        addends = self.addends
        self.add(values, restart=True)
        self.addends = max(addends, 1)

    def zero(self) -> None:
        self.matrix.zero_()
        self.addends = 0
        self.scattered = None

    def resume_local_sum(self) -> None:
        """Undo a reduce-scatter, so that more can be added: the next reduction will count the held mean once.

        This rank's shard is multiplied by the number of ranks, and its other rows are set to zero.
        """
        if self.scattered is None:
            return
        owned, ranks = self.scattered
        self.multiply(ranks)
        self.matrix.slice_rows(0, owned.start).zero_()
        self.matrix.slice_rows(owned.stop, self.matrix.rows).zero_()
        self.scattered = None

    def hold_mean(self, scattered: tuple[range, int] | None) -> None:
        """Note that a reduction has filled this sum, even if this rank added nothing to it."""
        self.addends = max(self.addends, 1)
        self.scattered = scattered

    def _widen(self) -> None:
        warnings.warn(
            f"more than {self.widen_after} micro-batches in a step: gradients now accumulate in BF16, "
            "one more byte a parameter, because a one-byte sum grows noisier with its length",
            stacklevel=1,
        )
        self.convert(BF16)

    def convert(self, fmt: Format) -> None:
        """Hold this and all later sums in another format."""
        self.wire = Wire.encode(self.matrix, fmt)
        self.matrix = self.wire.matrix()
        self.widen_after = None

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


class Gradient(Stored):
    """What `.grad` holds: the parameter's accumulator. Scaling it rounds nothing, and other writes round it again."""

    description = "an accumulated gradient"
    accumulator: Accumulator

    def __new__(cls, accumulator: Accumulator, like: torch.Tensor) -> Gradient:
        self = private.make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        self.accumulator = accumulator
        return self

    def decoded(self) -> torch.Tensor:
        return self.accumulator.whole().dequantize(self.dtype).view(self.shape)

    def precise(self) -> torch.Tensor:
        return self.accumulator.whole().dequantize().view(self.shape)

    def check_writable(self, operation: str) -> None:
        if operation not in ("_foreach_mul_", "_foreach_div_", "_foreach_zero_"):
            self.accumulator.whole()

    def write(self, values: torch.Tensor) -> None:
        self.accumulator.overwrite(values)

    def unscale(self, found: torch.Tensor, inverse: torch.Tensor) -> None:
        """Set `found` if any value is not finite, and multiply by `inverse`."""
        found.masked_fill_(~amax_of(self.accumulator.whole()).isfinite().reshape(()), 1.0)
        self.accumulator.multiply(inverse.reshape(()))

    def separate(self, others: list[Gradient]) -> None:
        twin = copy.copy(self.accumulator)
        twin.probe = None
        twin.wire = twin.wire.like(twin.wire.buffer.clone())
        twin.matrix = twin.wire.matrix()
        for alias in others:
            alias.accumulator = twin

    def _identity(self) -> object:
        return self.accumulator

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        packet = func.overloadpacket
        accumulator = self.accumulator
        if packet in (aten.detach, aten.alias):
            alias = Gradient(accumulator, self)
            if self.aliases is not None:
                alias.aliases = self.aliases
                self.aliases[id(alias)] = alias
            return alias
        if packet is aten.linalg_vector_norm and args[1:] in ((), (2,)) and not kwargs:
            return accumulator.norm().to(self.dtype)
        if packet is aten.zero_:
            accumulator.zero()
        elif packet is aten.add_ and isinstance(args[1], torch.Tensor):
            values = plain(args[1]).to(self.device).expand(self.shape)
            values = values if values.dtype in _FLOATS else values.float()
            accumulator.add(values * kwargs["alpha"] if "alpha" in kwargs else values)
        elif packet is aten.copy_:
            values = plain(args[1]).to(self.device).expand(self.shape)
            self.write(values if values.dtype in _FLOATS else values.float())
        elif packet in (aten.mul_, aten.div_) and not kwargs and torch.as_tensor(args[1]).numel() == 1:
            factor = args[1].float().reshape(()) if isinstance(args[1], torch.Tensor) else args[1]
            accumulator.multiply(factor if packet is aten.mul_ else 1 / factor)
        else:
            return NotImplemented
        return self


def running_sum(parameter: torch.Tensor) -> Accumulator | None:
    """The sum of the step's earlier micro-batches, if `parameter.grad` holds one.

    A backward function that adds to it gives autograd None. That spares the host a `+=` on a tensor subclass, and frees
    the gradient at once. Autograd still runs the hooks that start the reduction.
    """
    held = parameter.grad
    return held.accumulator if type(held) is Gradient and parameter.requires_grad else None


def add_to_running_sum(parameter: torch.Tensor | None, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Add `grad` to the parameter's `running_sum`, if it has one. Returns what autograd must still be given."""
    held = None if parameter is None or not parameter.requires_grad else parameter.grad
    if grad is None or type(held) is not Gradient:
        return grad
    held.accumulator.add(grad)
    return None


def sum_across_ranks(sums: Sequence[Accumulator], all_reduce: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each sum by its total over the ranks that computed parts of it, in one `all_reduce`.

    Several sums go side by side, so they must have no scales, and the same dtype and number of rows.
    """
    if len(sums) > 1:
        parts = [each.matrix.data for each in sums]
        total = all_reduce(torch.cat(parts, 1))
        private.foreach_copy_(parts, total.split([part.shape[1] for part in parts], 1))
    elif (matrix := sums[0].matrix).scale is None:
        matrix.data.copy_(all_reduce(matrix.data))
    else:
        sums[0].overwrite(all_reduce(matrix.dequantize()))
