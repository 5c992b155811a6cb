"""`python -m benchmarks.speed.optimizer_launches`: the host's work in an optimizer step, as parameters multiply.

The parameters are tiny, so the time is Python's and the launches', which a GPU's host spends too. The baseline is the
same step with one call of the same kernels for each parameter.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn

import fp8
from benchmarks.runs import record
from fp8 import kernels
from fp8.kernels import backends
from fp8.optimizer.clipping import Gradients
from fp8.optimizer.updates import AdamWRule, Groups
from fp8.parameter.state import ParameterState

PARAMETERS = 50, 400  # GPT-7B has about 400
REPEATS = 30


def update_each(updater: AdamWRule, groups: Groups, factors: torch.Tensor) -> None:
    ((step, slots),) = groups
    for slot, row in zip(slots, factors, strict=True):
        slot.update(step, row)


def measure_each(gradients: Gradients, slots: Sequence[ParameterState], device: torch.device) -> torch.Tensor:
    sizes = [slot.rows for slot in slots]
    squares = torch.zeros(sum(sizes), device=device)
    for slot, out in zip(slots, squares.split(sizes), strict=True):
        kernels.row_squares(slot.owned_grad, out)
    return squares.sum(dtype=torch.float64)


def cost(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """The least CPU time of a step, and its calls of native kernels."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        optimizer.step()
        times.append(time.process_time() - start)
    launch = mock.Mock(wraps=backends.backend_for(torch.device("cpu")).launch)
    with mock.patch.object(backends, "backend_for", return_value=backends.Backend("counting", launch)):
        optimizer.step()
    return {"ms": round(1000 * min(times), 2), "native_calls": launch.call_count}


def main() -> None:
    torch.set_num_threads(1)
    results: dict[str, Any] = {}
    for scaling in ("blockwise", "tensorwise"):
        for count in PARAMETERS:
            model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(count // 2)))
            model, optimizer = fp8.initialize(model, torch.optim.AdamW(model.parameters()), "O2", scaling=scaling)
            model(torch.ones(1, 1)).backward()
            tables = cost(optimizer)
            with contextlib.ExitStack() as stack:
                stack.enter_context(mock.patch.object(AdamWRule, "update", update_each))
                stack.enter_context(mock.patch.object(Gradients, "squared_norm", measure_each))
                results[f"{scaling}, {count} parameters"] = {"tables": tables, "each": cost(optimizer)}
    record("optimizer_launches", results)


if __name__ == "__main__":
    main()
