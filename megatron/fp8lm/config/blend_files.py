"""--data-args-path and --per-split-data-args-path: blends that are too long for a command line."""

from __future__ import annotations

import json

_MAX_BYTES = 1 << 26
_SPLITS = ("train", "valid", "test")


def read_blend(path: str) -> dict[str, tuple[str, ...]]:
    """The words of --data-path, by that key. Raises ValueError with what is wrong."""
    if not (words := tuple(_read(path).split())):
        raise ValueError("the file names no dataset")
    return {"data_path": words}


def read_blends_per_split(path: str) -> dict[str, tuple[str, ...]]:
    """The words of --train-data-path and its two siblings, by their keys. Raises ValueError with what is wrong."""
    text = _read(path)
    try:
        blends = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the file is not valid JSON ({error})") from None
    if not isinstance(blends, dict) or not blends.get("train") or not blends.keys() <= set(_SPLITS):
        raise ValueError('the file must hold an object with the key "train", and at most "valid" and "test" besides')
    return {f"{split}_data_path": _words(split, blend) for split, blend in blends.items() if blend is not None}


def _words(split: str, blend: object) -> tuple[str, ...]:
    if isinstance(blend, str):
        return tuple(blend.split())
    if isinstance(blend, list) and all(type(word) in (str, int, float) for word in blend):
        return tuple(map(str, blend))
    raise ValueError(f'"{split}" must be a string or a flat list, as in ["0.7", "web", "0.3", "code"]')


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
