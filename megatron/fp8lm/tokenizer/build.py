"""Build a tokenizer from Megatron's flags, or from the files a checkpoint carries."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer.base import MANIFEST, MANIFEST_VERSION, Tokenizer, read_tokenizer_file
from megatron.fp8lm.tokenizer.gpt2 import load_gpt2
from megatron.fp8lm.tokenizer.hugging_face import (
    DEFINITION_FILE,
    HuggingFaceTokenizer,
    load_hugging_face,
    parse_json_object,
)
from megatron.fp8lm.tokenizer.null import NullTokenizer
from megatron.fp8lm.tokenizer.sentence_piece import MODEL_FILE, SentencePieceTokenizer
from megatron.fp8lm.tokenizer.tik_token import RANKS_FILE, TikTokenizer, load_tiktoken

# The settings each type needs. It takes no others, except a vocab_size that agrees with its files.
_SETTINGS = {
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "SentencePieceTokenizer": ("tokenizer_model",),
    "GPTSentencePieceTokenizer": ("tokenizer_model",),
    "Llama2Tokenizer": ("tokenizer_model",),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "TikTokenizer": ("tokenizer_model",),
    "NullTokenizer": ("vocab_size",),
    "SavedTokenizer": ("tokenizer_model",),
}
TOKENIZER_TYPES = tuple(_SETTINGS)
# Optional, also as attributes of `TokenizerSettings`.
_TIKTOKEN_SETTINGS = ("tiktoken_pattern", "tiktoken_num_special_tokens", "tiktoken_special_tokens")


class TokenizerSettings(Protocol):
    """A run's `TokenizerConfig`, or the flags of `fp8lm preprocess`, which has no use for the rest of a run."""

    @property
    def tokenizer_type(self) -> str: ...
    @property
    def tokenizer_model(self) -> str | None: ...
    @property
    def vocab_file(self) -> str | None: ...
    @property
    def merge_file(self) -> str | None: ...
    @property
    def vocab_size(self) -> int | None: ...


def build_tokenizer(config: TokenizerSettings) -> Tokenizer:
    _check_settings(config)
    model = str(config.tokenizer_model)
    tokenizer: Tokenizer
    match config.tokenizer_type:
        case "NullTokenizer":
            tokenizer = NullTokenizer(config.vocab_size or 0)
        case "GPT2BPETokenizer":
            tokenizer = load_gpt2(str(config.vocab_file), str(config.merge_file))
        case "HuggingFaceTokenizer":
            tokenizer = load_hugging_face(model)
        case "TikTokenizer":
            pattern, special_count, named = (getattr(config, name, None) for name in _TIKTOKEN_SETTINGS)
            tokenizer = load_tiktoken(model, pattern, config.vocab_size, special_count, named)
        case "SavedTokenizer":
            tokenizer = _load_saved(Path(model))
        case _:
            tokenizer = SentencePieceTokenizer(read_tokenizer_file(model), model)
    if config.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"--vocab-size is {config.vocab_size} but the tokenizer has {tokenizer.vocab_size} tokens; "
            "leave the flag out (--make-vocab-size-divisible-by pads the embedding)"
        )
    return tokenizer


def tokenizer_from_files(files: Mapping[str, bytes]) -> Tokenizer:
    """The inverse of `Tokenizer.files`."""
    try:
        manifest = parse_json_object(files[MANIFEST], MANIFEST)
        if manifest["version"] != MANIFEST_VERSION:
            raise UserError(f"{MANIFEST} has version {manifest['version']}; this release reads {MANIFEST_VERSION}")
        return _of_kind(manifest, files).with_settings(**manifest.get("settings", {}))
    except KeyError as error:
        raise UserError(f"the saved tokenizer lacks {error}") from error


def _of_kind(manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> Tokenizer:
    match manifest["kind"]:
        case NullTokenizer.kind:
            return NullTokenizer(manifest["vocab_size"])
        case SentencePieceTokenizer.kind:
            return SentencePieceTokenizer(files[MODEL_FILE], MODEL_FILE)
        case TikTokenizer.kind:
            return TikTokenizer.from_saved(parse_json_object(files[RANKS_FILE], RANKS_FILE))
        case HuggingFaceTokenizer.kind:
            definition = parse_json_object(files[DEFINITION_FILE], DEFINITION_FILE)
            return HuggingFaceTokenizer(definition, manifest["eod"], DEFINITION_FILE)
    raise UserError(f"{MANIFEST} names an unknown kind of tokenizer, {manifest['kind']!r}")


def _load_saved(folder: Path) -> Tokenizer:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} holds no saved tokenizer: name the tokenizer/ folder inside an iter_NNNNNNN")
    paths = (folder / name for name in (MANIFEST, MODEL_FILE, DEFINITION_FILE, RANKS_FILE))
    return tokenizer_from_files({path.name: read_tokenizer_file(path) for path in paths if path.is_file()})


def _check_settings(config: TokenizerSettings) -> None:
    name = config.tokenizer_type
    if name not in _SETTINGS:
        raise UserError(f"--tokenizer-type must be one of {', '.join(TOKENIZER_TYPES)}, not {name}")
    foreign = () if name == "TikTokenizer" else _TIKTOKEN_SETTINGS
    for setting in ("tokenizer_model", "vocab_file", "merge_file", "vocab_size", *foreign):
        flag = "--" + setting.replace("_", "-")
        given, needed = getattr(config, setting, None) is not None, setting in _SETTINGS[name]
        if needed and not given:
            raise UserError(f"--tokenizer-type {name} needs {flag}")
        if given and not needed and setting != "vocab_size":
            raise UserError(f"--tokenizer-type {name} does not use {flag}; leave it out")
