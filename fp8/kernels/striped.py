"""The reference kernels, a run of rows at a time, so that their FP32 and int64 temporaries stay small."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from fp8.formats import BLOCK_SIZE, Block
from fp8.kernels import reference
from fp8.kernels.arguments import AdamStep, Noise
from fp8.qtensor import QTensor

STRIPE_ELEMENTS = 1 << 20  # or 128 rows, if those hold more


def _stripes(matrix: QTensor) -> Iterator[tuple[int, int]]:
    height = max(1, STRIPE_ELEMENTS * matrix.rows // (matrix.data.numel() * BLOCK_SIZE)) * BLOCK_SIZE
    return ((start, min(start + height, matrix.rows)) for start in range(0, matrix.rows, height))


def _rows(matrix: QTensor | None, start: int, stop: int) -> QTensor | None:
    return None if matrix is None else matrix.slice_rows(start, stop)


def _columns(matrix: QTensor | None, start: int, stop: int) -> QTensor | None:
    if matrix is None:
        return None
    scale = matrix.scale
    if scale is not None and matrix.block is not Block.TENSOR:
        scale = scale[:, start // BLOCK_SIZE : -(-stop // BLOCK_SIZE)]
    return QTensor(matrix.data[:, start:stop], scale, matrix.block)


@torch.no_grad()
def cast(source: QTensor, target: QTensor | None, transposed: QTensor | None, amax: torch.Tensor | None) -> None:
    for stripe in _stripes(source):
        reference.cast(source.slice_rows(*stripe), _rows(target, *stripe), _columns(transposed, *stripe), amax)


@torch.no_grad()
def accumulate(target: QTensor, addend: QTensor, noise: Noise | None) -> None:
    for start, stop in _stripes(target):
        moved = None if noise is None else replace(noise, row=noise.row + start)
        reference.accumulate(target.slice_rows(start, stop), addend.slice_rows(start, stop), moved)


@torch.no_grad()
def reduce(parts: QTensor, target: QTensor, multiplier: float) -> None:
    for start, stop in _stripes(parts):
        scale = parts.scale
        if scale is not None:
            scale = scale.reshape(-1, 1, 1) if parts.block is Block.TENSOR else scale[:, start:stop]
        stripe = QTensor(parts.data[:, start:stop], scale, parts.block)
        reference.reduce(stripe, target.slice_rows(start, stop), multiplier)


@torch.no_grad()
def row_squares(source: QTensor, out: torch.Tensor) -> None:
    for start, stop in _stripes(source):
        reference.row_squares(source.slice_rows(start, stop), out[start:stop])


@torch.no_grad()
def multiply(target: QTensor, factor: torch.Tensor) -> None:
    for stripe in _stripes(target):
        reference.multiply(target.slice_rows(*stripe), factor)


@torch.no_grad()
def adamw(
    weight: QTensor,
    master: QTensor | None,
    grad: QTensor,
    exp_avg: QTensor,
    exp_avg_sq: QTensor,
    step: AdamStep,
    factors: torch.Tensor,
    noise: Noise,
    new_scale: torch.Tensor | None,
    amax: torch.Tensor | None,
) -> None:
    for start, stop in _stripes(weight):
        w, g, m, v = (matrix.slice_rows(start, stop) for matrix in (weight, grad, exp_avg, exp_avg_sq))
        moved = replace(noise, row=noise.row + start)
        reference.adamw(w, _rows(master, start, stop), g, m, v, step, factors, moved, new_scale, amax)
