"""The runs of a comparison, and what each keeps in its folder, so that the same command goes on where it stopped.

OUTPUT/LEVEL/seed-N/run.json         where it started, its settings and, once it has ended, its result
                    metrics.jsonl    as --metrics-file writes it
                    checkpoints/     until it has ended
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron.fp8lm.checkpoint.compatibility import check_optimizer
from megatron.fp8lm.checkpoint.directory import checkpoints_in
from megatron.fp8lm.checkpoint.shards import DamagedCheckpoint
from megatron.fp8lm.checkpoint.takeover import MegatronCheckpoint, open_checkpoint
from megatron.fp8lm.compare.flags import FIGURES, PAGE, Comparison, folder_name
from megatron.fp8lm.config import LoggingConfig, RunConfig
from megatron.fp8lm.data.atomic_file import AtomicFile
from megatron.fp8lm.errors import UserError

VERSION = 1
RECORD, METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"
_LOGS, _VALIDATIONS, _SAVES = 50, 4, 4  # in a run, unless the flags give those intervals


@dataclass(frozen=True)
class Start:
    """Where all runs begin. It is recorded, because a run that is still going adds checkpoints to --load."""

    load: str | None = None
    checkpoint: str | None = None  # None for random weights
    iteration: int = 0


@dataclass(frozen=True)
class Result:
    diverged: bool = False
    parameters: int = 0
    state_bytes: int = 0  # weights, gradients and optimizer state, on the rank that has most
    data: str = ""  # the fingerprint of the training samples and their order
    device: str = ""


@dataclass(frozen=True)
class Record:
    start: Start
    config: RunConfig
    result: Result | None


def _folder(comparison: Comparison, level: str, seed: int) -> Path:
    return comparison.output / folder_name(level) / f"seed-{seed}"


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
        if values["version"] > VERSION:
            raise UserError(f"{path} has format {values['version']}, and this release reads up to {VERSION}: upgrade")
        result = values["result"] and Result(**values["result"])
        return Record(Start(**values["start"]), RunConfig.from_dict(values["config"]), result)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}): delete {folder} to train that run again") from None


def _run_folders(output: Path) -> list[Path]:
    return sorted(path.parent for path in output.glob(f"*/seed-*/{RECORD}"))


def check_output(output: Path) -> None:
    """A report is replaced only where it is a comparison's."""
    for path in (output / PAGE, output / FIGURES):
        if os.path.lexists(path) and not _run_folders(output):
            raise UserError(f"--output {output} holds {path.name} and no comparison: name another folder")


def check_optimizers(comparison: Comparison, start: Start) -> None:
    """What loading would say, before any level has been trained in vain."""
    options = comparison.baseline.checkpoint
    if start.checkpoint is not None and not (options.finetune or options.no_load_optim):
        checkpoint = open_checkpoint(Path(start.checkpoint))
        for config in comparison.levels.values() if checkpoint.has_optimizer and not checkpoint.weights_only else ():
            check_optimizer(checkpoint, config.optimizer)


def find_start(comparison: Comparison) -> Start:
    options = comparison.baseline.checkpoint
    if options.load is None:
        return Start()
    load = os.path.realpath(options.load)
    for record in map(read_record, _run_folders(comparison.output)):
        if record is not None and record.start.load == load and options.ckpt_step is None:
            return record.start
    for path in checkpoints_in(Path(load), options.ckpt_step):
        try:
            checkpoint = open_checkpoint(path)
        except DamagedCheckpoint as error:
            raise UserError(f"checkpoint {path} is damaged: {error}; name another with --ckpt-step") from None
        if options.finetune or checkpoint.weights_only:
            return Start(load, str(path))
        if isinstance(checkpoint, MegatronCheckpoint) and checkpoint.progress is not None:
            return Start(load, str(path), checkpoint.progress.iteration)
        return Start(load, str(path), checkpoint.run["state"]["iteration"])
    if options.finetune or options.exit_on_missing_checkpoint or not comparison.may_start_afresh:
        raise UserError(f"--load {options.load} holds no checkpoint")
    return Start(load)


