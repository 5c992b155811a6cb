"""The size of a checkpoint at each level, and the memory that saving and loading it take beyond the state itself.

python -m benchmarks.footprint.checkpoint_size
"""

from __future__ import annotations

import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from megatron.fp8lm.checkpoint import Checkpointer
from megatron.fp8lm.config import parse
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.tokenizer import build_tokenizer

RESULT = Path(__file__).resolve().parents[1] / "results" / "checkpoint_size.json"
GPT_125M = "--num-layers 12 --hidden-size 768 --vocab-size 50257"
RUN = """--num-attention-heads 4 --seq-length 64 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --bf16 --mock-data
    --distributed-backend gloo"""
LEVELS = ("O0", "O1", "O2", "O3", "O4", "O4 --no-master-residual")


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def cost_of(action: Callable[[], object]) -> dict[str, float]:
    """Processor time, and how far the peak of resident memory rose above where it began."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = _resident_bytes("VmRSS"), time.process_time()
    action()
    return {"cpu_s": round(time.process_time() - started, 2), "extra_memory_bytes": _resident_bytes("VmHWM") - before}


def measure(folder: Path, flags: str) -> dict[str, Any]:
    """Save a new model and load it again. Nothing is compressed, so the size does not depend on training."""
    import_core()
    from megatron.fp8lm.parallel.topology import join
    from megatron.fp8lm.training.trainer import Trainer

    torch.set_num_threads(1)
    config = parse([*f"{RUN} {flags}".split(), f"--save={folder}", f"--load={folder}"], 1)
    tokenizer = build_tokenizer(config.tokenizer)
    with join(config) as topology:
        trainer = Trainer(config, tokenizer, topology)
        trainer.initialize()
        with Checkpointer(config, topology, tokenizer, lambda text: None) as checkpoints:
            save = cost_of(lambda: checkpoints.save(trainer, ""))
        with Checkpointer(config, topology, tokenizer, lambda text: None) as checkpoints:
            load = cost_of(lambda: checkpoints.load(trainer, ""))
    parameters = sum(torch.Size(entry.partition.shape).numel() for entry in trainer.entries)
    size = sum(path.stat().st_size for path in folder.glob("iter_*/**/*") if path.is_file())
    per_parameter = round(size / parameters, 2)
    return {"parameters": parameters, "bytes": size, "bytes_per_parameter": per_parameter, "save": save, "load": load}


def main() -> None:
    context, levels = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["torch._dynamo", "megatron.fp8lm.training.loop"])
    for level in LEVELS:
        with tempfile.TemporaryDirectory() as folder, context.Pool(1) as fresh_process:
            levels[level] = fresh_process.apply(measure, (Path(folder), f"{GPT_125M} --opt-level {level}"))
        print(level, json.dumps(levels[level]), flush=True)
    versions = {name: version(name) for name in ("torch", "megatron-core")}
    RESULT.write_text(json.dumps({"device": "cpu", **versions, "model": GPT_125M, "levels": levels}, indent=1) + "\n")


if __name__ == "__main__":
    main()
