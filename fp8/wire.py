"""A matrix as it travels: each row's bytes followed by that row's block scales.

Any run of rows is then one contiguous message that decodes alone, and the messages of several ranks, laid end to
end, are again such a matrix. Nothing is packed before a send or unpacked after a receive.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

from fp8 import kernels
from fp8.formats import BLOCK_SIZE, FORMAT_OF_DTYPE, FP16, Block, Format, round_up
from fp8.qtensor import QTensor

_WIDE = 512  # from this many columns on, rows are padded to 16 bytes so that a GPU can use them in place


@functools.cache
def _row_layout(columns: int, dtype: torch.dtype, shares_scale: bool) -> tuple[int, slice | None, int]:
    """A row in bytes: the end of its values, the place of its block scales if it has any, and its length."""
    fmt = FORMAT_OF_DTYPE[dtype]
    values = columns * dtype.itemsize
    start = round_up(values, 4)
    if shares_scale or not fmt.scaled or fmt is FP16:
        return values, None, start
    stop = start + 4 * -(-columns // BLOCK_SIZE)
    return values, slice(start, stop), round_up(stop, 16 if columns >= _WIDE else 4)


def row_bytes(columns: int, fmt: Format, *, shares_scale: bool = False) -> int:
    """The length of a row on the wire, its scales and padding included."""
    return _row_layout(columns, fmt.dtype, shares_scale)[2]


@dataclass(frozen=True, eq=False)
class Wire:
    """`buffer` is uint8, [rows, row bytes] or [senders, rows, row bytes]. FP16 travels unscaled, as a model's dtype.

    With a `shared_scale`, which all ranks have agreed on beforehand, rows carry no scales of their own.
    """

    buffer: torch.Tensor
    columns: int
    format: Format
    shared_scale: torch.Tensor | None = None

    @staticmethod
    def empty(
        rows: int, columns: int, fmt: Format, device: torch.device, shared_scale: torch.Tensor | None = None
    ) -> Wire:
        size = _row_layout(columns, fmt.dtype, shares_scale=shared_scale is not None)[2]
        return Wire(torch.empty(rows, size, dtype=torch.uint8, device=device), columns, fmt, shared_scale)

    @staticmethod
    def encode(source: QTensor, fmt: Format, shared_scale: torch.Tensor | None = None) -> Wire:
        """`source` rounded to nearest. A plain matrix that is already laid out right is used in place."""
        data = source.data
        rows, columns = data.shape
        whole_words = rows and columns and columns * data.itemsize % 4 == 0
        if source.scale is None and data.dtype is fmt.dtype and whole_words and data.is_contiguous():
            return Wire(data.view(-1).view(torch.uint8).view(rows, -1), columns, fmt)
        wire = Wire.empty(rows, columns, fmt, data.device, shared_scale)
        kernels.cast(source, wire.matrix())
        return wire

    @property
    def rows(self) -> int:
        return self.buffer.shape[-2]

    @property
    def row_bytes(self) -> int:
        return self.buffer.shape[-1]

    def like(self, buffer: torch.Tensor) -> Wire:
        """Other rows of the same kind."""
        if type(self) is Wire:  # `replace` takes several times as long
            return Wire(buffer, self.columns, self.format, self.shared_scale)
        return replace(self, buffer=buffer)

    def slice_rows(self, start: int, stop: int) -> Wire:
        return self.like(self.buffer[start:stop])

    def matrix(self) -> QTensor:
        """A view that the kernels read and write."""
        buffer = self.buffer
        dtype = self.format.dtype
        shared = self.shared_scale
        values, scales, _ = _row_layout(self.columns, dtype, shares_scale=shared is not None)
        data = (buffer if values == buffer.shape[-1] else buffer[..., :values]).view(dtype)
        if scales is not None:
            return QTensor(data, buffer[..., scales].view(torch.float32))
        if shared is None:
            return QTensor(data)
        return QTensor(data, shared.expand(*data.shape[:-2], 1, 1), Block.TENSOR)
