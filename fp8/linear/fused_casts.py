"""Fused casts: a layer's norms, activation functions and RoPE, computed on the way into a GEMM's or a link's format.

A `FusedCast` holds a kernel's inputs until its consumer has chosen the formats, so the values never exist in another.
Matrices have a token to a row. With `compact`, a forward cast also saves its input in E4M3, from which the operand of
the weight gradient is rebuilt.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence

import torch

from fp8 import kernels
from fp8.formats import BLOCK_SIZE, E4M3, Block, Format
from fp8.kernels import producers
from fp8.kernels.arguments import GATED, Activation, Dropout, Norm, Outputs, Rotation
from fp8.qtensor import QTensor


class FusedCast(abc.ABC):
    """A matrix that a kernel has yet to compute. Its consumer chooses the formats, and calls `write` or `plain`.

    By-products, such as column sums, are there after that call. A second call changes no bit of them.
    """

    scale: torch.Tensor | None = None  # one scale for all values, if an earlier pass over them has found it

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows = rows
        self.columns = columns
        self.dtype = dtype
        self.device = device

    def _empty(self) -> torch.Tensor:
        return torch.empty(self.rows, self.columns, dtype=self.dtype, device=self.device)

    def tiles(self, fmt: Format = E4M3) -> QTensor:
        """Empty storage for this matrix, in 1x128 blocks."""
        return QTensor.empty(self.rows, self.columns, fmt, Block.TILE, self.device)

    @abc.abstractmethod
    def write(self, out: Outputs) -> None:
        """Run the kernel. The caller leaves `out.sums` unset: a cast that sums its columns sets it."""

    def plain(self) -> torch.Tensor:
        """The values in the model's dtype."""
        values = self._empty()
        self.write(Outputs(QTensor(values)))
        return values


def materialize(x: torch.Tensor | FusedCast) -> torch.Tensor:
    return x.plain() if isinstance(x, FusedCast) else x


# A norm's backward pass gives each group of rows a row of partial sums. This many thread blocks fill an H100.
_MOST_GROUPS = 256
# Up to this width, 32 groups share a thread block.
_HEAD_WIDTH, _MOST_HEAD_GROUPS = 256, 32 * _MOST_GROUPS


class _BlockKernel(FusedCast):
    """A kernel that works by 128x128 blocks. One read gives both layouts and, if `summed`, a bias's gradient."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype, device: torch.device, summed: bool = False) -> None:
        super().__init__(rows, columns, dtype, device)
        self._sums = (
            torch.empty(-(-rows // BLOCK_SIZE), columns, dtype=torch.float32, device=device) if summed else None
        )

    @abc.abstractmethod
    def _run(self, out: Outputs) -> None: ...

    def write(self, out: Outputs) -> None:
        if self._sums is not None:
            out = Outputs(out.target, out.transposed, out.amax, out.bound, self._sums, out.guard)
        self._run(out)

    def column_sums(self) -> torch.Tensor | None:
        return None if self._sums is None else self._sums.sum(0)


class Recast(_BlockKernel):
    """A cast of a plain matrix, after dropout."""

    def __init__(self, matrix: torch.Tensor, dropout: Dropout | None = None, summed: bool = False) -> None:
        super().__init__(matrix.shape[0], matrix.shape[1], matrix.dtype, matrix.device, summed)
        self.matrix = matrix
        self.dropout = dropout

    def _run(self, out: Outputs) -> None:
        if self.dropout is None and out.sums is None and out.bound is None:
            kernels.cast(QTensor(self.matrix), out.target, out.transposed, out.amax)
        else:
            producers.recast(QTensor(self.matrix), out, self.dropout)

    def plain(self) -> torch.Tensor:
        if self.dropout is not None:
            return super().plain()
        if self._sums is not None:
            self.write(Outputs())
        return self.matrix


class Rescaled(_BlockKernel):
    """A cast of an FP8 matrix to other scales."""

    def __init__(self, stored: QTensor, dtype: torch.dtype) -> None:
        super().__init__(stored.rows, stored.columns, dtype, stored.device)
        self.stored = stored

    def _run(self, out: Outputs) -> None:
        producers.recast(self.stored, out)


def _first_and_up(inputs: Sequence[QTensor]) -> tuple[QTensor, QTensor | None]:
    return inputs[0], inputs[1] if len(inputs) > 1 else None


def activation_inputs(kind: Activation, x: torch.Tensor) -> list[QTensor]:
    """A gated function takes gate and up side by side, in that order."""
    return [QTensor(part) for part in x.chunk(2, 1)] if kind in GATED else [QTensor(x)]


class Activated(_BlockKernel):
    """An activation function of `inputs` + `bias`. The backward pass keeps `saved` and `saved_bias` for those."""

    def __init__(
        self,
        kind: Activation,
        inputs: Sequence[QTensor],
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        compact: bool = False,
    ) -> None:
        first = inputs[0].data
        super().__init__(first.shape[0], first.shape[1], dtype, first.device)
        self.kind = kind
        self.inputs = inputs
        self.bias = bias
        self._copies = [self.tiles() for _ in inputs] if compact else []
        self.saved, self.saved_bias = (self._copies, None) if compact else (inputs, bias)

    def _run(self, out: Outputs) -> None:
        producers.activate(self.kind, *_first_and_up(self.inputs), self.bias, out, *self._copies)


class ActivationGradient(_BlockKernel):
    """The gradient of `Activated`'s inputs, side by side."""

    def __init__(
        self, kind: Activation, inputs: Sequence[QTensor], bias: torch.Tensor | None, grad: torch.Tensor, summed: bool
    ) -> None:
        super().__init__(grad.shape[0], len(inputs) * grad.shape[1], grad.dtype, grad.device, summed)
        self.kind = kind
        self.inputs = inputs
        self.bias = bias
        self.grad = grad

    def _run(self, out: Outputs) -> None:
        producers.activate_backward(self.kind, *_first_and_up(self.inputs), self.bias, self.grad, out)


