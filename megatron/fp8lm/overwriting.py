"""No command writes over a file that it reads: the check, and the files that flags stand for."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron.fp8lm.errors import UserError

if TYPE_CHECKING:
    from megatron.fp8lm.config.schema import RunConfig
    from megatron.fp8lm.tokenizer.build import TokenizerSettings

_BESIDE_A_TOKENIZER = (
    *("tokenizer.json", "tokenizer.model", "fp8lm_tokenizer.json", "tokenizer_config.json", "config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_IN_A_CHECKPOINT = (
    *("fp8lm.json", "fp8lm_index.json", "SHA256SUMS", "tokenizer/*"),
    *(".metadata", "metadata.json", "common.pt", "*.distcp", "latest_checkpointed_iteration.txt"),
)


def refuse_overwriting(flag: str, output: str | Path | None, inputs: Iterable[str | Path]) -> None:
    """Raise if `output` is one of the `inputs` under any name or link, or is a directory that holds one.

    `inputs` is not read unless `output` exists.
    """
    if output is None or (written := _status(output)) is None:
        return
    is_directory = stat.S_ISDIR(written.st_mode)
    if not (is_directory or stat.S_ISREG(written.st_mode)):  # a terminal or /dev/null can be both read and written
        return
    for path in inputs:
        for place in Path(os.path.realpath(path)).parents if is_directory else [Path(path)]:
            if (read := _status(place)) is not None and os.path.samestat(read, written):
                raise UserError(f"{flag} would overwrite {path}, which is an input of this command: name another")


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.stat(os.path.realpath(path))  # "new/../file" is "file" once the command has made "new"
    except (OSError, ValueError):
        return None


def tokenizer_inputs(settings: TokenizerSettings) -> Iterator[Path]:
    yield from (Path(path) for path in (settings.tokenizer_model, settings.vocab_file, settings.merge_file) if path)
    if settings.tokenizer_model and settings.tokenizer_type in ("HuggingFaceTokenizer", "SavedTokenizer"):
        named = Path(settings.tokenizer_model)
        yield from ((named if named.is_dir() else named.parent) / name for name in _BESIDE_A_TOKENIZER)


def run_inputs(config: RunConfig) -> Iterator[str | Path]:
    """The files of a run's tokenizer, data and checkpoints."""
    yield from tokenizer_inputs(config.tokenizer)
    data = config.data
    for word in (*data.data_path, *data.train_data_path, *data.valid_data_path, *data.test_data_path):
        yield from (
            [word, *glob.glob(word, recursive=True)] if data.instruction_tuning else [f"{word}.bin", f"{word}.idx"]
        )
    yield from [data.chat_template] if data.chat_template not in (None, "plain") else []
    for root in map(Path, filter(None, {config.checkpoint.load, config.checkpoint.save})):
        for folder in (root, root / "release", *root.glob("iter_*"), *root.glob("fp8lm-takeover/iter_*")):
            for pattern in _IN_A_CHECKPOINT:
                yield from folder.glob(pattern)
