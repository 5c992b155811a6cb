import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight
from tests import workers
from tests.fp8.measures import error, randn, same
from tests.fp8.models import LEVELS, Tiny, batch, build, flat, train


@pytest.fixture
def layer():
    layer, _ = build("O2", nn.Linear(130, 20))
    layer(randn(3, 130)).square().sum().backward()
    return layer


WRITES = {
    "an element": lambda t: t.__setitem__((0, 0), 1.0),
    "a row": lambda t: t[1].copy_(torch.ones(130)),
    "a mask": lambda t: t.__setitem__(t > 0, 0.0),
    "a slice of data": lambda t: t.data[:2].zero_(),
    "a transpose": lambda t: t.t().mul_(2),
    "a flat view": lambda t: t.view(-1).fill_(1),
    "a chunk": lambda t: t.chunk(2)[0].add_(1),
    "out": lambda t: torch.add(torch.ones(20, 130), 1, out=t),
    "an initialiser": nn.init.normal_,
    "a clamp": lambda t: t.data.clamp_(-1e-3, 1e-3),
    "a foreach": lambda t: torch._foreach_add_([t], 1.0),
    "a broadcast product": lambda t: t.mul_(torch.arange(130.0)),
    "a moving average": lambda t: t.mul_(0.5).add_(torch.ones(20, 130), alpha=0.5),
}
REFUSED = {
    "numpy": lambda t: t.detach().numpy().fill(0),
    "new data of another shape": lambda t: setattr(t, "data", torch.ones(3)),
    "a result of another shape": lambda t: torch.add(torch.ones(3), 1, out=t.detach()),
    "another dtype's view": lambda t: t.view(torch.int32).zero_(),
    "a transpose in place": lambda t: t.t_(),
    "two results": lambda t: torch.sort(torch.ones(20, 130), out=(t.detach(), torch.ones(20, 130).long())),
    "a bad index": lambda t: t.index_fill_(0, torch.tensor([1, 99]), 5.0),
    "shared memory": lambda t: t.share_memory_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_has_pytorchs_effect(layer, write):
    for tensor, stored in ((layer.weight, slot_of(layer.weight).master_values), (layer.weight.grad, None)):
        expected = stored() if stored else tensor.clone()
        with torch.no_grad():
            for each in (tensor, expected):
                torch.manual_seed(0)
                write(each)
        assert error(tensor, expected) < 0.04
        assert stored is None or error(stored(), expected) < 5e-4


@pytest.mark.filterwarnings("ignore:An output with one or more elements")
@pytest.mark.parametrize("write", REFUSED.values(), ids=REFUSED)
def test_a_write_that_cannot_be_honoured_raises(layer, write):
    for tensor in (layer.weight, layer.weight.grad):
        before = tensor.detach().clone()
        with torch.no_grad(), pytest.raises(Exception, match=r"cannot write|read-only|resized|float memory|bounds"):
            write(tensor)
        assert same(tensor, before)


def test_a_weight_frozen_in_fp8_takes_new_values_but_no_edit():
    layer, _ = fp8.initialize(nn.Linear(130, 20).requires_grad_(False), quantize_frozen=True)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="frozen in FP8"):
        torch._foreach_mul_([layer.bias, layer.weight], 0.5)
    assert same(layer.state_dict(), before)
    layer.weight.copy_(randn(20, 130))
    assert 0.01 < error(layer.state_dict()["weight"], randn(20, 130)) < 0.04


def test_views_follow_their_tensor_until_its_data_is_set(layer):
    row, flat_grad = layer.weight.data[1], layer.weight.grad.view(-1)
    slot_of(layer.weight).optimizer.step()
    layer.weight.data.mul_(2)
    layer.weight.grad.mul_(2)
    assert same(row, layer.weight[1]) and same(flat_grad, layer.weight.grad.flatten())
    before = row.clone()
    layer.weight.data = randn(20, 130)
    assert same(row, before)


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.detach(), lambda g: g.data.t()])
def test_a_gradient_that_was_kept_outlives_the_next_one(layer, keep):
    kept = keep(layer.weight.grad)
    expected = kept.clone()
    layer.zero_grad()
    layer(randn(3, 130, seed=1)).sum().backward()
    assert same(kept, expected) and error(keep(layer.weight.grad), expected) > 0.5


