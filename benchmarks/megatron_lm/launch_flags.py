"""Whether launch scripts written for Megatron-LM start here: each one's flags go through `--dry-run` at O4.

    python -m benchmarks.megatron_lm.launch_flags FILE

FILE has a line of JSON for each script, with its `source`, its `gpus` and its `flags`. Paths in the flags are the words
of `PLACEHOLDERS`, which stand for a small made-up corpus, its tokenizers and empty directories. Only --fp16 is changed,
to --bf16. Every model is traced at full size, all in this process. Scripts that log to Weights & Biases need its
package, and nothing is sent. The exit status is 1 if a script fails.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.runs import ROOT, record
from megatron.fp8lm import cli
from megatron.fp8lm.config import parse
from megatron.fp8lm.errors import UserError

PLACEHOLDERS = ("DATA", "TOKENIZER", "VOCAB_FILE", "MERGE_FILE", "CKPT", "CACHE", "TB", "WANDB_DIR")
_RESULT = ROOT / "benchmarks/results/launch_flags.json"
_DOCUMENTS = 50_000  # so that a split of 2 in 100,000 still gets one
_VOCABULARY = 512


def fp8lm(words: Sequence[object]) -> tuple[int, str]:
    """A command's exit status and all that it printed."""
    with tempfile.TemporaryFile("w+") as output:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = cli.main([str(word) for word in words])
        output.seek(0)
        return status, output.read()


def make_inputs(folder: Path) -> dict[str, dict[str, Path]]:
    """For each family of tokenizers, the files that its placeholders stand for."""
    generator, corpus = random.Random(0), folder / "corpus.jsonl"
    words = ["".join(generator.choices("etaoinshrdlu", k=5)) for _ in range(2000)]
    texts = [" ".join(generator.choices(words, k=4)) for _ in range(_DOCUMENTS)]
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(words, _VOCABULARY, show_progress=False, special_tokens=["<|endoftext|>"])
    bpe.save(str(folder / "tokenizer.json"))
    vocab, merges = map(Path, bpe.save_model(str(folder)))
    pieces = folder / "pieces.model"
    commands: list[list[object]] = [
        ["train-tokenizer", "--output", pieces, "--vocab-size", _VOCABULARY, "--sample-characters", 50_000]
    ]
    files = {
        "GPT2BPETokenizer": {"VOCAB_FILE": vocab, "MERGE_FILE": merges},
        "HuggingFaceTokenizer": {"TOKENIZER": folder / "tokenizer.json"},
        "SentencePieceTokenizer": {"TOKENIZER": pieces},
    }
    names = {"VOCAB_FILE": "--vocab-file", "MERGE_FILE": "--merge-file", "TOKENIZER": "--tokenizer-model"}
    for kind, paths in files.items():
        flags = [word for placeholder, path in paths.items() for word in (names[placeholder], path)]
        commands.append(["preprocess", "--output-prefix", folder / kind, "--tokenizer-type", kind, *flags])
        paths["DATA"] = folder / f"{kind}_text_document"
    for command in commands:
        status, said = fp8lm([*command, "--input", corpus])
        if status:
            raise RuntimeError(said)
    return files


def command_line(script: dict[str, Any], inputs: dict[str, dict[str, Path]], folder: Path) -> list[str]:
    words = script["flags"] if isinstance(script["flags"], list) else shlex.split(script["flags"])
    kind = words[words.index("--tokenizer-type") + 1] if "--tokenizer-type" in words else "GPT2BPETokenizer"
    paths = {name: folder / name for name in PLACEHOLDERS} | inputs.get(kind, inputs["SentencePieceTokenizer"])
    words = ["--bf16" if word == "--fp16" else str(paths.get(word, word)) for word in words]
    return [*words, "--opt-level", "O4", "--dry-run", "--gpus", str(script["gpus"])]


def check(words: Sequence[str], *, flags_only: bool) -> str | None:
    """The error, if there is one."""
    if not flags_only:
        status, said = fp8lm(["pretrain", *words])
        return None if status == 0 and "dry run passed" in said else said.strip()
    try:
        parse(words)
    except UserError as error:
        return str(error)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--flags-only", action="store_true", help="resolve the flags, and trace and record nothing")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="check these again, and keep the others' rows")
    arguments = parser.parse_args()
    scripts = [json.loads(line) for line in arguments.file.read_text("utf-8-sig").splitlines() if line.strip()]
    earlier = json.loads(_RESULT.read_text())["each"] if arguments.only else []
    if arguments.only and [row["source"] for row in earlier] != [script["source"] for script in scripts]:
        parser.error(f"--only needs the scripts that {_RESULT} records")
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        inputs = make_inputs(Path(temporary))
        for number, script in enumerate(scripts, 1):
            if arguments.only and number not in arguments.only:
                rows.append(earlier[number - 1])
                continue
            start, words = time.process_time(), command_line(script, inputs, Path(temporary, str(number)))
            error = check(words, flags_only=arguments.flags_only)
            seconds = round(time.process_time() - start, 1)
            rows.append({"source": script["source"], "gpus": script["gpus"], "error": error, "cpu_seconds": seconds})
            verdict = error or f"passed in {seconds} s"
            print(f"{number} of {len(scripts)}, {script['source']}: {verdict}", file=sys.stderr, flush=True)
    passed = sum(row["error"] is None for row in rows)
    if not arguments.flags_only:
        record("launch_flags", {"scripts": len(rows), "passed": passed, "each": rows})
    print(f"{passed} of {len(rows)} pass")
    return passed < len(rows)


if __name__ == "__main__":
    sys.exit(main())
