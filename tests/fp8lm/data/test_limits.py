"""Every reader meets deep nesting and huge input with one error, and holds little before it."""

import json
import os
import tracemalloc

import pytest

from megatron.fp8lm.data import json_arrays
from megatron.fp8lm.data.input_files import Fault
from megatron.fp8lm.data.json_values import MAX_DEPTH
from megatron.fp8lm.data.records import Inputs, read_json_records, read_records, record_texts
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.sft.conversations import BadRecord, conversation_of
from megatron.fp8lm.sft.template import ChatTemplate
from megatron.fp8lm.tokenizer.hugging_face import load_hugging_face, read_template
from megatron.fp8lm.tokenizer.null import NullTokenizer


def first(outcomes):
    if isinstance(outcome := next(iter(outcomes)), Fault):
        raise UserError(str(outcome))
    return outcome


def corpus(path):
    return first(record_texts(record, ["text"]) for record in read_records(Inputs((str(path),))))


def records(path):
    return first(read_json_records(str(path)))


@pytest.mark.parametrize(
    ("form", "read"),
    [
        ('{"text": X}', corpus),
        ('{"a": X}', records),
        ('[{"a": X}]', records),
        ('{"instruction": "Q", "output": "A", "tools": "[X]"}', lambda path: conversation_of(records(path).fields)),
        ('{"iteration": 1, "lm_loss": X}', read_metrics),
        ('{"model": X}', lambda path: load_hugging_face(str(path))),
    ],
)
def test_deep_nesting_is_refused_by_its_limit(form, read, tmp_path):
    for depth in (MAX_DEPTH, *range(900, 1001, 5), 100_000):
        (tmp_path / "f").write_text(form.replace("X", "[" * depth + "]" * depth))
        with pytest.raises((UserError, BadRecord), match="deeper than the limit of 100"):
            read(tmp_path / "f")


@pytest.mark.parametrize(
    "source",
    ["{{ " + "(" * 3000 + ")" * 3000 + " }}", "{% if a %}" * 150 + "{% endif %}" * 150],
    ids=["brackets", "blocks"],
)
def test_a_deeply_nested_template_is_refused(source):
    with pytest.raises(UserError, match="nested too deeply"):
        ChatTemplate(NullTokenizer(9).with_settings(chat_template=source))


@pytest.mark.parametrize("read", [records, read_metrics, read_template, lambda path: load_hugging_face(str(path))])
def test_a_line_of_a_terabyte_is_refused_without_being_read(read, tmp_path):
    (tmp_path / "f").touch()
    os.truncate(tmp_path / "f", 1 << 40)
    with pytest.raises(UserError, match="than the limit of"):
        read(tmp_path / "f")
    (tmp_path / "f").unlink()


@pytest.mark.parametrize(
    ("text", "read"),
    [
        (lambda: "\n" * 30_000 + "text\n", lambda path: read_records(Inputs((path,)))),
        (lambda: json.dumps([{"a": "x" * 2000}] * 1000, indent=1), read_json_records),
    ],
    ids=["blank lines", "array"],
)
def test_memory_does_not_grow_with_the_file(text, read, tmp_path):
    (tmp_path / "f").write_text(text())
    tracemalloc.start()
    try:
        assert sum(1 for _ in read(f"{tmp_path}/f")) in (1, 1000)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_an_array_is_the_same_through_any_window_and_a_record_has_a_limit(tmp_path, monkeypatch):
    items = [{"a": list(range(number)), "b": {"c": "]"}} for number in range(30)]
    (tmp_path / "f").write_text(json.dumps(items, indent=1).replace("},\n", "}\n\n,\n"))
    whole = list(read_json_records(f"{tmp_path}/f"))
    monkeypatch.setattr(json_arrays, "_WINDOW", 1)
    assert list(read_json_records(f"{tmp_path}/f")) == whole
    assert [record.fields for record in whole] == items
    monkeypatch.setattr(json_arrays, "MAX_DOCUMENT_CHARACTERS", 150)
    with pytest.raises(UserError, match="the record is longer than the limit of 150"):
        list(read_json_records(f"{tmp_path}/f"))
