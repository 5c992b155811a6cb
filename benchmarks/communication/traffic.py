"""Bytes on the wire by the operating system's counters, and step times on a throttled link. Needs root.

Two torchrun ranks talk over the loopback device of a namespace of their own, so its counter sees their traffic alone.
For the timings `tc tbf` throttles that device until an O0 step takes ten times as long as it does unthrottled.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.communication.namespaces import ip, namespace
from benchmarks.in_process import open_trainer
from benchmarks.runs import KEEP_MEMORY, ROOT, STANDARD, SYNTHETIC, launcher, record
from megatron.fp8lm.data import Batch

SHAPE = "--hidden-size 512 --ffn-hidden-size 2048 --micro-batch-size 2 --distributed-backend gloo"
LAYOUTS = {
    "DP": "--global-batch-size 4 --use-distributed-optimizer",
    "TP": "--global-batch-size 2 --tensor-model-parallel-size 2",
    "TP with SP": "--global-batch-size 2 --tensor-model-parallel-size 2 --sequence-parallel",
    "PP": "--global-batch-size 8 --pipeline-model-parallel-size 2 --untie-embeddings-and-output-weights",
}
STEPS, COMMUNICATION_SHARE = 4, 0.9


def sent_on_loopback() -> int:
    dist.barrier()
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.split()[9])


def throttle(bytes_per_second: float | None) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        # Ethernet-sized packets allow a small bucket. A large one fills during computation and flatters short messages.
        ip(f"link set lo mtu {1500 if bytes_per_second else 65536}")
        limit = f"add dev lo root tbf rate {bytes_per_second:.0f}bps burst 4kb limit 64mb" if bytes_per_second else ""
        subprocess.run(["tc", "qdisc", *(limit or "del dev lo root").split()], check=True)
    dist.barrier()


def measure(flags: str, rate: float | None = None) -> dict[str, float]:
    """A step's bytes by both counts, and its best time."""
    with open_trainer(f"{STANDARD} {SYNTHETIC} {SHAPE} {flags}") as trainer:
        tokens = torch.randint(512, (2, 64), generator=torch.Generator().manual_seed(trainer.topology.dp_rank))
        batches = itertools.repeat(Batch(tokens, tokens.roll(-1, 1), torch.ones(2, 64)))
        trainer.train_step(batches)
        if rate:
            throttle(rate)
        meters = trainer.topology.meters().values()
        metered, counted, times = -sum(meter.sent for meter in meters), -sent_on_loopback(), []
        for _ in range(STEPS):
            started = time.perf_counter()
            trainer.train_step(batches)
            dist.barrier()
            times.append(time.perf_counter() - started)
        counted += sent_on_loopback()
        if rate:
            throttle(None)
        total = torch.tensor(metered + sum(meter.sent for meter in meters))
        dist.all_reduce(total)
        parameters = sum(entry.slot.parameter.numel() for entry in trainer.entries)
    return {"os": counted / STEPS, "wire": int(total) / STEPS, "seconds": min(times), "parameters": parameters}


def least_bytes(layout: str, parameters: float) -> float:
    """What two ranks must send between them in BF16 mixed precision, from the shapes alone."""
    activation = 2 * 2 * 64 * 512  # one micro-batch in BF16
    # Each of 2 layers has 4 all-reduces, and the embedding and the head one each; in one, each rank sends all of it.
    # Sequence parallelism splits each into halves, and gathers the input of 4 column layers again for their gradients.
    return {"DP": 6 * parameters, "TP": 10 * 2 * activation, "TP with SP": 12 * 2 * activation, "PP": 8 * activation}[
        layout
    ]


def compare(layout: str) -> dict[str, Any]:
    flags = LAYOUTS[layout]
    free = measure(flags)
    rate = free["os"] / (free["seconds"] * COMMUNICATION_SHARE / (1 - COMMUNICATION_SHARE))
    # Part of the computation hides behind the transfers, so correct the first guess by what it gave.
    rate *= measure(flags, rate)["seconds"] * (1 - COMMUNICATION_SHARE) / free["seconds"]
    wide, narrow, counted = (
        measure(flags, rate),
        measure(f"{flags} --opt-level O3", rate),
        measure(f"{flags} --opt-level O3"),
    )
    return {
        "os_bytes": {"O0": free["os"], "O3": counted["os"]},
        "os_over_wire_bytes": {
            "O0": round(free["os"] / free["wire"], 4),
            "O3": round(counted["os"] / counted["wire"], 4),
        },
        "O0_over_least_possible": round(free["os"] / least_bytes(layout, free["parameters"]), 4),
        "O3_over_O0_bytes": round(counted["os"] / free["os"], 4),
        "throttled_megabytes_a_second": round(rate / 1e6, 2),
        "communication_share_of_O0": round(1 - free["seconds"] / wide["seconds"], 3),
        "throttled_speed_up": round(wide["seconds"] / narrow["seconds"], 3),
    }


def main() -> None:
    if "RANK" not in os.environ:
        with namespace("traffic") as name:
            command = ["ip", "netns", "exec", name, *launcher(2), "-m", "benchmarks.communication.traffic"]
            environment = {**os.environ, **KEEP_MEMORY, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            subprocess.run(command, check=True, cwd=ROOT, env=environment)
        return
    dist.init_process_group("gloo")
    results = {layout: compare(layout) for layout in LAYOUTS}
    if dist.get_rank() == 0:
        record("traffic", results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
