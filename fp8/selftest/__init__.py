"""The start-up self-test: each kernel, attention, and the GEMMs of the recipe in use, on the device against references.

A kernel built for another architecture, a broken driver or a failing GPU can return zeros without an error, and a run
would then go on for days learning nothing. References run on the CPU, so a fault of the device cannot cancel out.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from fp8.kernels import backends
from fp8.recipe import Recipe
from fp8.selftest.cases import CASES
from fp8.selftest.expert_cases import check_expert_gemms
from fp8.selftest.fp4_cases import check_fp4
from fp8.selftest.harness import check_kernel, check_product, products_of
from fp8.selftest.library_calls import LIBRARY_CHECKS

__all__ = ["Result", "SelfTestError", "check", "check_experts", "run", "run_experts"]


class SelfTestError(RuntimeError):
    """The device computes something other than what it was asked to."""


@dataclass(frozen=True)
class Result:
    name: str
    failure: str | None


@contextlib.contextmanager
def _callers_modes_off(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack, torch.device("cpu"), torch.no_grad():
        for kind in {"cpu", device.type} & {"cpu", "cuda"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _attempt(name: str, device: torch.device, trial: Callable[[], str | None]) -> Result:
    try:
        with _callers_modes_off(device):
            return Result(name, trial())
    except Exception as error:  # a launch that fails is a finding too
        return Result(name, f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


def run(recipes: Iterable[Recipe], device: torch.device) -> list[Result]:
    """Try every kernel, attention, and each kind of GEMM of the resolved `recipes`. No random generator moves."""
    trials = {case.name: functools.partial(check_kernel, case, device) for case in CASES}
    trials |= {name: functools.partial(check, device) for name, check in LIBRARY_CHECKS.items()}
    for recipe in recipes:
        for product in products_of(recipe):
            trials[product.name] = functools.partial(check_product, product, device)
        if recipe.fp4 != "off":
            trials[f"FP4 kernels and GEMMs, {recipe.fp4}"] = functools.partial(check_fp4, recipe.fp4 == "nvfp4", device)
    return [_attempt(name, device, trial) for name, trial in trials.items()]


def check(recipe: Recipe, device: torch.device) -> None:
    """Raise `SelfTestError` unless the device passes. A process tests each device and kind of GEMM only once."""
    tested = Recipe(fp4=recipe.fp4)
    if recipe.multiplies_in_fp8:
        scaling: Any = recipe.scaling_name if recipe.blockwise else "tensorwise"
        tested = replace(tested, product=recipe.product, scaling=scaling, head_product="fp8")
    _check_once(tested, device, backends.backend_for(device))


@functools.cache
def _check_once(recipe: Recipe, device: torch.device, backend: backends.Backend) -> None:
    _require(run([recipe], device), device, backend)


def _expert_gemms(recipe: Recipe) -> Recipe:
    """The part of a recipe that decides its experts' GEMMs. Predicted scales are multiplied as measured ones are."""
    if recipe.product == "native" or recipe.fp4 != "off":
        return Recipe()
    scaling: Any = recipe.scaling_name if recipe.blockwise else "tensorwise"
    return Recipe(product=recipe.product, scaling=scaling, fp8_wgrad=recipe.fp8_wgrad)


def run_experts(recipes: Iterable[Recipe], device: torch.device) -> list[Result]:
    """Try the GEMMs of a stack of experts under each of the resolved `recipes`, grouped where the device can."""
    results = []
    for recipe in dict.fromkeys(map(_expert_gemms, recipes)):
        kind = "bf16" if recipe.product == "native" else f"{recipe.product}, {recipe.scaling}"
        trial = functools.partial(check_expert_gemms, recipe, device)
        results.append(_attempt(f"experts' GEMMs, {kind}", device, trial))
    return results


def check_experts(recipe: Recipe, device: torch.device) -> None:
    """What a model with experts needs beyond `check`."""
    _check_experts_once(_expert_gemms(recipe), device, backends.backend_for(device))


@functools.cache
def _check_experts_once(recipe: Recipe, device: torch.device, backend: backends.Backend) -> None:
    _require(run_experts([recipe], device), device, backend)


def _require(results: Iterable[Result], device: torch.device, backend: backends.Backend) -> None:
    failed = [result for result in results if result.failure]
    if failed:
        shown = "; ".join(f"{result.name}: {result.failure}" for result in failed[:3])
        more = f"; and {len(failed) - 3} more" if len(failed) > 3 else ""
        raise SelfTestError(
            f"the self-test failed on {device} with {backend.description} kernels ({shown}{more}). "
            "Run `fp8lm doctor` there; then reinstall fp8-lm, or take the device out of service"
        )
