"""A --save or --load directory: `iter_NNNNNNN` folders, and a tracker file that names the newest.

A folder is written under a hidden name and renamed once it is whole. It is renamed again before it is deleted. So at
any instant every `iter_NNNNNNN` is complete, and whatever ends in `.partial` is rubbish.

A directory of Megatron's own checkpoints is never changed. A run that takes over from one of them and saves to the same
directory gets a subdirectory, with its own tracker and lock. Loading looks there first.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from megatron.fp8lm.checkpoint.manifest import has_manifest
from megatron.fp8lm.checkpoint.retention import Retention, is_healthy
from megatron.fp8lm.errors import UserError

TRACKER = "latest_checkpointed_iteration.txt"
LOCK = ".lock"
TAKEOVER_DIRECTORY = "fp8lm-takeover"
_LOCK_PATIENCE_S = 2.0  # a job that was just killed takes a moment to let go
_OWNER_BYTES = 300
_RESERVE_BYTES = 1 << 16  # held in the lock file, so that a full disk has room for a tracker and a longer index
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def folder_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is itself one checkpoint, and not a directory of them."""
    return has_manifest(path) or os.path.exists(path / ".metadata")


def checkpoints_in(root: Path, step: int | None = None) -> list[Path]:
    """What to try, in order: the one that the tracker names, even if it is gone, and then each earlier one.

    With `step` it is that one alone, whatever the tracker says. Those of a takeover stand in for Megatron's.
    """
    takeover = root / TAKEOVER_DIRECTORY
    if os.path.isdir(takeover) and (step is None or os.path.exists(takeover / folder_name(step))):
        return checkpoints_in(takeover, step) or _listed(root, step)
    return _listed(root, step)


def own_directory(root: Path) -> Path:
    """Where a run with `--save root` writes: `root`, unless that holds checkpoints and all are Megatron's."""
    if os.path.isdir(root / TAKEOVER_DIRECTORY):
        return root / TAKEOVER_DIRECTORY
    with suppress(OSError):
        folders = [root / folder_name(iteration) for iteration in _iterations(root)]
        if not any(map(has_manifest, folders)) and any(map(is_checkpoint, folders)):
            return root / TAKEOVER_DIRECTORY
    return root


def _listed(root: Path, step: int | None) -> list[Path]:
    if is_checkpoint(root):
        if step is not None and root.name != folder_name(step):
            raise UserError(f"--ckpt-step {step} needs a directory of checkpoints, and {root} is a single one")
        return [root]
    try:
        iterations = _iterations(root)
        tracked = _tracked(root)
    except (FileNotFoundError, NotADirectoryError):
        iterations, tracked = [], None
    except OSError as error:
        raise UserError(f"cannot read checkpoints from {root}: {error.strerror}") from error
    present = ", ".join(map(str, reversed(iterations))) or "none"
    if step is not None:
        if step not in iterations:
            raise UserError(f"--ckpt-step {step} is not among the checkpoints in {root} ({present})")
        return [root / folder_name(step)]
    if tracked == "release":
        return [root / "release"]
    if tracked is not None:
        newest = int(tracked) if re.fullmatch(r"[0-9]{1,18}", tracked) else None
        # Below the newest folder, the number is a rollback that the user wrote, and a near miss will not do.
        if newest is None or (newest not in iterations and newest < max(iterations, default=0)):
            raise UserError(f"{root / TRACKER} says {tracked[:40]!r}: write there the iteration to load ({present})")
        iterations = [newest, *(iteration for iteration in iterations if iteration < newest)]
    return [root / folder_name(iteration) for iteration in iterations]


def _tracked(root: Path) -> str | None:
    return (root / TRACKER).read_text("utf-8-sig", "replace").strip() if (root / TRACKER).exists() else None


def _iterations(root: Path) -> list[int]:
    matches = (re.fullmatch(r"iter_([0-9]{7,})", name) for name in os.listdir(root))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def check_save_directory(root: Path) -> None:
    if is_checkpoint(root):
        raise UserError(f"--save {root} is itself a checkpoint: name the directory that holds it")


def check_unlocked(root: Path) -> None:
    """Raise if a job is saving to `root`. Nothing is created there."""
    with suppress(OSError), open(own_directory(root) / LOCK, "r+b") as file:
        _take_lock(file.fileno(), root)


def _take_lock(descriptor: int, root: Path) -> bool:
    """False on a file system that has no locks."""
    deadline = time.monotonic() + _LOCK_PATIENCE_S
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(f"another job ({lock_owner(root)}) is saving to {root}: wait for it to end") from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return False


