import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight
from tests.fp8.measures import error, randn, same
from tests.fp8.models import LEVELS, Tiny, batch, build, flat, train, weights


def test_classes_names_parameters_and_their_hooks_stay():
    model, seen = Tiny(), []
    before = dict(model.named_parameters())
    model.up.weight.tag = "mine"
    model.up.weight.register_hook(lambda grad: seen.append("hook"))
    model.up.weight.register_post_accumulate_grad_hook(lambda parameter: seen.append("after"))
    converted, optimizer = build("O4", model)
    assert converted is model and type(model.up) is nn.Linear and model.head.weight is model.embedding.weight
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    model(batch(0)).backward()
    assert seen == ["hook", "after"] and model.up.weight.tag == "mine"
    assert model.up.weight.grad.accumulator is slot_of(model.up.weight).grad
    assert isinstance(optimizer, torch.optim.Optimizer)


@pytest.mark.parametrize("made_before", [False, True])
def test_groups_and_schedulers_work_as_with_pytorch(made_before):
    def run(convert):
        model = Tiny()
        groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (1, 2)]
        groups[0].update(weight_decay=0, eps=1e-3, betas=(0.9, 0.9))
        optimizer = first = torch.optim.AdamW(groups, weight_decay=0.5)

        def schedule(optimizer):  # it moves beta1 too
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 3e-3], total_steps=10)

        scheduler = schedule(optimizer) if made_before else None
        if convert:
            model, optimizer = fp8.initialize(model, optimizer, "O0")
        scheduler = scheduler or schedule(optimizer)
        for step in range(6):
            train(model, optimizer, [step])
            if convert:
                optimizer.load_state_dict(optimizer.state_dict())
            scheduler.step()
        assert optimizer.param_groups is first.param_groups
        return flat(model.parameters())

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert error(run(True), run(False)) < 1e-5


@pytest.mark.parametrize("quantize_frozen", [False, True])
def test_frozen_weights_stay_until_they_are_unfrozen(quantize_frozen):
    model = Tiny()
    model.up.requires_grad_(False)
    model, optimizer = build("O2", model, quantize_frozen=quantize_frozen)
    assert isinstance(model.up.weight, Weight) == quantize_frozen
    assert same(model.up.weight, Tiny().up.weight) != quantize_frozen
    before = weights(model.up)
    train(model, optimizer, 2)
    assert same(weights(model.up), before) and slot_of(model.up.weight) is None
    model.up.requires_grad_(True)
    model.down.requires_grad_(False)
    stopped = weights(model.down)
    train(model, optimizer, 1)
    assert same(weights(model.down), stopped)
    moved = slot_of(model.up.weight).master_values() - before["weight"]
    assert moved.abs().median() == pytest.approx(3e-3, rel=0.02), "Adam's first step moves by the rate"


def test_unused_outside_added_and_odd_parameters_are_trained_as_by_pytorch():
    def run(convert):
        model = Tiny()
        model.empty, model.scalar = nn.Parameter(torch.ones(0, 3)), nn.Parameter(torch.tensor(2.0))
        model.count = nn.Parameter(torch.tensor(1), requires_grad=False)
        model.kernel = nn.Parameter(randn(4, 3, 2, 2).to(memory_format=torch.channels_last))
        outside, added = nn.Parameter(randn(3, 5).t()), nn.Parameter(randn(7))
        optimizer = torch.optim.AdamW([*model.parameters(), outside], lr=1e-2, weight_decay=0.5)
        if convert:
            model, optimizer = fp8.initialize(model, optimizer, "O0")
        for step in range(4):
            if step == 1:
                optimizer.add_param_group({"params": [added], "lr": 0.1})
            odd = flat_with_grad(model.empty, model.scalar, model.kernel, outside, added).square().sum()
            loss = model(batch(step), extra=step == 2) + odd
            optimizer.step(loss.backward)
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        return [*model.parameters(), outside, added]

    def flat_with_grad(*tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])

    assert max(map(error, run(True), run(False))) < 1e-5