def from_start(config: RunConfig, comparison: Comparison, start: Start) -> RunConfig:
    """`config` with the comparison's first and last step, and with nowhere to save yet."""
    training, logging, options = config.training, config.logging, config.checkpoint
    left = training.train_iters - start.iteration
    if left < (comparison.steps or 1):
        raise UserError(
            f"the flags' run ends at iteration {training.train_iters} and the comparison starts at {start.iteration}: "
            "lengthen the run" + (f", or lower --steps {comparison.steps}" if left > 0 else "")
        )
    steps = comparison.steps or left
    if comparison.steps is not None:
        training = replace(training, train_iters=start.iteration + steps, counts_samples=False)
    if any(start.iteration < step < training.train_iters for step in config.data.phase_transition_iterations):
        raise UserError("a comparison cannot cross --phase-transition-iterations: end it sooner with --steps")
    if "eval_interval" not in comparison.given:
        training = replace(training, eval_interval=-(-steps // _VALIDATIONS))
    if "log_interval" not in comparison.given:
        every = min(-(-steps // _LOGS), LoggingConfig.log_interval)
        logging = replace(logging, log_interval=every)
        if "health_interval" not in comparison.given:
            logging = replace(logging, health_interval=-(-LoggingConfig.health_interval // every) * every)
    options = replace(
        options,
        load=start.checkpoint,
        ckpt_step=None,
        save=None,
        save_interval=options.save_interval if "save_interval" in comparison.given else -(-steps // _SAVES),
        keep_last_checkpoints=1,
    )
    notices = config.notices
    if training.train_iters <= (config.precision.fp4_until_iteration or 0) < config.training.train_iters:
        notices += ("--fp4-until-iteration has no effect here: --steps ends the run before the switch.",)
    return replace(config, training=training, logging=logging, checkpoint=options, notices=notices)


@dataclass(frozen=True)
class Run:
    """One level under one seed."""

    level: str
    folder: Path
    start: Start
    config: RunConfig

    @staticmethod
    def of(comparison: Comparison, level: str, config: RunConfig, start: Start, index: int) -> Run:
        """`config` comes from `from_start`. The first seed goes on with a checkpoint's noise, and the others do not."""
        seed = config.training.seed + index
        folder = _folder(comparison, level, seed)
        saves = str(folder / CHECKPOINTS)
        options = config.checkpoint
        options = replace(options, save=saves, load=options.load or saves, no_load_rng=options.no_load_rng or index > 0)
        config = replace(
            config,
            training=replace(config.training, seed=seed),
            logging=replace(config.logging, metrics_file=str(folder / METRICS)),
            checkpoint=options,
        )
        return Run(level, folder, start, config)

    @property
    def seed(self) -> int:
        return self.config.training.seed

    def result(self) -> Result | None:
        """None until it has ended. Raises if the folder holds a run of other settings."""
        record = read_record(self.folder)
        if record is None:
            return None
        then, now = _course(record.start, record.config), _course(self.start, self.config)
        if changed := [f"{name} was {then[name]} and is {value}" for name, value in now.items() if then[name] != value]:
            raise UserError(
                f"{self.folder} was trained under other flags ({'; '.join(changed[:3])}): use those, "
                "or another --output"
            )
        return record.result

    def write(self, result: Result | None) -> None:
        record = {"version": VERSION, **asdict(Record(self.start, self.config, result))}
        write_file(self.folder / RECORD, json.dumps(record, indent=1))


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with AtomicFile(path) as file:
            file.stream.write(text.encode(errors="replace"))
            file.commit()
    except OSError as error:
        raise UserError(f"--output: {path} cannot be written: {error.strerror or error}") from None


def _course(start: Start, config: RunConfig) -> dict[str, Any]:
    """The settings that decide a run's figures, by name."""
    values = config.to_dict()
    course = {"the checkpoint": start.checkpoint, **values["precision"].pop("recipe")}
    for part in ("model", "parallel", "precision", "optimizer", "training", "data", "schedule"):
        course |= values[part]
    course["log_interval"] = config.logging.log_interval  # paired runs must average the same steps
    course |= {name: values["checkpoint"][name] for name in ("finetune", "no_load_optim")}
    for name in ("num_workers", "data_cache_path", "mmap_bin_files", "distributed_timeout_minutes", "dry_run"):
        del course[name]
    return course
