"""The one reader of corpora and record files: JSON Lines, a JSON array, Parquet or plain text, in constant memory.

`read_records` cuts files into records. Parsing them is a step of its own, so that worker processes can share it.
"""

import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron.fp8lm.data.input_files import (
    JSON_SUFFIXES,
    MAX_DOCUMENT_CHARACTERS,
    PARQUET_MAGIC,
    Fault,
    Line,
    open_input,
    read_lines,
    too_long,
    without_compression_suffix,
)
from megatron.fp8lm.data.json_arrays import array_items
from megatron.fp8lm.data.json_values import explain_json_error, find_surrogate, parse_json
from megatron.fp8lm.errors import UserError

_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class Inputs:
    paths: tuple[str, ...]
    json_keys: tuple[str, ...] = ("text",)  # the Parquet columns to read; none means all
    input_format: str = "auto"  # or jsonl, text. Parquet is always known by its content
    text_documents: str = "paragraph"  # or line, file


class Record(NamedTuple):
    """A JSON object that is not parsed yet, or a document of plain text."""

    path: str
    line: int
    content: str
    is_json: bool


class JsonRecord(NamedTuple):
    path: str
    line: int  # where it starts
    fields: dict[str, Any]

    def fault(self, reason: str) -> Fault:
        return Fault(self.path, self.line, reason)


def read_records(inputs: Inputs, announce_text: bool = True) -> Iterator[Record | Fault]:
    announce_text = announce_text and inputs.input_format == "auto"
    for path in inputs.paths:
        with open_input(path) as raw:
            is_json, lines = _detect_format(path, raw, inputs)
            if not is_json and len(inputs.json_keys) > 1:
                raise UserError(f"{path} is plain text, which cannot fill several --json-keys")
            if not is_json and announce_text:
                # Anything can be read as text, so a wrong guess would raise no fault.
                print(f"reading {path} as plain text, one document a {inputs.text_documents}", file=sys.stderr)
                announce_text = False
            if not is_json and inputs.text_documents != "line":
                yield from _join_lines(path, lines, split_at_blanks=inputs.text_documents == "paragraph")
                continue
            lines = itertools.filterfalse(_is_blank, lines)
            for line in _json_objects(path, lines) if is_json else lines:
                yield line if isinstance(line, Fault) else Record(path, line.number, line.text, is_json)


def read_json_records(path: str) -> Iterator[JsonRecord | Fault]:
    """Whole objects, parsed. A fault concerns one record."""
    for record in read_records(Inputs((path,), json_keys=(), input_format="jsonl")):
        fields = record if isinstance(record, Fault) else _fields(record, None)
        yield fields if isinstance(fields, Fault) else JsonRecord(path, record.line, fields)


def record_texts(record: Record, keys: Sequence[str]) -> list[str] | Fault:
    """The record's text under each key."""
    if not record.is_json:
        return _not_text(record) or [record.content]
    fields = _fields(record, keys)
    if isinstance(fields, Fault):
        return fields
    for key in keys:
        if key not in fields:
            reason = f"no key {key!r}; the line has {str(list(fields))[:200]} (see --json-keys)"
            return Fault(record.path, record.line, reason)
        if not isinstance(fields[key], str):
            return Fault(record.path, record.line, f"{key!r} must be a string, not {json.dumps(fields[key])[:40]}")
    return [fields[key] for key in keys]


def _fields(record: Record, used: Sequence[str] | None) -> dict[str, Any] | Fault:
    """The parsed object. The `used` fields, or all for None, must hold nothing but characters."""

    def fault(reason: str) -> Fault:
        return Fault(record.path, record.line, reason)

    if undecodable := _not_text(record):
        return undecodable
    if re.match(r"\s*\[", record.content):
        return fault("a JSON array; each line must hold one object (jq -c '.[]' converts the file)")
    try:
        fields = parse_json(record.content)
    except ValueError as error:
        advice = "; each line must hold one whole object" if isinstance(error, json.JSONDecodeError) else ""
        return fault(explain_json_error(error) + advice)
    if not isinstance(fields, dict):
        return fault("not a JSON object; each line must hold one")
    for key in fields if used is None else used:
        if find_surrogate(key) is not None or find_surrogate(fields.get(key)) is not None:
            return fault(f"{key!r} holds half of a surrogate pair, which is not a character")
    return fields


def _not_text(record: Record) -> Fault | None:
    at, what = find_surrogate(record.content), "invalid UTF-8"
    if not record.is_json and (nul := record.content.find("\x00", 0, at)) >= 0:
        at, what = nul, "a NUL byte"
    if at is None:
        return None
    return Fault(
        record.path, record.line + record.content.count("\n", 0, at), f"{what}; convert the file to UTF-8 text"
    )


def _is_blank(line: Line | Fault) -> bool:
    return isinstance(line, Line) and line.text.isspace()


def _detect_format(path: str, raw: io.BufferedReader, inputs: Inputs) -> tuple[bool, Iterator[Line | Fault]]:
    """Whether the file holds JSON objects, and its lines or rows."""
    if raw.peek(len(PARQUET_MAGIC)).startswith(PARQUET_MAGIC) or path.lower().endswith(".parquet"):
        from megatron.fp8lm.data.parquet import read_rows  # pyarrow is slow to import

        return True, read_rows(path, raw, inputs.json_keys or None)
    lines, suffix = read_lines(path, raw), without_compression_suffix(path).suffix.lower()
    if inputs.input_format != "auto":
        return inputs.input_format == "jsonl", lines
    if suffix in JSON_SUFFIXES:
        return True, lines
    if suffix in _TABLE_SUFFIXES:
        raise UserError(f"{path} looks like a table; convert it to JSON Lines, or pass --input-format text")
    blanks = io.StringIO()  # which count only where the whole file is one document
    for line in lines:
        if isinstance(line, Fault) or not _is_blank(line):
            is_json = isinstance(line, Line) and re.match(r'\s*\{\s*"', line.text) is not None
            head = [Line(1, blanks.getvalue()), line] if blanks.tell() else [line]
            return is_json, itertools.chain(head, lines)
        if inputs.text_documents == "file" and blanks.tell() <= MAX_DOCUMENT_CHARACTERS:
            blanks.write(line.text)
    return False, lines


def _json_objects(path: str, lines: Iterator[Line | Fault]) -> Iterator[Line | Fault]:
    """The lines themselves, or the items of the one array that they hold."""
    head = list(itertools.islice(lines, 1))
    is_array = head and isinstance(head[0], Line) and head[0].text.lstrip().startswith("[")
    return array_items(path, itertools.chain(head, lines)) if is_array else itertools.chain(head, lines)


def _join_lines(path: str, lines: Iterable[Line | Fault], *, split_at_blanks: bool) -> Iterator[Record | Fault]:
    for is_separator, run in itertools.groupby(lines, lambda line: split_at_blanks and _is_blank(line)):
        if not is_separator:
            yield _document(path, run)


def _document(path: str, lines: Iterable[Line | Fault]) -> Record | Fault:
    text, first = io.StringIO(), 0
    for line in lines:
        if isinstance(line, Fault):
            return line
        first = first or line.number
        text.write(line.text)
        if text.tell() > MAX_DOCUMENT_CHARACTERS:
            return Fault(path, first, f"{too_long('document')}; choose a smaller unit with --text-documents")
    return Record(path, first, text.getvalue(), is_json=False)
