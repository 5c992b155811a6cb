"""Flags in, a checked `RunConfig` out."""

from __future__ import annotations

import glob
import os
import pkgutil
from collections.abc import Sequence
from typing import Any

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import HINTS
from megatron.fp8lm.config.inputs import resolve_data, resolve_tokenizer
from megatron.fp8lm.config.layout import resolve_model, resolve_parallel
from megatron.fp8lm.config.long_context import note_document_flags
from megatron.fp8lm.config.muon import resolve_muon, shard_for_dist_muon
from megatron.fp8lm.config.overrides import override_notices
from megatron.fp8lm.config.pipeline import chunk_layers
from megatron.fp8lm.config.precision import note_absent_links, resolve_precision
from megatron.fp8lm.config.schedule import resolve_batches, resolve_length, resolve_optimizer, resolve_schedule
from megatron.fp8lm.config.schema import (
    CheckpointConfig,
    LoggingConfig,
    ModelConfig,
    ParallelConfig,
    RunConfig,
    TrainingConfig,
)
from megatron.fp8lm.config.transformer_engine import check_engine_pipeline

# Checkpoints are built on this package and on torch, so their reader is loaded by name, for the one flag that needs it.
_CHECKPOINT_READER = "megatron.fp8lm.checkpoint.inheritance:use_checkpoint_args"
_PROFILING = ("profile_step_start", "profile_step_end", "profile_ranks", "use_pytorch_profiler")
_SCHEDULE_SOURCES = ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")


def parse(argv: Sequence[str], world_size: int = 1) -> RunConfig:
    """Resolve `fp8lm pretrain`'s flags for `world_size` ranks, or raise one UserError that lists every mistake."""
    args = Arguments(argv)
    _choose_pretrained(args)
    if args["use_checkpoint_args"] and args["load"]:
        if args["num_layers"] and _is_first_launch(args):
            args.drop("use_checkpoint_args", "--load holds no checkpoint yet")
        else:
            pkgutil.resolve_name(_CHECKPOINT_READER)(args)
    return resolve(args, world_size)


def _has_checkpoints(directory: str) -> bool:
    """By the names that a run leaves. Whether they are sound is the loader's to say."""
    return any(glob.glob(name, root_dir=directory) for name in ("latest_checkpointed_iteration.txt", "iter_*[0-9]"))


def _is_first_launch(args: Arguments) -> bool:
    """Of a script that resumes from its own --save."""
    in_place = args["save"] is not None and os.path.realpath(args["save"]) == os.path.realpath(args["load"])
    return in_place and not _has_checkpoints(args["load"])


def _choose_pretrained(args: Arguments) -> None:
    """--pretrained-checkpoint is --load with --finetune, until --load has a checkpoint of its own."""
    if args["pretrained_checkpoint"] is None:
        return
    if args["load"] and _has_checkpoints(args["load"]):
        args.drop("pretrained_checkpoint", "--load holds a checkpoint")
    else:
        args.substitute("pretrained_checkpoint", {"load": args["pretrained_checkpoint"], "finetune": True})


def resolve(args: Arguments, world_size: int) -> RunConfig:
    for flag in HINTS:
        if flag.key in args.given:
            args.without_effect.append(args.show(flag.key) + (f" ({flag.help})" if flag.help else ""))
    args.judge_unimplemented()
    # A resolver returns None where a mistake, already reported, leaves it nothing to build.
    model = resolve_model(args)
    shard_for_dist_muon(args)
    parallel = resolve_parallel(args, world_size, model)
    precision = resolve_precision(args)
    optimizer = resolve_optimizer(args)
    optimizer = optimizer and resolve_muon(args, optimizer, parallel)
    training = _resolve_training(args, model, parallel)
    schedule = resolve_schedule(args, optimizer, training) if optimizer and training else None
    data = resolve_data(args)
    tokenizer = resolve_tokenizer(args, data)
    checkpoint = _resolve_checkpoint(args)
    logging = _resolve_logging(args)
    if model:
        note_document_flags(args, model, data)
    if training:
        in_run = args.get("fp4_until_iteration", 0) < training.train_iters
        args.ignore_without(in_run, "the run ends before the switch", "fp4_until_iteration")
    if parallel:
        note_absent_links(args, parallel)
        if precision and precision.transformer_impl == "transformer_engine":
            check_engine_pipeline(args, parallel)

    args.raise_errors()
    assert model and parallel and precision and optimizer and schedule and training and tokenizer
    micro_batches = training.batches.largest // (training.micro_batch_size * parallel.data_parallel_size)
    notices = [*args.notices, *override_notices(args, precision, micro_batches)]
    if args.without_effect:
        notices.append(f"These flags have no effect here: {', '.join(dict.fromkeys(args.without_effect))}.")
    return RunConfig(
        model, parallel, precision, optimizer, schedule, training, data, tokenizer, checkpoint, logging, tuple(notices)
    )