@pytest.mark.parametrize("level", ["O2", "O4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_convolutions_attention_and_sparse_embeddings_train(level, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(20, 16, padding_idx=0, sparse=True),
        nn.Conv1d(8, 8, 3, padding=1),
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
        nn.Linear(16, 20),
    )
    model, optimizer = build(level, model.to(dtype), lr=1e-2)
    tokens, losses = torch.arange(16).view(2, 8), []
    for _ in range(15):
        for _ in range(2):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.4 * losses[0]
    with torch.no_grad():
        assert (model.eval()(tokens).argmax(-1) == tokens).float().mean() > 0.8


class Checkpointed(Tiny):
    def block(self, x):
        return checkpoint(super().block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("level", "options"),
    [("O2", {}), ("O4", {}), ("O4", {"scaling": "delayed"}), ("O0", {"product": "hybrid", "scaling": "tensorwise"})],
)
def test_recomputing_changes_no_bit(reentrant, level, options):
    plain, (model, optimizer) = build(level, **options), build(level, Checkpointed(), **options)
    model.reentrant = reentrant
    assert train(model, optimizer, 3, 2) == train(*plain, 3, 2)
    assert same(optimizer.state_dict(), plain[1].state_dict())


def test_excluded_modules_keep_their_precision_and_the_description_shows_it():
    model, _ = build("O4", exclude=["up", "ex*"])
    assert [isinstance(m.weight, Weight) for m in (model.up, model.down, model.extra)] == [False, True, False]
    assert same(model.up(randn(3, 40)), Tiny().up(randn(3, 40)))
    text = fp8.describe(model)
    assert "GEMMs: the model's dtype (3 layers)" in text and "GEMMs: e4m3, blockwise; emulated" in text
    assert "weight e4m3/128x128, gradient e4m3/1x128, master the weight + int8 residual" in text
    assert "kernels: " in text


def test_without_an_optimizer_only_the_products_change():
    model, optimizer = fp8.initialize(Tiny())
    assert optimizer is None and same(weights(model), weights(Tiny()))
    assert 0.01 < error(model.up(randn(9, 40)), Tiny().up(randn(9, 40))) < 0.05
    with pytest.raises(ValueError, match="already"):
        build("O2", model)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (torch.optim.SGD, {}, "not SGD"),
        (lambda p: torch.optim.AdamW(p, amsgrad=True), {}, "amsgrad"),
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), {}, "use AdamW"),
        (torch.optim.Adam, {"opt_level": "O5"}, "unknown level"),
        (torch.optim.Adam, {"master": "fp8"}, "choose from"),
        (torch.optim.Adam, {"margin": 1}, "only with scaling 'delayed'"),
        (torch.optim.Adam, {"opt_level": "O0", "master": "none"}, "needs weight"),
        (torch.optim.Adam, {"exclude": ["nothing"]}, "matches no module"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_changes(optimizer, options, message):
    model = Tiny()
    with pytest.raises(ValueError, match=message):
        fp8.initialize(model, optimizer(model.parameters()), **options)
    assert same(weights(model), weights(Tiny()))


def test_unsuitable_models_are_refused():
    for model, message in ((Tiny().double(), "float64"), (Tiny().to("meta"), "materialised"), (build("O0")[0], "alre")):
        with pytest.raises(ValueError, match=message):
            build("O2", model)


def test_a_weight_in_use_is_refused_and_a_second_try_works():
    model = Tiny()
    view = model.down.weight[0]
    with pytest.raises(RuntimeError, match=r"down\.weight is still in use"):
        build("O2", model)
    del view
    loss = model(batch(0))
    loss.backward()
    grad = model.down.weight.grad.clone()
    model, optimizer = build("O2", model)
    assert same(model.down.weight.grad, grad)
    model.zero_grad()
    assert train(model, optimizer, 2) == train(*build("O2"), 2)


@pytest.mark.parametrize("level", LEVELS)
def test_a_dropped_model_is_freed(level):
    model, optimizer = build(level)
    train(model, optimizer, 1)
    model(batch(0)).backward()
    model(batch(0)), model.state_dict()
    slots = optimizer.slots
    held = list(map(weakref.ref, (model, optimizer, *slots, *(slot.grad.wire.buffer for slot in slots))))
    del model, optimizer, slots
    gc.collect()
    assert not any(reference() is not None for reference in held)
