"""Runs jobs in worker processes, and outlives whatever happens to them. This module does not import PyTorch.

A worker appends one line to a file for each job that it finishes. After a failure it exits, because a CUDA error
lasts as long as its process; if it crashes or overruns, it is killed. Either way a new one takes the remaining jobs.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.schedule import Job, Stage
from benchmarks.runs import ROOT

Outcome = dict[str, Any]  # "status" is "ok", "skipped", "failed", "crashed", "timed out" or "not run"
_LOG_TAIL = 3000


class _Lane:
    def __init__(self, jobs: Sequence[Job], start: Callable[[Sequence[Job], Path], Any], folder: Path) -> None:
        self.jobs, self._start, self._folder = list(jobs), start, folder
        self._process: subprocess.Popen[bytes] | None = None
        self._since, self._polled, self._read = 0.0, 0.0, 0

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # its own session: compilers and pytest go with it
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may never end
                self._process.wait(2)
            self._process = None

    def poll(self, deadline: float, slower: float) -> list[tuple[Job, Outcome]]:
        """The jobs that have ended since the last call."""
        now = time.monotonic()
        if self._process is None:
            if now >= deadline:
                jobs, self.jobs = self.jobs, []
                return [(job, {"status": "not run", "error": "its stage ran out of time"}) for job in jobs]
            (self._folder / "outcomes").write_text("")
            (self._folder / "waiting").unlink(missing_ok=True)
            self._process, self._since, self._read = self._start(self.jobs, self._folder), now, 0
        elif (self._folder / "waiting").exists():  # for its turn, which only the stage's deadline limits
            self._since += now - self._polled
        self._polled = now
        status = self._process.poll()  # before reading, so that the last line of a worker that has exited is seen
        lines = (self._folder / "outcomes").read_text().split("\n")[self._read : -1]
        ended = [(self.jobs.pop(0), json.loads(line)) for line in lines]
        self._read += len(lines)
        if ended:
            self._since = now
        if self.jobs and (status or (status == 0 and not self._read)):
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            ended.append(self._lost("crashed", f"the process ended with {cause}", now))
        elif self.jobs and status is None and now > min(deadline, self._since + self.jobs[0].seconds * slower):
            ended.append(self._lost("timed out", f"it was stopped after {now - self._since:.0f} s", now))
        elif status is not None or not self.jobs:
            self.stop()
        return ended

    def _lost(self, status: str, error: str, now: float) -> tuple[Job, Outcome]:
        self.stop()
        log = (self._folder / "log").read_text(errors="replace")[-_LOG_TAIL:]
        return self.jobs.pop(0), {"status": status, "error": error, "log": log, "seconds": round(now - self._since, 1)}


class Supervisor:
    def __init__(
        self,
        worker: Sequence[str],
        environment: Mapping[str, str],
        save: Callable[[dict[str, Outcome]], None],
        slower: float = 1.0,
    ) -> None:
        """`save` gets all outcomes after each change, so that even a killed check leaves a report."""
        self._worker, self._environment, self._save, self._slower = worker, environment, save, slower
        self.outcomes: dict[str, Outcome] = {}

    def run(self, plan: Sequence[Stage]) -> None:
        waiting = {"status": "not run", "error": "the check ended before its turn"}
        self.outcomes = {job.name: waiting for stage in plan for job in stage.jobs}
        self._save(self.outcomes)
        deadline = time.monotonic()
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that workers are stopped too
        try:
            for stage in plan:
                deadline += stage.seconds * self._slower
                self._run_stage(stage, deadline)
                needed = [job for job in stage.jobs if stage.needed or job.needed]
                if any(self.outcomes[job.name]["status"] != "ok" for job in needed):
                    break
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _run_stage(self, stage: Stage, deadline: float) -> None:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as shared, contextlib.ExitStack() as stack:
            Path(shared, "deadline").write_text(repr(deadline))
            lanes = [_Lane(jobs, self._start, Path(tempfile.mkdtemp(dir=shared))) for jobs in stage.lanes]
            for lane in lanes:
                stack.callback(lane.stop)
            while lanes := [lane for lane in lanes if lane.jobs]:
                for job, outcome in [ended for lane in lanes for ended in lane.poll(deadline, self._slower)]:
                    self.outcomes[job.name] = outcome
                    print(f"{outcome['status']:<10}{outcome.get('seconds', 0):6.1f} s  {job.name}", flush=True)
                    self._save(self.outcomes)
                time.sleep(0.05)

    def _start(self, jobs: Sequence[Job], folder: Path) -> subprocess.Popen[bytes]:
        (folder / "jobs").write_text(json.dumps([asdict(job) for job in jobs]))
        with (folder / "log").open("w") as log:
            return subprocess.Popen(
                [*self._worker, str(folder)],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
