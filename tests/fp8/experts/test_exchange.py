"""Experts divided among real processes, against one process."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from fp8.distributed.all_to_all import Message
from fp8.distributed.link import Link
from fp8.experts import ExpertLinks
from fp8.qtensor import QTensor
from fp8.recipe import Recipe
from tests import workers
from tests.fp8.experts.layers import computed, draw, plain
from tests.fp8.measures import error, randn, same

RANKS = 3
FP8 = Recipe(product="e4m3")
TRANSFERS = "dispatch", "combine", "combine_grad", "dispatch_grad"
ONE_BYTE = dict(zip(TRANSFERS, ("e4m3", "int8-hadamard") * 2, strict=True))
BY_TOKEN = "x", "gates", "choices", "dy"
SHARES = 70, 0, 170  # of the tokens


def whole(routing):
    layer = draw(tokens=sum(SHARES), hidden=256, experts=6, top_k=1 if routing == "one expert" else 3, biases=True)
    if routing == "uneven":
        layer["choices"][::5, 1] = -1
    else:
        layer["choices"].fill_(3 if routing == "one expert" else -1)
    return layer


def cases():
    """Each has a routing, a recipe, a dtype and the transfers' formats."""
    found = {routing: (routing, None, torch.float32, {}) for routing in ("uneven", "one expert", "none")}
    found |= {f"{name} in fp8": (name, FP8, torch.bfloat16, ONE_BYTE) for name in ("uneven", "one expert", "none")}
    found |= {name: ("uneven", None, torch.float32, {name: "int8"}) for name in TRANSFERS}
    found["bf16"] = "uneven", None, torch.bfloat16, {}
    found["fp8 GEMMs"] = "uneven", FP8, torch.float32, {}
    found["fp8 GEMMs on what arrives"] = "uneven", FP8, torch.float32, {"dispatch": "e4m3", "combine_grad": "e4m3"}
    return found


def on_each_rank():
    rank = dist.get_rank()
    results = {}
    for case, (routing, recipe, dtype, formats) in cases().items():
        layer = whole(routing)
        layer |= {name: layer[name].split(SHARES)[rank] for name in BY_TOKEN}
        layer |= {name: layer[name].chunk(RANKS)[rank] for name in ("w1", "w2", "b1", "b2")}
        link = Link()
        seen = []
        link.probe = SimpleNamespace(encoded=lambda a, b, seen=seen: seen.append(error(b.dequantize(), a.data)))
        results[case] = computed(layer, recipe, dtype, links=ExpertLinks(link, **formats)), link.meter.sent, seen
    return results


@pytest.fixture(scope="module")
def results():
    ranks = workers.run(RANKS, on_each_rank)
    return {
        case: SimpleNamespace(
            tensors={name: torch.cat([rank[case][0][name] for rank in ranks]) for name in ranks[0][case][0]},
            sent=sum(rank[case][1] for rank in ranks),
            probed=ranks[0][case][2],
        )
        for case in cases()
    }


def errors(results, case):
    return {name: error(results[case].tensors[name], value) for name, value in plain(whole(cases()[case][0])).items()}


@pytest.mark.parametrize("routing", ["uneven", "one expert", "none"])
def test_ranks_equal_one_process_whatever_the_routing(results, routing):
    assert max(errors(results, routing).values()) < 2e-6
    assert max(errors(results, f"{routing} in fp8").values()) < 0.085


@pytest.mark.parametrize(
    ("transfer", "changed"),
    [
        ("dispatch", {"y", "x", "gates", "w1", "w2", "b1"}),
        ("combine", {"y"}),
        ("combine_grad", {"x", "gates", "w1", "w2", "b1", "b2"}),
        ("dispatch_grad", {"x"}),
    ],
)
def test_each_transfer_has_its_own_format(results, transfer, changed):
    assert {name for name, found in errors(results, transfer).items() if 1e-3 < found < 0.02} == changed
    assert len(results[transfer].probed) == 1 and 0.003 < results[transfer].probed[0] < 0.01


def test_dispatched_bytes_are_not_rounded_again(results):
    own, arrived = results["fp8 GEMMs"].tensors, results["fp8 GEMMs on what arrives"].tensors
    assert all(same(own[name], arrived[name]) for name in ("y", "x", "w1", "w2", "b1"))


def test_a_token_goes_once_to_a_rank_at_one_byte_a_value(results):
    choices = whole("uneven")["choices"]
    homes = torch.arange(RANKS).repeat_interleave(torch.tensor(SHARES))
    rows = sum(int(((choices // 2 == rank).any(1) & (homes != rank)).sum()) for rank in range(RANKS))
    counts, choices_and_gates = RANKS * (RANKS - 1) * 3 * 4, 20 + 12
    assert results["bf16"].sent == counts + rows * (4 * 512 + choices_and_gates)
    assert results["uneven in fp8"].sent == counts + rows * (4 * (256 + 8) + choices_and_gates)


@pytest.mark.parametrize("columns", [256, 96])
def test_the_transform_spreads_outliers_and_is_inverted_after_the_sum(columns):
    x = randn(64, columns)
    x[:, 7::100] *= 40
    found = {}
    for name in ("e4m3", "int8", "int8-hadamard"):
        message = Message.empty(64, columns, name, x.dtype, x.device)
        message.write(QTensor(x), torch.arange(64, dtype=torch.int32)[:, None])
        pairs = torch.arange(64, dtype=torch.int32).view(32, 2)
        found[name] = error(message.read(x.dtype, pairs), x.view(32, 2, columns).sum(1))
    assert found["int8-hadamard"] < found["int8"] / 2 < found["e4m3"] / 2
