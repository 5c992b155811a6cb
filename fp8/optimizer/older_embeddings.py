"""Optimizer state of format 1 comes from runs whose one-byte embeddings were E4M3. Such a run goes on in E4M3."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fp8.formats import E4M3, INT8, Block
from fp8.optimizer.step import Optimizer
from fp8.parameter import masters
from fp8.parameter.restore import InMemory, Parts, restore_weight
from fp8.parameter.state import ParameterState
from fp8.qtensor import QTensor


def pack_scales(slot: ParameterState, scales: torch.Tensor) -> dict[str, Any]:
    """An int8 weight's scales as a state's entries, under the keys and tensor shapes that an E4M3 weight has.

    `torch.distributed.checkpoint` loads into a new optimizer's state, and refuses another key or shape. Only what is no
    tensor may differ, so the scales go there: little-endian FP32 in hexadecimal, because a `weights_only` load refuses
    the empty `bytes` of a rank that owns no row.
    """
    grid = (slot.storage.former_weight or Block.SQUARE).grid(len(slot.owned), slot.columns)
    packed = scales.cpu().numpy().astype("<f4").tobytes().hex()
    return {"weight_scale": scales.new_zeros(grid), "weight_block": packed}


def unpack_scales(packed: str, data: torch.Tensor) -> torch.Tensor:
    """What `pack_scales` took, for the weight's `data`."""
    scales = torch.from_numpy(np.frombuffer(bytes.fromhex(packed), "<f4").astype(np.float32))
    return scales.view(Block.TILE.grid(*data.shape)).to(data.device)


def return_to_e4m3(optimizer: Optimizer, slot: ParameterState, saved: Parts) -> None:
    """Store an embedding in E4M3 from now on, if it is int8 by default alone and `saved` could be of an E4M3 weight.

    Its present values stay, so the model's state may be loaded before or after.
    """
    block, full_master = slot.storage.former_weight, "weight" not in saved
    if block is None or not (full_master or saved["weight"].format is E4M3):
        return
    warnings.warn(
        f"{slot.name} is stored in E4M3 from now on, as this optimizer state predates int8 embeddings or has none: "
        'pass embedding_weight="int8" to fp8.initialize to convert it',
        stacklevel=2,
    )
    belongs, values = bool(slot.owned) and masters.belongs(slot, saved, block), slot.master_values()
    parameter: Any = slot.parameter
    assert parameter.stored.format is INT8
    parameter.release_aliases()
    parameter.stored = QTensor.empty(slot.rows, slot.columns, E4M3, block, slot.device).zero_()
    slot.storage = replace(slot.storage, weight=block, former_weight=None)
    if belongs:
        restore_weight(slot, InMemory(slot, saved))
    else:
        slot.assign(values, slot.owned.start)
    for gatherer in optimizer.gatherers:
        gatherer.plan()
