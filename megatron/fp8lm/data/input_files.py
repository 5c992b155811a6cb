"""Users' input files: which ones a flag names, and their lines, decompressed and decoded."""

import codecs
import glob
import gzip
import io
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from megatron.fp8lm.errors import UserError

# A document is tokenised whole, and a tokenizer needs some tens of bytes a character.
MAX_DOCUMENT_CHARACTERS = 1 << 26

CUT_OFF = "the file is cut off here"
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
_CORPUS_SUFFIXES = (*JSON_SUFFIXES, ".parquet", ".txt", "")
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|zst|zstd)$", re.IGNORECASE)
# What lies beside the shards in a download, in Spark's output, or after `fp8lm preprocess`.
_NOT_A_SHARD = re.compile(
    r"[._].*|(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|.*\.(png|jpe?g|crc|bin|idx|npy|model|partial)",
    re.IGNORECASE,
)
_ZSTANDARD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
PARQUET_MAGIC = b"PAR1\x15"
_OTHER_FORMATS = {
    b"\xfd7zXZ\x00": "xz",
    b"BZh91AY&SY": "bzip2",
    b"PK\x03\x04": "zip",
    PARQUET_MAGIC: "compressed Parquet",
    b"ARROW1\x00": "Arrow",
    b"%PDF-": "PDF",
}


class Fault(NamedTuple):
    """A record that cannot be used. The rest of its file still can, unless the reason is `CUT_OFF`."""

    path: str
    line: int  # in Parquet, the row, from 1
    reason: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


class Line(NamedTuple):
    number: int
    text: str


def too_long(unit: str) -> str:
    return f"the {unit} is longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters"


def without_compression_suffix(path: str) -> Path:
    return Path(_COMPRESSION_SUFFIX.sub("", path))


def match_paths(patterns: Iterable[str], flag: str) -> list[str]:
    """The files and folders that these words name. A pattern that matches any file stands for its files alone."""
    paths = []
    for pattern in patterns:
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise UserError(f"{flag} {pattern}: no such file")
        paths += [path for path in matches if not os.path.isdir(path)] or matches
    return paths


def expand_paths(patterns: Iterable[str], flag: str = "--input") -> tuple[str, ...]:
    """Every file that these names, patterns and folders stand for, so that a misspelt one does not fail hours in."""
    paths = []
    for path in match_paths(patterns, flag):
        paths += _shards_in(path, flag) if os.path.isdir(path) else [path]
    for path in paths:
        if not os.access(path, os.R_OK):
            raise UserError(f"{flag} {path} cannot be read")
    return tuple(paths)


def selection_notices(patterns: Iterable[str], paths: Sequence[str]) -> Iterator[str]:
    """What may surprise in the `paths` that `expand_paths` gave: files that come twice, and data left out."""
    counts = Counter(map(os.path.realpath, paths))
    if repeated := [path for path, count in counts.items() if count > 1]:
        yield f"files that are read more than once: {len(repeated):,}, such as {repeated[0]}"
    for folder in filter(os.path.isdir, patterns):
        files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        data = (path for path in files if without_compression_suffix(path).suffix.lower() in (".jsonl", ".parquet"))
        if left := sorted(path for path in data if os.path.realpath(path) not in counts):
            yield f"data files that are passed over for a . or _ in front of a name: {len(left):,}, such as {left[0]}"


def cut_off_notices(faults: Iterable[Fault]) -> list[str]:
    """An unknown number of records is lost with each of these, so none is left unnamed."""
    return [
        f"{fault.path} is cut off: all from line {fault.line:,} on is lost"
        for fault in faults
        if fault.reason == CUT_OFF
    ]


def _shards_in(folder: str, flag: str) -> list[str]:
    """The files at any depth, sorted by path. One of an unknown kind is refused: it may or may not be data."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{flag} {error.filename} cannot be read: {error.strerror}")

    shards, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # a link back, or a second one to the same folder
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "_")))
        shards += [os.path.join(parent, name) for name in names if not _NOT_A_SHARD.fullmatch(name)]
    advice = f"name the files with a pattern, as in '{Path(folder, '**', '*.parquet')}'"
    for path in shards:
        if without_compression_suffix(path).suffix.lower() not in _CORPUS_SUFFIXES:
            raise UserError(f"{flag} {folder} holds {path}, which is not JSON Lines, Parquet or text: {advice}")
    if not shards:
        raise UserError(f"{flag} {folder} is a directory with no JSON Lines, Parquet or text file in it")
    return sorted(shards)


@contextmanager
def open_input(path: str) -> Iterator[io.BufferedReader]:
    """The file's bytes. It may be a pipe, so it is opened only once."""
    try:
        with open(path, "rb") as stream:
            yield stream
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def read_lines(path: str, raw: io.BufferedReader) -> Iterator[Line | Fault]:
    """Lines that all end in a line feed, whatever ended them in the file."""
    number = 1
    try:
        with _as_text(path, _decompressed(raw)) as stream:
            while text := stream.readline(MAX_DOCUMENT_CHARACTERS + 1):
                if len(text) > MAX_DOCUMENT_CHARACTERS:
                    yield Fault(path, number, too_long("line"))
                    while text and not text.endswith("\n"):
                        text = stream.readline(1 << 20)
                else:
                    # Any line can start with a byte-order mark once files have been concatenated.
                    yield Line(number, text.removeprefix("\ufeff").removesuffix("\n") + "\n")
                number += 1
    except (EOFError, UnicodeDecodeError):
        yield Fault(path, number, CUT_OFF)
    except (gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        # Not a fault to skip: a failed checksum puts the lines already read in doubt too.
        kind = "Zstandard" if isinstance(error, zstandard.ZstdError) else "gzip"
        raise UserError(f"{path}:{number}: the {kind} data is damaged ({error})") from error


def _decompressed(raw: io.BufferedReader) -> Any:
    start = raw.peek(4)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    return io.BufferedReader(_ZstandardFrames(raw)) if _ZSTANDARD_MAGIC.match(start) else raw


def _as_text(path: str, stream: Any) -> io.TextIOWrapper:
    start = stream.peek(512)
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{path} is a {name} file; give Parquet, or JSON Lines or text, plain, .gz or .zst")
    if start[257:262] == b"ustar" and b"\x00" in start[:257]:
        raise UserError(f"{path} is a tar archive; unpack it first")
    # Both error handlers turn undecodable bytes into lone surrogates, which are reported with their line.
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return io.TextIOWrapper(stream, "utf-32", "surrogatepass")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, "utf-16", "surrogatepass")
    return io.TextIOWrapper(stream, "utf-8", "surrogateescape")


class _ZstandardFrames(io.RawIOBase):
    """A Zstandard stream that raises EOFError if it is cut off, where the library's own reader just ends."""

    _INPUT_BYTES = 1024  # which expand to 32 MiB at most

    def __init__(self, raw: io.BufferedReader) -> None:
        self._raw = raw
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` needs
        self._frame = self._decompressor.decompressobj()
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            data = (self._frame.eof and self._frame.unused_data) or self._raw.read(self._INPUT_BYTES)
            if not data:
                if self._frame.eof:
                    return 0
                raise EOFError
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._output = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._output))
        buffer[:count] = self._output[:count]
        self._output = self._output[count:]
        return count
