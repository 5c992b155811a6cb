"""Feeds the trainer: this rank's micro-batches, the steps that are left out, validation, and phases of the data."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data import Batch, Datasets, batches
from megatron.fp8lm.data.loader import Samples
from megatron.fp8lm.data.phases import phase_after, phases
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics import Reporter
from megatron.fp8lm.training.trainer import Trainer


@contextlib.contextmanager
def open_batches(trainer: Trainer, samples: Samples | None, start: int = 0) -> Iterator[Iterator[Batch] | None]:
    """This rank's micro-batches from sample `start` on; None on a stage that needs none."""
    if samples is None or not trainer.reads_data:
        yield None
        return
    config, topology = trainer.config, trainer.topology
    stream = batches(
        samples,
        consumed_samples=start,
        micro_batch_size=config.training.micro_batch_size,
        dp_rank=topology.dp_rank,
        dp_size=topology.dp_size,
        num_workers=config.data.num_workers,
        pin_memory=topology.device.type == "cuda",
    )
    with contextlib.closing(stream):
        yield stream


class TrainingFeed:
    """The stream of training micro-batches, from where the trainer stands."""

    def __init__(self, trainer: Trainer, samples: Samples | None) -> None:
        self._trainer = trainer
        self._samples = samples
        self._open = contextlib.ExitStack()
        self._restart()

    def _restart(self) -> None:
        self._open.close()
        self.stream = self._open.enter_context(
            open_batches(self._trainer, self._samples, self._trainer.consumed_samples)
        )

    def leave_out_step(self) -> None:
        """Move the iteration and the data on by a step, and nothing else, as Megatron does.

        The stream starts again behind the step's samples, so they need not even be readable.
        """
        trainer = self._trainer
        trainer.consumed_samples += trainer.config.training.batches.size_at(trainer.consumed_samples)
        trainer.iteration += 1
        self._restart()

    def close(self) -> None:
        self._open.close()


def read_again(trainer: Trainer, data: Samples | None, start: int, samples: int) -> list[Batch] | None:
    """This rank's part of a global batch, or None if it cannot be read: data that has gone must not cost a save."""
    count = samples // (trainer.config.training.micro_batch_size * trainer.topology.dp_size)
    with contextlib.suppress(OSError, UserError), open_batches(trainer, data, start) as stream:
        return list(itertools.islice(stream or (), count))
    return None


def samples_needed(trainer: Trainer) -> int:
    """The length of the training data that the rest of the run, or of its phase, reads."""
    transitions = (step for step in trainer.config.data.phase_transition_iterations if step > trainer.iteration)
    steps = max(0, min([trainer.last_iteration, *transitions]) - trainer.iteration)
    consumed = trainer.consumed_samples
    return consumed + trainer.config.training.batches.after(consumed).samples_after(steps)


def check_remaining(trainer: Trainer, train: Samples | None, reporter: Reporter) -> None:
    """The data was sized for this command's batches, and a checkpoint may have consumed it in larger ones."""
    steps, consumed = trainer.last_iteration - trainer.iteration, trainer.consumed_samples
    if steps <= 0:
        reporter.message(f"nothing is left to train: the checkpoint is at iteration {trainer.iteration}")
        return
    if train is not None and (needed := samples_needed(trainer)) > len(train):
        raise UserError(
            f"the checkpoint has consumed {consumed} samples, so {steps} more steps need {needed}, and these flags "
            f"make {len(train)}: keep its --global-batch-size, or give the length with --train-samples"
        )


def check_phase(trainer: Trainer, resumed: Mapping[str, Any]) -> None:
    """The position within a phase follows from the iteration, which holds only while the batch sizes stay."""
    config, iteration = trainer.config, trainer.iteration
    batches = config.training.batches
    changed = "config" in resumed and RunConfig.from_dict(resumed["config"]).training.batches != batches
    off_schedule = len(batches.stages) > 1 and batches.samples_after(iteration) != trainer.consumed_samples
    if off_schedule or (changed and iteration != phase_after(config, iteration).start):
        raise UserError(
            "--phase-transition-iterations needs the checkpoint's batch sizes: they can change only at a transition, "
            "and only to a constant --global-batch-size"
        )


def enter_phase(trainer: Trainer, datasets: Datasets, resumed: Mapping[str, Any], reporter: Reporter) -> None:
    """Say where the run stands in its phase. `resumed` is the record of the checkpoint, and empty without one."""
    every, phase = phases(trainer.config), phase_after(trainer.config, trainer.iteration)
    reporter.message(
        f"phase {every.index(phase) + 1} of {len(every)}: iterations {phase.start + 1} to {phase.end}, "
        f"from sample {trainer.consumed_samples - datasets.first_sample} of its {phase.samples}"
    )
    saved, is_start = resumed.get("data"), trainer.iteration == phase.start
    if saved == datasets.fingerprint:
        if is_start and phase.start:
            reporter.message("Warning: this phase names the same data as the last, and repeats its samples in order.")
    elif saved is not None or is_start:
        trainer.watch.expect_another_level()
        if not is_start:
            reporter.message("the phase's samples or their order differ from the saved run's: some may be repeated")


def validate(trainer: Trainer, datasets: Datasets, reporter: Reporter, label: str = "") -> None:
    """With several sets, the loss that stands for them all is the mean of theirs."""
    losses = {name: _validation_loss(trainer, samples) for name, samples in datasets.valid_sets.items()}
    if losses:
        reporter.validation(trainer.iteration, statistics.fmean(losses.values()), label, losses)
    elif datasets.valid is not None and (trainer.config.training.eval_iters or trainer.config.data.full_validation):
        reporter.validation(trainer.iteration, _validation_loss(trainer, datasets.valid), label)


def _validation_loss(trainer: Trainer, samples: Samples) -> float:
    with open_batches(trainer, samples) as stream:
        if trainer.config.data.full_validation:
            return trainer.batch_loss(stream, len(samples))
        return trainer.evaluate(stream)


def evaluate_test_set(trainer: Trainer, datasets: Datasets, reporter: Reporter) -> None:
    if datasets.test is not None and trainer.config.training.eval_iters:
        with open_batches(trainer, datasets.test) as stream:
            reporter.validation(trainer.iteration, trainer.evaluate(stream), "test set")
