import itertools

import pytest
import torch
import torch.nn.functional as F

from fp8 import Recipe
from fp8.distributed import Link
from fp8.distributed.channel import Channel
from fp8.formats import E4M3, INT8
from fp8.linear.activations import compact
from fp8.linear.function import Split, linear
from fp8.linear.gemms import product_for
from tests import workers
from tests.fp8.distributed.test_collectives import everyone
from tests.fp8.measures import error, randn, same

CPU = torch.device("cpu")
CASES = [  # product, link format, the largest error
    ({}, None, 1e-5),
    ({}, INT8, 0.03),
    ({"product": "e4m3"}, None, 0.09),
    ({"product": "e4m3"}, E4M3, 0.11),
    ({"product": "hybrid"}, E4M3, 0.14),
    ({"product": "e4m3", "scaling": "tensorwise"}, E4M3, 0.11),
    ({"product": "hybrid", "scaling": "delayed"}, INT8, 0.14),
]


def check_block():
    """A norm, a column layer, an activation function and a row layer, against one process."""
    link = Link()
    size, rank = link.size, link.rank
    shapes = (5 * size, 2, 136), (72 * size, 136), (72 * size,), (136, 72 * size), (136,)
    whole = [(randn(*shape, seed=i) * (0.1 if i else 1)).requires_grad_() for i, shape in enumerate(shapes)]
    dy = randn(*shapes[0], seed=9)

    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    expected = F.linear(F.gelu(F.linear(norm(whole[0]), *whole[1:3])), *whole[3:])
    expected_grads = torch.autograd.grad(expected, whole, dy)

    for (options, fmt, limit), sequence, small in itertools.product(CASES, (False, True), (False, True)):
        tokens = 0 if sequence else None
        axes = tokens, 0, 0, 1, None

        def mine(tensor, axis):
            return tensor if axis is None else tensor.chunk(size, axis)[rank].contiguous()

        def apply(function, x, small=small):
            return compact(function, x) if small else (function(x), None)

        own = [mine(tensor.detach(), axis).requires_grad_() for tensor, axis in zip(whole, axes, strict=True)]
        y = own[0]
        for kind, function, parameters in (("column", norm, own[1:3]), ("row", F.gelu, own[3:])):
            y, origin = apply(function, y)
            split = Split(kind, Channel(link, fmt), sequence)
            y = linear(y, *parameters, product_for(Recipe(**options), CPU), split=split, origin=origin)
        grads = list(torch.autograd.grad(y, own, mine(dy, tokens)))
        if sequence:  # each rank saw its own tokens only
            grads[-1] = sum(everyone(grads[-1]))
        else:
            assert all(same((y, grads[0]), other) for other in everyone((y.detach(), grads[0])))
        assert error(y, mine(expected, tokens)) < limit
        for grad, reference, axis in zip(grads, expected_grads, axes, strict=True):
            assert error(grad, mine(reference, axis)) < limit + 0.05 * small, (options, fmt, sequence, small, axis)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_column_and_row_layers_match_one_process(size):
    workers.run(size, check_block)


def gather_unequal_shards():
    channel = Channel(Link(), E4M3)
    shards = [randn(4, 200, seed=rank).clamp(-1, 1) * amax for rank, amax in enumerate((1, 100))]
    gathered = channel.all_gather(channel.encode(shards[channel.link.rank])).wait().dequantize()
    assert all(error(part, shard) < 0.05 for part, shard in zip(gathered.chunk(2), shards, strict=True))
    return gathered


def test_shards_of_very_different_size_decode_alike_on_both_ranks():
    assert same(*workers.run(2, gather_unequal_shards))
