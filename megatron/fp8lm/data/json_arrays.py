"""The items of a file that is one JSON array, as instruction data is often published, without holding it whole."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator

from megatron.fp8lm.data.input_files import MAX_DOCUMENT_CHARACTERS, Fault, Line
from megatron.fp8lm.data.json_values import TooDeep, explain_json_error
from megatron.fp8lm.errors import UserError

_NOT_SPACE = re.compile(r"\S")
_WINDOW = 1 << 16  # characters


def array_items(path: str, lines: Iterable[Line | Fault]) -> Iterator[Line]:
    """Each item's text and first line. Broken syntax is an error, as there is no line to go on from."""
    window = _Window(path, lines)
    more = window.take("[") and window.peek() != "]"
    while more:
        window.peek()
        yield Line(window.line, window.item())
        more = window.take(",")
    if not window.take("]") or window.peek():
        raise UserError(
            f"{path}:{window.line}: the JSON array is cut off here, lacks a comma, or is not the whole file"
        )


class _Window:
    """The part of a file that is being parsed: whole lines, so that it cuts no string and no number."""

    def __init__(self, path: str, lines: Iterable[Line | Fault]) -> None:
        self.path = path
        self.text = ""
        self.at = 0
        self.line = 1  # of the character at `at`
        self._lines = iter(lines)
        self._next_line = 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def grow(self) -> bool:
        """Drop what is parsed and read at least as much again as is left. False at the end of the file."""
        left, more = self.text[self.at :], io.StringIO()
        if len(left) > MAX_DOCUMENT_CHARACTERS:
            limit = f"the limit of {MAX_DOCUMENT_CHARACTERS:,} characters"
            raise UserError(f"{self.path}:{self.line}: the record is longer than {limit}")
        for line in self._lines:
            if isinstance(line, Fault):
                raise UserError(str(line))
            more.write("\n" * (line.number - self._next_line) + line.text)
            self._next_line = line.number + 1
            if more.tell() > min(max(len(left), _WINDOW), MAX_DOCUMENT_CHARACTERS - len(left)):
                break
        if more.tell():
            self.text, self.at = left + more.getvalue(), 0
        return more.tell() > 0

    def peek(self) -> str:
        """The next character that is not white space, and nothing at the end of the file."""
        while (found := _NOT_SPACE.search(self.text, self.at)) is None:
            if not self.grow():
                return ""
        self.advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if taken := self.peek() == character:
            self.at += 1
        return taken

    def item(self) -> str:
        while True:
            try:
                _, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if error.pos < len(self.text) or not self.grow():
                    line = self.line + self.text.count("\n", self.at, min(error.pos, len(self.text) - 1))
                    raise UserError(f"{self.path}:{line}: {explain_json_error(error)}") from None
            except (ValueError, RecursionError) as error:
                reason = TooDeep() if isinstance(error, RecursionError) else explain_json_error(error)
                raise UserError(f"{self.path}:{self.line}: {reason}") from None
            else:
                text = self.text[self.at : end]
                self.advance(end)
                return text
