"""Views that put a dataset's samples in the order of a run, and the documents that a sample is cut from."""

from __future__ import annotations

import functools
from typing import NamedTuple, Protocol

import numpy as np
import torch


class Piece(NamedTuple):
    """The part of one document that lies in a sample."""

    source: str  # a token file's prefix, or a file of conversations
    place: str  # such as "document 7", counted from 1
    first_token: int  # within the document
    ids: np.ndarray


class TracedSamples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> dict[str, torch.Tensor]: ...
    def pieces(self, index: int, /) -> list[Piece]: ...


class Shifted:
    """A phase's samples, numbered from `first`: the count that the run had consumed when the phase began."""

    def __init__(self, samples: TracedSamples, first: int) -> None:
        self._samples = samples
        self._first = first

    def __len__(self) -> int:
        return self._first + len(self._samples)

    def _index(self, position: int) -> int:
        if position < self._first:
            raise IndexError(f"sample {position} belongs to an earlier phase")
        return position - self._first

    def __getitem__(self, position: int) -> dict[str, torch.Tensor]:
        return self._samples[self._index(position)]

    def pieces(self, position: int) -> list[Piece]:
        return self._samples.pieces(self._index(position))


class Cyclic:
    """The order of Megatron's `MegatronPretrainingRandomSampler`: without end, and shuffled anew each epoch.

    Positions are dealt to ranks as `loader.batches` deals them. With `sharding`, each data-parallel rank draws from a
    range of samples of its own. An epoch leaves out what does not fill a micro-batch on every rank.
    """

    def __init__(self, samples: TracedSamples, micro_batch_size: int, dp_size: int, *, sharding: bool) -> None:
        self._samples = samples
        self._micro_batch_size = micro_batch_size
        self._dp_size = dp_size
        self._sharding = sharding
        self._epoch_length = len(samples) - len(samples) % (micro_batch_size * dp_size)
        self._shuffled = self._epoch_length // dp_size if sharding else len(samples) - len(samples) % micro_batch_size
        self._permutation = functools.lru_cache(2)(self._permutation_of)

    @property
    def settings(self) -> list[int]:
        """What decides which samples share a global batch."""
        return [self._epoch_length, self._shuffled]

    def __len__(self) -> int:
        return 2**62

    def _permutation_of(self, epoch: int) -> np.ndarray:
        return torch.randperm(self._shuffled, generator=torch.Generator().manual_seed(epoch), device="cpu").numpy()

    def _index(self, position: int) -> int:
        epoch, at = divmod(position, self._epoch_length)
        micro_batch, within = divmod(at, self._micro_batch_size * self._dp_size)
        rank, row = divmod(within, self._micro_batch_size)
        drawn = micro_batch * self._micro_batch_size + row  # by this rank, in this epoch
        if self._sharding:
            return rank * self._shuffled + int(self._permutation(epoch)[drawn])
        return int(self._permutation(epoch)[drawn * self._dp_size + rank])

    def __getitem__(self, position: int) -> dict[str, torch.Tensor]:
        return self._samples[self._index(position)]

    def pieces(self, position: int) -> list[Piece]:
        return self._samples.pieces(self._index(position))


class Padded:
    """Every sample once, then samples without a loss up to a multiple of `multiple`."""

    def __init__(self, samples: TracedSamples, multiple: int) -> None:
        self._samples = samples
        self._multiple = multiple

    def __len__(self) -> int:
        return -(-len(self._samples) // self._multiple) * self._multiple

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if index < len(self._samples):
            return self._samples[index]
        filler = self._samples[0]
        return filler | {"loss_mask": torch.zeros_like(filler["loss_mask"])}
