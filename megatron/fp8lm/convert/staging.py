"""An output directory that gets its files only once all are written and checked."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.overwriting import refuse_overwriting

_STAGING = ".partial"


@contextlib.contextmanager
def staged(output: Path, last: str, inputs: Iterable[str | Path] = ()) -> Iterator[Path]:
    """A hidden folder inside `output`, which may be a mount point. Loaders look for the file `last`."""
    staging, existed = output / _STAGING, output.exists()
    try:
        with contextlib.ExitStack() as stack:
            output.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, lock := os.open(output, os.O_RDONLY))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another export is writing to {output}") from None
            except OSError:
                pass  # a file system without locks
            if set(os.listdir(output)) - {_STAGING}:
                raise UserError(f"--output {output} is not empty: name a new directory")
            refuse_overwriting(f"--output {output}", staging, inputs)
            shutil.rmtree(staging, ignore_errors=True)  # of an export that was killed
            staging.mkdir()
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            yield staging
            for path in filter(Path.is_file, staging.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for name in sorted(os.listdir(staging), key=lambda name: name == last):
                (staging / name).rename(output / name)
    except OSError as error:
        raise UserError(f"cannot write to --output {output}: {error.strerror or error}") from error
    finally:
        if not existed:
            with contextlib.suppress(OSError):
                output.rmdir()
