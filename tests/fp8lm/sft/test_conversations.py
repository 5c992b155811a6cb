import gzip
import json

import numpy as np
import pytest

from megatron.fp8lm.data.records import read_json_records
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.preprocess import train_tokenizer_main
from megatron.fp8lm.sft.conversations import BadRecord, conversation_of
from megatron.fp8lm.sft.rows import Rows, pack
from megatron.fp8lm.sft.template import ChatTemplate, Example, with_template
from megatron.fp8lm.tokenizer.hugging_face import load_hugging_face
from megatron.fp8lm.tokenizer.sentence_piece import SentencePieceTokenizer
from tests.fp8lm.published import CHAT, save_tokenizer

MESSAGES = [
    {"role": role, "content": content}
    for role, content in zip(
        ("system", "user", "assistant", "user", "assistant"), ("S", "Q1", "A1", "Q2\n\nI", "A2 é"), strict=True
    )
]
SHAREGPT = {"user": "human", "assistant": "gpt", "system": "system"}
CALL = {"name": "add", "arguments": {"a": 1}}


def marked(tokenizer, record, template=None):
    """Each example's text, with its learned runs in brackets."""
    tokenizer = tokenizer if template is None else tokenizer.with_settings(chat_template=template)
    texts = []
    for ids, learned in ChatTemplate(tokenizer).examples(conversation_of(record)):
        runs = np.split(ids, np.flatnonzero(np.diff(learned)) + 1)
        spelt = (
            "".join(map(tokenizer.spelling, run)) if tokenizer.kind == "sentencepiece" else tokenizer.decode(run)
            for run in runs
        )
        texts.append("".join(f"[{text}]" if at % 2 else text for at, text in enumerate(spelt)))
    return texts


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"messages": [*MESSAGES[1:], {"role": "user", "content": "unanswered"}], "system": "S", "instruction": None},
        {
            "messages": [
                {**m, "content": [{"type": "text", "text": m["content"]}], "tool_calls": None} for m in MESSAGES
            ]
        },
        {"conversations": [{"from": SHAREGPT[m["role"]], "value": m["content"]} for m in MESSAGES], "tools": "[]"},
        {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "input": "I", "output": "A2 é"},
        {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "context": "I", "response": "A2 é"},
        {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
    ],
)
def test_every_format_gives_one_text_with_a_loss_on_the_answers_alone(tokenizer, record):
    assert marked(tokenizer, record) == [
        "<|start|>system\nS<|end|>\n<|start|>user\nQ1<|end|>\n<|start|>assistant\n[A1<|end|>]\n"
        "<|start|>user\nQ2\n\nI<|end|>\n<|start|>assistant\n[A2 é<|end|>]"
    ]


