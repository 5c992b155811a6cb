"""A matrix held as stored bytes together with their scales. The two are never passed apart."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fp8.formats import BLOCK_SIZE, FORMAT_OF_DTYPE, SMALLEST_SCALE_EXPONENT, Block, Format


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Any shape as rows and columns: the last dimension runs along a row."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True, eq=False)
class QTensor:
    """value[r, c] = data[r, c] * scale[block of (r, c)], or data[r, c] alone where `scale` is None.

    `data` is [rows, columns] with unit stride along a row and any stride between rows. `scale` is FP32, shaped
    `block.grid(rows, columns)`, with any strides. `shape` is the shape that `dequantize` restores.
    """

    data: torch.Tensor
    scale: torch.Tensor | None = None
    block: Block = Block.TILE
    shape: tuple[int, ...] | None = None

    @staticmethod
    def empty(rows: int, columns: int, fmt: Format, block: Block, device: torch.device) -> QTensor:
        """Uninitialised storage, with scales if the format has them."""
        data = torch.empty(rows, columns, dtype=fmt.dtype, device=device)
        if not fmt.scaled:
            return QTensor(data)
        return QTensor(data, torch.empty(block.grid(rows, columns), dtype=torch.float32, device=device), block)

    @staticmethod
    def of(tensor: torch.Tensor) -> QTensor:
        """An FP32, BF16 or FP16 tensor as an unscaled matrix, without a copy where its strides allow."""
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"expected a float32, bfloat16 or float16 tensor, got {tensor.dtype}")
        matrix = tensor.detach() if tensor.ndim == 2 else tensor.detach().reshape(matrix_shape(tensor.shape))
        if matrix.stride(1) != 1 and matrix.shape[1] > 1:
            matrix = matrix.contiguous()
        return QTensor(matrix, shape=tuple(tensor.shape))

    @property
    def format(self) -> Format:
        return FORMAT_OF_DTYPE[self.data.dtype]

    @property
    def rows(self) -> int:
        return self.data.shape[-2]

    @property
    def columns(self) -> int:
        return self.data.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """Bytes of data and scales."""
        return sum(part.numel() * part.element_size() for part in self.tensors())

    def tensors(self) -> list[torch.Tensor]:
        """The data, then the scales if there are any."""
        return [self.data] if self.scale is None else [self.data, self.scale]

    def slice_rows(self, start: int, stop: int) -> QTensor:
        """A view of some rows. 128x128 blocks are never cut; a whole-tensor scale is shared with the view."""
        scale = self.scale
        if scale is not None and self.block is Block.TILE:
            scale = scale[start:stop]
        elif scale is not None and self.block is Block.SQUARE:
            if start < stop and (start % BLOCK_SIZE or (stop % BLOCK_SIZE and stop != self.rows)):
                raise ValueError(f"rows {start}:{stop} cut through {BLOCK_SIZE}x{BLOCK_SIZE} blocks")
            scale = scale[start // BLOCK_SIZE :][: -(-(stop - start) // BLOCK_SIZE)]
        return replace(self, data=self.data[start:stop], scale=scale, shape=None)

    def zero_(self) -> QTensor:
        """Set every value to zero."""
        self.data.zero_()
        if self.scale is not None:
            self.scale.fill_(math.ldexp(1.0, SMALLEST_SCALE_EXPONENT))
        return self

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, as a new plain tensor."""
        from fp8 import kernels  # the kernels are written in terms of this class

        values = torch.empty(self.data.shape, dtype=dtype, device=self.device)
        kernels.cast(self, QTensor.of(values))
        return values if self.shape is None else values.view(self.shape)
