"""A job that a real SLURM preempts and requeues ends with the losses of one that it leaves alone.

    sudo .venv/bin/python -m benchmarks.resilience.slurm_preemption

Both jobs run examples/gpt/gpt-125m.sh, shrunk, through slurm.sbatch on the two nodes of tools/local_slurm.sh. The
second is preempted by a job of higher priority, and after its restart gets the signal that warns of the time limit.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples" / "gpt"
RESULT = ROOT / "benchmarks" / "results" / "slurm_preemption.json"
LEVEL, STEPS, STEPS_BEFORE_INTERRUPTION = "O3", 200, 20
NODES = "--nodes 2 --ntasks-per-node 1 --cpus-per-task 1 --gres none"
# No periodic save comes within the run, so a restart can resume only from the save that the interruption caused.
FLAGS = f"""--num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --micro-batch-size 2
    --global-batch-size 8 --hidden-dropout 0.1 --train-iters {STEPS} --save-interval {10 * STEPS} --log-interval 1
    --eval-iters 0 --mock-data --vocab-size 512 --num-workers 1"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@dataclass(frozen=True)
class Job:
    id: str
    folder: Path

    @staticmethod
    def submit(folder: Path) -> Job:
        folder.mkdir()
        variables = f"ALL,RUN_DIR={folder},PYTHON={sys.executable}"
        options = ["--parsable", f"--chdir={folder}", "--output=log", f"--export={variables}", *NODES.split()]
        scripts = (EXAMPLES / "slurm.sbatch", EXAMPLES / "gpt-125m.sh")
        return Job(output_of("sbatch", *options, *scripts, LEVEL, *FLAGS.split()), folder)

    def field(self, name: str) -> str:
        return re.findall(rf"\b{name}=(\S*)", output_of("scontrol", "show", "job", self.id))[0]

    def losses(self) -> list[tuple[int, float]]:
        """Every logged step in order, so that a repeated one would show."""
        path = self.folder / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(record["iteration"], record["lm_loss"]) for record in map(json.loads, lines) if "lm_loss" in record]

    def saved_step(self) -> int:
        return int((self.folder / "checkpoints" / "latest_checkpointed_iteration.txt").read_text())

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 900
        while True:
            state = self.field("JobState")
            if condition():
                return
            if state in ("COMPLETED", "FAILED", "CANCELLED") or time.monotonic() > deadline:
                raise SystemExit(f"job {self.id} is {state}, unexpectedly:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.5)

    def interrupt(self, *command: str) -> dict[str, int]:
        """Run the command once the job has trained for a while, and wait until the job is requeued."""
        target, restarts = len(self.losses()) + STEPS_BEFORE_INTERRUPTION, self.field("Restarts")
        self.wait_until(lambda: len(self.losses()) >= target)
        step = len(self.losses())
        output_of(*command)
        self.wait_until(lambda: self.field("Restarts") != restarts)
        return {"interrupted_after_step": step, "saved_step": self.saved_step()}

    def finish(self) -> None:
        self.wait_until(lambda: self.field("JobState") == "COMPLETED")


def measure(folder: Path) -> dict[str, object]:
    undisturbed = Job.submit(folder / "undisturbed")
    undisturbed.finish()
    job = Job.submit(folder / "preempted")
    preemption = job.interrupt("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=sleep 2")
    warning = job.interrupt("scancel", "--batch", "--signal=USR1", job.id)
    job.finish()

    expected, losses = undisturbed.losses(), job.losses()
    return {
        "kind": "measured",
        "hardware": f"{os.cpu_count()} CPU cores, no GPU; two SLURM nodes on one machine, gloo over loopback",
        "versions": {
            "slurm": output_of("sinfo", "--version"),
            "torch": version("torch"),
            "megatron-core": version("megatron-core"),
        },
        "command": " ".join(f"sbatch {NODES} slurm.sbatch gpt-125m.sh {LEVEL} {FLAGS}".split()),
        "preemption": preemption,
        "time_limit_warning": warning,
        "restarts": int(job.field("Restarts")),
        "steps_logged": len(losses),
        "first_loss": losses[0][1],
        "last_loss": losses[-1][1],
        "losses_identical": len(expected) == STEPS and losses == expected,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--in-cluster", action="store_true", help=argparse.SUPPRESS)
    if not parser.parse_args().in_cluster:
        return subprocess.run([ROOT / "tools" / "local_slurm.sh", sys.executable, __file__, "--in-cluster"]).returncode
    with tempfile.TemporaryDirectory() as folder:
        result = measure(Path(folder))
    RESULT.parent.mkdir(exist_ok=True)
    RESULT.write_text(json.dumps(result, indent=2) + "\n")
    print(RESULT.read_text(), end="")
    return 0 if result["losses_identical"] else 1


if __name__ == "__main__":
    sys.exit(main())
