"""One optimizer with two update rules, and with two groups of replicas."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
from fp8.conversion.summary import describe_state
from fp8.distributed.link import Link
from fp8.formats import FP32
from fp8.optimizer.builder import OptimizerBuilder, ParameterSpec, Replicas
from fp8.optimizer.rule import UpdateRule
from fp8.parameter.main_grad import Clock
from fp8.parameter.moments import Moments
from fp8.parameter.state import Storage, slot_of
from fp8.parameter.tensors import empty_parameter
from fp8.recipe import Recipe
from tests import workers
from tests.fp8.distributed.test_collectives import everyone
from tests.fp8.measures import error, same

SHAPES = {"matrix": (300, 40), "vector": (40,), "other": (260, 24)}
LR, MOMENTUM, MAX_NORM = 0.01, 0.9, 0.5


class NormalizedMomentum(UpdateRule):
    """SGD with momentum, on gradients divided by their matrix's norm: like Muon, it is wrong on a part of a matrix."""

    whole_matrix = True

    def moments(self, storage, rows, columns, device):
        return Moments({"momentum_buffer": FP32}, rows, columns, device)

    def step(self, groups, decision):
        for group, slots in groups if decision.applied else ():
            for slot in slots:
                decision.steps[decision.slots.index(slot)] += 1
                if slot.owned:
                    grad = slot.owned_grad.dequantize() * decision.grad_scale
                    momentum = slot.moments["momentum_buffer"].data.mul_(MOMENTUM).add_(grad / grad.norm())
                    slot.assign(slot.master_values() - group["lr"] * momentum)


def values(name, *key):
    seed = [*SHAPES].index(name) + sum(10 ** (place + 1) * (number + 1) for place, number in enumerate(key))
    return torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(seed))


def build(replicas=(), *, level="O0", rule=None, group=0, variant=0, **options):
    """The parameter "other" has the given rule and group, and starts from the values of its `variant`."""
    specs, parameters = [], {}
    for name, shape in SHAPES.items():
        storage = Storage.of(Recipe.for_level(level), "linear" if len(shape) > 1 else "vector", torch.float32)
        specs.append(ParameterSpec(name, shape, storage, **({"rule": rule, "group": group} if name == "other" else {})))
    builder = OptimizerBuilder(specs, Clock(), replicas)
    for spec in specs:
        parameters[spec.name] = empty_parameter(spec.shape, torch.float32, torch.device("cpu"), spec.storage.weight)
        builder.state(spec, parameters[spec.name]).assign(values(spec.name, variant * (spec.name == "other")))
    groups = [{"params": list(parameters.values())}]
    return parameters, builder.optimizer(groups, defaults={"lr": LR}, bucket_elements=1000, **options)


def backward(parameters, grads):
    torch.autograd.backward([parameters[name] for name in grads], list(grads.values()))


def gradients(step, rank=0):
    return {name: values(name, step, rank, 0) for name in SHAPES}


def snapshot(parameters, optimizer):
    parts = [part for slot in optimizer.slots for part in (slot.weight, slot.master, *slot.moments.values()) if part]
    return [tensor.clone() for part in parts for tensor in part.tensors()], optimizer.steps.clone()


def train(parameters, optimizer, steps, rank=0):
    for step in steps:
        backward(parameters, gradients(step, rank))
        optimizer.step(max_norm=MAX_NORM)
        optimizer.zero_grad()


def check_against_pytorch(replicas=()):
    rank, size = (dist.get_rank(), dist.get_world_size()) if replicas else (0, 1)
    parameters, optimizer = build(replicas, rule=NormalizedMomentum())
    plain = {name: nn.Parameter(values(name, 0)) for name in SHAPES}
    adamw = torch.optim.AdamW([plain["matrix"], plain["vector"]], LR)
    sgd = torch.optim.SGD([plain["other"]], LR, MOMENTUM)
    for step in range(3):
        train(parameters, optimizer, [step], rank)
        for name, parameter in plain.items():
            parameter.grad = sum(gradients(step, other)[name] for other in range(size)) / size
        assert error(optimizer.grad_norm, nn.utils.clip_grad_norm_(plain.values(), MAX_NORM)) < 1e-5
        plain["other"].grad /= plain["other"].grad.norm()
        adamw.step(), sgd.step()
    for name, parameter in parameters.items():
        assert error(parameter - values(name, 0), plain[name] - values(name, 0)) < 5e-3, name
    return parameters, optimizer, sgd.state[plain["other"]]


