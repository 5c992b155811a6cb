import collections

import pytest
import torch
from torch import nn

import fp8
from fp8.kernels import backends
from fp8.optimizer.updates import AdamWRule
from tests.fp8.measures import same
from tests.fp8.models import LEVELS, Tiny, batch, build, train


def slot_by_slot(updater, groups, factors):
    for step, slots in groups:
        for slot in slots:
            slot.update(step, factors[slot.optimizer.slots.index(slot)])


def eventful_run(level, options):
    """Two groups, a skipped step, a parameter without a gradient, new betas and a weight that moves in memory."""
    model = Tiny().bfloat16()
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": vectors, "lr": 0.02, "weight_decay": 0}, {"params": matrices}])
    model, optimizer = fp8.initialize(model, optimizer, level, **options)
    for step in range(6):
        (model(batch(step), extra=step != 1) * (torch.nan if step == 2 else 1)).backward()
        if step == 4:
            optimizer.param_groups[1]["betas"] = 0.5, 0.9
        if step == 5:
            model.up.bias.data = model.up.bias.data.clone()
        optimizer.step(max_norm=0.5)
        optimizer.zero_grad()
    return dict(model.state_dict()), optimizer.state_dict()


@pytest.mark.parametrize(
    ("level", "options"),
    [*((level, {}) for level in LEVELS), ("O2", {"scaling": "tensorwise"}), ("O4", {"scaling": "delayed"})],
)
def test_updating_all_slots_at_once_changes_no_bit(level, options, monkeypatch):
    together = eventful_run(level, options)
    monkeypatch.setattr(AdamWRule, "update", slot_by_slot)
    assert same(together, eventful_run(level, options))


@pytest.mark.filterwarnings("ignore:more than 2 micro-batches")
def test_a_sum_that_widens_is_followed_to_its_new_memory(monkeypatch):
    monkeypatch.setattr("fp8.parameter.state.ONE_BYTE_MICRO_BATCHES", 2)

    def run():
        model, optimizer = build("O2")
        train(model, optimizer, 1), train(model, optimizer, 1, micro_batches=3)
        return optimizer.state_dict(), optimizer.grad_norm

    together = run()
    monkeypatch.setattr(AdamWRule, "update", slot_by_slot)
    monkeypatch.setattr(
        "fp8.optimizer.clipping.Gradients._sums", property(lambda _: [], lambda *_: None), raising=False
    )
    assert same(together, run())


def test_a_parameter_listed_twice_is_updated_once():
    results = []
    for repeats in (1, 2):
        model, optimizer = build("O2")
        optimizer.param_groups[0]["params"] *= repeats
        results.append(train(model, optimizer, 3))
    assert results[0] == results[1]


@pytest.mark.parametrize("scaling", ["blockwise", "tensorwise", "delayed"])
def test_the_launches_of_clipping_and_stepping_do_not_grow_with_the_parameters(scaling, monkeypatch):
    native = backends.backend_for(torch.device("cpu"))
    if native.launch is None:
        pytest.skip(native.description)

    def work(layers):
        model, optimizer = build("O2", nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))), scaling=scaling)
        for _ in range(2):
            model(torch.ones(2, 8)).sum().backward()
            counts = collections.Counter()
            counting = backends.Backend(
                "", lambda name, *fields, c=counts: (c.update([name]), native.launch(name, *fields))
            )
            with monkeypatch.context() as patch, torch.autograd.profiler.profile() as profile:
                patch.setattr(backends, "backend_for", lambda device, backend=counting: backend)
                fp8.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        return counts + collections.Counter(event.name for event in profile.function_events)

    few = work(2)
    assert few["adamw_many"] and few["row_squares_many"] and few["multiply_many"] and few["aten::sqrt"]
    assert work(9) == few
