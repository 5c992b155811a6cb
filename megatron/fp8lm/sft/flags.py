"""The flags of `fp8lm sft`: those of pretraining, with other data and other defaults."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import MappingProxyType

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import COUNT, FLAGS, FRACTION, GROUPS, POSITIVE, SIZE, Command, Flag
from megatron.fp8lm.config.flags.hints import TEXT_ENCODING
from megatron.fp8lm.config.resolve import resolve
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.config.values import Choice, Text

_DEFAULTS = MappingProxyType(
    {
        "bf16": True,
        "micro_batch_size": 1,
        "lr": 2e-5,
        "lr_decay_style": "cosine",
        "lr_warmup_fraction": 0.03,
        "weight_decay": 0.0,
        "split": "98,2,0",
        "log_interval": 10,
        "instruction_tuning": True,
        "calculate_per_token_loss": True,  # rows hold different numbers of answer tokens
    }
)
_EPOCHS = 3
_UNKNOWN_LENGTH = 10**12
_FILES = Text("FILE")
DATE = Flag("--chat-template-date", Text("YYYY-MM-DD"), "for a template that writes the date (the run's, or today)")
_DATA = (
    Flag("--data-path", _FILES, "files of conversations, folders or quoted patterns", count="many"),
    Flag("--split", Text("TRAIN,VALID,TEST"), "shares of the examples (98,2,0)"),
    Flag("--train-data-path", _FILES, "in place of --data-path and --split", count="many"),
    Flag("--valid-data-path", _FILES, count="many"),
    Flag("--test-data-path", _FILES, count="many"),
    Flag("--epochs", SIZE, f"the length of the run, unless --train-iters or --train-samples is given ({_EPOCHS})"),
    Flag("--chat-template", Text("plain|FILE"), "a Jinja template (the tokenizer's, or else plain)"),
    DATE,
    Flag("--no-packing", None, "one example in a row", sets=("packing", False)),
    Flag("--long-examples", Choice(("truncate", "drop", "refuse")), "those over --seq-length (truncate)"),
    Flag("--skip-bad-records", None, "count malformed records and go on"),
    *(FLAGS[f"--{name}"] for name in ("num-workers", "tokenizer-type", "tokenizer-model", "vocab-file", "merge-file")),
    *(flag for name, flag in FLAGS.items() if name.startswith(("--vocab-size", "--tiktoken-"))),
)
_REWORDED = (
    Flag("--load", Text("DIR"), "the model to tune; its architecture and tokenizer come with it"),
    Flag("--bf16", None, "BF16 activations (the default)"),
    Flag("--no-bf16", None, "FP32 activations", sets=("bf16", False)),
    Flag("--micro-batch-size", SIZE, "rows of --seq-length tokens (1)"),
    Flag("--train-iters", SIZE, "in place of --epochs; the examples repeat as needed"),
    Flag("--eval-iters", COUNT, "batches in a validation; 0 for none (all held-out examples)"),
    Flag("--calculate-per-token-loss", None, "always so"),
    Flag("--finetune", None, "always so, unless --load and --save are one directory of this command's"),
    Flag("--use-checkpoint-args", None, "always so"),
    Flag("--lr", POSITIVE, "the peak learning rate (2e-5)"),
    Flag("--lr-decay-style", FLAGS["--lr-decay-style"].kind, "(cosine)"),
    Flag("--lr-warmup-fraction", FRACTION, "as a share of the decay (0.03)"),
    Flag("--weight-decay", FLAGS["--weight-decay"].kind, "(0)"),
    Flag("--log-interval", SIZE, "(10)"),
)


def _groups() -> list[tuple[str, Sequence[Flag]]]:
    reworded = {flag.name: flag for flag in _REWORDED}
    groups = {title: [reworded.get(flag.name, flag) for flag in flags] for title, flags in GROUPS if title != "data"}
    groups["run"] = [flag for flag in groups["run"] if flag.name != "--preset"]
    unused = {"--pretrained-checkpoint", *(flag.name for flag in TEXT_ENCODING)}  # this command does encode text
    groups = {title: [flag for flag in flags if flag.name not in unused] for title, flags in groups.items()}
    groups["model (the checkpoint's, unless it is from stock Megatron)"] = groups.pop("model")
    return [("data", _DATA), *groups.items()]


SFT = Command(
    "sft",
    "Instruction-tune the model in --load, alone or under torchrun. Defaults are in brackets.",
    _groups(),
    trains=True,
)


def parse_tuning(argv: Sequence[str], world_size: int, rows: Sequence[int] | None = None) -> RunConfig:
    """`rows` counts the packed rows for training, validation and test.

    They set the run's length, and come from the data that these flags name. Without them the length is a placeholder.
    """
    args = Arguments(argv, SFT)
    args.take(_DEFAULTS)
    if not args.require("load"):
        args.raise_errors()
    from megatron.fp8lm.checkpoint.inheritance import inherit

    saved = inherit(args)
    in_place = args["save"] is not None and os.path.realpath(args["save"]) == os.path.realpath(args["load"])
    args.take({"finetune": not (in_place and saved is not None and saved.data.instruction_tuning)})
    if not (args["data_path"] or args["train_data_path"]) and args.readable("data_path", "train_data_path"):
        args.errors.append("--data-path or --train-data-path is required")
        args.unreadable.add("data_path")
    if args["transformer_impl"] == "transformer_engine":
        args.errors.append("--transformer-impl transformer_engine is a baseline for pretraining: it has no packing")
    args.at_most_one("epochs", "train_iters", "train_samples")
    by_epochs = args["train_iters"] is None and args["train_samples"] is None
    if by_epochs:
        args.take({"epochs": _EPOCHS, "train_samples": _UNKNOWN_LENGTH})
    config = resolve(args, world_size)
    if rows is None:
        return config

    args.take({"eval_iters": -(-max(rows[1:]) // config.training.batches.final)})
    if by_epochs:
        args.take({"train_samples": rows[0] * args["epochs"]})
    args.notices, args.without_effect = [], []
    return resolve(args, world_size)
