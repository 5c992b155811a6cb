"""Checks the collectives and every kind of parallelism on real ranks, and writes one JSON file. Exits 1 on a failure.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.communication.nccl_check [--output FILE] [--backend gloo]

It takes any even number of ranks, on one node or several. With gloo it runs on the CPU at small sizes.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.in_process import open_trainer
from benchmarks.runs import ROOT
from fp8 import distributed as wire
from fp8 import quantize
from megatron.fp8lm.config import parse
from megatron.fp8lm.data import Batch
from megatron.fp8lm.parallel.network import join_world
from megatron.fp8lm.training.process import process_settings

FORMAT_VERSION = 1
MODEL = """
    --num-layers 4 --num-attention-heads 2 --position-embedding-type rope --micro-batch-size 1 --bf16 --lr 1e-3
    --train-iters 100 --hidden-dropout 0 --attention-dropout 0 --deterministic-mode --distributed-timeout-minutes 2
    --mock-data --tokenizer-type NullTokenizer --vocab-size 256 --eval-iters 0
"""
SHARDED = "--use-distributed-optimizer --ddp-bucket-size 20000"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"
MASKS = "--reset-attention-mask"
EXPERTS = "--num-experts 4 --moe-router-topk 3"
LAYOUTS = {
    "data": "",
    "sharded optimizer": SHARDED,
    "sharded optimizer with overlap": OVERLAPPED,
    "tensor": "--tensor-model-parallel-size 2",
    "sequence": "--tensor-model-parallel-size 2 --sequence-parallel",
    "pipeline": "--pipeline-model-parallel-size 2",
    "interleaved pipeline": "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
    "context, all-to-all": f"--context-parallel-size 2 --cp-comm-type a2a {OVERLAPPED}",
    "context, gathered": "--context-parallel-size 2 --cp-comm-type all_gather",
    "context, gathered, under document masks": f"--context-parallel-size 2 --cp-comm-type all_gather {MASKS}",
    "experts": f"--expert-model-parallel-size 2 {OVERLAPPED} {EXPERTS}",
}
VARIANTS = ("", MASKS, EXPERTS)  # of the model, each with a run of one process
LOSS_TOLERANCE = {"O0": 0.002, "O4": 0.01}  # relative; gradient norms get ten times as much
Finding = tuple[str, float, float | None]  # what, its figure, and the most that it may be


def _values(device: torch.device, rank: int, count: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(count, generator=torch.Generator(device).manual_seed(1000 * seed + rank), device=device)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def collectives(device: torch.device, count: int) -> Iterator[Finding]:
    """Against sums that each rank works out alone. One rounding to E4M3 costs 2.7%, and an all-reduce has two."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = _values(device, rank, count * ranks)
    exact, gathered, total = torch.zeros_like(own), torch.empty_like(own), own.clone()
    for other in range(ranks):  # one at a time: all at once, they grow with the square of the ranks
        part = _values(device, other, count * ranks)
        exact += part
        gathered.chunk(ranks)[other].copy_(part[:count])
    wire.all_reduce(total)
    yield "all_reduce: error", _error(total, exact), 0.045
    first = total.clone()
    dist.broadcast(first, 0)
    yield "all_reduce: values that differ from rank 0's", int((first != total).sum()), 0
    share = torch.empty(count, device=device)
    wire.reduce_scatter(share, own)
    yield "reduce_scatter: error", _error(share, exact.chunk(ranks)[rank]), 0.032
    wire.all_gather(total, own[:count])
    yield "all_gather: error", _error(total, gathered), 0.032
    if rank % 2:
        wire.recv(total, rank - 1)
    else:
        wire.send(own, rank + 1)
    sent = quantize(_values(device, rank - rank % 2, count * ranks).view(-1, 128)).dequantize().view(-1)
    yield "send and recv: error beyond the rounding", _error(total, sent) if rank % 2 else 0.0, 0.0


