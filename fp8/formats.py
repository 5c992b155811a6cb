"""Number formats, and the rule that turns a block's largest magnitude into its scale."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from types import MappingProxyType

import torch

from fp8._moved import forwarding

SMALLEST_SCALE_EXPONENT = -126


@dataclass(frozen=True)
class Format:
    """A storage type. Values in [2^e, 2^(e+1)) lie 2^(max(e, min_exponent) - mantissa_bits) apart."""

    name: str
    dtype: torch.dtype
    largest: float
    mantissa_bits: int
    min_exponent: int
    scaled: bool  # whether state and messages in this format carry scales

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return math.ldexp(1.0, self.min_exponent - self.mantissa_bits)


FP32 = Format("fp32", torch.float32, torch.finfo(torch.float32).max, 23, -126, scaled=False)
BF16 = Format("bf16", torch.bfloat16, torch.finfo(torch.bfloat16).max, 7, -126, scaled=False)
FP16 = Format("fp16", torch.float16, 65504.0, 10, -14, scaled=True)
E4M3 = Format("e4m3", torch.float8_e4m3fn, 448.0, 3, -6, scaled=True)
E5M2 = Format("e5m2", torch.float8_e5m2, 57344.0, 2, -14, scaled=True)
INT8 = Format("int8", torch.int8, 127.0, 7, 7, scaled=True)
E2M1 = Format("e2m1", torch.uint8, 6.0, 1, 0, scaled=True)  # two to a byte, so it has kernels of its own: see fp8.fp4

FORMATS = MappingProxyType({f.name: f for f in (FP32, BF16, FP16, E4M3, E5M2, INT8)})
FORMAT_OF_DTYPE = MappingProxyType({f.dtype: f for f in FORMATS.values()})


def get_format(name: str | Format) -> Format:
    """The format with this name."""
    if isinstance(name, Format):
        return name
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


BLOCK_SIZE = 128  # the side of a scale's block, and the rows by which optimizer shards are cut


class Block(enum.Enum):
    """The part of a matrix that shares one scale. Blocks at the right and bottom edges may be ragged."""

    TENSOR = "tensor"
    TILE = "1x128"
    SQUARE = "128x128"

    @property
    def height(self) -> int:
        """The rows in a 1x128 or a 128x128 block."""
        return 1 if self is Block.TILE else BLOCK_SIZE

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a matrix."""
        if self is Block.TENSOR:
            return 1, 1
        return rows if self is Block.TILE else -(-rows // BLOCK_SIZE), -(-columns // BLOCK_SIZE)


def scale_for(amax: torch.Tensor, fmt: Format) -> torch.Tensor:
    """The FP32 scale s for which amax / s fits `fmt`: the smallest such power of two, or amax / 127 for int8.

    Scales are at least 2^-126, so that their reciprocals are finite. An infinite or NaN amax gives a NaN scale:
    the whole block then decodes to NaN, and saturation cannot hide the fault.
    """
    if fmt is INT8:
        scale = (amax / torch.full_like(amax, fmt.largest)).clamp_min(math.ldexp(1.0, SMALLEST_SCALE_EXPONENT))
    else:
        fraction, exponent = math.frexp(fmt.largest)
        largest_bits = ((exponent + 126) << 23) + int((2 * fraction - 1) * (1 << 23))
        # Subtracting bit patterns divides; adding all but one unit of the exponent field rounds up.
        power = (amax.view(torch.int32) - (largest_bits - (1 << 23) + 1)) >> 23
        scale = ((power.clamp_min(SMALLEST_SCALE_EXPONENT) + 127) << 23).view(torch.float32)
    return torch.where(amax.isfinite(), scale, math.nan)


__getattr__ = forwarding(__name__)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
