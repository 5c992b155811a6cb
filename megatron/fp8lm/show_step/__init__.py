"""`fp8lm show-step`: print the documents that a step trains on. It builds no model and starts no other process."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from megatron.fp8lm.errors import UserError

_HELP = """usage: fp8lm show-step STEP --load DIR
       fp8lm show-step STEP [pretrain|sft] FLAGS

Print the samples of iteration STEP, counted from 1 as in the log: for each, its micro-batch and data-parallel rank,
and the file, number and text of its documents.

--load DIR alone takes the run from its checkpoints. Otherwise FLAGS are the run's own, and --gpus N gives its number
of ranks unless --save holds a checkpoint."""


def main(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(_HELP)
        return
    if len(argv) < 2 or not argv[0].isdecimal() or int(argv[0]) == 0:
        raise UserError("give a step from 1 on, and then --load DIR or the run's flags (see fp8lm show-step --help)")
    from megatron.fp8lm.show_step.listing import list_step, printable
    from megatron.fp8lm.show_step.locating import locate_step

    step = locate_step(int(argv[0]), argv[1:])
    for notice in step.notices:
        print(f"note: {printable(notice)}", file=sys.stderr)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in list_step(step):
            print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` or `| less` has seen enough. Python would fail again on flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
