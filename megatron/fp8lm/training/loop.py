"""From a configuration to the end of the run: set up, resume, step, log, validate, save, stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import asdict

from fp8._moved import forwarding
from megatron.fp8lm.checkpoint import Checkpointer
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.config.schema import RunConfig, TrainingConfig
from megatron.fp8lm.data import Datasets, build_datasets
from megatron.fp8lm.errors import Diverged
from megatron.fp8lm.metrics import Reporter
from megatron.fp8lm.parallel.topology import check_agreement, join
from megatron.fp8lm.stopping import StopConditions
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.training import feed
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
from megatron.fp8lm.training.trainer import Trainer, recipe_after_fp4, resolve_recipe

MOST_SKIPPED_IN_A_ROW = TrainingConfig.divergence_patience  # unless --divergence-patience says otherwise
__getattr__ = forwarding(__name__)


def run(
    config: RunConfig,
    tokenizer: Tokenizer,
    stop: StopConditions,
    datasets: Datasets | None = None,
    finished: Callable[[Trainer, Datasets], None] | None = None,
) -> None:
    """Without `datasets`, they are built from the token files that `config` names.

    `finished` is called on every rank if the run reaches its end, and not if it is stopped.
    """
    with process_settings(config.training), join(config) as topology, contextlib.ExitStack() as stack:
        reporter = stack.enter_context(Reporter(config, is_writer=topology.rank == 0))
        device = topology.device
        for notice in [*stop.notices, *hardware_queue_notices(config, device), *nvtx_notices(config, device)]:
            reporter.message(notice)
        checkpoints = stack.enter_context(Checkpointer(config, topology, tokenizer, reporter.message))
        recipe, _ = resolve_recipe(config, topology.device)
        check_agreement(asdict(recipe), topology.control, "have different GPUs")
        check_devices(recipe, topology, experts=config.model.num_experts is not None)
        if (later := recipe_after_fp4(config, device)[0]) is not None:
            check_devices(later, topology)
        if datasets is None and not config.data.phase_transition_iterations:  # a phase is known only after loading
            datasets = build_datasets(config, tokenizer)
        fingerprint = "" if datasets is None else datasets.fingerprint
        check_agreement({"fingerprint": fingerprint}, topology.control, "see different training data")
        trainer = Trainer(config, tokenizer, topology)
        reporter.message(summarize(trainer))
        if not (checkpoints.will_load and checkpoints.load(trainer, fingerprint)):
            trainer.initialize()
        reporter.resume_at(trainer.iteration, trainer.consumed_samples, trainer.last_iteration)
        _end_if_diverged(trainer, reporter, checkpoints)
        if datasets is None:
            feed.check_phase(trainer, checkpoints.resumed_run)
            datasets = build_datasets(config, tokenizer, trainer.iteration, trainer.consumed_samples)
            feed.enter_phase(trainer, datasets, checkpoints.resumed_run, reporter)
        feed.check_remaining(trainer, datasets.train, reporter)
        if train(trainer, datasets, reporter, checkpoints, stop):
            feed.validate(trainer, datasets, reporter, "validation set")
            feed.evaluate_test_set(trainer, datasets, reporter)
            if finished is not None:
                trainer.optimizer.finish_weights()
                finished(trainer, datasets)
        trainer.optimizer.finish_weights()


def train(
    trainer: Trainer, datasets: Datasets, reporter: Reporter, checkpoints: Checkpointer, stop: StopConditions
) -> bool:
    """Step until the last iteration, and return True, or until something asks the run to stop."""
    config, topology, training = trainer.config, trainer.topology, trainer.config.training
    interval, saving, end = Interval(trainer, reporter), config.checkpoint, trainer.last_iteration
    unsaved = False  # whether any step was applied since the last save
    latest: range | None = None  # the samples of the last step that was run
    left_out = frozenset(training.iterations_to_skip)
    if outside := sorted(iteration for iteration in left_out if not trainer.iteration < iteration <= end):
        reporter.message(
            f"--iterations-to-skip {' '.join(map(str, outside))} has no effect on this launch, which runs iterations "
            f"{trainer.iteration + 1} to {end}. To undo a step that was taken, go back with --ckpt-step."
        )
    with (
        contextlib.closing(feed.TrainingFeed(trainer, datasets.train)) as data,
        Profiler(config, topology.rank, topology.device) as profiler,
    ):
        while trainer.iteration < end:
            profiler.before_step(trainer.iteration)
            iteration = trainer.iteration + 1
            report_now = iteration + 1 in left_out  # so that a report covers consecutive steps
            if trainer.iteration == config.precision.fp4_until_iteration:
                reporter.message(f"FP4 ends here: from iteration {iteration} on, the GEMMs are the level's")
            if iteration in left_out:
                data.leave_out_step()
                reporter.left_out(iteration)
            else:
                interval.results.append(result := trainer.train_step(data.stream))
                latest = range(trainer.consumed_samples - result.samples, trainer.consumed_samples)
                unsaved = unsaved or not result.skipped
                report_now = report_now or result.health is not None
                if result.origin is not None:
                    reporter.skipped(iteration, result.origin)
            reporter.advance(iteration)
            reason = stop.agree(iteration, topology.control)
            if iteration in config.data.phase_transition_iterations:
                reason = "--phase-transition-iterations. Start the next phase with its own data"
            last = reason is not None or iteration == end or trainer.watch.verdict is not None
            if interval.results and (last or report_now or iteration % config.logging.log_interval == 0):
                reporter.step(interval.report())
            # Saving the same weights again would only push older checkpoints, the way back, out of those kept.
            due = unsaved and saving.save_interval is not None and iteration % saving.save_interval == 0
            if last or (due and saving.save is not None):
                with interval.paused("save-checkpoint" if saving.save else None), stop.saving():
                    _judge_and_save(trainer, datasets, checkpoints, latest, last=last)
                unsaved = False
                _end_if_diverged(trainer, reporter, checkpoints)
            validating = iteration % training.eval_interval == 0 and iteration < end and not stop.is_urgent
            if validating:
                with interval.paused("evaluate" if training.eval_iters or config.data.full_validation else None):
                    feed.validate(trainer, datasets, reporter)
            checkpoints.poll()
            collect_garbage(training, iteration, validating)
            if reason is not None and iteration < end:
                reporter.message(f"stopping after iteration {iteration}: {reason}")
                if not trainer.watch.is_healthy:
                    reporter.message("Warning: the loss is not at its usual level, so the run may be diverging.")
                return False
    return True


def _judge_and_save(
    trainer: Trainer, datasets: Datasets, checkpoints: Checkpointer, latest: range | None, *, last: bool
) -> None:
    """Save with a word on the weights' health. For that, a known batch as large as the `latest` is run through them."""
    watch, saves = trainer.watch, trainer.config.checkpoint.save is not None
    if latest is not None and watch.is_on and watch.verdict is None and (saves or not watch.is_healthy):
        ordinary = watch.ordinary_batch
        start = ordinary if ordinary is not None and datasets.first_sample <= ordinary < latest.start else latest.start
        held = feed.read_again(trainer, datasets.train, start, len(latest))
        if Ranks(trainer.topology.control).all(held is not None):
            watch.observe_weights(trainer.batch_loss(iter(held) if held else None, len(latest)))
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
