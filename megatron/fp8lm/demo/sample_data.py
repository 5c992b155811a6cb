"""`fp8lm sample-data FOLDER`: write text and conversations to try the commands on, from Python's standard library."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.fp8lm.data import stdlib_corpus
from megatron.fp8lm.demo import TEXT_BYTES
from megatron.fp8lm.environment import require_one_process
from megatron.fp8lm.errors import UserError

CONVERSATIONS = 200


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("fp8lm sample-data", description=__doc__)
    parser.add_argument("folder", type=Path, help="gets corpus.jsonl and chats.jsonl")
    folder = parser.parse_args(argv).folder
    require_one_process("sample-data")
    corpus, chats = folder / "corpus.jsonl", folder / "chats.jsonl"
    for path in filter(Path.exists, (corpus, chats)):
        raise UserError(f"{path} exists, and may be your own: name another folder")
    try:
        print(f"{corpus}: {stdlib_corpus.write(corpus, TEXT_BYTES):,} documents")
        print(f"{chats}: {stdlib_corpus.write_conversations(chats, CONVERSATIONS):,} conversations")
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
