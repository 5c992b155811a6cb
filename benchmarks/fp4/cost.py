"""What FP4 saves and costs on the CPU, on step_speed's model: the bytes of saved linear inputs, and a step's time."""

from __future__ import annotations

import torch

from benchmarks.runs import record
from benchmarks.speed.step import BATCH, HIDDEN, LENGTH, best_times, contender
from fp8.linear.function import linear
from fp8.linear.gemms import product_for
from fp8.recipe import FP4_OPTIONS, Recipe


def saved_bytes(recipe: Recipe) -> int:
    """The memory that autograd keeps alive for a block's four linear layers, apart from their weights."""
    sizes = []
    for inputs in (HIDDEN, HIDDEN, HIDDEN, 4 * HIDDEN):
        x = torch.randn(BATCH * LENGTH, inputs, dtype=torch.bfloat16)
        weight = torch.randn(16, inputs, dtype=torch.bfloat16, requires_grad=True)
        saved: list[torch.Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
            linear(x, weight, None, product_for(recipe, x.device))
        sizes += [tensor.untyped_storage().nbytes() for tensor in saved if tensor is not weight]
    return sum(sizes)


def main() -> None:
    steps = {name: contender("O2", torch.bfloat16, fp4=name) for name in ("off", *FP4_OPTIONS)}
    best, plain = best_times(steps), saved_bytes(Recipe())
    recipes = {name: Recipe.for_level("O2", fp4=name) for name in FP4_OPTIONS}
    results = {
        "threads": torch.get_num_threads(),
        "saved_inputs_over_bf16": {name: round(saved_bytes(recipe) / plain, 3) for name, recipe in recipes.items()},
        "fp8_step_seconds": round(best["off"], 3),
        "step_over_fp8": {name: round(best[name] / best["off"], 3) for name in FP4_OPTIONS},
    }
    record("fp4_cost", results)


if __name__ == "__main__":
    main()
