"""The output layer and the cross-entropy in one pass over chunks of tokens, so that the full logits never exist.

One kernel turns a chunk's logits into their gradient, which is multiplied out on the spot, so no GEMM runs twice.
Each tensor-parallel rank holds a part of the vocabulary.

dX and dW are thus made in the forward pass, before autograd knows the gradient of the loss. A caller that knows it
passes it in, and each chunk's dW GEMM then adds straight into the weight's accumulator. Otherwise dW is summed in a
[vocabulary, hidden] matrix of its own, which the backward pass scales and hands to autograd.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fp8 import _torch_private as private
from fp8.formats import BLOCK_SIZE
from fp8.kernels.cross_entropy import STATISTICS, cross_entropy, softmax_statistics
from fp8.kernels.gemm import add_product
from fp8.linear.gemms import NativeProduct, Product, head_product_for
from fp8.parameter.main_grad import Accumulator
from fp8.parameter.state import slot_of
from fp8.probes import LinearProbe
from fp8.quantization import as_matrix, as_tensor
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS, Declared

CHUNK_LOGITS = 1 << 25  # 128 MB in FP32; a chunk holds twice as many 16-bit logits
_FEWEST_TOKENS = 512  # below this a chunk's GEMMs are too thin for a GPU
_SAME_GRADIENT = 1e-5  # the relative difference that another order of FP32 operations explains


def _chunk_tokens(vocabulary: int, hidden: int, dtype: torch.dtype) -> int:
    """Each chunk reads and writes all of dW. With `hidden` tokens its logits are no larger than one dW."""
    fitting = CHUNK_LOGITS * torch.float32.itemsize // (dtype.itemsize * vocabulary)
    return max(_FEWEST_TOKENS, hidden, fitting) // BLOCK_SIZE * BLOCK_SIZE


def _factor(scalar: torch.Tensor) -> torch.Tensor:
    """A GPU would round a zero-dimensional factor of a 16-bit tensor to 16 bits."""
    return scalar.view(1) if scalar.is_cuda else scalar


class _WeightGradient:
    """The sum of the chunks' dW: in an `accumulator`, or else in `total`."""

    def __init__(self, product: Product, dtype: torch.dtype, accumulator: Accumulator | None) -> None:
        self._product, self._dtype, self._accumulator = product, dtype, accumulator
        self.total: torch.Tensor | None = None

    def add(self, grad_t: Any, x_t: Any, factor: torch.Tensor | None) -> None:
        """Add grad_t @ x_t.T, times `factor`. Only FP8 operands come with one."""
        native, accumulator = isinstance(self._product, NativeProduct), self._accumulator
        if accumulator is not None:
            if native and accumulator.takes_gemm(grad_t.dtype):
                accumulator.add((grad_t, x_t.t()))
            else:
                part = self._product.multiply(grad_t, x_t, self._dtype)
                accumulator.add(part if factor is None else part.mul_(_factor(factor)))
        elif self.total is None:
            part = self._product.multiply(grad_t, x_t, self._dtype)
            # The loss scale is applied later, so it could not cure an overflow in an FP16 sum.
            self.total = part.float() if self._dtype == torch.float16 else part
        elif native:
            add_product(self.total, grad_t, x_t.t())
        else:
            self.total.add_(self._product.multiply(grad_t, x_t, self._dtype))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, labels: Any, mask: Any, loss_grad: Any, head: Head, train: bool
    ) -> torch.Tensor:
        product, split, probe, dtype = head.product, head.split, head.probe, x.dtype
        trained, slot = train and ctx.needs_input_grad[1], slot_of(weight)
        accumulator = None
        if trained and slot is not None and loss_grad is not None:
            slot.require_gradient()
            accumulator = slot.grad
        else:
            loss_grad = None
        # An FP8 head casts the unscaled gradient, whose amax stays near one, so that a stored history stays right.
        folded = loss_grad is not None and isinstance(product, NativeProduct)
        weights = mask * loss_grad if folded else mask

        tokens = as_matrix(x.flatten(0, -2) if split is None else split.gather(x.flatten(0, -2)))
        matrix = product.weight(weight, dtype, transposed=False)
        transposed = dx = None
        if train:
            transposed = (
                matrix.t() if isinstance(matrix, torch.Tensor) else product.weight(weight, dtype, transposed=True)
            )
        if train and tokens.rows > head.chunk_tokens:
            dx = x.new_empty(tokens.rows, tokens.columns)
        losses, dw = torch.empty_like(mask), _WeightGradient(product, dtype, accumulator)
        for start in range(0, tokens.rows, head.chunk_tokens):
            span = slice(start, min(start + head.chunk_tokens, tokens.rows))
            rows = tokens.slice_rows(span.start, span.stop)
            chunk, chunk_t = product.inputs(rows, dtype, straight=True, transposed=trained, record=train)
            if probe is not None and probe.wants("input"):
                probe.rounded("input", as_tensor(rows, dtype), chunk)
            logits = product.multiply(chunk, matrix, dtype)
            head.cross_entropy(logits, labels[span], losses[span], weights[span] if train else None)
            if not train:
                del logits
                continue
            grad, grad_t = product.grads(logits, dtype, straight=True, transposed=trained)
            if probe is not None and probe.wants("grad"):
                probe.rounded("grad", logits, grad)
            del logits
            if dx is None:
                dx = product.multiply(grad, transposed, dtype)
            else:
                dx[span] = product.multiply(grad, transposed, dtype)
            del grad
            if trained:
                dw.add(grad_t, chunk_t, None if folded else loss_grad)
            del grad_t
        ctx.save_for_backward(dx, dw.total, loss_grad)
        ctx.split, ctx.shape, ctx.folded, ctx.done = split, x.shape, folded, False
        return losses.mul_(mask).sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.done:
            raise RuntimeError("the output layer makes its gradients in the forward pass: run that again first")
        ctx.done = True
        dx, dw, promised = ctx.saved_tensors
        if promised is not None:
            private.assert_async(
                (grad - promised).abs_() <= promised.abs().mul_(_SAME_GRADIENT),
                "the gradient of the loss is not the loss_grad under which the output layer added its weight gradient",
            )
        if not ctx.folded:
            dx.mul_(_factor(grad))
        reducing = None if ctx.split is None else ctx.split.reduce(dx)
        if dw is not None:
            dw.mul_(_factor(grad))
        # Autograd runs the weight's hooks even for no gradient, so a reduction starts when it would have.
        return (dx if reducing is None else reducing.wait()).view(ctx.shape), dw, None, None, None, None, None


