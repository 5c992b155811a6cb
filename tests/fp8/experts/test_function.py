"""One rank's experts against a plain loop in FP64."""

import pytest
import torch
from torch import nn

from fp8.experts import routed_experts
from fp8.recipe import Recipe
from tests.fp8.experts.layers import computed, draw, plain, squared_relu, steps_for
from tests.fp8.measures import error, same

FP8 = Recipe(product="e4m3")
SCALINGS = "blockwise", "mxfp8", "tensorwise", "delayed", "guarded"


def errors(layer, *args, **options):
    actual = computed(layer, *args, **options)
    return {name: error(actual[name], expected) for name, expected in plain(layer).items()}


@pytest.mark.parametrize("activation", ["swiglu", "gelu", squared_relu])
@pytest.mark.parametrize("layout", [{}, {"padding": 24}, {"transposed": True}])
def test_fp32_equals_a_plain_loop(activation, layout):
    layer = draw(hidden=40, inner=20, top_k=3, activation=activation, biases=True)
    layer["choices"][::7, 1] = -1
    layer["choices"][::9, 0] = 4
    assert max(errors(layer, **layout).values()) < 2e-6


@pytest.mark.parametrize("recipe", [*(Recipe(product="e4m3", scaling=s) for s in SCALINGS), Recipe(product="hybrid")])
@pytest.mark.parametrize("compact", [False, True])
def test_fp8_errs_as_its_roundings_do(recipe, compact):
    found = errors(draw(tokens=300), recipe, torch.bfloat16, compact=compact)
    assert min(found.values()) > 0.03 and max(found.values()) < (0.12 if recipe.product == "hybrid" else 0.085)


@pytest.mark.parametrize("layout", [{"padding": 48}, {"transposed": True}, {}])
def test_blocks_that_span_experts_give_what_padded_ones_do(layout):
    layer = draw(hidden=80, inner=40, biases=True)
    assert max(errors(layer, FP8, **layout).values()) < 0.08
    padded, other = computed(layer, FP8, padding=48), computed(layer, FP8, **layout)
    assert max(error(other[name], padded[name]) for name in padded) < 1e-3


@pytest.mark.parametrize("recipe", [Recipe(), FP8, Recipe(product="e4m3", scaling="guarded")])
@pytest.mark.parametrize("choices", ["one expert", "none", "no tokens"])
def test_experts_without_tokens_get_zero_gradients(recipe, choices):
    layer = draw(tokens=0 if choices == "no tokens" else 140, top_k=1, biases=True)
    layer["choices"].fill_(2 if choices == "one expert" else -1)
    actual = computed(layer, recipe, compact=recipe.product != "native")
    for name, expected in plain(layer).items():
        assert error(actual[name], expected) < 0.09
        assert name not in ("w1", "w2", "b1", "b2") or not actual[name][[0, 1, 3]].any()


def test_a_token_that_is_not_finite_stays_so_and_spares_the_others():
    layer = draw()
    layer["x"][5, 3] = torch.inf
    assert computed(layer, FP8)["y"].isnan().any(1).nonzero().tolist() == [[5]]


def test_every_run_gives_the_same_bits():
    layer = draw(top_k=3, biases=True)
    assert same(*(computed(layer, FP8, torch.bfloat16) for _ in range(2)))


def saved_bytes(layer, recipe, compact):
    """Of the activations that autograd holds."""
    sizes = []
    x, w1, w2 = (nn.Parameter(layer[name].bfloat16()) for name in ("x", "w1", "w2"))

    def pack(tensor):
        sizes.append(0 if tensor is w1 or tensor is w2 else tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        routed_experts(x, layer["choices"], layer["gates"], w1, w2, steps_for(layer, recipe, compact=compact))
    return sum(sizes)


def test_what_is_saved_is_the_tokens_once_and_the_first_output():
    layer = draw(tokens=256, inner=128)
    layer["choices"] = torch.arange(512).view(256, 2) % 4
    tokens, hidden, gates, byte = 256 * 128, 512 * 256, 512 * 4, 1 + 4 / 128
    assert saved_bytes(layer, Recipe(), compact=False) == 2 * (tokens + hidden) + gates
    assert saved_bytes(layer, FP8, compact=False) == byte * tokens + 2 * hidden + gates
    assert saved_bytes(layer, FP8, compact=True) == byte * (tokens + hidden) + gates
    assert saved_bytes(layer, Recipe(), compact=True) == byte * (tokens + hidden) + gates


def test_fp4_and_shapes_that_do_not_fit_are_refused_by_name():
    layer = draw()
    with pytest.raises(ValueError, match="no FP4 GEMMs"):
        steps_for(layer, Recipe(fp4="nvfp4"))
    x, choices, gates, w1, w2 = (layer[name] for name in ("x", "choices", "gates", "w1", "w2"))
    with pytest.raises(ValueError, match="fc1's weight"):
        routed_experts(x, choices, gates, w1[:3], w2, steps_for(layer))
    with pytest.raises(ValueError, match="a gate each"):
        routed_experts(x, choices, gates[:, :1], w1, w2, steps_for(layer))
