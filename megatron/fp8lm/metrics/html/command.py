"""The command line of `fp8lm report`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.html import summary
from megatron.fp8lm.metrics.html.page import render
from megatron.fp8lm.metrics.html.runs import Run, batches_differ
from megatron.fp8lm.metrics.html.spikes import find_spikes
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.overwriting import refuse_overwriting

METRICS_NAME = "metrics.jsonl"
MOST_RUNS = 24  # eight colours in three kinds of line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fp8lm report", description="Compare runs on one self-contained HTML page.")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help=f"a --metrics-file or a folder with {METRICS_NAME}; NAME=PATH names it"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="(report.html)")
    parser.add_argument("--baseline", metavar="RUN", help="the name or path of the run to compare with (the first)")
    parser.add_argument("--title", default="Training runs", help="the page's heading")
    return parser


def _locate(word: str) -> tuple[str | None, Path]:
    """A path that exists is a path, even with "=" in it, as sweeps name their folders."""
    splits = [(word[:at], word[at + 1 :]) for at, letter in enumerate(word) if letter == "=" and at]
    for name, path in [(None, word), *splits]:
        if os.path.isdir(path):
            return name, Path(path, METRICS_NAME)
        if os.path.exists(path):
            return name, Path(path)
    raise UserError(f"{word} does not exist: give a --metrics-file, a folder with {METRICS_NAME}, or NAME=PATH")


def _names(located: Sequence[tuple[str | None, Path]]) -> list[str]:
    """The given name, or else the shortest end of the path that tells a run from the others."""
    whole = [Path(os.path.abspath(path)) for _, path in located]
    parts = [(path.parent if path.name == METRICS_NAME else path.with_suffix("")).parts for path in whole]
    names = []
    for (given, path), own in zip(located, parts, strict=True):
        unique = (n for n in range(1, len(own) + 1) if [other[-n:] for other in parts].count(own[-n:]) == 1)
        depth = next(unique, None)
        names.append(given or (str(path) if depth is None else os.path.join(*own[-depth:])))
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"two runs are named {repeated}: name them with NAME=PATH")
    return names


def _baseline(word: str | None, names: list[str], paths: list[Path]) -> int:
    if word is None or word in names:
        return 0 if word is None else names.index(word)
    for number, path in enumerate(paths):
        if os.path.realpath(path) in (os.path.realpath(word), os.path.realpath(Path(word, METRICS_NAME))):
            return number
    raise UserError(f"--baseline {word} is none of the runs: choose from {', '.join(names)}")


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_intermixed_args(argv)
    if len(args.runs) > MOST_RUNS:
        raise UserError(f"{len(args.runs)} runs cannot be told apart on one page: the most is {MOST_RUNS}")
    located = [_locate(word) for word in args.runs]
    names, paths = _names(located), [path for _, path in located]
    baseline = _baseline(args.baseline, names, paths)
    if args.output.suffix == ".jsonl":
        raise UserError(f"--output {args.output} would overwrite metrics: name an .html file")
    if not args.output.is_dir():
        refuse_overwriting(f"--output {args.output}", args.output, paths)

    every = [read_metrics(path) for path in paths]
    by_samples = batches_differ(every)
    runs = [Run(name, path, metrics, by_samples) for name, path, metrics in zip(names, paths, every, strict=True)]
    page = render(runs, runs[baseline], args.title).encode(errors="replace")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_bytes(page)
    except OSError as error:
        raise UserError(f"--output {args.output} cannot be written: {error.strerror or error}") from None
    lines = [f"{run.name}: {note}" for run in runs for note in (*summary.notes(run), *find_spikes(run.metrics)[0])]
    print("\n".join([*lines, f"wrote {args.output}"]).encode(errors="replace").decode())
