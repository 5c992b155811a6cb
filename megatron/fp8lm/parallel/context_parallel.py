"""Context parallelism: each rank holds some tokens of every sequence, and attention alone needs the others.

    a2a          an all-to-all trades tokens for heads, and a second one trades the outputs back (DeepSpeed Ulysses)
    all_gather   every rank gathers all keys and values, and attends with its own queries

Both send the link's format in both passes, and never add in it. A row of a message is one token's heads, so no scale
spans two tokens, nor a query and a key. A rank's own part is rounded like the rest, so that a result does not depend
on which rank holds a token. Attention itself runs in the model's dtype.

Tensors are [sequence, batch, heads, channels].
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fp8.distributed.channel import Channel
from fp8.quantization import as_tensor
from fp8.wire import Wire
from megatron.fp8lm.parallel.received import Received, Tensors

# Queries, keys and values to the heads' outputs side by side: [sequence, batch, heads * channels].
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Exchange(torch.autograd.Function):
    """Puts what `arrived` for some tensors in their place in the graph. `send_back` returns their gradients."""

    @staticmethod
    def forward(ctx: Any, arrived: Tensors, send_back: Callable[[Tensors], Tensors], *sent: torch.Tensor) -> Tensors:
        ctx.send_back = send_back
        return tuple(tensor.detach() for tensor in arrived)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.send_back(grads)


class ContextParallel(abc.ABC):
    """One rank's share of sequences of `length` tokens, and its attention to the whole of them."""

    def __init__(self, channel: Channel, length: int) -> None:
        self.channel, self.link, self.length = channel, channel.link, length

    @property
    @abc.abstractmethod
    def spans(self) -> tuple[range, ...]:
        """The positions that this rank holds, in the order in which it holds them."""

    @abc.abstractmethod
    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Collective. `attention`'s outputs for this rank's tokens."""

    def take(self, whole: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """A copy of this rank's part of a tensor whose dimension `dim` runs along the sequence."""
        return torch.cat([whole.narrow(dim, span.start, len(span)) for span in self.spans], dim)


class AllToAll(ContextParallel):
    """A rank attends to whole sequences with its share of the heads, so all ranks have equal work under any mask."""

    @property
    def spans(self) -> tuple[range, ...]:
        tokens = self.length // self.link.size
        return (range(self.link.rank * tokens, (self.link.rank + 1) * tokens),)

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        (tokens, batch, _, channels), dtype = q.shape, q.dtype
        wires = [self._to_heads(x) for x in (q, k, v)]
        heads = Received(lambda: tuple(_decode(wire, dtype, self.length, batch, -1, channels) for wire in wires))

        def inputs_back(grads: Tensors) -> Tensors:
            heads.release()
            wires.clear()
            return tuple(_decode(self._to_tokens(grad), dtype, tokens, batch, -1, channels) for grad in grads)

        def output_back(grads: Tensors) -> Tensors:
            return (_decode(self._to_heads(grads[0]), dtype, self.length, batch, -1),)

        out = heads.used_by(attention, *_Exchange.apply(heads.values, inputs_back, q, k, v))
        arrived = _decode(self._to_tokens(out), dtype, tokens, batch, -1)
        return _Exchange.apply((arrived,), output_back, out)[0]

    def _to_heads(self, x: torch.Tensor) -> Wire:
        """From all heads of this rank's tokens to this rank's heads of all tokens."""
        tokens, ranks = x.shape[0] * x.shape[1], self.link.size
        wire = self.channel.encode(x.detach().reshape(tokens * ranks, -1))
        by_rank = _transposed(wire.buffer.view(tokens, ranks, -1))
        return wire.like(self.link.run(self.link.exchange_equal(by_rank), x.device).flatten(0, 1))

    def _to_tokens(self, x: torch.Tensor) -> Wire:
        """The inverse of `_to_heads`."""
        wire = self.channel.encode(x.detach().reshape(x.shape[0] * x.shape[1], -1))
        by_rank = wire.buffer.view(self.link.size, -1, wire.row_bytes)
        return wire.like(_transposed(self.link.run(self.link.exchange_equal(by_rank), x.device)).flatten(0, 1))


class AllGather(ContextParallel):
    """Needs no division of the heads. `attention` gets this rank's queries with all keys and values.

    Of 2n chunks of a sequence, rank r of n holds r and 2n-1-r, which evens out the work of causal attention.
    The backward pass gathers again, so that between the passes a rank keeps only its own keys and values.
    """

    @property
    def spans(self) -> tuple[range, ...]:
        tokens = self.length // (2 * self.link.size)
        starts = self.link.rank * tokens, self.length - (self.link.rank + 1) * tokens
        return tuple(range(start, start + tokens) for start in starts)

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        (_, batch, groups, channels), dtype = k.shape, k.dtype
        own = [self.channel.encode(torch.stack((k.detach(), v.detach()), 2).view(-1, groups * channels))]
        whole = Received(lambda: _decode(self._gather(own[0]), dtype, -1, batch, 2, groups, channels).unbind(2))

        def send_back(grads: Tensors) -> Tensors:
            whole.release()
            own.clear()
            total = self.channel.reduce_scatter_now(self._by_rank(grads).view(-1, groups * channels))
            return total.view(-1, batch, 2, groups, channels).unbind(2)

        return whole.used_by(attention, q, *_Exchange.apply(whole.values, send_back, k, v))

    def _gather(self, own: Wire) -> Wire:
        """All ranks' rows, in the order of the sequence."""
        gathered = self.link.run(self.link.gather_equal(own.buffer), own.buffer.device)
        early, late = gathered.view(torch.int32).view(self.link.size, 2, -1).unbind(1)
        return own.like(torch.cat([*early, *late.unbind()[::-1]]).view(torch.uint8).view(gathered.shape))

    def _by_rank(self, grads: Sequence[torch.Tensor]) -> torch.Tensor:
        """The gradients of all keys and values, in the order in which the ranks sent those."""
        ranks, (_, batch, *head) = self.link.size, grads[0].shape
        ordered = grads[0].new_empty(ranks, 2, self.length // (2 * ranks), batch, 2, *head)
        for target, grad in zip(ordered.unbind(4), grads, strict=True):
            early, late = grad.unflatten(0, (2, ranks, -1))
            target[:, 0], target[:, 1] = early, late.flip(0)
        return ordered


def _decode(wire: Wire, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return as_tensor(wire.matrix(), dtype).reshape(shape)


def _transposed(rows: torch.Tensor) -> torch.Tensor:
    """[a, b, row bytes] to [b, a, row bytes]. A wire's rows are whole words, which copy faster than bytes."""
    return rows.view(torch.int32).transpose(0, 1).contiguous().view(torch.uint8)


def context_parallel(comm_type: str | None, channel: Channel, length: int) -> ContextParallel:
    """The method that `--cp-comm-type` names."""
    return (AllToAll if comm_type == "a2a" else AllGather)(channel, length)