class Renormalized(_BlockKernel):
    """A norm's output, computed again from what `Normalized` saved."""

    def __init__(self, saved: QTensor, norm: Norm, dtype: torch.dtype) -> None:
        super().__init__(saved.data.shape[0], saved.data.shape[1], dtype, saved.data.device)
        self.saved = saved
        self.norm = norm

    def _run(self, out: Outputs) -> None:
        producers.renormalize(self.saved, self.norm, out)


class PackedGradient(_BlockKernel):
    """The gradient of the packed QKV, from those of attention's inputs."""

    def __init__(self, grads: Rotation, summed: bool) -> None:
        positions, batch, heads, channels = grads.queries.shape
        columns = (heads + 2 * grads.keys.shape[2]) * channels
        super().__init__(positions * batch, columns, grads.queries.dtype, grads.queries.device, summed)
        self.grads = grads

    def _run(self, out: Outputs) -> None:
        producers.rotate_backward(self.grads, out)


class _RowKernel(FusedCast):
    """A kernel that needs whole rows. The transpose is made from its FP8 result, which reads one byte and not two.

    Under power-of-two scales this rounds again only what is 2^15 times smaller than its block's largest value.
    """

    @abc.abstractmethod
    def _run(self, target: QTensor | None, out: Outputs) -> None: ...

    def write(self, out: Outputs) -> None:
        target = out.target
        transposed = out.transposed
        if transposed is None:
            self._run(target, out)
            return
        if target is None and transposed.block is Block.TENSOR:
            target = QTensor(transposed.data.new_empty(self.rows, self.columns), transposed.scale, Block.TENSOR)
        target = target or self.tiles(transposed.format)
        self._run(target, out)
        if target.scale is not None and target.scale is transposed.scale:
            kernels.transpose(target.data, transposed.data)
        elif out.bound is None:
            kernels.cast(target, None, transposed)
        else:
            producers.recast(target, Outputs(transposed=transposed, bound=out.bound, guard=out.guard))


class Normalized(_RowKernel):
    """The norm of `total`, which is x + dropout(addend + bias), or x without an addend. `saved` holds `total`."""

    def __init__(
        self,
        x: torch.Tensor,
        norm: Norm,
        compact: bool = False,
        addend: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        dropout: Dropout | None = None,
    ) -> None:
        super().__init__(x.shape[0], x.shape[1], x.dtype, x.device)
        self.total = x if addend is None else self._empty()
        self._sum = x, addend, bias, dropout, None if addend is None else self.total
        self.norm = norm
        self._copy = self.tiles() if compact else None
        self.saved = self._copy or QTensor(self.total)

    def _run(self, target: QTensor | None, out: Outputs) -> None:
        producers.add_norm(*self._sum, self.norm, target, out.amax, out.bound, self._copy, out.guard)


class NormGradient(_RowKernel):
    """The gradient of `Normalized`'s addend. `total` is that of its x, with the `residual` stream's own added."""

    def __init__(
        self,
        grad: torch.Tensor,
        saved: QTensor,
        norm: Norm,
        residual: torch.Tensor | None = None,
        dropout: Dropout | None = None,
        summed: bool = False,
    ) -> None:
        super().__init__(grad.shape[0], grad.shape[1], grad.dtype, grad.device)
        self.total = self._empty()
        self.dropout = dropout
        self._wanted = True, norm.bias is not None, summed
        most = _MOST_HEAD_GROUPS if self.columns <= _HEAD_WIDTH and residual is None else _MOST_GROUPS
        groups = min(most, -(-self.rows // (32 if self.device.type == "cpu" else 4)))
        planes = 3 if summed else sum(self._wanted)
        self._sums = torch.empty(planes, groups, self.columns, dtype=torch.float32, device=self.device)
        self._inputs = grad, saved, norm, residual

    def _run(self, target: QTensor | None, out: Outputs) -> None:
        producers.norm_backward(
            *self._inputs, self.total, self._sums, self.dropout, target, out.amax, out.bound, out.guard
        )

    def plain(self) -> torch.Tensor:
        if self.dropout is not None:
            return super().plain()
        self.write(Outputs())
        return self.total

    def vector_grads(self) -> list[torch.Tensor | None]:
        """The gradients of the norm's weight, of its bias, and of the addend's bias if `summed`."""
        sums = self._sums.sum(1).to(self.dtype)
        return [sums[plane] if wanted else None for plane, wanted in enumerate(self._wanted)]
