"""Runs that are hit by random faults keep their newest healthy state, resume it bit for bit, and say how they ended.

    python -m benchmarks.resilience.fault_injection [--runs 200] [--first-seed 0]

A run is the real command, in processes forked from this one once it has done the slow imports. It pauses before a
random step, and this process then does it a real harm: a signal, a closed pipe, a tmpfs that is filled or covered.
After each launch, every checkpoint that calls itself healthy must equal an undisturbed run's, byte for byte.
For its mounts it moves into user and mount namespaces of its own, so it needs `unshare` and no privilege.
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import io
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from megatron.fp8lm.cli import main as fp8lm

RESULT = Path(__file__).resolve().parents[1] / "results" / "fault_injection.json"
END, INTERVAL = 14, 3
FLAGS = f"""--num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 64 --micro-batch-size 1 --lr 3e-3
    --train-iters {END} --bf16 --mock-data --vocab-size 128 --num-workers 0 --log-interval 1
    --eval-iters 0 --divergence-patience 6 --exit-signal-handler --distributed-backend gloo"""
LAYOUTS = (  # weight in the draw, ranks, flags
    (2, 1, "--opt-level O0"),
    (3, 1, "--opt-level O3"),
    (3, 1, "--opt-level O4 --fp8-recipe delayed"),
    (1, 2, "--opt-level O3 --use-distributed-optimizer"),
    (1, 2, "--opt-level O2 --tensor-model-parallel-size 2"),
)
RETENTIONS = (
    "",
    "--keep-last-checkpoints 1",
    "--keep-last-checkpoints 2",
    "--keep-last-checkpoints 2 --save-retain-interval 9",
    "--save-retain-interval 6",
)
STOPS = ("SIGTERM", "SIGUSR1", "SIGHUP", "stop file")
LEARNING_RATES = {"NaN steps": 1e30, "runaway loss": 30.0}
DISK_FAULTS = ("full disk", "unmounted disk", "deleted directory")
FAULTS = (*STOPS, "SIGINT", "SIGKILL", *DISK_FAULTS, "rollback", *LEARNING_RATES)
_WEIGHTS = {**dict.fromkeys(FAULTS, 2), **dict.fromkeys((*STOPS, "SIGINT"), 1), "full disk": 3, "rollback": 3}
LOG_FAULTS = ("closed pipe", "closed pipe", "stalled pipe", "log on a full disk")
_TIMEOUT_S = 120


class Violation(Exception):
    """The product broke a promise."""


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Violation(message)


def _rank(
    argv: list[str], variables: dict[str, str], pipe: tuple[Connection, Connection], control: Connection, pause: int
) -> None:
    """Tells `control` where the run starts and when it is about to take step `pause`. Each time it awaits an answer."""
    import torch

    from megatron.fp8lm.training.trainer import Trainer

    reader, output = pipe
    reader.close()
    os.environ.update(variables)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # the inherited one spans processes, and a killed rank may take it along
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits these two as ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    step = Trainer.train_step
    started: list[int] = []

    def watched_step(trainer: Trainer, batches: Any) -> Any:
        if not started:
            started.append(trainer.iteration)
            control.send(trainer.iteration)
            control.recv()
        if trainer.iteration + 1 == pause:
            control.send(pause)
            learning_rate, log_is_full = control.recv()
            if learning_rate is not None:
                trainer.scheduler.max_lr = learning_rate
                trainer.scheduler.step(0)
            for descriptor in (1, 2) if log_is_full else ():
                os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)
        return step(trainer, batches)

    Trainer.train_step = watched_step  # type: ignore[assignment]
    sys.exit(fp8lm(argv))


class Launch:
    """One start of the command, on all its ranks."""

    def __init__(self, context: Any, ranks: int, flags: str, pause: int = 0) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        self.reader, self.writer = context.Pipe(duplex=False)
        self.controls: list[Connection] = []
        self.processes: list[Any] = []
        for rank in map(str, range(ranks)):
            ours, theirs = context.Pipe()
            variables = {**shared, "RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            arguments = ["pretrain", *f"{FLAGS} {flags}".split()], variables, (self.reader, self.writer), theirs, pause
            self.processes.append(context.Process(target=_rank, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.controls.append(ours)

    def next_report(self) -> int | None:
        """The iteration that all ranks report next, or None if they end first."""
        with suppress(EOFError, ConnectionError):
            reports = {control.recv() if control.poll(_TIMEOUT_S) else None for control in self.controls}
            return reports.pop() if len(reports) == 1 else None
        return None

    def harm_output(self, fault: str | None) -> None:
        if fault == "closed pipe":
            self.reader.close()
        elif fault == "stalled pipe":  # opened anew, so that the ranks' writes stay blocking
            descriptor = os.open(f"/proc/self/fd/{self.writer.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
            with suppress(BlockingIOError):
                while True:
                    os.write(descriptor, b"\n" * 4096)
            os.close(descriptor)

    def go_on(self, learning_rate: float | None = None, *, log_is_full: bool = False) -> None:
        for control in self.controls:
            with suppress(ConnectionError):
                control.send((learning_rate, log_is_full))

    def finish(self) -> tuple[set[int | None], str]:
        """The ranks' exit statuses, with None for one that hung, and what they printed."""
        self.go_on()  # for a launch whose start was not checked
        for process in self.processes:
            process.join(_TIMEOUT_S)
        statuses = {process.exitcode for process in self.processes}
        for process in self.processes:
            process.kill()
            process.join()
        self.writer.close()
        if self.reader.closed:
            return statuses, ""
        with self.reader, open(self.reader.fileno(), errors="replace", closefd=False) as pipe:
            return statuses, pipe.read().strip()


