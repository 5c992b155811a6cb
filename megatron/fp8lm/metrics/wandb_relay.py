"""The process that talks to Weights & Biases. It reads JSON lines: the run, then its records, then an exit code."""

from __future__ import annotations

import json
import signal
import sys


def relay(closing_seconds: float) -> None:
    import wandb

    run = wandb.init(**json.loads(sys.stdin.readline()), resume="allow")
    # Not wandb's own step, which may never go back: a resumed run repeats the iterations since its checkpoint.
    run.define_metric("*", step_metric="iteration")
    records = (json.loads(line) for line in sys.stdin if line.endswith("\n"))
    while isinstance(record := next(records, 1), dict):
        run.log(record)
    signal.setitimer(signal.ITIMER_REAL, 2 * closing_seconds)  # a trainer that was killed cannot end this process
    run.finish(exit_code=record)


if __name__ == "__main__":
    relay(float(sys.argv[1]))
