"""Turns to text through a Jinja chat template. A template comes with a model, so it runs in Jinja's sandbox.

An answer is what a turn adds to the prompt that inference would send for it, which needs no marks in the template.
Templates of reasoning models break that rule: they open the reasoning in the prompt, or cut it from a finished turn.
There the reasoning is put back between the prompt and the rest of the answer, where the model would write it.
"""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.sft import template_date
from megatron.fp8lm.sft.conversations import BadRecord, Conversation, Turn
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.tokenizer.hugging_face import NAMED_TOKENS

_REASONING_TAG = re.compile(r"</?((?:\w+:)?(?:think|thinking|thought|reasoning))>")
_REASONING_FIELD = "reasoning_content"
_PLACEHOLDER = "\ue000"  # a private-use character, which no template writes or trims


class Answered(NamedTuple):
    text: str  # the prompt for a turn, followed by that answer
    start: int  # of the answer
    restored: bool = False  # the template writes this answer otherwise once it is finished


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


class Renderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.settings["chat_template"]
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        # Transformers' own marks around answers change no text.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        names = {name: tokenizer.settings[name] for name in NAMED_TOKENS if name in tokenizer.settings}
        names["eos_token"] = tokenizer.spelling(tokenizer.eod)
        functions: dict[str, Any] = {"raise_exception": _refuse}
        if day := tokenizer.settings.get(template_date.SETTING):
            functions["strftime_now"] = lambda pattern: datetime.date.fromisoformat(day).strftime(pattern)
        try:
            self._template = environment.from_string(source, names | functions)
            reserved = {*names, *self._template.globals, "messages", "tools", "add_generation_prompt"}
            self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source)) - reserved
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError):  # of Jinja's parser, and of Python's on what it compiles to
            raise UserError("the chat template is nested too deeply") from None
        self.looked_up: set[str] = set()  # fields of turns
        self.knows_tools = "tool_calls" in source and re.search(r"\btools\b", source) is not None
        tag = _REASONING_TAG.search(source)
        self.reasoning_tags = (f"<{tag[1]}>", f"</{tag[1]}>") if tag else ()
        used = (names["eos_token"], names.get("bos_token"))
        markers = (token for token in tokenizer.special_tokens() if token in source or token in used)
        self.markers = [token for token in markers if token not in self.reasoning_tags]  # they start or end a turn

    def render(self, turns: Sequence[Turn], conversation: Conversation, *, asking: bool) -> str:
        """Some turns, with the tools and the variables of `conversation`."""

        def wrapped(functions: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
            return [{"type": "function", "function": function} for function in functions]

        messages = []
        for turn in turns:
            message: dict[str, Any] = {"role": turn.role, "content": turn.content}
            message = _Message({**message, **turn.extra}, self.looked_up) if turn.extra else message
            messages.append(message)
            if turn.calls:
                message["tool_calls"] = wrapped(turn.calls)
                for call, name in zip(message["tool_calls"], turn.ids, strict=False):
                    call["id"] = name
            elif turn.role == "tool" and turn.ids:
                message["tool_call_id"] = turn.ids[0]
        variables = {name: value for name, value in conversation.variables.items() if name in self.variables}
        tools = wrapped(conversation.tools) or None
        try:
            return self._template.render(variables, messages=messages, tools=tools, add_generation_prompt=asking)
        except Exception as error:  # a template's expressions raise whatever Python does
            raise BadRecord(f"the chat template refuses it: {error}") from None

    def answered(self, turns: Sequence[Turn], conversation: Conversation) -> Answered:
        """The prompt for the last turn, followed by that answer."""
        prompt = self.render(turns[:-1], conversation, asking=True)
        text = self.render(turns, conversation, asking=False).rstrip()
        start = len(prompt if text.startswith(prompt) else prompt.rstrip(" "))
        continues = text.startswith(prompt[:start]) and 0 < start < len(text)
        if self.reasoning_tags:
            closing = self.reasoning_tags[1]
            is_cut = closing in turns[-1].content and closing not in text[start:]
            if (is_cut or not continues) and (answer := self._with_reasoning(turns, conversation, prompt)):
                return Answered(prompt + answer, len(prompt), restored=True)
        if continues:
            return Answered(text, start)
        if turns[0].role != "system" or len(turns) < 3:
            raise BadRecord("the chat template's text for an answer does not continue the prompt for that answer")
        # Some templates, such as Mistral's third, write the system message only into a question that has no answer yet.
        text, start, restored = self.answered(turns[1:], conversation)
        return Answered(prompt + text[start:], len(prompt), restored)

    def _with_reasoning(self, turns: Sequence[Turn], conversation: Conversation, prompt: str) -> str | None:
        """What the model should write after `prompt`; None unless reasoning tags alone set that apart from a turn."""
        assert self.reasoning_tags
        opening, closing = self.reasoning_tags
        *earlier, turn = turns
        bare = self.render((*earlier, Turn("assistant", _PLACEHOLDER)), conversation, asking=False)
        head = bare.rpartition(_PLACEHOLDER)[0]
        in_prompt = prompt[len(head) :]
        if not head or not prompt.startswith(head) or in_prompt.replace(opening, "").replace(closing, "").strip():
            return None
        thought, closed, rest = turn.content.rpartition(closing)
        if closing in in_prompt and closed:
            raise BadRecord("the answer holds reasoning, and the chat template's prompt has closed the reasoning")
        finished = self.render((*earlier, replace(turn, content=rest.lstrip())), conversation, asking=False)
        if not finished.startswith(head):
            return None
        visible = finished[len(head) :].rstrip()
        if closing in in_prompt or not (closed or opening in in_prompt):
            return visible
        if not closed:  # the model must still close what the prompt has opened
            self.looked_up.add(_REASONING_FIELD)
            reasoning = turn.extra.get(_REASONING_FIELD)
            return f"{reasoning.strip() if isinstance(reasoning, str) else ''}\n{closing}\n\n{visible}"
        if opening in in_prompt and thought.lstrip().startswith(opening):
            thought = thought.lstrip().removeprefix(opening).removeprefix(in_prompt.partition(opening)[2])
        return thought + closing + rest.removesuffix(rest.lstrip()) + visible


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
