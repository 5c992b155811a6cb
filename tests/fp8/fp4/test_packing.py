import math

import ml_dtypes
import numpy as np
import pytest
import torch

import fp8
from fp8.fp4 import packing
from fp8.fp4.packing import BLOCKS, pack_blocks, pack_rows
from fp8.kernels import Noise
from fp8.qtensor import QTensor
from tests.fp8.measures import error, randn


def test_values_are_packed_two_to_a_byte_with_the_first_in_the_low_half():
    q = fp8.quantize(torch.tensor([[0.5, -6, 1.5, 3]]), "e2m1", "row")
    assert q.codes.tolist() == [[0xF1, 0x53] + [0] * 14]
    assert fp8.quantize(randn(64, 4096), "e2m1").nbytes == 64 * (2048 + 256 + 16)


@pytest.mark.parametrize("block", BLOCKS)
def test_any_shape_comes_back_within_the_formats_error(block):
    for shape in ((3, 5, 40), (33,), (17, 1), (130, 129)):
        x = randn(*shape)
        assert error(fp8.quantize(x, "e2m1", block).dequantize(), x) < 0.2
    for shape in ((0, 8), (8, 0)):
        assert fp8.quantize(torch.zeros(shape), "e2m1", block).dequantize().shape == shape


@pytest.mark.parametrize("block", BLOCKS)
def test_zeros_come_back_and_extremes_stay_finite(block):
    for size in (0.0, 1e-40, 1e38):
        x = torch.full((2, 20), size)
        x[1] = 0
        back = fp8.quantize(x, "e2m1", block).dequantize()
        assert not back[1].any() and back[0].tolist() == pytest.approx([size] * 20, rel=0.01, abs=1e-40)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_neither_saturation_nor_clamping_hides_a_value_that_is_not_finite(bad):
    x = randn(3, 300)
    x[1, 7] = bad
    for packed in (pack_rows(x), pack_rows(x, alpha=0.9), pack_rows(x, alpha=0.9, compensate=False)):
        assert packed.dequantize().isnan().all(1).tolist() == [False, True, False]
    assert pack_blocks(QTensor(x)).dequantize()[1].isnan().all()


def test_blocks_that_e2m1_does_not_have_are_refused():
    with pytest.raises(ValueError, match="e2m1 has no '1x128' blocks"):
        fp8.quantize(randn(4, 4), "e2m1", "1x128")


def test_nvfp4_follows_its_definition():
    x = randn(20, 64) * randn(20, 1, seed=1).exp()
    scale = x.abs().max() / (6 * 448)
    blocks = (x.view(20, 4, 16).abs().amax(2, keepdim=True) / (6 * scale)).numpy()
    unit = torch.from_numpy(blocks.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)) * scale
    points = (x.view(20, 4, 16) / unit).numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    torch.testing.assert_close(fp8.quantize(x, "e2m1").dequantize(), (torch.from_numpy(points) * unit).view(20, 64))


def test_squares_make_the_transpose_the_same_matrix():
    x = randn(40, 70) * randn(40, 1, seed=1).exp()
    straight, flipped = (fp8.quantize(matrix, "e2m1", "16x16").dequantize() for matrix in (x, x.t()))
    assert torch.equal(straight, flipped.t())


def test_stochastic_rounding_of_2_4_gives_2_and_3_with_that_mean():
    x = torch.full((100, 1001), 2.4)
    x[:, 0] = 6
    drawn = pack_rows(x, noise=Noise(1)).dequantize()[:, 1:]
    assert drawn.unique().tolist() == [2, 3] and drawn.mean().item() == pytest.approx(2.4, abs=0.01)


def test_stochastic_blocks_are_unbiased_at_their_largest_values_too():
    row = randn(1, 256) * randn(1, 256, seed=1).exp()
    mean = pack_blocks(QTensor(row.expand(4000, -1)), noise=Noise(1)).dequantize().mean(0, keepdim=True)
    assert error(mean, row) < 0.004


@pytest.mark.parametrize("columns", [1, 2, 7, 101, 128, 1024])
@pytest.mark.parametrize("alpha", [0.51, 0.97, 0.99, 0.999])
def test_selection_finds_the_quantiles_and_everything_beyond_them(columns, alpha):
    x = (randn(9, columns) ** 3).bfloat16().float()  # with ties
    clamp = packing.clamp(x, alpha, None)
    expected = torch.quantile(x.double(), torch.tensor([1 - alpha, alpha], dtype=torch.float64), 1).t()
    torch.testing.assert_close(clamp.bounds, expected.float())
    residual = torch.zeros_like(x).scatter_add_(1, clamp.columns, clamp.excess)
    torch.testing.assert_close(residual, x - x.clamp(*clamp.bounds.split(1, 1)))


def test_compensation_restores_outliers_from_a_sparse_residual():
    x = randn(32, 4096)
    x[:, 5] = 300
    plain, clamped, whole = pack_rows(x), pack_rows(x, alpha=0.99, compensate=False), pack_rows(x, alpha=0.99)
    assert error(whole.dequantize(), x) < 0.03 < 0.2 < error(plain.dequantize(), x) < error(clamped.dequantize(), x)
    assert whole.outliers == 82 and whole.nbytes <= 0.3 * 2 * x.numel()


def test_outliers_beyond_column_32767_keep_their_place():
    x = randn(1, 40000)
    x[0, -1] = 500
    assert pack_rows(x, alpha=0.999).dequantize()[0, -1].item() == pytest.approx(500, rel=0.01)
