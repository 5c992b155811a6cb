"""Checking a kernel's operands, whichever backend serves it, and describing them as csrc/bindings/ reads them."""

from __future__ import annotations

from types import MappingProxyType

import torch

from fp8._torch_private import FakeTensor
from fp8.formats import BLOCK_SIZE, Block
from fp8.kernels import backends
from fp8.kernels.arguments import Dropout, Noise, Norm, Outputs, Rotation
from fp8.kernels.replay import Recording
from fp8.qtensor import QTensor

# Numbered as in csrc/matrix.h; each format with its size in bytes.
FP32, BF16, FP16, E4M3, E5M2, INT8 = range(6)
UNSCALED, TENSOR, TILE, SQUARE = range(4)
_FORMATS = MappingProxyType(
    {
        torch.float32: (FP32, 4),
        torch.bfloat16: (BF16, 2),
        torch.float16: (FP16, 2),
        torch.float8_e4m3fn: (E4M3, 1),
        torch.float8_e5m2: (E5M2, 1),
        torch.int8: (INT8, 1),
    }
)

# Address, rows, columns, bytes between rows, format, block, the scales' address and their two strides.
Fields = tuple[int, ...]
FORMAT, BLOCK = 4, 5
_MASK = 0xFFFFFFFF


def noise_fields(noise: Noise | None) -> Fields:
    """The key, the row and the column, or nothing for rounding to nearest."""
    return () if noise is None else (noise.key & _MASK, noise.row & _MASK, noise.column & _MASK)


def _overlaps(down: int, across: int, stride_down: int, stride_across: int) -> bool:
    """Whether a grid fails to be either row-major or column-major with a place of its own for each element."""
    if down <= 1 or across <= 1:
        return (down > 1 and across == 1 and not stride_down) or (across > 1 and down == 1 and not stride_across)
    return not (0 < stride_across * across <= stride_down or 0 < stride_down * down <= stride_across)


