import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fp8
from fp8.optimizer import muon, whole_matrices
from fp8.optimizer.newton_schulz import NewtonSchulz, coefficients
from fp8.parameter.state import slot_of
from tests import workers
from tests.device_model import HostWaits
from tests.fp8.measures import error, randn
from tests.fp8.models import LEVELS, Tiny, batch, train

FORMAT_3 = Path(__file__).with_name("format_3.pt")


def stock(model, **settings):
    matrices = [model.up.weight, model.down.weight, model.extra.weight]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, **{"lr": 0.02, **settings}), torch.optim.AdamW(rest, lr=3e-3)]


def build(level, dtype=torch.float32, **options):
    model = Tiny().to(dtype)
    return fp8.initialize(model, stock(model), level, **options)


def masters(model):
    return {name: slot_of(p).master_values() for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.5, "lr": 3e-3},
        {"ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5)},
    ],
)
def test_in_fp32_it_is_pytorchs_muon_to_the_precision_of_the_bf16_iteration(settings):
    """Both get the same gradients. Two BF16 iterations that round differently end about 2% apart."""
    theirs, ours = Tiny(), Tiny()
    their_muon, _ = stock(theirs, **settings)
    _, optimizer = fp8.initialize(ours, stock(ours, **settings), "O0")
    for step in range(4):
        pairs = [(getattr(theirs, name).weight, getattr(ours, name).weight) for name in ("up", "down", "extra")]
        before = [(a.detach().clone(), b.detach().clone()) for a, b in pairs]
        for a, b in pairs:
            a.grad = randn(*a.shape, seed=step)
            b.grad = a.grad.clone()
        their_muon.step(), optimizer.step(), optimizer.zero_grad()
        for (a, b), (old_a, old_b) in zip(pairs, before, strict=True):
            assert error(b.detach() - old_b, a.detach() - old_a) < 0.04
            momentum = optimizer.state[b]["momentum_buffer"].clone()
            torch.testing.assert_close(momentum, their_muon.state[a]["momentum_buffer"], rtol=1e-6, atol=1e-8)
    assert optimizer.state[ours.up.weight]["step"] == 4


@pytest.mark.parametrize("kind", ["simple", "quintic", "polar_express", "deepseekv4"])
@pytest.mark.parametrize("shape", [(24, 70), (70, 24)])
def test_the_iteration_applies_its_polynomials_to_the_singular_values(kind, shape):
    matrix, triples = randn(*shape), coefficients(kind, 10)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    result = NewtonSchulz(triples, "unit_rms_norm", 0.5, torch.float32)(matrix[None].clone())[0]
    assert error(result, (left * values @ right).float() * 0.5 * (shape[0] / shape[1]) ** 0.5) < 2e-3
    assert 0.6 < values.min() <= values.max() < 1.25


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_learns_and_resumes_bit_for_bit(level):
    model, optimizer = build(level, torch.bfloat16)
    first = train(model, optimizer, 6)
    torch.save((model.state_dict(), optimizer.state_dict()), saved := io.BytesIO())
    rest = train(model, optimizer, range(6, 24))
    assert rest[-1] < 0.7 * first[0]
    expected = {"O0": torch.float32, "O1": torch.float32}.get(level, torch.int8)
    assert [part.data.dtype for part in slot_of(model.up.weight).moments.values()] == [expected]

    again, resumed = build(level, torch.bfloat16)
    weights, state = torch.load(io.BytesIO(saved.getvalue()))
    again.load_state_dict(weights), resumed.load_state_dict(state)
    assert train(again, resumed, range(6, 24)) == rest


def test_at_o4_a_matrix_takes_four_bytes_and_its_scales():
    layer = torch.nn.Linear(1024, 1024, bias=False, dtype=torch.bfloat16)
    _, optimizer = fp8.initialize(layer, torch.optim.Muon(layer.parameters()), "O4")
    assert 4 < sum(optimizer.memory().values()) / 1024**2 < 4.1
    assert "betas" not in optimizer.defaults  # or OneCycleLR would cycle those, and not the momentum


@pytest.mark.parametrize("options", [{}, {"scaling": "tensorwise"}, {"master": "none"}, {"momentum": "fp32"}])
def test_a_step_with_a_nan_changes_nothing_and_stripes_change_nothing(options, monkeypatch):
    def trained():
        model, optimizer = build("O4", **options)
        train(model, optimizer, 2)
        return model, optimizer

    whole, _ = trained()
    monkeypatch.setattr(muon, "_STRIPE_ELEMENTS", 1)
    model, optimizer = trained()
    torch.testing.assert_close(masters(model), masters(whole), rtol=0, atol=0)
    before = optimizer.state[model.up.weight].copy()
    (model(batch(0)) * torch.nan).backward()
    optimizer.step()
    torch.testing.assert_close(masters(model), masters(whole), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state[model.up.weight].copy(), before, rtol=0, atol=0)


@pytest.mark.parametrize("fmt", ["int8", "e4m3", "bf16"])
def test_rounded_momentum_follows_a_weak_signal_in_noise_and_decays_without_one(fmt):
    layer = torch.nn.Linear(128, 64, bias=False)
    _, optimizer = fp8.initialize(layer, torch.optim.Muon(layer.parameters(), ns_steps=1), "O0", momentum=fmt)
    exact = torch.zeros(64, 128)
    for step in range(60):
        layer.weight.grad = gradient = (randn(64, 128, seed=step) + 0.01) * (step < 30)
        exact.lerp_(gradient, 0.05)
        optimizer.step(), optimizer.zero_grad()
    momentum = optimizer.state[layer.weight]["momentum_buffer"].clone()
    assert error(momentum, exact) < (0.03 if fmt == "int8" else 0.3)
    assert momentum.mean().item() == pytest.approx(exact.mean().item(), rel=0.15)