def test_a_second_rule_shares_the_norm_and_follows_pytorch():
    parameters, optimizer, expected = check_against_pytorch()
    entry = optimizer.state[parameters["other"]]
    assert list(entry) == ["step", "momentum_buffer"] and entry["step"] == 3
    assert error(entry["momentum_buffer"], expected["momentum_buffer"]) < 1e-5
    assert optimizer.memory()["optimizer"] == 8 * (300 * 40 + 40) + 4 * 260 * 24
    assert "master the weight, momentum_buffer fp32 (6,240" in describe_state(parameters.values())


def test_a_second_rule_is_skipped_saved_and_restored_with_the_first():
    whole, resumed = (build(level="O4", rule=NormalizedMomentum()) for _ in range(2))
    train(*whole, range(2))
    before = snapshot(*whole)
    backward(whole[0], {**gradients(9), "other": torch.full(SHAPES["other"], torch.nan)})
    whole[1].step()
    whole[1].zero_grad()
    assert same(before, snapshot(*whole))

    with torch.no_grad():
        for name, parameter in resumed[0].items():
            parameter.copy_(whole[0][name])
    resumed[1].load_state_dict(whole[1].state_dict())
    train(*whole, range(2, 4)), train(*resumed, range(2, 4))
    assert same(snapshot(*whole), snapshot(*resumed))
    with pytest.raises(ValueError, match="other has no exp_avg: another update rule"):
        build(level="O4")[1].load_state_dict(whole[1].state_dict())


def test_a_builder_names_what_it_was_not_given():
    storage = Storage.of(Recipe(), "vector", torch.float32)
    with pytest.raises(ValueError, match="bias is in group 1, and there are 1"):
        OptimizerBuilder([ParameterSpec("bias", (4,), storage, group=1)], Clock())
    with pytest.raises(ValueError, match="bias has no state yet"):
        OptimizerBuilder([ParameterSpec("bias", (4,), storage)], Clock()).optimizer([])


def check_whole_matrices():
    parameters, _, _ = check_against_pytorch([Replicas(Link(), sharded=True)])
    assert sorted(slot_of(parameters["other"]).cuts) == [0, 0, 0, 260]
    assert max(slot_of(parameters["matrix"]).cuts) < 300


def check_two_groups():
    """Four replicas of the dense parameters. "other" is an expert: ranks 0 and 2 hold one, and 1 and 3 another."""
    rank = dist.get_rank()
    expert = rank % 2
    copies, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    experts, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])

    def given(step, rank):
        """In step 1 no token reaches the expert on rank 0."""
        return {name: grad for name, grad in gradients(step, rank).items() if (step, rank, name) != (1, 0, "other")}

    plain = {name: nn.Parameter(values(name, 0)) for name in ("matrix", "vector")}
    plain |= {index: nn.Parameter(values("other", index)) for index in range(2)}
    stock, norms = torch.optim.AdamW(plain.values(), LR), []
    for step in range(3):
        for name, parameter in plain.items():
            holders, key = (range(4), name) if name in SHAPES else ((name, name + 2), "other")
            parameter.grad = sum(given(step, holder).get(key, 0) for holder in holders) / len(holders)
        norms.append(nn.utils.clip_grad_norm_(plain.values(), MAX_NORM))
        stock.step()

    for dense_sharded, expert_sharded in itertools.product((False, True), repeat=2):
        library = dense_sharded == expert_sharded  # reduce as the backward pass ends, and clip before the step
        replicas = [
            Replicas(Link(), sharded=dense_sharded),
            Replicas(Link(copies), expert_sharded, overlap=False, model_parallel=experts, everyone=dist.group.WORLD),
        ]
        parameters, optimizer = build(replicas, group=1, variant=expert, finish_with_backward=library)
        for step in range(3):
            backward(parameters, given(step, rank))
            norm = fp8.clip_grad_norm_(parameters.values(), MAX_NORM) if library else None
            optimizer.step(max_norm=None if library else MAX_NORM)
            optimizer.zero_grad()
            norm = norm if library else optimizer.grad_norm
            assert error(norm, norms[step]) < 1e-5 and all(same(norm, other) for other in everyone(norm))
        for name, parameter in parameters.items():
            start, expected = (
                (values(name, expert), plain[expert]) if name == "other" else (values(name, 0), plain[name])
            )
            assert error(parameter - start, expected - start) < 1e-3, name
        assert slot_of(parameters["other"]).sharded == expert_sharded

        before, grads = snapshot(parameters, optimizer), gradients(3, rank)
        grads["other"][0, 0] = torch.inf if rank == 3 else 0
        backward(parameters, grads)
        optimizer.step()
        assert optimizer.skipped_steps == 1 and same(before, snapshot(parameters, optimizer))


def check_on_four_ranks():
    check_whole_matrices()
    check_two_groups()


def test_whole_matrices_and_two_groups_of_replicas_follow_one_process():
    workers.run(4, check_on_four_ranks)
