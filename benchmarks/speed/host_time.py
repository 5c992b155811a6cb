"""The host's work for one layer and micro-batch, forward and backward: Python calls, and CPU time.

The trainer's own layers run on small CPU tensors, with every kernel, GEMM, attention and collective replaced by the
allocation of its result. What is left is the Python that a GPU must wait for, without CUDA's and NCCL's own calls.
"""

from __future__ import annotations

import contextlib
import cProfile
import gc
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.runs import SYNTHETIC, record
from fp8.kernels import backends
from fp8.kernels import gemm as matmul
from megatron.fp8lm.config import parse
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.tokenizer.null import NullTokenizer

SETTINGS = {"O0": "", "O4": "--opt-level O4", "O4 for speed": "--opt-level O4 --optimize-for speed"}
_TOKENS = 512  # as for a real micro-batch, no scale of a transposed operand needs padding
_COLLECTIVES = "all_to_all_single", "all_gather_single", "all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mask: None, scale: None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        batch, heads, positions, channels = q.shape
        return q.new_empty(positions, batch, heads, channels).permute(1, 2, 0, 3)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, torch.empty_like(grad), torch.empty_like(grad), torch.empty_like(grad)


class _Arrived:
    def wait(self) -> None:
        """Nothing was sent."""


@contextlib.contextmanager
def _nothing_computed(counts: Counter[str]) -> Iterator[None]:
    def counting(kind: str, result: object = None) -> Any:
        def call(*args: object, **options: object) -> object:
            counts[kind] += 1
            return result

        return call

    def gemm(a: torch.Tensor, b: torch.Tensor, *rest: object) -> torch.Tensor:
        counts["gemms"] += 1
        return torch.empty(a.shape[0], b.shape[1], dtype=torch.bfloat16)

    def plain_gemm(a: torch.Tensor, b: torch.Tensor, bias: object = None) -> torch.Tensor:
        return gemm(a, b.t())

    def scaled_gemm(a: Any, b: Any, dtype: torch.dtype, bias: Any = None) -> torch.Tensor:
        return matmul.tensor_core_matmul(a, b, dtype, bias)

    backend = {torch.device("cpu"): backends.Backend("none", counting("kernels"))}
    with (
        mock.patch.object(backends, "backend_for", backend.__getitem__),
        mock.patch.object(torch, "_scaled_mm_v2", gemm),
        mock.patch("fp8.parameter.main_grad.add_product", counting("gemms")),
        mock.patch.multiple("fp8.linear.gemms", plain_matmul=plain_gemm, scaled_matmul=scaled_gemm),
        mock.patch("megatron.fp8lm.model.attention._CpuFlash", _Attention),
        mock.patch.multiple(dist, create=True, **dict.fromkeys(_COLLECTIVES, counting("collectives", _Arrived()))),
    ):
        yield


def measure(flags: str, ranks: int, rounds: int) -> dict[str, int]:
    """For a micro-batch that is not a step's first, under tensor and sequence parallelism over so many `ranks`."""
    import_core()
    from megatron.fp8lm.parallel.topology import pretend
    from megatron.fp8lm.training.trainer import Trainer

    hidden, counts = 1024 if ranks > 1 else 512, Counter[str]()
    shape = f"--num-layers 1 --hidden-size {hidden} --num-attention-heads 8 --seq-length {_TOKENS}"
    layout = f"--micro-batch-size 1 --global-batch-size 32 --tensor-model-parallel-size {ranks}"
    config = parse(f"--preset gpt-7b {shape} {layout} {SYNTHETIC} {flags}".split(), ranks)
    with pretend(config.parallel, 0, torch.device("cpu")) as topology, _nothing_computed(counts):
        layer = Trainer(config, NullTokenizer(512), topology).model.chunks[0].decoder.layers[0]
        grad = torch.zeros(_TOKENS // ranks, 1, hidden, dtype=torch.bfloat16)

        def micro_batch() -> float:
            started = time.thread_time()
            layer(grad.detach().requires_grad_())[0].backward(grad)
            return time.thread_time() - started

        micro_batch()
        gc.collect()
        seconds = min(micro_batch() for _ in range(rounds))
        counts.clear()
        with cProfile.Profile() as profile:
            micro_batch()
    return {"calls": sum(entry.callcount for entry in profile.getstats()), "us": round(seconds * 1e6), **counts}


def main() -> None:
    torch.set_num_threads(1)
    runs = [(name, flags, ranks) for ranks in (1, 8) for name, flags in SETTINGS.items()]
    record("host_time", {f"{name}, TP {ranks}": measure(flags, ranks, 200) for name, flags, ranks in runs})


if __name__ == "__main__":
    main()
