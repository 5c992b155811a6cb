"""What the training loop sees of checkpoints."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from megatron.fp8lm.checkpoint import saving, state
from megatron.fp8lm.checkpoint.directory import (
    NO_SPACE,
    TRACKER,
    SaveDirectory,
    check_save_directory,
    lock_owner,
    own_directory,
)
from megatron.fp8lm.checkpoint.loading import Loader, choose_source, origin
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.checkpoint.retention import Retention
from megatron.fp8lm.checkpoint.state import TrainingState
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from megatron.fp8lm.parallel.topology import Topology

_VISIBILITY_S = 90.0  # NFS may hide a new file from other nodes for a minute


@dataclass
class _Pending:
    iteration: int
    started: float
    steps: saving.Save
    work: Future[Any] | None = None


class Checkpointer:
    """Every method is collective. Entering locks --save and checks --load, before there is a model.

    A save that fails for a fault of the file system is reported, and training goes on. If the next fails too, or there
    is no next, that is an error.
    """

    def __init__(self, config: RunConfig, topology: Topology, tokenizer: Tokenizer, say: Callable[[str], None]) -> None:
        self.config, self.options, self.tokenizer, self.say = config, config.checkpoint, tokenizer, say
        self._ranks = Ranks(topology.control)
        self._retention = Retention(self.options.keep_last_checkpoints, self.options.save_retain_interval)
        self._stack = ExitStack()
        self._directory: SaveDirectory | None = None  # on rank 0
        self._loader: Loader | None = None
        self._pending: _Pending | None = None
        self._saved: int | None = None
        self._failure: str | None = None
        self.resumed_run: Mapping[str, Any] = {}  # see `Loader.resumed_run`
        self._root: Path | None = None  # --save, or the subdirectory of a takeover
        self._lineage: dict[str, Any] | None = None  # of a run that was taken over from Megatron

    def __enter__(self) -> Self:
        with self._stack:
            if self.options.save is not None:
                self._root = self._ranks.first(lambda: own_directory(Path(str(self.options.save))))
                self._claim(self._root)
            source = self._ranks.first(lambda: choose_source(self.options, self.config))
            if self.options.save is not None and self._root != Path(self.options.save):
                self.say(f"Megatron's checkpoints in {self.options.save} stay as they are: ours go to {self._root}")
            if source.candidates:
                self._loader = Loader(source, self.config, self.tokenizer, self._ranks, self.say)
            elif self.options.load is not None:
                self.say(f"{self.options.load} holds no checkpoint: starting from random weights")
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._stack:
            if kind is None or self._ranks.size == 1:  # after an error, other ranks cannot be counted on
                self.wait()
            if kind is None and self._failure is not None:
                raise UserError(self._failure)

    @property
    def will_load(self) -> bool:
        """Whether `load` will set every weight, or else raise."""
        return self._loader is not None

    def load(self, trainer: TrainingState, data_fingerprint: str) -> bool:
        """Load the newest intact checkpoint. False if there is none at all."""
        loader, self._loader = self._loader, None
        if loader is None:
            return False
        loader.load(trainer, data_fingerprint)
        self.resumed_run = loader.resumed_run
        self._lineage = loader.lineage()
        if loader.source.is_save_directory:
            self._saved = trainer.iteration
            for path in self._ranks.first(lambda: self._set_aside(loader, trainer.iteration)):
                self.say(f"rolled back: a later checkpoint is set aside as {path}, for you to delete")
        return True

    def save(self, trainer: TrainingState, data_fingerprint: str) -> None:
        """Save this iteration unless it has been. With --async-save, return once the state is copied."""
        self.wait()
        options, started = self.options, time.monotonic()
        if options.save is None or trainer.iteration == self._saved:
            return
        progress = {
            key: value for key, value in trainer.state_dict().items() if key != "seed" or not options.no_save_rng
        }
        run = {
            "state": progress,
            "healthy": trainer.watch.is_healthy,
            "data": data_fingerprint,
            "tokenizer": self.tokenizer.fingerprint,
            "origin": origin(options),
            "config": self.config.to_dict(),
            **({} if self._lineage is None else {"megatron": self._lineage}),
        }
        held = state.collect(trainer, not options.no_save_optim)
        content = saving.Content(trainer.iteration, run, self.tokenizer.files(), *held)
        if options.async_save:
            content = content.snapshot()
        steps = saving.save(
            content, self._directory, self._ranks, self._retention, background=options.async_save, say=self.say
        )
        self._pending = _Pending(trainer.iteration, started, steps)
        self._advance(self._pending)
        if not options.async_save:
            self.wait()

    def poll(self) -> None:
        """Move an asynchronous save on, as far as that takes no waiting."""
        while (pending := self._pending) and self._ranks.all(pending.work is not None and pending.work.done()):
            self._advance(pending)

    def wait(self) -> None:
        """Return once no save is under way."""
        while self._pending is not None:
            self._advance(self._pending)

    def rollback_advice(self, iteration: int) -> str:
        """How a run that has diverged by `iteration` gets back to its newest healthy checkpoint."""
        save = self.options.save
        healthy = self._ranks.first(lambda: self._directory and self._directory.newest_healthy(iteration))
        in_place = save is not None and os.path.realpath(save) == origin(self.options)
        if healthy is None and in_place and self._lineage is not None and self._root != Path(str(save)):
            healthy = self._lineage["iteration"]  # Megatron's own
        if self._root is None or healthy is None:
            return "Start again, or from an earlier checkpoint"
        if in_place:
            return f"The last healthy checkpoint is of iteration {healthy}: roll back with --ckpt-step {healthy}"
        return (
            f"The last healthy checkpoint is of iteration {healthy}: roll back by writing that in "
            f"{self._root / TRACKER} and resuming"
        )

    def _advance(self, pending: _Pending) -> None:
        self._pending = None
        try:
            pending.work = next(pending.steps)
            self._pending = pending
        except StopIteration as end:
            self._saved, self._failure = pending.iteration, None
            self.say(
                f"saved iteration {pending.iteration} to {end.value} in {time.monotonic() - pending.started:.1f} s"
            )
        except OSError as error:
            is_lasting = self._failure is not None
            self._failure = (
                f"could not save iteration {pending.iteration} to {self.options.save}: {error.strerror or error}; "
                "the newest checkpoint there is unharmed"
            )
            if is_lasting:
                raise UserError(f"{self._failure}. The save before failed too, so the run stops") from error
            self.say(self._failure)

    def _claim(self, root: Path) -> None:
        def lock() -> tuple[str, bool]:
            check_save_directory(Path(str(self.options.save)))
            try:
                self._directory = SaveDirectory(root)
            except OSError as error:
                raise UserError(f"cannot write to --save {root}: {error.strerror}") from error
            self._stack.callback(self._directory.close)
            return self._directory.owner, self._directory.is_locked

        def see_lock() -> None:
            deadline = time.monotonic() + _VISIBILITY_S
            while lock_owner(root) != owner:
                if time.monotonic() > deadline:
                    raise UserError(f"--save {root} is not one directory on ranks 0 and {self._ranks.rank}: share it")
                time.sleep(0.2)

        owner, is_locked = self._ranks.first(lock)
        self._ranks.each(see_lock)
        if not is_locked:
            self.say(f"the file system of {root} has no locks, so nothing keeps a second job from saving there")

    def _set_aside(self, loader: Loader, intact: int) -> list[Path]:
        assert self._directory is not None
        damaged = loader.damaged
        try:
            if loader.checkpoint.is_stock:
                return self._directory.abandon_all()
            try:
                return self._directory.set_aside(damaged, intact)
            except OSError as error:
                if error.errno not in NO_SPACE:
                    raise
            self._directory.make_room(intact, self._retention)
            return self._directory.set_aside(damaged, intact)
        except OSError as error:
            raise UserError(
                f"cannot make iteration {intact} the newest in {self.options.save}: {error.strerror}"
            ) from error
