import pickle

import pytest
import torch

import fp8
from fp8.parameter.tensors import Weight
from tests.fp8.measures import same
from tests.fp8.models import LEVELS, Tiny, batch, build, train


@pytest.mark.parametrize("level", LEVELS)
def test_a_reverted_model_is_an_ordinary_one_with_the_masters_values(level):
    model, optimizer = build(level)
    train(model, optimizer, 2)
    ordinary = Tiny()
    ordinary.load_state_dict(model.state_dict())
    assert fp8.revert(model) is model and model.head.weight is model.embedding.weight
    assert b"fp8." not in pickle.dumps(model).replace(b"tests.fp8.", b"")
    assert same(model(batch(0)), ordinary(batch(0)))
    with pytest.raises(RuntimeError, match="has left FP8"):
        optimizer.step()
    assert same(*(train(*build("O2", each.bfloat16()), 2) for each in (model, ordinary)))


def test_quantize_frozen_says_when_nothing_is_frozen():
    with pytest.warns(UserWarning, match="no frozen weight"):
        model, _ = fp8.initialize(Tiny(), quantize_frozen=True)
    assert not any(isinstance(p, Weight) for p in model.parameters())
    model, _ = fp8.initialize(Tiny().requires_grad_(False), quantize_frozen=True)
    assert isinstance(model.up.weight, Weight)
    assert type(fp8.revert(model).up.weight) is torch.nn.Parameter and not model.up.weight.requires_grad
