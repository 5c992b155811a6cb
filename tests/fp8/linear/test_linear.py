import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8 import Recipe, hardware
from fp8.formats import E4M3
from fp8.linear import gemms
from fp8.linear.function import linear
from fp8.linear.gemms import product_for
from fp8.linear.scaling import OperandCaster
from fp8.qtensor import QTensor
from tests.fp8.measures import error, randn, same
from tests.fp8.models import build

CPU = torch.device("cpu")
RECIPES = [Recipe(product=p, scaling=s) for p in ("e4m3", "hybrid") for s in ("auto", "tensorwise", "delayed")]
SHAPES = [(1, 712, 896), (7, 712, 896), (33, 712, 896), (128, 256, 128), (130, 15, 17), (300, 129, 1), (300, 1, 130)]


def name_of(recipe):
    return f"{recipe.product}-{recipe.scaling}"


def three_products(function, tokens, inputs, outputs, device=CPU, dtype=torch.float32):
    """Y, dX, dW and the bias's gradient."""
    shapes = (tokens, inputs), (outputs, inputs), (outputs,), (tokens, outputs)
    *leaves, dy = (randn(*shape, seed=seed).to(device, dtype).requires_grad_() for seed, shape in enumerate(shapes))
    y = function(*leaves)
    return [tensor.cpu() for tensor in (y, *torch.autograd.grad(y, leaves, dy))]


def layer_of(recipe, device=CPU, **options):
    product = product_for(hardware.resolve(recipe, device)[0], device)
    return lambda x, weight, bias: linear(x, weight, bias, product, **options)


@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_all_three_products_are_fp8_and_above_their_noise_floor(device, recipe):
    """E4M3 by E4M3 gives 28.5 dB on Gaussians, and E5M2 by E4M3 24.5 dB; a few values alone vary more."""
    backward = 0.05 if recipe.product == "e4m3" else 0.08
    for shape, dtype in itertools.product(SHAPES, (torch.float32, torch.bfloat16)):
        actual = three_products(layer_of(recipe, device), *shape, device, dtype)
        errors = list(map(error, actual, three_products(F.linear, *shape)))
        assert all(tensor.dtype == dtype for tensor in actual)
        assert errors[0] < 0.05 and max(errors[1:3]) < backward, (shape, errors)
        assert min(errors[:3]) > 0.01, "a product ran in high precision"
        assert errors[3] < 0.02


@pytest.mark.parametrize("recipe", RECIPES[:3], ids=name_of)
@pytest.mark.parametrize("transposed", [False, True])
def test_without_fp8_wgrad_only_the_weight_gradient_changes_and_it_is_pytorchs(device, recipe, transposed):
    def results(recipe):
        layer = layer_of(recipe, device, transposed=transposed)
        return three_products(
            lambda x, w, b: layer(x, w.t().contiguous() if transposed else w, b), 33, 200, 130, device
        )

    (y, dx, dw, _), in_fp8 = results(replace(recipe, fp8_wgrad=False)), results(recipe)
    assert same([y, dx], in_fp8[:2])
    assert error(dw, three_products(F.linear, 33, 200, 130)[2]) < 1e-5 < error(dw, in_fp8[2])


def test_a_weight_stored_transposed_gives_the_same_layer():
    flipped = layer_of(RECIPES[0], transposed=True)
    actual = three_products(lambda x, weight, bias: flipped(x, weight.t().contiguous(), bias), 33, 200, 130)
    assert max(map(error, actual, three_products(layer_of(RECIPES[0]), 33, 200, 130))) < 1e-6


@pytest.mark.parametrize("level", ["O1", "O4"])
@pytest.mark.parametrize("scaling", ["auto", "delayed"])
@pytest.mark.parametrize("shape", [(20,), (0, 20), (3, 0, 20), (2, 3, 4, 20)])
def test_inputs_may_be_vectors_empty_or_of_many_dimensions(device, level, scaling, shape):
    model = nn.Sequential(nn.LayerNorm(20), nn.Linear(20, 9), nn.ReLU(inplace=True)).to(device)
    model, optimizer = build(level, model, scaling=scaling)
    x = randn(*shape).to(device).requires_grad_()
    y = model(x)
    y.sum().backward()
    assert y.shape == (*shape[:-1], 9) and x.grad.shape == shape
    assert bool(model[1].weight.grad.any()) == bool(x.numel())
    optimizer.step()
    assert optimizer.applied


def test_a_wrong_width_is_refused():
    with pytest.raises(RuntimeError, match=r"shape \(2, 5\).* 4 inputs"):
        build("O2", nn.Linear(4, 3))[0](torch.ones(2, 5))


@pytest.mark.parametrize("options", [{}, {"cache_transpose": True}, {"weight": "native"}, {"scaling": "delayed"}])
def test_a_weight_is_quantised_once_a_step(options):
    model, optimizer = build("O1", nn.Linear(130, 20), lr=0.1, **options)
    x, steps = randn(4, 130).requires_grad_(), []
    for _ in range(2):
        with (
            mock.patch.object(gemms, "quantize", wraps=gemms.quantize) as casts,
            mock.patch.object(gemms, "transpose", wraps=gemms.transpose) as transposes,
        ):
            outputs = [model(x) for _ in range(5)]
            sum(outputs).sum().backward()
        assert all(same(y, outputs[0]) for y in outputs)
        assert casts.call_count == ("weight" in options)  # a stored weight was quantised by the optimizer
        assert transposes.call_count == (1 if "cache_transpose" in options else 5)
        steps.append(outputs[0] - model.bias)
        optimizer.step()
    assert error(*steps) > 0.1


def test_weights_swapped_in_for_evaluation_are_used_and_then_forgotten():
    model, _ = build("O0", nn.Linear(8, 8, bias=False), product="e4m3")
    x = randn(2, 8)
    before = model(x)
    model.weight.data.mul_(2)
    with torch.no_grad():
        assert same(model.eval()(x), 2 * before)
    model.weight.data.div_(2)
    assert same(model.train()(x), before)


def delayed(**options):
    """A function that casts a value, returns what it became, and ends the step."""
    caster = OperandCaster(E4M3, Recipe(product="e4m3", scaling="delayed", **options), CPU)

    def step(value, applied=True, record=True):
        cast = caster(QTensor(torch.full((1, 1), value)), True, False, record)[0]
        caster.history.advance(torch.tensor(applied))
        return cast.dequantize().item()

    return step, caster.history


def test_delayed_scales_come_from_earlier_steps():
    step, _ = delayed(amax_history_len=2)
    assert [step(value) for value in (7.0, 28.0, 28.0, 1.75, 1.75, 28.0)] == [7, 7, 28, 1.75, 1.75, 1.75]
    step, _ = delayed(amax_compute_algo="most_recent")
    assert [step(value) for value in (28.0, 7.0, 28.0)] == [28, 7, 7]
    step, _ = delayed(margin=1)
    assert [step(value) for value in (7.0, 28.0)] == [7, 14]


def test_skipped_empty_and_evaluated_steps_leave_no_history():
    step, history = delayed()
    assert step(0.0) == 0 and step(7.0) == 7
    step(56.0, applied=False), step(56.0, record=False), step(0.0)
    assert torch.tensor(step(torch.inf)).isnan()
    assert history.past.tolist() == [7] + [0] * 15
    history.load(torch.zeros(16))
    assert step(56.0) == 56
