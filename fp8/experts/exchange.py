"""Tokens between expert-parallel ranks. A layer has four transfers, each in a format of its own:

                to the experts     back to the tokens
    forward     dispatch: X        combine: Y
    backward    combine_grad: dY   dispatch_grad: dX

A token goes once to each rank that holds any of its experts, with its choices and gates in the same row. That rank adds
up its experts' results in FP32, and returns one row. So a token costs at most min(k, ranks) rows a transfer.

Before the dispatch, ranks exchange their counts and the host reads them, as the backend needs the sizes.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp8.distributed.all_to_all import Message, TransferFormat, all_to_all, check_format
from fp8.distributed.link import Link
from fp8.experts.forecast import Forecast
from fp8.experts.groups import Sorted, has_values
from fp8.kernels import routing
from fp8.qtensor import QTensor

MOST_EXPERTS = torch.iinfo(torch.int16).max  # on one rank: choices travel as int16


@dataclass(frozen=True)
class ExpertLinks:
    """The ranks that share a layer's experts, in equal runs, and the formats of the four transfers."""

    link: Link
    dispatch: TransferFormat = "native"
    combine: TransferFormat = "native"
    combine_grad: TransferFormat = "native"
    dispatch_grad: TransferFormat = "native"

    def __post_init__(self) -> None:
        for name in (self.dispatch, self.combine, self.combine_grad, self.dispatch_grad):
            check_format(name)


@dataclass(frozen=True, eq=False)
class Exchange:
    """Which tokens of one micro-batch go to which ranks."""

    links: ExpertLinks
    tokens: torch.Tensor  # [rows sent, 1] int32: the token in each row
    places: torch.Tensor  # [tokens, k] int32: the rows of each token; out of range for a rank that it has already
    sent: list[int]
    received: list[int]
    counts: list[int]  # of each of this rank's experts

    @staticmethod
    def of(
        links: ExpertLinks, choices: torch.Tensor, experts: int, forecast: Forecast | None = None
    ) -> tuple[Exchange, torch.Tensor]:
        """The exchange, and for each row to send, the choices as its rank numbers them: -1 for other ranks' experts."""
        link = links.link
        top_k = choices.shape[1]
        total = experts * link.size
        choices = torch.where((choices < 0) | (choices >= total), total, choices)
        ranks = choices // experts
        repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2)
        ranked = Sorted.of(ranks.masked_fill(repeated, -1), link.size)

        flat = choices.reshape(-1).long()
        loads = flat.new_zeros(total + 1).scatter_add_(0, flat, torch.ones_like(flat))[:total]
        own = torch.cat([ranked.counts()[:, None], loads.view(link.size, experts)], 1).int()
        theirs = link.run(link.exchange_equal(own), own.device)
        numbers = torch.cat([own[:, 0], theirs[:, 0], theirs[:, 1:].sum(0, dtype=torch.int32)])
        if has_values(numbers):
            read = numbers.tolist()
            sent, received, counts = read[: link.size], read[link.size : 2 * link.size], read[2 * link.size :]
        else:
            sent, received, counts = (forecast or Forecast()).traffic(len(choices), top_k, experts, link.size)

        rows = sum(sent)
        sources, places = ranked.tables(ranked.starts, rows)
        tokens = sources // top_k
        local = choices[tokens] - experts * ranks.reshape(-1)[sources, None]
        local = local.masked_fill((local < 0) | (local >= experts), -1).short()
        return Exchange(links, tokens.int()[:, None], places, sent, received, counts), local

    def _to_experts(self, matrix: torch.Tensor, name: TransferFormat, extra: torch.Tensor | None) -> Message:
        size = 0 if extra is None else extra.shape[1]
        message = Message.empty(len(self.tokens), matrix.shape[1], name, matrix.dtype, matrix.device, size)
        message.write(QTensor.of(matrix), self.tokens, link=self.links.link)
        if extra is not None:
            message.extra.copy_(extra)
        return all_to_all(self.links.link, message, self.sent, self.received)

    def _to_tokens(
        self,
        rows: torch.Tensor,
        places: torch.Tensor,
        weights: torch.Tensor | None,
        name: TransferFormat,
        extra: torch.Tensor | None,
    ) -> Message:
        size = 0 if extra is None else 4 * extra.shape[1]
        message = Message.empty(len(places), rows.shape[1], name, rows.dtype, rows.device, size)
        message.write(QTensor(rows), places, weights, self.links.link)
        if extra is not None:
            message.extra.view(torch.float32).copy_(extra)
        return all_to_all(self.links.link, message, self.received, self.sent)

    def dispatch(
        self, x: torch.Tensor, local: torch.Tensor, gates: torch.Tensor
    ) -> tuple[QTensor, torch.Tensor, torch.Tensor]:
        """The tokens for this rank's experts, with their choices and gates."""
        top_k = gates.shape[1]
        extra = torch.cat([gates[self.tokens[:, 0]].view(torch.uint8), local.view(torch.uint8)], 1)
        arrived = self._to_experts(x, self.links.dispatch, extra)
        gates, local = (
            arrived.extra[:, : 4 * top_k].view(torch.float32),
            arrived.extra[:, 4 * top_k :].view(torch.int16),
        )
        return _operand(arrived, x.dtype), local, gates.clone(memory_format=torch.contiguous_format)

    def combine(self, outputs: torch.Tensor, places: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """Y for this rank's own tokens, given its experts' outputs."""
        return self._to_tokens(outputs, places, gates, self.links.combine, None).read(outputs.dtype, self.places)

    def combine_grad(self, dy: torch.Tensor) -> QTensor:
        """dY of the tokens that were dispatched to this rank."""
        return _operand(self._to_experts(dy, self.links.combine_grad, None), dy.dtype)

    def dispatch_grad(
        self, dx: torch.Tensor, places: torch.Tensor, dgates: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradients of this rank's own tokens and gates, given those of its experts' inputs."""
        arrived = self._to_tokens(dx, places, None, self.links.dispatch_grad, dgates)
        own = dgates.new_empty(self.places.shape)
        routing.combine(QTensor(arrived.extra.view(torch.float32)), self.places, None, QTensor(own))
        return arrived.read(dx.dtype, self.places), own


def _operand(message: Message, dtype: torch.dtype) -> QTensor:
    """The rows as they arrived, unless a transform has to be undone."""
    return message.wire.matrix() if message.hadamard == 1 else QTensor(message.read(dtype))
