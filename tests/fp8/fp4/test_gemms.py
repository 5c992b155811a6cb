import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8
from fp8 import Recipe, gpus, hardware
from fp8.conversion.modules import stand_in
from fp8.distributed import Link
from fp8.distributed.channel import Channel
from fp8.fp4 import matmul, packing, reference
from fp8.fp4.gemms import hadamard
from fp8.fp4.matmul import Route, points_matmul
from fp8.fp4.packing import pack_blocks, pack_rows
from fp8.linear.function import Split, linear
from fp8.linear.gemms import product_for
from fp8.qtensor import QTensor
from fp8.selftest.fp4_cases import check_fp4
from tests import workers
from tests.fp8.measures import error, randn, same

CPU = torch.device("cpu")
RECIPES = ["dge-occ", "nvfp4"]


def passes(x, weight, dy, transposed=False, split=None, across=None, route=None, **options):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    product = product_for(Recipe(**options), CPU, across=across)
    product.route = route or product.route
    y = linear(x, weight, None, product, transposed=transposed, split=split)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def operands(tokens=33, inputs=712, outputs=96):
    x = randn(tokens, inputs) * (1 + randn(tokens, 1, seed=3).abs())
    x[:, 5] *= 20
    return x, randn(outputs, inputs, seed=1) / 30, randn(tokens, outputs, seed=2) / 1000


@pytest.mark.parametrize("tokens", [1, 7, 33])
@pytest.mark.parametrize("route", [Route.FP8, Route.DECODED])
def test_dge_occ_computes_the_papers_formulas(tokens, route):
    x, w, dy = operands(tokens)
    clamped = x.clamp(*torch.quantile(x, torch.tensor([0.01, 0.99]), 1, keepdim=True))
    qx = pack_rows(clamped).dequantize() + (x - clamped)
    qw, scaled = pack_rows(w).dequantize(), w * 6 / w.abs().amax(1, keepdim=True)
    y, dx, dw = passes(x, w, dy, fp4="dge-occ", route=route)
    assert error(y, qx @ qw.t()) < 0.003  # the residual is BF16
    assert error(dx, dy @ qw) < 0.07 and error(dw, dy.t() @ qx * reference.slope(scaled, 5)) < 0.07  # dY is E5M2
    assert error(dw, dy.t() @ qx) > 0.3


def test_the_sparse_products_equal_dense_ones():
    x, w, dy = operands()
    packed = pack_rows(x, alpha=0.97)
    residual = packed.dequantize() - packed.points(torch.float32) * packed.scale
    assert error(packing.residual_times(packed, w.t().contiguous()), residual @ w.t()) < 1e-5
    assert error(packing.residual_transposed_times(packed, dy), residual.t() @ dy) < 1e-5


@pytest.mark.parametrize("tokens", [1, 7, 33])
def test_nvfp4_gradients_average_to_those_of_the_quantised_product(tokens):
    x, w, dy = (tensor.requires_grad_() for tensor in operands(tokens, 72, 40))
    qx, qw = fp8.quantize(x, "e2m1").dequantize(), fp8.quantize(w, "e2m1", "16x16").dequantize()
    y = linear(x, w, None, product_for(Recipe(fp4="nvfp4"), CPU))
    dxs, dws = zip(*(torch.autograd.grad(y, (x, w), dy, retain_graph=True) for _ in range(40)), strict=True)
    assert error(y, qx @ qw.t()) < 1e-5
    assert error(sum(dxs) / 40, dy @ qw) < 0.04 < error(dxs[0], dy @ qw) < 0.25
    assert error(sum(dws) / 40, dy.t() @ qx) < 0.12  # X.T is rounded to nearest


def test_the_hadamard_transform_is_orthonormal_and_dense():
    mixing = hadamard()
    assert torch.equal(mixing @ mixing.t(), torch.eye(16)) and (mixing.abs() == 0.25).all()
    assert mixing[:, 0].unique().numel() == 2


