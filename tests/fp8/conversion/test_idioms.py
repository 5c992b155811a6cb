"""Random sequences of PyTorch's idioms, applied to a converted model and to a plain one."""

import copy
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.fp8.idioms import IDIOMS, NEUTRAL, REFUSABLE, Run, train
from tests.fp8.measures import error, same

SETTINGS = [
    ("O0", {}),
    ("O0", {"product": "e4m3", "dtype": torch.bfloat16}),
    ("O1", {"scaling": "tensorwise"}),
    ("O2", {}),
    ("O2", {"scaling": "guarded", "cache_transpose": True, "dtype": torch.bfloat16}),
    ("O3", {"scaling": "mxfp8"}),
    ("O4", {}),
    ("O4", {"scaling": "tensorwise", "product": "hybrid", "dtype": torch.bfloat16}),
    ("O4", {"master": "none"}),
]


def bits(run):
    """Weights, masters and moments."""
    state = {index: dict(entry) for index, entry in run.optimizer.state_dict()["state"].items()}
    return copy.deepcopy(([slot.weight.dequantize() for slot in run.optimizer.slots], state))


def values(run):
    """Read without `state_dict`, which the library takes as a sign that a copy may be written back."""
    slots = getattr(run.optimizer, "slots", None)
    now = [slot.master_values().view(slot.parameter.shape) for slot in slots] if slots else run.parameters
    return [each.detach().clone() for each in now]


def steps(run):
    return [float(run.optimizer.state[p].get("step", 0)) for p in run.parameters]


def check_sequence(level, options, seed):
    ours, plain = Run(level, **options), Run(None, options.get("dtype", torch.float32))
    exact = (level, options) == ("O0", {})
    chance, history = random.Random(seed), []
    for idiom in [train, *chance.sample(IDIOMS, len(IDIOMS)), *chance.choices(IDIOMS, k=2), train]:
        history.append(idiom.__name__)
        for p, value in zip(plain.parameters, values(ours), strict=True):  # so that roundings do not add up
            p.data = value.to(p.dtype)
        plain.average.load_state_dict(ours.average.state_dict())
        before = bits(ours)
        try:
            seen = idiom(ours)
        except RuntimeError:
            assert idiom in REFUSABLE and same(bits(ours), before), history
            assert list(ours.model.state_dict()) == list(ours.average.state_dict()), history
            continue
        expected = idiom(plain)
        for pair in zip(tree_leaves(seen), tree_leaves(expected), strict=True):
            if pair[1] is not None:
                assert error(*map(torch.as_tensor, pair)) < (1e-4 if exact else 0.2), history
        assert max(map(error, values(ours), values(plain))) < (1e-4 if exact else 0.06), history
        assert steps(ours) == steps(plain), history
        assert idiom not in NEUTRAL or same(bits(ours), before), history


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_idioms_give_pytorchs_result_or_an_error_and_no_change(seed):
    check_sequence(*SETTINGS[seed], seed)
