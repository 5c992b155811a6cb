"""Conversations to tokens through a Jinja chat template, with a mark on each token of an answer.

A template comes with a model, so it runs in Jinja's sandbox. An answer is what a turn adds to the prompt that
inference would send for it, which needs no marks in the template.

Rendering the conversation up to each answer would cost the square of its length. So in a long one each answer is
rendered after only the opening and the answer before it, and the pieces are used if they add up to the whole.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.meta
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.sft.boundaries import tokens_before
from megatron.fp8lm.sft.conversations import BadRecord, Conversation, Turn, describe
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.tokenizer.hugging_face import NAMED_TOKENS, read_template

# For a model that has none: it needs no token that the vocabulary lacks.
PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_SAMPLE = Conversation((Turn("user", "1"), Turn("assistant", "2", learned=True)))
_FEW_ANSWERS = 8  # up to here, rendering all that precedes each answer is the cheaper way


class Example(NamedTuple):
    ids: np.ndarray
    learned: np.ndarray  # whether each token is predicted. The first never is, and the last always


class Encoded(NamedTuple):
    examples: list[Example]
    unmade: int  # further examples, which were not made because their prompts alone are too long
    unwritten: set[str]  # fields that the template was given and made no use of


class _Answer(NamedTuple):
    turn: int
    start: int
    stop: int


class _Text(NamedTuple):
    text: str
    answers: list[_Answer]


class _Piece(NamedTuple):
    """What the turns up to an answer add to the text that ended with the answer before."""

    turn: int
    text: str = ""
    start: int = 0  # of the answer


class _Message(dict[str, Any]):
    """A turn for the template, which notes the fields that are looked up."""

    def __init__(self, fields: dict[str, Any], looked_up: set[str]) -> None:
        super().__init__(fields)
        self._looked_up = looked_up

    def __getitem__(self, name: str) -> Any:
        self._looked_up.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._looked_up.add(name)
        return super().get(name, default)


def with_template(tokenizer: Tokenizer, choice: str | None) -> tuple[Tokenizer, str]:
    """The tokenizer with the template that --chat-template chooses, as checkpoints will carry it, and its name."""
    if choice is None and "chat_template" in tokenizer.settings:
        source, name = tokenizer.settings["chat_template"], "the tokenizer's chat template"
    elif choice in (None, "plain"):
        start = "".join(map(tokenizer.spelling, tokenizer.encode_prompt("")))
        source, name = (f"{{{{ {json.dumps(start)} }}}}" if start else "") + PLAIN, "the plain chat template"
    else:
        source, name = read_template(Path(str(choice))), f"the chat template in {choice}"
    tokenizer = tokenizer.with_settings(chat_template=source)
    generation = tokenizer.settings.get("generation_config", {})
    stops = tokenizer.stop_tokens()
    template = ChatTemplate(tokenizer)
    try:
        template.examples(_SAMPLE)
    except BadRecord as error:
        raise UserError(
            f"{name} fails on one question and its answer: {error}. --chat-template picks another"
        ) from None
    if more := template.closing_tokens() - stops:
        tokenizer = tokenizer.with_settings(generation_config={**generation, "eos_token_id": sorted(stops | more)})
    return tokenizer, name


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, source = tokenizer, tokenizer.settings["chat_template"]
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        # Transformers' own marks around answers change no text.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        names = {name: tokenizer.settings[name] for name in NAMED_TOKENS if name in tokenizer.settings}
        names["eos_token"] = tokenizer.spelling(tokenizer.eod)
        try:
            self._template = environment.from_string(source, {**names, "raise_exception": _refuse})
            reserved = {*names, *self._template.globals, "messages", "tools", "add_generation_prompt"}
            self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source)) - reserved
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError):  # of Jinja's parser, and of Python's on what it compiles to
            raise UserError("the chat template is nested too deeply") from None
        self._looked_up: set[str] = set()
        self._knows_tools = "tool_calls" in source and re.search(r"\btools\b", source) is not None
        used = (names["eos_token"], names.get("bos_token"))
        self._markers = [token for token in tokenizer.special_tokens() if token in source or token in used]

    def prompt(self, conversation: Conversation) -> list[int]:
        """What asks the model for the next answer."""
        return self._tokenizer.encode_verbatim(self._render(conversation.turns, Conversation(()), asking=True))

    def closing_tokens(self) -> set[int]:
        """The special token that ends an answer, if there is one."""
        ids = self._tokenizer.encode_verbatim(self._render(_SAMPLE.turns, _SAMPLE, asking=False).rstrip())
        return set(ids[-1:]) & set(self._tokenizer.special_tokens().values())

    def examples(self, conversation: Conversation) -> list[Example]:
        """One, or more if the template rewrites earlier turns as the conversation grows."""
        return self.encode(conversation).examples

    def encode(self, conversation: Conversation, length: int | None = None) -> Encoded:
        """`examples`, and what is left out of them. Work may stop once a prompt has more than `length` tokens."""
        conversation = conversation if self._knows_tools else _tools_as_text(conversation)
        self._looked_up.clear()
        texts, unmade = self._texts(conversation, length)
        unwritten = self._check_written(conversation, texts)
        return Encoded([self._mark(text) for text in texts], unmade, unwritten)

    def _texts(self, conversation: Conversation, length: int | None) -> tuple[list[_Text], int]:
        turns, texts = conversation.turns, list[_Text]()
        runs = self._runs(conversation)
        # Prompts are counted in tokens each time that they have doubled, and never in a short conversation.
        counted = 0 if length and sum(map(len, runs)) > _FEW_ANSWERS else None
        for number, run in enumerate(runs):
            for at, piece in enumerate(run):
                text, start = self._answered(turns[: piece.turn + 1], conversation)
                answers = texts.pop().answers if texts and text.startswith(texts[-1].text) else []
                answers.append(_Answer(piece.turn, start, len(text)))
                texts.append(_Text(text, answers))
                if length and counted is not None and start > 2 * counted:
                    counted = start
                    if len(self._tokenizer.encode_verbatim(text[:start])) > length + 1:
                        return texts, len(runs) - number - 1
                if at == 0 and (whole := self._joined(texts[-1], run[1:], conversation)):
                    texts[-1] = whole
                    break
        return texts, 0

    def _runs(self, conversation: Conversation) -> list[list[_Piece]]:
        """The learnt answers, in runs within which the template seems only to append."""
        turns = conversation.turns
        learned = [index for index, turn in enumerate(turns) if turn.learned]
        if len(learned) <= _FEW_ANSWERS:
            return [[_Piece(index)] for index in learned]
        opening = tuple(itertools.takewhile(lambda turn: turn.role != "assistant", turns))
        runs = [[_Piece(learned[0])]]
        for previous, index in itertools.pairwise(learned):
            try:
                before = self._render((*opening, turns[previous]), conversation, asking=False).rstrip()
                text, start = self._answered((*opening, *turns[previous : index + 1]), conversation)
            except BadRecord:  # perhaps for the turns that were left out
                runs.append([_Piece(index)])
                continue
            if text.startswith(before):
                runs[-1].append(_Piece(index, text[len(before) :], start - len(before)))
            else:
                runs.append([_Piece(index)])
        return runs

    def _joined(self, first: _Text, pieces: Sequence[_Piece], conversation: Conversation) -> _Text | None:
        """`first` continued by the pieces, if that is what the template makes of all their turns together."""
        if not pieces:
            return None
        answers = [*first.answers]
        for piece in pieces:
            end = answers[-1].stop
            answers.append(_Answer(piece.turn, end + piece.start, end + len(piece.text)))
        text = "".join([first.text, *(piece.text for piece in pieces)])
        whole = self._answered(conversation.turns[: pieces[-1].turn + 1], conversation)
        return _Text(text, answers) if whole == (text, answers[-1].start) else None

    def _check_written(self, conversation: Conversation, texts: list[_Text]) -> set[str]:
        """Refuse a turn that is in none of the texts, and name the other fields that are in none."""
        variables = {name: value for name, value in conversation.variables.items() if name in self._variables}
        unwritten = {describe("a record", name) for name in conversation.variables if name not in variables}
        self._check_markers(_to_json([conversation.tools, variables]))
        for turn, text, start, stop in _places(conversation.turns, texts):
            self._check_markers(turn.content + _to_json(turn.calls))
            if _find(turn.content, text, start, stop) < 0 and all(_find(turn.content, t.text) < 0 for t in texts):
                raise BadRecord(f"the chat template leaves out or alters a turn of the role {turn.role!r}")
            for name, value in turn.extra.items():
                field = describe("a turn", name)
                if name in self._looked_up:
                    self._check_markers(_to_json(value))
                if value in ("", [], {}) or field in unwritten:
                    continue
                if name in self._looked_up:
                    is_written = not isinstance(value, str) or _find(value, text, start, stop) >= 0
                elif is_written := text.find(_to_json({name: value})[1:-1], start, stop) >= 0:  # the turn as JSON
                    self._check_markers(_to_json(value))
                unwritten.update([] if is_written else [field])
        return unwritten

    def _check_markers(self, written: str) -> None:
        if marker := next((marker for marker in self._markers if marker in written), None):
            raise BadRecord(f"the text holds {marker}, which the model would take for the start or end of a turn")

    def _answered(self, turns: Sequence[Turn], conversation: Conversation) -> tuple[str, int]:
        """The prompt for the last turn followed by that answer, and where the answer starts."""
        prompt = self._render(turns[:-1], conversation, asking=True)
        text = self._render(turns, conversation, asking=False).rstrip()
        start = len(prompt if text.startswith(prompt) else prompt.rstrip(" "))
        if text.startswith(prompt[:start]) and 0 < start < len(text):
            return text, start
        if turns[0].role != "system" or len(turns) < 3:
            raise BadRecord("the chat template's text for an answer does not continue the prompt for that answer")
        # Some templates, such as Mistral's third, write the system message only into a question that has no answer yet.
        text, start = self._answered(turns[1:], conversation)
        return prompt + text[start:], len(prompt)

    def _mark(self, written: _Text) -> Example:
        """The text is encoded whole. A token that straddles the start of an answer belongs to the answer."""
        ids = self._tokenizer.encode_verbatim(written.text)
        ends = (end for answer in written.answers for end in (answer.start, answer.stop))
        counts = list(tokens_before(self._tokenizer, written.text, ids, ends))
        learned = np.zeros(len(ids), dtype=bool)
        for start, stop in zip(counts[::2], counts[1::2], strict=True):
            learned[max(1, start) : stop] = True
        if not learned.any():
            raise BadRecord("its answer has no tokens")
        return Example(np.array(ids, dtype=np.int32), learned)

    def _render(self, turns: Sequence[Turn], conversation: Conversation, *, asking: bool) -> str:
        """Some turns, with the tools and the variables of `conversation`."""

        def wrapped(functions: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
            return [{"type": "function", "function": function} for function in functions]

        messages = []
        for turn in turns:
            message: dict[str, Any] = {"role": turn.role, "content": turn.content}
            message = _Message({**message, **turn.extra}, self._looked_up) if turn.extra else message
            messages.append(message)
            if turn.calls:
                message["tool_calls"] = wrapped(turn.calls)
                for call, name in zip(message["tool_calls"], turn.ids, strict=False):
                    call["id"] = name
            elif turn.role == "tool" and turn.ids:
                message["tool_call_id"] = turn.ids[0]
        variables = {name: value for name, value in conversation.variables.items() if name in self._variables}
        tools = wrapped(conversation.tools) or None
        try:
            return self._template.render(variables, messages=messages, tools=tools, add_generation_prompt=asking)
        except Exception as error:  # a template's expressions raise whatever Python does
            raise BadRecord(f"the chat template refuses it: {error}") from None


def _places(turns: Sequence[Turn], texts: Sequence[_Text]) -> Iterator[tuple[Turn, str, int, int]]:
    """Each turn up to the last answer in the texts, the text that first has it, and the stretch to look for it in."""
    done = 0
    for text, answers in texts:
        start = 0
        for answer in answers:
            for turn in turns[done : answer.turn + 1]:
                yield turn, text, start, answer.stop
                if turn.role != "system":  # which some templates move
                    start = max(start, _find(turn.content, text, start, answer.stop))
            done, start = answer.turn + 1, answer.stop


def _tools_as_text(conversation: Conversation) -> Conversation:
    """For a template that has no place for tools: they join the system message, and calls are written as JSON."""
    turns = [
        replace(turn, content="\n".join(filter(None, [turn.content, *map(_to_json, turn.calls)])), calls=())
        for turn in conversation.turns
    ]
    if conversation.tools:
        system = [turns.pop(0).content] if turns[0].role == "system" else []
        turns.insert(0, Turn("system", "\n\n".join([*system, f"Tools: {_to_json(conversation.tools)}"])))
    return replace(conversation, turns=tuple(turns), tools=())


def _find(written: str, text: str, start: int = 0, stop: int | None = None) -> int:
    """Where a template has put `written` in `text`, as it is or as JSON; -1 if nowhere."""
    at = text.find(written.strip(), start, stop)
    return at if at >= 0 else text.find(_to_json(written)[1:-1].strip(), start, stop)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