@pytest.mark.parametrize(
    ("recipe", "option", "changes"),
    [
        ("dge-occ", {"fp4_scaling": "tensor"}, "y dx dw"),
        ("dge-occ", {"fp4_dge": False}, "dw"),
        ("dge-occ", {"fp4_dge_k": 3}, "dw"),
        ("dge-occ", {"fp4_occ": False}, "y dw"),
        ("dge-occ", {"fp4_occ_alpha": 0.97}, "y dw"),
        ("dge-occ", {"fp4_compensation": False}, "y dw"),
        ("nvfp4", {"fp4_hadamard": False}, "dw"),
        ("nvfp4", {"fp4_stochastic_rounding": False}, "dx dw"),
    ],
)
def test_each_option_changes_its_own_products_and_is_refused_elsewhere(recipe, option, changes):
    results = zip(passes(*operands(), fp4=recipe), passes(*operands(), fp4=recipe, **option), strict=True)
    assert [name for name, pair in zip(("y", "dx", "dw"), results, strict=True) if not same(*pair)] == changes.split()
    for other in {"off", *RECIPES} - {recipe}:
        with pytest.raises(ValueError, match=f"only with fp4 '{recipe}'"):
            Recipe(fp4=other, **option)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_weight_stored_transposed_is_scaled_by_output_channel_too(recipe):
    x, w, dy = operands()
    y, dx, dw = passes(x, w.t().contiguous(), dy, transposed=True, fp4=recipe)
    assert same((y, dx, dw.t()), passes(x, w, dy, fp4=recipe))


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_tokens_give_a_gradient_of_zeros(recipe):
    y, dx, dw = passes(*operands(0), fp4=recipe)
    assert y.shape == (0, 96) and dx.shape == (0, 712) and not dw.any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_saves_under_0_32_of_bf16s_bytes(recipe):
    x, w, saved = randn(8, 1024).bfloat16(), randn(16, 1024).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        linear(x, w, None, product_for(Recipe(fp4=recipe), CPU))
    assert 0.25 < sum(t.untyped_storage().nbytes() for t in saved if t is not w) / x.nbytes <= 0.32


@pytest.mark.parametrize(("recipe", "level"), list(itertools.product(RECIPES, ["O0", "O2", "O4"])))
def test_a_converted_model_learns_and_packs_each_weight_once_a_step(recipe, level, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    model, optimizer = fp8.initialize(model, torch.optim.AdamW(model.parameters(), 1e-2), level, fp4=recipe)
    assert f"e2m1, {recipe}" in fp8.describe(model) and "emulated" in fp8.describe(model)
    kind, packings, losses = type(stand_in(model[0]).product), [], []
    original = kind._pack_weight
    monkeypatch.setattr(kind, "_pack_weight", lambda *arguments: packings.append(1) or original(*arguments))
    x = randn(2, 32, 32)
    for _ in range(25):
        for part in x:
            with torch.autocast("cpu"):
                loss = F.mse_loss(model(part).float(), part[:, :8])
            loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.2 * losses[0] and len(packings) == 2 * 25
    assert same(copy.deepcopy(model)(x), model(x)) and same(pickle.loads(pickle.dumps(model))(x), model(x))


def test_frozen_layers_draw_their_own_noise_by_name_and_seed():
    def input_gradients(seed):
        torch.manual_seed(0)
        layer = nn.Linear(32, 32).requires_grad_(False)
        model, _ = fp8.initialize(nn.ModuleList([layer, copy.deepcopy(layer)]), fp4="nvfp4", seed=seed)
        x = randn(8, 32).requires_grad_()
        return [torch.autograd.grad(twin(x), x, randn(8, 32, seed=1))[0] for twin in model]

    first, second = input_gradients(0)
    assert not same(first, second) and not same(first, input_gradients(1)[0]) and same(first, input_gradients(0)[0])


@pytest.mark.parametrize("gpu", ["a100", "l40s", "b200"])
def test_weights_keep_their_block_scales_where_fp4_replaces_every_fp8_product(gpu):
    recipe = Recipe.for_level("O4", fp4="nvfp4")
    assert hardware.resolve(recipe, gpus.named(gpu)) == (recipe, [])


def test_gpt2s_layers_are_fp4_and_its_head_is_not():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0))
    fp8.initialize(model, torch.optim.AdamW(model.parameters()), "O3", fp4="dge-occ", head_product="fp8")
    fp4_line, head_line = fp8.describe(model).splitlines()[:2]
    assert "e2m1" in fp4_line and "(4 layers)" in fp4_line and "e4m3" in head_line
    tokens = torch.arange(12)[None]
    model(tokens, labels=tokens).loss.backward()
    assert all(0 < parameter.grad.norm() < 100 for parameter in model.parameters())


