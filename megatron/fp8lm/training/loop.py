"""From a configuration to the end of the run: set up, resume, step, log, validate, save, stop."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict

from megatron.fp8lm.checkpoint import Checkpointer
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.config.schema import RunConfig, TrainingConfig
from megatron.fp8lm.data import Batch, Datasets, batches, build_datasets
from megatron.fp8lm.data.loader import Samples
from megatron.fp8lm.errors import Diverged, UserError
from megatron.fp8lm.metrics import Reporter
from megatron.fp8lm.parallel.topology import check_agreement, join
from megatron.fp8lm.stopping import StopConditions
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.training.interval import Interval
from megatron.fp8lm.training.process import (
    Profiler,
    check_devices,
    collect_garbage,
    hardware_queue_notices,
    nvtx_notices,
    process_settings,
)
from megatron.fp8lm.training.summary import summarize
from megatron.fp8lm.training.trainer import Trainer, resolve_recipe

MOST_SKIPPED_IN_A_ROW = TrainingConfig.divergence_patience  # unless --divergence-patience says otherwise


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


def run(config: RunConfig, tokenizer: Tokenizer, stop: StopConditions, datasets: Datasets | None = None) -> None:
    """Without `datasets`, they are built from the token files that `config` names."""
    with process_settings(config.training), join(config) as topology, contextlib.ExitStack() as stack:
        reporter = stack.enter_context(Reporter(config, is_writer=topology.rank == 0))
        device = topology.device
        for notice in [*stop.notices, *hardware_queue_notices(config, device), *nvtx_notices(config, device)]:
            reporter.message(notice)
        checkpoints = stack.enter_context(Checkpointer(config, topology, tokenizer, reporter.message))
        recipe, _ = resolve_recipe(config, topology.device)
        check_agreement(asdict(recipe), topology.control, "have different GPUs")
        check_devices(recipe, topology)
        datasets = datasets or build_datasets(config, tokenizer)
        check_agreement({"fingerprint": datasets.fingerprint}, topology.control, "see different training data")
        trainer = Trainer(config, tokenizer, topology)
        reporter.message(summarize(trainer))
        if not (checkpoints.will_load and checkpoints.load(trainer, datasets.fingerprint)):
            trainer.initialize()
        reporter.resume_at(trainer.iteration, trainer.consumed_samples, trainer.last_iteration)
        _end_if_diverged(trainer, reporter, checkpoints)
        check_remaining(trainer, datasets.train, reporter)
        if train(trainer, datasets, reporter, checkpoints, stop):
            _validate(trainer, datasets.valid, reporter, "validation set")
            _validate(trainer, datasets.test, reporter, "test set")
        trainer.optimizer.finish_weights()


def samples_needed(trainer: Trainer) -> int:
    """The length of the training data that the rest of the run reads."""
    steps, consumed = max(0, trainer.last_iteration - trainer.iteration), trainer.consumed_samples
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


def train(
    trainer: Trainer, datasets: Datasets, reporter: Reporter, checkpoints: Checkpointer, stop: StopConditions
) -> bool:
    """Step until the last iteration, and return True, or until something asks the run to stop."""
    config, topology, training = trainer.config, trainer.topology, trainer.config.training
    interval, saving, end = Interval(trainer, reporter), config.checkpoint, trainer.last_iteration
    unsaved = False  # whether any step was applied since the last save
    with (
        open_batches(trainer, datasets.train, trainer.consumed_samples) as stream,
        Profiler(config, topology.rank, topology.device) as profiler,
    ):
        while trainer.iteration < end:
            profiler.before_step(trainer.iteration)
            interval.results.append(result := trainer.train_step(stream))
            iteration = trainer.iteration
            unsaved = unsaved or not result.skipped
            reporter.advance(iteration)
            if result.origin is not None:
                reporter.skipped(iteration, result.origin)
            reason = stop.agree(iteration, topology.control)
            last = reason is not None or iteration == end or trainer.watch.verdict is not None
            if last or iteration % config.logging.log_interval == 0 or result.health is not None:
                reporter.step(interval.report())
            # Saving the same weights again would only push older checkpoints, the way back, out of those kept.
            due = unsaved and saving.save_interval is not None and iteration % saving.save_interval == 0
            if last or (due and saving.save is not None):
                with interval.paused("save-checkpoint" if saving.save else None), stop.saving():
                    _judge_and_save(trainer, datasets, checkpoints, result.samples, last=last)
                unsaved = False
                _end_if_diverged(trainer, reporter, checkpoints)
            validating = iteration % training.eval_interval == 0 and iteration < end and not stop.is_urgent
            if validating:
                with interval.paused("evaluate" if training.eval_iters else None):
                    _validate(trainer, datasets.valid, reporter)
            checkpoints.poll()
            collect_garbage(training, iteration, validating)
            if reason is not None and iteration < end:
                reporter.message(f"stopping after iteration {iteration}: {reason}")
                if not trainer.watch.is_healthy:
                    reporter.message("Warning: the loss is not at its usual level, so the run may be diverging.")
                return False
    return True


def _read_again(trainer: Trainer, data: Samples | None, start: int, samples: int) -> list[Batch] | None:
    """This rank's part of a global batch, or None if it cannot be read: data that has gone must not cost a save."""
    count = samples // (trainer.config.training.micro_batch_size * trainer.topology.dp_size)
    with contextlib.suppress(OSError, UserError), open_batches(trainer, data, start) as stream:
        return list(itertools.islice(stream or (), count))
    return None


def _judge_and_save(
    trainer: Trainer, datasets: Datasets, checkpoints: Checkpointer, samples: int, *, last: bool
) -> None:
    """Save with a word on the weights' health. For that, a known batch of so many `samples` is run through them."""
    watch, saves = trainer.watch, trainer.config.checkpoint.save is not None
    if watch.is_on and watch.verdict is None and (saves or not watch.is_healthy):
        latest = trainer.consumed_samples - samples
        start = latest if watch.ordinary_batch is None else min(watch.ordinary_batch, latest)
        held = _read_again(trainer, datasets.train, start, samples)
        if Ranks(trainer.topology.control).all(held is not None):
            watch.observe_weights(trainer.batch_loss(iter(held) if held else None, samples))
    if last:
        watch.conclude(finished=trainer.iteration >= trainer.last_iteration)
    checkpoints.save(trainer, datasets.fingerprint)
    if last:
        checkpoints.wait()


def divergence_error(verdict: str, rollback_advice: str) -> Diverged:
    return Diverged(
        f"the run has diverged: {verdict}. {rollback_advice}, with a lower learning rate, another --seed or a higher "
        "precision. --divergence-patience 0 trains on regardless, and then no longer "
        "protects that checkpoint from pruning."
    )


def _end_if_diverged(trainer: Trainer, reporter: Reporter, checkpoints: Checkpointer) -> None:
    if (verdict := trainer.watch.verdict) is not None:
        reporter.message(f"stopping after iteration {trainer.iteration}: the run has diverged")
        raise divergence_error(verdict, checkpoints.rollback_advice(trainer.iteration))


def _validate(trainer: Trainer, samples: Samples | None, reporter: Reporter, label: str = "") -> None:
    if samples is not None and trainer.config.training.eval_iters:
        with open_batches(trainer, samples) as stream:
            reporter.validation(trainer.iteration, trainer.evaluate(stream), label)
