"""What every job gets: the device, sizes that suit it, a clock, and its turn to have the device alone."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Skipped(Exception):
    """An optional package or feature is absent."""


class Failed(Exception):
    """A job's own verdict, with whatever it did find."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Bench:
    """Importing PyTorch is left to the jobs that need it."""

    def __init__(self, cpu: bool, lock: Path, waiting: Path | None = None, deadline: float = math.inf) -> None:
        """The file `waiting` exists while this lane waits for others, which is time that its job is not charged.

        `deadline` is the stage's, by `time.monotonic`.
        """
        self._deadline = deadline
        self.cpu = cpu
        self._lock, self._waiting = lock.open("a"), waiting
        self._take(fcntl.LOCK_SH)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _take(self, kind: int) -> None:
        if self._waiting is not None:
            self._waiting.touch()
        fcntl.flock(self._lock, kind)  # gives up the lock that it holds first, so two lanes cannot block each other
        if self._waiting is not None:
            self._waiting.unlink()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until every other lane of the stage has ended or is waiting too."""
        self._take(fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._take(fcntl.LOCK_SH)

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device("cpu") if self.cpu else torch.device("cuda", 0)

    @property
    def compiler(self) -> str:
        """The CPU mode only captures graphs: generating C++ for them would take minutes."""
        return "eager" if self.cpu else "inductor"

    def now(self) -> float:
        """The time at which the device has finished all that was queued."""
        import torch

        if not self.cpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, work: Callable[[], object]) -> float:
        """For one call: the best of three rounds of twenty, queued without a pause."""
        rounds, calls = (1, 1) if self.cpu else (3, 20)
        work()
        best = float("inf")
        for _ in range(rounds):
            started = self.now()
            for _ in range(calls):
                work()
            best = min(best, (self.now() - started) / calls)
        return best

    def sustained(self, work: Callable[[], object], seconds: float) -> float:
        """For one call: the mean over at least so many `seconds` of them, with a wait for the device now and then."""
        work()
        started, calls, burst = self.now(), 0, 1
        while True:
            for _ in range(burst):
                work()
            calls, elapsed = calls + burst, self.now() - started
            if self.cpu or elapsed >= seconds:
                return elapsed / calls
            burst = 1 + int(min(seconds / 4, seconds - elapsed) * calls / elapsed)

    def profile(self, work: Callable[[], object], most: int) -> list[dict[str, Any]]:
        """The kernels that take the longest in one call."""
        import torch

        activity = torch.profiler.ProfilerActivity.CPU if self.cpu else torch.profiler.ProfilerActivity.CUDA
        with torch.profiler.profile(activities=[activity]) as profiler:
            work()
            self.now()
        spent = [
            (event.self_cpu_time_total if self.cpu else event.self_device_time_total, event.count, event.key)
            for event in profiler.key_averages()
        ]
        longest = sorted(spent, reverse=True)[:most]
        return [{"kernel": name[:160], "calls": calls, "ms": round(us / 1e3, 2)} for us, calls, name in longest]

    def release(self) -> None:
        """Give back the memory of whatever came before, and start a new peak."""
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def is_clean(self) -> bool:
        """Whether the next job's peak memory would be its own. cuBLAS keeps its workspaces."""
        self.release()
        torch = sys.modules.get("torch")
        return torch is None or not torch.cuda.is_initialized() or torch.cuda.memory_allocated() < 256 << 20
