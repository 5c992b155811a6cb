"""Timers for the parts of a step, their ranges in profiles, and the slowest rank.

A timer never waits for the device or for other ranks. On a GPU it records two CUDA events on the compute stream, which
are read after the step's one wait. A communication timer so counts only the time for which that stream stood still,
and not a transfer that was overlapped. The rest of the step is the rank's own computation, by which stragglers are
found: a step's whole time is the same on all ranks, because they wait for the slowest.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.metrics.reports import RankTime, Stragglers, Timing
from megatron.fp8lm.parallel.topology import Topology

# Megatron's names, at its levels. megatron-core's schedules start the forward, backward and pipeline timers.
_LEVEL_1 = ("batch-generator", "forward-backward", "all-grads-sync", "params-all-gather", "optimizer")
_PIPELINE = (
    *("forward-recv", "forward-send", "backward-recv", "backward-send", "forward-send-forward-recv"),
    *("forward-send-backward-recv", "backward-send-forward-recv", "backward-send-backward-recv"),
    "forward-backward-send-forward-backward-recv",
)
_STEP, _COMMUNICATION, _COMPUTATION = "train-step", "communication", "computation"


class _Span(NamedTuple):
    totals: tuple[str, ...]  # the timers that it adds to
    start: Any
    stop: Any


class _HostClock:
    def mark(self) -> Any:
        return time.perf_counter()

    def read(self, span: _Span) -> float:
        return float(1000 * (span.stop - span.start))


class _DeviceClock:
    def __init__(self) -> None:
        self._free: list[torch.cuda.Event] = []

    def mark(self) -> Any:
        event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def read(self, span: _Span) -> float:
        """Both events must have completed. They are used again."""
        self._free += [span.start, span.stop]
        return float(span.start.elapsed_time(span.stop))


class _Timer(contextlib.ExitStack):
    """A timer as megatron-core starts and stops it. The barrier that it asks for is not needed."""

    def __init__(self, timers: Timers, name: str) -> None:
        super().__init__()
        self._span = functools.partial(timers.span, name)

    def start(self, barrier: bool = False) -> None:
        self.enter_context(self._span())

    def stop(self, barrier: bool = False) -> None:
        self.close()


class Timers:
    """With no flag that asks for times or ranges, `is_on` is false and nothing is attached to the links."""

    def __init__(self, config: RunConfig, topology: Topology) -> None:
        self._options, self._training, self._topology = config.logging, config.training, topology
        on_gpu = topology.device.type == "cuda"
        self._clock = _DeviceClock() if on_gpu else _HostClock()
        self._nvtx = config.training.nvtx_ranges and on_gpu
        meters = {_link_timer(link): meter for link, meter in topology.meters().items()}
        self._waits = {*meters, *_PIPELINE, "loss-all-reduce"}
        level_2 = ("forward-compute", "backward-compute", *_PIPELINE, *meters, "loss-all-reduce")
        level_2 += (_COMMUNICATION, _COMPUTATION)
        self._shown = list(dict.fromkeys([(), _LEVEL_1, _LEVEL_1 + level_2][self._options.timing_log_level]))
        self._timed = {_STEP, *self._shown, *self._waits} if self._options.log_straggler else set(self._shown)
        self._timed |= {_STEP} if _COMPUTATION in self._shown else set()
        self.is_on = bool(self._timed or self._nvtx or config.training.profile)
        self._in_step = self._profiled = self._waiting = False
        self._spans: list[_Span] = []
        self._totals: Counter[str] = Counter()
        self._by_name: dict[str, _Timer] = {}
        self._places: list[Any] = []  # each rank's host and pipeline stage
        for name, meter in meters.items():
            meter.waiting = functools.partial(self.span, name) if self.is_on else None

    def __call__(self, name: str, log_level: int | None = None) -> _Timer:
        """This object can stand in megatron-core's `config.timers`."""
        if name not in self._by_name:
            self._by_name[name] = _Timer(self, name)
        return self._by_name[name]

    def span(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time and name a part of a step. Outside `step`, as in validation, it does nothing."""
        return self._span(name) if self._in_step else contextlib.nullcontext()

    @contextlib.contextmanager
    def _span(self, name: str) -> Iterator[None]:
        totals: tuple[str, ...] = (name, _link_timer("pipeline")) if name in _PIPELINE else (name,)
        outermost_wait = name in self._waits and not self._waiting
        self._waiting |= outermost_wait
        start = self._clock.mark() if name in self._timed else None
        with self.range(name):
            yield
        if start is not None:
            self._spans.append(_Span(totals + (_COMMUNICATION,) * outermost_wait, start, self._clock.mark()))
        self._waiting &= not outermost_wait

    def range(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """A named range, where a profile is being taken. Nsight Systems sees PyTorch's ranges as NVTX."""
        if self._profiled:
            return torch.profiler.record_function(name)
        return torch.cuda.nvtx.range(name) if self._nvtx else contextlib.nullcontext()

    @contextlib.contextmanager
    def step(self, iteration: int) -> Iterator[None]:
        """Around the launch of the step after `iteration` steps. Call `read` once the device has finished it."""
        training = self._training
        self._profiled = training.profile and training.profile_step_start <= iteration < training.profile_step_end
        self._profiled &= not training.profile_ranks or self._topology.rank in training.profile_ranks
        self._in_step, self._waiting = self.is_on, False
        try:
            with self.span(_STEP):
                yield
        finally:
            self._in_step = False

    def read(self) -> None:
        for span in self._spans:
            self._totals.update(dict.fromkeys(span.totals, self._clock.read(span)))  # type: ignore[arg-type]
        self._spans.clear()

    def report(self, steps: int) -> tuple[dict[str, Timing], Stragglers | None]:
        """Collective. The means over the `steps` since the last report."""
        if not self._timed:
            return {}, None
        totals, self._totals = self._totals, Counter()
        totals[_COMPUTATION] = totals[_STEP] - totals[_COMMUNICATION]
        *shown, computation = self._by_rank([totals[name] / steps for name in (*self._shown, _COMPUTATION)])
        timings = {name: self._timing(times) for name, times in zip(self._shown, shown, strict=True) if any(times)}
        if not self._options.log_straggler:
            return timings, None
        if not self._places:
            self._places = [None] * dist.get_world_size()
            dist.all_gather_object(self._places, (socket.gethostname(), self._topology.pp_rank), self._topology.control)
        return timings, find_stragglers(computation, self._places, self._options.straggler_minmax_count)

    def across_ranks(self, milliseconds: float) -> Timing:
        """Collective. For what the host has timed between steps."""
        return self._timing(self._by_rank([milliseconds])[0])

    def _by_rank(self, own: list[float]) -> list[list[float]]:
        table = torch.zeros(len(own), dist.get_world_size(), dtype=torch.float64)
        table[:, self._topology.rank] = torch.tensor(own, dtype=torch.float64)
        dist.all_reduce(table, group=self._topology.control)
        return table.tolist()

    def _timing(self, times: list[float]) -> Timing:
        """As in Megatron, ranks on which a timer never ran are left out."""
        ran = {rank: round(value, 3) for rank, value in enumerate(times) if value}
        slowest = max(ran, key=ran.__getitem__)
        return Timing(min(ran.values()), ran[slowest], slowest, ran if self._options.timing_log_option == "all" else {})


def _link_timer(link: str) -> str:
    return "params-all-gather" if link == "weights" else f"{link}-communication"


def find_stragglers(times: Sequence[float], places: Sequence[tuple[str, int]], count: int) -> Stragglers:
    """`places` are each rank's host and pipeline stage.

    Stages have unequal work, so a rank is compared with the median of its stage, unless it is alone there.
    """
    stages: dict[int, list[float]] = {}
    for own, (_, stage) in zip(times, places, strict=True):
        stages.setdefault(stage, []).append(own)
    usual = {stage: statistics.median_low(peers if len(peers) > 1 else times) for stage, peers in stages.items()}
    ranks = [
        RankTime(rank, host, round(times[rank], 3), round(times[rank] / usual[stage], 3))
        for rank, (host, stage) in enumerate(places)
    ]
    ranks.sort(key=lambda entry: (entry.ratio, entry.compute_ms))
    return Stragglers(tuple(reversed(ranks[-count:])), tuple(ranks[:count]))
