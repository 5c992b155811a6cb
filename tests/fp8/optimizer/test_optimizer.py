import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn

import fp8
from fp8.parameter.moments import second_moment
from fp8.parameter.state import slot_of
from fp8.recipe import ONE_BYTE_MICRO_BATCHES
from tests.fp8.measures import error, randn, same
from tests.fp8.models import LEVELS, Tiny, batch, build, flat, train, weights

VARIANTS = [(level, {}) for level in LEVELS] + [
    ("O4", {"master": "none"}),
    ("O4", {"scaling": "tensorwise"}),
    ("O2", {"scaling": "delayed", "product": "hybrid"}),
    ("O0", {"product": "e4m3", "exp_avg": "bf16", "exp_avg_sq": "bf16"}),
]
DTYPES = [torch.float32, torch.bfloat16]


def masters(optimizer):
    return flat(slot.master_values() for slot in optimizer.slots)


def saved(model, optimizer):
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def load(model, optimizer, state, optimizer_first):
    for target, part in list(zip((model, optimizer), state, strict=True))[:: -1 if optimizer_first else 1]:
        target.load_state_dict(part)
    return model, optimizer


def lone_weight(level, adam, **options):
    layer = nn.Linear(256, 32, bias=False)
    layer.weight.data = randn(32, 256) * 0.02
    layer, optimizer = fp8.initialize(layer, torch.optim.AdamW(layer.parameters(), **adam), level, **options)

    def step(grad):
        layer.weight.grad = grad.expand(32, 256).clone()
        optimizer.step()

    return slot_of(layer.weight), step


def test_o0_in_fp32_is_pytorchs_adamw(device):
    reference, model = build(None, Tiny().to(device)), build("O0", Tiny().to(device))
    assert train(*model, 20, 2) == pytest.approx(train(*reference, 20, 2), rel=1e-5)
    assert error(flat(model[0].parameters()), flat(reference[0].parameters())) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_level_follows_pytorchs_loss(device, dtype):
    expected = train(*build(None, lr=1e-2), 20)
    assert expected[-1] < 0.5 * expected[0]
    for level, options in VARIANTS:
        losses = train(*build(level, Tiny().to(device, dtype), lr=1e-2, **options), 20)
        assert sum(losses[-5:]) == pytest.approx(sum(expected[-5:]), rel=0.05), (level, options)


@pytest.mark.parametrize(("level", "options"), VARIANTS, ids=str)
def test_a_resumed_run_is_bit_identical_in_either_load_order(level, options):
    for dtype in DTYPES:
        run = build(level, Tiny().to(dtype), seed=5, **options)
        train(*run, 2, 2)
        state = saved(*run)
        losses = train(*run, range(2, 4), 2)
        for optimizer_first in (False, True):
            resumed = load(*build(level, Tiny(seed=1).to(dtype), lr=1, **options), state, optimizer_first)
            assert train(*resumed, range(2, 4), 2) == losses
            assert same(saved(*resumed), saved(*run))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_state_loads_across_levels_with_its_masters_in_either_order(dtype):
    for source in ("O0", "O2", "O4"):
        run = build(source, Tiny().to(dtype))
        train(*run, 3)
        state, slot = saved(*run), slot_of(run[0].up.weight)
        for target, optimizer_first in itertools.product(("O0", "O1", "O2", "O4"), (False, True)):
            model, optimizer = load(*build(target, Tiny(seed=1).to(dtype)), state, optimizer_first)
            loaded = slot_of(model.up.weight)
            assert error(loaded.master_values(), slot.master_values()) < 1e-3, "BF16 would give 1.6e-3"
            assert error(masters(optimizer), masters(run[1])) < 1e-3
            assert error(loaded.exp_avg.dequantize(), slot.exp_avg.dequantize()) < 0.04
            assert error(second_moment(loaded.exp_avg_sq), second_moment(slot.exp_avg_sq)) < 0.08
            assert (optimizer.steps == 3).all()


