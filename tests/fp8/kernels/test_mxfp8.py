"""The operands that Blackwell's tensor cores get, against torchao's MXFP8."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fp8
from fp8 import gpus, hardware
from fp8.kernels.gemm import scaled_matmul, tensor_core_matmul
from fp8.kernels.mxfp8 import swizzled_scales
from fp8.qtensor import QTensor
from fp8.quantization import transpose
from fp8.recipe import Recipe
from tests.fp8.models import build, train

mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
mx_layout = pytest.importorskip("torchao.prototype.mx_formats.utils")
SHAPES = [(128, 256, 128), (200, 300, 72), (5, 40, 260)]


def varied(rows, columns):
    """Every 1x128 block has a size of its own."""
    sizes = 2.0 ** ((3 * torch.arange(rows)[:, None] + torch.arange(columns) // 128) % 5)
    return torch.randn(rows, columns) * sizes * (1 + torch.arange(rows)[:, None] // 128)


def torchao_gemm(a, b, scale_a, recipe_a, scale_b, recipe_b, *, swizzle_a, swizzle_b, bias, output_dtype):
    """torchao undoes the swizzle and decodes."""
    assert recipe_a == recipe_b == F.ScalingType.BlockWise1x32
    assert swizzle_a == swizzle_b == F.SwizzleType.SWIZZLE_32_4_4
    assert a.shape[1] % 32 == 0 and b.shape[1] % 16 == 0

    def decoded(data, swizzled):
        rows, blocks = len(data), data.shape[1] // 32
        assert swizzled.numel() == -(-rows // 128) * 128 * -(-blocks // 4) * 4 and swizzled.is_contiguous()
        scale = mx_layout.from_blocked(swizzled.view(torch.uint8), rows, blocks).view(swizzled.dtype)
        return mx_tensor.to_dtype(data, scale, data.dtype, 32, torch.float32)

    product = decoded(a, scale_a) @ decoded(b.t(), scale_b).t()
    return (product if bias is None else product + bias).to(output_dtype)


@pytest.mark.parametrize(("rows", "inner", "columns"), SHAPES)
@pytest.mark.parametrize("second", ["128x128", "1x128", "transposed"])
def test_torchao_decodes_the_operands_to_our_values(rows, inner, columns, second):
    torch.manual_seed(0)
    a = fp8.quantize(varied(rows, inner))
    if second == "transposed":
        b = transpose(fp8.quantize(varied(inner, columns), "e4m3", "128x128"))
    else:
        b = fp8.quantize(varied(columns, inner), "e4m3", second)
    with mock.patch.object(F, "scaled_mm", torchao_gemm):
        got = tensor_core_matmul(a, b, torch.float32, None, mxfp8=True)
    torch.testing.assert_close(got, a.dequantize() @ b.dequantize().t(), rtol=1e-4, atol=1e-2)


def test_bytes_and_scales_equal_torchaos_own_where_four_of_its_blocks_share_a_maximum():
    torch.manual_seed(0)
    x = varied(200, 384)
    x[:, ::32] = x.abs().unflatten(1, (3, 128)).amax(2).repeat_interleave(4, 1)
    scale, data = mx_tensor.to_mx(x, torch.float8_e4m3fn, 32, mx_tensor.ScaleCalculationMode.RCEIL)
    ours = fp8.quantize(x)
    assert torch.equal(ours.data.view(torch.uint8), data.view(torch.uint8))
    real = mx_layout.to_blocked(torch.ones(200, 12, dtype=torch.uint8)).bool()
    theirs = mx_layout.to_blocked(scale.view(torch.uint8))
    assert torch.equal(swizzled_scales(ours).view(torch.uint8)[real], theirs[real])


def test_a_block_with_an_infinity_gets_the_nan_scale():
    x = torch.ones(128, 128).index_fill(0, torch.tensor(0), torch.inf)
    assert swizzled_scales(fp8.quantize(x)).float().isnan().nonzero().flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("rows", "inner", "columns"), SHAPES)
def test_pytorchs_own_shape_rules_accept_the_call(rows, inner, columns):
    a, b = fp8.quantize(torch.ones(rows, inner)), fp8.quantize(torch.ones(columns, inner), "e4m3", "128x128")
    a, b = (QTensor(x.data.to("meta"), x.scale.to("meta"), x.block) for x in (a, b))
    with mock.patch.object(F, "scaled_mm", wraps=F.scaled_mm) as call:
        assert scaled_matmul(a, b, torch.bfloat16, mxfp8=True).shape == (rows, columns)
    assert call.call_args.args[2].dtype is torch.float8_e8m0fnu


def test_it_is_the_default_on_blackwell_and_refused_elsewhere():
    assert hardware.resolve(Recipe.for_level("O4"), gpus.named("b200")) == (Recipe.for_level("O4", scaling="mxfp8"), [])
    with pytest.raises(ValueError, match="sm_100"):
        hardware.resolve(Recipe.for_level("O4", scaling="mxfp8"), gpus.named("h100"))
    with pytest.raises(ValueError, match="E4M3 alone"):
        Recipe.for_level("O4", scaling="mxfp8", product="hybrid")


def test_a_model_trains_through_those_operands_as_it_does_blockwise():
    expected = train(*build("O4"), 3)
    model, optimizer = build("O4", scaling="mxfp8")
    with (
        mock.patch("fp8.linear.gemms.scaled_matmul", tensor_core_matmul),
        mock.patch.object(F, "scaled_mm", side_effect=torchao_gemm) as call,
    ):
        assert train(model, optimizer, 3) == pytest.approx(expected, rel=1e-3)
    assert call.call_count == 3 * 3 * 3  # steps, layers, GEMMs