def test_a_second_parameter_over_the_same_weight_cannot_be_trained(layer):
    optimizer = slot_of(layer.weight).optimizer
    layer.weight = nn.Parameter(layer.weight.data)
    optimizer.add_param_group({"params": [layer.weight]})
    layer(randn(3, 130)).sum().backward()
    with pytest.raises(RuntimeError, match="make it from a clone"):
        optimizer.step()


def test_addresses_tell_ties_from_other_weights():
    model, _ = build("O4")
    assert model.head.weight.data.data_ptr() == model.embedding.weight.data_ptr() != model.up.weight.data_ptr()


@pytest.mark.parametrize(
    "write",
    [
        lambda t, values: t.copy_(values),
        lambda t, values: t.data.copy_(values),
        lambda t, values: setattr(t, "data", values),
        lambda t, values: t.__setitem__(..., values),
    ],
)
def test_whole_tensors_can_be_replaced(layer, write):
    values = randn(20, 130, seed=3)
    with torch.no_grad():
        write(layer.weight, values)
        write(layer.weight.grad, values)
    assert error(slot_of(layer.weight).master_values(), values) < 5e-4
    assert error(layer(randn(9, 130)) - layer.bias, randn(9, 130) @ values.t()) < 0.05
    assert error(layer.weight.grad, values) < 0.03


def test_gradients_can_be_scaled_added_to_and_zeroed(layer):
    grad = layer.weight.grad
    before = grad.clone()
    grad.data.div_(4).mul_(torch.tensor(2.0))
    assert same(grad, before / 2)
    layer.weight.grad += before
    grad.add_(before, alpha=0.5)
    assert error(grad, 2 * before) < 0.08
    layer.zero_grad(set_to_none=False)
    assert not grad.any()
    layer(randn(3, 130)).square().sum().backward()
    assert same(grad, before)


def reduce_in_place():
    layer, _ = build("O2", nn.Linear(130, 20), data_parallel=False)
    layer(torch.full((1, 130), 1.0 + dist.get_rank())).sum().backward()
    with pytest.raises(RuntimeError, match="cannot write"):
        dist.all_reduce(layer.weight.grad)
    with pytest.raises(RuntimeError, match="cannot write"):
        dist.broadcast(layer.weight.data, 0)
    fp8.distributed.all_reduce(layer.weight.grad)
    assert (layer.weight.grad == 3).all()


def test_a_stock_collective_cannot_lose_its_result():
    workers.run(2, reduce_in_place)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_reads_see_the_decoded_values(layer, mode):
    reads = [
        lambda t: t.detach(),
        lambda t: t.data * 2,
        lambda t: t.t()[3:5],
        lambda t: t.reshape(-1).abs().max(),
        lambda t: t.to(torch.float64),
        lambda t: t.float().cpu().contiguous(),
        lambda t: torch.cat([t, t]),
        lambda t: torch.zeros_like(t),
        lambda t: torch.tensor(t.tolist()),
        lambda t: nn.functional.linear(torch.ones(130), t),
        lambda t: nn.functional.embedding(torch.tensor([[3, 0]]), t),
        lambda t: fp8.quantize(t, "e5m2").dequantize(),
        lambda t: t[0, 0].item(),
    ]
    for tensor in (layer.weight, layer.weight.grad):
        values = tensor.detach().clone()
        assert type(values) is torch.Tensor
        with mode():
            assert [index for index, read in enumerate(reads) if not same(read(tensor), read(values))] == []


