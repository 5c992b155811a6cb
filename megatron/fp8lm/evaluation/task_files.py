"""A task in a local file, as a definition for lm-evaluation-harness. Its fields say what kind of task it is."""

from __future__ import annotations

import re
from typing import Any

from megatron.fp8lm.data.input_files import Fault, without_compression_suffix
from megatron.fp8lm.data.records import read_json_records
from megatron.fp8lm.errors import UserError

_SHAPES = '"query", "choices" and "gold"; "context" and "continuation"; or "context_options", "continuation" and "gold"'


def task_name(path: str) -> str:
    return without_compression_suffix(path).stem


def read_task(path: str) -> tuple[str, list[dict[str, Any]]]:
    """The kind of task, and its items as `text`, `choices` and `target`."""
    kind, items = None, []
    for record in read_json_records(path):
        if isinstance(record, Fault):
            raise UserError(str(record))
        try:
            own, item = _item(record.fields)
            if own != (kind := kind or own):
                raise ValueError("this item is of another kind than the first")
        except ValueError as error:
            raise UserError(str(record.fault(str(error)))) from None
        items.append(item)
    if kind is None:
        raise UserError(f"{path} holds no items")
    return kind, items


def definition(path: str) -> dict[str, Any]:
    import datasets

    kind, items = read_task(path)
    metrics = {"completion": ("perplexity", "acc"), "choice": ("acc", "acc_norm"), "schema": ("acc",)}[kind]
    described = {
        "task": task_name(path),
        "custom_dataset": lambda **unused: datasets.DatasetDict(test=datasets.Dataset.from_list(items)),
        "test_split": "test",
        "output_type": "loglikelihood" if kind == "completion" else "multiple_choice",
        # Functions, because the harness would evaluate what a template makes of an item's text.
        "doc_to_text": lambda item: item["text"],
        "doc_to_target": lambda item: item["target"],
        "metric_list": [
            {
                "metric": name,
                "aggregation": name if name == "perplexity" else "mean",
                "higher_is_better": name != "perplexity",
            }
            for name in metrics
        ],
    }
    return described if kind == "completion" else described | {"doc_to_choice": lambda item: item["choices"]}


def _item(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The harness puts a space before a choice, and before a schema's continuation."""
    if "context_options" in fields:
        options = _choices(fields, "context_options")
        return "schema", {
            "text": _gold(fields, options),
            "choices": options,
            "target": _text(fields, "continuation").lstrip(" "),
        }
    if "choices" in fields:
        choices = [choice.lstrip(" ") for choice in _choices(fields, "choices")]
        return "choice", {"text": _question(fields), "choices": choices, "target": _gold(fields, choices)}
    if "continuation" in fields:
        context, continuation = _text(fields, "context").rstrip(" "), _text(fields, "continuation").lstrip(" ")
        return "completion", {"text": context, "target": " " + continuation}
    raise ValueError(f"an item needs {_SHAPES}; this has {str(list(fields))[:200]}")


def _question(fields: dict[str, Any]) -> str:
    """Questions get the prompt that the harness's own tasks give them. Anything else is a sentence to complete."""
    query = _text(fields, "query").rstrip()
    if isinstance(fields.get("support"), str):
        query = f"{fields['support'].lstrip()}\nQuestion: {query}"
    asked = re.search(r"^Question:", query, re.MULTILINE) and not query.endswith("Answer:")
    return f"{query}\nAnswer:" if asked else query


def _text(fields: dict[str, Any], key: str) -> str:
    if not isinstance(fields.get(key), str) or not fields[key].strip():
        raise ValueError(f"{key!r} must be a string that is not empty")
    return fields[key]


def _choices(fields: dict[str, Any], key: str) -> list[str]:
    choices = fields[key]
    if not isinstance(choices, list) or len(choices) < 2 or not all(isinstance(c, str) and c.strip() for c in choices):
        raise ValueError(f"{key!r} must be a list of two or more strings, none empty")
    return choices


def _gold(fields: dict[str, Any], choices: list[str]) -> int:
    if type(gold := fields.get("gold")) is not int or not 0 <= gold < len(choices):
        raise ValueError(f"'gold' must be the index of the right choice, from 0 to {len(choices) - 1}, not {gold!r}")
    return gold