def test_state_and_schedulers_come_over_from_pytorchs_optimizers():
    model = Tiny()
    optimizers = stock(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.0)
    model(batch(0)).backward()
    for each in optimizers:
        each.step(), each.zero_grad()
    saved = copy.deepcopy(optimizers[0].state_dict())
    _, optimizer = fp8.initialize(model, optimizers, "O0")
    assert torch.equal(optimizer.state[model.up.weight]["momentum_buffer"], saved["state"][0]["momentum_buffer"])
    scheduler.step()
    before = model.up.weight.detach().clone(), model.up.bias.detach().clone()
    train(model, optimizer, 1)
    assert torch.equal(model.up.weight, before[0]) and not torch.equal(model.up.bias, before[1])
    with pytest.raises(RuntimeError, match="has been replaced"):
        optimizers[1].step()

    other = Tiny()
    _, alone = fp8.initialize(other, stock(other)[0], "O2")
    alone.load_state_dict(saved)
    assert error(alone.state[other.up.weight]["momentum_buffer"].clone(), saved["state"][0]["momentum_buffer"]) < 0.02


def test_a_later_scheduler_cycles_the_momentum_and_every_earlier_hook_can_be_removed():
    model, calls = Tiny(), []
    optimizers = stock(model)
    handles = [each.register_step_post_hook(lambda *_: calls.append(1)) for each in optimizers]
    _, optimizer = fp8.initialize(model, optimizers, "O2")
    assert muon.step_of(optimizer.param_groups[0]).momentum == 0.95
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=9, max_momentum=0.7, base_momentum=0.6)
    assert muon.step_of(optimizer.param_groups[0]).momentum == 0.7
    for handle in reversed(handles):
        train(model, optimizer, 1)
        handle.remove()
    train(model, optimizer, 1)
    assert len(calls) == 2 + 1


def test_a_step_reads_nothing_back():
    model, optimizer = build("O4")
    model(batch(0)).backward()
    with HostWaits("cpu").watching() as waits:
        optimizer.step(max_norm=1.0)
        float(optimizer.grad_norm)
    assert waits.callers == ["test_a_step_reads_nothing_back in test_muon.py"]


def test_mistakes_are_refused_before_the_model_changes():
    model = Tiny()
    with pytest.raises(ValueError, match="in two of the optimizers"):
        fp8.initialize(model, [stock(model)[0], torch.optim.AdamW(model.parameters())])
    with pytest.raises(ValueError, match=r"only with torch\.optim\.Muon"):
        fp8.initialize(model, torch.optim.AdamW(model.parameters()), momentum="int8")
    with_vector = stock(model)[0]
    with_vector.add_param_group({"params": [model.up.bias]})
    with pytest.raises(ValueError, match=r"shape \(300,\)"):
        fp8.initialize(model, with_vector)
    _, optimizer = fp8.initialize(model, stock(model)[0])
    with pytest.raises(ValueError, match="different parameter groups to Muon"):
        optimizer.load_state_dict(torch.optim.AdamW([torch.zeros(1) for _ in range(3)]).state_dict())


def test_each_expert_of_a_stack_is_a_matrix_of_its_own(monkeypatch):
    from tests.fp8.conversion.test_experts import create, stack

    monkeypatch.setattr(whole_matrices, "_BATCH_ELEMENTS", 20_000)
    model = create()
    optimizer, weight = torch.optim.Muon([model.lm_head.weight], lr=1.0, weight_decay=0.0), stack(model).down_proj
    optimizer.add_param_group({"params": [weight]})
    _, optimizer = fp8.initialize(model, optimizer, "O1", grad="fp32")
    weight = stack(model).down_proj
    before = slot_of(weight).master_values()
    weight.grad = gradient = randn(*weight.shape) * torch.tensor([1.0, 10, 100, 1000]).view(4, 1, 1)
    twins = [torch.nn.Parameter(torch.zeros_like(each)) for each in gradient]
    for twin, each in zip(twins, gradient, strict=True):
        twin.grad = each.clone()
    optimizer.step(), torch.optim.Muon(twins, lr=1.0).step()
    assert error(slot_of(weight).master_values() - before, torch.cat(twins).detach()) < 0.04


def _sharded_and_not():
    ends = []
    for sharded in (False, True):
        model, optimizer = build("O4", shard_optimizer=sharded, embedding_grad="fp32", grad_link="fp32")
        train(model, optimizer, 3, rank=dist.get_rank())
        ends.append([p.stored.dequantize() for p in (model.up.weight, model.down.weight)])
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    return [len(slot_of(p).owned) for p in (model.up.weight, model.down.weight)]


def test_shards_are_whole_matrices_and_change_no_bit():
    assert sorted(workers.run(2, _sharded_and_not)) == [[0, 40], [300, 0]]


def test_format_3_holds_the_momentum_that_it_was_written_with():
    """`state_dict()` of this optimizer after one step, and its momentum then."""
    layer = torch.nn.Linear(8, 4, bias=False)
    _, optimizer = fp8.initialize(layer, torch.optim.Muon(layer.parameters()), "O4")
    state, momentum = torch.load(FORMAT_3)
    optimizer.load_state_dict(state)
    assert state["fp8"]["version"] == 3 and momentum.any()
    assert torch.equal(optimizer.state[layer.weight]["momentum_buffer"], momentum)
