"""Each row as a short real job under SLURM, on made-up tokens and with no checkpoint."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.paper_tables.figures import STEPS, Figures, measured
from benchmarks.paper_tables.rows import Setting
from benchmarks.runs import ROOT, TRAINER
from megatron.fp8lm.config import parse
from megatron.fp8lm.config.transformer_engine import wants_one_hardware_queue
from megatron.fp8lm.errors import UserError

_SHORT = f"--mock-data --train-iters {STEPS} --eval-iters 0 --log-interval 1"
_GPUS_PER_NODE = 8


def trainer_flags(setting: Setting, folder: Path) -> list[str]:
    return [*setting.flags, *_SHORT.split(), "--metrics-file", str(folder / f"{setting.name}.jsonl")]


def result(setting: Setting, folder: Path) -> Figures | None:
    return measured(parse(trainer_flags(setting, folder), setting.gpus), folder / f"{setting.name}.jsonl")


def devices(settings: Sequence[Setting], folder: Path) -> list[str]:
    """What these jobs ran on, by their start-up tables."""
    logs = [path for setting in settings if (path := folder / f"{setting.name}.log").is_file()]
    found = (re.findall(r"^ranks +\d+ on (.+): tensor", log.read_text(errors="replace"), re.MULTILINE) for log in logs)
    return sorted({name for names in found for name in names})


def _environment(setting: Setting, folder: Path) -> list[str]:
    """Each row gets the hardware queues that suit it, whatever the submitting shell has exported."""
    one_queue = wants_one_hardware_queue(parse(trainer_flags(setting, folder), setting.gpus))
    return ["env", "CUDA_DEVICE_MAX_CONNECTIONS=1" if one_queue else "--unset=CUDA_DEVICE_MAX_CONNECTIONS"]


def submit(settings: Sequence[Setting], folder: Path, options: Sequence[str]) -> list[Setting]:
    """Queue all that have no result yet, wait for them, and return those that failed. `options` override ours."""
    folder.mkdir(parents=True, exist_ok=True)
    waiting = {}
    for setting in settings:
        if result(setting, folder) is not None:
            continue
        (folder / f"{setting.name}.jsonl").unlink(missing_ok=True)
        width, log = min(setting.gpus, _GPUS_PER_NODE), str(folder / f"{setting.name}.log").replace("%", "%%")
        command = [
            *f"sbatch --wait --no-requeue --time=0:30:00 --job-name=fp8lm-{setting.name} --open-mode=truncate".split(),
            *f"--nodes={setting.gpus // width} --ntasks-per-node={width} --gres=gpu:{width}".split(),
            f"--output={log}",
            *options,
            str(ROOT / "examples" / "gpt" / "slurm.sbatch"),
            *_environment(setting, folder),
            sys.executable,
            *TRAINER,
            *trainer_flags(setting, folder),
        ]
        try:
            waiting[setting] = subprocess.Popen(command, cwd=ROOT)
        except FileNotFoundError:
            raise UserError("sbatch is not installed here: submit from a SLURM cluster's login node") from None
    for process in waiting.values():
        process.wait()
    return [setting for setting in waiting if result(setting, folder) is None]
