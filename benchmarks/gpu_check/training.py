"""Runs of the real trainer: its speed on eight layers of GPT-7B, where its time goes, and the largest model."""

from __future__ import annotations

import importlib.util
import itertools
import math
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from benchmarks.gpu_check.bench import Bench, Failed, Skipped
from benchmarks.gpu_check.schedule import ENGINE, MICRO_BATCH
from benchmarks.in_process import open_trainer
from fp8 import gpus, hardware
from megatron.fp8lm.config import parse
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data import Batch
from megatron.fp8lm.mcore_compat import import_core

if TYPE_CHECKING:
    from megatron.fp8lm.training.trainer import Trainer

COMMON = "--mock-data --tokenizer-type NullTokenizer --eval-iters 0 --lr 1e-5 --lr-warmup-iters 0"
TINY = "--hidden-size 64 --num-attention-heads 2 --seq-length 16 --vocab-size 256 --lr 1e-3 --distributed-backend gloo"
WARM_UP_STEPS, TIMED_STEPS = 1, 2
HEAD_SECONDS = 0.2


def eight_layers(bench: Bench) -> str:
    """O0 cannot hold all 32 on one GPU. A step is 32 sequences, in micro-batches of 2 unless flags follow."""
    sizes = f"{TINY} --num-layers 1 --global-batch-size 8" if bench.cpu else "--num-layers 8 --global-batch-size 32"
    return f"--preset gpt-7b --micro-batch-size {MICRO_BATCH} {COMMON} {sizes}"


def vocabulary(config: RunConfig) -> int:
    assert config.tokenizer.vocab_size is not None
    return config.tokenizer.vocab_size


