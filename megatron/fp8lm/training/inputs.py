"""A micro-batch as the model takes it: on the device, with its documents found, and cut to this rank's tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data.loader import Batch
from megatron.fp8lm.model.packing import Packing, positions_in_documents
from megatron.fp8lm.parallel.context_parallel import ContextParallel


class Inputs(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    loss_mask: torch.Tensor
    packing: Packing | None
    whole_loss_mask: torch.Tensor  # with the tokens of the other context-parallel ranks


@dataclass
class DocumentMeter:
    """Sums over the masked documents that this rank has trained on. Attention's work goes with the squares."""

    tokens: int = 0
    squared_lengths: int = 0

    def add(self, packing: Packing | None) -> None:
        if packing is not None and packing.masked:
            self.tokens += sum(packing.lengths)
            self.squared_lengths += sum(length * length for length in packing.lengths)

    def take(self) -> torch.Tensor:
        """Both sums, which then start again."""
        sums = torch.tensor([float(self.tokens), float(self.squared_lengths)], dtype=torch.float64)
        self.tokens = self.squared_lengths = 0
        return sums


def finds_documents(config: RunConfig) -> bool:
    """Whether a step needs to know where a sample's documents start."""
    learned = config.model.position_embedding_type == "learned_absolute"
    return config.data.masks_documents or (learned and config.data.restarts_positions)


def prepare(batch: Batch, config: RunConfig, eod: int, device: torch.device, shard: ContextParallel | None) -> Inputs:
    """Every context-parallel rank reads the whole batch, so none needs another to tell it of documents or counts."""
    tokens, labels, mask = (x.to(device, non_blocking=True) for x in (batch.tokens, batch.labels, batch.loss_mask))
    packing = _packing(batch, config, eod, device)
    if packing is not None and batch.padding is not None and config.model.num_experts is not None:
        padding = batch.padding.to(device, non_blocking=True).t()
        packing = replace(packing, padding=padding if shard is None else shard.take(padding))
    if shard is None:
        return Inputs(tokens, labels, mask, packing, mask)
    if packing is not None:
        packing = replace(packing, positions=shard.take(packing.positions))
    elif config.model.position_embedding_type == "learned_absolute":
        positions = shard.take(_running_positions(batch, device))
        packing = Packing(positions, (), positions.new_empty(0), masked=False)
    return Inputs(shard.take(tokens, 1), shard.take(labels, 1), shard.take(mask, 1), packing, mask)


def _packing(batch: Batch, config: RunConfig, eod: int, device: torch.device) -> Packing | None:
    """A batch that has positions of its own is packed by them, unless the flags ask for half of that."""
    if not finds_documents(config):
        return None if batch.positions is None else Packing.of(batch.positions, device)
    positions = positions_in_documents(batch.tokens, eod) if batch.positions is None else batch.positions
    packing = replace(Packing.of(positions, device), masked=config.data.masks_documents)
    return packing if config.data.restarts_positions else replace(packing, positions=_running_positions(batch, device))


def _running_positions(batch: Batch, device: torch.device) -> torch.Tensor:
    return torch.arange(batch.tokens.shape[1], device=device)[:, None]