def check_split_layers():
    link = Link()
    size, rank, channel = link.size, link.rank, Channel(link, None)
    x, w, dy = operands(4 * size, 40 * size, 16 * size)
    x[0, :10] = 50 + torch.arange(10)  # all of a row's outliers on one rank
    for alpha in (0.6, 0.95, 0.999):
        own = packing.clamp(x.chunk(size, 1)[rank], alpha, link)
        assert same(own.bounds, packing.clamp(x, alpha, None).bounds)

    y, dx, dw = passes(x, w, dy, fp4="dge-occ")
    own_x, own_w = x.chunk(size, 1)[rank], w.chunk(size, 1)[rank]
    row = passes(own_x, own_w, dy, split=Split("row", channel, False), across=link, fp4="dge-occ")
    assert max(map(error, row, (y, dx.chunk(size, 1)[rank], dw.chunk(size, 1)[rank]))) < 1e-5

    link.meter.sent = 0
    own = x.chunk(size)[rank], w.chunk(size)[rank], dy.chunk(size, 1)[rank]
    column = passes(*own, split=Split("column", channel, True), fp4="dge-occ")
    assert error(column[0], y.chunk(size, 1)[rank]) < 1e-6 and error(column[2], dw.chunk(size)[rank]) < 1e-3
    gathered = 2 * pack_rows(own[0], alpha=0.99).nbytes  # forward, and again for dW
    assert link.meter.sent == (size - 1) * (gathered + own[0].nbytes)

    # Each rank's tokens keep their own FP32 scale through the gather.
    pieces = [piece * 100**index for index, piece in enumerate(x.chunk(size))]
    y, _, dw = passes(pieces[rank], *own[1:], split=Split("column", channel, True), fp4="nvfp4")
    qx = torch.cat([fp8.quantize(piece, "e2m1").dequantize() for piece in pieces])
    expected = qx @ fp8.quantize(own[1], "e2m1", "16x16").dequantize().t()
    assert max(map(error, y, expected)) < 1e-5 and error(dw, own[2].t() @ qx) < 0.3


@pytest.mark.parametrize("ranks", [2, 3])
def test_split_layers_have_the_whole_rows_quantiles_and_gather_packed_rows(ranks):
    workers.run(ranks, check_split_layers)


