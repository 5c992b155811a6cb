import pytest

from benchmarks.communication.replicas import MOST_CALLS, Exchange


@pytest.mark.parametrize("setting", ["O4", "O0", "O4, one scale a weight", "O4, not sharded"])
def test_the_hosts_work_does_not_grow_with_the_replicas(setting):
    """In buckets of one size, which is harder than the default: that grows with the replicas."""
    few, many = (Exchange(setting, replicas, 2, 200_000_000).counts() for replicas in (32, 1024))
    assert many["calls"] <= MOST_CALLS * few["calls"]
    # The one owner of a matrix gets a piece from each rank that summed it, in each of the three buckets.
    assert many["pieces"] <= few["pieces"] + 3 * 1024 * ("one scale" in setting)


def test_no_receiver_takes_in_much_more_than_the_mean():
    exchange = Exchange("O4", 1024)
    assert exchange.busiest_receiver() < 1.1 and exchange.busiest_receiver(by_owner=True) > 2
