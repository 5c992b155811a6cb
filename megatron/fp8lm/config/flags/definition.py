"""How a flag is defined: its name, the kind of its values, and its line in --help."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fp8.recipe import choices
from megatron.fp8lm.config.values import Choice, Integer, Kind, Real, Text


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Kind | None  # None is a switch
    help: str = ""
    count: int | Literal["many"] = 1
    sets: tuple[str, object] | None = None  # a switch that is another spelling of (key, value)
    off: tuple[str, ...] = ()  # values that leave one of Megatron's features off

    @property
    def key(self) -> str:
        return self.sets[0] if self.sets else self.name[2:].replace("-", "_")

    def is_off(self, value: object) -> bool:
        return value is None or value is False or any(_same_value(str(value), off) for off in self.off)


def _same_value(word: str, other: str) -> bool:
    try:
        return float(word) == float(other)
    except ValueError:
        return word == other


def listed(text: str, help: str = "") -> tuple[Flag, ...]:
    """Flags whose values are never used, in short.

    `--a` is a switch, `--b=` takes one value and `--c=...` several. `--d=0|none` takes one, and those two are `off`.
    """
    flags = []
    for word in text.split():
        name, takes_values, values = word.partition("=")
        kind = Text("VALUE", may_be_empty=True) if takes_values else None
        if values == "...":
            flags.append(Flag(name, kind, help, count="many"))
        else:
            flags.append(Flag(name, kind, help, off=tuple(values.split("|")) if values else ()))
    return tuple(flags)


def field_choice(config: type, name: str, otherwise: str = "") -> Choice:
    return Choice(typing.get_args(typing.get_type_hints(config)[name]), otherwise=otherwise)


def recipe_choice(name: str) -> Choice:
    options = choices()[name]
    return Choice(options, {"fp8": "e4m3"} if "e4m3" in options else {})


def negation(name: str) -> Flag:
    return Flag(f"--no-{name}", None, f"undo a preset's --{name}", sets=(name.replace("-", "_"), False))


COUNT, SIZE = Integer(0), Integer(1)
AMOUNT, POSITIVE, FRACTION = Real(), Real(with_zero=False), Real(1)
NAME, PATH, DIRECTORY, PREFIXES = Text("NAME"), Text("FILE"), Text("DIR"), Text("[WEIGHT] PREFIX")


@dataclass(frozen=True)
class Command:
    """A subcommand that takes flags of this kind."""

    name: str
    description: str
    groups: Sequence[tuple[str, Sequence[Flag]]]
    trains: bool = False  # whether it also reads the flags of Megatron's other features, to accept those left off

    @property
    def flags(self) -> dict[str, Flag]:
        return {flag.name: flag for _, group in self.groups for flag in group}
