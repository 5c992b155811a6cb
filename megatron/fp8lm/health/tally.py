"""Sums that compare exact values with their rounding. They add up across pieces, passes and ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fp8.formats import BLOCK_SIZE, Block
from fp8.probes import Rounded
from fp8.qtensor import QTensor
from fp8.quantization import amax_of
from megatron.fp8lm.metrics.reports import Figures

# A tally is five FP64 sums: two of squares, and three counts of values.
SIGNAL, NOISE, NONZERO, FLUSHED, CLIPPED = range(5)
WIDTH = 5
EXACT_DB = 99.0  # stands for no error at all, as JSON has no infinity
_PIECE_ELEMENTS = 1 << 22  # bounds the FP32 temporaries
_LARGEST_ROUNDING = 1.5  # no format with a mantissa bit shrinks a value by more, unless it clips it


def add(tally: torch.Tensor, exact: torch.Tensor, values: torch.Tensor, limit: torch.Tensor | None = None) -> None:
    """`values` are the rounding of `exact`, both in FP32. Magnitudes above `limit` were clipped."""
    norms = torch.stack([torch.linalg.vector_norm(exact), torch.linalg.vector_norm(values - exact)])
    tally[SIGNAL : NOISE + 1] += norms.double().square()
    nonzero = exact != 0
    counted = [nonzero, nonzero & (values == 0), *([] if limit is None else [exact.abs() > limit])]
    tally[NONZERO : NONZERO + len(counted)] += torch.stack([torch.count_nonzero(mask) for mask in counted])


def compare(tally: torch.Tensor, exact: torch.Tensor, rounded: Rounded, first_row: int = 0) -> None:
    """Add the whole matrix `exact`, which became the rows of `rounded` from `first_row` on."""
    rows, columns = exact.shape
    height = BLOCK_SIZE * max(1, _PIECE_ELEMENTS // (BLOCK_SIZE * max(1, columns)))
    matrix, limit = rounded if isinstance(rounded, QTensor) else QTensor.of(rounded.dequantize()), None
    if matrix is not rounded:  # its scales are its own affair
        limit = _LARGEST_ROUNDING * amax_of(matrix)
    elif matrix.scale is not None and matrix.block is Block.TENSOR:  # a block's scale is made to hold it
        limit = matrix.scale * (matrix.format.largest * (1 + 2.0 ** -(matrix.format.mantissa_bits + 1)))
    for start in range(0, rows, height):
        stop = min(start + height, rows)
        values = matrix.slice_rows(first_row + start, first_row + stop).dequantize()
        add(tally, exact[start:stop].float(), values, limit)


def empty(device: torch.device) -> torch.Tensor:
    return torch.zeros(WIDTH, dtype=torch.float64, device=device)


def pool(tallies: Sequence[torch.Tensor]) -> torch.Tensor:
    """Of different tensors, each scaled to a signal of one: activations would drown their far smaller gradients."""
    table = torch.stack(list(tallies))
    table[:, : NOISE + 1] /= table[:, SIGNAL : SIGNAL + 1].where(table[:, SIGNAL : SIGNAL + 1] > 0, 1.0)
    return table.sum(0)


def sample_stride(rows: int, columns: int, elements: int) -> int:
    """The step between rows that yields about `elements` values. An odd one meets every head and batch entry."""
    return max(1, rows // max(4, elements // max(1, columns))) | 1


def sample(matrix: QTensor, stride: int) -> torch.Tensor:
    """Every `stride`-th row of a matrix that is plain or in 1x128 blocks, as new FP32 values."""
    scale = matrix.scale
    if scale is not None and matrix.block is Block.TILE:
        scale = scale[::stride]
    return QTensor(matrix.data[::stride], scale, matrix.block).dequantize()


def figures(tally: Sequence[float]) -> Figures | None:
    """None if there were only zeros to compare, or something was not finite."""
    signal, noise, nonzero, flushed, clipped = tally
    if not (0 < signal < math.inf and math.isfinite(noise)):
        return None
    snr_db = min(EXACT_DB, 10 * math.log10(signal / noise)) if noise else EXACT_DB
    return Figures(round(snr_db, 2), float(f"{flushed / nonzero:.3g}"), float(f"{clipped / nonzero:.3g}"))