class Head(nn.Module):
    """`weight` is None where the word embedding on the same rank serves."""

    def __init__(self, context: Context, own_weight: bool) -> None:
        super().__init__()
        partition = context.vocabulary()
        tied_to = None if context.model.untie_embeddings_and_output_weights else WORD_EMBEDDINGS
        declared = Declared(partition, "embedding", context.model.init_method_std, tied_to=tied_to)
        self.weight: Any = declared if own_weight else None
        self.product = head_product_for(context.recipe, context.device)
        self.z_loss = context.model.z_loss_coeff  # it enters the gradients, and not the loss that is returned
        self.probe: LinearProbe | None = None
        self.split, self.link = context.split("column"), context.channel.link
        self.words = sum(length for _, _, length in partition.spans())  # the rows after these are padding
        self.chunk_tokens = _chunk_tokens(partition.local_shape[0], context.model.hidden_size, context.dtype)

    def forward(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        mask: torch.Tensor,
        *,
        loss_grad: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The sum of the losses where `mask` is 1. `labels` and `mask` are [batch, sequence].

        `loss_grad`, an FP32 scalar on the device, promises one backward pass that gives the result this gradient.
        The weight's gradient then grows at once. Any other gradient fails an assertion on the device.
        """
        labels, mask = labels.t().long().contiguous().view(-1), mask.t().float().contiguous().view(-1)
        return _HeadLoss.apply(x, weight, labels, mask, loss_grad, self, torch.is_grad_enabled())

    def cross_entropy(
        self, logits: torch.Tensor, labels: torch.Tensor, losses: torch.Tensor, weights: torch.Tensor | None
    ) -> None:
        """The kernel on this rank's logits, after an exchange of statistics with the ranks that hold the others."""
        link, statistics = self.link, None
        shard = logits, labels, link.rank * logits.shape[1], self.words
        if link.size > 1:
            own = losses.new_empty(len(logits), STATISTICS)
            softmax_statistics(*shard, own)
            gathered = link.run(link.gather_equal(own.view(-1).view(torch.uint8)), own.device)
            statistics = gathered.view(torch.float32).view(link.size, *own.shape)
        cross_entropy(*shard, losses, weights, statistics, self.z_loss)

    def logits(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """This rank's logits for a few tokens, [tokens, hidden], in their dtype and without gradients."""
        operand, _ = self.product.inputs(x, x.dtype, straight=True, transposed=False, record=False)
        return self.product.multiply(operand, self.product.weight(weight, x.dtype, transposed=False), x.dtype)[
            :, : self.words
        ]
