"""Trains a comparison's runs one after another, in the processes of one job, seed by seed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import shutil
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.compare.flags import Comparison
from megatron.fp8lm.compare.report import write_report
from megatron.fp8lm.compare.runs import CHECKPOINTS, Result, Run, check_optimizers, check_output, find_start, from_start
from megatron.fp8lm.compare.summary import Summary, summarize
from megatron.fp8lm.data import Datasets
from megatron.fp8lm.errors import Diverged
from megatron.fp8lm.stopping import StopConditions
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.training import prepare

if TYPE_CHECKING:
    from megatron.fp8lm.training.trainer import Trainer

Inspect = Callable[[Run, "Trainer"], None]


def run_comparison(
    comparison: Comparison, stop: StopConditions, inspect: Inspect | None = None, *, with_files: bool = True
) -> Summary | None:
    """Train what is left, and report on rank 0, which gets the summary. `inspect` sees each run's last weights."""
    check_output(comparison.output)
    start = find_start(comparison)
    check_optimizers(comparison, start)
    prepared = {name: prepare(from_start(config, comparison, start)) for name, config in comparison.levels.items()}
    runs = [
        Run.of(comparison, name, config, start, index)
        for index in range(comparison.seeds)
        for name, (config, _) in prepared.items()
    ]
    from megatron.fp8lm.parallel.topology import check_agreement, joined_world
    from megatron.fp8lm.training.dry_run import dry_run
    from megatron.fp8lm.training.process import process_settings

    if comparison.baseline.training.dry_run:
        for run in runs[: len(prepared)]:
            print(f"{run.level}:")
            run.result()
            dry_run(run.config, prepared[run.level][1])
        return None
    with process_settings(comparison.baseline.training), joined_world(comparison.baseline.parallel) as control:
        ranks = Ranks(control)
        say = partial(print, flush=True) if ranks.rank == 0 else lambda text: None
        check_agreement({**asdict(start), "runs": [run.folder.parts[-2:] for run in runs]}, control, "disagree")
        ranks.first(lambda: [run.result() for run in runs])  # so that other flags are refused before any training
        for notice in comparison.notices:
            say(f"note: {notice}")
        for number, run in enumerate(runs, 1):
            if stop.reason is not None:
                break
            if ranks.first(run.result) is None:
                steps = f"iterations {start.iteration + 1} to {run.config.training.train_iters} in all"
                say(f"\nRun {number} of {len(runs)}: {run.level} with seed {run.seed}, {steps}")
                ranks.first(partial(run.write, None))
                result = _train(run, prepared[run.level][1], stop, inspect, say)
                ranks.first(partial(_end, run, result, keep_checkpoints=comparison.keep_checkpoints))
        return ranks.each(lambda: _report(comparison, runs, with_files=with_files) if ranks.rank == 0 else None)


def _train(
    run: Run, tokenizer: Tokenizer, stop: StopConditions, inspect: Inspect | None, say: Callable[[str], Any]
) -> Result | None:
    """None if it was stopped before its end."""
    from megatron.fp8lm.training import loop
    from megatron.fp8lm.training.summary import count_parameters

    results = []

    def finished(trainer: Trainer, datasets: Datasets) -> None:
        state, device = torch.tensor(sum(trainer.optimizer.memory().values())), trainer.topology.device
        dist.all_reduce(state, dist.ReduceOp.MAX, trainer.topology.control)
        result = Result(
            parameters=count_parameters(trainer.config.model, tokenizer.vocab_size),
            state_bytes=int(state),
            data=datasets.fingerprint,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        )
        results.append(result)
        if inspect is not None:
            inspect(run, trainer)

    _start_a_new_peak()
    try:
        loop.run(run.config, tokenizer, stop, finished=finished)
    except Diverged:  # on all ranks at once
        say(f"{run.level} has diverged with seed {run.seed}. The comparison goes on.")
        return Result(diverged=True)
    return results[0] if results else None


def _start_a_new_peak() -> None:
    """Give back what earlier runs held, so that the next one's peak memory is its own."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError, AttributeError):  # these are glibc's and Linux's
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _end(run: Run, result: Result | None, *, keep_checkpoints: bool) -> None:
    if result is not None:
        run.write(result)
        if not keep_checkpoints:
            shutil.rmtree(run.folder / CHECKPOINTS, ignore_errors=True)


def _report(comparison: Comparison, runs: list[Run], *, with_files: bool) -> Summary:
    summary = summarize(runs)
    print(write_report(summary, comparison.output if with_files else None, comparison.legend), flush=True)
    return summary