def test_tokens_and_marks_are_those_of_transformers(tokenizer, tmp_path):
    template = (
        "{% for m in messages %}\n  <|start|>{{ m.role | tojson }}\n"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
        '{% if add_generation_prompt %}  <|start|>"assistant"\n{% endif %}'
    )
    save_tokenizer(tmp_path, template)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(MESSAGES, return_assistant_tokens_mask=True)
    (example,) = ChatTemplate(load_hugging_face(str(tmp_path))).examples(conversation_of({"messages": MESSAGES}))
    assert (example.ids.tolist(), example.learned.tolist()) == (expected["input_ids"], expected["assistant_masks"])


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_its_true_prompt(tokenizer):
    moves_the_system_message = (
        "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
        "{% for m in messages if m.role != 'system' %}"
        "{{ '<' + (messages[0].content if m is sameas last and messages[0].role == 'system' else '') + m.content + '>' "
        "if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    )
    assert marked(tokenizer, {"messages": MESSAGES}, moves_the_system_message) == [
        "<SQ1>[A1<|endoftext|>]",
        "<Q1>A1<|endoftext|><SQ2\n\nI>[A2 é<|endoftext|>]",
    ]


def test_tools_are_text_for_a_template_without_them_and_structured_for_one_with_them(tokenizer):
    said = {"human": "Q", "function_call": json.dumps(CALL), "observation": "2", "gpt": "A"}
    sharegpt = {"conversations": [{"from": k, "value": v} for k, v in said.items()], "tools": '[{"name": "add"}]'}
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [("user", "Q"), ("assistant", None), ("tool", "2"), ("assistant", "A")]
    messages = [{"role": role, "content": text, "tool_calls": None if text else [call]} for role, text in turns]
    assert conversation_of(sharegpt) == conversation_of(
        {"messages": messages, "tools": [{"function": {"name": "add"}}]}
    )
    short = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}CALLS;{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    assert marked(tokenizer, sharegpt, short.replace("CALLS", "")) == [
        f's:Tools: [{{"name": "add"}}];u:Q;a:[{json.dumps(CALL)};]t:2;a:[A;]'
    ]
    knowing = "{{ tools[0].function.name if tools }}|" + short.replace(
        "CALLS", "{{ m.tool_calls[0].function.arguments.a if m.tool_calls }}"
    )
    assert marked(tokenizer, sharegpt, knowing) == ["add|u:Q;a:[1;]t:2;a:[A;]"]


def test_a_system_message_that_only_an_open_question_gets_is_in_each_prompt(tokenizer):
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ '<' + (messages[0].content if loop.last and messages[0].role == 'system' else '') + m.content + '>' "
        "if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    )
    assert marked(tokenizer, {"messages": MESSAGES}, template) == [
        "<SQ1>[A1<|endoftext|>]",
        "<Q1>A1<|endoftext|><SQ2\n\nI>[A2 é<|endoftext|>]",
    ]


def test_a_template_gets_the_ids_of_calls(tokenizer):
    asking = {"role": "assistant", "tool_calls": [{"id": "x1", "function": CALL}]}
    messages = [MESSAGES[1], asking, {"role": "tool", "content": "2", "tool_call_id": "x1"}, MESSAGES[2]]
    template = (
        "{# tools #}{% for m in messages %}"
        "{{ m.content }}{{ m.tool_calls[0].id if m.tool_calls }}{{ m.tool_call_id }};{% endfor %}"
    )
    assert marked(tokenizer, {"messages": messages}, template) == ["Q1;[x1;]2x1;[A1;]"]


@pytest.mark.parametrize("answer", ["completion", "response"])
def test_a_prompt_is_context_and_its_completion_is_learnt(tokenizer, answer):
    assert conversation_of({"prompt": "Q", answer: "A"}) == conversation_of({"instruction": "Q", "output": "A"})
    assert not conversation_of({"prompt": "Q", answer: "A"}).ignored
    (text,) = marked(tokenizer, {"prompt": MESSAGES[:4], answer: "A2"})
    assert text.endswith("[A2<|end|>]") and "A1" in text and text.count("[") == 1


def test_a_template_whose_prompt_no_answer_continues_can_generate_and_not_tune(tokenizer):
    prefilled = tokenizer.with_settings(chat_template=CHAT + "{{ 'Sure, ' if add_generation_prompt }}")
    assert ChatTemplate(prefilled).closing_tokens() == {258}
    with pytest.raises(UserError, match="--chat-template picks another"):
        with_template(prefilled, None)


def reasoning_template(in_prompt):
    """It cuts the reasoning from finished turns."""
    return (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] | trim }};{% endfor %}"
        f"{{{{ 'a:' + {json.dumps(in_prompt)} if add_generation_prompt }}}}"
    )


@pytest.mark.parametrize(
    ("in_prompt", "answer", "expected"),
    [
        ("<think>\n", {"content": "<think>\nR\n</think>\n\nA"}, "<think>\n[R\n</think>\n\nA;]"),
        ("<think>\n", {"content": "<think>R</think>A"}, "<think>\n[R</think>A;]"),
        ("<think>\n", {"content": "R</think>A"}, "<think>\n[R</think>A;]"),
        ("<think>\n", {"content": "A", "reasoning_content": "R"}, "<think>\n[R\n</think>\n\nA;]"),
        ("<think>\n", {"content": "<b>"}, "<think>\n[\n</think>\n\n<b>;]"),
        ("", {"content": "<think>R</think>A"}, "[<think>R</think>A;]"),
        ("<think></think>", {"content": "A"}, "<think></think>[A;]"),
    ],
)
def test_reasoning_is_learnt_as_the_model_would_write_it_after_its_prompt(tokenizer, in_prompt, answer, expected):
    record = {"messages": [MESSAGES[1], {"role": "assistant", **answer}]}
    assert marked(tokenizer, record, reasoning_template(in_prompt)) == [f"u:Q1;a:{expected}"]
    template = ChatTemplate(tokenizer.with_settings(chat_template=reasoning_template(in_prompt)))
    assert not template.encode(conversation_of(record)).unwritten


@pytest.mark.parametrize("count", [2, 12])
def test_each_reasoned_answer_follows_earlier_answers_without_their_reasoning(tokenizer, count):
    answers = [{"role": "assistant", "content": f"<think>R{n}</think>A{n}", "weight": n > 0} for n in range(count)]
    record = {"messages": [turn for answer in answers for turn in (MESSAGES[1], answer)]}
    assert marked(tokenizer, record, reasoning_template("<think>")) == [
        "".join(f"u:Q1;a:A{earlier};" for earlier in range(n)) + f"u:Q1;a:<think>[R{n}</think>A{n};]"
        for n in range(1, count)
    ]
    with pytest.raises(BadRecord, match="has closed the reasoning"):
        marked(tokenizer, record, reasoning_template("</think>"))


