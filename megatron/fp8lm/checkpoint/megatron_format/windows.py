"""Reads a few rows at a time from Megatron's chunks, any of which may hold gigabytes.

A chunk is an archive of `torch.save`, which stores a tensor's values uncompressed. So once the archive's directory is
read, any run of values is one read of the file. A window is such a run that fills a rectangle of a parameter.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron.fp8lm.checkpoint.manifest import overlap, shifted
from megatron.fp8lm.checkpoint.megatron_format.pickles import TensorHeader, load_header
from megatron.fp8lm.checkpoint.shards import Chunk, DamagedCheckpoint, StoredTensor
from megatron.fp8lm.errors import UserError

_READ_ELEMENTS = 1 << 18
_OPEN_ARCHIVES = 1024
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a member of a zip archive; it ends with two lengths that precede the data


class Rectangle(NamedTuple):
    """Part of a parameter, where a vector is one row."""

    rows: range
    columns: range

    @staticmethod
    def at(offsets: Sequence[int], sizes: Sequence[int]) -> Rectangle:
        (top, left), (height, width) = (0, 0, *offsets)[-2:], (1, 1, *sizes)[-2:]
        return Rectangle(range(top, top + height), range(left, left + width))

    @property
    def elements(self) -> int:
        return len(self.rows) * len(self.columns)


class Window(NamedTuple):
    """The values of `chunk` from number `skip` on fill `area`, row by row."""

    area: Rectangle
    chunk: Chunk
    skip: int = 0


@dataclass(frozen=True)
class WindowedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    windows: list[Window]

    @staticmethod
    def of(tensor: StoredTensor) -> WindowedTensor:
        """A tensor whose chunks are rectangles of it."""
        windows = [Window(Rectangle.at(chunk.offsets, chunk.sizes), chunk) for chunk in tensor.chunks]
        return WindowedTensor(tensor.shape, tensor.dtype, windows)


def flat_windows(shard: Rectangle, chunk: Chunk, first: int) -> Iterator[Window]:
    """The windows of a flat `chunk` whose first value is number `first` of `shard`. It may overhang either end."""
    width = len(shard.columns)
    position, end = max(first, 0), min(first + chunk.sizes[-1], shard.elements)
    while position < end:
        row, column = divmod(position, width)
        height = 1 if column else max(1, (end - position) // width)
        area = Rectangle(shard.rows[row : row + height], shard.columns[column : column + end - position])
        yield Window(area, chunk, position - first)
        position += area.elements


class _Storage(NamedTuple):
    """The values behind a chunk's tensor, as bytes of its file."""

    header: TensorHeader
    start: int
    length: int
    crc32: int


class _FilePart(io.RawIOBase):
    """A chunk as a file of its own, for `zipfile`."""

    def __init__(self, descriptor: int, chunk: Chunk) -> None:
        self._descriptor, self._chunk, self._position = descriptor, chunk, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._chunk.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(0, self._chunk.length - self._position)]
        count = os.preadv(self._descriptor, [target], self._chunk.start + self._position)
        self._position += count
        return count


