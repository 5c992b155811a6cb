"""Which rank holds which experts.

The ranks of one link hold one copy of a layer's experts: Megatron's expert-parallel times its expert-tensor-parallel
ranks. A shard of an expert, with some of its inner features, is a narrower expert whose outputs add up with the other
shards'. So a token goes to every shard of each expert that it chose, and the sum that combines its experts adds the
shards too. Expert-tensor parallelism then needs no collective of its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fp8.distributed.channel import Channel
from fp8.distributed.link import Link
from fp8.formats import BLOCK_SIZE, round_up
from fp8.quantization import as_tensor
from megatron.fp8lm.model.parameters import Partition


@dataclass(frozen=True)
class ExpertPartition(Partition):
    """One rank's piece of a layer's `experts` matrices, or vectors, which lie one below the other in `shape`.

    Consecutive ranks hold the `shards` of the same experts. They divide each expert along `shard_axis`, in each of
    `parts` sections. A rank pads each of its matrices to whole blocks of rows, so that no scale serves two experts.
    """

    experts: int = 1
    shards: int = 1
    shard_axis: int = 0

    @property
    def of_experts(self) -> bool:
        return True

    @property
    def local_experts(self) -> range:
        count = self.experts * self.shards // self.ranks
        return range(self.rank // self.shards * count, (self.rank // self.shards + 1) * count)

    @property
    def height(self) -> int:
        """The rows that this rank has of one expert."""
        return self.shape[0] // self.experts // (self.shards if self.shard_axis == 0 else 1)

    @property
    def padded_height(self) -> int:
        return round_up(self.height, BLOCK_SIZE) if len(self.shape) > 1 else self.height

    @property
    def local_shape(self) -> tuple[int, ...]:
        columns = (size // (self.shards if self.shard_axis == 1 else 1) for size in self.shape[1:])
        return len(self.local_experts) * self.padded_height, *columns

    @property
    def first_column(self) -> int:
        return self.rank % self.shards * self.local_shape[1] if self.shard_axis == 1 else 0

    def spans(self) -> list[tuple[int, int, int]]:
        whole, length = self.shape[0] // self.experts, self.height // self.parts
        skipped = self.rank % self.shards * length if self.shard_axis == 0 else 0
        return [
            (index * self.padded_height + part * length, expert * whole + part * whole // self.parts + skipped, length)
            for index, expert in enumerate(self.local_experts)
            for part in range(self.parts)
        ]


@dataclass(frozen=True)
class ExpertParallel:
    """`link` is None where one rank holds all experts whole."""

    link: Link | None = None
    shards: int = 1

    @property
    def size(self) -> int:
        return 1 if self.link is None else self.link.size

    def partition(self, experts: int, shape: tuple[int, ...], shard_axis: int, parts: int = 1) -> ExpertPartition:
        """`shape` is one expert's."""
        rank = 0 if self.link is None else self.link.rank
        stacked = experts * shape[0], *shape[1:]
        return ExpertPartition(stacked, 0, rank, self.size, parts, None, experts, self.shards, shard_axis)

    def to_shards(self, choices: torch.Tensor, gates: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Both are [tokens, k]. Returns [tokens, k × shards], numbered by rank and then by that rank's experts."""
        if self.shards == 1:
            return choices, gates
        held = experts * self.shards // self.size
        first = choices // held * held * self.shards + choices % held
        every = first[:, :, None] + torch.arange(0, held * self.shards, held, device=choices.device)
        every = every.masked_fill_(choices[:, :, None] < 0, -1)
        return every.flatten(1), gates[:, :, None].expand_as(every).flatten(1)


def _own_rows(channel: Channel, rows: torch.Tensor, fill: int = 0) -> torch.Tensor:
    link = channel.link
    share = -(-len(rows) // link.size)
    own = rows[link.rank * share : (link.rank + 1) * share]
    return F.pad(own, (0, 0, 0, share - len(own)), value=fill)


def _all_rows(channel: Channel, own: torch.Tensor, rows: int) -> torch.Tensor:
    return as_tensor(channel.all_gather_now(channel.encode(own.contiguous())), own.dtype)[:rows]


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, channel: Channel, fill: int) -> torch.Tensor:
        ctx.channel, ctx.rows = channel, len(rows)
        return _own_rows(channel, rows, fill)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _all_rows(ctx.channel, grad, ctx.rows), None, None


class _AllRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, channel: Channel, rows: int) -> torch.Tensor:
        ctx.channel = channel
        return _all_rows(channel, own, rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _own_rows(ctx.channel, grad), None, None


def own_rows(rows: torch.Tensor, channel: Channel, fill: int = 0) -> torch.Tensor:
    """This rank's share of a matrix that all of the channel's ranks hold. Rows of `fill` make the shares equal."""
    return _OwnRows.apply(rows, channel, fill)


def all_rows(own: torch.Tensor, channel: Channel, rows: int) -> torch.Tensor:
    """The inverse of `own_rows`, with the same bits on every rank."""
    return _AllRows.apply(own, channel, rows)
