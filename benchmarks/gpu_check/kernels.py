"""Each kernel's bandwidth, that of `torch.compile` on its reference, and one GEMM's rate in a burst.

The cases are the self-test's. Bandwidth counts the bytes that a kernel must read and write, scales included.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.gpu_check.bench import Bench, Failed
from fp8 import hardware, kernels
from fp8.formats import E4M3, Block
from fp8.kernels.gemm import plain_matmul, scaled_matmul
from fp8.selftest.cases import CASES
from fp8.selftest.harness import Case, CaseOperands

COMPILING_SECONDS = 60  # after which a lane starts on no further reference, and times those that it has


def _operands(bench: Bench) -> CaseOperands:
    """GPT-7B's width, and enough rows that even one-byte operands overflow an H100's 50 MB cache."""
    return CaseOperands(*((128, 256) if bench.cpu else (32768, 4096)), bench.device, kernels.cast)


def _rate(bench: Bench, case: Case, function: Callable[..., Any]) -> float:
    make = _operands(bench)
    work = functools.partial(function, *case.arguments(make))
    return round(make.moved / bench.seconds(work) / 1e9, 3)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def native(bench: Bench) -> dict[str, Any]:
    make = _operands(bench)
    source = make.values(make.rows, make.columns)
    copy = 2 * source.nbytes / bench.seconds(functools.partial(torch.empty_like(source).copy_, source)) / 1e9
    result: dict[str, Any] = {"served_by": kernels.describe(bench.device), "copy_gb_per_s": round(copy, 3)}
    rates, errors = result.setdefault("gb_per_s", {}), []
    for case in CASES:
        try:
            rates[case.name] = _rate(bench, case, case.run)
        except Exception as error:
            errors.append(f"{case.name}: {_first_line(error)}")
    if errors:
        raise Failed("; ".join(errors), result)
    return result


def compiled(bench: Bench, shard: int, shards: int) -> dict[str, float | str]:
    """For every `shards`-th case, its rate, or why the compiler refused the reference: no fault of ours."""
    results: dict[str, float | str] = {}
    ready, started = [], time.monotonic()
    if not bench.cpu:  # the lanes share the GPU, and a reference that is not fused has large temporaries
        torch.cuda.set_per_process_memory_fraction(0.7 / shards)

    @contextlib.contextmanager
    def noting_errors(case: Case) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            results[case.name] = _first_line(error)
        bench.release()

    with torch._dynamo.config.patch(recompile_limit=len(CASES) + 1, fail_on_recompile_limit_hit=True):
        for case in CASES[shard :: 8 if bench.cpu else shards]:
            if time.monotonic() - started > COMPILING_SECONDS:
                results[case.name] = "there was no time left to compile it"
                continue
            with noting_errors(case):
                function = torch.compile(case.reference, dynamic=False, backend=bench.compiler)
                function(*case.arguments(_operands(bench)))
                ready.append((case, function))
        with bench.alone():
            for case, function in ready:
                with noting_errors(case):
                    results[case.name] = _rate(bench, case, function)
    return results


def products(bench: Bench) -> dict[str, float]:
    """TFLOP/s of GPT-7B's first MLP GEMM in a burst, before the GPU meets its power limit. `gemms` sustains it."""
    tokens, inner, outer = (32, 128, 256) if bench.cpu else (4096, 4096, 16384)
    make, device = _operands(bench), bench.device
    x, w = make.values(tokens, inner), make.values(outer, inner)
    work = {"bf16": functools.partial(plain_matmul, x.bfloat16(), w.bfloat16())}
    kinds = {"tensorwise": (Block.TENSOR, Block.TENSOR)} if bench.cpu or hardware.has_fp8_products(device) else {}
    if hardware.has_blockwise_products(device):
        kinds |= {"tiles by squares": (Block.TILE, Block.SQUARE), "tiles by tiles": (Block.TILE, Block.TILE)}
    for name, blocks in kinds.items():
        a, b = (make.as_operand(make.stored(values, E4M3, block)) for values, block in zip((x, w), blocks, strict=True))
        work[name] = functools.partial(scaled_matmul, a, b, torch.bfloat16)
    return {name: round(2 * tokens * inner * outer / bench.seconds(call) / 1e12, 4) for name, call in work.items()}
