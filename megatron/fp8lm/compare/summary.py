"""A comparison's figures. Each run is set against the baseline's run of the same seed, and only then averaged."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megatron.fp8lm.compare.runs import METRICS, Result, Run
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.html import runs as curves
from megatron.fp8lm.metrics.metrics_reader import read_metrics

CONFIDENCE = 0.95


def student_t(freedom: int) -> float:
    """The t for which |T| < t has the probability CONFIDENCE. In the angle atan(t / sqrt(freedom)), T's density is
    proportional to a power of the cosine."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    area = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * area[-1], area, angles[1:]))


@dataclass(frozen=True)
class Gap:
    """A loss above the baseline's, in per cent of that."""

    by_seed: tuple[float, ...]
    mean: float
    margin: float | None  # half of the mean's confidence interval, which one seed does not give

    @staticmethod
    def of(gaps: Sequence[float]) -> Gap | None:
        if not gaps or not all(map(math.isfinite, gaps)):
            return None
        margin = None
        if len(gaps) > 1:
            margin = student_t(len(gaps) - 1) * statistics.stdev(gaps) / math.sqrt(len(gaps))
        return Gap(tuple(gaps), statistics.fmean(gaps), margin)


@dataclass(frozen=True)
class Level:
    """Of the seeds under which both it and the baseline have reached the end. Without any, the figures are NaN."""

    name: str
    seeds: tuple[int, ...]
    diverged_seeds: tuple[int, ...]
    valid_loss: float
    training_loss: float  # over the last tenth of the log
    valid_gap: Gap | None
    training_gap: Gap | None
    state_bytes: float
    peak_memory_bytes: float
    wire_bytes: float  # that all ranks send in a step
    tokens_per_s: float


@dataclass(frozen=True)
class Summary:
    levels: tuple[Level, ...]  # the baseline first
    pairs: dict[str, list[tuple[curves.Run, curves.Run]]]  # each level's runs, with the baseline's
    unfinished: int  # runs
    steps: int
    tokens: int  # that a run trains on
    parameters: int
    device: str
    ranks: int
    dtype: str  # the baseline's


def _curves(run: Run) -> curves.Run:
    """Of a run that has ended. A file that lacks records would give a wrong gap."""
    path, training, every = run.folder / METRICS, run.config.training, run.config.logging.log_interval
    advice = f"delete {run.folder} to train that run again"
    try:
        metrics = read_metrics(path)
    except UserError as error:
        raise UserError(f"{error}; {advice}") from None
    last = training.train_iters
    logged = {*range((run.start.iteration // every + 1) * every, last, every), last}
    missing = logged - set(training.iterations_to_skip) - {step["iteration"] for step in metrics.steps}
    if metrics.validations and metrics.validations[-1]["iteration"] != last:
        missing.add(last)
    if missing:
        raise UserError(f"{path} lacks iteration {min(missing)}: {advice}")
    return curves.Run(run.level, path, metrics, by_samples=False)


def _valid_loss(run: curves.Run) -> float:
    return float(run.validation()[1][-1]) if run.metrics.validations else math.nan


def _training_loss(run: curves.Run, start: int) -> float:
    """Each record is the mean of the steps since the one before."""
    ends, losses = run.logged("lm_loss")
    first = bisect.bisect(ends.tolist(), ends[-1] - (ends[-1] - start) / 10)
    return float(np.average(losses[first:], weights=np.diff(ends, prepend=start)[first:]))


def _level(name: str, ended: Sequence[tuple[Run, Result]], pairs: dict[int, tuple[curves.Run, curves.Run]]) -> Level:
    start = ended[0][0].start.iteration if ended else 0
    own = [run for run, _ in pairs.values()]

    def mean(values: Sequence[float]) -> float:
        return statistics.fmean(values) if values else math.nan

    def gap(loss: Callable[[curves.Run], float]) -> Gap | None:
        return Gap.of([100 * (loss(run) / (loss(base) or math.nan) - 1) for run, base in pairs.values()])

    def logged(key: str, reduce: Callable[..., float]) -> float:
        return float(reduce(np.concatenate([run.logged(key)[1] for run in own]))) if own else math.nan

    return Level(
        name,
        seeds=tuple(pairs),
        diverged_seeds=tuple(run.seed for run, result in ended if result.diverged),
        valid_loss=mean([_valid_loss(run) for run in own]),
        training_loss=mean([_training_loss(run, start) for run in own]),
        valid_gap=gap(_valid_loss),
        training_gap=gap(lambda run: _training_loss(run, start)),
        state_bytes=mean([result.state_bytes for run, result in ended if run.seed in pairs]),
        peak_memory_bytes=logged("peak_memory_bytes", np.max),
        wire_bytes=logged("wire_bytes", np.median),
        tokens_per_s=logged("tokens_per_s", np.median),
    )


def summarize(runs: Sequence[Run]) -> Summary:
    """The first run is one of the baseline's."""
    ended = [(run, result) for run in runs if (result := run.result()) is not None]
    whole = {(run.level, run.seed): (_curves(run), result) for run, result in ended if not result.diverged}
    first, names = runs[0], dict.fromkeys(run.level for run in runs)
    pairs: dict[str, dict[int, tuple[curves.Run, curves.Run]]] = {name: {} for name in names}
    for (name, seed), (run, result) in whole.items():
        if (first.level, seed) in whole:
            base, base_result = whole[first.level, seed]
            if result.data != base_result.data:
                raise UserError(f"{run.path.parent} saw other data than {base.path.parent}: delete the older of them")
            pairs[name][seed] = run, base
    known = next((result for _, result in whole.values()), Result())
    config, training = first.config, first.config.training
    samples = training.batches.samples_after(training.train_iters) - training.batches.samples_after(
        first.start.iteration
    )
    return Summary(
        levels=tuple(_level(name, [each for each in ended if each[0].level == name], pairs[name]) for name in names),
        pairs={name: list(by_seed.values()) for name, by_seed in pairs.items()},
        unfinished=len(runs) - len(ended),
        steps=training.train_iters - first.start.iteration,
        tokens=samples * config.model.seq_length,
        parameters=known.parameters,
        device=known.device,
        ranks=config.parallel.world_size,
        dtype=config.precision.dtype,
    )