def _resolve_training(
    args: Arguments, model: ModelConfig | None, parallel: ParallelConfig | None
) -> TrainingConfig | None:
    values = args.values_for(TrainingConfig)
    if args["eval_iters"] == -1:  # as scripts write for none
        values["eval_iters"] = 0
    full = args["recompute_granularity"] == "full"
    if args.readable("recompute_granularity"):
        args.refuse_without(full, "--recompute-granularity full", "recompute_method", "recompute_num_layers")
    if full:
        values = {"recompute_method": "uniform", "recompute_num_layers": 1} | values
        if model and parallel:
            _check_recompute(args, model, parallel)
    args.refuse_without(args.get("divergence_factor", 2) > 1, "to be above 1", "divergence_factor")
    args.ignore_without(args["divergence_patience"] != 0, "--divergence-patience 0", "divergence_factor")
    args.ignore_without(args["manual_gc"], "no --manual-gc", "manual_gc_interval")
    args.ignore_without(args["profile"], "no --profile", *_PROFILING)

    if args["optimize_for"] == "speed" and "micro_batch_size" not in args.given:
        values.update(_open_micro_batch(args))
    batches = resolve_batches(args, parallel)
    iterations = resolve_length(args, batches)
    if batches is None or iterations is None or parallel is None:
        return None
    values.update(batches=batches, train_iters=iterations, train_samples=batches.samples_after(iterations))
    values.update(counts_samples=args["train_samples"] is not None)
    values.update(samples_in_epochs=args["train_samples"] if args["epochs"] else None)
    training = TrainingConfig(**values)
    if training.profile:
        if training.profile_step_start >= training.profile_step_end:
            args.errors.append(
                f"{args.show('profile_step_end', 12)} is not after {args.show('profile_step_start', 10)}"
            )
        ranks_exist = all(rank < parallel.world_size for rank in training.profile_ranks)
        args.refuse_without(ranks_exist, f"ranks below {parallel.world_size}", "profile_ranks")
        args.refuse_without(args["tensorboard_dir"], "--tensorboard-dir, for the trace", "use_pytorch_profiler")
    return training


def _open_micro_batch(args: Arguments) -> dict[str, Any]:
    """One stands in until the devices are known. The global batch must not depend on what takes its place."""
    sources = "global_batch_size", "step_batch_size_schedule"
    if all(args[key] is None for key in sources) and args.readable("preset", *sources):
        args.errors.append("--optimize-for speed chooses the micro-batch, so it needs --global-batch-size")
    args.take({"micro_batch_size": 1}, "the least that --optimize-for speed could choose")
    return {"micro_batch_size": 1, "micro_batch_chosen": False}


def _check_recompute(args: Arguments, model: ModelConfig, parallel: ParallelConfig) -> None:
    chunks = sorted({len(chunk) for chunk in chunk_layers(model.num_layers, parallel)})
    layers = args.get("recompute_num_layers", 1)
    if args["recompute_method"] == "block":
        args.refuse_without(
            layers <= chunks[-1], f"to be at most a stage's {chunks[-1]} layers", "recompute_num_layers"
        )
    else:
        for chunk in chunks:
            args.refuse_without(chunk % layers == 0, f"to divide a stage's {chunk} layers", "recompute_num_layers")


def _resolve_logging(args: Arguments) -> LoggingConfig:
    charts = args["tensorboard_dir"] or args["wandb_project"]
    args.ignore_without(charts, "no --tensorboard-dir", "log_validation_ppl_to_tensorboard")
    args.ignore_without(args["wandb_project"], "no --wandb-project", "wandb_exp_name", "wandb_entity", "wandb_save_dir")
    args.ignore_without(args["timing_log_level"], "--timing-log-level 0", "timing_log_option")
    args.ignore_without(charts, "no --tensorboard-dir", "log_timers_to_tensorboard")
    args.ignore_without(args["log_straggler"], "no --log-straggler", "straggler_minmax_count")
    if args["transformer_impl"] == "transformer_engine":  # whose attention and collectives cannot be observed
        args.refuse_without(None, "--transformer-impl local", "log_straggler", "log_max_attention_logit")
    every = args.get("log_interval", LoggingConfig.log_interval)
    health_interval = args.get("health_interval", -(-LoggingConfig.health_interval // every) * every)
    return LoggingConfig(**args.values_for(LoggingConfig, health_interval=health_interval))


def _resolve_checkpoint(args: Arguments) -> CheckpointConfig:
    # MS-AMP's scripts pass --save-interval without --save.
    saving = ("save_interval", "async_save", "keep_last_checkpoints", "no_save_optim", "no_save_rng")
    args.ignore_without(args["save"], "no --save, so nothing is saved", *saving, "save_retain_interval")
    if args["save"] and args["save_retain_interval"] and args.readable("save_interval"):
        divides = args["save_interval"] and args["save_retain_interval"] % args["save_interval"] == 0
        args.refuse_without(divides, "a --save-interval that divides it", "save_retain_interval")
    args.ignore_without(args["load"], "no --load", "no_load_optim", "no_load_rng", *_SCHEDULE_SOURCES)
    if args.readable("load"):
        loading = ("finetune", "exit_on_missing_checkpoint", "use_checkpoint_args", "ckpt_step")
        args.refuse_without(args["load"], "--load", *loading)
    args.at_most_one(*_SCHEDULE_SOURCES)
    args.ignore_without(args["ckpt_format"] == "torch_dist", "checkpoints are saved as torch_dist", "ckpt_format")
    return CheckpointConfig(**args.values_for(CheckpointConfig))
