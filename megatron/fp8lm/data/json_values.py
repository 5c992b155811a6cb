"""JSON from a user's file, with a limit on nesting.

Python's parser gives up at a depth that depends on the caller's stack, and a value just short of that depth breaks
whatever prints it or walks it later.
"""

import json
import re
from typing import Any

MAX_DEPTH = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"its arrays and objects are nested deeper than the limit of {MAX_DEPTH}")


def parse_json(text: str | bytes) -> Any:
    """Every fault of the text is a `ValueError`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    check_depth(value)
    return value


def check_depth(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        groups = (holder.values() if type(holder) is dict else holder for holder in level)
        if not (level := [item for group in groups for item in group if type(item) in (dict, list)]):
            return
    raise TooDeep


def explain_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid or cut-off JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return str(error) if isinstance(error, TooDeep) else f"invalid JSON ({error})"


def find_surrogate(value: object) -> int | None:
    """The position of a lone surrogate in a string, or in another value's JSON. No tokenizer takes one.

    JSON can spell one, and decoding leaves one for each byte that is not UTF-8.
    """
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    found = None if text.isascii() else _SURROGATE.search(text)
    return None if found is None else found.start()
