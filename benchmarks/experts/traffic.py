"""The bytes of the four expert transfers, by the operating system's counters. Needs root.

Two ranks talk over the loopback device of a namespace of their own. The counter is read around forward and backward
passes in which only tokens travel. Routing is forced to be random, so that all runs send the same tokens.
"""

from __future__ import annotations

import os
import subprocess

import torch
import torch.distributed as dist

from benchmarks.communication.namespaces import namespace
from benchmarks.communication.traffic import sent_on_loopback
from benchmarks.in_process import open_trainer
from benchmarks.runs import ROOT, STANDARD, SYNTHETIC, launcher, record

BATCH, LENGTH, PASSES = 8, 64, 2
SHAPE = f"""
    --num-layers 1 --num-attention-heads 1 --kv-channels 16 --micro-batch-size {BATCH} --swiglu --disable-bias-linear
    --moe-ffn-hidden-size 64 --expert-model-parallel-size 2 --moe-router-force-load-balancing --distributed-backend gloo
"""
# The routers and hidden sizes of these models.
MODELS = {
    "Mixtral 8x7B": "--hidden-size 4096 --num-experts 8 --moe-router-topk 2",
    "Qwen3-30B-A3B": "--hidden-size 2048 --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 16",
}


def measure(flags: str) -> dict[str, int]:
    with open_trainer(f"{STANDARD} {SYNTHETIC} {SHAPE} {flags}") as trainer, trainer.optimizer.no_sync():
        torch.manual_seed(dist.get_rank())
        tokens, meter = torch.randint(512, (BATCH, LENGTH)), trainer.topology.meters()["experts"]
        counted = -sent_on_loopback()
        for _ in range(PASSES):
            trainer.model.chunks[0](tokens, tokens.roll(-1, 1), torch.ones(BATCH, LENGTH)).backward()
        counted += sent_on_loopback()
        metered = torch.tensor(meter.sent)
        dist.all_reduce(metered)
    return {"os": counted, "wire": int(metered)}


def compare(flags: str) -> dict[str, object]:
    runs = {level: measure(f"{flags} --opt-level {level}") for level in ("O0", "O4")}
    return {
        "os_bytes": {level: run["os"] for level, run in runs.items()},
        "os_over_wire_bytes": {level: round(run["os"] / run["wire"], 4) for level, run in runs.items()},
        "O4_over_O0_bytes": round(runs["O4"]["os"] / runs["O0"]["os"], 4),
    }


def main() -> None:
    if "RANK" not in os.environ:
        with namespace("experts") as name:
            command = ["ip", "netns", "exec", name, *launcher(2), "-m", "benchmarks.experts.traffic"]
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            subprocess.run(command, check=True, cwd=ROOT, env=environment)
        return
    dist.init_process_group("gloo")
    results = {name: compare(flags) for name, flags in MODELS.items()}
    if dist.get_rank() == 0:
        record("experts_traffic", results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
