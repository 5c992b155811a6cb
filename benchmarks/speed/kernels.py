"""The CPU kernels' speed: casts against memcpy, and the AdamW step against PyTorch's fused one.

    python -m benchmarks.speed.kernels [--threads 1 2] [--side 8192] [--rounds 15]

Each round times every contender once, and each keeps its best round, so other load on the machine affects all alike.
Bandwidth counts the bytes read plus the bytes written, scales included. Outputs are allocated and touched beforehand.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import math
import os
import platform
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from fp8 import kernels
from fp8.formats import BF16, E4M3, FP16, FP32, Block, Format
from fp8.kernels import AdamStep, Noise
from fp8.qtensor import QTensor

RESULTS = Path(__file__).resolve().parents[1] / "results" / "kernel_speed.json"
CPU = torch.device("cpu")
Work = Callable[[], object]


def best_seconds(contenders: Mapping[str, Work], rounds: int) -> dict[str, float]:
    # One thread is timed by the processor time it gets, which leaves out the turns of other processes.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds + 1):  # the first round touches the outputs
        for name, work in contenders.items():
            start = clock()
            work()
            best[name] = min(best[name], clock() - start)
    return best


def stored(values: torch.Tensor, fmt: Format, block: Block = Block.TILE) -> QTensor:
    matrix = QTensor.empty(values.shape[0], values.shape[1], fmt, block, CPU)
    if matrix.scale is not None and block is Block.TENSOR:
        matrix.scale.fill_(2.0**-6)
    kernels.cast(QTensor(values), matrix)
    return matrix


def memcpy(target: torch.Tensor, source: torch.Tensor, pool: ThreadPoolExecutor, threads: int) -> None:
    """The C library's copy, shared among threads."""
    pieces = zip(target.chunk(threads), source.chunk(threads), strict=True)
    for copying in [pool.submit(ctypes.memmove, to.data_ptr(), of.data_ptr(), of.nbytes) for to, of in pieces]:
        copying.result()


def bandwidths(side: int, rounds: int) -> dict[str, object]:
    values = torch.randn(side, side)
    fp32, bf16, other_bf16 = QTensor(values), stored(values, BF16), stored(values, BF16)
    tiles, other_tiles = stored(values, E4M3), stored(values, E4M3)
    squares, tensor = stored(values, E4M3, Block.SQUARE), stored(values, E4M3, Block.TENSOR)
    decoded = stored(values, FP32)
    casts: dict[str, tuple[QTensor, QTensor | None, QTensor | None]] = {
        "bf16 to e4m3 tiles": (bf16, tiles, None),
        "fp32 to e4m3 tiles": (fp32, tiles, None),
        "bf16 to e4m3 tensor": (bf16, tensor, None),
        "e4m3 tiles to bf16": (tiles, other_bf16, None),
        "e4m3 tiles to fp32": (tiles, decoded, None),
        "e4m3 squares to fp32": (squares, decoded, None),
        "e4m3 tensor to bf16": (tensor, other_bf16, None),
        "bf16 to e4m3 squares": (bf16, squares, None),
        "bf16 to e4m3 tiles and transposed tiles": (bf16, tiles, other_tiles),
        "fp32 to e4m3 tiles and transposed tiles": (fp32, tiles, other_tiles),
        "e4m3 tiles to transposed tiles": (tiles, None, other_tiles),
    }
    work: dict[str, Work] = {name: partial(kernels.cast, *operands) for name, operands in casts.items()}
    moved = {name: sum(m.nbytes for m in operands if m is not None) for name, operands in casts.items()}
    work["byte transpose"] = partial(kernels.transpose, squares.data, other_tiles.data)
    moved["byte transpose"] = 2 * squares.data.nbytes
    for name, total in (("e4m3 tiles", other_tiles), ("bf16", other_bf16), ("fp32", decoded)):
        work[f"accumulate bf16 into {name}"] = partial(kernels.accumulate, total, bf16, Noise(1))
        moved[f"accumulate bf16 into {name}"] = bf16.nbytes + 2 * total.nbytes

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        seconds = best_seconds({"memcpy": partial(memcpy, decoded.data, values, pool, threads), **work}, rounds)
    baseline = 2 * values.nbytes / seconds["memcpy"]
    rates = {name: moved[name] / seconds[name] for name in work}
    return {
        "memcpy_gb_per_s": round(baseline / 1e9, 1),
        "share_of_memcpy": {name: round(rate / baseline, 2) for name, rate in rates.items()},
    }


def optimizer_steps(side: int, rounds: int) -> dict[str, object]:
    values, grad = torch.randn(side // 2, side) * 0.02, torch.randn(side // 2, side) * 1e-3
    parameter = torch.nn.Parameter(values.clone())
    parameter.grad = grad
    work: dict[str, Work] = {"torch": torch.optim.AdamW([parameter], lr=1e-4, weight_decay=0.1, fused=True).step}

    step = AdamStep(lr=1e-4, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1)
    rest = step, torch.tensor([1.0, 1.0, 1.0, 1.0]), Noise(1)
    byte_grad, residual = stored(grad, E4M3), QTensor(torch.zeros_like(values, dtype=torch.int8))
    levels = {
        "O0": (stored(values, BF16), stored(values, FP32), QTensor(grad), stored(grad, FP32), stored(grad**2, FP32)),
        "O2": (
            stored(values, E4M3, Block.SQUARE),
            stored(values, FP16),
            byte_grad,
            stored(grad, E4M3),
            stored(grad**2, FP16),
        ),
        "O4": (stored(values, E4M3, Block.SQUARE), residual, byte_grad, stored(grad, E4M3), stored(grad.abs(), E4M3)),
        "O4 without the residual": (
            stored(values, E4M3, Block.SQUARE),
            None,
            byte_grad,
            stored(grad, E4M3),
            stored(grad.abs(), E4M3),
        ),
    }
    work.update({name: partial(kernels.adamw, *state, *rest) for name, state in levels.items()})
    seconds = best_seconds(work, rounds)
    return {
        "torch_fused_ns_per_parameter": round(seconds["torch"] / values.numel() * 1e9, 3),
        "time_over_torch_fused": {name: round(seconds[name] / seconds["torch"], 2) for name in levels},
    }


def call_microseconds(rounds: int) -> float:
    """A cast of a single tile: what a call costs before it does any work."""
    source, target, calls = QTensor(torch.randn(1, 128)), stored(torch.randn(1, 128), E4M3), 200
    seconds = best_seconds({"cast": lambda: [kernels.cast(source, target) for _ in range(calls)]}, rounds)  # type: ignore[func-returns-value]
    return round(seconds["cast"] / calls * 1e6, 1)


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--side", type=int, default=8192, help="of the square matrix that is cast")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()

    torch.manual_seed(0)
    runs = []
    for threads in args.threads:
        torch.set_num_threads(threads)
        runs.append(
            {"threads": threads, **bandwidths(args.side, args.rounds), **optimizer_steps(args.side, args.rounds)}
        )
    report = {
        "kind": "measured",
        "processor": processor(),
        "torch": torch.__version__,
        "kernels": kernels.describe(CPU),
        "load_average": round(os.getloadavg()[0], 1),  # runs on several threads need an idle machine
        "side": args.side,
        "rounds": args.rounds,
        "call_microseconds": call_microseconds(args.rounds),
        "runs": runs,
    }
    text = json.dumps(report, indent=2)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
