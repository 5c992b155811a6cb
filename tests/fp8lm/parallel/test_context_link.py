"""The context link around real attention kernels, among one rank: all that one GPU can show of it."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.in_process import open_trainer
from fp8.distributed.link import Link
from megatron.fp8lm.model.attention import attend, attend_packed
from megatron.fp8lm.model.build import channel_over
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.span_attention import attend_spans
from megatron.fp8lm.parallel.context_parallel import context_parallel
from tests.fp8.measures import error, randn
from tests.fp8lm.model.test_packing import ON_GPU, POSITIONS, heads
from tests.training_runs import TINY


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=ON_GPU)])
def device(request):
    with open_trainer(f"{TINY} --num-layers 1 --distributed-backend {request.param}") as trainer:
        yield trainer.topology.device


def whole_attention(device, *, packed):
    options = {"dropout": 0.0, "backend": "auto"}
    if packed:
        return functools.partial(attend_packed, packing=Packing.of(POSITIONS, device), **options)
    return functools.partial(attend, **options)


def both_passes(attention, device, dtype):
    inputs = heads(device, dtype)
    out = attention(*inputs)
    grads = torch.autograd.grad(out, inputs, randn(*out.shape).to(out))
    return [x.detach().float().cpu() for x in (out, *grads)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("method", ["a2a", "all_gather"])
def test_attention_over_the_link_is_within_its_rounding(device, method, packed):
    cpu = torch.device("cpu")
    expected = both_passes(whole_attention(cpu, packed=packed), cpu, torch.float32)
    for fmt, recomputed in ("native", False), ("int8", False), ("int8", True):
        shard = context_parallel(method, channel_over(Link(), fmt), POSITIONS.shape[1])
        attention = whole_attention(device, packed=packed)
        if method == "all_gather":
            attention = functools.partial(attend_spans, spans=shard.spans, **attention.keywords)
        if recomputed:
            attention = functools.partial(checkpoint, attention, use_reentrant=False)
        found = both_passes(functools.partial(shard.attend, attention), device, torch.bfloat16)
        assert max(map(error, found, expected)) < (0.01 if fmt == "native" else 0.025), (fmt, recomputed)
