import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fp8
from fp8 import gpus, hardware, selftest
from fp8.formats import E4M3, Block
from fp8.kernels import gemm
from fp8.linear import gemms
from fp8.qtensor import QTensor
from fp8.selftest import harness
from fp8.wire import Wire
from tests.fp8 import h100
from tests.fp8.linear.test_linear import RECIPES, SHAPES, layer_of, name_of, three_products
from tests.fp8.measures import error, randn

H100 = gpus.named("h100")


def as_on_a_gpu(a, b, dtype, bias=None, **options):
    return gemm.tensor_core_matmul(a, b, dtype, bias, **options)


@pytest.fixture
def calls():
    with mock.patch.object(F, "scaled_mm", side_effect=h100.scaled_mm) as made:
        yield made


@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_the_gpu_call_obeys_an_h100s_rules_and_equals_the_emulation(recipe, calls):
    recipe = hardware.resolve(recipe, H100)[0]
    for shape, dtype in itertools.product([*SHAPES[2:], (512, 512, 512)], (torch.float32, torch.bfloat16)):
        expected = three_products(layer_of(recipe), *shape, dtype=dtype)
        calls.reset_mock()
        with mock.patch.object(gemms, "scaled_matmul", as_on_a_gpu):
            actual = three_products(layer_of(recipe), *shape, dtype=dtype)
        assert calls.call_count == 3
        assert max(map(error, actual, expected)) < (1e-5 if dtype == torch.float32 else 5e-3)


def test_the_self_tests_products_obey_them_too(calls, monkeypatch):
    monkeypatch.setattr(harness, "scaled_matmul", as_on_a_gpu)
    monkeypatch.setattr(selftest, "CASES", ())
    monkeypatch.setattr(selftest, "LIBRARY_CHECKS", {})
    results = selftest.run([hardware.resolve(recipe, H100)[0] for recipe in RECIPES], torch.device("cpu"))
    assert [result.failure for result in results] == [None] * 8 and calls.call_count == 16


@pytest.mark.parametrize("columns", [128, 200, 640])
def test_tiles_go_from_the_wire_to_tensor_cores_and_wide_ones_without_a_copy(columns, calls):
    a = Wire.encode(QTensor(randn(32, columns) * 2 ** randn(32, 1).mul(4)), E4M3).matrix()
    b = fp8.quantize(randn(144, columns, seed=1), E4M3, "128x128")
    assert error(as_on_a_gpu(a, b, torch.float32), a.dequantize() @ b.dequantize().t()) < 1e-5
    assert (calls.call_args.args[0].data_ptr() == a.data.data_ptr()) == (columns == 640)


@pytest.mark.parametrize("view", [slice(0, 32), slice(1, 33), slice(0, 64, 2)])
def test_a_bias_is_added_by_the_product_itself_whatever_its_layout(view, calls):
    a, b, bias = fp8.quantize(randn(16, 128)), fp8.quantize(randn(32, 128), block="128x128"), randn(64).bfloat16()[view]
    assert error(as_on_a_gpu(a, b, torch.bfloat16, bias), a.dequantize() @ b.dequantize().t() + bias) < 5e-3
    assert calls.call_args.kwargs["bias"] is not None


@pytest.mark.parametrize("blocks", [("tensor", "tensor"), ("1x128", "128x128"), ("1x128", "1x128")], ids="-".join)
def test_pytorchs_own_checks_accept_the_call_on_meta_tensors(blocks):
    a, b = (
        QTensor.empty(n, 300, E4M3, Block(block), torch.device("meta"))
        for n, block in zip((33, 272), blocks, strict=True)
    )
    assert gemm.scaled_matmul(a, b, torch.bfloat16, torch.empty(272, device="meta")).shape == (33, 272)


def test_ragged_blocks_are_padded_whole_for_the_compiler_and_give_the_same_product(calls):
    a, b = fp8.quantize(randn(33, 300)), fp8.quantize(randn(272, 300, seed=1), block="128x128")
    eager = as_on_a_gpu(a, b, torch.float32)
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        assert error(as_on_a_gpu(a, b, torch.float32), eager) < 1e-6
    assert [call.args[1].shape for call in calls.call_args_list] == [(304, 272), (384, 384)]


def test_the_rules_refuse_operands_as_they_are_stored():
    a, b = fp8.quantize(randn(32, 256)), fp8.quantize(randn(256, 256), block="128x128")
    with pytest.raises(AssertionError, match="scales of a"):
        h100.scaled_mm(a.data, b.data.t(), a.scale, h100.TILES, b.scale.t(), h100.SQUARES)
    with pytest.raises(AssertionError, match="scales of b"):
        h100.scaled_mm(a.data, b.data.t(), a.scale.t().contiguous().t(), h100.TILES, b.scale.t(), h100.SQUARES)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [("tensor", "tensor"), ("1x128", "128x128"), ("1x128", "1x128")], ids="-".join)
@pytest.mark.parametrize(
    "shape",
    [(4096, 4096, 12288), (4096, 2752, 4096), (2752, 4096, 4096), (640, 4096, 6400), (33, 712, 50), (1, 16, 16)],
)
def test_tensor_cores_equal_the_decoded_product_at_real_and_ragged_sizes(shape, blocks):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    cuda, (rows, inner, columns) = torch.device("cuda"), shape
    if not (hardware.has_fp8_products if Block(blocks[0]) is Block.TENSOR else hardware.has_blockwise_products)(cuda):
        pytest.skip("this GPU has no such products")
    torch.manual_seed(0)
    a, b = (
        fp8.quantize(
            torch.randn(n, inner, device=cuda) * 2 ** (torch.arange(inner, device=cuda) // 128 % 3), E4M3, block
        )
        for n, block in zip((rows, columns), blocks, strict=True)
    )
    expected = a.dequantize(torch.float32).double() @ b.dequantize(torch.float32).double().t()
    bias = (torch.randn(columns, device=cuda) * inner**0.5).bfloat16()
    assert error(gemm.scaled_matmul(a, b, torch.float32), expected) < 2e-3  # tensor cores add in about 14 bits
    assert error(gemm.scaled_matmul(a, b, torch.bfloat16, bias), expected + bias) < 6e-3
