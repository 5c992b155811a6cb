import contextlib
import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fp8
from fp8.parameter.state import slot_of
from fp8.recipe import ONE_BYTE_MICRO_BATCHES
from tests import workers
from tests.fp8.distributed.test_collectives import everyone
from tests.fp8.measures import error, randn, same
from tests.fp8.models import LEVELS, Tiny, batch, build, flat, train, weights

REDUCTIONS = [  # options, and the largest error of a matrix's mean gradient
    ({}, 1e-5),
    ({"grad_link": "bf16"}, 0.01),
    ({"grad": "bf16", "embedding_grad": "bf16"}, 0.01),
    ({"grad": "bf16", "grad_link": "e4m3"}, 0.07),
    ({"grad": "e4m3", "grad_link": "bf16"}, 0.09),
    ({"grad": "e4m3", "grad_link": "e4m3"}, 0.09),
    ({"grad": "e4m3", "grad_link": "e4m3", "grad_reduce": "autoscale"}, 0.3),
]


def assert_ranks_agree(value):
    assert all(same(value, other) for other in everyone(value))


def assert_mean_gradients(model, reference, limit):
    for (name, parameter), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        slot = slot_of(parameter)
        assert (parameter.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            rows = expected.grad.view(slot.rows, -1)[slot.owned.start : slot.owned.stop]
            assert error(slot.owned_grad.dequantize(), rows) < limit, name


def check_mean_gradients(reductions):
    rank, size = dist.get_rank(), dist.get_world_size()
    reference = Tiny()
    for index, other in itertools.product(range(2), range(size)):
        (reference(batch(index, other)) / size).backward()
    for (options, limit), sharded, sync in itertools.product(reductions, (False, True), (False, True)):
        model, optimizer = build("O0", Tiny(seed=rank), shard_optimizer=sharded, bucket_elements=8000, **options)
        with contextlib.nullcontext() if sync else optimizer.no_sync():
            model(batch(0, rank)).backward()
        assert sync or optimizer.reducer.link.meter.sent == 0
        model(batch(1, rank)).backward()
        assert_mean_gradients(model, reference, limit)
        norm = fp8.clip_grad_norm_(model.parameters(), 1e9)
        assert error(norm, flat(p.grad for p in reference.parameters()).norm()) < limit
        optimizer.step()
        assert_ranks_agree((norm, weights(model)))


@pytest.mark.parametrize(("size", "nodes", "reductions"), [(3, 1, REDUCTIONS), (4, 2, REDUCTIONS[::5])])
def test_every_reduction_gives_the_mean_gradient(size, nodes, reductions):
    workers.run(size, check_mean_gradients, reductions, nodes=nodes)


def check_training(variants):
    rank, size = dist.get_rank(), dist.get_world_size()
    reference, stock = build(None)
    for step in range(3):
        for other in range(size):
            (reference(batch(step, 0, other)) / size).backward()
        stock.step()
        stock.zero_grad()
    for sharded in (False, True):
        model, optimizer = build("O0", shard_optimizer=sharded)
        train(model, optimizer, 3, rank=rank)
        assert error(flat(model.parameters()), flat(reference.parameters())) < 1e-5

    for level, options in variants:
        for sharded in (False, True):
            results = []
            for overlap, elements in ((True, 1), (False, 1), (True, 10**9)):
                settings = {"shard_optimizer": sharded, "overlap": overlap, "bucket_elements": elements}
                model, optimizer = build(level, **settings, **options)
                train(model, optimizer, 2, rank=rank)
                results.append(weights(model))
            assert same(results[0], results[1]) and same(results[0], results[2]), (level, options, sharded)
            assert_ranks_agree(results[0])
            assert not same(results[0], weights(build(level, data_parallel=False, **options)[0]))


@pytest.mark.parametrize(
    ("size", "nodes", "variants"),
    [
        (2, 1, [("O1", {}), ("O2", {}), ("O4", {}), ("O4", {"master": "none"})]),
        (4, 2, [("O3", {}), ("O3", {"scaling": "tensorwise", "grad_reduce": "autoscale"})]),
    ],
)
def test_ranks_stay_equal_whatever_the_overlap_and_bucket_size(size, nodes, variants):
    workers.run(size, check_training, variants, nodes=nodes)


def check_sharding():
    rank = dist.get_rank()
    for level, options in (("O2", {}), ("O4", {}), ("O3", {"scaling": "tensorwise"})):
        options = {**options, "grad": "fp32", "embedding_grad": "fp32", "grad_link": "fp32"}
        whole, whole_optimizer = build(level, **options)
        model, optimizer = build(level, shard_optimizer=True, bucket_elements=1, **options)
        train(whole, whole_optimizer, 3, rank=rank)
        train(model, optimizer, 2, rank=rank)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model(batch(2, 0, rank)).backward()
        with pytest.raises(RuntimeError, match="sharded"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(wait=False)
        for slot in optimizer.slots:
            optimizer.gatherer.wait([slot])
            assert same(slot.weight.dequantize(), slot_of(whole.get_parameter(slot.name)).weight.dequantize())
        assert sum(everyone(optimizer.memory()["optimizer"])) == whole_optimizer.memory()["optimizer"]

        resumed, resumed_optimizer = build(level, Tiny(seed=1), shard_optimizer=True, **options)
        with pytest.raises(ValueError, match="another rank's shard"):
            resumed_optimizer.load_state_dict(everyone(saved[1])[rank - 1])
        resumed_optimizer.load_state_dict(saved[1])
        resumed.load_state_dict(saved[0])
        train(resumed, resumed_optimizer, range(2, 3), rank=rank)
        assert same(resumed_optimizer.state_dict(), optimizer.state_dict())
        assert same(weights(resumed), weights(model))


def test_sharding_changes_no_weight_and_resumes_exactly():
    workers.run(3, check_sharding)


def check_faults():
    rank = dist.get_rank()
    for options in ({}, {"shard_optimizer": True}, {"grad_reduce": "autoscale", "scaling": "delayed"}):
        model, optimizer = build("O3", **options)
        train(model, optimizer, 1, rank=rank)
        for count, fault in enumerate((torch.nan, torch.inf), 1):
            before = copy.deepcopy((weights(model), optimizer.state_dict()["state"], optimizer.scaling_state()))
            spoil = torch.zeros(40, 300).index_fill_(0, torch.tensor(3), fault if rank == 1 else 0)
            with model.down.weight.register_hook(spoil.add):
                train(model, optimizer, 1, rank=rank)
            assert not optimizer.applied and optimizer.skipped_steps == count
            assert same(before, (weights(model), optimizer.state_dict()["state"], optimizer.scaling_state()))
        train(model, optimizer, 1, rank=rank)
        assert optimizer.applied


def test_a_fault_on_one_rank_skips_the_step_on_all():
    workers.run(2, check_faults)


def check_unused():
    rank = dist.get_rank()
    for sharded, keep_zeros in itertools.product((False, True), (False, True)):
        reference, stock = build(None)
        model, optimizer = build("O0", shard_optimizer=sharded, bucket_elements=1)
        # For each step and each of its micro-batches, the ranks that use the extra layer.
        for step, users in enumerate([[()], [(1,), ()], [(0,), (1,)], [(), ()], [(), (0,)]]):
            for index, ranks in enumerate(users):
                model(batch(step, index, rank), rank in ranks).backward()
                for other in range(2):
                    (reference(batch(step, index, other), other in ranks) / 2).backward()
            assert_mean_gradients(model, reference, 1e-4)
            for each in (optimizer, stock):
                each.step()
                each.zero_grad(set_to_none=not keep_zeros)
            assert error(model.extra.weight, reference.extra.weight) < 1e-5


def test_unused_parameters_behave_as_in_one_process():
    workers.run(2, check_unused)


def check_uneven_micro_batches():
    for options in ({}, {"grad_link": "bf16"}, {"grad_reduce": "autoscale"}):
        model, optimizer = build("O2", torch.nn.Linear(130, 4), **options)
        with optimizer.no_sync(), warnings.catch_warnings(action="ignore"):
            for index in range((ONE_BYTE_MICRO_BATCHES + 1) * dist.get_rank()):
                model(randn(2, 130, seed=index)).sum().backward()
        model(randn(2, 130)).sum().backward()
        assert ("gradient bf16" in fp8.describe(model)) == bool(dist.get_rank())
        optimizer.step(max_norm=1.0)
        assert_ranks_agree((model.weight.grad.clone(), optimizer.slots[0].master_values()))


def test_replicas_stay_equal_when_only_one_widens_its_sums():
    workers.run(2, check_uneven_micro_batches)


def check_automatic_scaling():
    model, optimizer = build("O1", torch.nn.Linear(8, 8, bias=False), grad_reduce="autoscale")
    seen = []
    for _ in range(3):
        model(torch.full((1, 8), 7.0)).sum().backward()
        seen.append((optimizer.scaling_state()["mu.weight"].item(), model.weight.grad[0, 0].item()))
        optimizer.step()
        optimizer.zero_grad()
    (first, saturated), (second, mean), (third, _) = seen
    assert (first, second, third) == pytest.approx((2**-0.5, 2**-1.5, 2**-1.499))
    assert (saturated, mean) == pytest.approx((7 / 2**0.5, 7), rel=1 / 16)


def test_mu_halves_after_a_saturated_sum_and_then_grows():
    workers.run(2, check_automatic_scaling)


def check_reentrant_checkpoints():
    results = []
    for wrap in (lambda function, x: function(x), lambda function, x: checkpoint(function, x, use_reentrant=True)):
        model, optimizer = build("O2", torch.nn.Sequential(Tiny().up, Tiny().down), bucket_elements=1)
        x = torch.full((3, 40), 1.0 + dist.get_rank(), requires_grad=True)
        wrap(model[1], wrap(model[0], x)).square().sum().backward()
        results.append((flat(p.grad for p in model.parameters()), optimizer.reducer.link.meter.sent))
    assert same(*results)
    assert_ranks_agree(results[1][0])


def test_reentrant_checkpoints_reduce_once_by_the_end_of_the_outer_pass():
    workers.run(2, check_reentrant_checkpoints)


def check_refusals():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="different models or options"):
        build(LEVELS[rank])
    with pytest.raises(ValueError, match="different models or options"):
        build("O2", Tiny(tied=bool(rank)))
    with pytest.raises(ValueError, match="own data parallelism"):
        build("O2", torch.nn.parallel.DistributedDataParallel(Tiny()))
    model = Tiny()
    model.up.requires_grad_(False)
    model, optimizer = build("O2", model)
    model.up.requires_grad_(True)
    with pytest.raises(RuntimeError, match="unfrozen"):
        train(model, optimizer, 1)


def test_mismatched_ranks_and_late_parameters_are_refused():
    workers.run(2, check_refusals)
