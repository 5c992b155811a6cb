"""Planned exchanges against their plain twins, and the ways of many ranks against those of few."""

import itertools
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from fp8.distributed import Link
from fp8.distributed.channel import gather_pieces, scatter_sum, weight_pieces
from fp8.distributed.link import run
from fp8.formats import Block
from fp8.optimizer import plans
from fp8.optimizer.data_parallel import GradientReducer, WeightGatherer
from fp8.optimizer.gathers import EvenOutAndGather, GatherFromOwners
from fp8.optimizer.reductions import SumAndForward, SumAndGather, SumAtOwners
from fp8.optimizer.sharding import Shares, ints, place
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import ParameterState, Storage, slot_shape
from fp8.parameter.tensors import empty_parameter
from fp8.qtensor import QTensor
from fp8.recipe import Recipe
from fp8.wire import Wire
from tests import workers
from tests.fp8.measures import randn, same

CPU = torch.device("cpu")
SHAPES = [(700, 40), (40,), (130, 600), (3, 131), (300,), (260, 24)]
FP8 = {"product": "e4m3", "weight": "e4m3", "master": "fp16", "grad": "e4m3", "grad_link": "e4m3"}
RECIPES = [
    Recipe(),
    Recipe(grad_link="bf16"),
    Recipe(**FP8),
    Recipe(**{**FP8, "grad": "bf16"}),
    Recipe(**{**FP8, "grad": "auto"}),
    Recipe(**{**FP8, "grad": "auto"}, scaling="tensorwise"),
    Recipe(**FP8, grad_reduce="autoscale"),
]


def slots_for(recipe, link, *, sharded):
    storages = [Storage.of(recipe, "linear" if len(shape) > 1 else "vector", torch.bfloat16) for shape in SHAPES]
    pairs = list(zip(SHAPES, storages, strict=True))
    cuts = place([(*slot_shape(shape), storage.weight is Block.TENSOR) for shape, storage in pairs], link.size)
    slots = []
    for (shape, storage), cut in zip(pairs, cuts, strict=True):
        parameter = empty_parameter(shape, torch.bfloat16, CPU, storage.weight)
        slots.append(ParameterState(str(shape), parameter, storage, Clock(), cuts=cut, rank=link.rank, sharded=sharded))
    return slots


def fill_gradients(slots, step):
    """In the second step, odd ranks widen those sums that can."""
    for index, slot in enumerate(slots):
        values = randn(*slot.parameter.shape, seed=100 * step + 10 * dist.get_rank() + index).bfloat16()
        slot.parameter.grad = values
        slot.take_gradient()
        if step and dist.get_rank() % 2 and slot.grad.widen_after is not None:
            slot.grad.addends = slot.grad.widen_after
            with warnings.catch_warnings(action="ignore"):
                slot.grad.add(values)


def stored(matrix):
    return [part.clone().view(torch.uint8) for part in matrix.tensors() if part.numel()]


def reduced(recipe, link, elements, *, sharded, reducer_type=GradientReducer):
    """The reducer, and the bytes of the owned means and of automatic scaling's counts after each of two steps."""
    slots, results = slots_for(recipe, link, sharded=sharded), []
    reducer = reducer_type(slots, link, bucket_elements=elements, autoscale=recipe.grad_reduce == "autoscale")
    for autoscale in filter(None, reducer.autoscales):
        autoscale.mu.fill_(1.0)  # so that some sums saturate
    for step in range(2):
        fill_gradients(slots, step)
        for slot in reversed(slots):
            slot.on_gradient(slot)
        reducer.finish()
        counts = [count for autoscale in filter(None, reducer.autoscales) for count in autoscale.saturated.tolist()]
        results.append(([stored(slot.owned_grad) for slot in slots], counts))
    return reducer, results


def among_many():
    return mock.patch.object(plans, "MOST_DIRECT_RANKS", 1)


def kinds(reducer):
    return {type(reduction) for bucket in reducer.reductions for reduction in bucket}


