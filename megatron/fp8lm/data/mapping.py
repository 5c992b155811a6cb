"""Memory maps that keep no file descriptor, and the kernel's limit on their number.

A map keeps its file alive by itself. Before Python 3.13, `mmap.mmap` still holds a descriptor for each one, so a blend
of a few hundred shards would pass the usual limit of 1,024 open files.
"""

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from megatron.fp8lm.errors import UserError

_MAPS_FOR_THE_REST = 10_000  # libraries, CUDA, NCCL, threads' stacks and large allocations
_MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc


class _Map:
    """The owner of a map. Every NumPy view refers to it, so it is unmapped after the last of them."""

    def __init__(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Not at exit, when a loader thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}


def map_file(descriptor: int) -> np.ndarray:
    """The whole file as read-only bytes. They stay valid when the descriptor is closed or the file is deleted."""
    return np.asarray(_Map(descriptor))


def max_map_count() -> int | None:
    limit = Path("/proc/sys/vm/max_map_count")
    return int(limit.read_text()) if limit.exists() else None


def check_map_count(maps: int, shards: int) -> None:
    """Refuse at start-up, since past the limit any allocation can fail, at any step."""
    if (limit := max_map_count()) is not None and maps + _MAPS_FOR_THE_REST > limit:
        raise UserError(
            f"{shards:,} datasets need up to {maps:,} memory maps, and vm.max_map_count is {limit:,}: raise it to "
            f"{maps + _MAPS_FOR_THE_REST:,} with sysctl, or give several files to each `fp8lm preprocess`"
        )
