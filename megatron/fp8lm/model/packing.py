"""Rows that hold several documents, or several tuning examples, each of which attends only to itself.

Rotary positions need no restart: a score depends on the distance between two tokens alone. Learned ones do.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from fp8._torch_private import unset_fake_temporarily


@dataclass(frozen=True)
class Packing:
    """The documents of a micro-batch, row after row. The host has their lengths, so it never waits for the device.

    Under context parallelism `positions` and `padding` have this rank's tokens; the rest covers whole rows.
    """

    positions: torch.Tensor  # [sequence, batch], for a learned position embedding
    lengths: tuple[int, ...]
    bounds: torch.Tensor  # int32, where each document starts, and where the last one ends: FlashAttention's cu_seqlens
    masked: bool = True  # false if attention runs across the documents, and only `positions` counts
    padding: torch.Tensor | None = None  # [sequence, batch], true for tokens that only fill a row, which experts skip

    @staticmethod
    def of(positions: torch.Tensor, device: torch.device) -> Packing:
        """`positions` is [batch, sequence], on the CPU, and zero where a document starts."""
        with unset_fake_temporarily():  # a traced step needs real lengths too
            flat = positions.numpy().ravel()
        edges = np.append(np.flatnonzero(flat == 0), flat.size).astype(np.int32)
        bounds = _to_device(torch.from_numpy(edges), device)
        return Packing(_to_device(positions, device).t(), tuple(np.diff(edges).tolist()), bounds)


def _to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def positions_in_documents(tokens: torch.Tensor, eod: int) -> torch.Tensor:
    """Each token's position in its document, for [batch, sequence] ids on the CPU. `eod` is a document's last token."""
    index = np.arange(tokens.shape[1])
    starts = np.zeros(tokens.shape, dtype=np.int64)
    starts[:, 1:] = np.where(tokens.numpy()[:, :-1] == eod, index[1:], 0)
    return torch.from_numpy(index - np.maximum.accumulate(starts, axis=1))
