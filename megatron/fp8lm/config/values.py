"""The kinds of value that a flag takes. Each turns one word into a value, or raises ValueError saying what it wants."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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


@dataclass(frozen=True)
class Window:
    """The tokens that a query sees on each side of its own. Attention is causal, so the second number is 0."""

    metavar = "LEFT,0"

    def __call__(self, word: str) -> tuple[int, int]:
        left, _, right = (part.strip() for part in word.strip("()[] ").partition(","))
        if not left.isdecimal() or right != "0":
            raise ValueError("give the tokens seen before a query's own and 0 after it, as in 4095,0")
        return int(left), 0


@dataclass(frozen=True)
class LayerPattern:
    """A period in layers, or a mark for each layer as a Python expression over lists: `([1]*3+[0])*2`."""

    metavar = "N|LIST"
    longest = 1 << 16

    def __call__(self, word: str) -> int | tuple[int, ...]:
        if "[" not in word:
            return Integer(1)(word)
        try:
            marks = self._evaluate(ast.parse(word.strip(), mode="eval").body)
        except (SyntaxError, TypeError, ValueError, RecursionError):
            marks = None
        if not isinstance(marks, tuple) or not set(marks) <= {0, 1}:
            raise ValueError("give a number, or a list of 0s and 1s such as ([1]*3+[0])*2")
        return marks

    def _evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.List):
            return tuple(map(self._evaluate, node.elts))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
            left, right = self._evaluate(node.left), self._evaluate(node.right)
            if isinstance(node.op, ast.Add):
                return left + right
            if math.prod(len(side) if isinstance(side, tuple) else side for side in (left, right)) <= self.longest:
                return left * right
        raise ValueError(ast.dump(node))


Kind = Integer | Real | Choice | Text | Window | LayerPattern