def checkpoints(folder: Path) -> dict[int, tuple[bool, str]]:
    """By iteration: whether it calls itself healthy, and a digest of its tensors' files and of the run's state."""
    found = {}
    for path in sorted(folder.glob("iter_???????")):
        run = json.loads((path / "fp8lm.json").read_text())
        content = [json.dumps(run["state"]).encode(), *(shard.read_bytes() for shard in sorted(path.glob("*.distcp")))]
        found[int(path.name.removeprefix("iter_"))] = run["healthy"], hashlib.sha256(b"".join(content)).hexdigest()
    return found


@dataclass
class Run:
    """A run and what should be true of it so far."""

    context: Any  # multiprocessing's
    folder: Path
    ranks: int
    flags: str
    reference: dict[int, tuple[bool, str]]
    chance: random.Random
    resumes_at: int = 0
    rollback_flag: str = ""
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def save(self) -> Path:
        return self.folder / "disk" / "checkpoints"

    def tracked(self) -> int:
        tracker = self.save / "latest_checkpointed_iteration.txt"
        return int(tracker.read_text()) if tracker.exists() else 0

    def launch(self, pause: int = 0) -> Launch:
        disk = self.folder / "disk"
        paths = f"--save {self.save} --load {self.save} --metrics-file {disk}/metrics.jsonl --tensorboard-dir {disk}/tb"
        paths += f" --stop-file {self.folder}/stop"
        flags, self.rollback_flag = f"{self.flags} --save-interval {INTERVAL} {paths} {self.rollback_flag}", ""
        return Launch(self.context, self.ranks, flags, pause)

    def check_start(self, launch: Launch) -> None:
        if (start := launch.next_report()) != self.resumes_at:
            raise Violation(f"it started at {start}, not {self.resumes_at}: {launch.finish()}")
        expect(max(checkpoints(self.save), default=0) == start, "an abandoned checkpoint was not set aside")
        launch.go_on()

    def check_checkpoints(self) -> None:
        for iteration, entry in checkpoints(self.save).items():
            expect(not entry[0] or entry == self.reference[iteration], f"iteration {iteration} is wrong, yet healthy")

    def suffer(self, fault: str) -> None:
        """One launch that is hit by `fault`, and often by a fault of its log too."""
        step = self.chance.randint(max(self.resumes_at, INTERVAL) + 1, END - 1)
        log_fault = self.chance.choice(LOG_FAULTS) if self.chance.random() < 0.5 else None
        record: dict[str, Any] = {"fault": fault, "log": log_fault, "step": step}
        self.history.append(record)
        launch = self.launch(step)
        self.check_start(launch)
        expect(launch.next_report() == step, f"it did not reach step {step}")
        committed, before = self.tracked(), [int(path.name[5:]) for path in self.save.glob("iter_???????")]
        launch.harm_output(log_fault)
        with self._disk_fault(fault):
            victim, delay = self.chance.choice(launch.processes), self.chance.uniform(0, 0.1)
            if fault in ("stop file", "rollback"):
                (self.folder / "stop").touch()
            elif fault.startswith("SIG") and fault != "SIGKILL":
                os.kill(victim.pid, signal.Signals[fault])
            launch.go_on(LEARNING_RATES.get(fault), log_is_full=log_fault == "log on a full disk")
            if fault == "SIGKILL":
                time.sleep(delay)
                victim.kill()
            statuses, printed = launch.finish()
        record["statuses"] = sorted(statuses, key=str)
        expect(None not in statuses, "it hung")
        try:
            self._check_ending(fault, step, committed, before, statuses, printed)
        except Violation as violation:
            raise Violation(f"{violation}; it printed: {printed[-600:]}") from None

    def _check_ending(
        self, fault: str, step: int, committed: int, before: list[int], statuses: set[int | None], printed: str
    ) -> None:
        self.check_checkpoints()
        newest, kept = self.tracked(), checkpoints(self.save)
        expect(newest >= committed and (newest in kept or not newest), f"the checkpoint of {committed} was lost")
        expect(fault in ("SIGINT", "SIGKILL") or "Traceback" not in printed, "it printed a traceback")
        if fault in LEARNING_RATES:
            healthy = max(self.resumes_at, (step - 1) // INTERVAL * INTERVAL)
            expect(statuses == {1}, "a diverged run did not end with status 1")
            expect(max((i for i in kept if kept[i][0]), default=None) == healthy, f"{healthy} is not the last healthy")
            statuses, printed = self.launch().finish()
            expect(statuses == {1} and f"--ckpt-step {healthy}" in printed, "a restart forgot the divergence")
            self._roll_back(healthy)
            return
        expect(all(healthy for healthy, _ in kept.values()), "a healthy checkpoint was taken for diverged")
        if fault in (*STOPS, "rollback"):
            expect(statuses == {0} and newest == step, f"a stop at {step} was not saved")
        elif fault in DISK_FAULTS:
            expect(statuses == ({0} if newest == END else {2}), "the status does not say whether the end was saved")
            expect(not self._can_free_room(fault, before) or newest == END, "its own surplus was not freed")
            expect(fault != "deleted directory" or newest == END, "the directory was not made again")
        else:
            expect(statuses != {0} or newest == END, "an interrupted run ended with status 0")
        self.resumes_at = newest or max(kept, default=0)  # a kill can come between the first commit and its tracker
        if fault == "rollback":
            self._roll_back(self.chance.choice(sorted(kept)))

    def _can_free_room(self, fault: str, kept: list[int]) -> bool:
        """Whether one save fits in the place of an older one. An asynchronous save may be using that room already."""
        return fault == "full disk" and self.flags.split()[-2:] == ["--keep-last-checkpoints", "2"] and len(kept) == 2

    def _roll_back(self, iteration: int) -> None:
        self.resumes_at = iteration
        if self.chance.random() < 0.5 and not any(past.get("ckpt_step") == iteration for past in self.history):
            self.rollback_flag, self.history[-1]["ckpt_step"] = f"--ckpt-step {iteration}", iteration
        else:
            (self.save / "latest_checkpointed_iteration.txt").write_text(f"{iteration}\n")

    @contextmanager
    def _disk_fault(self, fault: str) -> Iterator[None]:
        disk = self.folder / "disk"
        if fault == "unmounted disk":  # what is left at a mount point is an empty directory that cannot be written
            with mounted(disk, "ro"):
                yield
            return
        if fault == "full disk":
            with suppress(OSError), open(disk / "ballast", "wb", buffering=0) as ballast:
                while ballast.write(bytes(1 << 16)):
                    pass
        elif fault == "deleted directory":
            shutil.rmtree(self.save.rename(disk / f"deleted-{len(self.history)}"), ignore_errors=True)
        yield
        (disk / "ballast").unlink(missing_ok=True)

    def recover(self) -> None:
        """The same command, undisturbed, ends where the reference did."""
        launch = self.launch()
        if self.resumes_at < END:
            self.check_start(launch)
        statuses, printed = launch.finish()
        expect(statuses == {0}, f"the last launch ended with {statuses}: {printed[-600:]}")
        self.check_checkpoints()
        expect(checkpoints(self.save).get(END) == self.reference[END], "the final state differs")
        expect(not any(self.save.glob(".iter_*")), "part of a save was left over")


@contextmanager
def mounted(path: Path, options: str) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


class Bench:
    """Holds each layout's undisturbed run, which saves at every step."""

    def __init__(self, context: Any, folder: Path) -> None:
        self._context, self._folder = context, folder
        self._references: dict[str, dict[int, tuple[bool, str]]] = {}

    def _reference(self, ranks: int, flags: str) -> dict[int, tuple[bool, str]]:
        if flags not in self._references:
            with tempfile.TemporaryDirectory(dir=self._folder) as save:
                statuses, printed = Launch(self._context, ranks, f"{flags} --save {save} --save-interval 1").finish()
                if statuses != {0}:
                    raise RuntimeError(f"the undisturbed run ended with {statuses}: {printed}")
                self._references[flags] = checkpoints(Path(save))
        return self._references[flags]

    def run(self, seed: int, faults: Sequence[str] | None = None) -> dict[str, Any]:
        """The seed draws the layout, the flags, the faults and their steps. Given `faults`, nothing is mounted."""
        chance = random.Random(seed)
        ((_, ranks, layout),) = chance.choices(LAYOUTS, [weight for weight, *_ in LAYOUTS])
        layout += f" --data-cache-path {self._folder}/indices"
        flags = f"{layout} {chance.choice(RETENTIONS)} {chance.choice(('', '--async-save'))}"
        run = Run(self._context, self._folder / str(seed), ranks, flags, self._reference(ranks, layout), chance)
        (run.folder / "disk").mkdir(parents=True)
        drawn = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=chance.randint(1, 2))
        violation = None
        with mounted(run.folder / "disk", "size=16m") if faults is None else nullcontext():
            try:
                for fault in drawn if faults is None else faults:
                    if run.resumes_at < END - 1:
                        run.suffer(fault)
                run.recover()
            except Violation as error:
                violation = str(error)
        shutil.rmtree(run.folder)
        described = {
            "seed": seed,
            "ranks": ranks,
            "flags": flags.replace(str(self._folder), "."),
            "launches": run.history,
        }
        return described | {"violation": violation}


