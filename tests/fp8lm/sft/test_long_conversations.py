"""The short cuts for long conversations give what rendering and encoding every prefix gives, for linear work."""

import random
from pathlib import Path
from unittest import mock

import pytest

from megatron.fp8lm.preprocess import train_tokenizer_main
from megatron.fp8lm.sft import boundaries, template
from megatron.fp8lm.sft.conversations import MAX_TURNS, BadRecord, conversation_of
from megatron.fp8lm.sft.template import Example
from megatron.fp8lm.tokenizer.sentence_piece import SentencePieceTokenizer
from tests.fp8lm.published import CHAT

PROSE = Path(random.__file__).read_text()
_FORGETS = (
    "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}{% set ns = namespace(open=false) %}"
    + CHAT.replace(
        "{{ m.content }}", "{% set ns.open = ns.open or m is sameas last %}{{ m.thought if ns.open }}{{ m.content }}"
    )
)
TEMPLATES = {
    "plain": template.PLAIN,
    "unseparated": "{% for m in messages %}{{ m.content }}{% endfor %}",
    "numbered": CHAT.replace("{{ m.role }}", "{{ m.role if m.role == 'assistant' else loop.index }}"),
    "forgets thoughts": _FORGETS,
    "refuses excerpts": "{{ raise_exception('gap') if messages[-1].number != messages | length - 1 }}" + CHAT,
}


def conversation(answers, seed=0):
    lots, turns = random.Random(seed), []
    for number in range(2 * answers + 1):
        role = "system" if not number else "assistant" if number % 2 == 0 else lots.choice(["user", "tool", "tool"])
        start = lots.randrange(len(PROSE) - 200)
        text = lots.choice([PROSE[start : start + lots.randrange(1, 200)] + ".", "e" * 90, " é \n\nx"])
        turn = {"role": "user" if number == 1 else role, "content": text, "number": number, "thought": f"{start}?"}
        turns.append(turn | {"weight": int(role == "assistant" and (number == 2 * answers or lots.random() < 0.8))})
    return conversation_of({"messages": turns})


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A tokenizer whose tokens straddle the edges of answers."""
    model = tmp_path_factory.mktemp("pieces") / "sp.model"
    train_tokenizer_main(["--input", random.__file__, "--vocab-size", "700", "--output", str(model)])
    return SentencePieceTokenizer(model.read_bytes(), "sp.model")


def listed(examples):
    return [(ids.tolist(), learned.tolist()) for ids, learned in examples]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_examples_are_those_of_the_plain_way(pieces, name):
    encoder = template.ChatTemplate(pieces.with_settings(chat_template=TEMPLATES[name]))
    for seed in range(3):
        long = conversation(20, seed)
        with mock.patch.object(template, "_FEW_ANSWERS", 10**9), mock.patch.object(boundaries, "_SHORT", 10**9):
            expected = encoder.examples(long)
        assert listed(encoder.examples(long)) == listed(expected)

        limited = encoder.encode(long, 300)
        assert len(limited.examples) + limited.unmade == len(expected) or name == "refuses excerpts"
        within = [[Example(*(part[:301] for part in e)) for e in found] for found in (limited.examples, expected)]
        assert listed(e for e in within[0] if e.learned.any()) == listed(e for e in within[1] if e.learned.any())


@pytest.mark.parametrize(("name", "length"), [("plain", None), ("numbered", 1000), ("forgets thoughts", 1000)])
def test_ten_times_the_turns_take_about_ten_times_the_work(pieces, name, length):
    encoder, work = template.ChatTemplate(pieces.with_settings(chat_template=TEMPLATES[name])), []
    for answers in (20, 200):
        with (
            mock.patch.object(encoder._renderer, "render", wraps=encoder._renderer.render) as render,
            mock.patch.object(encoder._tokenizer, "encode_verbatim", wraps=pieces.encode_verbatim) as encode,
        ):
            encoder.encode(conversation(answers), length)
        work.append([sum(len(call.args[0]) for call in spy.call_args_list) for spy in (render, encode)])
    assert all(long < 15 * short for short, long in zip(*work, strict=True))


def test_more_turns_than_the_limit_are_refused():
    for record in (
        {"messages": [{}] * (MAX_TURNS + 1)},
        {"instruction": "Q", "output": "A", "history": [["Q", "A"]] * (MAX_TURNS // 2)},
    ):
        with pytest.raises(BadRecord, match="the limit is 20,000"):
            conversation_of(record)
