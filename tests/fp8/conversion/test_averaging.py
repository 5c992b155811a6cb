"""Many small writes, each far below FP8's last place, must add up as they do in PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from fp8.parameter.state import slot_of
from tests.fp8.measures import error, randn, same
from tests.fp8.models import build

DECAY, UPDATES = 0.995, 40


def layer(level, seed=0, **options):
    torch.manual_seed(seed)
    return build(level, nn.Linear(64, 48, bias=False), **options)


def through_loading(average, model):
    mixed = torch.lerp(average.state_dict()["weight"], model.state_dict()["weight"], 1 - DECAY)
    average.load_state_dict({"weight": mixed})


def through_entries(average, model):
    for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        mean.copy_(DECAY * mean + (1 - DECAY) * value)


FORMS = {
    "lerp_": lambda a, m: a.weight.lerp_(m.weight, 1 - DECAY),
    "mul_ and add_": lambda a, m: a.weight.data.mul_(DECAY).add_(m.weight.data, alpha=1 - DECAY),
    "foreach": lambda a, m: torch._foreach_lerp_([a.weight], [m.weight], 1 - DECAY),
    "data": lambda a, m: setattr(a.weight, "data", DECAY * a.weight.data + (1 - DECAY) * m.weight.data),
    "loading": through_loading,
    "entries": through_entries,
}


@pytest.mark.parametrize("update", FORMS.values(), ids=FORMS)
@torch.no_grad()
def test_a_moving_average_in_a_copy_does_not_stall(update):
    def moved(level):
        average, (model, _) = copy.deepcopy(layer(level)[0]), layer(level, seed=1)
        start = average.state_dict()["weight"].clone()
        for _ in range(UPDATES):
            update(average, model)
        average = pickle.loads(pickle.dumps(average))
        return average.state_dict()["weight"] - start, average(randn(5, 64))

    assert max(map(error, moved("O4"), moved(None))) < 0.06


@pytest.mark.parametrize("options", [{}, {"avg_fn": swa_utils.get_ema_avg_fn(DECAY)}])
def test_averaged_models_follow_training(options):
    def run(level):
        model, optimizer = layer(level)
        average = swa_utils.AveragedModel(model, **options)
        for _ in range(UPDATES):
            average.update_parameters(model)
            model.weight.grad = randn(48, 64).sign()
            optimizer.step()
        return average.module.state_dict()["weight"] - layer(level)[0].state_dict()["weight"]

    assert error(run("O2"), run(None)) < 0.06


EDITS = {
    "in place": lambda w: w.data.mul_(0.999),
    "out of place": lambda w: setattr(w, "data", 0.999 * w.data),
    "a mask": lambda w: setattr(w, "data", w.data * (randn(48, 64) > 1)),
    "a clamp": lambda w: w.data.copy_(w.data.clamp(-0.125, 0.0625)),
}


@pytest.mark.parametrize("level", ["O2", "O4"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_after_each_step_keeps_what_the_master_has_learnt(level, edit):
    def moved(level):
        model, optimizer = layer(level, lr=1e-4)
        edit(model.weight)
        start = model.state_dict()["weight"].clone()
        for _ in range(20):
            model.weight.grad = torch.ones(48, 64)
            optimizer.step()
            edit(model.weight)
        return model.state_dict()["weight"] - start

    assert error(moved(level), moved(None)) < 0.15


def test_values_near_the_master_are_taken_as_they_are():
    model, _ = layer("O1")
    values = model.state_dict()["weight"] * 1.001
    model.weight.data.copy_(values)
    assert same(model.state_dict()["weight"], values)


def test_a_master_is_set_aside_only_for_a_copy_and_only_until_the_next_step():
    model, optimizer = layer("O2")
    model.weight.data = randn(48, 64)
    assert not optimizer.waiting_masters
    backup, master = model.weight.data, slot_of(model.weight).master_values()
    model.weight.data = torch.zeros(48, 64)
    assert optimizer.waiting_masters
    optimizer.step()
    assert not optimizer.waiting_masters
    model.weight.data = backup
    assert 0.01 < error(slot_of(model.weight).master_values(), master) < 0.04


def test_two_trained_weights_cannot_be_tied_through_their_data():
    model, _ = build("O2", nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    with pytest.raises(RuntimeError, match="tie the parameters themselves"):
        model[0].weight.data = model[1].weight.data
