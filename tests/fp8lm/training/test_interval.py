from unittest import mock

import torch
import torch.distributed as dist

from megatron.fp8lm.metrics.reports import GpuMemory
from megatron.fp8lm.training.interval import GpuMemoryGauge
from tests import workers


def _two_readings():
    rank = dist.get_rank()
    retries = iter([(7, 9, 9), (0, 1, 1)][rank])
    with mock.patch.multiple(
        torch.cuda,
        memory_stats=lambda device: {"num_alloc_retries": next(retries)},
        max_memory_reserved=lambda device: (70 + rank) << 30,
        mem_get_info=lambda device: ((3 + rank) << 30, 80 << 30),
    ):
        gauge = GpuMemoryGauge(torch.device("cuda", rank), None)
        return gauge.read(), gauge.read()


def test_gpu_memory_is_the_worst_of_any_rank_and_counts_only_new_retries():
    assert workers.run(2, _two_readings) == [(GpuMemory(71 << 30, 3 << 30, 2), GpuMemory(71 << 30, 3 << 30, 0))] * 2
