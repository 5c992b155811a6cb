"""The grouped route: against the loop through a restatement of PyTorch's kernels, and on meta tensors."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fp8 import _torch_private as private
from fp8 import gpus, hardware, selftest
from fp8.experts import grouped_obstacle
from fp8.kernels import gemm, grouped_gemm
from fp8.linear import gemms
from fp8.linear.gemms import product_for
from fp8.recipe import Recipe
from fp8.selftest.expert_cases import check_expert_gemms
from tests.fp8 import h100
from tests.fp8.experts.layers import computed, draw
from tests.fp8.measures import error

CPU = torch.device("cpu")
BLOCKWISE = Recipe(product="e4m3")
GROUPED = {"bf16": Recipe()} | {name: Recipe(product="e4m3", scaling=name) for name in ("guarded", "mxfp8")}
GROUPED["BF16 dW"] = Recipe(product="e4m3", scaling="tensorwise", fp8_wgrad=False)
GPUS = {gpu.key: gpu for gpu in gpus.GPUS}


@pytest.fixture
def restated(monkeypatch):
    monkeypatch.setattr(F, "grouped_mm", h100.grouped_mm)
    monkeypatch.setattr(private, "scaled_grouped_mm", h100.scaled_grouped_mm)


def uneven():
    layer = draw(tokens=200, hidden=256, inner=128, biases=True)
    layer["choices"][layer["choices"] == 1] = -1
    return layer


def assert_equals_the_loop(recipe, device, **options):
    loop, grouped = (
        computed(uneven(), recipe, torch.bfloat16, device, grouped=route, **options) for route in (False, True)
    )
    assert max(error(grouped[name], loop[name]) for name in loop) < (3e-3 if device == CPU else 0.02)
    assert not grouped["w1"][1].any() and not grouped["w2"][1].any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", GROUPED)
def test_it_equals_the_loop(restated, name, transposed):
    assert_equals_the_loop(GROUPED[name], CPU, transposed=transposed)


def test_so_does_pytorchs_own_bf16_call():
    assert_equals_the_loop(Recipe(), CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GROUPED)
def test_it_equals_the_loop_on_a_gpu(name):
    device = torch.device("cuda")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if reason := grouped_obstacle(product_for(GROUPED[name], device), torch.bfloat16, device, 4, []):
        pytest.skip(reason)
    assert_equals_the_loop(GROUPED[name], device)


@pytest.mark.parametrize("scaling", ["blockwise", "tensorwise"])
def test_the_loops_operands_meet_an_h100s_rules(monkeypatch, scaling):
    recipe = Recipe(product="e4m3", scaling=scaling)
    expected = computed(uneven(), recipe, torch.bfloat16)
    monkeypatch.setattr(F, "scaled_mm", h100.scaled_mm)
    monkeypatch.setattr(gemms, "scaled_matmul", gemm.tensor_core_matmul)
    actual = computed(uneven(), recipe, torch.bfloat16)
    assert max(error(actual[name], expected[name]) for name in actual) < 3e-3


def test_the_self_test_catches_scales_in_the_wrong_order(restated, monkeypatch):
    assert not any(check_expert_gemms(recipe, CPU, grouped=True) for recipe in GROUPED.values())
    monkeypatch.setattr(grouped_gemm, "_swizzled_by_group", lambda operand, ends: grouped_gemm.swizzled_scales(operand))
    assert "the weight gradient, grouped" in check_expert_gemms(GROUPED["mxfp8"], CPU, grouped=True)
    monkeypatch.setattr(gemms, "scaled_matmul", lambda a, b, dtype, bias: torch.zeros(a.rows, b.rows, dtype=dtype))
    assert "only zeros" in selftest.run_experts([BLOCKWISE], CPU)[0].failure


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def traced(recipe, experts, grouped):
    """Meta tensors have no values, so a wait for the device would raise."""
    layer = draw(tokens=64, inner=128, experts=experts)
    with Operators() as operators:
        computed(layer, recipe, torch.bfloat16, "meta", grouped=grouped)
    return operators.seen


@pytest.mark.parametrize("name", GROUPED)
def test_its_operators_do_not_grow_with_the_experts(name):
    few, many = (traced(GROUPED[name], experts, grouped=True) for experts in (2, 16))
    assert few == many and few["_grouped_mm"] + few["_scaled_grouped_mm"] == 6


def test_the_loop_is_traced_with_even_counts():
    assert traced(BLOCKWISE, 3, grouped=False)["_scaled_mm_v2"] == 3 * 6
    layer = draw()
    with FakeTensorMode() as mode:
        layer = {name: mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for name, v in layer.items()}
        assert computed(layer, BLOCKWISE)["w1"].shape == (4, 128, 128)


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ("h100", {}, None),
        ("b200", {}, None),
        ("a100", {}, "BF16 on this GPU"),
        ("h100", {"product": "e4m3"}, "1x128 and 128x128"),
        ("h100", {"product": "e4m3", "scaling": "guarded"}, None),
        ("h100", {"product": "hybrid"}, "E5M2"),
        ("b200", {"product": "e4m3"}, None),
        ("b200", {"product": "e4m3", "scaling": "delayed"}, "delayed scaling on this GPU"),
        ("l40s", {"product": "e4m3"}, "tensorwise scaling on this GPU"),
    ],
)
def test_each_gpu_gets_a_grouped_call_or_a_reason(gpu, options, reason):
    product = product_for(hardware.resolve(Recipe(**options), GPUS[gpu])[0], CPU)
    found = grouped_obstacle(product, torch.bfloat16, GPUS[gpu], 128, [(1536, 1536, 2048)])
    assert found is None if reason is None else reason in found
    if reason is None:
        assert "BF16 model" in grouped_obstacle(product, torch.float32, GPUS[gpu], 128, [])
        assert "multiples" in grouped_obstacle(product, torch.bfloat16, GPUS[gpu], 128, [(72, 72, 2048)])
        assert "1023 experts" in grouped_obstacle(product, torch.bfloat16, GPUS[gpu], 1024, [])