def test_a_stock_optimizer_hands_over_in_mid_run():
    reference, (model, stock) = build(None), build(None)
    train(*reference, 3), train(model, stock, 3)
    loaded = load(*build("O0", Tiny(seed=1)), saved(model, stock), False)
    expected = train(*reference, range(3, 7))
    assert train(*loaded, range(3, 7)) == pytest.approx(expected, rel=1e-5)
    assert train(*fp8.initialize(model, stock, "O0"), range(3, 7)) == pytest.approx(expected, rel=1e-5)


def test_a_state_from_before_the_first_step_starts_the_run_again():
    run = build("O2", scaling="delayed")
    state = saved(*run)
    first = train(*run, 3)
    assert train(*load(*run, state, False), 3) == first


def test_a_write_to_a_plain_weight_survives_saving():
    model, optimizer = build("O2", Tiny().bfloat16())
    model.embedding.weight.data[3] = 0.5
    model, optimizer = load(*build("O2", Tiny().bfloat16()), saved(model, optimizer), False)
    assert (model.embedding.weight[3] == 0.5).all()


def test_the_state_of_a_parameter_that_is_frozen_for_now_is_kept():
    run = build("O0")
    train(*run, 2)
    model = Tiny()
    model.up.requires_grad_(False)
    resumed = load(*build("O0", model), saved(*run), False)
    model.up.requires_grad_(True)
    assert train(*resumed, range(2, 5)) == train(*run, range(2, 5))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state["fp8"].update(version=99), "format 99"),
        (lambda state: (state.pop("fp8"), state["param_groups"][0].pop("fp8")), "lost its 'fp8' entry"),
        (lambda state: state["param_groups"][0]["params"].pop(), "sizes"),
        (lambda state: state["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda state: state["state"].update({7: state["state"][3]}), "extra.weight"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(spoil, message):
    model, optimizer = build("O2")
    state = pickle.loads(pickle.dumps(optimizer.state_dict()))
    train(model, optimizer, 1)
    before = saved(model, optimizer)
    spoil(state)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert same(before, saved(model, optimizer))


def test_scaled_state_cannot_be_misread_by_a_stock_optimizer_nor_dropped_by_a_copy():
    run = build("O2")
    train(*run, 1)
    with pytest.raises(KeyError, match="exp_avg"):
        train(*load(*build(None), saved(*run), False), 1)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(run[1])


@pytest.mark.parametrize(("level", "options"), VARIANTS, ids=str)
def test_a_step_with_a_fault_changes_nothing(device, level, options):
    model, optimizer = build(level, Tiny().to(device), **options)
    train(model, optimizer, 1)
    before = copy.deepcopy((weights(model), optimizer.state_dict()["state"], optimizer.scaling_state()))
    for fault in (torch.nan, torch.inf):
        (model(batch(0).to(device)) * fault).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert optimizer.skipped_steps == 2
    assert same(before, (weights(model), optimizer.state_dict()["state"], optimizer.scaling_state()))
    train(model, optimizer, 1)
    assert optimizer.applied


@pytest.mark.parametrize("how", ["step", "fp8", "stock", "foreach"])
def test_adam_consumes_a_gradient_clipped_to_the_norm_asked_for(how):
    model, optimizer = build("O1")
    model(batch(0)).backward()
    factor = 200 / flat(p.grad for p in model.parameters()).norm()
    for parameter in model.parameters():
        parameter.grad.mul_(factor)
    if how == "step":
        optimizer.step(max_norm=1.0)
        norm = optimizer.grad_norm
    else:
        clip = fp8.clip_grad_norm_ if how == "fp8" else torch.nn.utils.clip_grad_norm_
        norm = clip(model.parameters(), 1.0, **({"foreach": True} if how == "foreach" else {}))
        optimizer.step()
    assert norm == pytest.approx(200, rel=1e-4)
    assert flat(slot.exp_avg.dequantize() for slot in optimizer.slots).norm() / 0.1 == pytest.approx(1, rel=1e-4)


def test_clipping_takes_other_norms_and_reports_faults():
    model, _ = build("O2")
    assert fp8.clip_grad_norm_(model.parameters(), 1.0) == 0
    model(batch(0)).backward()
    fp8.clip_grad_norm_(model.parameters(), 1e-3, torch.inf)
    assert flat(p.grad for p in model.parameters()).abs().max() == pytest.approx(1e-3, rel=1e-2)
    model.up.weight.grad.mul_(torch.inf)
    with pytest.raises(RuntimeError, match="not finite"):
        fp8.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


def test_a_grad_scaler_unscales_and_backs_off():
    run, (model, optimizer) = build("O2"), build("O2")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, factor in ((0, 1), (1, torch.inf), (1, 1)):
        scaler.scale(model(batch(step, 0, 0)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    train(*run, 2)
    assert scaler.get_scale() == 512
    assert error(masters(optimizer), masters(run[1])) < 1e-6


def test_long_sums_move_to_bf16_and_say_so():
    model, optimizer = build("O2", nn.Linear(128, 4))
    for _ in range(ONE_BYTE_MICRO_BATCHES):
        model(randn(1, 128)).sum().backward()
    assert "gradient e4m3" in fp8.describe(model)
    before = model.weight.grad.clone()
    with pytest.warns(UserWarning, match="accumulate in BF16"):
        model(ONE_BYTE_MICRO_BATCHES * randn(1, 128)).sum().backward()
    assert error(model.weight.grad - before, ONE_BYTE_MICRO_BATCHES * randn(1, 128).expand(4, -1)) < 0.05
    resumed, _ = load(*build("O2", nn.Linear(128, 4)), saved(model, optimizer), False)
    assert "gradient bf16" in fp8.describe(model) and fp8.describe(resumed) == fp8.describe(model)


def test_a_bf16_sum_keeps_growing_past_its_last_place():
    model, _ = build("O2", nn.Linear(128, 4), grad="bf16")
    model(torch.ones(1, 128)).sum().backward()
    for _ in range(1023):
        model.weight.grad.add_(torch.ones(4, 128))
    assert model.weight.grad.mean().item() == pytest.approx(1024, rel=0.02)


@pytest.mark.parametrize("level", ["O2", "O4"])
def test_low_precision_moments_track_slow_averages(level):
    """At 0.999 a step moves a moment by far less than its last place, so rounding to nearest would freeze it."""
    slot, step = lone_weight(level, {"betas": (0.999, 0.999)}, grad="fp32")
    slot.assign_moments(torch.ones(32, 256), torch.ones(32, 256))
    for _ in range(500):
        step(torch.tensor([0.25, 2.0]).repeat(128))
    for column, grad in enumerate((0.25, 2.0)):
        kept = 0.999**500
        assert slot.exp_avg.dequantize()[:, column::2].mean() == pytest.approx(kept + (1 - kept) * grad, rel=0.03)
        assert second_moment(slot.exp_avg_sq)[:, column::2].mean() == pytest.approx(kept + (1 - kept) * grad**2, 0.05)


@pytest.mark.parametrize("level", ["O2", "O4"])
def test_v_is_never_zero_under_a_nonzero_m(level):
    slot, step = lone_weight(level, {"lr": 1e-3, "weight_decay": 0, "eps": 1e-30}, grad="fp32")
    grad = 10 ** -torch.linspace(0, 9, 128).repeat(2)
    for _ in range(10):
        before = slot.master_values()
        step(grad)
        assert second_moment(slot.exp_avg_sq).all()
        assert (slot.master_values() - before).abs().max() < 1e-2
    slot.assign_moments(grad.expand(32, -1), grad.square().expand(32, -1))
    assert second_moment(slot.exp_avg_sq).all()


@pytest.mark.parametrize(
    ("level", "master", "noise"), [("O2", "fp16", 0.3), ("O4", "residual", 0.3), ("O4", "none", 4)]
)
def test_updates_far_below_the_weights_last_place_add_up(level, master, noise):
    slot, step = lone_weight(level, {"lr": 1e-6, "weight_decay": 0}, master=master)
    before = slot.master_values()
    for _ in range(200):
        step(torch.ones(()))
    moved = (before - slot.master_values()) / 200e-6
    assert moved.mean() == pytest.approx(1, rel=0.1)
    assert moved.std() < noise


@pytest.mark.parametrize(
    ("level", "options", "limit"), [("O0", {}, 18), ("O2", {}, 7.2), ("O4", {}, 5.2), ("O4", {"master": "none"}, 4.2)]
)
def test_the_ledger_counts_every_byte_and_frozen_weights_own_none(level, options, limit):
    model = nn.Sequential(nn.Linear(1024, 128, bias=False), nn.Linear(128, 128).requires_grad_(False)).bfloat16()
    model, optimizer = build(level, model, **options)
    (slot,) = optimizer.slots
    parts = [part for part in (slot.weight, slot.master, slot.grad.matrix, slot.exp_avg, slot.exp_avg_sq) if part]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for p in parts for t in p.tensors()}
    assert sum(optimizer.memory().values()) == sum(storages.values()) == pytest.approx(limit * 1024 * 128, rel=0.04)
    assert sum(storages.values()) <= limit * 1024 * 128


def test_hooks_from_before_the_conversion_run_and_can_be_removed():
    model, stock = build(None)
    calls = []
    kinds = [f"{event}_{when}" for event in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
    handles = [getattr(stock, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind)) for kind in kinds]
    stock.register_state_dict_post_hook(lambda _, state: {**state, "mine": 1})
    stock.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["mine"]))
    model, optimizer = fp8.initialize(model, stock)
    for expected in ([*kinds[:5], 1, kinds[5]], [1]):
        train(model, optimizer, 1)
        optimizer.load_state_dict(optimizer.state_dict())
        assert calls == expected
        calls.clear()
        for handle in handles:
            handle.remove()
    for use in (stock.step, stock.state_dict):
        with pytest.raises(RuntimeError, match="has been replaced"):
            use()


def test_the_state_reads_and_resets_as_pytorchs_does():
    def run(level):
        model, optimizer = build(level)
        state, seen = optimizer.state, [len(optimizer.state)]
        train(model, optimizer, 2)
        held = state[model.up.weight]["exp_avg"]
        state[model.down.weight] = state.pop(model.down.weight)
        state[model.norm.weight]["mine"] = torch.ones(2)
        state[model.extra.weight]["exp_avg"].zero_()
        del state[model.up.bias]
        seen += [len(state), model.up.bias in state, state.get(model.up.bias), list(state[model.norm.weight])]
        train(model, optimizer, range(2, 3))
        tensors = [held.clone()]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        tensors += [value.clone() for p in model.parameters() for value in optimizer.state[p].values()]
        optimizer.state.clear()
        train(model, optimizer, range(3, 4))
        return seen, [*tensors, *model.parameters()]

    (seen, tensors), (expected_seen, expected) = run("O0"), run(None)
    assert seen == expected_seen and len(tensors) == len(expected) and max(map(error, tensors, expected)) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("level", ["O0", "O2", "O4"])
def test_loading_the_optimizer_changes_no_weight(level, dtype):
    model, optimizer = build(level, Tiny().to(dtype))
    train(model, optimizer, 1)
    weights, state = saved(model, optimizer)
    model.load_state_dict({name: 1.03 * value for name, value in weights.items()})
    before = saved(model, optimizer)[0]
    optimizer.load_state_dict(state)
    assert same(saved(model, optimizer)[0], before)
    assert error(masters(optimizer), flat(before[name] for name, _ in model.named_parameters())) < 4e-3
