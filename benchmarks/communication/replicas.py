"""The host's work, and the balance of the network's, in one data-parallel exchange of GPT-7B on many replicas.

    python -m benchmarks.communication.replicas

One rank runs the real placement, reducer and gatherer on meta tensors, eight replicas to a node. Kernels check their
operands and launch nothing; transfers and copies are left out. So no CUDA or NCCL call is in the times. The exit
status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import gc
import json
import platform
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from fp8.distributed.link import Link
from fp8.formats import Block
from fp8.optimizer.data_parallel import BUCKET_ELEMENTS, GradientReducer, WeightGatherer
from fp8.optimizer.reductions import SumAndForward
from fp8.optimizer.sharding import Shares, place
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import Kind, ParameterState, Storage, slot_shape
from fp8.parameter.tensors import empty_parameter
from fp8.recipe import Recipe

REPLICAS = 32, 256, 1024
PER_NODE = 8
MOST_CALLS = 1.5  # on the most replicas, over those on the fewest
META = torch.device("meta")
SETTINGS = {  # the level, changes to its recipe, and whether the optimizer is sharded
    "O4": ("O4", {}, True),
    "O0": ("O0", {}, True),
    "O4, one scale a weight": ("O4", {"scaling": "delayed"}, True),
    "O4, automatic scaling": ("O4", {"grad_reduce": "autoscale"}, True),
    "O4, not sharded": ("O4", {}, False),
}


def gpt_7b(layers: int = 32) -> list[tuple[Kind, tuple[int, ...]]]:
    hidden = 4096
    norm: list[tuple[Kind, tuple[int, ...]]] = [("vector", (hidden,))] * 2

    def linear(outputs: int, inputs: int) -> list[tuple[Kind, tuple[int, ...]]]:
        return [("linear", (outputs * hidden, inputs * hidden)), ("vector", (outputs * hidden,))]

    layer = [*norm, *linear(3, 1), *linear(1, 1), *norm, *linear(4, 1), *linear(1, 4)]
    return [("embedding", (50304, hidden)), *layer * layers, *norm]


def first_rank_of(size: int) -> Link:
    with mock.patch.multiple(dist, get_world_size=lambda group: size, get_rank=lambda group: 0):
        return Link()


@contextlib.contextmanager
def without_transfers(seen: Counter[str]) -> Iterator[None]:
    """Copies go too, as their meta kernels are slow Python. The tensors that they are given are counted."""

    def transfer(*args: Any, **options: Any) -> None:
        seen["transfers"] += 1

    def cat(pieces: Sequence[torch.Tensor], real: Any = torch.cat) -> torch.Tensor:
        seen["pieces"] += len(pieces)
        if pieces[0].dtype is not torch.uint8:
            return real(pieces)
        return torch.empty(sum(map(torch.Tensor.numel, pieces)), dtype=torch.uint8, device=META)

    def copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        seen["pieces"] += len(targets)

    names = "all_to_all_single", "all_gather_single", "all_gather_into_tensor", "all_reduce", "broadcast"
    transfers: dict[str, Any] = {name: transfer for name in names if hasattr(dist, name)}
    with (
        mock.patch.multiple(dist, **transfers),
        mock.patch.object(torch, "cat", cat),
        mock.patch("fp8._torch_private.foreach_copy_", copy),
    ):
        yield


class Exchange:
    """The first rank's part in a step's exchange."""

    def __init__(self, setting: str, replicas: int, layers: int = 32, bucket_elements: int | None = None) -> None:
        level, changes, sharded = SETTINGS[setting]
        recipe, parameters = Recipe.for_level(level, **changes).for_micro_batches(1), gpt_7b(layers)
        self.link = link = first_rank_of(replicas)
        link.hops = first_rank_of(PER_NODE), first_rank_of(replicas // PER_NODE)
        storages = [Storage.of(recipe, kind, torch.bfloat16) for kind, _ in parameters]
        shapes = [(shape, storage) for (_, shape), storage in zip(parameters, storages, strict=True)]
        started = time.process_time()
        cuts = place([(*slot_shape(shape), storage.weight is Block.TENSOR) for shape, storage in shapes], replicas)
        self.placing = time.process_time() - started
        self.slots = []
        for index, ((shape, storage), cut) in enumerate(zip(shapes, cuts, strict=True)):
            parameter = empty_parameter(shape, torch.bfloat16, META, storage.weight)
            self.slots.append(ParameterState(str(index), parameter, storage, Clock(), cuts=cut, sharded=sharded))
            self.slots[-1].require_gradient()
        bucket = bucket_elements or max(BUCKET_ELEMENTS, 1_000_000 * replicas)  # as the trainer's default
        autoscale = recipe.grad_reduce == "autoscale"
        started = time.process_time()
        self.reducer = GradientReducer(self.slots, link, bucket_elements=bucket, autoscale=autoscale)
        self.gatherer = WeightGatherer(self.slots, link, bucket) if sharded else None
        self.planning = time.process_time() - started

    def step(self) -> None:
        for slot in reversed(self.slots):
            slot.grad.scattered = None  # as a new step's first addend leaves it
            assert slot.on_gradient is not None
            slot.on_gradient(slot)
        self.reducer.finish()
        if self.gatherer is not None:
            self.gatherer.start()
            self.gatherer.wait()

    def counts(self) -> dict[str, int]:
        """Python calls as cProfile counts them, transfers, and tensors that are packed or unpacked."""
        seen: Counter[str] = Counter()
        with without_transfers(seen):
            self.step()
            seen.clear()
            with cProfile.Profile() as profile:
                self.step()
        return {"calls": sum(entry.callcount for entry in profile.getstats()), **seen}

    def host_seconds(self, repeats: int) -> float:
        """The least process time of a step."""
        times = []
        with without_transfers(Counter()):
            for _ in range(repeats):
                gc.collect()
                started = time.process_time()
                self.step()
                times.append(time.process_time() - started)
        return min(times)

    def busiest_receiver(self, *, by_owner: bool = False) -> float:
        """Gradient bytes from other nodes: the most that a rank takes in, over the mean, each summed over buckets.

        A forwarded mean counts as if it always came from another node. `by_owner` has each owner sum its own rows.
        """
        most = mean = 0.0
        ranks = self.link.size
        senders = ranks - PER_NODE if any(self.reducer.autoscales) else ranks // PER_NODE - 1
        for bucket in self.reducer.reductions:
            received: Any = 0
            for reduction in bucket:
                shares = Shares.of_cuts([slot.cuts for slot in reduction.slots]) if by_owner else reduction.shares
                received = received + senders * shares.bytes_by_rank(reduction.row_bytes, ranks)
                if isinstance(reduction, SumAndForward) and not by_owner:
                    received = received + reduction.owners.bytes_by_rank(reduction.mean_bytes, ranks)
            most += received.max()
            mean += received.mean()
        return float(most / mean)


def measure(setting: str, replicas: int, repeats: int) -> dict[str, Any]:
    exchange = Exchange(setting, replicas)
    return {
        "replicas": replicas,
        "buckets": len(exchange.reducer.buckets),
        **exchange.counts(),
        "host_ms": round(1e3 * exchange.host_seconds(repeats), 1),
        "busiest_receiver": round(exchange.busiest_receiver(), 3),
        "busiest_owner": round(exchange.busiest_receiver(by_owner=True), 3),
        "placing_ms": round(1e3 * exchange.placing),
        "planning_ms": round(1e3 * exchange.planning),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "results" / "replicas.json")
    parser.add_argument("--repeats", type=int, default=5, help="steps that are timed; the quickest is kept")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    results, missed = {}, []
    for setting in SETTINGS:
        rows = results[setting] = [measure(setting, replicas, arguments.repeats) for replicas in REPLICAS]
        print(setting, *rows, sep="\n  ", flush=True)
        if (ratio := rows[-1]["calls"] / rows[0]["calls"]) > MOST_CALLS:
            missed.append(f"{setting}: {REPLICAS[-1]} replicas make {ratio:.2f} times the calls of {REPLICAS[0]}")
    largest = measure("O4", 16_384, arguments.repeats)
    print("O4", largest, sep="\n  ")
    report = {
        "kind": "calls, transfers, pieces and balance are counted; times are measured, without kernels or transfers",
        "torch": torch.__version__,
        "python": platform.python_version(),
        "most_calls": MOST_CALLS,
        "missed": missed,
        "settings": results,
        "largest": largest,
    }
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    print(*missed or ["every target is met"], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
