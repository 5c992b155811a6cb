"""A matrix of E2M1 values. The same bytes are saved for the backward pass, gathered across ranks, and multiplied.

    a row:  codes | block scales | row scale | outliers' values | outliers' columns | padding to 16 bytes

    value[r, c] = E2M1[r, c] * block scale[r, c // 16] * row scale[r] + the outliers of row r that lie in column c

Codes go two to a byte, the first in the low half, and are filled with zeros to a multiple of 32. Block scales (E4M3)
and outliers (BF16) are optional. Each row decodes alone, so the rows of several ranks, end to end, are again a matrix.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fp8.formats import E2M1, round_up
from fp8.qtensor import QTensor
from fp8.wire import Wire

GROUP = 16  # values under one block scale


@dataclass(frozen=True, eq=False)
class Packed(Wire):
    has_blocks: bool = False
    outliers: int = 0  # places in each row, an even number; an unused one holds a zero
    shape: tuple[int, ...] | None = None  # what `dequantize` restores
    mean: torch.Tensor | None = None  # [1, columns], FP32: what was taken out of every row before it was packed

    @staticmethod
    def allocate(rows: int, columns: int, device: torch.device, has_blocks: bool = False, outliers: int = 0) -> Packed:
        layout = Packed(torch.empty(0, device=device), columns, E2M1, None, has_blocks, outliers)
        size = round_up(layout.scale_at + 4 + outliers * (2 + layout._index_dtype.itemsize), 16)
        return replace(layout, buffer=torch.empty(rows, size, dtype=torch.uint8, device=device))

    @property
    def groups(self) -> int:
        """The number of 16-value blocks in a row, padding included."""
        return round_up(self.columns, 2 * GROUP) // GROUP

    @property
    def blocks_at(self) -> int:
        return self.groups * GROUP // 2

    @property
    def scale_at(self) -> int:
        return self.blocks_at + self.has_blocks * round_up(self.groups, 4)

    @property
    def _index_dtype(self) -> torch.dtype:
        return torch.int16 if self.columns <= 1 << 15 else torch.int32

    def _field(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self.buffer[:, start : start + count * dtype.itemsize].view(dtype)

    @property
    def codes(self) -> torch.Tensor:
        return self.buffer[:, : self.blocks_at]

    @property
    def block_scales(self) -> torch.Tensor | None:
        return self._field(self.blocks_at, self.groups, torch.float8_e4m3fn) if self.has_blocks else None

    @property
    def scale(self) -> torch.Tensor:
        """The row scales, [rows, 1]."""
        return self._field(self.scale_at, 1, torch.float32)

    @property
    def outlier_values(self) -> torch.Tensor:
        return self._field(self.scale_at + 4, self.outliers, torch.bfloat16)

    @property
    def outlier_columns(self) -> torch.Tensor:
        return self._field(self.scale_at + 4 + 2 * self.outliers, self.outliers, self._index_dtype)

    @property
    def device(self) -> torch.device:
        return self.buffer.device

    @property
    def nbytes(self) -> int:
        return self.buffer.numel()

    def matrix(self) -> Packed:  # type: ignore[override]
        """What a gather hands on to the GEMM."""
        return self

    def points(self, dtype: torch.dtype) -> torch.Tensor:
        """The codes' values times their block scales, which BF16 holds exactly. No row scales, and no outliers."""
        return self._unpack(dtype, scaled=False)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, as a new plain tensor."""
        values = self._unpack(torch.float32 if self.outliers or self.mean is not None else dtype, scaled=True)
        if self.outliers:
            values.scatter_add_(1, self.outlier_columns.long(), self.outlier_values.float())
        if self.mean is not None:
            values += self.mean
        return values.to(dtype) if self.shape is None else values.to(dtype).view(self.shape)

    def _unpack(self, dtype: torch.dtype, scaled: bool) -> torch.Tensor:
        from fp8.fp4 import kernels  # the kernels are written in terms of this class

        values = torch.empty(self.rows, self.columns, dtype=dtype, device=self.device)
        kernels.fp4_unpack(self.buffer, self.has_blocks, QTensor.of(values), scaled)
        return values