def test_a_weight_used_outside_its_layer_gets_that_gradient_too(layer):
    layer.zero_grad()
    (layer(torch.ones(130)).sum() + layer.weight[:2].sum()).backward()
    assert layer.weight.grad[:, 0].tolist() == [2, 2] + [1] * 18


def test_a_weight_changed_between_forward_and_backward_is_noticed(layer):
    y = layer(randn(3, 130).requires_grad_())
    slot_of(layer.weight).optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_a_file(m, weights_only=False)],
)
def test_a_copy_of_a_model_computes_the_same_and_shares_nothing(level, duplicate):
    model, optimizer = build(level)
    train(model, optimizer, 1)
    twin, loss = duplicate(model), model(batch(0)).item()
    train(model, optimizer, 1)
    assert twin(batch(0)).item() == loss != model(batch(0)).item()
    assert twin.head.weight is twin.embedding.weight
    assert all(isinstance(p, nn.Parameter) and slot_of(p) is None for p in twin.parameters())
    twin.load_state_dict(model.state_dict())
    assert error(flat(twin.parameters()), flat(model.parameters())) < 1e-2 * (level == "O4") + 1e-30  # ties in O4


def test_saved_parameters_and_gradients_are_plain_data(layer):
    values = {"weight": layer.weight.data, "bias": layer.bias, "grad": layer.weight.grad}
    loaded = through_a_file(values, weights_only=True)
    assert slot_of(loaded["bias"]) is None and same(loaded["grad"], layer.weight.grad)
    assert same(loaded["weight"], layer.state_dict()["weight"])
    assert same(copy.deepcopy(layer.weight.grad), layer.weight.grad)


@pytest.mark.parametrize("level", LEVELS)
def test_a_state_dict_is_plain_precise_and_keeps_ties(level):
    original = Tiny().state_dict()
    model, _ = build(level)
    state = model.state_dict()
    assert list(state) == list(original) and b"fp8.parameter.mirror" not in pickle.dumps(state)
    assert all(type(tensor) is torch.Tensor for tensor in through_a_file(state, weights_only=True).values())
    assert all(error(state[name], original[name]) < 5e-4 for name in state)
    assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()


def test_moving_casting_or_replacing_converted_parameters_is_refused_before_any_changes():
    changes = [
        lambda m: m.bfloat16(),
        lambda m: m.to("meta"),
        lambda m: m.to_empty(device="cpu"),
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: m[1].double(),
        lambda m: m.load_state_dict({name: value + 1 for name, value in m.state_dict().items()}, assign=True),
    ]
    for level in ("O0", "O2"):
        model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), nn.Conv2d(4, 4, 3), nn.Linear(40, 40))
        model, _ = build(level, model, exclude=["1"])
        sum(p.sum() for p in model[1:].parameters()).backward()  # without gradients, plain parameters may leave
        before, parameters = copy.deepcopy(model.state_dict()), list(map(id, model.parameters()))
        for change in changes:
            with pytest.raises(RuntimeError, match="do that before"):
                change(model)
        assert model.to("cpu").float() is model and isinstance(model[2].weight, Weight) == (level == "O2")
        assert same(model.state_dict(), before) and parameters == list(map(id, model.parameters()))


def test_a_plain_parameter_whose_data_was_resized_or_cast_stops_the_backward_pass_by_name():
    for data in (torch.ones(7), torch.ones(20).double()):
        layer, _ = build("O2", nn.Linear(130, 20))
        layer.bias.data = data
        with pytest.raises(RuntimeError, match=r"bias has changed.*fp8\.initialize"):
            layer.bias.sum().backward()


def test_a_state_dict_serves_another_model_as_plain_tensors_would(layer):
    other = nn.Linear(130, 20)
    other.load_state_dict(layer.state_dict(), assign=True)
    assert type(other.weight) is nn.Parameter and same(other.weight, layer.state_dict()["weight"])