def micro_batches(config: RunConfig, device: torch.device) -> list[Batch]:
    """One step's random tokens, the same for every contender, and on the device already."""
    size, length = config.training.micro_batch_size, config.model.seq_length
    shape = config.training.batches.final // size, size, length + 1
    rows = torch.randint(vocabulary(config), shape, generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones(size, length, device=device)
    return [Batch(row[:, :-1].contiguous(), row[:, 1:].contiguous(), mask) for row in rows]


def measure(bench: Bench, config: RunConfig, step: Callable[[], float], timed: int = TIMED_STEPS) -> dict[str, Any]:
    """`step` trains on `micro_batches` once, and returns the loss."""
    import_core()
    from megatron.fp8lm.training.interval import flops_per_token, peak_memory

    losses, times = [], [bench.now()]
    for _ in range(WARM_UP_STEPS + timed):
        losses.append(step())
        times.append(bench.now())
    if not all(map(math.isfinite, losses)) or not losses[-1] < losses[0]:
        raise Failed(f"the loss on one repeated batch did not fall: {losses}")
    seconds = statistics.mean(b - a for a, b in itertools.pairwise(times[WARM_UP_STEPS:]))
    rate = config.training.batches.final * config.model.seq_length / seconds
    tflops = rate * flops_per_token(config.model, vocabulary(config)) / 1e12
    gpu = None if bench.cpu else gpus.from_device_name(torch.cuda.get_device_name(bench.device))
    return {
        "tokens_per_s": round(rate, 1),
        "tflops": round(tflops, 4),
        "share_of_dense_peak": {kind: round(x, 4) for kind, x in gpu.utilisation(tflops).items()} if gpu else None,
        "peak_memory_bytes": peak_memory(bench.device),
        "losses": [round(loss, 5) for loss in losses],
        "micro_batch_size": config.training.micro_batch_size,
        "global_batch_size": config.training.batches.final,
        "layers": config.model.num_layers,
        "step_ms": round(seconds * 1e3, 3),
    }


def head_ms(bench: Bench, config: RunConfig, both_passes: Callable[[], object]) -> float:
    """The output layer's and the loss's part of a step, given a function that runs them on one micro-batch."""
    count = config.training.batches.final // config.training.micro_batch_size
    return round(count * bench.sustained(both_passes, HEAD_SECONDS) * 1e3, 3)


def _head_passes(trainer: Trainer, batch: Batch) -> Callable[[], None]:
    chunk, context = trainer.model.chunks[0], trainer.model.context
    x = torch.randn(*batch.labels.shape[::-1], context.model.hidden_size, dtype=context.dtype, device=context.device)
    one = torch.ones((), device=context.device)

    def both_passes() -> None:
        hidden = x.detach().requires_grad_()
        chunk.output_layer(hidden, chunk.output_weight, batch.labels, batch.loss_mask, loss_grad=one).backward()

    return both_passes


def _run(bench: Bench, flags: str, timed: int = TIMED_STEPS) -> dict[str, Any]:
    with open_trainer(flags) as trainer:
        batches = itertools.cycle(micro_batches(trainer.config, bench.device))
        result = measure(bench, trainer.config, lambda: trainer.train_step(batches).loss, timed)
        result["head_ms"] = head_ms(bench, trainer.config, _head_passes(trainer, next(batches)))
        parameters = sum(entry.slot.parameter.numel() for entry in trainer.entries)
        return {**result, "parameters": parameters, "notices": trainer.notices, "flags": flags}


def train(bench: Bench, flags: str, timed: int = TIMED_STEPS) -> dict[str, Any]:
    if ENGINE in flags and (bench.cpu or importlib.util.find_spec("transformer_engine") is None):
        raise Skipped("Transformer Engine needs a GPU" if bench.cpu else "Transformer Engine is not installed")
    if "mxfp8" in flags and not hardware.has_mxfp8_products(bench.device):
        raise Skipped("this GPU has no mxfp8 GEMM")
    return _run(bench, f"{eight_layers(bench)} {flags}", timed)


def profile(bench: Bench, flags: str) -> list[dict[str, Any]]:
    """The kernels that take the most of a step: where to look if a target is missed."""
    with open_trainer(f"{eight_layers(bench)} {flags}") as trainer:
        batches = itertools.cycle(micro_batches(trainer.config, bench.device))
        trainer.train_step(batches)
        return bench.profile(lambda: trainer.train_step(batches), most=30)


def _wide(bench: Bench) -> str:
    """GPT-13B on one device, with two micro-batches so that gradients accumulate."""
    sizes = f"--micro-batch-size 1 --global-batch-size 2 {f'{TINY} --num-layers 2' if bench.cpu else ''}"
    return f"--preset gpt-13b --tensor-model-parallel-size 1 --opt-level O4 {COMMON} --lr 2e-6 {sizes}"


def first_that_fits(bench: Bench, attempts: list[str]) -> dict[str, Any]:
    too_large: list[str] = []
    for flags in attempts:
        try:
            return {**_run(bench, f"{_wide(bench)} {flags}", timed=1), "out_of_memory_with": too_large}
        except torch.OutOfMemoryError:
            too_large.append(flags)
        bench.release()
    raise Failed("every attempt ran out of memory", {"out_of_memory_with": too_large})


def target_model(bench: Bench) -> dict[str, Any]:
    return first_that_fits(bench, ["", "--recompute-granularity full"])


def largest_model(bench: Bench) -> dict[str, Any]:
    """The most layers of GPT-13B's width that train in four bytes a parameter, with recomputation."""
    import_core()
    from megatron.fp8lm.training.summary import count_parameters

    config = parse(_wide(bench).split(), 1)
    ends = config.model.hidden_size * vocabulary(config)
    layer = (count_parameters(config.model, vocabulary(config)) - ends) / config.model.num_layers
    free = 1 << 20 if bench.cpu else torch.cuda.mem_get_info()[0] - (3 << 30)  # a guess at what a step needs
    most = int((free - 6 * ends) / (4.1 * layer))
    counts = [count for count in (most, most - 1, most - 2, most - 4, most - 8) if count > 0]
    lean = "--no-master-residual --recompute-granularity full"
    return first_that_fits(bench, [f"{lean} --num-layers {count}" for count in counts])
