"""Micro-batches in Megatron's order, read ahead by threads.

A sample is a few slices of a file, so threads keep up, and they have none of the faults of DataLoader's processes:
a signal to the process group cannot kill them, they cannot outlive the trainer, and nothing draws a random seed.
"""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

_BATCHES_AHEAD_PER_WORKER = 2


class Samples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> dict[str, torch.Tensor]: ...


@dataclass(frozen=True)
class Batch:
    """CPU tensors of shape [micro-batch, sequence]."""

    tokens: torch.Tensor  # int64
    labels: torch.Tensor  # int64, the token after each of `tokens`
    loss_mask: torch.Tensor  # float32
    positions: torch.Tensor | None = None  # int64, in rows of several examples: zero where one starts
    padding: torch.Tensor | None = None  # bool, in such rows: true after the last example


def batches(
    dataset: Samples,
    *,
    consumed_samples: int,
    micro_batch_size: int,
    dp_rank: int,
    dp_size: int,
    num_workers: int,
    pin_memory: bool,
) -> Generator[Batch, None, None]:
    """This rank's micro-batches from sample `consumed_samples` on, for as long as every rank can have a whole one.

    The ranks take consecutive samples in turn, so a global batch is the same run of samples under every layout.
    With `num_workers` 0 the caller's thread reads. Closing or dropping the iterator stops the threads.
    """
    if not (0 <= dp_rank < dp_size and micro_batch_size > 0 and consumed_samples >= 0 and num_workers >= 0):
        raise ValueError(f"invalid {dp_rank=}, {dp_size=}, {micro_batch_size=}, {consumed_samples=} or {num_workers=}")
    stride, offset = micro_batch_size * dp_size, micro_batch_size * dp_rank
    starts = range(consumed_samples + offset, len(dataset) - stride + offset + 1, stride)
    # The current device is per thread; pinning from a fresh thread would open a context on device 0 in every rank.
    device = torch.cuda.current_device() if pin_memory else None

    def read(start: int) -> Batch:
        samples = [dataset[index] for index in range(start, start + micro_batch_size)]
        # NumPy stacks on this thread alone, where torch would start an OpenMP team for each reader.
        fields = [
            torch.from_numpy(np.stack([sample[name].numpy() for sample in samples]))
            for name in ("tokens", "labels", "loss_mask", "positions", "padding")
            if name in samples[0]
        ]
        if device is None:
            return Batch(*fields)
        torch.cuda.set_device(device)
        return Batch(*(field.pin_memory() for field in fields))

    return _read_ahead(read, starts, num_workers) if num_workers else (read(start) for start in starts)


def _read_ahead(read: Callable[[int], Batch], starts: range, workers: int) -> Generator[Batch, None, None]:
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fp8lm-loader")
    pending: deque[Future[Batch]] = deque()
    try:
        for start in starts:
            pending.append(pool.submit(read, start))
            if len(pending) > _BATCHES_AHEAD_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may run this on one of the pool's own threads.
        pool.shutdown(wait=False, cancel_futures=True)