class WindowReader:
    """Reads any rectangle of any tensor, as `ShardReader` does for our own checkpoints. It keeps no values."""

    def __init__(self, directory: Path, tensors: Mapping[str, WindowedTensor]) -> None:
        self.directory, self.tensors = directory, tensors
        self._storage = functools.lru_cache(_OPEN_ARCHIVES)(self._find_storage)

    def read(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        tensor, (rows, columns) = self.tensors[key], Rectangle.at(offsets, sizes)
        box, filled = torch.empty(len(rows), len(columns), dtype=tensor.dtype, device="cpu"), 0
        for area, chunk, skip in tensor.windows:
            down, across, width = overlap(rows, area.rows), overlap(columns, area.columns), len(area.columns)
            if not down or not across:
                continue
            height = max(1, _READ_ELEMENTS // width)
            for part in (down[top : top + height] for top in range(0, len(down), height)):
                values = self._values(chunk, skip + (part.start - area.rows.start) * width, len(part) * width)
                source = values.view(-1, width)[:, _slice(across, area.columns)]
                box[_slice(part, rows), _slice(across, columns)] = source
            filled += len(down) * len(across)
        if filled != box.numel():
            raise DamagedCheckpoint(f"the chunks of {key} in {self.directory} do not cover it exactly once")
        return box.view(tuple(sizes))

    def verify(self, key: str) -> None:
        self.check_sums(self.chunks([key]))

    def release(self) -> None:
        """There is nothing to drop."""

    def chunks(self, keys: Iterable[str]) -> list[Chunk]:
        """Those that hold these tensors, each once, in the order of their files."""
        chunks = {window.chunk for key in keys for window in self.tensors[key].windows}
        return sorted(chunks, key=lambda chunk: (chunk.file, chunk.start))

    def check_sums(self, chunks: Iterable[Chunk]) -> None:
        """Compare each chunk's values with the CRC-32 in its archive, which `torch.load` ignores."""
        buffer = memoryview(bytearray(4 * _READ_ELEMENTS))
        for chunk in chunks:
            storage, crc32 = self._storage(chunk), 0
            if not storage.crc32:  # torch.save can be told to compute none
                continue
            for done in range(0, storage.length, len(buffer)):
                piece = buffer[: storage.length - done]
                self._fill(piece, chunk, storage.start + done)
                crc32 = zlib.crc32(piece, crc32)
            if crc32 != storage.crc32:
                raise DamagedCheckpoint(f"{self.directory / chunk.file} fails its checksum at byte {storage.start}")

    def _values(self, chunk: Chunk, first: int, count: int) -> torch.Tensor:
        storage = self._storage(chunk)
        header, size = storage.header, storage.header.dtype.itemsize
        contiguous = torch.empty_strided(header.shape, header.strides, device="meta").is_contiguous()
        start, length = ((header.offset + first) * size, count * size) if contiguous else (0, storage.length)
        self._fill(memoryview(content := bytearray(length)), chunk, storage.start + start)
        values = torch.frombuffer(content, dtype=header.dtype)
        if contiguous:
            return values
        return values.as_strided(header.shape, header.strides, header.offset).flatten()[first : first + count]

    def _find_storage(self, chunk: Chunk) -> _Storage:
        path = self.directory / chunk.file
        with self._opened(chunk) as descriptor:
            try:
                with zipfile.ZipFile(_FilePart(descriptor, chunk)) as archive:  # type: ignore[call-overload]
                    header = load_header(archive)
                    member = archive.getinfo(header.entry)
                at = chunk.start + member.header_offset
                start = (
                    at + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(os.pread(descriptor, _LOCAL_HEADER.size, at)))
                )
                last = header.offset + sum((n - 1) * s for n, s in zip(header.shape, header.strides, strict=True))
                is_plain = (
                    member.compress_type == zipfile.ZIP_STORED
                    and math.prod(header.shape) == math.prod(chunk.sizes)
                    and min(header.offset, *header.strides, 0) == 0
                    and (last + 1) * header.dtype.itemsize <= member.file_size <= chunk.start + chunk.length - start
                )
            except (OSError, MemoryError):
                raise
            except Exception:  # the unpickler and the zip reader raise many kinds
                is_plain = False
        if not is_plain:
            raise DamagedCheckpoint(f"{path} holds no plain tensor at byte {chunk.start}")
        return _Storage(header, start, member.file_size, member.CRC)

    def _fill(self, buffer: memoryview, chunk: Chunk, start: int) -> None:
        with self._opened(chunk) as descriptor:
            while buffer:
                if not (count := os.preadv(descriptor, [buffer], start)):
                    raise DamagedCheckpoint(f"{self.directory / chunk.file} is cut short")
                buffer, start = buffer[count:], start + count

    @contextlib.contextmanager
    def _opened(self, chunk: Chunk) -> Iterator[int]:
        """As in `read_bytes`, absent bytes are damage, and any other failure may pass."""
        path = self.directory / chunk.file
        try:
            with open(path, "rb", buffering=0) as file:
                if not 0 <= chunk.start <= chunk.start + chunk.length <= os.fstat(file.fileno()).st_size:
                    raise DamagedCheckpoint(f"{path} is cut short")
                yield file.fileno()
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path} is missing") from None
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from error


def _slice(indices: range, within: range) -> slice:
    local = shifted(indices, -within.start)
    return slice(local.start, local.stop)
