"""Megatron's token files, written and checked without importing torch.

PREFIX.bin holds the tokens of every sequence, back to back. PREFIX.idx, little-endian, holds:

    magic (9 bytes) | version u64 | token type u8 | sequences u64 | document boundaries u64
    length of each sequence, i32 | its byte offset in the .bin, i64 | first sequence of each document, then the end, i64
"""

import hashlib
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from megatron.fp8lm.data.atomic_file import AtomicFile
from megatron.fp8lm.errors import UserError

_MAGIC = b"MMIDIDX\x00\x00"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

# Opening must stay cheap for terabytes on a network file system, so checks and hashes read this much of a file.
_PROBES = 32
_PROBE_BYTES = 16384


def token_dtype(vocab_size: int) -> np.dtype:
    """Two bytes a token where they suffice, with Megatron's threshold."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class TokenFileWriter:
    """Streams documents to PREFIX.bin and PREFIX.idx in constant memory. Neither changes before `commit`."""

    def __init__(self, prefix: str, dtype: np.dtype) -> None:
        self.prefix = prefix
        self.documents = self.empty_documents = self.tokens = 0
        self._dtype = dtype
        with ExitStack() as stack:
            self._bin = stack.enter_context(AtomicFile(Path(prefix + ".bin")))
            self._idx = stack.enter_context(AtomicFile(Path(prefix + ".idx")))
            self._lengths = stack.enter_context(tempfile.TemporaryFile(dir=self._bin.path.parent))
            self._open_files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Append documents, given back to back. As in Megatron, an empty one is a document with no sequence."""
        self._bin.stream.write(tokens.astype(self._dtype, copy=False).tobytes())
        self._lengths.write(lengths.astype("<i4").tobytes())
        self.documents += len(lengths)
        self.empty_documents += int(np.count_nonzero(lengths == 0))
        self.tokens += len(tokens)

    def commit(self) -> None:
        self._write_index(self._idx.stream)
        self._bin.sync()
        self._idx.sync()
        # Two renames are not atomic together. Without its index, an interrupted pair cannot be taken for a whole one.
        self._idx.path.unlink(missing_ok=True)
        self._bin.commit()
        self._idx.commit()

    def _write_index(self, stream: BinaryIO) -> None:
        code = next(code for code, name in _TOKEN_TYPES.items() if self._dtype == name)
        stream.write(_HEADER.pack(_MAGIC, _VERSION, code, self.documents - self.empty_documents, self.documents + 1))
        for lengths in self._length_blocks():
            stream.write(lengths[lengths > 0].astype("<i4").tobytes())
        offset = 0
        for lengths in self._length_blocks():
            sizes = lengths[lengths > 0] * self._dtype.itemsize
            stream.write((offset + np.cumsum(sizes) - sizes).astype("<i8").tobytes())
            offset += int(sizes.sum())
        sequences = 0
        stream.write(struct.pack("<q", 0))
        for lengths in self._length_blocks():
            stream.write((sequences + np.cumsum(lengths > 0)).astype("<i8").tobytes())
            sequences += int(np.count_nonzero(lengths))

    def _length_blocks(self) -> Iterator[np.ndarray]:
        self._lengths.seek(0)
        while block := self._lengths.read(1 << 18):
            yield np.frombuffer(block, "<i4").astype(np.int64)


