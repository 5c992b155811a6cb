"""Alpaca, ShareGPT, `messages` and `prompt`/`completion` records, as one kind of conversation."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from megatron.fp8lm.data.json_values import TooDeep, find_surrogate, parse_json

# The fields by which other trainers' data says whether an answer is learnt: those of OpenAI and Mistral, Axolotl,
# ms-swift and slime, and the names that data sets give the same thing. True or 1 is learnt.
_LEARN = ("weight", "train", "training", "loss", "step_loss_mask", "loss_mask", "loss_weight", "trainable")
MARKS = (*_LEARN, "masked", "mask")
MASK_READING = (
    "a turn's 'mask' is taken to switch its loss off when it is true or 0; "
    "if it means otherwise, rename it to 'masked' (true or 1 is off) or 'loss_mask' (false or 0 is off)"
)


def asks_for_loss(mark: str, value: object) -> bool | None:
    """None for a value that is neither yes nor no. `masked` is torchtune's. `mask` is in use in both senses."""
    if value not in (0, 1):
        return None
    return bool(value) != (mark == "masked" or (mark == "mask" and isinstance(value, bool)))


def is_learned(answer: Mapping[str, Any]) -> bool:
    """Raises `ValueError` for marks that cannot be honoured."""
    verdicts = {mark: asks_for_loss(mark, answer[mark]) for mark in MARKS if mark in answer}
    for mark, verdict in verdicts.items():
        if verdict is None:
            raise ValueError(f"{mark!r} must be 0, 1, true or false, not {json.dumps(answer[mark])[:40]}")
    if len(set(verdicts.values())) > 1:
        raise ValueError(f"{' and '.join(map(repr, verdicts))} disagree about whether the answer is learnt")
    return all(verdicts.values())


MAX_TURNS = 20_000
_MESSAGE_KEYS = ("role", "content", "tool_calls")  # which a template gets from us alone
_TEMPLATE_FIELDS = ("documents", "enable_thinking")  # as Transformers and verl hand them to a template
_ROLES = MappingProxyType(
    {
        **dict.fromkeys(("system", "developer"), "system"),
        **dict.fromkeys(("user", "human"), "user"),
        **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "function_call"), "assistant"),
        **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    }
)


class BadRecord(ValueError):
    """Says why a record cannot be used. Whoever catches it knows where the record is."""


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    calls: tuple[dict[str, Any], ...] = ()  # each has a name and arguments
    learned: bool = False
    # Of its calls, or of the call that a tool answers. They stay out of the repr, by which copies are recognised.
    ids: tuple[str, ...] = field(default=(), repr=False)
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)  # other fields, for the template


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)  # for the template
    ignored: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # fields that nothing will read
    has_mask: bool = field(default=False, repr=False, compare=False)  # whether an answer had that ambiguous mark


