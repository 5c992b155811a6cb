"""How long a run is, and its batch sizes and rates along the way. Megatron's scheduler counts in samples."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.batches import BatchSchedule
from megatron.fp8lm.config.schema import OptimizerConfig, ParallelConfig, ScheduleConfig, TrainingConfig

_STEPS, _RAMP, _GLOBAL = "step_batch_size_schedule", "rampup_batch_size", "global_batch_size"
_WARMUP = ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
_WSD = ("lr_wsd_decay_iters", "lr_wsd_decay_samples")
_MOST_RAMP_INCREMENTS = 100_000
_LONGEST_PRESET_WARMUP = 0.1  # as a share of the decay


def resolve_batches(args: Arguments, parallel: ParallelConfig | None) -> BatchSchedule | None:
    args.at_most_one(_STEPS, _GLOBAL)
    args.at_most_one(_STEPS, _RAMP)
    if not args.require("micro_batch_size") or parallel is None or not args.readable(_STEPS, _RAMP, _GLOBAL):
        return None
    unit = args["micro_batch_size"] * parallel.data_parallel_size
    key = _STEPS if args[_STEPS] else _RAMP if args[_RAMP] else _GLOBAL
    try:
        if key == _STEPS:
            batches = _stepped(" ".join(args[_STEPS]), args.get("seq_length", 1))
        elif key == _RAMP:
            batches = _ramped(*args[_RAMP], final=args.get(_GLOBAL, unit))
        else:
            batches = BatchSchedule.constant(args.get(_GLOBAL, unit))
    except ValueError as error:
        args.errors.append(f"{args.show(key)}: {error}")
        return None

    factors = f"{args.show('micro_batch_size')} × {parallel.data_parallel_size} data-parallel ranks"
    if parallel.virtual_pipeline_model_parallel_size:
        unit *= parallel.pipeline_model_parallel_size
        factors += f" × {parallel.pipeline_model_parallel_size} stages of an interleaved pipeline"
    if uneven := [size for _, size in batches.stages if size % unit]:
        args.errors.append(f"{args.show(key)}: a batch of {uneven[0]} is not a multiple of {factors}")
    return batches


def resolve_length(args: Arguments, batches: BatchSchedule | None) -> int | None:
    """The number of steps."""
    args.at_most_one("train_iters", "train_samples")
    samples = args["train_samples"]
    if samples is None:
        if args["train_iters"] is None and args.readable("train_iters", "train_samples", "preset"):
            args.errors.append("--train-iters or --train-samples is required")
        return args["train_iters"]
    if batches is None:
        return None
    # Megatron drops a last, partial batch, except under a stepped schedule, where it completes it. So do epochs.
    iterations = (batches.iterations_to_cover if args[_STEPS] or args["epochs"] else batches.iterations_for)(samples)
    if iterations == 0:
        args.errors.append(f"{args.show('train_samples')} is less than one batch of {batches.size_at(0)}")
    return iterations or None


def resolve_optimizer(args: Arguments) -> OptimizerConfig | None:
    args.refuse_without(args["decoupled_lr"], "--decoupled-lr", "decoupled_min_lr")
    args.refuse_without(args["qk_layernorm"], "--qk-layernorm", "apply_wd_to_qk_layernorm", "no_weight_decay_cond_type")
    if not args.require("lr"):
        return None
    values = args.values_for(OptimizerConfig)
    if args["no_weight_decay_cond_type"]:
        values["apply_wd_to_qk_layernorm"] = True
    if args["decoupled_lr"]:
        values.setdefault("decoupled_min_lr", args.get("min_lr", 0.0))
    for low, high in (("min_lr", "lr"), ("lr_warmup_init", "lr"), ("decoupled_min_lr", "decoupled_lr")):
        value = values.get(low, args[low])
        if value and args[high] and value > args[high]:
            args.errors.append(f"{args.show(low, value)} is above {args.show(high)}")
    return OptimizerConfig(**values)


def resolve_schedule(args: Arguments, optimizer: OptimizerConfig, training: TrainingConfig) -> ScheduleConfig:
    batches = training.batches
    args.at_most_one("lr_decay_iters", "lr_decay_samples")
    total = args.get("train_samples", training.train_samples)
    decay = batches.samples_after(args["lr_decay_iters"]) if args["lr_decay_iters"] else total
    decay = args.get("lr_decay_samples", decay)
    style = args.get("lr_decay_style", "linear")

    args.at_most_one(*_WSD)
    wsd = args["lr_wsd_decay_samples"]
    if args["lr_wsd_decay_iters"]:
        wsd = decay - batches.samples_after(batches.iterations_for(decay) - args["lr_wsd_decay_iters"])
    if args.readable("lr_decay_style", *_WSD):
        args.refuse_without(style == "WSD", "--lr-decay-style WSD", "lr_wsd_decay_style", *_WSD)
        if style == "WSD" and wsd is None:
            args.errors.append("--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples")
    args.refuse_without(wsd is None or wsd <= decay, f"to fit in the whole decay, which is {decay} samples", *_WSD)

    return ScheduleConfig(
        max_lr=optimizer.lr,
        min_lr=optimizer.min_lr,
        init_lr=args.get("lr_warmup_init", 0.0),
        lr_warmup_steps=_warmup(args, batches, decay),
        lr_decay_steps=decay,
        lr_decay_style=style,
        wsd_decay_steps=wsd,
        lr_wsd_decay_style=args.get("lr_wsd_decay_style", "exponential"),
        wd_incr_steps=total,
        **_weight_decay(args, optimizer.weight_decay),
    )


def _warmup(args: Arguments, batches: BatchSchedule, decay: int) -> int:
    # Scripts often spell out a zero for the forms that they do not use.
    keys = [key for key in _WARMUP if args[key]]
    args.at_most_one(*keys)
    if not keys:
        return 0
    key = keys[0]
    warmup = batches.samples_after(args[key]) if key == "lr_warmup_iters" else args[key]
    if key == "lr_warmup_fraction":
        warmup = min(round(args[key] * decay), decay - 1)
    if key not in args.given and warmup > decay * _LONGEST_PRESET_WARMUP:
        warmup = int(decay * _LONGEST_PRESET_WARMUP)
        args.notices.append(f"{args.show(key)} is cut to a tenth of this shorter schedule: {warmup} samples.")
    if warmup >= decay:
        args.errors.append(
            f"{args.show(key)} is {warmup} samples, but the learning rate's decay ends at {decay}: shorten the "
            "warm-up, or set --lr-decay-iters or --lr-decay-samples beyond it"
        )
    return warmup


def _weight_decay(args: Arguments, constant: float) -> dict[str, Any]:
    style, ends = args.get("weight_decay_incr_style", "constant"), ("start_weight_decay", "end_weight_decay")
    start = end = constant
    if style == "constant":
        args.refuse_without(None, "--weight-decay-incr-style linear or cosine", *ends)
    elif args.require(*ends):
        start, end = args[ends[0]], args[ends[1]]
        args.ignore_without(None, "the decay follows its start and end", "weight_decay")
        if start > end:
            args.errors.append(f"{args.show(ends[0])} is above {args.show(ends[1])}")
    return {"start_wd": start, "end_wd": end, "wd_incr_style": style}


def _ramped(start: int, increment: int, samples: int, *, final: int) -> BatchSchedule:
    if start < 1 or increment < 1:
        raise ValueError("the start and the increment must be at least 1")
    if start > final or (final - start) % increment:
        raise ValueError(f"increments of {increment} from {start} never reach --global-batch-size {final}")
    if (final - start) // increment > _MOST_RAMP_INCREMENTS:
        raise ValueError(f"a ramp has at most {_MOST_RAMP_INCREMENTS:,} increments")
    return BatchSchedule.ramp(start, increment, samples, final)


def _stepped(text: str, seq_length: int) -> BatchSchedule:
    stages = []
    for entry in text.replace(",", " ").split():
        tokens, _, size = entry.partition(":")
        stages.append((_quantity(tokens, entry) // seq_length, _quantity(size, entry)))
    stages.sort()
    if not stages or stages[0][0] != 0:
        raise ValueError("the first entry must start at 0 tokens")
    if len(dict(stages)) < len(stages):
        raise ValueError(f"two entries start in the same sample of {seq_length} tokens")
    if any(size == 0 for _, size in stages):
        raise ValueError("a batch size must be at least 1")
    return BatchSchedule(tuple(stages))


def _quantity(text: str, entry: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:E\d{1,2})?)([KMBT]?)", text.upper())
    if match is None:
        raise ValueError(f"{entry!r} is not TOKENS:SIZE, such as 250B:1536")
    return int(Decimal(match[1]) * 1000 ** ("", "K", "M", "B", "T").index(match[2]))
