"""A start from published weights: the size of the first step, and output layers that one byte cannot hold."""

import warnings

import pytest
import torch
from torch import nn

import fp8
from fp8.parameter.published import flat_columns


def published(dtype=torch.bfloat16, seed=0):
    """A layer with weights of SmolLM2's size."""
    layer = nn.Linear(1000, 700, bias=False)
    layer.weight.data.normal_(0, 0.18, generator=torch.Generator().manual_seed(seed))
    return layer.to(dtype)


def converted(layer, level, learning_rate=1e-4, **options):
    return fp8.initialize(layer, torch.optim.AdamW(layer.parameters(), learning_rate, weight_decay=0), level, **options)


def first_step(layer, optimizer):
    """How far the weights that GEMMs read move along Adam's first step, in units of the learning rate."""
    before = layer.weight.stored.dequantize()
    signs = torch.randn(before.shape, generator=torch.Generator().manual_seed(1)).sign()
    layer.weight.grad = signs.to(layer.weight.dtype)
    optimizer.step()
    return float(((before - layer.weight.stored.dequantize()) * signs).mean()) / optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
@pytest.mark.parametrize("learning_rate", [1e-4, 7e-4])
def test_the_first_step_moves_the_weights_as_far_as_the_masters(level, learning_rate):
    assert first_step(*converted(published(), level, learning_rate)) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
def test_masters_that_are_left_on_the_ties_tip_them(level):
    assert first_step(*converted(published(), level, spread_masters=False)) > 2.5


@pytest.mark.parametrize(("dtype", "level"), [(torch.bfloat16, "O2"), (torch.bfloat16, "O4"), (torch.float16, "O1")])
def test_a_tiny_first_step_is_not_magnified_in_a_float32_model(dtype, level):
    assert first_step(*converted(published(dtype).float(), level, 5e-6)) < 1.3


def test_weights_that_are_loaded_after_the_conversion_are_spread_too():
    layer, optimizer = converted(published(seed=2), "O4")
    layer.load_state_dict(published().state_dict())
    assert first_step(layer, optimizer) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("options", [{}, {"scaling": "tensorwise"}])
@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
def test_spreading_changes_no_weight_and_nothing_that_is_saved(level, options):
    layers = published(), published()
    for layer in layers:  # the largest value that a block's scale holds, and powers of two
        layer.weight.data[:128, :128].clamp_(-0.4375, 0.4375)
        layer.weight.data[200] = torch.tensor([0.25, -0.249]).repeat(500)
    spread, exact = (converted(x, level, spread_masters=x is layers[0], **options)[0] for x in layers)
    for ours, theirs in zip(spread.weight.stored.tensors(), exact.weight.stored.tensors(), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    assert torch.equal(spread.state_dict()["weight"], exact.state_dict()["weight"])
    assert (spread.weight.precise() != exact.weight.precise()).float().mean() > 0.7


@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
@pytest.mark.parametrize("fill", [nn.init.normal_, nn.init.eye_])
def test_weights_without_a_surplus_of_ties_stay_exact(level, fill):
    masters = []
    for spread in True, False:
        torch.manual_seed(0)
        layer = nn.Linear(256, 200)
        fill(layer.weight)
        masters.append(converted(layer, level, spread_masters=spread)[0].weight.precise())
    assert torch.equal(*masters)


def test_an_output_layer_with_flat_columns_gets_a_warning_unless_its_format_was_chosen():
    def model(offset):
        tied = nn.Sequential(nn.Embedding(300, 64), nn.Linear(64, 300, bias=False))
        tied[1].weight = tied[0].weight
        tied[0].weight.data.normal_(0, 0.1)[:, :3].normal_(offset, 1e-3)
        return tied

    assert [flat_columns(model(offset)[0].weight) for offset in (-0.3, 0)] == [3, 0]
    with pytest.warns(UserWarning, match='3 columns of the output layer 0.weight .*embedding_weight="native"'):
        converted(model(-0.3), "O4")
    with warnings.catch_warnings(action="error"):
        converted(model(0), "O4")
        converted(model(-0.3), "O4", embedding_weight="int8")
