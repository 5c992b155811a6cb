"""Making a kernel's entry point a `torch.library` operator, `torch.ops.fp8lm.NAME`.

An eager call goes straight to the entry point, or to `replay`, because the dispatcher would double the host's work.
Under a dispatch mode, fake tensors included, or while compiling, the call goes through the dispatcher. It then shows
as one operator, whose schema names every tensor that is read and marks those that are written.

The entry point is its own fake implementation: it checks operands that have no values, and leaves them alone.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, ParamSpec

import torch

from fp8 import _torch_private as private
from fp8.formats import FORMATS, Format
from fp8.kernels.replay import Replayer
from fp8.qtensor import QTensor

NAMESPACE = "fp8lm"
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")

_SCHEMA_TYPES = types.MappingProxyType(
    {torch.Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
)
_P = ParamSpec("_P")


@dataclasses.dataclass(frozen=True)
class _Argument:
    """How one Python value is spread over an operator's arguments."""

    leaves: tuple[tuple[str, str], ...]  # the dotted name and the schema type of each
    flatten: Callable[[Any], list[Any]]
    restore: Callable[[Iterator[Any]], Any]


def _record(name: str, kind: Any) -> _Argument:
    hints = typing.get_type_hints(kind)
    fields = ("data", "scale", "block") if kind is QTensor else [field.name for field in dataclasses.fields(kind)]
    parts = [(field, _argument(f"{name}.{field}", hints[field])) for field in fields]
    return _Argument(
        tuple(leaf for _, part in parts for leaf in part.leaves),
        lambda value: [leaf for field, part in parts for leaf in part.flatten(getattr(value, field))],
        lambda leaves: kind(**{field: part.restore(leaves) for field, part in parts}),
    )


def _optional(inner: _Argument) -> _Argument:
    """An `X | None` argument: None is passed as None in every leaf."""
    count = len(inner.leaves)

    def restore(leaves: Iterator[Any]) -> Any:
        own = [next(leaves) for _ in range(count)]
        return None if all(leaf is None for leaf in own) else inner.restore(iter(own))

    return _Argument(
        tuple((name, kind.removesuffix("?") + "?") for name, kind in inner.leaves),
        lambda value: [None] * count if value is None else inner.flatten(value),
        restore,
    )


def _sequence(inner: _Argument) -> _Argument:
    """One list for each leaf of the items. Tensors that may be None take two: no list that is written may have gaps."""
    gapped = [kind == "Tensor?" for _, kind in inner.leaves]
    leaves = []
    for (name, kind), gaps in zip(inner.leaves, gapped, strict=True):
        leaves += [(name, "Tensor[]"), (f"{name}.given", "bool[]")] if gaps else [(name, f"{kind}[]")]

    def flatten(values: Sequence[Any]) -> list[Any]:
        items = [inner.flatten(value) for value in values]
        lists = []
        for index, gaps in enumerate(gapped):
            column = [item[index] for item in items]
            lists += [[x for x in column if x is not None], [x is not None for x in column]] if gaps else [column]
        return lists

    def restore(lists: Iterator[Any]) -> list[Any]:
        columns = []
        for gaps in gapped:
            values = iter(next(lists))
            columns.append([next(values) if given else None for given in next(lists)] if gaps else list(values))
        return [inner.restore(iter(item)) for item in zip(*columns, strict=True)]

    return _Argument(tuple(leaves), flatten, restore)


def _argument(name: str, hint: Any) -> _Argument:
    origin = typing.get_origin(hint)
    members = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union) and members[1:] == (type(None),):
        return _optional(_argument(name, members[0]))
    if origin is Literal:
        hint = type(members[0])
    if origin is Sequence:
        return _sequence(_argument(name, members[0]))
    if hint in _SCHEMA_TYPES:
        return _Argument(((name, _SCHEMA_TYPES[hint]),), lambda value: [value], next)
    if hint is Format:
        return _Argument(((name, "str"),), lambda value: [value.name], lambda leaves: FORMATS[next(leaves)])
    if isinstance(hint, enum.EnumMeta):
        named: Any = hint
        return _Argument(((name, "str"),), lambda value: [value.name], lambda leaves: named[next(leaves)])
    if dataclasses.is_dataclass(hint):
        return _record(name, hint)
    raise TypeError(f"an operator cannot take {name}: {hint}")


def _schema(name: str, leaves: Sequence[tuple[str, str]], writes: Collection[str]) -> str:
    words = []
    unused = set(writes)
    for index, (leaf, kind) in enumerate(leaves):
        named = {path for path in writes if f"{leaf}.".startswith(f"{path}.") and kind.startswith("Tensor")}
        unused -= named
        words.append(f"{kind.replace('Tensor', f'Tensor(a{index}!)') if named else kind} {leaf.replace('.', '_')}")
    if unused:
        raise TypeError(f"{name} has no tensors called {', '.join(sorted(unused))}")
    return f"{name}({', '.join(words)}) -> ()"


def _records(hint: Any) -> set[type]:
    """The dataclasses in an annotation, at any depth."""
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return {hint}.union(*map(_records, typing.get_type_hints(hint).values()))
    return set().union(*map(_records, typing.get_args(hint)))


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode is watching the operators that run."""
    return torch.compiler.is_compiling() or bool(private.dispatch_stack_length())


def operator(*writes: str, replayed: bool = False) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Register an entry point that returns nothing and writes to the named arguments, or fields as in "out.amax".

    Its annotations give the schema. They may be tensors, QTensors, numbers, strings, dtypes, formats, enums, literals,
    and dataclasses and sequences of those, and `X | None`. A QTensor arrives without its `shape`.

    An entry point that does nothing but check its operands and launch one kernel can be `replayed`.
    """

    def register(function: Callable[_P, None]) -> Callable[_P, None]:
        name = function.__name__
        hints = typing.get_type_hints(function)
        parameters = inspect.signature(function)
        arguments = [(key, p.default, _argument(key, hints[key])) for key, p in parameters.parameters.items()]
        leaves = [leaf for _, _, argument in arguments for leaf in argument.leaves]
        entry: Callable[..., None] = function

        def implementation(*flat: Any) -> None:
            values = iter(flat)
            entry(**{key: argument.restore(values) for key, _, argument in arguments})

        LIBRARY.define(_schema(name, leaves, writes))
        LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # kernels write storage, as eager calls do
        torch.library.register_fake(f"{NAMESPACE}::{name}", implementation, lib=LIBRARY)
        overload = getattr(getattr(torch.ops, NAMESPACE), name).default

        replay = Replayer(function, set().union(*map(_records, hints.values()))) if replayed else None

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
            if not (torch.compiler.is_compiling() or private.dispatch_stack_length()):  # `is_traced`, a call less
                return function(*args, **kwargs) if kwargs or replay is None else replay(args)
            flat = []
            for index, (key, default, argument) in enumerate(arguments):
                flat += argument.flatten(args[index] if index < len(args) else kwargs.pop(key, default))
            if kwargs or len(args) > len(arguments):
                raise TypeError(f"{name} takes {', '.join(key for key, _, _ in arguments)} and nothing else")
            overload(*flat)

        return call

    return register
