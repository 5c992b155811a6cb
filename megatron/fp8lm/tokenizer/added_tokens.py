"""Tokens that the files beside a tokenizer.json declare, added to it as Transformers adds them when it loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from megatron.fp8lm.errors import UserError

_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MOST_NAMED = 5

Token = dict[str, Any]  # an entry of a definition's "added_tokens", which may lack its id and options


def declared_tokens(
    configuration: Mapping[str, Any], added_file: Mapping[str, Any], named: Iterable[str], origin: str
) -> list[Token]:
    """From tokenizer_config.json and added_tokens.json, in the order in which they get ids."""
    end = _tokens([configuration.get("eos_token")])
    special = [*_tokens(configuration.get(name) for name in named), *extra_special_tokens(configuration)]
    try:
        if "added_tokens_decoder" in configuration:
            decoder = configuration["added_tokens_decoder"] or {}
            numbered = [{**_tokens([token])[0], "id": int(number)} for number, token in decoder.items()]
        else:
            spelt = {token["content"] for token in (*end, *special)}
            numbered = [
                {"content": text, "id": int(number), "defaults": {"special": text in spelt}}
                for text, number in added_file.items()
            ]
    except (AttributeError, IndexError, TypeError, ValueError, OverflowError):
        raise UserError(
            f"the added tokens that are declared beside {origin} are malformed: added_tokens_decoder must map ids to "
            "tokens, and added_tokens.json tokens to ids"
        ) from None
    # An end token that has no id anywhere is a mistake, which is reported where the token is looked up.
    by_name = [*({**token, "must_exist": True} for token in end), *special]
    return [
        *sorted(numbered, key=lambda token: token["id"]),
        *(
            {"content": t["content"], "must_exist": "must_exist" in t, "defaults": t | {"special": True}}
            for t in by_name
        ),
    ]


def extra_special_tokens(configuration: Mapping[str, Any]) -> list[Token]:
    """Under the names of Transformers 4 and 5."""
    groups = (configuration.get(name) for name in ("additional_special_tokens", "extra_special_tokens"))
    lists = (list(group.values()) if isinstance(group, dict) else group for group in groups)
    return [token for group in lists if isinstance(group, list) for token in _tokens(group)]


def _tokens(values: Iterable[object]) -> list[Token]:
    """Each is written as its text, or as an object with options."""
    objects = (value if isinstance(value, dict) else {"content": value} for value in values)
    return [
        {"content": token["content"], **{name: token[name] for name in _OPTIONS if isinstance(token.get(name), bool)}}
        for token in objects
        if isinstance(token.get("content"), str) and token["content"]
    ]


def add_declared(
    definition: dict[str, Any], declared: list[Token], vocabulary: Callable[[], dict[str, int]], embeddings: int | None
) -> tuple[dict[str, Any], list[str]]:
    """The definition with these tokens, and notices. One that has them all already stays as it is."""
    own = definition.get("added_tokens") or []
    if not isinstance(own, list) or len(_tokens(t for t in own if isinstance(t, dict))) != len(own):
        return definition, []  # the library will say what is wrong with it
    added = {token["content"]: token for token in own}
    ids = vocabulary() if any(token["content"] not in added for token in declared) else {}
    following = max(ids.values(), default=-1) + 1
    moved, left_out = [], []
    for token in declared:
        text, options = token["content"], {name: token[name] for name in _OPTIONS if name in token}
        if text in added:
            added[text] = added[text] | options
            continue
        if text not in ids:
            if token.get("must_exist"):
                continue
            if embeddings is not None and following >= embeddings:
                left_out.append(repr(text))
                continue
            ids[text], following = following, following + 1
        if token.get("id", ids[text]) != ids[text]:
            moved.append(f"{text!r} is {ids[text]} and not {token['id']}")
        options = token.get("defaults", {}) | options
        plain = dict.fromkeys(_OPTIONS, False) | {"normalized": not options.get("special", False)}
        added[text] = {"id": ids[text], "content": text, **{name: options.get(name, plain[name]) for name in _OPTIONS}}
    # Gemma 3's text models share a tokenizer whose last token, for images, only the larger models have.
    last: dict[str, Any] = next(reversed(added.values()), {})
    needed = {token["content"] for token in declared if token.get("must_exist")}
    if embeddings and last.get("id") == embeddings and last.get("special") and last["content"] not in needed:
        left_out.append(repr(added.pop(last["content"])["content"]))
    notices = [f"as in Transformers, added tokens are numbered without gaps: {_some(moved)}"] if moved else []
    notices += [f"left out tokens that the model has no embedding for: {_some(left_out)}"] if left_out else []
    tokens = list(added.values())
    return definition if tokens == own else {**definition, "added_tokens": tokens}, notices


def _some(items: list[str]) -> str:
    items = list(dict.fromkeys(items))
    return ", ".join(items[:_MOST_NAMED]) + (f" and {len(items) - _MOST_NAMED:,} more" * (len(items) > _MOST_NAMED))
