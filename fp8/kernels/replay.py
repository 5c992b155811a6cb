"""Checking a kernel's operands once, and launching it again without the checks.

A layer calls each kernel with operands of the same shapes, strides and types in every micro-batch. Only their addresses
and the keys of their noise change. So the first call of each kind is recorded: the entry point runs as usual, but its
addresses and keys are `Variable`s, which turns the fields that it packs into an expression. Later calls evaluate that.

The host still launches every kernel with that call's own key, so no rounding noise is ever repeated.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from operator import attrgetter, or_
from typing import Any, NamedTuple

import torch

from fp8 import _torch_private as private
from fp8.formats import Block
from fp8.kernels import backends
from fp8.kernels.arguments import Noise

MOST_RECORDED = 1024  # kinds of call for each kernel; generation, whose length changes all the time, starts afresh
_TRAITS = attrgetter("__class__", "shape", "dtype", "device")
_ALIGNMENT = 4  # the largest element; other addresses go through the checks


class Variable(int):
    """An integer that prints as the expression for its value in a later call."""

    source: str

    def __new__(cls, value: int, source: str) -> Variable:
        self = super().__new__(cls, value)
        self.source = source
        return self

    def __add__(self, other: int) -> Variable:
        return Variable(int(self) + other, f"({self.source} + {other!r})")

    def __and__(self, other: int) -> Variable:
        return Variable(int(self) & other, f"({self.source} & {other!r})")

    def __repr__(self) -> str:
        return self.source


class Recording:
    """What `Operands` reports while an entry point runs on tensors that carry this as their `recording`."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._places = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.complete = True  # until an address is met that no argument accounts for
        self.launches: list[tuple[backends.Backend, str, tuple[object, ...]]] = []

    def variable_for(self, tensor: torch.Tensor, address: int) -> int:
        """`address`, which is that of an argument or of a view of one."""
        base = private.view_base(tensor)
        argument = tensor if id(tensor) in self._places or base is None else base
        if id(argument) not in self._places:
            self.complete = False
            return address
        start = argument.data_ptr()
        return Variable(start, f"addresses[{self._places[id(argument)]}]") + (address - start)


class _Launch(NamedTuple):
    device: torch.device
    backend: backends.Backend
    name: str
    fields: Callable[[list[int], list[int]], tuple[object, ...]]


class Replayer:
    """Calls an entry point whose only effect is one launch. `records` are the dataclasses among its arguments."""

    def __init__(self, entry: Callable[..., None], records: Collection[type]) -> None:
        self._entry = entry
        self._fields = {kind: attrgetter(*(field.name for field in dataclasses.fields(kind))) for kind in records}
        self._recorded: dict[object, _Launch | None] = {}  # None for a call that cannot be replayed

    def _split(self, args: tuple[Any, ...]) -> tuple[list[torch.Tensor], list[int], list[Any]]:
        """The arguments' tensors, their noise keys, and all else, which says where those stood."""
        tensors: list[torch.Tensor] = []
        keys: list[int] = []
        pending = list(args)
        fields = self._fields
        for index, value in enumerate(pending):
            kind = type(value)
            if value is None or kind is int:
                continue
            if kind is Noise:
                keys += (value.key,)
                pending[index] = value.row, value.column
            elif kind in fields:
                pending[index] = kind
                pending += fields[kind](value)
            elif kind is Block:
                pending[index] = value._value_  # an enum hashes in Python
            elif kind is torch.Tensor or isinstance(value, torch.Tensor):
                tensors += (value,)
                pending[index] = torch.Tensor
        return tensors, keys, pending

    def __call__(self, args: tuple[Any, ...]) -> None:
        tensors, keys, rest = self._split(args)
        try:
            kind = *rest, *map(_TRAITS, tensors), *map(torch.Tensor.stride, tensors)
            launch = self._recorded[kind]
        except KeyError:
            return self._record(kind, args)
        except (TypeError, RuntimeError):  # such as a list or a sparse tensor, which the entry point will name
            launch = None
        if launch is not None:
            if launch.backend is not backends.backend_for(launch.device):
                return self._record(kind, args)
            addresses = list(map(torch.Tensor.data_ptr, tensors))
            if 0 not in addresses and not functools.reduce(or_, addresses) % _ALIGNMENT:
                assert launch.backend.launch is not None
                return launch.backend.launch(launch.name, *launch.fields(addresses, keys))
        self._entry(*args)

    def _record(self, kind: object, args: tuple[Any, ...]) -> None:
        launch = None
        if all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in self._split(args)[0]):
            launch = self._recorded_launch(tuple(map(self._distinct, args)))
        else:
            self._entry(*args)
        if len(self._recorded) == MOST_RECORDED:
            self._recorded.clear()
        self._recorded[kind] = launch

    def _distinct(self, value: Any) -> Any:
        """A copy in which no tensor or key is the same object as another, as two may be in this call and not later."""
        if isinstance(value, torch.Tensor):
            return value.detach()
        if type(value) is Noise:
            return dataclasses.replace(value, key=Variable(value.key, ""))
        if type(value) in self._fields:
            return type(value)(*map(self._distinct, self._fields[type(value)](value)))
        return value

    def _recorded_launch(self, args: tuple[Any, ...]) -> _Launch | None:
        tensors, keys, _ = self._split(args)
        recording = Recording(tensors)
        for tensor in tensors:
            tensor.__dict__["recording"] = recording
        names = [f"keys[{index}]" for index in range(len(keys))]
        for key, name in zip(keys, names, strict=True):
            vars(key)["source"] = name
        self._entry(*args)
        if not recording.complete or len(recording.launches) != 1:
            return None
        backend, name, fields = recording.launches[0]
        source = repr(fields)  # of numbers alone
        # One that is missing went through arithmetic that a `Variable` does not follow, and would be repeated as it is.
        if not all(name in source for name in (*names, *(f"addresses[{index}]" for index in range(len(tensors))))):
            return None
        evaluate = eval(f"lambda addresses, keys: {source}", {"__builtins__": {}, "inf": math.inf, "nan": math.nan})
        return _Launch(tensors[0].device, backend, name, evaluate)
