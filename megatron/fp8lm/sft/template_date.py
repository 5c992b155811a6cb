"""The date that a chat template's `strftime_now` writes. It is the same on every rank, and for the whole of a run.

It is one of the tokenizer's settings, so checkpoints carry it along with the template.
"""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer, tokenizer_from_files

SETTING = "chat_template_date"


def today() -> str:
    return datetime.date.today().isoformat()


class TemplateDate:
    """Keep this object until the ranks have joined: rank 0 may host the store through which they agreed."""

    def __init__(self, config: RunConfig | None = None, given: str | None = None) -> None:
        """`given` is --chat-template-date. Without a `config`, this process is alone and is not tuning."""
        self._config = config
        self._store: Any = None
        try:
            self._given = given and datetime.date.fromisoformat(given).isoformat()
        except ValueError:
            raise UserError(f"--chat-template-date {given} is not a date: write it as YYYY-MM-DD") from None

    def apply(self, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer with a date for its template: the given one, or else the run's, or else today's."""
        template = tokenizer.settings["chat_template"]
        if "strftime_now" not in template:
            if self._given:
                raise UserError("--chat-template-date does not apply: the chat template never calls strftime_now")
            return tokenizer.with_settings(**{SETTING: None}) if SETTING in tokenizer.settings else tokenizer
        saved = tokenizer.settings
        if self._config is not None and self._config.data.instruction_tuning:
            saved = _resumed_settings(self._config)
            # A run that began without a date took the template's own default, and must keep its tokens.
            if not self._given and saved.get("chat_template") == template and not saved.get(SETTING):
                return tokenizer.with_settings(**{SETTING: None})
        return tokenizer.with_settings(**{SETTING: self._given or saved.get(SETTING) or self._agreed_today()})

    def _agreed_today(self) -> str:
        """That of the first rank to ask: ranks may start on both sides of midnight, or in different time zones."""
        config = self._config
        if config is None or config.parallel.world_size == 1 or config.training.dry_run:
            return today()
        from megatron.fp8lm.parallel.network import launch_store

        self._store, *_ = launch_store(datetime.timedelta(minutes=config.parallel.distributed_timeout_minutes))
        return str(self._store.compare_set(SETTING, "", today()).decode())


def _resumed_settings(config: RunConfig) -> Mapping[str, Any]:
    """The tokenizer's settings in the newest intact checkpoint in --save, which a tuning run always resumes."""
    from megatron.fp8lm.checkpoint import DamagedCheckpoint, checkpoints_in
    from megatron.fp8lm.checkpoint.manifest import Manifest

    if config.checkpoint.save is None:
        return {}
    for path in checkpoints_in(Path(config.checkpoint.save)):
        with contextlib.suppress(DamagedCheckpoint):
            return tokenizer_from_files(Manifest(path).tokenizer_files()).settings
    return {}
