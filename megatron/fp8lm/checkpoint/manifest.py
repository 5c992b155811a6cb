"""What describes a checkpoint: JSON and the tokenizer's files, each listed in SHA256SUMS.

Where one tensor-parallel rank's matrix lies in a parameter. Blocks of scales start at that matrix's corner.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fp8.formats import FORMAT_OF_DTYPE, FORMATS
from megatron.fp8lm.checkpoint.shards import Chunk, DamagedCheckpoint, StoredTensor, read_bytes
from megatron.fp8lm.errors import UserError


class Box(NamedTuple):
    """A rectangle of the local matrix, and the global position of its corner."""

    rows: range
    columns: range
    global_row: int
    global_column: int

    @property
    def local(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


@dataclass(frozen=True)
class Placement:
    """A vector is a matrix of one row. Rows in no span pad the vocabulary or an expert, and are not stored."""

    rows: int
    columns: int
    axis: int
    spans: tuple[tuple[int, int, int], ...]  # local start, global start and length, along the axis
    first_column: int = 0  # of a shard of experts, which has some rows and some columns

    @staticmethod
    def whole(shape: tuple[int, ...]) -> Placement:
        rows, columns = (1, *shape)[-2:]
        return Placement(rows, columns, 0, ((0, 0, rows),))

    @staticmethod
    def from_json(values: dict[str, Any]) -> Placement:
        return Placement(**{**values, "spans": tuple(map(tuple, values["spans"]))})

    def boxes(self, rows: range) -> list[Box]:
        """What these local rows hold of the parameter."""
        if self.axis == 1:
            boxes = [Box(rows, range(local, local + n), rows.start, start) for local, start, n in self.spans]
        else:
            kept = [(overlap(rows, range(local, local + n)), start - local) for local, start, n in self.spans]
            boxes = [Box(part, range(self.columns), part.start + shift, self.first_column) for part, shift in kept]
        return [box for box in boxes if box.rows and box.columns]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)


# Format 2 adds int8 weights, whose residual format 1's reader would take for an E4M3 weight's. 3 adds Muon's momentum.
VERSION = 3
RUN_FILE, INDEX_FILE, SUMS_FILE, TOKENIZER_DIRECTORY = "fp8lm.json", "fp8lm_index.json", "SHA256SUMS", "tokenizer"


@dataclass(frozen=True)
class StoredParameter:
    """Each part is the tensor `data_key`, by global position.

    A part with blocks also has the tensor `scale_key`: [row of blocks, tensor-parallel rank, column of blocks].
    """

    shape: tuple[int, ...]
    parts: dict[str, str | None]  # weight, master or a moment: the blocks of its scales, if any
    placements: dict[int, Placement]  # by tensor-parallel rank
    steps: int = 0  # those that the optimizer has applied


def data_key(name: str, part: str) -> str:
    return f"{part}.{name}"


def scale_key(name: str, part: str) -> str:
    return f"{part}_scale.{name}"


def scaling_prefix(rank: int) -> str:
    """Begins the keys of one rank's amax histories and scaling factors."""
    return f"scaling.{rank}."


def merge_parameters(ranks: Iterable[Mapping[str, StoredParameter]]) -> dict[str, StoredParameter]:
    merged: dict[str, StoredParameter] = {}
    for parameters in ranks:
        for name, parameter in parameters.items():
            merged.setdefault(name, parameter).placements.update(parameter.placements)
    return merged


def describe(
    run: Mapping[str, Any],
    parameters: Mapping[str, StoredParameter],
    tensors: Mapping[str, StoredTensor],
    tokenizer_files: Mapping[str, bytes],
) -> dict[str, bytes]:
    """The files that `Manifest` reads, by relative path."""
    index = {
        "parameters": {name: asdict(parameter) for name, parameter in parameters.items()},
        "tensors": {key: [t.shape, FORMAT_OF_DTYPE[t.dtype].name, t.chunks] for key, t in tensors.items()},
    }
    return {
        RUN_FILE: json.dumps({"version": VERSION, **run}, indent=1).encode(),
        INDEX_FILE: json.dumps(index, separators=(",", ":")).encode(),
        **{f"{TOKENIZER_DIRECTORY}/{name}": content for name, content in tokenizer_files.items()},
    }


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write the files and their sums through to the disk."""
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    for name, content in {**files, SUMS_FILE: sums.encode()}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        with open(directory / name, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def has_manifest(directory: Path) -> bool:
    """Whether this project wrote the checkpoint, even if files have been lost since."""
    if any(os.path.exists(directory / name) for name in (RUN_FILE, INDEX_FILE)):
        return True
    with suppress(OSError):
        return f"  {INDEX_FILE}\n".encode() in (directory / SUMS_FILE).read_bytes()
    return False


class Manifest:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        lines = read_bytes(directory / SUMS_FILE).decode(errors="replace").splitlines()
        self._sums = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        self.run: dict[str, Any] = json.loads(self._read(RUN_FILE))
        if (version := self.run["version"]) not in range(1, VERSION + 1):
            raise UserError(f"{directory} has format {version}, and this release reads up to {VERSION}: upgrade")

    def index(self) -> tuple[dict[str, StoredParameter], dict[str, StoredTensor]]:
        index = json.loads(self._read(INDEX_FILE))
        parameters = {name: _parameter(**values) for name, values in index["parameters"].items()}
        tensors = {
            key: StoredTensor(tuple(shape), FORMATS[name].dtype, [Chunk(*chunk) for chunk in chunks])
            for key, (shape, name, chunks) in index["tensors"].items()
        }
        return parameters, tensors

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [Path(path).name for path in self._sums if path.startswith(f"{TOKENIZER_DIRECTORY}/")]
        return {name: self._read(f"{TOKENIZER_DIRECTORY}/{name}") for name in names}

    def _read(self, name: str) -> bytes:
        content = read_bytes(self.directory / name)
        if hashlib.sha256(content).hexdigest() != self._sums.get(name):
            raise DamagedCheckpoint(f"{self.directory / name} does not match its line in {SUMS_FILE}")
        return content


def _parameter(shape: list[int], parts: dict[str, Any], placements: dict[str, Any], steps: int) -> StoredParameter:
    by_rank = {int(rank): Placement.from_json(values) for rank, values in placements.items()}
    return StoredParameter(tuple(shape), parts, by_rank, steps)
