"""Watching a step's operators: the bytes that tensors hold, and what each would ask of a GPU."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8._torch_private import FakeTensor, TorchDispatchMode
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.cost import Demand, Launch, Wait, reference_seconds
from megatron.fp8lm.planning.roofline import demand_of

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, FakeTensor})


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _signature(values: Iterable[Any], scalars: bool) -> tuple[Any, ...]:
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, torch.Tensor)
        else _signature(value, scalars)
        if isinstance(value, list | tuple)
        else (scalars or isinstance(value, str)) and (value, type(value))
        for value in values
    )


class Outcomes:
    """What operators gave for meta tensors of the same shapes. Most of PyTorch's meta kernels are slow Python."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._known: dict[Any, tuple[Callable[[Any], Any], Demand | None]] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, float | None]:
        """The operator's result and its time."""
        result, demand = self.demand(func, args, kwargs)
        return result, reference_seconds([demand], self.cluster) if isinstance(demand, Launch) else None

    def demand(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Demand | None]:
        """The operator's result and its demand."""
        key = None
        if func.namespace in ("aten", "fp8lm") and args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            scalars = func.namespace == "aten"  # ours return nothing, and take a new seed each time
            key = func, _signature(args, scalars), *kwargs, _signature(kwargs.values(), scalars)
            if (known := self._known.get(key)) is not None:
                return known[0](args), known[1]
        result = func(*args, **kwargs)
        taken, made = _tensors([args, list(kwargs.values())]), _tensors([result])
        demand = demand_of(func, args, taken, made, self.cluster.gpu, kwargs)
        if key is not None and (again := _repeater(result, args[0], taken)) is not None:
            self._known[key] = again, demand
        return result, demand


def _repeater(result: Any, first: torch.Tensor, taken: list[torch.Tensor]) -> Callable[[Any], Any] | None:
    """A function from other arguments to the like of `result`, unless that shares their storage."""
    if result is first:
        return lambda args: args[0]
    if isinstance(result, tuple):
        parts: list[Any] = [_repeater(part, first, taken) for part in result]
        return None if None in parts else lambda args: tuple(part(args) for part in parts)
    if not isinstance(result, torch.Tensor):
        return None if isinstance(result, list) else lambda args: result
    if not result.is_meta or any(result.untyped_storage() is tensor.untyped_storage() for tensor in taken):
        return None
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    return lambda args: torch.empty_strided(shape, stride, dtype=dtype, device="meta")


class Recorder(TorchDispatchMode):
    """Counts a storage from the operator that makes it until it dies. With `outcomes` it also lists the demands."""

    def __init__(self, outcomes: Outcomes | None = None) -> None:
        super().__init__()
        self._outcomes = outcomes
        self.live = self.peak = 0
        self.demands: list[Demand] = []
        self.aside_demands: list[Demand] = []
        # Bytes by the stream that allocated them. None is the computation's.
        self.live_by_stream: Counter[object] = Counter()
        self.peak_by_stream: Counter[object] = Counter()
        self._stream: object = None
        self._caught_up = 0  # the number of demands when the host was last no further on than the GPU
        self._storages: dict[int, weakref.ref[Any]] = {}

    @property
    def launches(self) -> int:
        return sum(isinstance(demand, Launch) for demand in self.demands)

    @property
    def seconds(self) -> float:
        """The GPU's time so far, as `reference_seconds` prices it."""
        return 0.0 if self._outcomes is None else reference_seconds(self.demands, self._outcomes.cluster)

    @property
    def aside_seconds(self) -> float:
        return 0.0 if self._outcomes is None else reference_seconds(self.aside_demands, self._outcomes.cluster)

    def begin_pass(self) -> None:
        self._caught_up = len(self.demands)

    def wait(self) -> None:
        """The host reads a value from the GPU."""
        if self._outcomes is not None:
            since_last: Any = tuple(self.demands[self._caught_up :])
            self.demands.append(Wait(since_last))
            self.begin_pass()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Operators in this context run beside the computation, and their demands are kept apart."""
        start = len(self.demands)
        yield
        self.aside_demands += self.demands[start:]
        del self.demands[start:]

    @contextlib.contextmanager
    def on_stream(self, stream: object) -> Iterator[None]:
        outer, self._stream = self._stream, stream
        yield
        self._stream = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _PLAIN.issuperset(types):
            return NotImplemented  # a stored weight or gradient: what it does in turn comes back here
        if func.is_view:
            return func(*args, **(kwargs or {}))
        if self._outcomes is None:
            result, demand = func(*args, **(kwargs or {})), None
        else:
            result, demand = self._outcomes.demand(func, args, kwargs or {})
        for tensor in _tensors([result]):
            self._count(tensor.untyped_storage())
        if demand is not None:
            self.demands.append(demand)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = private.storage_identity(storage)
        if key not in self._storages:
            size, stream = storage.nbytes(), self._stream
            self._storages[key] = weakref.ref(storage, functools.partial(self._release, key, size, stream))
            self.live += size
            self.peak = max(self.peak, self.live)
            self.live_by_stream[stream] += size
            self.peak_by_stream[stream] = max(self.peak_by_stream[stream], self.live_by_stream[stream])

    def _release(self, key: int, size: int, stream: object, _: object) -> None:
        del self._storages[key]
        self.live -= size
        self.live_by_stream[stream] -= size
