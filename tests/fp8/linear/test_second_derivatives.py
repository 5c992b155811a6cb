import pytest
import torch
from torch import nn

from tests.fp8.measures import error, randn
from tests.fp8.models import build


def critic(level, activation=nn.GELU, **options):
    torch.manual_seed(0)
    return build(level, nn.Sequential(nn.Linear(32, 64), activation(), nn.Linear(64, 8)), **options)


def penalised(model):
    x = randn(64, 32).requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (y.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU])
@pytest.mark.parametrize(("level", "options"), [("O2", {}), ("O4", {"activations": "native", "scaling": "delayed"})])
def test_a_penalty_on_the_inputs_gradient_is_right(level, options, activation):
    found, expected = penalised(critic(level, activation, **options)[0]), penalised(critic(None, activation)[0])
    assert max(map(error, found, expected)) < 0.15


def test_what_saved_too_little_for_a_second_derivative_raises():
    with pytest.raises(RuntimeError, match='activations="native"'):
        penalised(critic("O4")[0])
    model, _ = critic("O2")
    with pytest.raises(RuntimeError, match="weight gradient"):
        torch.autograd.grad(model(randn(4, 32)).sum(), model[2].weight, create_graph=True)
    with pytest.raises(RuntimeError, match="weight gradient"):
        model(randn(4, 32)).sum().backward(create_graph=True)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_keeps_its_graph_until_the_step():
    def run(level):
        model, optimizer = critic(level)
        model(randn(4, 32)).square().sum().backward(create_graph=True)
        (model[0].weight.grad.square().sum() + model[0].bias.sum()).backward()
        grad = model[0].weight.grad.detach().clone()
        optimizer.step()
        return grad, model[0].weight

    assert max(map(error, run("O0"), run(None))) < 1e-5
