"""The linear layer, alone or split across tensor-parallel ranks.

`LinearSteps` has its two passes, free of autograd, so that a fused layer can put its own kernels around them.
`linear` is the same passes as an autograd function.

             forward                                    backward
    column   [all-gather X]  X @ W.T                    reduce dX, while dW is computed
    row      X @ W.T, then reduce Y                     [all-gather dY]

The steps in brackets are those of sequence parallelism, under which "reduce" is a reduce-scatter and otherwise an
all-reduce. Gathered 1x128 blocks go into the GEMM as they arrive. A column layer saves its own tokens only, and gathers
the others again for dW. `gemms` explains the three GEMMs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

from fp8 import _torch_private as private
from fp8.distributed.channel import Channel
from fp8.distributed.link import Pending
from fp8.formats import Block
from fp8.linear.activations import InputOrigin
from fp8.linear.fused_casts import FusedCast, materialize
from fp8.linear.gemms import NativeProduct, Operand, Product, to_wire
from fp8.linear.saving import restore, save
from fp8.parameter.main_grad import running_sum
from fp8.probes import LinearProbe
from fp8.qtensor import QTensor
from fp8.wire import Wire

Tokens = torch.Tensor | FusedCast  # this rank's, one to a row


@dataclass(frozen=True)
class Split:
    """How a layer is divided. Under sequence parallelism the input's first dimension is the sequence."""

    kind: Literal["column", "row"]
    channel: Channel
    sequence: bool

    def reduce(self, matrix: torch.Tensor) -> Pending[torch.Tensor]:
        return self.channel.reduce_scatter(matrix) if self.sequence else self.channel.all_reduce(matrix)

    def reduce_now(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.channel.reduce_scatter_now(matrix) if self.sequence else self.channel.all_reduce_now(matrix)

    def gather(self, matrix: torch.Tensor) -> Operand:
        """All tokens, given this rank's."""
        return self.channel.all_gather_now(self.channel.encode(matrix)) if self.sequence else matrix


@dataclass(frozen=True)
class LinearSteps:
    """A linear layer's two passes. GEMMs run in `dtype`. A `transposed` weight is stored as [inputs, outputs]."""

    product: Product
    dtype: torch.dtype
    split: Split | None = None
    transposed: bool = False
    probe: LinearProbe | None = None
    sums_in_place: bool = False  # whether dW may go rowwise into a running sum, and not be returned

    def _accepted(self, x: Any) -> Any:
        return x if self.product.takes_sources else materialize(x)

    def _observe(self, name: Any, result: torch.Tensor, exact: Tokens, operand: Any, sent: Wire | None) -> None:
        assert self.probe is not None
        self.probe.multiplied(name, result)
        if not self.probe.wants(name):
            return
        values = materialize(exact)
        first_row = 0
        if sent is not None and self.split is not None:
            link = self.split.channel.link
            first_row = link.rank * len(values)
            watcher = getattr(link, "probe", None)
            if watcher is not None and isinstance(exact, FusedCast) and self.split.channel.format is not None:
                watcher.encoded(QTensor.of(values), sent.matrix())
        self.probe.rounded(name, values, operand, first_row)

    def forward(
        self, x: Tokens, weight: torch.Tensor, bias: torch.Tensor | None, keep: bool, record: bool
    ) -> tuple[torch.Tensor, Any]:
        """Compute Y. Returns it with a second value, which depends on `keep`.

        With `keep`, that is X in the form that `backward` takes: transposed, or as a `Wire` of this rank's tokens.
        Without it, it is X's whole-tensor scale, for rebuilding X later, or None if X has block scales.

        `record` is false for a pass that no backward pass follows. A row layer takes no bias: it would be summed.
        """
        product = self.product
        split = self.split
        whole = x = self._accepted(x)
        own = None
        if split is not None and split.kind == "column" and split.sequence:
            own = product.for_gather(x, split.channel)
            whole = split.channel.all_gather_now(own)
        rowwise, columnwise = product.inputs(
            whole, self.dtype, straight=True, transposed=keep and own is None, record=record
        )
        y = product.multiply(rowwise, product.weight(weight, self.dtype, self.transposed), self.dtype, bias)
        if self.probe is not None:
            self._observe("input", y, x, rowwise, own)
        if split is not None and split.kind == "row":
            y = split.reduce_now(y)
        if keep:
            return y, columnwise if own is None else own
        return y, rowwise.scale if isinstance(rowwise, QTensor) and rowwise.block is Block.TENSOR else None

    def backward(
        self, dy: Tokens, weight: torch.Tensor, x: Any, rebuilt: bool, dx_dtype: torch.dtype | None
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Compute (dX, dW). dX is None if `dx_dtype` is. dW is None if `x` is, or if it went into the running sum.

        `x` is what `forward` kept or, with `rebuilt`, the layer's input computed again.
        """
        product = self.product
        split = self.split
        column = split if split is not None and split.kind == "column" else None
        sending = split.channel if split is not None and split.kind == "row" and split.sequence else None
        gathering = sent = None
        if x is not None and column is not None and column.sequence:
            channel = column.channel
            gathering = channel.all_gather(product.for_gather(self._accepted(x), channel) if rebuilt else x)
        if sending is None:
            whole = dy = self._accepted(dy)
        else:
            sent = to_wire(dy, sending)
            whole = sending.all_gather_now(sent)
        rowwise, columnwise = product.grads(whole, self.dtype, straight=dx_dtype is not None, transposed=x is not None)
        dx = dw = reducing = None
        if dx_dtype is not None:
            dx = product.multiply(rowwise, product.weight(weight, self.dtype, not self.transposed), dx_dtype)
            if self.probe is not None:
                self._observe("grad", dx, dy, rowwise, sent)
            reducing = None if column is None else column.reduce(dx)
        del whole, rowwise
        if x is not None:
            if rebuilt or gathering is not None:
                x = self._accepted(x) if gathering is None else gathering.wait()
                _, x = product.inputs(x, self.dtype, straight=False, transposed=True, record=False)
            total = running_sum(weight) if self.sums_in_place else None
            if total is None:
                dw = product.weight_gradient(columnwise, x, weight, self.transposed)
            elif (
                type(product) is NativeProduct
                and total.matrix.data.dtype is torch.float32
                and total.takes_gemm(columnwise.dtype)
            ):
                total.add((columnwise, x.t()))
            else:
                total.add(product.weight_gradient(columnwise, x, weight, self.transposed))
        return dx if reducing is None else reducing.wait(), dw


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: Any,
        bias: Any,
        steps: LinearSteps,
        origin: InputOrigin | None,
        training: bool,
    ) -> torch.Tensor:
        needs_dw = training and ctx.needs_input_grad[1]
        y, kept = steps.forward(_rows(x), weight, bias, keep=needs_dw and origin is None, record=training)
        save(ctx, weight, (kept if origin is None else origin.saved) if needs_dw else None)
        ctx.steps = steps
        ctx.shape = x.shape
        ctx.dtype = x.dtype
        ctx.rebuild = None if origin is None else (origin.function, origin.dtype)
        leading = (-1, *x.shape[1:-1]) if steps.split is not None and steps.split.sequence else x.shape[:-1]
        return private.unsafe_view(y, (*leading, y.shape[1]))  # not a view to autograd: it may be written to

    @staticmethod
    @private.disable_dynamo  # which would trace it, were `backward` called from a compiled function
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs_dx, _, needs_db = ctx.needs_input_grad[:3]
        weight, kept = restore(ctx)
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, grad, weight)
        rebuilt = kept is not None and ctx.rebuild is not None
        if rebuilt:
            function, dtype = ctx.rebuild
            kept = _rows(function(kept.dequantize(dtype)))
        dy = _rows(grad)
        dx, dw = ctx.steps.backward(dy, weight, kept, rebuilt=rebuilt, dx_dtype=ctx.dtype if needs_dx else None)
        return None if dx is None else dx.view(ctx.shape), dw, dy.sum(0) if needs_db else None, None, None, None


def _is_wanted(node: Any) -> bool:
    """Whether the running backward pass uses the gradient that goes to this node."""
    try:
        return node is not None and private.will_execute_node(node)
    except RuntimeError:  # which is PyTorch's answer for a leaf that `autograd.grad` was asked about
        return True


def _differentiable_backward(ctx: Any, grad: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Under `create_graph`: dX from the decoded weight, in plain PyTorch. A graph for dW would need the unrounded X."""
    if ctx.steps.split is not None or _is_wanted(ctx.next_functions[1][0]):
        raise RuntimeError(
            "there is no second derivative of an FP8 layer's weight gradient: with create_graph=True, ask "
            "torch.autograd.grad for the gradients of inputs alone, or exclude the layer in fp8.initialize"
        )
    needs_dx, _, needs_db = ctx.needs_input_grad[:3]
    matrix = weight.to(grad.dtype)
    dx = (grad @ (matrix.t() if ctx.steps.transposed else matrix)).to(ctx.dtype) if needs_dx else None
    return dx, None, _rows(grad).sum(0) if needs_db else None, None, None, None


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    product: Product,
    *,
    split: Split | None = None,
    origin: InputOrigin | None = None,
    transposed: bool = False,
    probe: LinearProbe | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, or x @ weight + bias if the weight is stored `transposed`, in the dtype of x or of autocast.

    With an `origin`, x is not saved but rebuilt from it.
    """
    features = weight.shape[0 if transposed else 1]
    if x.dim() == 0 or x.shape[-1] != features:
        raise RuntimeError(f"an input of shape {tuple(x.shape)} does not fit a linear layer with {features} inputs")
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    call = LinearSteps(product, dtype, split, transposed, probe), origin, torch.is_grad_enabled()
    if bias is not None and split is not None and split.kind == "row":
        return _Linear.apply(x, weight, None, *call).add_(bias)  # once, after the sum over ranks
    return _Linear.apply(x, weight, bias, *call)
