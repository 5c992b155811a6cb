"""Which data and tokenizer a run names. Whether the files are sound is checked where they are opened."""

from __future__ import annotations

import math

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.blend_files import read_blend, read_blends_per_split
from megatron.fp8lm.config.schema import DataConfig, TokenizerConfig

_PER_SPLIT = ("train_data_path", "valid_data_path", "test_data_path")
_TOKENIZER_FILES = ("tokenizer_model", "vocab_file", "merge_file")
_TIKTOKEN = ("tiktoken_pattern", "tiktoken_num_special_tokens", "tiktoken_special_tokens")
_PHASES = "phase_transition_iterations"
_DEFAULT_SPLIT = "969,30,1"


def resolve_data(args: Arguments) -> DataConfig:
    _take_blend_files(args)
    values = args.values_for(DataConfig, phase_transition_iterations=_transitions(args))
    _check_order_and_validation(args)
    per_split = [key for key in _PER_SPLIT if args[key]]
    args.at_most_one("data_path", "mock_data", *per_split[:1])
    if per_split:
        values.pop("split", None)
        args.require("train_data_path")
        args.refuse_without(None, "--data-path: with a path for each split there is nothing to divide", "split")
        return DataConfig(**values)
    if not args["data_path"] and not args["mock_data"] and args.readable("data_path", "mock_data", *_PER_SPLIT):
        if args["dry_run"]:
            values["mock_data"] = True
            args.notices.append("No data is named, so this dry run assumes --mock-data.")
        else:
            args.errors.append("--data-path, --train-data-path or --mock-data is required")
    values["split"] = _split(args)
    return DataConfig(**values)


def resolve_tokenizer(args: Arguments, data: DataConfig) -> TokenizerConfig | None:
    if not args.readable("tokenizer_type", "vocab_size", "preset", *_TOKENIZER_FILES):
        return None
    kind = args.get("tokenizer_type", "GPT2BPETokenizer")
    named = any(key in args.given for key in ("tokenizer_type", *_TOKENIZER_FILES))
    if data.mock_data and not named and args["vocab_size"] and kind != "SavedTokenizer":
        kind = "NullTokenizer"
    needs = {"GPT2BPETokenizer": ("vocab_file", "merge_file"), "NullTokenizer": ("vocab_size",)}
    needed = needs.get(kind, ("tokenizer_model",))
    chosen = args.show("tokenizer_type", kind)
    if missing := [args.show(key) for key in needed if args[key] is None]:
        args.errors.append(f"{chosen} needs {' and '.join(missing)}")
    for key in _TOKENIZER_FILES:
        args.refuse_without(key in needed, f"another tokenizer: {chosen} does not read it", key)
    optional = ("vocab_size", *_TIKTOKEN) if kind == "TikTokenizer" else ()
    args.ignore_without("vocab_size" in (*needed, *optional), "the tokenizer's own size is used", "vocab_size")
    args.ignore_without(kind == "TikTokenizer", "only TikTokenizer reads it", *_TIKTOKEN[:2])
    args.refuse_without(kind == "TikTokenizer", "TikTokenizer: others take theirs from their files", _TIKTOKEN[2])
    return TokenizerConfig(kind, **{key: args[key] for key in (*needed, *optional)})


def _take_blend_files(args: Arguments) -> None:
    """Their blends stand in for the flags that name datasets, so a checkpoint's config records the datasets."""
    readers = {"data_args_path": read_blend, "per_split_data_args_path": read_blends_per_split}
    if not (named := [key for key in readers if args[key]]):
        return
    if rivals := [key for key in (*named[1:], "data_path", "mock_data", *_PER_SPLIT) if args[key]]:
        args.at_most_one(named[0], *rivals)
        args.unreadable.update(("data_path", "train_data_path"))
        return
    try:
        args.take(readers[named[0]](args[named[0]]), f"from {args.show(named[0])}")
    except ValueError as error:
        args.errors.append(f"{args.show(named[0])}: {error}")
        args.unreadable.update(("data_path", *_PER_SPLIT))


def _transitions(args: Arguments) -> tuple[int, ...]:
    if args[_PHASES] is None:
        return ()
    words = [word.strip() for word in args[_PHASES].split(",")]
    if not all(word.isdecimal() and len(word) < 19 and int(word) for word in words):
        args.errors.append(f"{args.show(_PHASES)}: give whole numbers above 0 with commas between, such as 9000,9500")
        return ()
    args.refuse_without(args["save"] or not args.readable("save"), "--save: the run stops at each one", _PHASES)
    return tuple(sorted(set(map(int, words))))


def _check_order_and_validation(args: Arguments) -> None:
    args.ignore_without(args["dataloader_type"] == "cyclic", "no --dataloader-type cyclic", "data_sharding")
    if args.readable("valid_data_path"):
        args.refuse_without(args["valid_data_path"], "--valid-data-path, for the sets", "multiple_validation_sets")
    args.refuse_without(args["multiple_validation_sets"], "--multiple-validation-sets", "validation_set_names")
    names = args.get("validation_set_names", ())
    args.refuse_without(len(set(names)) == len(names), "distinct names", "validation_set_names")


def _split(args: Arguments) -> str:
    # Megatron's Llama script passes the quotes along with the numbers.
    words = args.get("split", _DEFAULT_SPLIT).strip("'\" ").replace(",", " ").replace("/", " ").split()
    try:
        shares = [float(word) for word in words]
    except ValueError:
        shares = []
    if not (1 <= len(shares) <= 3 and shares[0] > 0 and all(0 <= share < math.inf for share in shares)):
        args.errors.append(f"{args.show('split')}: give up to three shares, the first above 0, such as 969,30,1")
    # megatron-core reads only digits and points, so it would take 1e-3 for two numbers.
    return ",".join(f"{share:.12f}".rstrip("0").rstrip(".") for share in shares)