def test_an_answer_of_weight_zero_is_context(tokenizer):
    (text,) = marked(tokenizer, {"messages": [MESSAGES[1], {**MESSAGES[2], "weight": 0}, *MESSAGES[3:]]})
    assert text.count("[") == 1


def test_the_plain_template_ends_answers_with_sentencepieces_own_token(tmp_path):
    train_tokenizer_main(["--input", __file__, "--vocab-size", "400", "--output", f"{tmp_path}/sp.model"])
    tokenizer, _ = with_template(SentencePieceTokenizer((tmp_path / "sp.model").read_bytes(), "sp.model"), None)
    assert marked(tokenizer, {"instruction": "Q", "output": "the text"}) == [
        "### User:\nQ\n\n### Assistant:\n[the text</s>]"
    ]


def test_the_token_that_ends_an_answer_also_ends_generation(tokenizer):
    assert tokenizer.stop_tokens() == {256}
    assert with_template(tokenizer, None)[0].stop_tokens() == {256, 258}


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        ({"text": "x"}, CHAT, "no key 'messages'"),
        ({"instruction": "Q"}, CHAT, "no key 'output'"),
        ({"prompt": "Q", "chosen": "A"}, CHAT, "no key 'completion'"),
        ({"prompt": "Q", "completion": " "}, CHAT, "'completion' is empty"),
        ({"instruction": "Q", "output": 4}, CHAT, "'output' must be a string"),
        ({"instruction": "Q", "output": " "}, CHAT, "answer is empty"),
        ({"instruction": "Q<|end|>", "output": "A"}, CHAT, "holds <\\|end"),
        ({"messages": MESSAGES[:2]}, CHAT, "no answer"),
        ({"messages": MESSAGES[2:]}, CHAT, "starts with an answer"),
        ({"messages": [MESSAGES[1], {"role": "robot", "content": "A"}]}, CHAT, "turn 2: the role 'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, CHAT, "only parts of the type 'text'"),
        ({"conversations": [{"from": "function_call", "value": "{"}]}, CHAT, "not valid JSON"),
        ({"messages": MESSAGES}, CHAT.replace("in messages", "in messages if m.role != 'system'"), "role 'system'"),
        ({"messages": MESSAGES}, "{{ raise_exception('no system role') }}", "no system role"),
        ({"messages": MESSAGES}, "{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_record_says_why(tokenizer, record, template, expected):
    with pytest.raises(BadRecord, match=expected):
        marked(tokenizer, record, template)


RECORDS = [{"a": "é\u2028"}, {"b": [1, {"c": "]"}]}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (LINES.encode(), [1, 2]),
        (("\ufeff\n" + LINES.replace("\n", "\n \n")).replace("\n", "\r\n").encode(), [2, 4]),
        (gzip.compress(LINES.strip().encode(), mtime=0), [1, 2]),
        (json.dumps(RECORDS).encode(), [1, 1]),
        (("\n" + json.dumps(RECORDS, indent=1).replace("},\n", "},\n\n")).encode("utf-16"), [3, 7]),
    ],
)
def test_messy_files_and_arrays_read_like_clean_lines(content, lines, tmp_path):
    (tmp_path / "data").write_bytes(content)
    assert [record[1:] for record in read_json_records(f"{tmp_path}/data")] == list(zip(lines, RECORDS, strict=True))


@pytest.mark.parametrize(
    "text", ['[\n{"a": 1},\n{"a": ', '[\n{"a": 1}\n{"a": 2}]', '[\n{"a": 1}]\n[{"a": 2}]', "[\n{},\n{}"]
)
def test_a_broken_array_is_named_by_line(text, tmp_path):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(UserError, match=r"data\.json:3: "):
        list(read_json_records(f"{tmp_path}/data.json"))


def test_packing_keeps_every_example_whole_and_each_epoch_has_it_once():
    lengths = np.random.RandomState(0).randint(2, 40, 300)
    examples = [Example(np.full(n, index, np.int32), np.arange(n) > 0) for index, n in enumerate(lengths)]
    packed = pack(examples, 100, seed=1)
    assert (lengths - 1).sum() / (100 * len(packed)) > 0.97
    rows = Rows(packed, 100, 2 * len(packed) + 3, epochs=2, seed=1)
    samples = [rows[index] for index in range(len(rows))]
    seen = [
        np.concatenate([s["labels"][s["loss_mask"] > 0] for s in samples[i * len(packed) :][: len(packed)]])
        for i in range(3)
    ]
    assert np.bincount(seen[0]).tolist() == np.bincount(seen[1]).tolist() == (lengths - 1).tolist()
    assert seen[0].tolist() != seen[1].tolist()
    assert not len(seen[2])
    assert sum(int(((s["positions"] == 0) * s["loss_mask"]).sum()) for s in samples) == 600
