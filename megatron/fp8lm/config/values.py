"""The kinds of value that a flag takes. Each turns one word into a value, or raises ValueError saying what it wants."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Integer:
    low: int
    high: int = 2**62
    metavar = "N"

    def __call__(self, word: str) -> int:
        try:
            value = int(word)
        except ValueError:
            raise ValueError("give a whole number") from None
        if not self.low <= value <= self.high:
            raise ValueError(f"the least is {self.low}" if value < self.low else f"the most is {self.high}")
        return value


@dataclass(frozen=True)
class Real:
    """A finite number from 0 to `high`."""

    high: float = math.inf
    with_zero: bool = True
    with_high: bool = False
    metavar = "X"

    def __call__(self, word: str) -> float:
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if 0 < value < self.high or (self.with_zero and value == 0) or (self.with_high and value == self.high):
            return value
        lower = "of at least 0" if self.with_zero else "above 0"
        upper = f" and {'at most' if self.with_high else 'below'} {self.high:g}" if self.high < math.inf else ""
        raise ValueError(f"give a finite number {lower}{upper}")


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]
    synonyms: Mapping[str, str] = field(default_factory=dict)
    otherwise: str = ""  # why other values are refused

    @property
    def metavar(self) -> str:
        return "{" + ",".join(self.options) + "}"

    def __call__(self, word: str) -> str:
        value = self.synonyms.get(word, word)
        if value in self.options:
            return value
        advice = f"use {self.options[0]}" if len(self.options) == 1 else f"choose from {', '.join(self.options)}"
        raise ValueError(f"{self.otherwise}; {advice}" if self.otherwise else advice)


@dataclass(frozen=True)
class Text:
    metavar: str
    may_be_empty: bool = False

    def __call__(self, word: str) -> str:
        if not word.strip() and not self.may_be_empty:
            raise ValueError("the value is empty")
        return word


Kind = Integer | Real | Choice | Text
