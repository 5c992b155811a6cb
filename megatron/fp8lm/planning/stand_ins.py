"""What stands in for a GPU and for the other ranks during a trace.

Meta tensors take the branches that GPU tensors take in our code. Inside PyTorch they do not, so the few functions for
which CUDA has a fused operator are pointed at it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.nn.functional as F

from fp8 import _torch_private as private
from fp8.distributed.link import Link, Pending, Stages
from fp8.experts.forecast import Forecast, even_counts
from megatron.fp8lm.planning.cost import Collective, Launch, Transfer
from megatron.fp8lm.planning.recorder import Recorder

T = TypeVar("T")


@contextlib.contextmanager
def cuda_operators() -> Iterator[None]:
    unfused = F.scaled_dot_product_attention

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
        backends, dropout = torch.backends.cuda, options["dropout_p"]
        if options.get("attn_mask") is not None:
            return unfused(q, k, v, **options)
        if q.dtype != torch.float32 and (backends.flash_sdp_enabled() or backends.cudnn_sdp_enabled()):
            return private.cuda_flash_attention(q, k, v, dropout, True)[0]
        if backends.mem_efficient_sdp_enabled() and k.shape == q.shape:
            return private.cuda_efficient_attention(q, k, v, None, True, dropout, True)[0]
        return unfused(q, k, v, **options)

    fused = mock.patch.multiple(
        F,
        scaled_dot_product_attention=attention,
        dropout=lambda x, p: torch.native_dropout(x, p, True)[0],
    )
    no_autocast = mock.patch.multiple(  # the trainer never turns it on, and asking about meta tensors is an error
        torch,
        is_autocast_enabled=lambda kind="": False,
        get_autocast_dtype=lambda kind: torch.bfloat16,
        autocast=lambda *args, **kwargs: contextlib.nullcontext(),
    )
    with fused, no_autocast:
        yield


class TracedRouting(Forecast):
    """Records the host's waits. This rank's experts get `imbalance` times their share, or all that they could."""

    def __init__(self, recorder: Recorder, imbalance: float) -> None:
        self._recorder, self._imbalance = recorder, imbalance

    def counts(self, choices: int, experts: int) -> list[int]:
        self._recorder.wait()
        return super().counts(choices, experts)

    def traffic(self, tokens: int, top_k: int, experts: int, ranks: int) -> tuple[list[int], list[int], list[int]]:
        self._recorder.wait()
        sent, received, counts = super().traffic(tokens, top_k, experts, ranks)
        received = [min(tokens, math.ceil(rows * self._imbalance)) for rows in received]
        choices = min(tokens * ranks * min(top_k, experts), math.ceil(sum(counts) * self._imbalance))
        return sent, received, even_counts(choices, experts)


class _Transfer:
    """A backend's handle, which keeps tensors alive for as long as the caller keeps it."""

    def __init__(self, *held: torch.Tensor) -> None:
        self._held = held

    def wait(self) -> None:
        """It has arrived."""


class MeanLink(Link):
    """Meters what the group's ranks send on average, so that one rank speaks for all even where shares are uneven.

    It also holds the memory that gloo or NCCL would, and the fake backend does not.
    """

    averages = True  # false while every rank sends alike, though not to all

    def exchange(self, send: torch.Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Stages[Any]:
        self.meter.sent += self.averages * (send_sizes[self.rank] - sum(send_sizes) // self.size)
        received = Pending(super().exchange(send, send_sizes, receive_sizes)).wait()
        yield _Transfer(received, send) if send.is_cpu else _Transfer(received)  # NCCL lets inputs go on waiting
        return received

    def exchange_equal(self, send: torch.Tensor) -> Stages[Any]:
        received = Pending(super().exchange_equal(send)).wait()
        yield _Transfer(received, send) if send.is_cpu else _Transfer(received)
        return received

    def gather_equal(self, own: torch.Tensor) -> Stages[Any]:
        gathered = Pending(super().gather_equal(own)).wait()
        if own.is_cpu:
            torch.empty_like(gathered)  # gloo gathers into a buffer of its own, and copies from there
        yield _Transfer(gathered)
        return gathered

    def gather_flat(self, own: torch.Tensor, sizes: Sequence[int]) -> Stages[Any]:
        self._meter_mean_share(own, sizes)
        return super().gather_flat(own, sizes)

    def gather(self, own: torch.Tensor, sizes: Sequence[int]) -> Stages[Any]:
        self._meter_mean_share(own, sizes)
        return super().gather(own, sizes)

    def _meter_mean_share(self, own: torch.Tensor, sizes: Sequence[int]) -> None:
        self.meter.sent += (self.size - 1) * (sum(sizes) - self.size * own.numel()) // self.size


class _Queued(Pending[T]):
    """As on a side stream: all stages have been queued, and only the inputs and the result are still held."""

    def __init__(self, stages: Stages[T], keep: object, on_wait: Callable[[], None]) -> None:
        self._value, self._inputs, self._on_wait = Pending(stages).wait(), keep, on_wait

    def advance(self) -> None:
        """Nothing is left to start."""

    def wait(self) -> T:
        self._on_wait()
        self._inputs, self._on_wait = None, lambda: None
        return self._value


class GpuLink(MeanLink):
    """With `bytes_per_s`, the link's quoted rate, each wait is recorded with the computation that could have hidden it.

    Without, the link's kernels are set aside and its time is left to the caller, who knows the whole job.
    """

    def __init__(
        self, link: Link, recorder: Recorder, bytes_per_s: float | None, latency: float = 0.0, name: str = "tensor"
    ) -> None:
        """`latency` is added to each message, beyond the one that a plan assumes."""
        super().__init__(link.group, link.meter)
        self._recorder, self._bytes_per_s, self._latency = recorder, bytes_per_s, latency
        self._name = name

    def run(self, stages: Stages[T], device: torch.device) -> T:
        return self._queue(stages, None).wait()

    def start(self, stages: Stages[T], device: torch.device, keep: object = None) -> Pending[T]:
        with self._recorder.on_stream(self):
            return self._queue(stages, keep)

    def _queue(self, stages: Stages[T], keep: object) -> Pending[T]:
        if self._bytes_per_s is None:
            with self._recorder.aside():
                return _Queued(stages, keep, lambda: None)
        demands, sent = self._recorder.demands, self.meter.sent
        first = len(demands)

        def arrive() -> None:
            collectives = sum(isinstance(demand, Collective) for demand in demands[first:queued])
            meanwhile = tuple(demand for demand in demands[queued:] if isinstance(demand, Launch))
            demands.append(Transfer(seconds, collectives, meanwhile, self._name))

        pending = _Queued(stages, keep, arrive)
        queued, seconds = len(demands), self._latency + (self.meter.sent - sent) / self._bytes_per_s
        return pending
