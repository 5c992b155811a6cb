"""Hands each report to every output that the flags ask for."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError, first_line
from megatron.fp8lm.metrics.console import Console
from megatron.fp8lm.metrics.metrics_file import MetricsFile
from megatron.fp8lm.metrics.reports import Origin, PauseReport, StepReport, ValidationReport
from megatron.fp8lm.metrics.tensorboard_events import TensorBoardEvents
from megatron.fp8lm.metrics.wandb_run import WandbRun, check_installed, save_directory
from megatron.fp8lm.overwriting import refuse_overwriting, run_inputs
from megatron.fp8lm.streams import guarded_output

FileOutput = MetricsFile | TensorBoardEvents | WandbRun
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)  # no mistake in a flag


class Reporter:
    """A context manager that every rank may call; only the one with `is_writer` prints or writes.

    `first_iteration` is the number of steps already done. A dry run checks the paths and creates nothing.
    A wrong path is refused on entering. Any other failure of an output is named once, and costs that output alone.
    """

    def __init__(self, config: RunConfig, is_writer: bool, first_iteration: int = 0) -> None:
        self._config = config
        self._is_writer = is_writer
        self._console: Console | None = None
        self._files: dict[str, FileOutput] = {}
        self._exits = ExitStack()
        self._iteration = first_iteration
        self._consumed_samples = config.training.batches.samples_after(first_iteration)

    def __enter__(self) -> Self:
        try:
            if self._is_writer:
                self._open_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _open_all(self) -> None:
        logging, training = self._config.logging, self._config.training
        self._exits.enter_context(guarded_output())
        self._console = Console(
            training.train_iters,
            self._iteration,
            logging.log_throughput,
            not training.dry_run,
            self._config.precision.recipe,
            logging.timing_log_option,
        )
        if logging.wandb_project is not None:  # it is opened once the run knows whether it resumes
            check_installed()
            self._open("--wandb-save-dir", str(save_directory(self._config)), None, is_directory=True)
        self._open("--metrics-file", logging.metrics_file, MetricsFile, is_directory=False)
        self._open(
            "--tensorboard-dir",
            logging.tensorboard_dir,
            lambda path: TensorBoardEvents(path, logging),
            is_directory=True,
        )

    def __exit__(self, raised: type[BaseException] | None = None, *details: object) -> None:
        for name, output in self._files.items():
            try:
                if isinstance(output, WandbRun):
                    output.close(failed=raised is not None)
                else:
                    output.close()
            except Exception as error:
                self.message(f"{name} may lack its last records ({_cause(error)}).")
        self._files.clear()
        if self._console is not None:
            self._console.close()
        self._exits.close()

    def resume_at(self, iteration: int, consumed_samples: int, last_iteration: int) -> None:
        """Begin: at iteration 0, or where a checkpoint stood."""
        self._iteration, self._consumed_samples = iteration, consumed_samples
        if self._console is not None:
            self._console.resume_at(iteration, last_iteration)
        if self._is_writer and (project := self._config.logging.wandb_project) is not None:
            name = f"--wandb-project {project}"
            try:
                self._files[name] = WandbRun(self._config, resumed=iteration > 0)
            except Exception as error:
                self._give_up(name, error)

    def advance(self, iteration: int) -> None:
        """Move the progress bar, which does not wait for the next report."""
        if self._console is not None:
            self._console.advance(iteration)

    def message(self, text: str) -> None:
        if self._console is not None:
            self._console.message(text)

    def step(self, report: StepReport) -> None:
        self._iteration, self._consumed_samples = report.iteration, report.consumed_samples
        self._for_each_file(lambda output: output.step(report))
        if self._console is not None:
            self._console.step(report)

    def pause(self, report: PauseReport) -> None:
        self._for_each_file(lambda output: output.pause(report))
        if self._console is not None:
            self._console.pause(report)

    def skipped(self, iteration: int, origin: Origin) -> None:
        """Said at once: the job may not live until the next report."""
        if self._console is not None:
            self._console.skipped(iteration, origin)

    def left_out(self, iteration: int) -> None:
        self.message(f"iteration {iteration} is left out, by --iterations-to-skip")
        self._for_each_file(lambda output: output.left_out(iteration) if isinstance(output, MetricsFile) else None)

    def validation(self, iteration: int, loss: float, label: str = "", sets: Mapping[str, float] | None = None) -> None:
        """`label` is empty during training, and "validation set" or "test set" at its end."""
        consumed = self._consumed_samples
        for _ in range(iteration - self._iteration):
            consumed += self._config.training.batches.size_at(consumed)
        report = ValidationReport(iteration, consumed, loss, label, sets or {})
        self._for_each_file(lambda output: output.validation(report))
        if self._console is not None:
            self._console.validation(report)

    def _open(
        self, flag: str, path: str | None, opener: Callable[[Path], FileOutput] | None, *, is_directory: bool
    ) -> None:
        if path is None:
            return
        try:
            check_writable(Path(path), is_directory)
            refuse_overwriting(f"{flag} {path}", None if is_directory else path, run_inputs(self._config))
            if opener is not None and not self._config.training.dry_run:
                self._files[f"{flag} {path}"] = opener(Path(path))
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                raise UserError(f"{flag} {path} cannot be written: {error.strerror or error}") from None
            self._give_up(f"{flag} {path}", error)

    def _for_each_file(self, action: Callable[[FileOutput], None]) -> None:
        # Neither a full disk nor a fault in a writer is a reason to lose the steps since the last checkpoint.
        for name, output in list(self._files.items()):
            try:
                action(output)
            except Exception as error:
                del self._files[name]
                with suppress(Exception):
                    output.close()
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        self.message(f"{name} cannot be written ({_cause(error)}). Training goes on without it.")


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)


def check_writable(path: Path, is_directory: bool) -> None:
    existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    if existing.is_dir() != (is_directory or existing != path):
        raise OSError(f"{existing} is {'a' if existing.is_dir() else 'not a'} directory")
    if not os.access(existing, os.W_OK):
        raise OSError(f"{existing} is read-only")
