"""Choosing the checkpoint that a run starts from, and loading it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron.fp8lm.checkpoint import state
from megatron.fp8lm.checkpoint.compatibility import check_optimizer, check_settings, check_weights
from megatron.fp8lm.checkpoint.directory import (
    TAKEOVER_DIRECTORY,
    TRACKER,
    checkpoints_in,
    is_checkpoint,
    own_directory,
)
from megatron.fp8lm.checkpoint.foreign import check_fresh_start
from megatron.fp8lm.checkpoint.manifest import Manifest, has_manifest
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.checkpoint.reader import Checkpoint
from megatron.fp8lm.checkpoint.shards import DamagedCheckpoint
from megatron.fp8lm.checkpoint.state import TrainingState
from megatron.fp8lm.checkpoint.takeover import MegatronCheckpoint, open_checkpoint, overtaken_notices
from megatron.fp8lm.config.schema import CheckpointConfig, RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

_LAYOUT = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "data_parallel_size", "context_parallel_size")
_EXPERT_LAYOUT = ("expert_model_parallel_size", "expert_tensor_parallel_size")


@dataclass(frozen=True)
class Source:
    candidates: list[Path]  # newest first; empty for a run that starts from random weights
    options: CheckpointConfig  # as they apply to these candidates
    is_save_directory: bool


def origin(options: CheckpointConfig) -> str | None:
    """What a checkpoint records of --load, by which the same command later knows its own checkpoints."""
    return None if options.load is None else os.path.realpath(options.load)


def choose_source(options: CheckpointConfig, run: RunConfig | None = None) -> Source:
    """A --save directory that holds checkpoints is resumed or refused, never overwritten.

    `run` is the configuration that `options` belong to. It tells a second rollback from the first one's requeued job.
    """
    in_place = options.save is not None and os.path.realpath(options.save) == origin(options)
    if in_place and _has_rolled_back(options, run):
        options = replace(options, ckpt_step=None)
    saved = [] if options.save is None else checkpoints_in(Path(options.save), options.ckpt_step if in_place else None)
    if saved and not options.finetune and Path(str(origin(options))).parent == Path(str(options.save)).resolve():
        saved = checkpoints_in(own_directory(Path(str(options.save))))  # --load may name one of Megatron's in --save
    if saved and in_place:
        if options.finetune or _holds_no_run(saved[0]):
            raise UserError(f"a run from the weights in {options.load} starts at iteration 0: --save it elsewhere")
        if own_directory(saved[0].parent).name != TAKEOVER_DIRECTORY and _is_stock(saved[0]):
            raise UserError(f"{options.save} mixes Megatron's checkpoints with ours: --save this run elsewhere")
        return Source(saved, options, is_save_directory=True)
    if saved and options.load is not None and _descends_from_load(_newest_record(saved), options):
        return Source(
            saved, replace(options, finetune=False, no_load_optim=False, no_load_rng=False), is_save_directory=True
        )
    if saved:
        raise UserError(
            f"--save {options.save} already holds checkpoints: resume them with --load {options.save} (and "
            "--ckpt-step N for an earlier one), or save to another directory"
        )
    if options.load is None:
        return Source([], options, is_save_directory=False)
    candidates = checkpoints_in(Path(options.load), options.ckpt_step)
    if not candidates:
        check_fresh_start(Path(options.load), is_save_directory=in_place)
        if options.finetune or options.exit_on_missing_checkpoint:
            raise UserError(f"--load {options.load} holds no checkpoint")
    return Source(candidates, options, is_save_directory=False)


def _has_rolled_back(options: CheckpointConfig, run: RunConfig | None) -> bool:
    """Whether this command has gone back to --ckpt-step before and saved since. To do so again would only lose work."""
    if options.ckpt_step is None:
        return False
    try:
        record = _newest_record(checkpoints_in(Path(str(options.save))))
    except UserError:  # --ckpt-step overrides a tracker that cannot be read
        return False
    if record is None or record["origin"] != origin(options):
        return False
    saved = RunConfig.from_dict(record["config"])
    if saved.checkpoint.ckpt_step != options.ckpt_step:
        return False
    if run is None or _course(saved) == _course(run):
        return True
    if record.get("healthy", True):  # the flag is more likely left over than meant
        raise UserError(
            f"this run has gone back to --ckpt-step {options.ckpt_step} before, and is healthy at iteration "
            f"{record['state']['iteration']}: remove the flag to go on from there under the new settings, or write "
            f"{options.ckpt_step} in {own_directory(Path(str(options.save))) / TRACKER} to go back again"
        )
    return False


def _course(run: RunConfig) -> tuple[object, ...]:
    """What one changes to get past a divergence."""
    data = replace(run.data, num_workers=0, data_cache_path=None, mmap_bin_files=True)
    return run.model, run.precision, run.optimizer, run.schedule, data, run.training.batches, run.training.seed


def _descends_from_load(record: dict[str, Any] | None, options: CheckpointConfig) -> bool:
    if record is None or record["origin"] != origin(options):
        return False
    return options.ckpt_step in (None, record["config"]["checkpoint"].get("ckpt_step"))


def _is_stock(path: Path) -> bool:
    return not has_manifest(path) and is_checkpoint(path)


def _holds_no_run(path: Path) -> bool:
    """Whether it holds weights alone, as an imported model does."""
    try:
        return "state" not in Manifest(path).run if has_manifest(path) else MegatronCheckpoint(path).weights_only
    except DamagedCheckpoint:
        return False


def _newest_record(candidates: list[Path]) -> dict[str, Any] | None:
    for path in candidates:
        with suppress(DamagedCheckpoint):
            return Manifest(path).run
    return None


class Loader:
    """Holds the newest candidate that has shown no damage so far. Collective throughout."""

    def __init__(
        self, source: Source, config: RunConfig, tokenizer: Tokenizer, ranks: Ranks, say: Callable[[str], None]
    ) -> None:
        self.source, self.config, self.tokenizer, self.ranks, self.say = source, config, tokenizer, ranks, say
        self.damaged: list[Path] = []
        self._open_next()

    def load(self, trainer: TrainingState, data_fingerprint: str) -> None:
        own = self.ranks.gather({entry.name: entry.partition.shape for entry in trainer.entries})
        shapes = {name: shape for part in own for name, shape in part.items()}
        self._with_first_intact(trainer, shapes, lambda: self._restore(trainer, data_fingerprint))

    def rehearse(self, trainer: TrainingState, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Make every check of `load` and move `trainer` to the checkpoint's step, but leave its tensors alone.

        `shapes` are those of the whole model.
        """

        def verify() -> None:
            self.say(f"reading {self.checkpoint.directory}")
            self.checkpoint.verify(with_optimizer=self._with_optimizer)
            self.say(f"would load {self.checkpoint.directory}")

        self._with_first_intact(trainer, shapes, verify)

    def lineage(self) -> dict[str, Any] | None:
        """What the run keeps of Megatron's, if it or one of its earlier launches took over from that."""
        if not self._resumes:
            return None
        checkpoint = self.checkpoint
        return checkpoint.lineage() if isinstance(checkpoint, MegatronCheckpoint) else checkpoint.run.get("megatron")

    @property
    def _resumes(self) -> bool:
        return not (self.source.options.finetune or self.checkpoint.weights_only)

    @property
    def resumed_run(self) -> Mapping[str, Any]:
        """The record of the run that goes on. Empty if only weights are loaded, or the checkpoint has no record."""
        return self.checkpoint.run if self._resumes and not self.checkpoint.is_stock else {}

    @property
    def _with_optimizer(self) -> bool:
        return self._resumes and self.checkpoint.has_optimizer and not self.source.options.no_load_optim

    def _with_first_intact(
        self, trainer: TrainingState, shapes: Mapping[str, tuple[int, ...]], read: Callable[[], None]
    ) -> None:
        fresh = trainer.state_dict()
        while True:
            self.ranks.first(lambda: check_weights(self.checkpoint, shapes))
            trainer.load_state_dict(self._run_state(fresh) if self._resumes else fresh)
            try:
                read()
                break
            except DamagedCheckpoint as error:
                self._pass_over(error)
                self._open_next()
        for notice in self._notices:
            self.say(notice)

    def _open_next(self) -> None:
        while True:
            try:
                self.checkpoint, self._notices = self.ranks.each(self._open)
                return
            except DamagedCheckpoint as error:
                self._pass_over(error)

    def _open(self) -> tuple[Checkpoint, list[str]]:
        checkpoint, options = open_checkpoint(self.source.candidates[len(self.damaged)]), self.source.options
        wants_optimizer = checkpoint.has_optimizer and not (options.finetune or options.no_load_optim)
        if checkpoint.is_stock and checkpoint.weights_only and wants_optimizer:
            raise UserError(
                f"{checkpoint.directory} is from stock Megatron, and records no step and data position to resume: "
                "add --finetune to start from its weights at iteration 0"
            )
        if wants_optimizer and not checkpoint.weights_only:
            check_optimizer(checkpoint, self.config.optimizer)
        notices = check_settings(checkpoint, self.config.model, self.tokenizer)
        if isinstance(checkpoint, MegatronCheckpoint) and not (options.finetune or checkpoint.weights_only):
            notices += checkpoint.notices(self.config, self.tokenizer.vocab_size)
            if wants_optimizer:
                checkpoint.open_optimizer()
        notices += overtaken_notices(checkpoint.directory)
        if (step := self.config.checkpoint.ckpt_step) != options.ckpt_step:
            notices.append(
                f"these flags have rolled back to --ckpt-step {step} before, so their run goes on; "
                f"to go back again, change one or write {step} in {TRACKER}"
            )
        return checkpoint, notices

    def _pass_over(self, error: DamagedCheckpoint) -> None:
        path, *earlier = self.source.candidates[len(self.damaged) :]
        self.damaged.append(path)
        if not earlier:
            alone = "there is no earlier one" if self.source.options.ckpt_step is None else "--ckpt-step names it"
            raise UserError(f"checkpoint {path.name} is damaged, and {alone}: {error}") from error
        self.say(f"checkpoint {path.name} is damaged: {error}; trying {earlier[0].name}")

    def _restore(self, trainer: TrainingState, data_fingerprint: str) -> None:
        checkpoint, ranks, with_optimizer = self.checkpoint, self.ranks, self._with_optimizer
        if isinstance(checkpoint, MegatronCheckpoint):
            ranks.each(partial(checkpoint.check_sums, ranks.rank, ranks.size))
        same_layout = (
            with_optimizer
            and not checkpoint.is_stock
            and all(
                checkpoint.run["config"]["parallel"].get(name, 1) == getattr(self.config.parallel, name)
                for name in _LAYOUT
            )
        )
        if same_layout and self.config.model.num_experts is not None:
            saved = checkpoint.run["config"]["parallel"]
            same_layout = all(saved[name] == getattr(self.config.parallel, name) for name in _EXPERT_LAYOUT)
        scaling = ranks.each(lambda: checkpoint.scaling_state(ranks.rank) if same_layout else {})
        exact = ranks.all(ranks.each(lambda: state.restore(trainer, checkpoint, with_optimizer)))
        trainer.optimizer.load_scaling_state(scaling)
        trainer.optimizer.gather_weights()

        if not self._resumes:
            self.say(f"loaded the weights of {checkpoint.directory}; starting at iteration 0 with a new optimizer")
            return
        converted = "" if exact else ", converted to this layout and these formats"
        if checkpoint.is_stock:
            converted = f", taking over Megatron's run at sample {trainer.consumed_samples}"
        self.say(f"resumed at iteration {trainer.iteration} from {checkpoint.directory}{converted}")
        if not with_optimizer:
            cause = "--no-load-optim" if self.source.options.no_load_optim else "it was saved with --no-save-optim"
            self.say(f"{self.config.optimizer.optimizer.title()}'s moments start from zero: {cause}")
        if checkpoint.is_stock:
            return
        # A run with phases builds its data only once it knows its iteration, and then compares for itself.
        other_data = checkpoint.run["data"] != data_fingerprint and not self.config.data.phase_transition_iterations
        if other_data:
            self.say(
                f"the training samples or their order differ from the saved run's; continuing at sample "
                f"{trainer.consumed_samples}, so some may be repeated or missed"
            )
        if other_data or checkpoint.config().model != self.config.model:
            trainer.watch.expect_another_level()

    def _run_state(self, fresh: dict[str, Any]) -> dict[str, Any]:
        """The saved state, and the new run's own where there is none or the flags say so."""
        options, checkpoint, with_optimizer = self.source.options, self.checkpoint, self._with_optimizer
        if isinstance(checkpoint, MegatronCheckpoint):  # it has a loss scale only if that was dynamic
            saved, same_dtype = checkpoint.training_state(self.config), True
        else:
            saved = checkpoint.run["state"]
            same_dtype = checkpoint.run["config"]["precision"]["dtype"] == self.config.precision.dtype
        own = ["seed"] if options.no_load_rng else []
        if not with_optimizer and not options.use_checkpoint_opt_param_scheduler:
            own.append("schedule")
        if not with_optimizer or not same_dtype:
            own.append("loss_scale")
        return {**fresh, **{key: value for key, value in saved.items() if key not in own}}