class Stamp(NamedTuple):
    """Which file a path led to, and what a write to that file would change."""

    identity: tuple[int, int]
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class TokenFiles:
    """A .bin and .idx that were found to be whole and to belong together."""

    prefix: str
    sequences: int
    tokens: int
    dtype: np.dtype
    digest: str  # of the files' sizes and probes
    probed_ids: tuple[int, int]  # the lowest and highest token in the probes
    stamps: tuple[Stamp, ...] = field(default=(), compare=False)  # of the .idx and the .bin

    def index_arrays(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of the bytes of the .idx: sequence lengths, their byte offsets, and each document's first sequence."""
        boundaries = _HEADER.unpack_from(index.data)[-1]
        lengths = np.frombuffer(index, np.int32, self.sequences, _HEADER.size)
        offsets = np.frombuffer(index, np.int64, self.sequences, _HEADER.size + lengths.nbytes)
        return lengths, offsets, np.frombuffer(index, np.int64, boundaries, _HEADER.size + 12 * self.sequences)

    def tokens_before(self, sequence: int) -> int:
        if sequence >= self.sequences:
            return self.tokens
        with open(self.prefix + ".idx", "rb") as index:
            return _read_integer(index, _HEADER.size + 4 * self.sequences + 8 * sequence, 8) // self.dtype.itemsize

    def shows_token(self, token: int) -> bool:
        """Whether it ends the file or the first sequence, or else is in the probes, as in data that was packed."""
        size = self.dtype.itemsize
        with open(self.prefix + ".bin", "rb") as data:
            for end in self.tokens, self.tokens_before(1):
                data.seek(max(0, end - 1) * size)
                if token in np.frombuffer(data.read(size), self.dtype).tolist():
                    return True
            return bool((np.frombuffer(_probe(data, self.tokens * size), self.dtype) == token).any())


def inspect_token_files(prefix: str) -> TokenFiles:
    """Refuse missing, truncated and mismatched files, reading a bounded part of each."""
    try:
        with open(prefix + ".idx", "rb") as index, open(prefix + ".bin", "rb") as data:
            return _inspect(prefix, index, data)
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} does not exist; {_prefix_hint(prefix)}") from error
    except OSError as error:
        raise UserError(f"cannot read {error.filename or prefix}: {error.strerror}") from error


def _inspect(prefix: str, index: BinaryIO, data: BinaryIO) -> TokenFiles:
    stamps = tuple(Stamp.of(os.fstat(stream.fileno())) for stream in (index, data))
    header = index.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise UserError(f"{prefix}.idx is not a Megatron index; make one with fp8lm preprocess")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != _VERSION:
        raise UserError(f"{prefix}.idx has version {version}; this release reads {_VERSION}")
    if code not in _TOKEN_TYPES:
        raise UserError(f"{prefix}.idx describes values of type {code}, which are not token ids")
    dtype = np.dtype(_TOKEN_TYPES[code])

    index_size, data_size = index.seek(0, 2), data.seek(0, 2)
    offsets_at = _HEADER.size + 4 * sequences
    index_end = offsets_at + 8 * sequences + 8 * boundaries
    # A multimodal index ends in one more byte a sequence.
    if index_size not in (index_end, index_end + sequences):
        raise UserError(f"{prefix}.idx is truncated or damaged: it has {index_size:,} bytes, not {index_end:,}")
    if sequences == 0:
        raise UserError(f"{prefix}.idx holds no documents")
    if boundaries == 0 or _read_integer(index, index_end - 8, 8) != sequences:
        raise UserError(f"{prefix}.idx is damaged: its documents do not end at its last sequence")
    last_offset = _read_integer(index, offsets_at + 8 * (sequences - 1), 8)
    data_end = last_offset + _read_integer(index, offsets_at - 4, 4) * dtype.itemsize
    if data_size != data_end or data_size % dtype.itemsize:
        raise UserError(
            f"{prefix}.bin has {data_size:,} bytes but {prefix}.idx describes {data_end:,}: "
            "it is truncated or belongs to another index. Copy or preprocess it again"
        )
    if data_size == 0:
        raise UserError(f"{prefix}.bin holds no tokens")

    probes = _probe(data, data_size)
    digest = hashlib.sha256(f"{index_size} {data_size}".encode() + _probe(index, index_size) + probes).hexdigest()
    ids = np.frombuffer(probes, dtype)
    extremes = int(ids.min()), int(ids.max())
    return TokenFiles(prefix, sequences, data_size // dtype.itemsize, dtype, digest, extremes, stamps)


def _read_integer(stream: BinaryIO, position: int, size: int) -> int:
    stream.seek(position)
    return int.from_bytes(stream.read(size), "little", signed=True)


def _probe(stream: BinaryIO, size: int) -> bytes:
    """A small file whole; of a large one, evenly spaced blocks that start at a token."""
    if size <= _PROBES * _PROBE_BYTES:
        stream.seek(0)
        return stream.read()
    blocks = []
    for probe in range(_PROBES):
        stream.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1) // 8 * 8)
        blocks.append(stream.read(_PROBE_BYTES))
    return b"".join(blocks)


def _prefix_hint(prefix: str) -> str:
    for candidate in (prefix.removesuffix(".bin").removesuffix(".idx"), prefix + "_text_document"):
        if candidate != prefix and Path(candidate + ".idx").is_file():
            return f"did you mean {candidate}?"
    return "a data path is the name that a .bin and an .idx from fp8lm preprocess share, without the suffix"
