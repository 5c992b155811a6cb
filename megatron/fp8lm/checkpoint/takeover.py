"""Taking over a run from one of Megatron's checkpoints: its masters, moments, step, schedule and data position."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fp8.formats import Block
from megatron.fp8lm.checkpoint.directory import TAKEOVER_DIRECTORY, TRACKER
from megatron.fp8lm.checkpoint.manifest import data_key, has_manifest
from megatron.fp8lm.checkpoint.megatron_format.arguments import arguments_in
from megatron.fp8lm.checkpoint.megatron_format.optimizer_state import PARTS, WITHOUT_OPTIMIZER, OptimizerReader
from megatron.fp8lm.checkpoint.megatron_format.progress import SCHEDULE_FIELDS, read_progress
from megatron.fp8lm.checkpoint.megatron_format.windows import WindowReader
from megatron.fp8lm.checkpoint.reader import Checkpoint, stripes
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError

_WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
_ADAM_SETTINGS = ("adam_beta1", "adam_beta2", "adam_eps")
_SAMPLE_ORDER = ("seed", "seq_length", "data_path", "train_data_path", "split", "dataloader_type", "mock_data")
_CYCLIC_ORDER = ("data_sharding", "data_parallel_size", "micro_batch_size")
# Recorded flags that Megatron compares with its own when it resumes, and that our configuration does not keep.
_KEPT_ARGUMENTS = ("add_position_embedding", "tokenizer_type", "data_parallel_random_init")
_LAYOUT = ("tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size")


class MegatronCheckpoint(Checkpoint):
    """A stock checkpoint as a run to resume. It offers the weights alone until `open_optimizer` is called."""

    _shards: WindowReader

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        assert self.megatron_index is not None
        self._index = self.megatron_index
        self.arguments = arguments_in(self._index)
        self.progress = read_progress(self._index, self.arguments)

    @property
    def weights_only(self) -> bool:
        return self.progress is None

    @property
    def embeddings(self) -> int | None:
        """The rows that Megatron trains. They include the padding, whose logits are part of its softmax."""
        if _WORD_EMBEDDINGS not in self.parameters:
            return None
        rows, recorded = self.parameters[_WORD_EMBEDDINGS].shape[0], self.arguments.get("padded_vocab_size")
        return min(rows, recorded) if isinstance(recorded, int) else rows

    def open_optimizer(self) -> None:
        """From here on, `values` gives the masters and `moment` the moments."""
        reader = OptimizerReader(self._index, self.arguments)
        steps = None if self.progress is None else self.progress.adam_steps
        if steps is None:
            raise UserError(f"the optimizer in {self.directory} records no step count. {WITHOUT_OPTIMIZER}")
        self._shards = reader
        self.parameters = {
            name: replace(parameter, parts=dict.fromkeys(PARTS), steps=steps)
            for name, parameter in self.parameters.items()
        }

    def layout(self, name: str, part: str) -> tuple[torch.dtype, Block | None] | None:
        """The optimizer's state is read as FP32, however it was stored."""
        stored = super().layout(name, part)
        return (torch.float32, None) if stored and part in PARTS else stored

    def check_sums(self, rank: int, ranks: int) -> None:
        """Check this rank's share of the files' checksums. Reading a few rows of a chunk cannot."""
        self._shards.check_sums(self._shards.chunks(self._shards.tensors)[rank::ranks])

    def verify(self, *, with_optimizer: bool) -> None:
        self.check_sums(0, 1)
        for name, parameter in self.parameters.items():
            if data_key(name, "master") in self._shards.tensors:
                height, width = (1, *parameter.shape)[-2:]
                for rows in stripes(range(height), width):
                    self.values(name, rows)

    def training_state(self, config: RunConfig) -> dict[str, Any]:
        """The entries of a trainer's state dict that Megatron has a value for."""
        progress = self.progress
        assert progress is not None
        scheduler = progress.scheduler
        if scheduler.get("step_lr_rescale_schedule") and not config.checkpoint.override_opt_param_scheduler:
            raise UserError(
                f"{self.directory} was trained with a step_lr_rescale_schedule, which fp8-lm does not support: "
                "--override-opt-param-scheduler goes on with the flags' schedule"
            )
        schedule = asdict(config.schedule) | {name: scheduler[name] for name in SCHEDULE_FIELDS if name in scheduler}
        schedule["lr_warmup_steps"] = round(schedule["lr_warmup_steps"])  # a float under --lr-warmup-fraction
        return {
            "iteration": progress.iteration,
            "consumed_samples": progress.consumed_train_samples,
            "optimizer_steps": progress.iteration,
            "schedule": schedule,
            "schedule_samples": scheduler.get("num_steps", progress.consumed_train_samples),
            "loss_scale": progress.loss_scale,
        }

    def lineage(self) -> dict[str, Any]:
        """What our checkpoints keep of Megatron's run, so that an export can give it back."""
        assert self.progress is not None
        kept = {name: self.arguments.get(name) for name in _KEPT_ARGUMENTS}
        return {
            "iteration": self.progress.iteration,
            "consumed_valid_samples": self.progress.consumed_valid_samples,
            "lr_warmup_steps": self.progress.scheduler.get("lr_warmup_steps"),
            "arguments": {name: value for name, value in kept.items() if isinstance(value, bool | str)},
            "layout": {name: size for name in _LAYOUT if isinstance(size := self.arguments.get(name), int)},
        }

    def notices(self, config: RunConfig, vocab_size: int) -> Iterator[str]:
        """Where the flags will not go on as Megatron would have."""
        recorded = self.arguments
        sections = (config.optimizer, config.model, config.parallel, config.data, config.training)
        own = {name: value for section in sections for name, value in asdict(section).items()}

        def changes(names: tuple[str, ...]) -> str:
            given = [name for name in names if recorded.get(name) is not None and own.get(name) not in (None, ())]
            changed = [name for name in given if _words(recorded[name]) != _words(own[name])]
            return "; ".join(f"{name} was {recorded[name]!r:.80} and is {own[name]!r:.80}" for name in changed)

        if changed := changes(_SAMPLE_ORDER + (_CYCLIC_ORDER if config.data.dataloader_type == "cyclic" else ())):
            yield f"the data differs from Megatron's run ({changed}), so some samples may be repeated or missed"
        if changed := changes(_ADAM_SETTINGS):
            yield f"Adam follows the flags, where Megatron would keep the checkpoint's settings: {changed}"
        multiple, ranks = recorded.get("make_vocab_size_divisible_by"), recorded.get("tensor_model_parallel_size")
        if (
            isinstance(multiple, int)
            and isinstance(ranks, int)
            and (self.embeddings or 0) - vocab_size > multiple * ranks
        ):
            yield f"the checkpoint has {self.embeddings} embeddings for only {vocab_size} tokens: check the tokenizer"


def open_checkpoint(directory: Path) -> Checkpoint:
    """Ours, or a stock one as a run to resume."""
    return Checkpoint(directory) if has_manifest(directory) else MegatronCheckpoint(directory)


def overtaken_notices(directory: Path) -> list[str]:
    """For a checkpoint of a takeover, if Megatron has saved a later one in the directory above."""
    with suppress(OSError, ValueError):
        takeover, iteration = directory.parent, int(directory.name.removeprefix("iter_"))
        if takeover.name == TAKEOVER_DIRECTORY and (later := int((takeover.parent / TRACKER).read_text())) > iteration:
            return [
                f"Megatron's own run in {takeover.parent} is further on, at iteration {later}: "
                f"--ckpt-step {later} loads that instead"
            ]
    return []


def _words(value: object) -> list[str]:
    """A setting in a form that does not depend on how a parser stored it."""
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in str(item).replace(",", " ").split()]
