"""A parameter's declaration: its shape, its split among tensor-parallel ranks, its start and whose gradients it sums.

Parameters are first declared, without storage, and then given their stored form and values one at a time.
So no rank ever holds the model in high precision, and values depend on the seed and the name alone, not the layout.
The CPU draws them from PyTorch's generator. A GPU hashes each element's position instead, because PyTorch's CUDA
generator places its numbers by the count of SMs: two kinds of H100 in one job would start as different replicas.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from fp8.formats import BLOCK_SIZE
from fp8.kernels import Noise
from fp8.parameter.state import Kind, ParameterState

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
SummedOver = Literal["sequence", "tensor", "none"]


@dataclass(frozen=True)
class Partition:
    """One rank's piece of a parameter whose true shape is `shape`.

    Along `axis` it has `parts` equal sections (gate and up), each divided among the ranks. A vocabulary is padded to
    `padded` before it is divided.
    """

    shape: tuple[int, ...]
    axis: int | None = None
    rank: int = 0
    ranks: int = 1
    parts: int = 1
    padded: int | None = None

    @property
    def local_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        length = (self.padded or self.shape[self.axis]) // self.ranks
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])

    @property
    def of_experts(self) -> bool:
        """Whether the ranks that divide it are those of the experts' link, and not the tensor-parallel ones."""
        return False

    @property
    def first_column(self) -> int:
        """Where a piece starts whose rows are in `spans` and that lacks some columns too."""
        return 0

    def spans(self) -> list[tuple[int, int, int]]:
        """(local start, global start, length) of each run along the axis, or along axis 0 if it is not divided.

        Padding is in no run.
        """
        if self.axis is None:
            return [(0, 0, self.shape[0])]
        length = self.local_shape[self.axis] // self.parts
        starts = [(part * self.ranks + self.rank) * length for part in range(self.parts)]
        runs = [(i * length, start, min(length, self.shape[self.axis] - start)) for i, start in enumerate(starts)]
        return [run for run in runs if run[2] > 0]


@dataclass(frozen=True)
class Entry:
    """A parameter on this rank, under megatron-core's name with the layer's number in the whole model.

    `primary` is false for a copy of what another model-parallel rank holds: a replica, or a tied output layer.
    """

    name: str
    slot: ParameterState
    partition: Partition
    primary: bool
    summed_over: SummedOver | None = "sequence"
    kind: Kind = "linear"
    trained: bool = True


_HASHED_AT_ONCE = 1 << 22  # elements, which bounds the int64 temporaries


def hashed_normal(key: int, positions: torch.Tensor) -> torch.Tensor:
    """Standard normal FP32 values, each from `key` and its int64 position alone: SplitMix64, then the inverse CDF."""
    state = (positions + 1) * (0x9E3779B97F4A7C15 - (1 << 64)) + key
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= (state >> shift) & ((1 << 64 - shift) - 1)  # the mask makes the shift unsigned
        state *= multiplier - (1 << 64)
    uniform = ((state >> 40).float() + 0.5) / (1 << 23)  # exact, symmetric, and strictly between -1 and 1
    return uniform.erfinv_().mul_(math.sqrt(2))


@dataclass(frozen=True)
class Declared:
    """A placeholder that the trainer replaces by a parameter: normal noise of deviation `std`, or the constant `fill`.

    `kind` chooses the formats of its state: "vector" keeps FP32. A parameter that every tensor-parallel rank holds
    whole must say over which of them its gradient is `summed_over`:

        "sequence"   it acts on the residual stream, so ranks have parts of its gradient under sequence parallelism
        "tensor"     it acts on this rank's heads or features, so they always have
        "none"       every rank computes all of it

    `tied_to` names the parameter that this is a copy of, on another pipeline stage. Their gradients are summed.

    A vector that is not `trained` is FP32 in any model. Checkpoints hold it, and the optimizer leaves it alone.
    """

    partition: Partition
    kind: Kind = "vector"
    std: float | None = None
    fill: float = 0.0
    summed_over: SummedOver | None = None
    tied_to: str | None = None
    trained: bool = True

    def fault(self) -> str | None:
        """What is wrong with this declaration, to follow the parameter's name in a message."""
        shape, axis = self.partition.shape, self.partition.axis
        if not isinstance(shape, tuple):
            return f"has shape {shape!r}, which is no tuple"
        if len(shape) not in (1, 2) or min(shape) < 1 or (self.kind != "vector" and len(shape) != 2):
            return f"has shape {list(shape)}: declare a vector or a matrix, and reshape it in forward"
        if axis is None and self.summed_over not in get_args(SummedOver):
            return (
                'is whole on every tensor-parallel rank, so it must declare summed_over: "sequence" if it acts on the '
                'residual stream, "tensor" if on this rank\'s heads or features, "none" if its gradient is complete'
            )
        if axis is not None and self.summed_over not in (None, "none"):
            return "is split among the tensor-parallel ranks, so its gradient cannot be summed over them"
        pieces = self.partition.ranks * self.partition.parts
        if axis is not None and (self.partition.padded or shape[axis]) % pieces:
            return f"has shape {list(shape)}, whose axis {axis} does not divide into {pieces} tensor-parallel pieces"
        return None

    def initial_values(self, name: str, seed: int, device: torch.device) -> torch.Tensor:
        """This rank's piece, in FP32."""
        partition = self.partition
        values = torch.full(partition.local_shape, self.fill, dtype=torch.float32, device=device)
        if self.std is None:
            return values
        rows, columns = partition.shape if values.dim() == 2 else (*partition.shape, 1)
        row_spans, left = partition.spans(), partition.first_column
        if partition.axis == 1:
            ((_, left, _),) = row_spans
            row_spans = [(0, 0, rows)]
        key = Noise.keyed(seed, "initial", name).key
        draw = _draw_by_stripe if device.type == "cpu" else _draw_by_position
        for local, start, length in row_spans:
            draw(
                values.view(len(values), -1)[local : local + length],
                key,
                self.std,
                top=start,
                left=left,
                columns=columns,
            )
        return values


def _draw_by_stripe(piece: torch.Tensor, key: int, std: float, *, top: int, left: int, columns: int) -> None:
    """Fill `piece`, which starts at (`top`, `left`) in a matrix of `columns`. Each stripe of that has its own seed."""
    generator, stripe = torch.Generator(), torch.empty(BLOCK_SIZE, columns, dtype=torch.float32)
    bottom, right = top + piece.shape[0], left + piece.shape[1]
    for first in range(top // BLOCK_SIZE * BLOCK_SIZE, bottom, BLOCK_SIZE):
        # The generator takes 32 bits of seed. Stripes of one matrix count on from one key, and so never collide.
        stripe.normal_(0.0, std, generator=generator.manual_seed(key + first // BLOCK_SIZE))
        low, high = max(first, top), min(first + BLOCK_SIZE, bottom)
        piece[low - top : high - top] = stripe[low - first : high - first, left:right]


def _draw_by_position(piece: torch.Tensor, key: int, std: float, *, top: int, left: int, columns: int) -> None:
    """As `_draw_by_stripe`, with other values."""
    across = torch.arange(left, left + piece.shape[1], device=piece.device)
    height = max(1, _HASHED_AT_ONCE // piece.shape[1])
    for first in range(0, len(piece), height):
        rows = piece[first : first + height]
        down = torch.arange(top + first, top + first + len(rows), device=piece.device)
        rows.copy_(hashed_normal(key, down[:, None] * columns + across).mul_(std))
