"""Which kernels serve a device, and why."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch  # before the native module, which then finds PyTorch's OpenMP runtime already loaded

from fp8 import _torch_private as private

NATIVE = "fp8._native"


@dataclass(frozen=True)
class Backend:
    """`launch(name, *fields)` runs a native kernel. It is None where the PyTorch reference serves.

    `has(name)` is false for a kernel that exists for other devices alone.
    """

    description: str
    launch: Callable[..., None] | None = None
    has: Callable[[str], bool] = lambda name: True


def _reference(reason: str) -> Backend:
    return Backend(f"PyTorch reference ({reason})")


def cpu_backend(native: ModuleType) -> Backend:
    """The module's AVX2 kernels, on as many threads as PyTorch uses."""
    if obstacle := native.cpu_obstacle():
        return _reference(obstacle)

    def launch(name: str, *fields: object) -> None:
        getattr(native.cpu, name)(torch.get_num_threads(), *fields)

    description = "native AVX2" if native.threaded else "native AVX2 (one thread: built without OpenMP)"
    return Backend(description, launch, lambda name: hasattr(native.cpu, name))


def cuda_backend(native: ModuleType, index: int) -> Backend:
    """The module's CUDA kernels, on PyTorch's current stream for one GPU."""
    # The module's CUDA runtime launches in the context that PyTorch's has made current on this thread.
    with torch.cuda.device(index):
        if obstacle := native.cuda_obstacle():
            return _reference(obstacle)

    def launch(name: str, *fields: object) -> None:
        with torch.cuda.device(index):
            getattr(native.cuda, name)(private.current_raw_stream(index), *fields)

    return Backend("native CUDA", launch)


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """The fastest backend that can run on a device."""
    try:
        native = importlib.import_module(NATIVE)
    except ModuleNotFoundError:
        return _reference("no native kernels were built: they need a C++ compiler and Python's headers at install time")
    except ImportError as error:
        return _reference(f"the native kernels do not load: {error}")
    if device.type == "cpu":
        return cpu_backend(native)
    if device.type != "cuda":
        return _reference(f"there are no native kernels for {device.type}")
    if not torch.cuda.is_available():
        return _reference(native.cuda_obstacle() or "PyTorch sees no CUDA device")
    return cuda_backend(native, torch.cuda.current_device() if device.index is None else device.index)


def describe(device: torch.device | str) -> str:
    """Which kernels serve a device and, unless they are the fastest kind, what is lacking."""
    return backend_for(torch.device(device)).description
