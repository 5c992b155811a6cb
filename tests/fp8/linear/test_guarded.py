"""Guarded scaling: one predicted scale an operand, which never clips."""

import pytest
import torch
from torch import nn

import fp8
from fp8.formats import Block
from tests.fp8.models import build, flat, train, weights


def layer(**options):
    torch.manual_seed(0)
    model = nn.Linear(160, 144, bias=False)
    return fp8.initialize(model, torch.optim.AdamW(model.parameters(), lr=0), "O2", grad="fp32", **options)


def errors(model, x, dy):
    """Of Y, dX and dW against FP32 on the same weight."""
    x, w = x.clone().requires_grad_(), model.weight.detach().clone()
    model.zero_grad()
    y = model(x)
    y.backward(dy)
    pairs = (y, x @ w.t()), (x.grad, dy @ w), (model.weight.grad.clone(), dy.t() @ x)
    return [float((got - exact).detach().norm() / exact.detach().norm()) for got, exact in pairs]


@pytest.mark.parametrize("product", ["e4m3", "hybrid"])
@pytest.mark.parametrize("factor", [100, 1e6, 1e-6])
def test_operands_that_jump_between_micro_batches_are_cast_again_and_counted(factor, product):
    model, optimizer = layer(scaling="guarded", product=product)
    x, dy = torch.randn(48, 160), torch.randn(48, 144)
    usual = errors(model, x, dy)
    optimizer.step()
    assert errors(model, x, dy) == usual
    assert errors(model, x * factor, dy) == pytest.approx(usual, rel=0.1)
    assert errors(model, x, dy * factor) == pytest.approx(usual, rel=0.1)
    assert errors(model, x, dy) == usual  # the jump has left no trace on the micro-batches after it
    optimizer.step()
    assert (int(optimizer.stale_scales), int(optimizer.skipped_steps)) == (2, 0)


def test_delayed_scaling_clips_the_same_jump_and_counts_it():
    model, optimizer = layer(scaling="delayed")
    x, dy = torch.randn(48, 160), torch.randn(48, 144)
    for _ in range(2):
        assert max(errors(model, x, dy)) < 0.05
        optimizer.step()
    assert int(optimizer.stale_scales) == 0
    assert errors(model, x * 100, dy)[0] > 0.5
    optimizer.step()
    assert int(optimizer.stale_scales) == 1
    assert layer()[1].stale_scales is None


def test_a_value_that_is_not_finite_skips_the_step_and_spoils_no_later_one():
    model, optimizer = layer(scaling="guarded")
    x, dy = torch.randn(48, 160), torch.randn(48, 144)
    usual = errors(model, x, dy)
    optimizer.step()
    errors(model, x.index_fill(0, torch.tensor(3), torch.inf), dy)
    optimizer.step()
    assert int(optimizer.skipped_steps) == 1 and errors(model, x, dy) == usual


def test_it_multiplies_the_values_that_blockwise_does_while_none_is_subnormal():
    x, dy = (torch.rand(200, size) + 0.5 for size in (160, 144))
    results = []
    for scaling in "blockwise", "guarded":
        model, _ = layer(scaling=scaling)
        model.weight.data = (torch.rand(144, 160) + 1) * torch.arange(1, 145)[:, None].sqrt()
        assert model.weight.stored.block is Block.SQUARE
        results.append(errors(model, x, dy))
    assert results[0] == results[1]


@pytest.mark.parametrize("cached", [False, True])
def test_a_resumed_run_goes_on_bit_for_bit_and_state_moves_to_blockwise_unchanged(cached):
    options = {"scaling": "guarded", "cache_transpose": cached}
    model, optimizer = build("O4", **options)
    train(model, optimizer, 3, micro_batches=2)
    copies = [build("O4", **options), build("O4")]
    for copy, its_optimizer in copies:
        copy.load_state_dict(model.state_dict())
        its_optimizer.load_state_dict(optimizer.state_dict())
        assert torch.equal(flat(weights(copy).values()), flat(weights(model).values()))
    assert train(*copies[0], range(3, 6), micro_batches=2) == train(model, optimizer, range(3, 6), micro_batches=2)