def conversation_of(fields: dict[str, Any]) -> Conversation:
    """A field that is null counts as absent, as tables write them so. Turns after the last answer teach nothing."""
    fields = {key: value for key, value in fields.items() if value is not None}
    ignored: set[str] = set()
    system = [Turn("system", text)] if (text := _text(fields, "system", "")) else []
    turns, read = _turns_of(fields, ignored)
    if system and turns and turns[0].role == "system" and system.pop().content != turns[0].content:
        raise BadRecord("'system' and the first turn give different system messages")
    while turns and not turns[-1].learned:
        turns.pop()
    if not turns:
        raise BadRecord("there is no answer to learn")
    if turns[0].role == "assistant" and not system:
        raise BadRecord("it starts with an answer, which has no prompt")
    options = _parsed(fields.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")  # TRL's
    if not isinstance(options, dict):
        raise BadRecord("'chat_template_kwargs' must be a JSON object")
    known = ("system", "tools", "chat_template_kwargs", *_TEMPLATE_FIELDS, *read)
    ignored.update(describe("a record", name) for name in _others(fields, *known))
    messages = (turn for key in read if isinstance(fields.get(key), list) for turn in fields[key])
    return Conversation(
        (*system, *turns),
        _objects(fields.get("tools") or [], "'tools'"),
        {name: fields[name] for name in _TEMPLATE_FIELDS if name in fields} | _others(options),
        frozenset(ignored),
        has_mask=any(isinstance(message, dict) and message.get("mask") is not None for message in messages),
    )


def _turns_of(fields: dict[str, Any], ignored: set[str]) -> tuple[list[Turn], tuple[str, ...]]:
    """A record's turns, and the keys that its format reads."""
    for key in ("messages", "conversations"):
        if key in fields:
            return list(_turns(fields[key], key, ignored)), (key,)
    if "instruction" in fields:
        is_dolly = "response" in fields and "output" not in fields
        detail = "context" if is_dolly and "input" not in fields else "input"
        answer = "response" if is_dolly else "output"
        return list(_alpaca(fields, detail, answer)), ("instruction", detail, answer, "history")
    if "prompt" in fields:
        answer = "response" if "response" in fields and "completion" not in fields else "completion"
        return _prompt_and_completion(fields, answer, ignored), ("prompt", answer)
    raise BadRecord(
        f"no key 'messages', 'conversations', 'instruction' or 'prompt'; the record has {str(list(fields))[:200]}"
    )


def describe(holder: str, name: str) -> str:
    """A field, as notices name it."""
    return f"{holder}'s {name[:40]!r}"


def _others(fields: dict[str, Any], *known: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in known and value is not None}


def _check_count(turns: int) -> None:
    if turns > MAX_TURNS:
        raise BadRecord(f"it has {turns:,} turns, and the limit is {MAX_TURNS:,}")


def _alpaca(fields: dict[str, Any], detail_key: str, answer_key: str) -> Iterator[Turn]:
    history = fields.get("history", [])
    pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    if not pairs or not all(isinstance(text, str) for pair in history for text in pair):
        raise BadRecord("'history' must be a list of [question, answer] pairs")
    _check_count(2 * len(history) + 2)
    question = "\n\n".join(filter(str.strip, (_text(fields, "instruction"), _text(fields, detail_key, ""))))
    for asked, answer in (*history, (question, _text(fields, answer_key))):
        if not (asked.strip() and answer.strip()):
            raise BadRecord(f"an {'answer' if asked.strip() else 'instruction'} is empty")
        yield from (Turn("user", asked), Turn("assistant", answer, learned=True))


def _prompt_and_completion(fields: dict[str, Any], answer_key: str, ignored: set[str]) -> list[Turn]:
    """Each is a text or, as TRL also has it, a list of turns. Answers within the prompt are context."""

    def turns_in(key: str, role: str) -> list[Turn]:
        if isinstance(fields.get(key), list):
            return list(_turns(fields[key], key, ignored))
        if not (text := _text(fields, key)).strip():
            raise BadRecord(f"{key!r} is empty")
        return [Turn(role, text, learned=role == "assistant")]

    turns = [replace(turn, learned=False) for turn in turns_in("prompt", "user")] + turns_in(answer_key, "assistant")
    _check_count(len(turns))
    return turns


def _turns(messages: object, key: str, ignored: set[str]) -> Iterator[Turn]:
    if not isinstance(messages, list):
        raise BadRecord(f"{key!r} must be a list of turns")
    _check_count(len(messages))
    for number, message in enumerate(messages, 1):
        try:
            yield _turn(message, ignored)
        except BadRecord as error:
            raise BadRecord(f"turn {number}: {error}") from None


def _turn(message: object, ignored: set[str]) -> Turn:
    """Adds to `ignored` the fields that will not reach the template."""
    if not isinstance(message, dict):
        raise BadRecord("it is not an object")
    message = {key: value for key, value in message.items() if value is not None}
    speaker, said = ("from", "value") if "from" in message else ("role", "content")
    name = _text(message, speaker).lower()
    if name not in _ROLES:
        raise BadRecord(f"the role {name[:40]!r} is none of {', '.join(_ROLES)}")
    if isinstance(parts := message.get(said), list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise BadRecord("only parts of the type 'text' are supported")
        message[said] = "".join(_text(part, "text") for part in parts)
        ignored.update(describe("a text part", key) for part in parts for key in _others(part, "type", "text"))
    calls = message.get("tool_calls") or []
    content = _text(message, said, "" if calls else None)
    role = _ROLES[name]
    has_calls = role == "assistant" and name != "function_call"
    read = {speaker, said, *MARKS, *["tool_calls"] * (has_calls or not calls), *["tool_call_id"] * (role == "tool")}
    ignored.update(describe("a turn", key) for key in _MESSAGE_KEYS if key in message and key not in read)
    extra = _others(message, *read, *_MESSAGE_KEYS)
    if role != "assistant":
        asking = [mark for mark in MARKS if mark in message and asks_for_loss(mark, message[mark]) is not False]
        if "mask" in asking:
            raise BadRecord("'mask' seems to ask for a loss on a prompt: rename it to 'masked' or to 'loss_mask'")
        ignored.update(f"{describe('a prompt turn', mark)} (only answers are learnt)" for mark in asking)
        return Turn(role, content, ids=_ids([message], "tool_call_id"), extra=extra)
    if name == "function_call":
        calls, content = content, ""
    if not (calls or content.strip()):
        raise BadRecord("the answer is empty")
    try:
        learned = is_learned(message)
    except ValueError as error:
        raise BadRecord(str(error)) from None
    functions = tuple(_call(call, ignored) for call in _objects(calls, "a tool call"))
    return Turn("assistant", content, functions, learned, _ids(calls, "id"), extra)


def _ids(holders: object, key: str) -> tuple[str, ...]:
    """All of them, or none."""
    ids = [holder.get(key) for holder in holders] if isinstance(holders, list) else []
    return tuple(ids) if all(isinstance(value, str) for value in ids) else ()


def _call(call: dict[str, Any], ignored: set[str]) -> dict[str, Any]:
    ignored.update(describe("a tool call", key) for key in _others(call, "name", "arguments", "id", "type"))
    arguments = _parsed(call.get("arguments") or {}, "a tool call's 'arguments'")
    if not isinstance(arguments, dict):
        raise BadRecord("a tool call's 'arguments' must be a JSON object")
    return {"name": _text(call, "name"), "arguments": arguments}


def _parsed(value: object, what: str) -> object:
    """Nested JSON is often written as a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_json(value)
    except TooDeep as error:
        raise BadRecord(f"{what} cannot be used: {error}") from None
    except ValueError:
        raise BadRecord(f"{what} is not valid JSON") from None
    if find_surrogate(parsed) is not None:
        raise BadRecord(f"{what} is not valid JSON: it holds half of a surrogate pair")
    return parsed


def _objects(value: object, what: str) -> tuple[dict[str, Any], ...]:
    """One object or a list of them, each without OpenAI's "function" around it."""
    value = _parsed(value, what)
    objects: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise BadRecord(f"{what} must hold JSON objects")
    return tuple(item["function"] if isinstance(item.get("function"), dict) else item for item in objects)


def _text(fields: dict[str, Any], key: str, default: str | None = None) -> str:
    value = fields.get(key, default)
    if value is None:
        raise BadRecord(f"no key {key!r}")
    if not isinstance(value, str):
        raise BadRecord(f"{key!r} must be a string, not {json.dumps(value)[:40]}")
    return value
