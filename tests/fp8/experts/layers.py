"""A layer of experts as random tensors, computed by the library and by a plain loop over tokens' choices."""

import torch
import torch.nn.functional as F

from fp8.experts import ExpertLinear, ExpertSteps, routed_experts
from fp8.linear.gemms import product_for
from fp8.recipe import Recipe
from tests.fp8.measures import randn


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def squared_relu(x):
    return F.relu(x, inplace=True).square()


FUNCTIONS = {"swiglu": swiglu, "gelu": F.gelu, squared_relu: squared_relu}
NAMES = "x", "gates", "w1", "w2", "b1", "b2"


def draw(tokens=150, hidden=128, inner=64, experts=4, top_k=2, activation="swiglu", biases=False, seed=0):
    outputs = 2 * inner if activation == "swiglu" else inner
    gates, choices = randn(tokens, experts, seed=seed + 1).softmax(1).topk(top_k)
    layer = {"x": randn(tokens, hidden, seed=seed + 2), "gates": gates, "choices": choices, "activation": activation}
    layer |= {"w1": randn(experts, outputs, hidden, seed=3) / hidden**0.5}
    layer |= {"w2": randn(experts, hidden, inner, seed=4) / inner**0.5, "dy": randn(tokens, hidden, seed=seed + 5)}
    return layer | ({"b1": randn(experts, outputs, seed=6), "b2": randn(experts, hidden, seed=7)} if biases else {})


def _leaves(layer, dtype, device="cpu"):
    kinds = {name: torch.float32 if name == "gates" and dtype.itemsize < 4 else dtype for name in NAMES}
    return {name: layer[name].to(device, kinds[name], copy=True).requires_grad_() for name in NAMES if name in layer}


def plain(layer):
    """Y and every gradient, in FP64."""
    own = _leaves(layer, torch.float64)
    y = 0 * own["x"]
    for expert in range(len(own["w1"])):
        b1, b2 = (own[name][expert] if name in own else None for name in ("b1", "b2"))
        hidden = FUNCTIONS[layer["activation"]](F.linear(own["x"], own["w1"][expert], b1))
        gate = (own["gates"] * (layer["choices"] == expert)).sum(1, keepdim=True)
        y = y + gate * F.linear(hidden, own["w2"][expert], b2)
    y.backward(layer["dy"].double())
    return {"y": y.detach()} | {name: leaf.grad for name, leaf in own.items()}


def steps_for(layer, recipe=None, device="cpu", transposed=False, **options):
    products = (product_for(recipe or Recipe(), torch.device(device)) for _ in range(2))
    fc1, fc2 = (
        ExpertLinear(product, layer[name].shape[1], transposed=transposed)
        for product, name in zip(products, ("w1", "w2"), strict=True)
    )
    return ExpertSteps(len(layer["w1"]), fc1, fc2, layer["activation"], **options)


def computed(layer, recipe=None, dtype=torch.float32, device="cpu", transposed=False, padding=0, **options):
    """The same from the library. Its weights are matrices, with `padding` more rows an expert, or `transposed`."""
    own = _leaves(layer, dtype, device)
    weights = [
        own[name].mT.contiguous() if transposed else F.pad(own[name], (0, 0, 0, padding)).flatten(0, 1)
        for name in ("w1", "w2")
    ]
    steps = steps_for(layer, recipe, device, transposed, **options)
    choices = layer["choices"].to(device)
    y = routed_experts(own["x"], choices, own["gates"], *weights, steps, own.get("b1"), own.get("b2"))
    y.backward(layer["dy"].to(device, dtype))
    return {"y": y.detach()} | {name: leaf.grad for name, leaf in own.items()}
