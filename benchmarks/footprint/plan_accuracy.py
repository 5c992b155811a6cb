"""`fp8lm plan` against real runs on CPUs, and what planning 175B costs. Needs a C++ compiler.

Memory is counted in the C allocator, so it owes nothing to the ledger or to the trace that the plan is made from, and
includes what operators allocate inside. Every model is deeper, and runs more micro-batches, than its traces.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.footprint.pages import filled, table
from benchmarks.in_process import open_trainer
from benchmarks.runs import ROOT, launcher, record
from megatron.fp8lm.checkpoint import Checkpointer
from megatron.fp8lm.data import Batch
from megatron.fp8lm.planning.command import planner_for
from megatron.fp8lm.planning.job import Job

BASE = """
    --num-layers 6 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --micro-batch-size 2 --bf16
    --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0 --lr 1e-3 --train-iters 9
    --mock-data --vocab-size 2000 --distributed-backend gloo
"""
LLAMA = """--normalization RMSNorm --swiglu --disable-bias-linear --group-query-attention --num-query-groups 2
    --untie-embeddings-and-output-weights"""
ZERO = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 500000"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
RUNS = {  # name: ranks, flags
    "GPT, O0, dropout": (1, "--global-batch-size 6 --hidden-dropout 0.1 --attention-dropout 0.1"),
    "Llama, O4, sequence 512": (1, f"{LLAMA} --opt-level O4 --seq-length 512 --global-batch-size 6"),
    "GPT, O0 with delayed FP8 GEMMs": (1, "--fp8-format hybrid --fp8-recipe delayed --global-batch-size 6"),
    "GPT, O2, DP 4": (4, f"{ZERO} --opt-level O2 --hidden-size 384 --global-batch-size 24"),
    "Llama, O1, tensorwise, DP 4": (4, f"{LLAMA} {ZERO} --opt-level O1 --fp8-recipe tensorwise --global-batch-size 8"),
    "GPT, O0, TP 2, unsharded DP 2": (4, f"{TP} 2 --global-batch-size 12"),
    "Llama, O3, TP 2 with SP, PP 2": (
        4,
        f"{LLAMA} --opt-level O3 {TP} 2 --sequence-parallel {PP} 2 --global-batch-size 10",
    ),
    "GPT, O4, uneven PP 4": (
        4,
        f"--opt-level O4 {PP} 4 --num-layers 12 --decoder-first-pipeline-num-layers 1 "
        "--decoder-last-pipeline-num-layers 3 --global-batch-size 12",
    ),
    "GPT, O3, interleaved PP 2, DP 2": (
        4,
        f"{ZERO} --opt-level O3 {PP} 2 --num-virtual-stages-per-pipeline-rank 2 --num-layers 8 --global-batch-size 16",
    ),
    "Llama, O4, recomputed, TP 2, DP 2": (
        4,
        f"{LLAMA} {ZERO} --opt-level O4 {TP} 2 --recompute-granularity full --global-batch-size 12",
    ),
    "Llama, O4 with FP4, TP 2 with SP, DP 2": (
        4,
        f"{LLAMA} {ZERO} --opt-level O4 --fp4-recipe dge-occ {TP} 2 --sequence-parallel --global-batch-size 12",
    ),
}


def run_for_real(flags: str, folder: Path) -> dict[str, int]:
    """Collective. Memory is the most on any rank, and traffic the sum over ranks, in the second step."""
    counter = ctypes.CDLL(None)
    counter.tensor_bytes_restart.restype = counter.tensor_bytes_peak.restype = ctypes.c_size_t
    gc.collect()
    before = counter.tensor_bytes_restart()
    with open_trainer(f"{flags} --save {folder}") as trainer:
        config, meters = trainer.config, trainer.topology.meters().values()
        state = counter.tensor_bytes_restart() - before
        tokens = torch.randint(2000, (config.training.micro_batch_size, config.model.seq_length))
        batches = itertools.repeat(Batch(tokens, tokens.roll(-1, 1), torch.ones(tokens.shape)))
        trainer.train_step(batches)
        counter.tensor_bytes_restart()
        trainer.train_step(batches)
        trainer.optimizer.finish_weights()
        memory = torch.tensor([state, counter.tensor_bytes_peak() - before])
        sent = torch.tensor(sum(meter.sent for meter in meters) // 2)
        with Checkpointer(config, trainer.topology, trainer.tokenizer, lambda text: None) as checkpoints:
            checkpoints.save(trainer, "")
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    dist.all_reduce(sent)
    saved = sum(path.stat().st_size for path in folder.glob("iter_*/**/*") if path.is_file())
    return {"state": int(memory[0]), "peak": int(memory[1]), "wire": int(sent), "checkpoint": saved}


def as_rank(folder: Path) -> None:
    dist.init_process_group("gloo")
    for index, (ranks, flags) in enumerate(RUNS.values()):
        if ranks == dist.get_world_size():
            measured = run_for_real(f"{BASE} {flags}", folder / str(index))
            if dist.get_rank() == 0:
                (folder / f"{index}.json").write_text(json.dumps(measured))
    dist.destroy_process_group()


def compare(ranks: int, flags: str, measured: dict[str, int]) -> dict[str, Any]:
    config = Job.of(f"{BASE} {flags}".split(), ranks).config()
    plan = planner_for(config, None).plan(config)
    planned = {
        "state": max(stage.memory.state for stage in plan.stages),
        "peak": plan.memory.peak,
        "wire": sum(plan.wire_bytes_by_link.values()),
        "checkpoint": plan.checkpoint_bytes,
    }
    errors = {key: round(100 * (planned[key] / size - 1), 2) for key, size in measured.items() if size}
    return {"measured_bytes": measured, "planned_bytes": planned, "error_per_cent": errors}


def accuracy() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/tensor_bytes.so", ROOT / "benchmarks" / "footprint" / "tensor_bytes.cpp"
        subprocess.run([os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "LD_PRELOAD": library}
        alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        for ranks in sorted({ranks for ranks, _ in RUNS.values()}):
            command = [*launcher(ranks), "-m", "benchmarks.footprint.plan_accuracy", folder]
            subprocess.run(command, check=True, cwd=ROOT, env={**environment, **(alone if ranks == 1 else {})})
        measured = [json.loads(Path(folder, f"{index}.json").read_text()) for index in range(len(RUNS))]
    return {name: compare(*run, sizes) for (name, run), sizes in zip(RUNS.items(), measured, strict=True)}


def run_command(flags: str) -> dict[str, float]:
    """What a process of `fp8lm plan` costs."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "megatron.fp8lm", "plan", *flags.split()]
        child = os.posix_spawn(
            command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, output.fileno(), 1)]
        )
        _, status, usage = os.wait4(child, 0)
        if status:
            raise SystemExit(f"fp8lm plan {flags} failed")
        return {"cpu_s": round(usage.ru_utime + usage.ru_stime, 1), "bytes": 1024 * usage.ru_maxrss}


