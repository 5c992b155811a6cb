"""Sample indices on disk, so that ranks share one memory-mapped copy and a restart does not rebuild them.

megatron-core's own cache is written in place, allows pickles, and is keyed by the data's path, so it outlives the
data it describes. This one is keyed by content, and each file appears whole. Writers of one key write the same bytes,
so jobs may race without a lock.

A file holds a dataset's arrays as .npy records, each padded to 64 bytes, so that it takes one memory map. Version 1,
which is still read, had a file for each array.
"""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from megatron.fp8lm.data.atomic_file import AtomicFile
from megatron.fp8lm.data.mapping import map_file
from megatron.fp8lm.errors import UserError

_VERSION = 2
_ALIGNMENT = 64

Indices = tuple[np.ndarray, ...]


def content_hash(description: object) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def cached_indices(
    directory: Path | None, key: object, names: Sequence[str], build: Callable[[], Indices], *, required: bool
) -> Indices:
    """Load the arrays stored under `key`, or build and store them.

    A directory that cannot be written is an error when it is `required`; otherwise the arrays stay in memory.
    """
    if directory is None:
        return build()
    stem = content_hash(key)[:32]
    path = directory / f"v{_VERSION}-{stem}.indices"
    if loaded := _load([path], len(names)) or _load([directory / f"v1-{stem}-{name}.npy" for name in names], 1):
        return loaded
    built = build()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with AtomicFile(path) as file:
            for array in built:
                file.stream.write(bytes(-file.stream.tell() % _ALIGNMENT))
                np.save(file.stream, np.ascontiguousarray(array), allow_pickle=False)
            file.commit()
    except OSError as error:
        reason = error.strerror or error
        if required:
            raise UserError(f"cannot write to --data-cache-path {directory}: {reason}") from error
        logging.getLogger(__name__).warning(
            f"cannot cache sample indices in {directory} ({reason}), so each process builds its own; "
            "--data-cache-path names another place"
        )
    return _load([path], len(names)) or built


def _load(paths: list[Path], arrays_in_each: int) -> Indices | None:
    """None if any file is missing or damaged."""
    try:
        return tuple(array for path in paths for array in _map_arrays(path, arrays_in_each))
    except (OSError, ValueError, EOFError):
        return None


def _map_arrays(path: Path, count: int) -> list[np.ndarray]:
    """Only headers are parsed, so nothing is ever unpickled."""
    arrays = []
    with open(path, "rb") as file:
        content = map_file(file.fileno())
        for _ in range(count):
            np.lib.format.read_magic(file)
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.kind not in "iu" or fortran_order:
                raise ValueError(f"{path} holds no indices")
            arrays.append(np.frombuffer(content, dtype, math.prod(shape), file.tell()).reshape(shape))
            file.seek(arrays[-1].nbytes + -arrays[-1].nbytes % _ALIGNMENT, 1)
    return arrays
