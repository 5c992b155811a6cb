"""The time and memory of taking over Megatron's checkpoint, at two sizes, beside loading our own of the same state.

python -m benchmarks.megatron_lm.takeover_cost
"""

from __future__ import annotations

import multiprocessing
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.footprint.checkpoint_size import cost_of
from benchmarks.megatron_lm import core_checkpoints, without_cuda
from benchmarks.runs import record
from megatron.fp8lm.checkpoint import Checkpointer
from megatron.fp8lm.config import parse
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.tokenizer import build_tokenizer

RUN = """--num-attention-heads 4 --seq-length 64 --micro-batch-size 1 --train-iters 20 --lr 1e-3 --bf16 --mock-data
    --distributed-backend gloo"""
MODELS = MappingProxyType(
    {
        "small": "--num-layers 2 --hidden-size 512 --vocab-size 11904",
        "large": "--num-layers 12 --hidden-size 768 --vocab-size 50304",
    }
)
LAYOUTS = ("dp_reshardable", "fully_reshardable")
LEVELS = ("O0", "O4")


def write(folder: Path, flags: str, layout: str) -> None:
    """On one rank, whose chunks are the largest that there can be: whole parameters."""
    import_core()
    without_cuda.install()
    dist.init_process_group("gloo", f"file://{folder}.store", world_size=1, rank=0)
    core_checkpoints.write(folder, parse(f"{RUN} {flags}".split(), 1), layout)


def load(flags: str) -> dict[str, Any]:
    """From opening the index to the last moment in place. The trainer's own state is resident before."""
    import_core()
    from megatron.fp8lm.parallel.topology import join
    from megatron.fp8lm.training.trainer import Trainer

    torch.set_num_threads(1)
    config = parse(f"{RUN} {flags}".split(), 1)
    tokenizer = build_tokenizer(config.tokenizer)
    with join(config) as topology:
        trainer = Trainer(config, tokenizer, topology)
        trainer.initialize()
        for slot in trainer.optimizer.slots:
            slot.moments.zero_()
        checkpoints = Checkpointer(config, topology, tokenizer, lambda text: None)
        cost = cost_of(lambda: checkpoints.__enter__().load(trainer, ""))
        checkpoints.save(trainer, "")
        checkpoints.__exit__(None)
    assert trainer.iteration == core_checkpoints.ITERATION
    return {"parameters": sum(torch.Size(entry.partition.shape).numel() for entry in trainer.entries), **cost}


def _in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "megatron.fp8lm.training.loop"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


def measure(folder: Path, model: str) -> dict[str, Any]:
    results: dict[str, Any] = {level: {} for level in LEVELS}
    for layout in LAYOUTS:
        _in_fresh_process(write, folder / layout, model, layout)
        for level in LEVELS:
            flags = f"{model} --opt-level {level}"
            save = "" if (folder / level).exists() else f"--save {folder / level}"
            results[level][layout] = _in_fresh_process(load, f"{flags} --load {folder / layout} {save}")
        shutil.rmtree(folder / layout)
    for level in LEVELS:
        results[level]["ours"] = _in_fresh_process(load, f"{model} --opt-level {level} --load {folder / level}")
    results["O4"]["ours_from_O0"] = _in_fresh_process(load, f"{model} --opt-level O4 --load {folder / 'O0'}")
    return results


def main() -> None:
    results: dict[str, Any] = {"device": "cpu", **{name: version(name) for name in ("torch", "megatron-core")}}
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = {"model": model, **measure(Path(folder), model)}
    record("takeover_cost", results)


if __name__ == "__main__":
    main()
