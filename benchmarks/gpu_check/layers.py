"""One layer's forward and backward pass: the host's time, the GPU's, and each operator's against its counts.

The layers are a real trainer's, on one rank of a job whose other ranks are pretended, and they get the input and the
output gradient of its last step. GPU times are taken behind a queue of long GEMMs, so that the GPU never waits for
the host, and is as hot as in training.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.training import COMMON, TINY, micro_batches, vocabulary
from fp8 import gpus
from fp8.distributed.link import Link, Stages
from megatron.fp8lm.config import parse
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.tokenizer.null import NullTokenizer

if TYPE_CHECKING:
    from megatron.fp8lm.planning.cost import Launch
    from megatron.fp8lm.training.trainer import Trainer

_BLOCKER_EDGE = 8192  # a BF16 GEMM of this size keeps an H100 busy for more than a millisecond
_BLOCKER_SECONDS = 5e-4  # no GPU is through with it sooner


class LoopbackLink(Link):
    """Every other rank sends what this one does, for one copy each time. PyTorch's fake backend leaves garbage."""

    calls = 0

    def _delivered(self, values: torch.Tensor) -> Stages[Any]:
        self.calls += 1
        received = values.clone(memory_format=torch.contiguous_format)
        yield None
        return received

    def exchange_equal(self, send: torch.Tensor) -> Stages[Any]:
        return self._delivered(send)

    def gather_equal(self, own: torch.Tensor) -> Stages[Any]:
        return (yield from self._delivered(own.expand(self.size, *own.shape))).flatten(0, 1)

    def reduce_scatter_plain(self, matrix: torch.Tensor) -> Stages[Any]:
        return self._delivered(matrix[: len(matrix) // self.size])


class _Stopwatch:
    """Times work on the device, without what the host takes to queue it."""

    def __init__(self, bench: Bench) -> None:
        edge = 0 if bench.cpu else _BLOCKER_EDGE
        self._cpu, self._blocker = bench.cpu, torch.randn(edge, edge, dtype=torch.bfloat16, device=bench.device)

    def __call__(self, work: Callable[[], Any], host_seconds: float) -> tuple[Any, Callable[[], float]]:
        """The result of `work`, which takes the host about so long, and a function that waits for its seconds."""
        if self._cpu:
            started = time.perf_counter()
            result, seconds = work(), time.perf_counter() - started
            return result, lambda: seconds
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(1 + int(host_seconds / _BLOCKER_SECONDS)):
            torch.mm(self._blocker, self._blocker)
        start.record()
        result = work()
        end.record()

        def elapsed() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return result, elapsed


class _TimedLaunches(TorchDispatchMode):
    """Lists the operators that the planner counts as launches, each with its demand on `gpu` and its time."""

    def __init__(self, stopwatch: _Stopwatch, gpu: gpus.Gpu) -> None:
        super().__init__()
        self._stopwatch, self._gpu = stopwatch, gpu
        self.launches: list[tuple[Launch, Callable[[], float]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from megatron.fp8lm.planning.cost import Launch
        from megatron.fp8lm.planning.roofline import demand_of

        if not {torch.Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # a stored weight or gradient: what it does in turn comes back here
        if func.is_view:
            return func(*args, **(kwargs or {}))
        result, elapsed = self._stopwatch(lambda: func(*args, **(kwargs or {})), host_seconds=0)
        taken, made = ([x for x in tree_leaves(part) if torch.is_tensor(x)] for part in ((args, kwargs), result))
        if isinstance(demand := demand_of(func, args, taken, made, self._gpu), Launch):
            self.launches.append((demand, elapsed))
        return result


@contextlib.contextmanager
def _first_rank(bench: Bench, flags: str, ranks: int) -> Iterator[Trainer]:
    import_core()
    from megatron.fp8lm.parallel.topology import pretend
    from megatron.fp8lm.training.trainer import Trainer

    config = parse(flags.split(), ranks)
    with pretend(config.parallel, 0, bench.device) as topology:
        looped = replace(topology, tensor=LoopbackLink(topology.tensor.group))
        trainer = Trainer(config, NullTokenizer(vocabulary(config)), looped)
        trainer.initialize()
        yield trainer


def _both_passes(bench: Bench, trainer: Trainer) -> Callable[[], None]:
    """A later micro-batch of a step, through the layers alone. Real steps come first, to give scales their history."""
    chunk, seen = trainer.model.chunks[0], {}

    def keep_input(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
        seen["input"] = output.detach()

    def keep_gradient(module: torch.nn.Module, inputs: object, output: tuple[torch.Tensor, None]) -> None:
        output[0].register_hook(lambda grad: seen.update(grad=grad.clone()))

    def passes() -> None:
        x = seen["input"].detach().requires_grad_()
        for layer in chunk.decoder.layers:
            x, _ = layer(x)
        x.backward(seen["grad"])

    batches = itertools.cycle(micro_batches(trainer.config, bench.device))
    trainer.train_step(batches)
    with (
        chunk.embedding.register_forward_hook(keep_input),
        chunk.decoder.layers[-1].register_forward_hook(keep_gradient),
    ):
        if trainer.train_step(batches).skipped:
            raise FloatingPointError("a gradient is not finite, so the kernels would not do their usual work")
    passes()
    passes()
    return passes


def _operators(bench: Bench, passes: Callable[[], None], stopwatch: _Stopwatch, layers: int) -> list[dict[str, Any]]:
    """Launches with the same name and counts share a row. A GPU that is not in the table has no instruction times."""
    known = gpus.named("h100") if bench.cpu else gpus.from_device_name(torch.cuda.get_device_name(bench.device))
    gpu = known or gpus.named("h100")
    with _TimedLaunches(stopwatch, gpu) as timed:
        passes()
    seconds: dict[Launch, list[float]] = {}
    for launch, elapsed in timed.launches:
        seconds.setdefault(launch, []).append(elapsed())
    return [
        {
            "operator": launch.name,
            "calls": len(times) / layers,
            "us": round(statistics.median(times) * 1e6, 2),
            "bytes": round(launch.memory * gpu.memory_gb_per_s * 1e9),
            "instruction_us": float(f"{launch.instructions * 1e6:.4g}") if known and launch.instructions else None,
        }
        for launch, times in seconds.items()
    ]


def _host_seconds(bench: Bench, passes: Callable[[], None]) -> float:
    """From an idle GPU, so that the host never waits for room in its queue."""
    started = bench.now()
    passes()
    return time.perf_counter() - started


def layer(bench: Bench, preset: str, ranks: int, micro_batch: int, flags: str) -> dict[str, Any]:
    """For one layer of `preset`, divided among `ranks`."""
    layers, rounds = (1, 1) if bench.cpu else (4, 9)
    sizes = f"--num-layers {layers} --micro-batch-size {micro_batch} --global-batch-size {2 * micro_batch}"
    layout = f"--tensor-model-parallel-size {ranks} --pipeline-model-parallel-size 1"
    toy = f"{TINY} --hidden-size {32 * max(2, ranks)} --num-attention-heads {max(2, ranks)}" if bench.cpu else ""
    toy += " --num-query-groups 2 --moe-ffn-hidden-size 32" * (bench.cpu and "--num-experts" in flags)
    flags = f"--preset {preset} {sizes} {layout} {COMMON} {toy} {flags}"
    with _first_rank(bench, flags, ranks) as trainer:
        passes, stopwatch, link = _both_passes(bench, trainer), _Stopwatch(bench), trainer.topology.tensor
        assert isinstance(link, LoopbackLink)
        host = statistics.median(_host_seconds(bench, passes) for _ in range(rounds))
        device = statistics.median(stopwatch(passes, host)[1]() for _ in range(rounds))
        link.calls = 0
        operators = _operators(bench, passes, stopwatch, layers)
        return {
            "host_us": round(host / layers * 1e6, 1),
            "gpu_us": round(device / layers * 1e6, 1),
            "launches": sum(row["calls"] for row in operators) - link.calls / layers,
            "collectives": link.calls / layers,
            "operators": operators,
            "flags": flags,
        }
