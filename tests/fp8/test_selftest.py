import functools
from dataclasses import replace

import pytest
import torch

from fp8 import hardware, selftest
from fp8.formats import Block
from fp8.kernels import backends, reference
from fp8.qtensor import QTensor
from fp8.recipe import Recipe
from fp8.selftest import harness, library_calls
from fp8.selftest.cases import CASES
from fp8.selftest.library_calls import LIBRARY_CHECKS

CPU = torch.device("cpu")
O2 = Recipe.for_level("O2")


def failures(results):
    return {result.name: result.failure for result in results if result.failure}


def serve(monkeypatch, launch):
    backend = backends.Backend("native, and broken", launch)
    monkeypatch.setattr(backends, "backend_for", lambda device: backend)


def test_a_sound_device_passes_with_every_recipe(device):
    recipes = [hardware.resolve(r, device)[0] for r in (O2, replace(O2, product="hybrid", scaling="delayed"))]
    results = selftest.run(recipes, device)
    assert not failures(results)
    gemms = 0 if recipes[0].product == "native" else 6 if recipes[0].blockwise else 5
    assert len(results) == len(CASES) + len(LIBRARY_CHECKS) + gemms


def test_a_sound_device_multiplies_experts(device):
    recipes = [hardware.resolve(r, device)[0] for r in (Recipe(), O2, replace(O2, scaling="guarded"))]
    results = selftest.run_experts(recipes, device)
    assert results and not failures(results)


def test_it_passes_in_any_mode_of_the_caller_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            assert not failures(selftest.run([O2], CPU))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_kernel_that_returns_zeros_is_refused(monkeypatch):
    def zeros(source, target, *others):
        target.data.view(torch.uint8).zero_()

    selftest.check(O2, CPU)  # a pass with other kernels must not vouch for these
    serve(monkeypatch, None)
    monkeypatch.setattr(selftest, "CASES", [replace(CASES[0], run=zeros), *CASES[1:2]])
    with pytest.raises(selftest.SelfTestError, match=r"cast bf16 to e4m3 tiles: returned only zeros.*fp8lm doctor"):
        selftest.check(O2, CPU)


def test_every_case_catches_a_kernel_that_does_nothing(monkeypatch):
    serve(monkeypatch, lambda name, *fields: None)
    assert set(failures(selftest.run([], CPU))) == {case.name for case in CASES}


def test_every_native_kernel_has_a_case(monkeypatch):
    native, launched = pytest.importorskip(backends.NATIVE), set()
    serve(monkeypatch, lambda name, *fields: launched.add(name))
    selftest.run([], CPU)
    built = [getattr(native, kind) for kind in ("cpu", "cuda") if hasattr(native, kind)]
    assert {name for module in built for name in dir(module) if not name.startswith("_")} <= launched


def test_an_inexact_kernel_may_flip_a_few_roundings_but_not_all_nor_one_value_far():
    expected = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    flipped, zeroed = expected.clone(), expected.clone()
    flipped.view(-1)[expected.argmax()] *= 1.125
    zeroed.view(-1)[expected.argmax()] = 0
    assert harness._difference(flipped, expected, exact=False) is None
    assert "1 of 4096 values are far" in harness._difference(zeroed, expected, exact=False)
    assert "5% away" in harness._difference(expected * 0.95, expected, exact=False)


def test_one_wrong_bit_is_caught(monkeypatch):
    def flipping(source, target):
        reference.cast(source, target)
        target.data.view(torch.uint8)[-1, -1] ^= 1

    serve(monkeypatch, lambda name, *fields: None)
    assert "1 of 39168 values differ" in harness.check_kernel(replace(CASES[0], run=flipping), CPU)


def test_a_launch_that_fails_is_a_finding(monkeypatch):
    def failing(name, *fields):
        raise RuntimeError("no kernel image is available\nand more")

    serve(monkeypatch, failing)
    monkeypatch.setattr(selftest, "CASES", CASES[:1])
    assert selftest.run([], CPU)[0].failure == "raised RuntimeError: no kernel image is available"


def misread(fault, a, b, dtype, bias, mxfp8):
    if fault == "zeros":
        return torch.zeros(a.rows, b.rows, dtype=dtype)
    if fault == "scales in the other order" and b.block is not Block.TENSOR:
        b = QTensor(b.data, b.scale.t().reshape(b.scale.shape), b.block)
    return (a.dequantize() @ b.dequantize().t() + (0 if bias is None or fault == "no bias" else bias)).to(dtype)


@pytest.mark.parametrize(("fault", "caught"), [("zeros", 3), ("scales in the other order", 3), ("no bias", 1), ("", 0)])
def test_a_wrong_product_is_caught(monkeypatch, fault, caught):
    monkeypatch.setattr(selftest, "CASES", ())
    monkeypatch.setattr(harness, "scaled_matmul", functools.partial(misread, fault))
    assert len(failures(selftest.run([O2], CPU))) == caught


@pytest.mark.parametrize("fault", ["no mask", "a wrong gradient"])
def test_wrong_attention_is_caught(monkeypatch, fault):
    sound = torch.nn.functional.scaled_dot_product_attention

    def attention(q, k, v, is_causal):
        if fault == "no mask":
            return sound(q, k, v)
        return sound(q, k.detach() + 0 * k, v, is_causal=is_causal)

    monkeypatch.setattr(selftest, "CASES", ())
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    assert list(failures(selftest.run([], CPU))) == ["attention, forward and backward"]


def test_a_gemm_that_forgets_the_sum_is_caught(monkeypatch):
    monkeypatch.setattr(selftest, "CASES", ())
    monkeypatch.setattr(library_calls, "add_product", lambda total, a, b: total.copy_(a @ b))
    assert list(failures(selftest.run([], CPU))) == ["GEMM added to an FP32 sum", "GEMM added to a BF16 sum"]