def check_sums_against_the_plain_exchange(link):
    for recipe in RECIPES[:3]:
        slots = slots_for(recipe, link, sharded=True)
        fill_gradients(slots, 1)
        wires = [Wire.encode(slot.grad.matrix, slot.storage.grad_link) for slot in slots]
        means = [QTensor.empty(len(s.owned), s.columns, s.storage.grad, Block.TILE, CPU) for s in slots]
        before = link.meter.sent
        run(scatter_sum(link, wires, [slot.cuts for slot in slots], means, 1 / link.size))
        plain = link.meter.sent - before
        run(SumAtOwners(slots, link, autoscale=False).stages({}))
        assert same([stored(slot.owned_grad) for slot in slots], [stored(mean) for mean in means])
        assert link.meter.sent - before == 2 * plain


def check_reductions(link):
    for recipe in RECIPES:
        reducer, direct = reduced(recipe, link, 10**9, sharded=True)
        one_owner = recipe.scaling == "tensorwise" and link.size > 3
        assert kinds(reducer) == ({SumAtOwners, SumAndForward} if one_owner else {SumAtOwners})
        assert any(direct[0][1]) == (recipe.grad_reduce == "autoscale")
        for elements in (1, 10**9):
            with among_many():
                reducer, forwarded = reduced(recipe, link, elements, sharded=True)
            assert kinds(reducer) == {SumAndForward} and same(forwarded, direct), (recipe, elements)
    for recipe in (RECIPES[0], RECIPES[2], RECIPES[-1]):  # whose links lose nothing that their sums would keep
        _, direct = reduced(recipe, link, 10**9, sharded=True)
        reducer, _ = reduced(recipe, link, 50_000, sharded=False)
        slots = zip(reducer._slots, slots_for(recipe, link, sharded=True), strict=True)
        rows = [stored(whole.grad.matrix.slice_rows(part.owned.start, part.owned.stop)) for whole, part in slots]
        assert kinds(reducer) == {SumAndGather} and same(rows, direct[1][0]), recipe


def check_weights(link):
    for recipe, elements, many in itertools.product((RECIPES[0], *RECIPES[4:6]), (1, 10**9), (False, True)):
        slots, twins = (slots_for(recipe, link, sharded=True) for _ in range(2))
        with mock.patch.object(plans, "MOST_DIRECT_RANKS", 1 if many else link.size):
            gatherer = WeightGatherer(slots, link, elements)
        assert {type(gather) for gather in gatherer.gathers} == {EvenOutAndGather if many else GatherFromOwners}
        for index, (slot, twin) in enumerate(zip(slots, twins, strict=True)):
            if slot.storage.weight is None:
                slot.parameter.data = torch.empty_like(slot.parameter)  # moved since it was planned for
            for each in (slot, twin):
                each.assign(randn(*slot.parameter.shape, seed=10 * link.rank + index) * 4**link.rank)
        gatherer.start()
        gatherer.wait()
        run(gather_pieces(link, [piece for twin in twins for piece in weight_pieces(twin.weight, twin.cuts)]))
        assert same([stored(slot.weight) for slot in slots], [stored(twin.weight) for twin in twins])


def check_plans(nodes):
    link = Link().split_by_node()
    assert (link.hops is not None) == (nodes > 1)
    check_sums_against_the_plain_exchange(link)
    check_reductions(link)
    check_weights(link)


@pytest.mark.parametrize(("size", "nodes"), [(3, 1), (6, 2)])
def test_every_way_to_exchange_a_bucket_gives_the_same_bits(size, nodes):
    workers.run(size, check_plans, nodes, nodes=nodes)


def test_even_runs_cover_every_row_once_and_are_within_a_row_of_the_mean():
    draw = random.Random(0)
    for _ in range(300):
        count, ranks = draw.randint(1, 8), draw.choice([1, 2, 7, 64, 1024])
        heights = ints([draw.choice([1, 128, draw.randint(1, 5000)]) for _ in range(count)])
        row_bytes = ints([4 * draw.randint(1, 3000) for _ in range(count)])
        order = ints(draw.sample(range(ranks), ranks))
        shares = Shares.even(heights, row_bytes, order)
        for matrix, height in enumerate(heights):
            rows = shares.rows[shares.matrix == matrix]
            assert rows.min() > 0 and [*shares.start[shares.matrix == matrix], height] == [0, *rows.cumsum()]
        assert (np.diff(order.argsort()[shares.rank]) >= 0).all()
        mean = heights @ row_bytes / ranks
        assert abs(shares.bytes_by_rank(row_bytes, ranks) - mean).max() <= row_bytes.max() + 1
