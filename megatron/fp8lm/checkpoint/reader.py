"""One checkpoint, read a stripe at a time. It needs no trainer, no process group and no megatron-core."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fp8 import kernels
from fp8.formats import BLOCK_SIZE, Block
from fp8.parameter.moments import second_moment
from fp8.qtensor import QTensor
from megatron.fp8lm.checkpoint.manifest import (
    Manifest,
    data_key,
    has_manifest,
    overlap,
    scale_key,
    scaling_prefix,
    shifted,
)
from megatron.fp8lm.checkpoint.megatron_format.index import Index
from megatron.fp8lm.checkpoint.megatron_format.windows import WindowedTensor, WindowReader
from megatron.fp8lm.checkpoint.shards import ShardReader
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer, tokenizer_from_files

_STRIPE_ELEMENTS = 1 << 22


def stripes(rows: range, columns: int) -> list[range]:
    """`rows` in runs that are small enough to hold in FP32, each a whole number of blocks high."""
    height = BLOCK_SIZE * max(1, _STRIPE_ELEMENTS // (BLOCK_SIZE * columns))
    return [range(start, min(start + height, rows.stop)) for start in range(rows.start, rows.stop, height)]


class Checkpoint:
    """An `iter_NNNNNNN` directory, ours or stock megatron-core's. Any read may raise `DamagedCheckpoint`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._manifest = Manifest(directory) if has_manifest(directory) else None
        self.megatron_index: Index | None = None  # of a stock checkpoint
        self._shards: ShardReader | WindowReader
        if self._manifest is None:
            self.megatron_index = index = Index(directory)
            self.parameters, self.has_optimizer = index.parameters, index.has_optimizer
            weights = {data_key(name, "weight"): WindowedTensor.of(weight) for name, weight in index.weights.items()}
            self._shards = WindowReader(directory, weights)
        else:
            self.parameters, tensors = self._manifest.index()
            self.has_optimizer = any("exp_avg" in parameter.parts for parameter in self.parameters.values())
            self._shards = ShardReader(directory, tensors)
        self._reading = ""

    @property
    def is_stock(self) -> bool:
        """Whether stock megatron-core saved it. Then it offers weights alone, with the vocabulary still padded."""
        return self._manifest is None

    @property
    def weights_only(self) -> bool:
        """Whether there is no run to resume: it is a stock checkpoint, or an imported model."""
        return self.is_stock or "state" not in self.run

    @property
    def run(self) -> dict[str, Any]:
        """The content of fp8lm.json."""
        return self._own_manifest().run

    def config(self) -> RunConfig:
        return RunConfig.from_dict(self.run["config"])

    def tokenizer(self) -> Tokenizer:
        return tokenizer_from_files(self._own_manifest().tokenizer_files())

    def values(self, name: str, rows: range | None = None, columns: range | None = None) -> torch.Tensor:
        """A parameter in FP32, as precise as it was saved: all of it, or a box of it, where a vector is one row."""
        parts = self._parts(name)

        def decode(rank: int, local: range) -> torch.Tensor:
            if "weight" not in parts:
                return self.stored(name, "master", rank, local).dequantize()
            residual = self.stored(name, "master", rank, local) if "master" in parts else None
            return kernels.master_values(self.stored(name, "weight", rank, local), residual)

        return self._assemble(name, decode, rows, columns)

    def multiplied(self, name: str, rows: range | None = None, columns: range | None = None) -> torch.Tensor:
        """`values` without any residual. Rounding the sum again would move the weights whose residual is a tie."""
        if "weight" not in self._parts(name):
            return self.values(name, rows, columns)
        return self._assemble(
            name, lambda rank, local: self.stored(name, "weight", rank, local).dequantize(), rows, columns
        )

    def moment(self, name: str, part: str, rows: range | None = None, columns: range | None = None) -> torch.Tensor:
        """Adam's "exp_avg" or "exp_avg_sq", or Muon's "momentum_buffer", as `values` gives the parameter."""
        if part not in self._parts(name):
            raise UserError(f"{self.directory} has no {part} for {name}")
        decode = second_moment if part == "exp_avg_sq" else QTensor.dequantize
        return self._assemble(name, lambda rank, local: decode(self.stored(name, part, rank, local)), rows, columns)

    def layout(self, name: str, part: str) -> tuple[torch.dtype, Block | None] | None:
        """How a part is stored, or None if it is not."""
        parts = self._parts(name)
        if part not in parts:
            return None
        return self._shards.tensors[data_key(name, part)].dtype, None if parts[part] is None else Block(parts[part])

    def stored(self, name: str, part: str, rank: int, rows: range) -> QTensor:
        """Bytes and scales as tensor-parallel rank `rank` held them, in some of its rows that cut no block."""
        if name != self._reading:
            self._shards.release()
            self._reading = name
        layout, parameter = self.layout(name, part), self.parameters[name]
        assert layout is not None
        (dtype, block), placement, dimensions = layout, parameter.placements[rank], len(parameter.shape)
        data = torch.zeros(len(rows), placement.columns, dtype=dtype, device="cpu")
        for box in placement.boxes(rows):
            corner, sizes = (box.global_row, box.global_column), (len(box.rows), len(box.columns))
            read = self._shards.read(data_key(name, part), corner[-dimensions:], sizes[-dimensions:])
            data[box._replace(rows=shifted(box.rows, -rows.start)).local] = read
        if block is None:
            return QTensor(data)
        first = 0 if block is Block.TENSOR else block.grid(rows.start, 1)[0]
        sizes = block.grid(len(rows), placement.columns)
        scale = self._shards.read(scale_key(name, part), (first, rank, 0), (sizes[0], 1, sizes[1]))
        return QTensor(data, scale.view(sizes), block)

    def scaling_state(self, rank: int) -> dict[str, torch.Tensor]:
        """What `AdamW.scaling_state` gave on this rank."""
        prefix = scaling_prefix(rank)
        shapes = {key: tensor.shape for key, tensor in self._shards.tensors.items() if key.startswith(prefix)}
        return {key[len(prefix) :]: self._shards.read(key, [0] * len(shape), shape) for key, shape in shapes.items()}

    def verify(self, *, with_optimizer: bool) -> None:
        """Read all that loading would, and keep none of it."""
        for key in self._shards.tensors:
            if with_optimizer or key.startswith(("weight", "master")):
                self._shards.verify(key)

    def _assemble(
        self, name: str, decode: Callable[[int, range], torch.Tensor], rows: range | None, columns: range | None
    ) -> torch.Tensor:
        parameter, whole = self.parameters[name], rows is None and columns is None
        height, width = (1, *parameter.shape)[-2:]
        rows, columns = range(height) if rows is None else rows, range(width) if columns is None else columns
        if rows != overlap(rows, range(height)) or columns != overlap(columns, range(width)):
            raise ValueError(f"{rows} by {columns} is not within {name}, which is {height} by {width}")
        values = torch.empty(len(rows), len(columns), dtype=torch.float32, device="cpu")
        for rank, placement in parameter.placements.items():
            for box in placement.boxes(range(placement.rows)):
                down, across = box.global_row - box.rows.start, box.global_column - box.columns.start
                local_rows = overlap(box.rows, shifted(rows, -down))
                local_columns = overlap(box.columns, shifted(columns, -across))
                if not local_rows or not local_columns:
                    continue
                blocks = range(
                    local_rows.start // BLOCK_SIZE * BLOCK_SIZE,
                    min(-(-local_rows.stop // BLOCK_SIZE) * BLOCK_SIZE, placement.rows),
                )
                for stripe in stripes(blocks, placement.columns):
                    kept = overlap(stripe, local_rows)
                    source = decode(rank, stripe)[_slice(kept, -stripe.start), _slice(local_columns, 0)]
                    values[_slice(kept, down - rows.start), _slice(local_columns, across - columns.start)] = source
        return values.view(parameter.shape) if whole else values

    def _parts(self, name: str) -> dict[str, str | None]:
        if name not in self.parameters:
            raise UserError(f"{self.directory} has no weight {name}")
        return self.parameters[name].parts

    def _own_manifest(self) -> Manifest:
        if self._manifest is None:
            raise UserError(f"{self.directory} is from stock megatron-core: it offers no configuration or tokenizer")
        return self._manifest


def _slice(indices: range, shift: int) -> slice:
    return slice(indices.start + shift, indices.stop + shift)
