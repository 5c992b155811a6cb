"""The rows of a Parquet file as JSON text, so that they are checked and parsed as JSON Lines are."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

from megatron.fp8lm.data.input_files import MAX_DOCUMENT_CHARACTERS, Fault, Line, too_long
from megatron.fp8lm.errors import UserError, first_line

_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def read_rows(path: str, raw: io.BufferedReader, columns: Sequence[str] | None) -> Iterator[Line | Fault]:
    """Rows numbered from 1, a page at a time. Only `columns` are read, or all of them for None."""
    if not raw.seekable():
        raise UserError(f"{path} is Parquet, whose index is at its end, so it cannot come through a pipe")
    number = 0
    try:
        file = pyarrow.parquet.ParquetFile(
            raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        names = file.schema_arrow.names
        if missing := [name for name in columns or () if name not in names]:
            raise UserError(f"{path} has no column {missing[0]!r}; it has {str(names)[:200]} (see --json-keys)")
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns and list(columns), use_threads=False):
            for row in _rows(batch):
                number += 1
                yield _line(path, number, row)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}:{number + 1}: the Parquet data is damaged or cut off ({first_line(error)})") from error


def _rows(batch: Any) -> list[dict[str, Any] | Exception]:
    """Each row's values, or why Python cannot hold them."""
    try:
        return list(batch.to_pylist(maps_as_pydicts="strict"))
    except (ValueError, KeyError, OverflowError) as error:
        if len(batch) == 1:
            return [error]
        return [row for at in range(len(batch)) for row in _rows(batch.slice(at, 1))]


def _line(path: str, number: int, row: dict[str, Any] | Exception) -> Line | Fault:
    if isinstance(row, Exception):
        return Fault(path, number, "invalid UTF-8" if isinstance(row, UnicodeError) else first_line(row))
    text = json.dumps({name: _as_json(value) for name, value in row.items()}, ensure_ascii=False)
    return Line(number, text) if len(text) <= MAX_DOCUMENT_CHARACTERS else Fault(path, number, too_long("row"))


def _as_json(value: object) -> object:
    """A struct has every field that any row has, so its nulls are dropped: they would be learnt in a tool call."""
    if isinstance(value, dict):
        return {str(name): _as_json(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):  # older writers do not mark their text as UTF-8
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)
