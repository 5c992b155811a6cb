"""The guard of a predicted scale, on every backend."""

import math

import pytest
import torch

from fp8.formats import E4M3, Block
from fp8.kernels import producers
from fp8.kernels.arguments import Norm, Outputs
from fp8.qtensor import QTensor
from tests.fp8.kernels.cases import assert_same

LARGEST = torch.finfo(torch.float32).max


def recast(x, amax, bound, guard):
    target, transposed = (QTensor.empty(*shape, E4M3, Block.TENSOR, x.device) for shape in (x.shape, x.t().shape))
    producers.recast(QTensor(x), Outputs(target, transposed, amax, bound, guard=guard))
    return [*target.tensors(), *transposed.tensors()]


def _norm(x):
    return Norm(x[0], None, torch.ones(len(x), 2, device=x.device), 1e-5, centred=True)


def add_norm(x, amax, bound, guard):
    target, total = QTensor.empty(*x.shape, E4M3, Block.TENSOR, x.device), torch.empty_like(x)
    producers.add_norm(x, x, total=total, norm=_norm(x), target=target, amax=amax, bound=bound, guard=guard)
    return [*target.tensors(), total]


def norm_backward(x, amax, bound, guard):
    target, total = QTensor.empty(*x.shape, E4M3, Block.TENSOR, x.device), torch.empty_like(x)
    sums = torch.empty(3, len(x), x.shape[1], device=x.device)
    producers.norm_backward(x, QTensor(x), _norm(x), x, total, sums, None, target, amax, bound, guard)
    return [*target.tensors(), total, sums]


def _bits(tensors):
    return [tensor.cpu().float().nan_to_num(-1.0).flatten().view(torch.int32) for tensor in tensors]


@pytest.mark.parametrize("call", [recast, add_norm, norm_backward])
def test_an_unfit_bound_gives_way_to_twice_the_amax_and_is_counted(call, device):
    x = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    own, guard = torch.zeros(1, device=device), torch.zeros(3, device=device)
    call(x, own, torch.ones(1, device=device), None)
    # The bound and the one that serves, in amaxes, and the repairs so far.
    for predicted, served, repairs in (0, 2, 0), (1, 1, 0), (0.01, 2, 1), (16, 16, 1), (17, 2, 2):
        amax, bound = torch.zeros(1, device=device), predicted * own
        assert_same(_bits(call(x, amax, bound, guard)), _bits(call(x, None, served * own, None)), predicted)
        assert guard[2] == repairs and amax == own and bound == predicted * own


@pytest.mark.parametrize(
    ("value", "bound", "served"),
    [
        (448.0, 300.0, 300.0),  # above the bound, but within its scale's range
        (448.5, 300.0, 897.0),
        (0.0, 5.0, 5.0),
        (0.0, 0.0, 0.0),
        (math.inf, 5.0, 5.0),
        (math.nan, 5.0, 5.0),
        (3e38, 5.0, LARGEST),
        (1.0, math.inf, 2.0),
    ],
)
def test_the_guard_at_the_ends_of_the_range(value, bound, served, device):
    x, guard, amax = (torch.zeros(shape, device=device) for shape in ((3, 20), 3, 1))
    x[2, 7] = -value
    got = recast(x, amax.fill_(2), torch.tensor(bound, device=device), guard)
    assert_same(_bits(got), _bits(recast(x, None, torch.tensor(served, device=device), None)), value)
    assert guard[0] == 0 and guard[2] == (served != bound)
    assert_same(_bits([amax]), _bits([torch.tensor(value).clamp_min(2)]), "amax")


def test_a_repair_reaches_every_block_of_a_large_grid(device):
    x = torch.randn(3, 128 * 120, generator=torch.Generator().manual_seed(0)).to(device)
    got = recast(x, None, torch.tensor(1e-3, device=device), torch.zeros(3, device=device))
    assert_same(_bits(got), _bits(recast(x, None, 2 * x.abs().amax(), None)), "a wide matrix")
