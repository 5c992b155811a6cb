"""Conversations to tokens through a chat template, with a mark on each token of an answer.

Rendering the conversation up to each answer would cost the square of its length. So in a long one each answer is
rendered after only the opening and the answer before it, and the pieces are used if they add up to the whole.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.sft.boundaries import tokens_before
from megatron.fp8lm.sft.conversations import BadRecord, Conversation, Turn, describe
from megatron.fp8lm.sft.rendering import Renderer, to_json
from megatron.fp8lm.sft.template_date import TemplateDate
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.tokenizer.hugging_face import read_template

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


def with_template(tokenizer: Tokenizer, choice: str | None, date: TemplateDate | None = None) -> tuple[Tokenizer, str]:
    """The tokenizer with the template that --chat-template chooses, as checkpoints will carry it, and its name."""
    if choice is None and "chat_template" in tokenizer.settings:
        source, name = tokenizer.settings["chat_template"], "the tokenizer's chat template"
    elif choice in (None, "plain"):
        start = "".join(map(tokenizer.spelling, tokenizer.encode_prompt("")))
        source, name = (f"{{{{ {json.dumps(start)} }}}}" if start else "") + PLAIN, "the plain chat template"
    else:
        source, name = read_template(Path(str(choice))), f"the chat template in {choice}"
    tokenizer = (date or TemplateDate()).apply(tokenizer.with_settings(chat_template=source))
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
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer)

    def prompt(self, conversation: Conversation) -> list[int]:
        """What asks the model for the next answer."""
        return self._tokenizer.encode_verbatim(self._renderer.render(conversation.turns, Conversation(()), asking=True))

    def closing_tokens(self) -> set[int]:
        """The special token that ends an answer, if there is one."""
        ids = self._tokenizer.encode_verbatim(self._renderer.render(_SAMPLE.turns, _SAMPLE, asking=False).rstrip())
        return set(ids[-1:]) & set(self._tokenizer.special_tokens().values())

    def examples(self, conversation: Conversation) -> list[Example]:
        """One, or more if the template rewrites earlier turns as the conversation grows."""
        return self.encode(conversation).examples

    def encode(self, conversation: Conversation, length: int | None = None) -> Encoded:
        """`examples`, and what is left out of them. Work may stop once a prompt has more than `length` tokens."""
        conversation = conversation if self._renderer.knows_tools else _tools_as_text(conversation)
        self._renderer.looked_up.clear()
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
                text, start, _ = self._renderer.answered(turns[: piece.turn + 1], conversation)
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
                before = self._renderer.render((*opening, turns[previous]), conversation, asking=False).rstrip()
                since = (*opening, *turns[previous : index + 1])
                text, start, restored = self._renderer.answered(since, conversation)
            except BadRecord:  # perhaps for the turns that were left out
                runs.append([_Piece(index)])
                continue
            if text.startswith(before) and not restored:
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
        whole = self._renderer.answered(conversation.turns[: pieces[-1].turn + 1], conversation)
        return _Text(text, answers) if whole[:2] == (text, answers[-1].start) else None

    def _check_written(self, conversation: Conversation, texts: list[_Text]) -> set[str]:
        """Refuse a turn that is in none of the texts, and name the other fields that are in none."""
        variables = {name: value for name, value in conversation.variables.items() if name in self._renderer.variables}
        unwritten = {describe("a record", name) for name in conversation.variables if name not in variables}
        self._check_markers(to_json([conversation.tools, variables]))
        for turn, text, start, stop in _places(conversation.turns, texts):
            self._check_markers(turn.content + to_json(turn.calls))
            for part in self._parts_to_write(turn):
                if _find(part, text, start, stop) < 0 and all(_find(part, other.text) < 0 for other in texts):
                    raise BadRecord(f"the chat template leaves out or alters a turn of the role {turn.role!r}")
            for name, value in turn.extra.items():
                field = describe("a turn", name)
                if name in self._renderer.looked_up:
                    self._check_markers(to_json(value))
                if value in ("", [], {}) or field in unwritten:
                    continue
                if name in self._renderer.looked_up:
                    is_written = not isinstance(value, str) or _find(value, text, start, stop) >= 0
                elif is_written := text.find(to_json({name: value})[1:-1], start, stop) >= 0:  # the turn as JSON
                    self._check_markers(to_json(value))
                unwritten.update([] if is_written else [field])
        return unwritten

    def _parts_to_write(self, turn: Turn) -> list[str]:
        """A template may move an answer's reasoning tags, and drop the reasoning of one that is only context."""
        if turn.role != "assistant" or not self._renderer.reasoning_tags:
            return [turn.content]
        opening, closing = self._renderer.reasoning_tags
        thought, _, rest = turn.content.rpartition(closing)
        return [thought.lstrip().removeprefix(opening), rest] if turn.learned else [rest]

    def _check_markers(self, written: str) -> None:
        if marker := next((marker for marker in self._renderer.markers if marker in written), None):
            raise BadRecord(f"the text holds {marker}, which the model would take for the start or end of a turn")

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
        replace(turn, content="\n".join(filter(None, [turn.content, *map(to_json, turn.calls)])), calls=())
        for turn in conversation.turns
    ]
    if conversation.tools:
        system = [turns.pop(0).content] if turns[0].role == "system" else []
        turns.insert(0, Turn("system", "\n\n".join([*system, f"Tools: {to_json(conversation.tools)}"])))
    return replace(conversation, turns=tuple(turns), tools=())


def _find(written: str, text: str, start: int = 0, stop: int | None = None) -> int:
    """Where a template has put `written` in `text`, as it is or as JSON; -1 if nowhere."""
    at = text.find(written.strip(), start, stop)
    return at if at >= 0 else text.find(to_json(written)[1:-1].strip(), start, stop)