def lifetimes(device: torch.device, count: int, rounds: int) -> Iterator[Finding]:
    """Inputs are dropped while their messages are under way, and the allocator is made to hand out their memory."""
    rank, ranks, wrong = dist.get_rank(), dist.get_world_size(), 0
    delay = torch.ones((2048, 2048) if device.type == "cuda" else (1, 1), device=device)
    for turn in range(rounds):
        expected, actual = (torch.empty(count, device=device) for _ in range(2))
        wire.reduce_scatter(expected, _values(device, rank, count * ranks, turn))
        for _ in range(4 * ((turn + rank) % 2)):  # ranks take turns at being late
            delay @ delay
        pending = wire.reduce_scatter(actual, _values(device, rank, count * ranks, turn), async_op=True)
        for divisor in (1, 2, 4):
            torch.full((count * ranks // divisor,), torch.nan, device=device)
        assert pending is not None
        pending.wait()
        wrong += not torch.equal(actual, expected)
    yield "overlapped messages that differ from waited-for ones", wrong, 0


def speed(device: torch.device, count: int, rounds: int) -> Iterator[Finding]:
    values = torch.zeros(count, dtype=torch.bfloat16, device=device)

    def seconds(all_reduce: Callable[[torch.Tensor], object]) -> float:
        marks = []
        for calls in (1, rounds):
            for _ in range(calls):
                all_reduce(values)
            values[0].item()  # waits for the device
            marks.append(time.perf_counter())
        return (marks[1] - marks[0]) / rounds

    plain, ours = seconds(dist.all_reduce), seconds(wire.all_reduce)
    yield f"all_reduce of {count:,} values in BF16: ms", 1000 * plain, None
    yield "all_reduce in FP8: time over BF16's", ours / plain, None


def train(flags: str) -> torch.Tensor:
    """The loss and the gradient norm of each of three steps, on samples that do not depend on the layout."""
    with process_settings(parse(flags.split(), int(os.environ["WORLD_SIZE"])).training), open_trainer(flags) as trainer:
        topology, length = trainer.topology, trainer.config.model.seq_length
        indices = range(topology.dp_rank, 1 << 20, topology.dp_size)
        rows = ((index * 37 + torch.arange(length + 1)[None] * (1 + index % 3)) % 256 for index in indices)
        batches = (Batch(row[:, :-1], row[:, 1:], torch.ones(1, length)) for row in rows)
        steps = [trainer.train_step(batches) for _ in range(3)]
    return torch.tensor([(step.loss, step.grad_norm) for step in steps], dtype=torch.float64)


def layouts(flags: str, level: str, alone: dict[str, torch.Tensor]) -> Iterator[Finding]:
    """`alone` has one process's figures for each of `VARIANTS`."""
    runs = {}
    for name, layout in LAYOUTS.items():
        runs[name] = train(f"{flags} --opt-level {level} {layout}")
        loss, norm = (
            (runs[name] / alone[next((each for each in VARIANTS[1:] if each in layout), "")] - 1).abs().amax(0).tolist()
        )
        yield f"{level}, {name}: gap in loss to one process", loss, LOSS_TOLERANCE[level]
        yield f"{level}, {name}: gap in gradient norm", norm, 10 * LOSS_TOLERANCE[level]
    changed = runs["sharded optimizer"] != runs["sharded optimizer with overlap"]
    yield f"{level}: figures that overlap changes", int(changed.sum()), 0


def check(backend: str, output: Path, levels: tuple[str, ...] = tuple(LOSS_TOLERANCE)) -> dict[str, Any]:
    """One rank's part. The report is rewritten after each finding, so that a hang or a crash leaves its place in it."""
    rank, ranks, on_gpu = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), backend == "nccl"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    if on_gpu:
        torch.cuda.set_device(device)
    report: dict[str, Any] = {"version": FORMAT_VERSION, "kind": "measured", "backend": backend, "device": name}
    report |= {"ranks": ranks, "torch": str(torch.__version__), "finished": False, "passed": False, "findings": []}

    def save() -> None:
        if rank == 0:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(json.dumps(report, indent=1) + "\n")

    save()
    sizes = "--hidden-size 256 --seq-length 256" if on_gpu else "--hidden-size 32 --seq-length 16"
    flags = f"{MODEL} {sizes} --global-batch-size {2 * ranks} --distributed-backend {backend}"
    # Each rank as a job of one.
    alone = {level: {each: train(f"{flags} --opt-level {level} {each}") for each in VARIANTS} for level in levels}
    join_world(backend, timedelta(minutes=2))
    control: Any = dist.new_group(backend="gloo")
    count, rounds = (1 << 22, 20) if on_gpu else (1 << 13, 2)
    parts = [
        functools.partial(collectives, device, count),
        functools.partial(lifetimes, device, count, rounds),
        functools.partial(speed, device, 32 * count, rounds),
        *(functools.partial(layouts, flags, level, alone[level]) for level in levels),
    ]
    for what, figure, limit in (finding for part in parts for finding in part()):
        worst = torch.tensor(figure, dtype=torch.float64).nan_to_num(1e30, 1e30)
        dist.all_reduce(worst, dist.ReduceOp.MAX, control)
        met = None if limit is None else bool(worst <= limit)
        report["findings"].append({"what": what, "figure": round(float(worst), 6), "at_most": limit, "met": met})
        save()
        if rank == 0:
            print(f"{'FAILED' if met is False else 'ok':<8}{what}: {float(worst):.4g}", flush=True)
    report |= {"finished": True, "passed": all(finding["met"] is not False for finding in report["findings"])}
    save()
    dist.destroy_process_group()
    return report


def main() -> None:
    parser = argparse.ArgumentParser("nccl-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "nccl-check.json")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) % 2:
        parser.error(
            "launch an even number of ranks: torchrun --nproc-per-node 2 -m benchmarks.communication.nccl_check"
        )
    if options.backend == "nccl" and torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        parser.error(f"each rank needs a GPU, and this node shows {torch.cuda.device_count()}; or try --backend gloo")
    sys.exit(0 if check(options.backend, options.output)["passed"] else 1)


if __name__ == "__main__":
    main()
