"""`--wandb-project`. The client runs in a process of its own, so that nothing it does can stall or end training."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import queue
import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.reports import PauseReport, StepReport, ValidationReport
from megatron.fp8lm.metrics.tensorboard_events import (
    system_scalars,
    timer_scalars,
    training_scalars,
    validation_scalars,
)

CLOSING_SECONDS = 60.0  # how long the end of a run waits for uploads
_MOST_WAITING = 10_000  # records


def check_installed() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder of old runs named wandb is no package
        raise UserError("--wandb-project needs the wandb package: pip install wandb")


def save_directory(config: RunConfig) -> Path:
    """As in Megatron, beside the checkpoints unless given."""
    return Path(config.logging.wandb_save_dir or Path(config.checkpoint.save or ".", "wandb"))


def _run_id(config: RunConfig, directory: Path, resumed: bool) -> str:
    """A run that starts from iteration 0 is a new one. One that resumes goes on with the last of its name."""
    options, save = config.logging, config.checkpoint.save
    # By the name of --save, not its path, which may be mounted elsewhere after a restart.
    identity = options.wandb_entity, options.wandb_project, options.wandb_exp_name, save and Path(save).resolve().name
    path = directory / f"run-id-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.txt"
    known = path.read_text(errors="replace").strip() if resumed and path.exists() else ""
    run_id = os.environ.get("WANDB_RUN_ID") or (known if known.isalnum() else secrets.token_hex(6))
    path.write_text(run_id + "\n")
    return run_id


class WandbRun:
    """Raises OSError, as a file would, once records can no longer be handed over."""

    def __init__(self, config: RunConfig, resumed: bool) -> None:
        self._options = options = config.logging
        directory = save_directory(config)
        directory.mkdir(parents=True, exist_ok=True)
        start = {
            "project": options.wandb_project,
            "name": options.wandb_exp_name,
            "entity": options.wandb_entity,
            "dir": str(directory),
            "id": _run_id(config, directory, resumed),
            "config": config.to_dict(),
        }
        self._log = directory / "client.log"
        with self._log.open("ab") as log:
            # In a session of its own: the signal that asks for a last checkpoint must not cut off the last records.
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("wandb_relay.py")), str(CLOSING_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._closed = False
        self._waiting: queue.SimpleQueue[dict[str, Any] | int] = queue.SimpleQueue()  # an exit code comes last
        self._waiting.put(start)
        threading.Thread(target=self._feed, name="wandb", daemon=True).start()

    def step(self, report: StepReport) -> None:
        self._send(report, training_scalars(report) | system_scalars(report, self._options))

    def validation(self, report: ValidationReport) -> None:
        self._send(report, validation_scalars(report, self._options))

    def pause(self, report: PauseReport) -> None:
        if values := timer_scalars({report.timer: report.timing}, self._options):
            self._send(report, values)

    def close(self, failed: bool = False) -> None:
        if self._closed:
            return
        self._closed = True
        self._waiting.put(int(failed))
        try:
            status = self._process.wait(CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill()
            raise OSError(f"uploads took over {CLOSING_SECONDS:g} s: `wandb sync` sends the rest") from None
        if status:
            raise OSError(f"its client failed: see {self._log}")

    def _send(self, report: StepReport | PauseReport | ValidationReport, values: dict[str, float]) -> None:
        stuck = self._waiting.qsize() >= _MOST_WAITING
        if stuck or self._process.poll() is not None:
            self._closed = True
            self._kill()
            self._waiting.put(1)
            raise OSError(f"its client {'does not answer' if stuck else 'failed'}: see {self._log}")
        samples = {} if isinstance(report, PauseReport) else {"consumed-samples": report.consumed_samples}
        self._waiting.put({"iteration": report.iteration, **samples, **values})

    def _kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _feed(self) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        with suppress(OSError), pipe:
            record: dict[str, Any] | int = {}
            while isinstance(record, dict):
                record = self._waiting.get()
                pipe.write(json.dumps(record).encode() + b"\n")
                pipe.flush()
