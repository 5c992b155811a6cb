"""Whatever a record holds is honoured, reaches the template, or is named."""

import pytest

from megatron.fp8lm.data.records import JsonRecord
from megatron.fp8lm.sft.conversations import BadRecord, conversation_of
from megatron.fp8lm.sft.datasets import UnusedFields
from megatron.fp8lm.sft.template import ChatTemplate
from tests.fp8lm.published import CHAT
from tests.fp8lm.sft.test_conversations import marked

THINKING = CHAT.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.get('mood', '') }}{{ m.content }}")


def chat(question=(), answer=(), **fields):
    """Two rounds, with more fields in the turns of the first."""
    said = [("user", "Q1", question), ("assistant", "A1", answer), ("user", "Q2", ()), ("assistant", "A2", ())]
    return {"messages": [{"role": role, "content": text, **dict(more)} for role, text, more in said], **fields}


@pytest.fixture
def notices(tokenizer):
    def read(*records, template=CHAT):
        unused, encoder = UnusedFields(), ChatTemplate(tokenizer.with_settings(chat_template=template))
        for line, fields in enumerate(records, 1):
            conversation = conversation_of(fields)
            unused.add(JsonRecord("f", line, fields), conversation, encoder.encode(conversation).unwritten)
        return "\n".join(unused.notices())

    return read


def test_fields_that_the_template_writes_are_learnt_and_not_named(tokenizer, notices):
    record = chat(answer={"reasoning_content": "hm. ", "mood": 7}, chat_template_kwargs={"day": "Monday"})
    assert marked(tokenizer, record, "{{ day }}" + THINKING)[0].startswith(
        "Monday<|start|>user\nQ1<|end|>\n<|start|>assistant\n[hm. 7A1<|end|>]"
    )
    assert not notices(record, template="{{ day }}" + THINKING)
    assert not notices(chat(answer={"name": "Bo"}), template=CHAT.replace("m.content", "m | tojson"))


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        (chat(answer={"reasoning_content": "hm"}), CHAT, "a turn's 'reasoning_content'"),
        (
            chat(answer={"reasoning_content": "hm"}),
            THINKING.replace("_content }}", "_content and '' }}"),
            "'reasoning_",
        ),
        (chat(answer={"train_detail": [{"train": False}]}), CHAT, "a turn's 'train_detail'"),
        (chat(question={"train": True}), CHAT, "a prompt turn's 'train'"),
        (chat(question={"tool_calls": [{"name": "f"}]}), CHAT, "a turn's 'tool_calls'"),
        (chat(answer={"tool_calls": [{"name": "f", "parameters": {"a": 1}}]}), CHAT, "a tool call's 'parameters'"),
        (chat(answer={"content": [{"type": "text", "text": "A", "train": False}]}), CHAT, "a text part's 'train'"),
        (chat(weight=0), CHAT, "a record's 'weight'"),
        (chat(input="more"), CHAT, "a record's 'input'"),
        (chat(chat_template_kwargs={"messages": []}), CHAT, "a record's 'messages'"),
        (chat(documents=[{"text": "D"}]), CHAT, "a record's 'documents'"),
        ({"instruction": "Q", "output": "A", "context": "C"}, CHAT, "a record's 'context'"),
    ],
)
def test_a_field_that_nothing_uses_is_named_once(notices, record, template, expected):
    said = notices(chat(absent=None), record, record, template=template)
    assert said.count(expected) == 1 and said.endswith("in 2 records (first at f:2)") and "absent" not in said


def test_the_notice_does_not_grow_with_the_number_of_names(notices):
    said = notices(chat(**{f"field{number}": 1 for number in range(5000)}))
    assert said.endswith("and more") and len(said) < 2500


@pytest.mark.parametrize(
    ("mark", "off", "on"),
    [
        *((name, 0, 1.0) for name in ("weight", "loss_mask", "step_loss_mask", "loss_weight", "mask")),
        *((name, False, True) for name in ("train", "training", "trainable", "loss")),
        *(("masked", 1, 0), ("masked", True, False), ("mask", True, False)),
    ],
)
def test_a_loss_mark_switches_an_answer_off(tokenizer, notices, mark, off, on):
    assert marked(tokenizer, chat({mark: off}, {mark: on})) == marked(tokenizer, chat())
    (text,) = marked(tokenizer, chat({mark: off}, {mark: off}))
    assert "\nA1<|end|>" in text and "[A2<|end|>]" in text
    assert bool(notices(chat({mark: off}, {mark: off}))) == (mark == "mask")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat(answer={"loss": 0.5}), "turn 2: 'loss' must be 0, 1"),
        (chat(answer={"train": "false"}), "'train' must be 0, 1"),
        (chat(answer={"weight": 1, "masked": True}), "disagree"),
        (chat({"mask": 1}, {"mask": 0}), "rename it to 'masked'"),
        (chat(answer={"reasoning_content": "<|end|>"}), "holds <"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tokenizer, record, expected):
    with pytest.raises(BadRecord, match=expected):
        marked(tokenizer, record, THINKING)