class Operands:
    """The operands of one call. They share the device and the shape of the tensor that this is made from."""

    __slots__ = ("columns", "device", "idle", "recording", "rows")

    def __init__(self, first: torch.Tensor, name: str, dimensions: int = 2) -> None:
        shape = first.shape
        if len(shape) != dimensions:
            raise ValueError(f"{name} must have {dimensions} dimensions, but its shape is {tuple(shape)}")
        self.rows = shape[-2]
        self.columns = shape[-1]
        self.device = first.device
        self.idle = first.is_meta or not (self.rows and self.columns)  # whether there are no values to work on
        self.recording: Recording | None = first.__dict__.get("recording")

    def launch(self, name: str, *fields: object) -> bool:
        """Run a native kernel if the call needs one and the device has one. False leaves the work to the reference."""
        if self.idle:
            return True
        backend = backends.backend_for(self.device)
        if backend.launch is None or not backend.has(name):
            return False
        backend.launch(name, *fields)
        if self.recording is not None:
            self.recording.launches.append((backend, name, fields))
        return True

    def address(self, tensor: torch.Tensor, name: str, size: int) -> int:
        """Where a tensor of `size`-byte elements lies, or 0 if the call is idle."""
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, but the other operands are on {self.device}")
        if type(tensor) is not torch.Tensor:
            if isinstance(tensor, FakeTensor):
                self.idle = True
            elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise TypeError(f"{name} is a {type(tensor).__name__}: kernels take the plain tensors that it holds")
        if self.idle:
            return 0
        address = tensor.data_ptr()
        if not address or address % size:
            raise ValueError(f"{name} has no storage, or is not aligned to its {size}-byte elements")
        return address if self.recording is None else self.recording.variable_for(tensor, address)

    def floats(self, tensor: torch.Tensor, name: str, count: int) -> int:
        """The address of `count` adjacent FP32 values."""
        if tensor.dtype is not torch.float32 or tensor.numel() != count or not tensor.is_contiguous():
            raise ValueError(f"{name} must be {count} adjacent float32, but is {tensor.dtype} {tuple(tensor.shape)}")
        return self.address(tensor, name, 4)

    def data(self, data: torch.Tensor, name: str, rows: int, columns: int, size: int, written: bool) -> Fields:
        """The first four fields of a matrix."""
        if data.shape != (rows, columns):
            raise ValueError(f"{name} must have shape {(rows, columns)}, but has {tuple(data.shape)}")
        down, across = data.stride()
        if across != 1 and columns > 1 and rows:
            raise ValueError(f"{name} must have unit stride along a row, but its strides are {(down, across)}")
        if written and down < columns and rows > 1:
            raise ValueError(f"{name} is written, so its rows must not overlap, but its strides are {(down, across)}")
        return self.address(data, name, size), rows, columns, down * size

    def matrix(self, matrix: QTensor, name: str, written: bool = False, transposed: bool = False) -> Fields:
        """A matrix of the call's shape, in any format and with any blocks."""
        rows, columns = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        data = matrix.data
        scale = matrix.scale
        block = matrix.block
        if (known := _FORMATS.get(data.dtype)) is None:
            raise TypeError(f"{name} is {data.dtype}, which is none of the kernels' formats")
        fields = self.data(data, name, rows, columns, known[1], written)
        if scale is None:
            return (*fields, known[0], UNSCALED, 0, 0, 0)
        if scale.dtype is not torch.float32:
            raise TypeError(f"the scales of {name} must be float32, but are {scale.dtype}")
        address = self.address(scale, name, 4)
        if block is Block.TENSOR:
            if scale.numel() != 1 or scale.dim() > 2:
                raise ValueError(f"{name} must have one scale, but its scales have shape {tuple(scale.shape)}")
            return (*fields, known[0], TENSOR, address, 0, 0)
        tiles = block is Block.TILE
        grid = rows if tiles else -(-rows // BLOCK_SIZE), -(-columns // BLOCK_SIZE)
        if scale.shape != grid:
            raise ValueError(f"the scales of {name} must have shape {grid}, but have {tuple(scale.shape)}")
        strides = scale.stride()
        if written and _overlaps(*grid, *strides):
            raise ValueError(f"the scales of {name} are written, so must not overlap, but their strides are {strides}")
        return (*fields, known[0], TILE if tiles else SQUARE, address, *strides)

    def target(self, matrix: QTensor, name: str, squares: bool = False, transposed: bool = False) -> Fields:
        """A matrix that values are rounded into."""
        fields = self.matrix(matrix, name, written=True, transposed=transposed)
        if fields[BLOCK] == UNSCALED:
            if fields[FORMAT] >= E4M3:
                raise ValueError(f"{name} is {matrix.format.name}, which cannot be written without scales")
        elif fields[FORMAT] <= BF16:
            raise ValueError(f"{name} is {matrix.format.name}, which is never written with scales")
        elif fields[BLOCK] == SQUARE and not squares:
            raise ValueError(f"{name} cannot be in {Block.SQUARE.value} blocks")
        return fields


Record = tuple[object, ...]
_PLAIN = MappingProxyType({torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16})
_MOST = 2**31 - 1  # rows and columns are counted in 32 bits where they are divided; addresses never are


def _plain_format(tensor: torch.Tensor, name: str) -> int:
    if tensor.dtype not in _PLAIN:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, but is {tensor.dtype}")
    return _PLAIN[tensor.dtype]


def dropout_fields(dropout: Dropout | None) -> Record:
    if dropout is None:
        return ()
    if not 0 <= dropout.probability <= 1:
        raise ValueError(f"a dropout probability lies between 0 and 1, not at {dropout.probability}")
    return noise_fields(dropout.noise), dropout.threshold, dropout.gain


class ProducerOperands(Operands):
    """The operands of a fused producer. Each method gives no fields for an operand that is None."""

    __slots__ = ()

    def resize(self, rows: int, columns: int) -> None:
        """Set the shape of the matrices that are checked from now on."""
        if max(rows, columns) > _MOST:
            raise ValueError(f"a producer takes up to {_MOST} rows and as many columns, not {rows} x {columns}")
        self.rows, self.columns = rows, columns

    def plain(self, tensor: torch.Tensor | None, name: str, written: bool = False) -> Fields:
        if tensor is None:
            return ()
        fmt = _plain_format(tensor, name)
        return (*self.data(tensor, name, self.rows, self.columns, tensor.itemsize, written), fmt, UNSCALED, 0, 0, 0)

    def vector(self, vector: torch.Tensor | None, name: str, part: int = 0, parts: int = 1) -> Fields:
        """One of the equal `parts` of a vector, as a matrix whose rows all lie in one place."""
        if vector is None:
            return ()
        fmt = _plain_format(vector, name)
        if vector.shape != (parts * self.columns,) or not vector.is_contiguous():
            raise ValueError(f"{name} must be {parts * self.columns} adjacent values, but is {tuple(vector.shape)}")
        address = self.address(vector, name, vector.itemsize) + part * self.columns * vector.itemsize
        return address, self.rows, self.columns, 0, fmt, UNSCALED, 0, 0, 0

    def table(self, table: torch.Tensor | None, name: str, *shape: int) -> int:
        """The address of a dense FP32 tensor of this shape."""
        if table is None:
            return 0
        if table.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, but has {tuple(table.shape)}")
        return self.floats(table, name, table.numel())

    def scalar(self, value: torch.Tensor | None, name: str) -> int:
        return 0 if value is None else self.floats(value, name, 1)

    def result(self, matrix: QTensor | None, name: str, transposed: bool = False) -> Fields:
        return () if matrix is None else self.target(matrix, name, squares=transposed, transposed=transposed)

    def saved(self, matrix: QTensor | None, name: str) -> Fields:
        if matrix is not None and (matrix.data.dtype is not torch.float8_e4m3fn or matrix.block is not Block.TILE):
            raise ValueError(f"{name} must be e4m3 in {Block.TILE.value} blocks")
        return self.result(matrix, name)

    def guard(self, guard: torch.Tensor | None, bound: torch.Tensor | None, *outputs: QTensor | None) -> int:
        if guard is None:
            return 0
        kinds = {(m.data.dtype, m.scale is not None and m.block is Block.TENSOR) for m in outputs if m is not None}
        if bound is None or len(kinds) != 1 or not kinds.pop()[1]:
            raise ValueError("a guard needs a bound, and outputs of one format under whole-tensor scales")
        return self.floats(guard, "guard", 3)

    def outputs(self, out: Outputs) -> Record:
        return (
            self.rows,
            self.columns,
            self.result(out.target, "target"),
            self.result(out.transposed, "transposed", transposed=True),
            self.scalar(out.amax, "amax"),
            self.scalar(out.bound, "bound"),
            self.table(out.sums, "sums", -(-self.rows // BLOCK_SIZE), self.columns),
            self.guard(out.guard, out.bound, out.target, out.transposed),
        )

    def norm(self, norm: Norm | None) -> Record:
        if norm is None:
            return ()
        vectors = self.vector(norm.gain, "gain"), self.vector(norm.bias, "the norm's bias")
        statistics = self.table(norm.statistics, "statistics", self.rows, 2)
        return (*vectors, float(norm.offset), float(norm.eps), int(norm.centred), statistics)

    def _heads(self, heads: torch.Tensor | None, name: str, like: torch.Tensor, count: int, written: bool) -> Fields:
        if heads is None:
            return ()
        shape, strides = (*like.shape[:2], count, like.shape[3]), heads.stride()
        if heads.shape != shape or heads.dtype is not like.dtype:
            raise ValueError(f"{name} must be {like.dtype} {shape}, but are {heads.dtype} {tuple(heads.shape)}")
        if strides[3] != 1 and shape[3] > 1:
            raise ValueError(f"{name} must have unit stride along the channels, but their strides are {strides}")
        if written and any(size > 1 and stride < shape[3] for size, stride in zip(shape, strides[:3], strict=False)):
            raise ValueError(f"{name} are written, so must not overlap, but their strides are {strides}")
        size = heads.itemsize
        return self.address(heads, name, size), *(size * s for s in strides[:3]), _plain_format(heads, name)

    def _angles(self, table: torch.Tensor | None, name: str, positions: int, half: int) -> Fields:
        if table is None:
            return ()
        if table.dim() != 2 or table.shape[0] < positions:
            raise ValueError(f"{name} must have a row for each of {positions} positions, but is {tuple(table.shape)}")
        return self.table(table, name, table.shape[0], half), positions, half, 4 * half, FP32, UNSCALED, 0, 0, 0

    def rotation(self, rotation: Rotation, written: bool) -> Record:
        """The fields of RoPE's operands. It also sets the call's shape to that of the packed matrix."""
        queries = rotation.queries
        keys = rotation.keys
        cos = rotation.cos
        sin = rotation.sin
        positions, batch, heads, channels = queries.shape
        groups = keys.shape[2] if keys.dim() == 4 else 0
        half = 0 if cos is None else cos.shape[-1]
        if not groups or heads % groups:
            raise ValueError(f"keys of shape {tuple(keys.shape)} do not divide {heads} heads into groups")
        if (cos is None) != (sin is None) or 2 * half > channels:
            raise ValueError(f"there must be two tables or none, of up to {channels // 2} columns")
        self.resize(positions * batch, (heads + 2 * groups) * channels)
        return (
            self._heads(queries, "queries", queries, heads, written),
            self._heads(keys, "keys", queries, groups, written),
            self._heads(rotation.values, "values", queries, groups, written),
            self._angles(cos, "cos", positions, half),
            self._angles(sin, "sin", positions, half),
            *(batch, heads // groups, channels, half),
        )

    def queries_alone(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Record:
        """`rotation` for one group whose packed row ends before its key, so that every head turns."""
        queries, _, _, *rest = self.rotation(Rotation(heads, heads[:, :, :1], None, cos, sin), written=True)
        self.resize(self.rows, heads.shape[2] * heads.shape[3])
        return queries, (), (), *rest