def blackwell(a, b, a_scales, a_kind, b_scales, b_kind, *swizzles, output_dtype):
    """torch's rules for an NVFP4 product, and cuBLASLt's formula for the place of a block's scale."""
    assert a_kind is b_kind is F.ScalingType.BlockWise1x16 and set(swizzles) == {F.SwizzleType.SWIZZLE_32_4_4}

    def decode(codes, scales):
        assert codes.dtype is torch.float4_e2m1fn_x2 and codes.is_contiguous() and scales.is_contiguous()
        rows, groups = codes.shape[0], codes.shape[1] // 8
        assert rows % 16 == 0 and codes.shape[1] % 16 == 0
        tiles_across = -(-groups // 4)
        assert scales.dtype is torch.float8_e4m3fn and scales.numel() == -(-rows // 128) * tiles_across * 512
        row, group = torch.arange(rows)[:, None], torch.arange(groups)
        place = (row // 128 * tiles_across + group // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
        magnitudes, both = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), codes.view(torch.uint8).long()
        points = torch.cat([magnitudes, -magnitudes])[torch.stack([both % 16, both // 16], 2).flatten(1)]
        return points * scales.float()[place].repeat_interleave(16, 1)

    return (decode(a, a_scales) @ decode(b.t(), b_scales).t()).to(output_dtype)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 40, 33), (130, 200, 150)])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_route_gives_the_same_product(shape, transposed, monkeypatch):
    monkeypatch.setattr(matmul.F, "scaled_mm", blackwell)
    rows, shared, columns = shape
    a, b = randn(rows, shared), randn(*((shared, columns) if transposed else (columns, shared)), seed=1)
    in_blocks = pack_blocks(QTensor(a)), pack_blocks(QTensor(b), squares=True)
    for pair, routes in ((in_blocks, (Route.FP4, Route.DECODED)), ((pack_rows(a, alpha=0.9), pack_rows(b)), Route)):
        left, right = (packed.points(torch.float32) for packed in pair)
        for route in routes:
            assert error(points_matmul(*pair, route, transposed), left @ (right if transposed else right.t())) < 1e-6


@pytest.mark.parametrize(
    ("capability", "routes"),
    [((8, 0), "DECODED DECODED"), ((8, 9), "FP8 DECODED"), ((9, 0), "FP8 DECODED"), ((10, 0), "FP4 FP4")],
)
def test_each_gpu_takes_its_fastest_exact_route(capability, routes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert [Route.on(torch.device("cuda"), blocks).name for blocks in (False, True)] == routes.split()


@pytest.mark.parametrize("has_blocks", [False, True])
def test_the_self_test_refuses_a_product_of_zeros(has_blocks, monkeypatch):
    assert check_fp4(has_blocks, CPU) is None
    monkeypatch.setattr(F, "linear", lambda a, b, bias: torch.zeros(len(a), len(b)))
    assert "GEMM differs" in check_fp4(has_blocks, CPU)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_computes_what_the_cpu_does(recipe):
    device = torch.device("cuda")
    x, w, dy = (tensor.to(device).requires_grad_() for tensor in operands())
    y = linear(x, w, None, product_for(Recipe(fp4=recipe), device))
    for ours, expected in zip((y, *torch.autograd.grad(y, (x, w), dy)), passes(*operands(), fp4=recipe), strict=True):
        assert error(ours.cpu(), expected) < 0.02


def test_the_ablations_round_one_operand_to_fp4():
    x, w, dy = operands()
    qw, slopes = pack_rows(w).dequantize(), reference.slope(w * 6 / w.abs().amax(1, keepdim=True), 5)
    y, dx, dw = passes(x, w, dy, fp4="dge-occ", fp4_operands="weights")
    assert error(y, fp8.quantize(x).dequantize() @ qw.t()) < 1e-5
    assert error(dx, dy @ qw) < 0.07 and error(dw, dy.t() @ x * slopes) < 0.08
    qx = pack_rows(x, alpha=0.99).dequantize()
    y, dx, dw = passes(x, w, dy, fp4="dge-occ", fp4_operands="inputs")
    assert error(y, qx @ w.t()) < 1e-5
    assert error(dx, dy @ w) < 0.07 and error(dw, dy.t() @ qx) < 0.07
    flipped = passes(x, w.t().contiguous(), dy, transposed=True, fp4="dge-occ", fp4_operands="inputs")
    assert error(flipped[0], y) < 1e-5 and error(flipped[1], dx) < 1e-5 and error(flipped[2].t(), dw) < 1e-5


def test_four_over_six_keeps_the_better_scale_for_each_block():
    """The two errors on Gaussian values are those that a plain implementation of the paper's rule gives."""
    x = randn(256, 512)
    errors = [(pack_blocks(QTensor(x), four_over_six=on).dequantize() - x).square().mean() for on in (False, True)]
    assert errors == pytest.approx([0.0091, 0.0076], rel=0.02)
    fits_four = torch.tensor([4.0, 3, 2, 1.5]).repeat(16, 4)
    fits_six = torch.tensor([6.0, 4, 0.5, 1.5]).repeat(16, 4) * (4 / 6)
    both = torch.cat([fits_four, fits_six], 1)
    for squares in (False, True):
        assert error(pack_blocks(QTensor(both), squares=squares, four_over_six=True).dequantize(), both) < 1e-6
        assert error(pack_blocks(QTensor(both), squares=squares).dequantize(), both) > 0.03


def test_without_their_mean_inputs_lose_less_in_both_gemms():
    x, w, dy = randn(64, 96) + 30 * randn(1, 96, seed=5), randn(48, 96, seed=1), randn(64, 48, seed=2) + 1
    (y, _, dw), (plain_y, _, plain_dw) = (passes(x, w, dy, fp4="nvfp4", fp4_remove_mean=on) for on in (True, False))
    assert error(y, x @ w.t()) < 0.01 < 0.08 < error(plain_y, x @ w.t())
    assert error(dw, dy.t() @ x) < 0.01 < 0.05 < error(plain_dw, dy.t() @ x)


def test_a_model_can_leave_fp4_for_its_levels_gemms():
    layer, x = nn.Linear(64, 32), randn(8, 64)
    in_fp8, _ = fp8.initialize(copy.deepcopy(layer), None, "O2")
    fp8.initialize(layer, None, "O2", fp4="nvfp4", fp4_four_over_six=True)
    assert not torch.equal(layer(x), in_fp8(x))
    fp8.leave_fp4(layer)
    assert torch.equal(layer(x), in_fp8(x))
    with pytest.raises(ValueError, match="no FP4 GEMMs"):
        fp8.leave_fp4(layer)
