"""One save: every rank writes its shard, and then rank 0 describes them, commits and prunes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from megatron.fp8lm.checkpoint import manifest, shards
from megatron.fp8lm.checkpoint.directory import NO_SPACE, SaveDirectory
from megatron.fp8lm.checkpoint.megatron_format.torch_dist import torch_dist_files
from megatron.fp8lm.checkpoint.ranks import Ranks
from megatron.fp8lm.checkpoint.retention import Retention

T = TypeVar("T")
# Yields each piece of work that it has started, and is resumed once that has ended on all ranks.
Save = Generator[Future[Any], None, Path]


@dataclass(frozen=True)
class Content:
    """`parameters` and `pieces` are this rank's; the rest is the same on all."""

    iteration: int
    run: Mapping[str, Any]
    tokenizer_files: Mapping[str, bytes]
    parameters: dict[str, manifest.StoredParameter]
    pieces: list[shards.Piece]

    def snapshot(self) -> Content:
        """A copy in host memory that later steps cannot change."""
        return replace(self, pieces=[replace(piece, data=piece.data.to("cpu", copy=True)) for piece in self.pieces])


def save(
    content: Content,
    directory: SaveDirectory | None,
    ranks: Ranks,
    keep: Retention | int | None,
    background: bool,
    say: Callable[[str], None] = print,
) -> Save:
    """Rank 0 alone has the `directory`. An OSError on any rank is raised on all, and leaves no part of the save.

    On a full disk it deletes what `keep` would soon let go, and tries once more. Collectives run in the caller's
    thread, between the pieces of work.
    """
    retention = Retention.of(keep)

    def make_room() -> list[Path]:
        return directory.make_room(content.iteration - 1, retention) if directory else []

    try:
        try:
            return (yield from _attempt(content, directory, ranks, retention, say, background))
        except OSError as error:
            if error.errno not in NO_SPACE or not (deleted := ranks.first(make_room)):
                raise
        say(f"the disk is full: deleted {', '.join(path.name for path in deleted)} to make room")
        return (yield from _attempt(content, directory, ranks, retention, say, background))
    finally:
        content.pieces.clear()  # frees a snapshot


def _attempt(
    content: Content,
    directory: SaveDirectory | None,
    ranks: Ranks,
    retention: Retention,
    say: Callable[[str], None],
    background: bool,
) -> Save:
    def stage() -> Path:
        if directory is None:
            return Path()
        if directory.reclaim():
            say(f"{directory.root} or its lock had vanished, and was made again: check what it is now stored on")
        return directory.stage(content.iteration)

    staging = ranks.first(stage)

    def write() -> dict[str, shards.StoredTensor]:
        return shards.write_shard(staging, ranks.rank, content.pieces)

    def commit() -> Path:
        if directory is None:
            return Path()
        parameters = manifest.merge_parameters(part for part, _ in written)
        tensors = shards.merge_shards(part for _, part in written)
        files = manifest.describe(content.run, parameters, tensors, content.tokenizer_files)
        manifest.write_files(staging, {**files, **torch_dist_files(tensors, content.iteration)})
        final = directory.commit(staging, content.iteration)
        directory.prune(content.iteration, retention)
        return final

    try:
        yield (writing := _start(write, background))
        written = ranks.gather((content.parameters, ranks.each(writing.result)))
        yield (committing := _start(commit, background))
        return ranks.first(committing.result)
    except OSError:
        if directory is not None:
            directory.discard(staging)
        raise


def _start(work: Callable[[], T], background: bool) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    if background:  # a daemon, so that a run that has crashed does not wait for a save that it cannot commit
        threading.Thread(target=run, name="fp8lm-checkpoint", daemon=True).start()
    else:
        run()
    return future
