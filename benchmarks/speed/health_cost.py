"""What observing costs in CPU time over all ranks: on an ordinary step, on a measured one, and over a run.

Three trainers take turns in the same processes, and each round gives one ratio to the unobserved step. An ordinary
step's cost is smaller than the scatter of those ratios, so the time spent inside its probes is also clocked directly.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.in_process import open_trainer
from benchmarks.runs import KEEP_MEMORY, ROOT, STANDARD, SYNTHETIC, launcher, record
from megatron.fp8lm.config import LoggingConfig
from megatron.fp8lm.data import Batch

MODES = (
    "--health-interval 0 --no-check-for-nan-in-loss-and-grad",  # unobserved
    "--health-interval 1000000",  # ordinary
    "--health-interval 1",  # measured
)
SPLIT = "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer"
CASES = {
    "O0": (1, "--opt-level O0"),
    "O4": (1, "--opt-level O4"),
    "O4, PP=2": (2, "--opt-level O4 --pipeline-model-parallel-size 2"),
    "O4, TP=2 with SP, DP=2 sharded": (4, f"--opt-level O4 {SPLIT}"),
}


class Stopwatch:
    """Sums the CPU time inside every entry point of the monitor that an ordinary step calls."""

    def __init__(self) -> None:
        from megatron.fp8lm.health import monitor

        self.seconds, self._running = 0.0, False
        for owner, names in (
            (monitor._LayerProbe, "multiplied wants"),
            (monitor._GradientProbe, "added leaving"),
            (monitor.Monitor, "watch_ends findings"),
            (monitor.OriginFinder, "clear"),
            (monitor, "_raise_mark"),
        ):
            for name in names.split():
                setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if self._running:
                return function(*arguments)
            self._running, started = True, time.thread_time()
            result = function(*arguments)
            self._running, self.seconds = False, self.seconds + time.thread_time() - started
            return result

        return timed


def measure(flags: str, rounds: int) -> None:
    """One rank. The first prints the figures."""
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with contextlib.ExitStack() as stack:
        common = f"{STANDARD} {SYNTHETIC} --distributed-backend gloo {flags}"
        trainers = [stack.enter_context(open_trainer(f"{common} {mode}")) for mode in MODES]
        config, stopwatch = trainers[0].config, Stopwatch()
        rows = torch.randint(512, (config.training.micro_batch_size, config.model.seq_length + 1))
        dist.broadcast(rows, 0)
        batches = itertools.repeat(Batch(rows[:, :-1], rows[:, 1:], torch.ones(rows[:, 1:].shape)))
        seconds = torch.zeros(1 + rounds, len(MODES), 2, dtype=torch.float64)  # of the step, and inside its probes
        for row, order in zip(seconds, itertools.cycle(itertools.permutations(range(len(MODES))))):
            for mode in order:
                started, stopwatch.seconds = time.process_time(), 0.0
                assert not trainers[mode].train_step(batches).skipped
                row[mode] = torch.tensor([time.process_time() - started, stopwatch.seconds])
        dist.all_reduce(seconds)
        if dist.get_rank() == 0:
            print(json.dumps(percentages(seconds[1:])))  # the first round warms up
    if dist.is_initialized():
        dist.destroy_process_group()


def percentages(seconds: torch.Tensor) -> dict[str, float]:
    unobserved, ordinary, measured = seconds[..., 0].unbind(1)
    inside = (seconds[:, 1, 1] / (ordinary - seconds[:, 1, 1])).median()
    differences, survey = ordinary / unobserved - 1, (measured / unobserved - 1).median()
    low, high = differences.quantile(0.25), differences.quantile(0.75)
    figures = {
        "ordinary_step_inside_probes": inside,
        "ordinary_step_by_difference": differences.median(),
        "its_standard_error": 0.93 * (high - low) / len(seconds) ** 0.5,  # of a median, from the quartiles
        "measured_step": survey,
        "run": inside + (survey - inside) / LoggingConfig.health_interval,
    }
    return {name: round(100 * float(share), 2) for name, share in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--as-rank-of", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank_of:
        measure(CASES[args.as_rank_of][1], args.rounds)
        return
    results, environment = {}, {**os.environ, "OMP_NUM_THREADS": "1", **KEEP_MEMORY}
    for name, (ranks, _) in CASES.items():
        command = [
            *launcher(ranks),
            "-m",
            "benchmarks.speed.health_cost",
            f"--rounds={args.rounds}",
            f"--as-rank-of={name}",
        ]
        results[name] = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()[-1])
    record("health_cost", {"interval": LoggingConfig.health_interval, "rounds": args.rounds, "percent": results})


if __name__ == "__main__":
    main()
