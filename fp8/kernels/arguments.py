"""The records that kernels and fused producers take beside their matrices."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from fp8.qtensor import QTensor


def _key(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(name, digest_size=4).digest(), "little")


@dataclass(frozen=True)
class Noise:
    """Where stochastic rounding draws from: a 32-bit key, and the global position of the matrix's first element.

    The draw for an element depends on the key and its global position alone, so neither threads nor the way a
    matrix is sharded can change a result.
    """

    key: int
    row: int = 0
    column: int = 0

    @staticmethod
    def keyed(*parts: object, row: int = 0, column: int = 0) -> Noise:
        """Noise whose key is a hash of `parts`, such as a seed, a step and a parameter's name."""
        return Noise(_key(repr(parts).encode()), row, column)

    @staticmethod
    def label(first: object, *others: object) -> bytes:
        """The last `parts` of a key, encoded once for many calls of `keys`."""
        return ", ".join(map(repr, (first, *others))).encode() + b")"

    @staticmethod
    def keys(parts: tuple[object, ...], labels: Iterable[bytes]) -> list[int]:
        """The keys that `keyed` gives for one or more `parts` followed by each label's."""
        start = ("(" + "".join(f"{part!r}, " for part in parts)).encode()
        return [_key(start + label) for label in labels]


@dataclass(frozen=True)
class AdamStep:
    """The hyperparameters of one AdamW step that the host knows."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


Activation = Literal["gelu", "gelu_tanh", "swiglu", "geglu", "squared_relu"]
GATED = "swiglu", "geglu"  # these multiply a function of the gate by a second input, `up`


@dataclass(frozen=True)
class Outputs:
    """Where a producer's values go. The first three are as in `cast`, but `target` is never in 128x128 blocks.

    With a `bound`, one FP32 magnitude on the device, whole-tensor scales are made from it and not taken as given.
    `sums` is FP32, [ceil(rows / 128), columns]: the columns' sums within each run of 128 rows.

    A `guard` makes it safe for `bound` to be a prediction, or 0 if there is none yet. It is three FP32 on the device
    that start as zeros: two of scratch, and a count of repairs. If the call's own amax is finite and not zero, and
    the bound is 0, or would clip it, or is over 16 times as large, then twice that amax serves as the bound. That
    counts as a repair unless the bound was 0. `bound` is never written, and the host never waits.
    """

    target: QTensor | None = None
    transposed: QTensor | None = None
    amax: torch.Tensor | None = None
    bound: torch.Tensor | None = None
    sums: torch.Tensor | None = None
    guard: torch.Tensor | None = None


@dataclass(frozen=True)
class Dropout:
    """A dropout mask, as a function of the noise and the position. A backward pass draws it again: none is saved."""

    probability: float
    noise: Noise

    @property
    def threshold(self) -> int:
        """An element is kept if its 32-bit hash is at least this."""
        return min(round(self.probability * 2**32), 2**32 - 1)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.probability) if self.probability < 1 else 0.0


@dataclass(frozen=True)
class Norm:
    """LayerNorm if `centred`, else RMSNorm, whose weight is `offset + gain`.

    `statistics` is FP32, [rows, 2]: each row's mean, or zero, and its reciprocal deviation.
    """

    gain: torch.Tensor
    bias: torch.Tensor | None
    statistics: torch.Tensor
    eps: float
    centred: bool
    offset: float = 0.0


@dataclass(frozen=True)
class Rotation:
    """Attention's inputs, or their gradients: [positions, batch, heads, channels], with unit stride along the last.

    Packed, a row goes group by group: a group's queries, its key, its value. The tables are FP32, [positions or more,
    half]. Channel i < half of a query or a key turns with channel i + half; without tables nothing turns.
    """

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor | None
    cos: torch.Tensor | None = None
    sin: torch.Tensor | None = None
