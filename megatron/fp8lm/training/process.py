"""What each rank's process does around the training: determinism, garbage collection, profiling and the self-test."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fp8 import selftest
from fp8.recipe import Recipe
from megatron.fp8lm.config.schema import RunConfig, TrainingConfig
from megatron.fp8lm.config.transformer_engine import wants_one_hardware_queue
from megatron.fp8lm.parallel.topology import Topology


@contextlib.contextmanager
def process_settings(training: TrainingConfig) -> Iterator[None]:
    """Enter this before CUDA starts: cuBLAS and NCCL read their settings once."""
    with contextlib.ExitStack() as undo:
        if training.deterministic_mode:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            os.environ.setdefault("NCCL_ALGO", "Ring")
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if training.manual_gc and gc.isenabled():  # so that ranks pause together, not each at its own moment
            undo.callback(gc.enable)
            gc.disable()
        yield


def hardware_queue_notices(config: RunConfig, device: torch.device) -> list[str]:
    """CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams in one queue: Transformer Engine wants that, and we do not."""
    if device.type != "cuda" or config.parallel.world_size == 1:
        return []
    one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
    if one_queue == wants_one_hardware_queue(config):
        return []
    if one_queue:
        return [
            "Warning: CUDA_DEVICE_MAX_CONNECTIONS=1 makes computation wait behind fp8-lm's collectives, which run on "
            "streams of their own. Unset it; only Transformer Engine's tensor parallelism needs it."
        ]
    return [
        "Warning: Transformer Engine overlaps tensor-parallel collectives with its GEMMs only under "
        "CUDA_DEVICE_MAX_CONNECTIONS=1. Set it, as for Megatron-LM, or this baseline is slower than it should be."
    ]


def nvtx_notices(config: RunConfig, device: torch.device) -> list[str]:
    if config.training.nvtx_ranges and device.type != "cuda":
        return ["--nvtx-ranges has no effect without a GPU. The trace that --profile writes has the same ranges."]
    return []


def collect_garbage(training: TrainingConfig, iteration: int, validated: bool) -> None:
    interval = training.manual_gc_interval
    if training.manual_gc and (validated or (interval and iteration % interval == 0)):
        gc.collect()


class Profiler(contextlib.ExitStack):
    """Covers the steps from --profile-step-start up to --profile-step-end.

    On a GPU it marks the range for Nsight Systems. With --use-pytorch-profiler, or on a CPU, it writes a trace.
    """

    def __init__(self, config: RunConfig, rank: int, device: torch.device) -> None:
        super().__init__()
        training = config.training
        wanted = training.profile and (not training.profile_ranks or rank in training.profile_ranks)
        self._steps = range(training.profile_step_start, training.profile_step_end) if wanted else range(0)
        self._nsight = device.type == "cuda" and not training.use_pytorch_profiler
        self._trace = Path(config.logging.tensorboard_dir or ".") / f"rank{rank}.pt.trace.json"
        self._running = False

    def before_step(self, iteration: int) -> None:
        was_running, self._running = self._running, iteration in self._steps
        if was_running and not self._running:
            self.close()
        elif self._running and not was_running and self._nsight:
            self.enter_context(torch.cuda.profiler.profile())
            self.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=True))
        elif self._running and not was_running:
            profile = torch.profiler.profile(record_shapes=True)
            self.callback(self._write_trace, profile)
            self.enter_context(profile)

    def _write_trace(self, profile: torch.profiler.profile) -> None:
        try:
            self._trace.parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(self._trace))
        except (OSError, RuntimeError) as error:
            print(f"{self._trace} cannot be written ({error}). Training goes on without it.", file=sys.stderr)


def check_devices(recipe: Recipe, topology: Topology, *, experts: bool = False) -> None:
    """Collective. If any rank's device fails, all ranks exit, and name the nodes to look at."""
    try:
        selftest.check(recipe, topology.device)
        if experts:
            selftest.check_experts(recipe, topology.device)
        failure = None
    except selftest.SelfTestError as error:
        failure = socket.gethostname(), str(error)
    verdicts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(verdicts, failure, topology.control)
    failed = {rank: verdict for rank, verdict in enumerate(verdicts) if verdict is not None}
    if failed:
        rank, nodes = min(failed), sorted({node for node, _ in failed.values()})
        node, reason = failed[rank]
        others = f" In all, {len(failed)} ranks failed, on {', '.join(nodes)}." if len(failed) > 1 else ""
        raise SystemExit(f"fp8lm: error: rank {rank} on {node}: {reason}.{others}")
