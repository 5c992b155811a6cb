"""Megatron's pickles, read with every class replaced by an inert record, so that nothing is imported or called."""

from __future__ import annotations

import io
import pickle
import zipfile
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

_RECORD_MODULES = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.", "pathlib.")
_RECORD_NAMES = ("torch.serialization._get_layout", "builtins.getattr")  # some Pythons pickle enums through getattr
_STORAGES = MappingProxyType(
    {
        "BFloat16Storage": torch.bfloat16,
        "BoolStorage": torch.bool,
        "ByteStorage": torch.uint8,
        "DoubleStorage": torch.float64,
        "FloatStorage": torch.float32,
        "HalfStorage": torch.float16,
        "IntStorage": torch.int32,
        "LongStorage": torch.int64,
        "ShortStorage": torch.int16,
    }
)
_LARGEST_PICKLE = 1 << 28


class Record:
    """Stands for any class, function or object that a pickle asks for, and keeps only the state that it is given."""

    state: Any = None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __repr__(self) -> str:
        return "an object"

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *arguments: object) -> Record:
        return Record()

    def __setitem__(self, key: object, value: object) -> None:
        """How a pickle fills a mapping."""

    def extend(self, items: object) -> None:
        """How a pickle fills a list."""


class TensorHeader(NamedTuple):
    """A tensor in an archive of `torch.save`, whose values are not read. Offset and strides count elements."""

    entry: str  # the archive's member that holds its storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if full in ("torch.Size", "collections.OrderedDict"):
            return tuple if name == "Size" else dict
        if full in _RECORD_NAMES or full.startswith(_RECORD_MODULES):
            return Record
        raise pickle.UnpicklingError(f"it asks for {full}, which no checkpoint needs")


def load_index(content: bytes) -> dict[str, Any]:
    """The fields of a `.metadata` file. Like the other loaders here, it raises nearly anything on a broken pickle."""
    return _IndexUnpickler(io.BytesIO(content)).load().state


class _ArchiveUnpickler(pickle.Unpickler):
    """Reads what `torch.save` wrote. Tensors become headers, or with `scalars`, numbers if they have one element."""

    def __init__(self, archive: zipfile.ZipFile, *, scalars: bool) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(archive.open(name).read(_LARGEST_PICKLE)))
        self._archive, self._folder, self._scalars = archive, name.removesuffix("data.pkl"), scalars

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        known = {"collections.OrderedDict": dict, "torch._utils._rebuild_tensor_v2": self._tensor}
        return known.get(f"{module}.{name}", Record)

    def persistent_load(self, key: Any) -> Any:
        _, dtype, number, *_ = key
        return f"{self._folder}data/{number}", dtype

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *others: object) -> object:
        header = TensorHeader(storage[0], storage[1], int(offset), tuple(shape), tuple(strides))
        if not isinstance(header.dtype, torch.dtype):
            return Record()
        if not self._scalars or header.shape not in ((), (1,)):
            return header
        with self._archive.open(header.entry) as member:
            member.seek(header.offset * header.dtype.itemsize)
            return torch.frombuffer(bytearray(member.read(header.dtype.itemsize)), dtype=header.dtype).item()


def load_header(archive: zipfile.ZipFile) -> TensorHeader:
    """Of an archive that holds one tensor."""
    header = _ArchiveUnpickler(archive, scalars=False).load()
    if not isinstance(header, TensorHeader):
        raise pickle.UnpicklingError("it is no tensor")
    return header


def load_plain(content: bytes) -> Any:
    """The numbers, strings and containers that `torch.save` wrote. A tensor of one element becomes a number."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _ArchiveUnpickler(archive, scalars=True).load()
