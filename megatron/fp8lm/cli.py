"""The `fp8lm` command. Each subcommand imports what it needs only once it runs, so mistakes are answered at once."""

from __future__ import annotations

import difflib
import fcntl
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import MappingProxyType

from megatron.fp8lm.environment import ranks_from_launcher, world_size
from megatron.fp8lm.errors import Diverged, UserError
from megatron.fp8lm.streams import guarded_output

# name: (module, function that takes the remaining arguments, summary)
COMMANDS = MappingProxyType(
    {
        "demo": ("megatron.fp8lm.demo", "main", "train a small GPT in BF16 and in FP8, and print a sample"),
        "sample-data": (
            "megatron.fp8lm.demo.sample_data",
            "main",
            "write text and chats to try the commands on",
        ),
        "train-tokenizer": ("megatron.fp8lm.preprocess", "train_tokenizer_main", "train a SentencePiece tokenizer"),
        "preprocess": ("megatron.fp8lm.preprocess", "main", "turn text into Megatron's .bin and .idx files"),
        "pretrain": ("megatron.fp8lm.cli", "pretrain", "train a GPT, alone or under torchrun"),
        "sft": ("megatron.fp8lm.sft", "main", "instruction-tune a model, alone or under torchrun"),
        "compare": (
            "megatron.fp8lm.compare",
            "main",
            "train the same steps at O0 and at other levels, and print the loss gap",
        ),
        "plan": ("megatron.fp8lm.planning", "main", "project a job's memory, traffic and step time, with no GPU"),
        "report": (
            "megatron.fp8lm.metrics.html",
            "main",
            "compare runs' losses, speed, traffic and health on one HTML page",
        ),
        "show-step": ("megatron.fp8lm.show_step", "main", "print the documents that a step trains on"),
        "eval": ("megatron.fp8lm.evaluation", "main", "measure perplexity and zero-shot tasks, beside BF16"),
        "generate": ("megatron.fp8lm.inference", "main", "continue a prompt, or answer a message"),
        "import-hf": ("megatron.fp8lm.convert", "import_main", "make a checkpoint from a Hugging Face model"),
        "export-hf": (
            "megatron.fp8lm.convert",
            "export_main",
            "write a checkpoint for Transformers or stock megatron-core",
        ),
        "doctor": ("megatron.fp8lm.doctor", "main", "report the software and the GPUs, and test the kernels"),
    }
)
# What these print is only a report, so failing to print must not end them. For the others it is the result.
_TRAINING = ("pretrain", "sft", "compare")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status: 2 for a user's mistake. A diverged run raises SystemExit."""
    words = list(sys.argv[1:] if argv is None else argv)
    with guarded_output() if words and words[0] in _TRAINING else nullcontext(), ranks_from_launcher():
        try:
            _dispatch(words)
        except UserError as error:
            _print_once_per_node(f"fp8lm: error: {error}\n")
            return 2
        except Diverged as error:
            _print_once_per_node(f"fp8lm: error: {error}\n")
            raise
        except KeyboardInterrupt:
            return 130
    return 0


def pretrain(argv: Sequence[str]) -> None:
    from megatron.fp8lm.config import help_text, parse

    if "-h" in argv or "--help" in argv:
        print(help_text())
        return
    config = parse(argv, world_size())
    importlib.import_module("megatron.fp8lm.training").pretrain(config)


def _dispatch(argv: list[str]) -> None:
    if not argv:
        raise UserError(f"name a command\n{_usage()}")
    name = argv[0]
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        from importlib.metadata import version

        print(f"fp8lm {version('fp8-lm')}")
    elif name in COMMANDS:
        module, function, _ = COMMANDS[name]
        getattr(importlib.import_module(module), function)(argv[1:])
    else:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(COMMANDS)}"
        raise UserError(f"unknown command {name!r}: {advice}")


def _usage() -> str:
    rows = "".join(f"\n  {name:<18}{summary}" for name, (_, _, summary) in COMMANDS.items())
    return f"usage: fp8lm COMMAND [FLAGS]\n{rows}\n\n`fp8lm COMMAND --help` lists a command's flags."


def _print_once_per_node(message: str) -> None:
    """Print a message unless another of this torchrun's workers already has.

    Leaving it to local rank 0 would lose it: torchrun kills that rank as soon as any other exits, and some mistakes
    show on one rank only. So the workers keep what they have printed in the directory that torchrun gives them.
    """
    record = None
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # ATTEMPT/LOCAL_RANK/error.json
        with suppress(OSError):
            record = (Path(error_file).parent.parent / "fp8lm-errors.txt").open("a+b")
            fcntl.flock(record, fcntl.LOCK_EX)
    if record is None:
        print(message, end="", file=sys.stderr, flush=True)
        return
    with suppress(OSError), record:
        record.seek(0)
        encoded = message.encode(errors="backslashreplace")
        if encoded not in record.read():
            print(message, end="", file=sys.stderr, flush=True)
            record.write(encoded)
