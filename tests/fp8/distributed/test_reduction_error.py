import pytest
import torch

from benchmarks.communication import reduction_error
from fp8.distributed import Link
from fp8.distributed.channel import Channel
from fp8.formats import E4M3
from tests import workers
from tests.fp8.measures import randn, same


def reduce_on_real_ranks():
    sums = {}
    for prefix, link in (("", Link()), ("two_hop_", Link().split_by_node())):
        channel, gradient = Channel(link, E4M3), randn(4, 8, 200)[link.rank]
        sums[f"{prefix}reduce_scatter"] = channel.reduce_scatter(gradient).wait()
        sums[f"{prefix}all_reduce"] = channel.all_reduce(gradient).wait().chunk(4)[link.rank].clone()
    return sums


def test_the_benchmarks_simulation_gives_the_bits_of_real_ranks():
    ranks = workers.run(4, reduce_on_real_ranks, nodes=2)
    whole = {name: torch.cat([rank[name] for rank in ranks]) for name in ranks[0]}
    assert same(whole, reduction_error.all_to_all(randn(4, 8, 200), per_node=2))


@pytest.mark.parametrize("ranks", [4, 128])
def test_the_error_does_not_grow_with_the_number_of_ranks(ranks):
    row = reduction_error.measure(0.3 * randn(32, 128, seed=1) + randn(ranks, 32, 128))
    assert all(row["all_to_all"][name] < target for name, target in reduction_error.TARGETS.items())
    assert row["post_scaling"]["overflow"] > row["automatic_scaling"]["overflow"]
    assert row["automatic_scaling"]["ring_error"] > row["automatic_scaling"]["error"]
