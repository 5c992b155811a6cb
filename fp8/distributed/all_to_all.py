"""An all-to-all of a matrix's rows, in uneven shares: how tokens reach their experts' ranks, and results return.

A row's bytes, its scales and a few bytes of the caller's own travel together, so a transfer is one collective.

"int8-hadamard" is int8 after a Hadamard transform of each 1x128 block, which spreads a block's outliers over all its
values. The transform is linear, so a receiver adds up the rows of one token in FP32 and inverts it once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from fp8.distributed.link import Link
from fp8.formats import BLOCK_SIZE, FORMAT_OF_DTYPE, get_format
from fp8.kernels import routing
from fp8.qtensor import QTensor
from fp8.wire import Wire, row_bytes

TransferFormat = Literal["native", "e4m3", "e5m2", "int8", "int8-hadamard"]
_PROBED_ROWS = 128


def check_format(name: str) -> None:
    if name not in get_args(TransferFormat):
        raise ValueError(f"the transfer's format is {name!r}: choose from {', '.join(get_args(TransferFormat))}")


@dataclass(frozen=True, eq=False)
class Message:
    """Rows on their way. `buffer` is uint8: each row of `wire`, and then that row's `extra` bytes."""

    buffer: torch.Tensor
    wire: Wire
    extra: torch.Tensor
    hadamard: int  # the transform's width, or 1 without one

    @staticmethod
    def empty(
        rows: int, columns: int, name: TransferFormat, dtype: torch.dtype, device: torch.device, extra: int = 0
    ) -> Message:
        """Room for `rows` rows of a matrix in `dtype`, each with `extra` more bytes."""
        check_format(name)
        fmt = FORMAT_OF_DTYPE[dtype] if name == "native" else get_format(name.removesuffix("-hadamard"))
        size = row_bytes(columns, fmt)
        alignment = 16 if size % 16 == 0 and columns >= 4 * BLOCK_SIZE else 4  # as `Wire` keeps it
        buffer = torch.empty(rows, size + extra + -extra % alignment, dtype=torch.uint8, device=device)
        hadamard = min(BLOCK_SIZE, columns & -columns) if name.endswith("-hadamard") else 1
        return Message(buffer, Wire(buffer[:, :size], columns, fmt), buffer[:, size : size + extra], hadamard)

    def like(self, buffer: torch.Tensor) -> Message:
        """Other rows of the same kind."""
        size = self.wire.row_bytes
        extra = buffer[:, size : size + self.extra.shape[1]]
        return Message(buffer, self.wire.like(buffer[:, :size]), extra, self.hadamard)

    def write(
        self, source: QTensor, places: torch.Tensor, weights: torch.Tensor | None = None, link: Link | None = None
    ) -> None:
        """Round into row t the sum of weights[t, j] * source[places[t, j]]. The probe of `link` sees the first rows."""
        target = self.wire.matrix()
        routing.combine(source, places, weights, target, self.hadamard)
        if link is not None and link.probe is not None and target.scale is not None and target.rows:
            rows = min(target.rows, _PROBED_ROWS)
            exact = QTensor(target.data.new_empty(rows, target.columns, dtype=torch.float32))
            routing.combine(source, places[:rows], None if weights is None else weights[:rows], exact, self.hadamard)
            link.probe.encoded(exact, target.slice_rows(0, rows))

    def read(self, dtype: torch.dtype, places: torch.Tensor | None = None) -> torch.Tensor:
        """The rows' values or, for each t, the sum of the rows `places[t]`."""
        rows = self.wire.rows if places is None else len(places)
        values = self.buffer.new_empty(rows, self.wire.columns, dtype=dtype)
        routing.combine(self.wire.matrix(), places, None, QTensor(values), self.hadamard, 1 / self.hadamard)
        return values


def all_to_all(link: Link, message: Message, sent: Sequence[int], received: Sequence[int]) -> Message:
    """Send `sent[r]` rows to each rank r in turn. Returns the `received[r]` rows from each, in rank order."""
    buffer = message.buffer
    width = buffer.shape[1]
    sizes = [rows * width for rows in sent], [rows * width for rows in received]
    arrived = link.run(link.exchange(buffer.view(-1), *sizes), buffer.device)
    return message.like(arrived.view(-1, width))
