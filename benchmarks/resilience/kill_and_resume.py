"""A run that is killed again and again ends with the weights and losses of one that is left alone.

    python -m benchmarks.resilience.kill_and_resume

Every launch is the real command in new processes, forked from a server that has done the slow imports once.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from megatron.fp8lm.cli import main as fp8lm

RESULT = Path(__file__).resolve().parents[1] / "results" / "kill_and_resume.json"
FLAGS = """--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 16 --micro-batch-size 2
    --global-batch-size 4 --train-iters 2000 --lr 3e-3 --bf16 --mock-data --vocab-size 256 --num-workers 1
    --log-interval 1 --eval-iters 0 --keep-last-checkpoints 2 --distributed-backend gloo"""
SCENARIOS = (  # ranks, kills, flags
    (1, 13, "--opt-level O0"),
    (1, 13, "--opt-level O4 --async-save"),
    (2, 12, "--opt-level O3 --use-distributed-optimizer"),
    (2, 12, "--opt-level O2 --tensor-model-parallel-size 2 --async-save"),
)
_TIMEOUT_S = 300


def _rank(argv: list[str], rank: int, ranks: int, port: int, log: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.exit(fp8lm(argv))


@dataclass(frozen=True)
class Job:
    folder: Path
    ranks: int
    flags: str

    @property
    def log(self) -> Path:
        return self.folder / "log"

    def start(self, more_flags: str) -> list[Any]:
        self.folder.mkdir(exist_ok=True)
        self.log.write_text("")
        paths = {"--save": self.folder, "--load": self.folder, "--metrics-file": self.folder / "metrics.jsonl"}
        argv = ["pretrain", *f"{FLAGS} {self.flags} {more_flags}".split(), *(f"{k}={v}" for k, v in paths.items())]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "megatron.fp8lm.training.loop"])
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        arguments = [(argv, rank, self.ranks, port, self.log) for rank in range(self.ranks)]
        processes = [context.Process(target=_rank, args=own, daemon=True) for own in arguments]
        for process in processes:
            process.start()
        return processes

    def run_to(self, iteration: int) -> None:
        for process in self.start(f"--exit-interval {iteration}"):
            process.join(_TIMEOUT_S)
            if process.exitcode != 0:
                raise RuntimeError(f"a rank ended with {process.exitcode}:\n{self.log.read_text()}")

    def wait_for(self, condition: Callable[[], object], processes: list[Any]) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in processes):
                raise RuntimeError(f"the run ended or stalled before it was killed:\n{self.log.read_text()}")
            time.sleep(0.005)

    def newest(self) -> int:
        return next((int(path.name.removeprefix("iter_")) for path in checkpoints_in(self.folder)), 0)

    def is_saving(self) -> bool:
        """Whether a checkpoint is being written, committed or pruned."""
        return any(self.folder.glob(".iter_*.partial"))

    def resumed_at(self) -> int:
        match = re.search(r"resumed at iteration (\d+)", self.log.read_text())
        return int(match[1]) if match else 0

    def losses(self) -> list[tuple[int, float]]:
        """Of every step that was logged, however often it was repeated."""
        records = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return sorted({(record["iteration"], record["lm_loss"]) for record in records})


def launch_and_kill(job: Job, chance: random.Random) -> tuple[bool, str]:
    """Whether the launch resumed from the newest checkpoint, and what it was doing when it was killed."""
    newest, processes = job.newest(), job.start("--save-interval 2")
    try:
        job.wait_for(lambda: "lm loss" in job.log.read_text(), processes)
        if chance.random() < 0.8:  # time one save, and aim within the next
            job.wait_for(job.is_saving, processes)
            began = time.monotonic()
            job.wait_for(lambda: job.newest() > newest, processes)
            duration, committed = time.monotonic() - began, job.newest()
            job.wait_for(
                lambda: any(job.folder.glob(f".iter_{committed + 2:07d}.*")) or job.newest() > committed, processes
            )
            time.sleep(chance.uniform(0, 1.1 * duration))
        else:
            time.sleep(chance.uniform(0, 0.3))
    finally:
        for process in chance.sample(processes, len(processes)):
            process.kill()
            process.join()
            time.sleep(chance.uniform(0, 0.02))  # the other rank goes on alone for a moment
    resumed = job.resumed_at() == newest and "damaged" not in job.log.read_text()
    return resumed, "during a save" if job.is_saving() else "between saves"


def same_state(first: Path, second: Path) -> bool:
    a, b = Checkpoint(first), Checkpoint(second)
    pairs = [(a.values(name), b.values(name)) for name in a.parameters]
    pairs += [(a.moment(n, part), b.moment(n, part)) for n in a.parameters for part in ("exp_avg", "exp_avg_sq")]
    return a.run["state"] == b.run["state"] and all(torch.equal(*pair) for pair in pairs)


def measure(folder: Path, ranks: int, kills: int, flags: str, seed: int = 0) -> dict[str, Any]:
    killed, alone = Job(folder / "killed", ranks, flags), Job(folder / "alone", ranks, flags)
    chance = random.Random(f"{seed} {flags}")
    resumed, moments = zip(*(launch_and_kill(killed, chance) for _ in range(kills)), strict=True)
    newest = killed.newest()
    end = newest + 6  # past anything that a killed launch reached
    killed.run_to(end)
    alone.run_to(end)
    return {
        "ranks": ranks,
        "flags": flags,
        "kills": kills,
        "moments": dict(Counter(moments)),
        "restarts_that_resumed": sum(resumed[1:]) + (killed.resumed_at() == newest),
        "iterations": end,
        "same_losses": [step for step in killed.losses() if step[0] <= end] == alone.losses(),
        "same_weights_and_moments": same_state(*(checkpoints_in(job.folder)[0] for job in (killed, alone))),
        "nothing_left_over": not killed.is_saving(),
    }


def passed(result: dict[str, Any]) -> bool:
    checks = ("same_losses", "same_weights_and_moments", "nothing_left_over")
    return result["restarts_that_resumed"] == result["kills"] and all(result[check] for check in checks)


def main() -> int:
    results = []
    for scenario in SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), *scenario))
        print(json.dumps(results[-1]), flush=True)
    versions = {name: version(name) for name in ("torch", "megatron-core")}
    RESULT.write_text(json.dumps({"device": "cpu", **versions, "scenarios": results}, indent=1) + "\n")
    return 0 if all(map(passed, results)) else 1


if __name__ == "__main__":
    sys.exit(main())