def summarize(runs: list[dict[str, Any]]) -> dict[str, Any]:
    launches = [launch for run in runs for launch in run["launches"]]
    endings = {
        fault: dict(Counter(str(launch.get("statuses")) for launch in launches if launch["fault"] == fault))
        for fault in FAULTS
    }
    return {
        "device": "cpu",
        **{name: version(name) for name in ("torch", "megatron-core")},
        "runs": len(runs),
        "passed": sum(run["violation"] is None for run in runs),
        "on_two_ranks": sum(run["ranks"] == 2 for run in runs),
        "faults": len(launches),
        "exit_statuses_by_fault": endings,
        "log_faults": dict(Counter(launch["log"] for launch in launches if launch["log"])),
        "violations": [run for run in runs if run["violation"] is not None],
    }


def _warm_up(folder: Path) -> None:
    """Do here, once, what each forked rank would otherwise repeat: the imports and the kernels' self-test."""
    import torch

    torch.set_num_threads(1)
    for level in ("O0", "O2", "O3", "O4 --fp8-recipe delayed"):
        flags = f"--opt-level {level} --train-iters 1 --save {folder}/{level[:2]} --tensorboard-dir {folder}/tb"
        with redirect_stdout(io.StringIO()):
            fp8lm(["pretrain", *f"{FLAGS} {flags}".split()])
    gc.collect()
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200, help="only the default is recorded")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--in-namespaces", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.in_namespaces:
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--in-namespaces"])
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        _warm_up(Path(folder))
        bench = Bench(multiprocessing.get_context("fork"), Path(folder))
        for seed in range(options.first_seed, options.first_seed + options.runs):
            runs.append(bench.run(seed))
            print(json.dumps(runs[-1]), flush=True)
    summary = summarize(runs)
    print(f"{summary['passed']} of {len(runs)} runs passed")
    if (options.runs, options.first_seed) == (parser.get_default("runs"), 0):
        RESULT.write_text(json.dumps(summary, indent=1) + "\n")
    return 0 if summary["passed"] == len(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