def write_page(runs: dict[str, Any], costs: dict[str, dict[str, float]]) -> None:
    def cell(run: dict[str, Any], key: str) -> str:
        size = run["measured_bytes"][key]
        return f"{size / 2**20:.1f} MiB, {run['error_per_cent'][key]:+.2f}%".replace("-", "−") if size else "none"

    keys, page = ("state", "wire", "peak", "checkpoint"), ROOT / "docs" / "planning.md"
    blocks = {
        "runs against plans": table(
            ("job", "state", "wire bytes", "peak memory", "checkpoint"),
            ([name, *(cell(run, key) for key in keys)] for name, run in runs.items()),
        ),
        "cost of planning": table(
            ("options", "CPU seconds", "peak resident memory"),
            ([f"`{goal}`", cost["cpu_s"], f"{cost['bytes'] / 1e9:.2f} GB"] for goal, cost in costs.items()),
        ),
    }
    page.write_text(filled(page.read_text(encoding="utf-8"), blocks), encoding="utf-8")


def main() -> None:
    if "RANK" in os.environ:
        as_rank(Path(sys.argv[1]))
        return
    goals = ("--gpus 128", "--gpus 16384", "--gpus 128 --search", "--gpus 128 --largest")
    costs = {goal: run_command(f"--preset gpt-175b --opt-level O4 {goal}") for goal in goals}
    runs = accuracy()
    record("plan_accuracy", {"runs": runs, "planning_175b_at_O4": costs})
    write_page(runs, costs)


if __name__ == "__main__":
    main()
