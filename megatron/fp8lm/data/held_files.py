"""Token files held open for a running job, and what happens when they change under it.

A file that is replaced by a rename, as `fp8lm preprocess` does it, lives on in its memory map or descriptor, and the
job goes on with its old data. One that is written in place has lost that data, so the job stops. So it does for a
replaced file that it could not hold: under --no-mmap-bin-files, only so many keep a descriptor.
"""

import bisect
import os
import resource
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from megatron.fp8lm.data.mapping import map_file
from megatron.fp8lm.data.token_files import Stamp, TokenFiles, inspect_token_files
from megatron.fp8lm.errors import UserError

_RESTART = "Write new data under another name, or restore these files, and start the job again"


class OpenFiles:
    """Opens each prefix once, however many splits draw on it."""

    def __init__(self, files: dict[str, TokenFiles], *, mmap_bin_files: bool) -> None:
        self._files = files
        self._mmap_bin_files = mmap_bin_files
        self._opened: dict[str, HeldTokens] = {}
        self._most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4  # sockets and saves need the rest

    def open(self, prefix: str) -> "HeldTokens":
        if prefix not in self._opened:
            try:
                self._opened[prefix] = HeldTokens(self._files[prefix], self._bin_reader(self._files[prefix]))
            except OSError as error:
                advice = "" if error.filename or not self._mmap_bin_files else " (see --no-mmap-bin-files)"
                raise UserError(f"cannot open {error.filename or prefix}: {error.strerror}{advice}") from error
        return self._opened[prefix]

    def _bin_reader(self, files: TokenFiles) -> "BinReader":
        path = files.prefix + ".bin"
        if self._mmap_bin_files:
            return MappedBinReader(path)
        if len(self._opened) < self._most_descriptors:
            return HeldBinReader(path)
        return ReopeningBinReader(path, files.stamps[1])


class HeldTokens:
    """What megatron-core's `GPTDataset` asks of an `IndexedDataset`, which would keep three descriptors open."""

    def __init__(self, files: TokenFiles, reader: "BinReader") -> None:
        self.files = files
        self.path_prefix = files.prefix
        self._reader = reader
        index = _map_path(files.prefix + ".idx")
        self.watch = FileWatch(files)
        self.sequence_lengths, self._offsets, self._document_starts = files.index_arrays(index)

    def __len__(self) -> int:
        return self.files.sequences

    def get(self, sequence: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        dtype = self.files.dtype
        count = int(self.sequence_lengths[sequence]) - offset if length is None else int(length)
        return self._reader.read(dtype.type, count, int(self._offsets[sequence]) + offset * dtype.itemsize)

    def locate(self, sequence: int) -> tuple[int, int]:
        """The document that holds a sequence, from 0, and the tokens of that document that come before it."""
        document = bisect.bisect_right(self._document_starts, sequence) - 1
        return document, int(self.sequence_lengths[self._document_starts[document] : sequence].sum())


def _map_path(path: str) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        return map_file(file.fileno())


class MappedBinReader:
    def __init__(self, path: str) -> None:
        self._bytes = _map_path(path)

    def read(self, dtype: type[np.number], count: int, offset: int) -> np.ndarray:
        return np.frombuffer(self._bytes, dtype, count, offset)


class HeldBinReader:
    """Reads through a descriptor that stays open."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, dtype: type[np.number], count: int, offset: int) -> np.ndarray:
        with _reading(self._path):
            return _read(self._path, self._descriptor, dtype, count, offset)


class ReopeningBinReader:
    """Opens the path for each read, and makes sure that it still leads to the same file."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self._path = path
        self._identity = stamp.identity

    def read(self, dtype: type[np.number], count: int, offset: int) -> np.ndarray:
        with _reading(self._path), open(self._path, "rb", buffering=0) as file:
            if Stamp.of(os.fstat(file.fileno())).identity != self._identity:
                raise UserError(f"{self._path} was replaced while the job was reading it. {_RESTART}")
            return _read(self._path, file.fileno(), dtype, count, offset)


BinReader = MappedBinReader | HeldBinReader | ReopeningBinReader


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # such as NFS's for a file that another machine has replaced
        raise UserError(f"{path} can no longer be read: {error.strerror}") from error


def _read(path: str, descriptor: int, dtype: type[np.number], count: int, offset: int) -> np.ndarray:
    size = int(count) * np.dtype(dtype).itemsize
    parts: list[bytes] = []
    while (missing := size - sum(map(len, parts))) > 0:
        parts.append(os.pread(descriptor, missing, int(offset) + size - missing))
        if not parts[-1]:
            raise UserError(f"{path} was cut short while the job was reading it. {_RESTART}")
    return np.frombuffer(b"".join(parts), dtype)


class FileWatch:
    """Notices writes to a pair of token files. Make it once they are open."""

    def __init__(self, files: TokenFiles) -> None:
        self._files = files
        self._stamps = files.stamps
        for opened, now in zip(self._stamps, self._current(), strict=True):
            if now is None or now.identity != opened.identity:
                raise UserError(f"{files.prefix}.bin or .idx was replaced while the job was opening it: start it again")
        self.check()

    def check(self) -> None:
        """Raise if a file that is open has been written to. A `touch`, as against a purge, changes nothing."""
        pairs = list(zip(self._stamps, self._current(), strict=True))
        held = tuple(now if now is not None and now.identity == old.identity else old for old, now in pairs)
        if held == tuple(old for old, _ in pairs):
            return
        try:
            is_same = inspect_token_files(self._files.prefix).digest == self._files.digest
        except UserError:
            is_same = False
        if not is_same:
            raise UserError(
                f"{self._files.prefix}.bin or .idx was overwritten while the job was reading it. {_RESTART}"
            )
        self._stamps = held

    def _current(self) -> list[Stamp | None]:
        return [_stamp(Path(self._files.prefix + suffix)) for suffix in (".idx", ".bin")]


def _stamp(path: Path) -> Stamp | None:
    try:
        return Stamp.of(path.stat())
    except OSError:
        return None
