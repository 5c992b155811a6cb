"""--data-args-path and --per-split-data-args-path: blends that are too long for a command line."""

from __future__ import annotations

import itertools
import json
import os

_MAX_BYTES = 1 << 26
_SPLITS = ("train", "valid", "test")


def read_blend(path: str) -> dict[str, tuple[str, ...]]:
    """The words of --data-path, by that key. Raises ValueError with what is wrong."""
    text = _read(path)
    if not (words := tuple(text.split())):
        raise ValueError("the file names no dataset")
    if (slip := _first_slip(words)) is not None:
        ends = itertools.accumulate(len(line.split()) for line in text.splitlines())
        raise ValueError(f"line {1 + sum(end <= slip[0] for end in ends)} {slip[1]}")
    return {"data_path": words}


def read_blends_per_split(path: str) -> dict[str, tuple[str, ...]]:
    """The words of --train-data-path and its two siblings, by their keys. Raises ValueError with what is wrong."""
    text = _read(path)
    try:
        blends = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the file is not valid JSON ({error})") from None
    if not isinstance(blends, dict) or not blends.get("train"):
        raise ValueError('the file must hold an object with a blend under the key "train"')
    if unknown := [key for key in blends if key not in _SPLITS]:
        raise ValueError(f'the key {unknown[0]!r:.80} is none of "train", "valid" and "test"')
    return {f"{split}_data_path": _words(split, blend) for split, blend in blends.items() if blend is not None}


def _words(split: str, blend: object) -> tuple[str, ...]:
    words = blend.split() if isinstance(blend, str) else blend
    if not isinstance(words, list) or not all(type(word) in (str, int, float) for word in words):
        raise ValueError(f'"{split}" must be a string or a flat list, as in ["0.7", "web", "0.3", "code"]')
    words = tuple(map(str, words))
    if (slip := _first_slip(words)) is not None:
        raise ValueError(f'"{split}" {slip[1]}')
    return words


def _first_slip(words: tuple[str, ...]) -> tuple[int, str] | None:
    """A wrong word's index and what is wrong, so that it can be found among thousands."""
    weighted = any(map(_is_number, words))
    for index, word in enumerate(words):
        if not _can_name_a_file(word):
            return index, f"has {word!a:.200}, which cannot be a file's name here"
        if word.startswith("#"):
            return index, "has a comment, which Megatron's format does not allow"
        if weighted and index % 2 == 0 and not _is_number(word):
            return index, f"has {word!a:.200} in place of a weight: give one before each dataset or before none"
    if weighted and len(words) % 2:
        return len(words) - 1, "ends with a weight that has no dataset after it"
    return None


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _can_name_a_file(word: str) -> bool:
    try:
        return b"\0" not in os.fsencode(word)
    except UnicodeEncodeError:
        return False


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"the file is larger than the limit of {_MAX_BYTES >> 20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"the file cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text") from None