class SaveDirectory:
    """The right to change a directory, which one process of one job has. Its methods raise OSError."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.owner = f"process {os.getpid()} on {socket.gethostname()}"
        self._lock, self.is_locked = self._claim()
        self._newest = _tracked(root)

    def close(self) -> None:
        """The kernel does the same when a process dies, so no lock is ever stale."""
        os.close(self._lock)

    def _claim(self) -> tuple[int, bool]:
        self.root.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.root / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            is_locked = _take_lock(lock, self.root)
            for leftover in self.root.glob(".iter_*.partial"):  # this comes first, as it may be what fills the disk
                self.discard(leftover)
            os.pwrite(lock, self.owner.ljust(_OWNER_BYTES).encode(), 0)
            _hold_reserve(lock)
            os.fsync(lock)
        except BaseException:
            os.close(lock)
            raise
        return lock, is_locked

    def reclaim(self) -> bool:
        """Make and lock the directory again if it was removed, moved or unmounted, and return whether it was."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._lock), os.stat(self.root / LOCK)):
                return False
        if _tracked(self.root) not in (None, self._newest):
            raise OSError("another run's checkpoints have taken the directory's place")
        try:
            lock, self.is_locked = self._claim()
        except UserError as error:
            raise OSError(str(error)) from None
        with suppress(OSError):
            self.close()
        self._lock = lock
        return True

    def stage(self, iteration: int) -> Path:
        """A new folder for the ranks to write in."""
        staging = self._rubbish_name(folder_name(iteration))
        staging.mkdir()
        return staging

    def commit(self, staging: Path, iteration: int) -> Path:
        """Make a staged folder, whose files are on disk, the newest checkpoint."""
        final = self.root / folder_name(iteration)
        tracker = self._stage_tracker(iteration)  # the last thing that needs space
        for folder in (*(path for path in staging.iterdir() if path.is_dir()), staging):
            _sync_directory(folder)
        # One of that name is from an attempt that failed before it wrote the tracker.
        replaced = final.rename(self._rubbish_name(final.name)) if final.exists() else None
        staging.rename(final)
        self._publish_tracker(tracker, iteration)
        if replaced is not None:
            self.discard(replaced)
        _hold_reserve(self._lock)
        return final

    def prune(self, newest: int, keep: Retention | int) -> list[Path]:
        """Delete the surplus among the checkpoints up to `newest`, and return it. What resists is tried next time."""
        deleted = []
        with suppress(OSError):
            for folder in Retention.of(keep).surplus(self._up_to(newest)):
                self.discard(folder.rename(self._rubbish_name(folder.name)))
                deleted.append(folder)
        return deleted

    def make_room(self, newest: int, retention: Retention) -> list[Path]:
        """For a full disk: give up the reserve and what the next save would displace, and return the latter."""
        with suppress(OSError):
            os.ftruncate(self._lock, _OWNER_BYTES)
        return self.prune(newest, retention.before_a_save())

    def newest_healthy(self, newest: int) -> int | None:
        with suppress(OSError):
            return next((iteration for iteration, folder in self._up_to(newest).items() if is_healthy(folder)), None)
        return None

    def _up_to(self, newest: int) -> dict[int, Path]:
        return {step: self.root / folder_name(step) for step in _iterations(self.root) if step <= newest}

    def set_aside(self, damaged: list[Path], intact: int) -> list[Path]:
        """Make `intact` the newest. Later ones get names under which they are never counted, loaded or deleted.

        Returns the new paths of those that are abandoned and not `damaged`.
        """
        if _tracked(self.root) != str(intact):
            self._publish_tracker(self._stage_tracker(intact), intact)
        mark = uuid.uuid4().hex[:8]
        for folder in filter(Path.exists, damaged):
            folder.rename(f"{folder}.damaged-{mark}")
        later = [self.root / folder_name(step) for step in reversed(_iterations(self.root)) if step > intact]
        return [folder.rename(f"{folder}.abandoned-{mark}") for folder in later]

    def abandon_all(self) -> list[Path]:
        """For a run that goes back to a checkpoint outside this directory. Returns the new paths."""
        (self.root / TRACKER).unlink(missing_ok=True)
        self._newest, mark = None, uuid.uuid4().hex[:8]
        folders = [self.root / folder_name(step) for step in _iterations(self.root)]
        return [folder.rename(f"{folder}.abandoned-{mark}") for folder in folders]

    def discard(self, rubbish: Path) -> None:
        """What cannot be deleted now is tried again by the next job."""
        shutil.rmtree(rubbish, ignore_errors=True)
        with suppress(OSError):
            rubbish.unlink()  # a staged tracker, or a link to a checkpoint that lies elsewhere

    def _rubbish_name(self, name: str) -> Path:
        return self.root / f".{name}.{uuid.uuid4().hex[:8]}.partial"

    def _stage_tracker(self, iteration: int) -> Path:
        path = self._rubbish_name(folder_name(iteration))
        try:
            with open(path, "w") as file:
                file.write(str(iteration))
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self.discard(path)
            raise
        return path

    def _publish_tracker(self, staged: Path, iteration: int) -> None:
        _sync_directory(self.root)
        staged.replace(self.root / TRACKER)
        self._newest = str(iteration)
        _sync_directory(self.root)


def _hold_reserve(lock: int) -> None:
    with suppress(OSError):
        if os.fstat(lock).st_size < _RESERVE_BYTES:
            os.pwrite(lock, b" " * _RESERVE_BYTES, _OWNER_BYTES)


def lock_owner(root: Path) -> str:
    """Who last took the lock."""
    with suppress(OSError):
        return (root / LOCK).read_text(errors="replace").strip()
    return ""


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some network file systems sync files only
            raise
    finally:
        os.close(descriptor)
