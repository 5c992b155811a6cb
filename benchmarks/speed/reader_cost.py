"""What loading a conversation costs as it grows, and what refusing input beyond a limit costs under a memory cap.

python -m benchmarks.speed.reader_cost
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import platform
import resource
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.footprint.pages import filled, table
from megatron.fp8lm.data.input_files import Fault
from megatron.fp8lm.data.records import read_json_records
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.preprocess import train_tokenizer_main
from megatron.fp8lm.sft.conversations import MAX_TURNS, BadRecord, conversation_of
from megatron.fp8lm.sft.template import PLAIN, ChatTemplate
from megatron.fp8lm.tokenizer.hugging_face import load_hugging_face
from megatron.fp8lm.tokenizer.sentence_piece import SentencePieceTokenizer

BENCHMARKS = Path(__file__).resolve().parents[1]
RESULT, PAGE = BENCHMARKS / "results" / "reader_cost.json", BENCHMARKS.parent / "docs" / "tuning.md"
TURNS, TURN_CHARACTERS, SEQ_LENGTH, REPEATS = (40, 400, 4000), 200, 2048, 5
CAP_BYTES = 512 << 20
TEMPLATES = {
    "appends": (PLAIN, None),
    "rewrites earlier turns": (PLAIN.replace("{{ eos_token if", "{{ '!' * loop.last + eos_token if"), SEQ_LENGTH),
}


def load(path: Path, template: ChatTemplate | None = None, length: int | None = None) -> int:
    """Read a file as `fp8lm sft` does, and count its tokens."""
    tokens = 0
    for record in read_json_records(str(path)):
        if isinstance(record, Fault):
            raise UserError(str(record))
        conversation = conversation_of(record.fields)
        tokens += sum(len(e.ids) for e in template.encode(conversation, length).examples) if template else 0
    return tokens


def growth(path: Path, template: ChatTemplate, length: int | None, turns: int) -> dict[str, float]:
    text = Path(argparse.__file__).read_text()
    starts = (TURN_CHARACTERS * number % (len(text) - TURN_CHARACTERS) for number in range(turns))
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": f"{number} {text[start : start + TURN_CHARACTERS]}."}
        for number, start in enumerate(starts)
    ]
    path.write_text(json.dumps({"messages": messages}))
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        tokens = load(path, template, length)
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    load(path, template, length)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"turns": turns, "tokens": tokens, "cpu_ms": round(1000 * min(seconds), 1), "peak_bytes": peak}


def refusal(read: Callable[[Any], object], path: Path) -> dict[str, Any]:
    """In a process of its own, whose address space may grow by CAP_BYTES."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + CAP_BYTES,) * 2)
    started = time.process_time()
    try:
        read(path)
    except (UserError, BadRecord) as error:
        message = str(error).replace(str(path), "FILE")
        return {"cpu_ms": round(1000 * (time.process_time() - started), 1), "message": message}
    raise AssertionError(f"{path} was accepted")


def refusals(folder: Path) -> dict[str, dict[str, Any]]:
    huge, deep, long, endless = (folder / name for name in ("huge", "deep", "long", "endless"))
    huge.touch()
    os.truncate(huge, 100 << 30)  # sparse
    deep.write_text('{"iteration": ' + "[" * 10**6 + "]" * 10**6 + "}")
    long.write_text(json.dumps({"messages": [{"role": "user", "content": "Q"}] * (10 * MAX_TURNS)}))
    with endless.open("w") as file:
        file.writelines(['[{"a": [\n', *[f'"{"x" * 10**5}",\n'] * 700])
    cases: dict[str, tuple[Callable[[Any], object], Path]] = {
        "conversations: a line of 100 GiB": (load, huge),
        "conversations: a record of 70 MB in an array": (load, endless),
        "conversations: a million levels of nesting": (load, deep),
        "conversations: 200,000 turns": (load, long),
        "metrics: a line of 100 GiB": (read_metrics, huge),
        "metrics: a million levels of nesting": (read_metrics, deep),
        "tokenizer: a file of 100 GiB": (load_hugging_face, huge),
        "tokenizer: a million levels of nesting": (load_hugging_face, deep),
    }
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh_processes:
        return {name: fresh_processes.apply(refusal, case) for name, case in cases.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name, "sp.model")
        refused = refusals(folder)
        with contextlib.redirect_stdout(None):
            train_tokenizer_main(["--input", argparse.__file__, "--vocab-size", "1000", "--output", str(model)])
        tokenizer, loading = SentencePieceTokenizer(model.read_bytes(), model.name), {}
        for kind, (source, length) in TEMPLATES.items():
            template = ChatTemplate(tokenizer.with_settings(chat_template=source))
            loading[kind] = [growth(folder / "chat.jsonl", template, length, turns) for turns in TURNS]
    settings = {"python": platform.python_version(), "turn_characters": TURN_CHARACTERS, "cap_bytes": CAP_BYTES}
    RESULT.write_text(json.dumps({**settings, "loading": loading, "refusals": refused}, indent=1) + "\n")
    rows = [
        [kind, *(f"{size['cpu_ms']:,.1f} ms, {size['peak_bytes'] / 1e6:.2f} MB" for size in sizes)]
        for kind, sizes in loading.items()
    ]
    blocks = {
        "loading": table(["a template that", *(f"{turns:,} turns" for turns in TURNS)], rows),
        "refusals": table(["input", "refused after"], [[k, f"{v['cpu_ms']:,.1f} ms"] for k, v in refused.items()]),
    }
    PAGE.write_text(filled(PAGE.read_text(), blocks))
    print(*blocks.values(), sep="\n\n")


if __name__ == "__main__":
    main()
