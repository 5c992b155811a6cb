"""What every layer is built from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F

from fp8 import _torch_private as private
from fp8.distributed.channel import Channel
from fp8.kernels.arguments import Dropout, Noise
from fp8.linear.function import Split
from fp8.recipe import Recipe
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.experts.balance import Balance
from megatron.fp8lm.model.parameters import Partition
from megatron.fp8lm.parallel.context_parallel import ContextParallel
from megatron.fp8lm.parallel.expert_parallel import ExpertParallel


def _draw() -> int:
    with private.unset_fake_temporarily():
        return int(torch.randint(1 << 31, (), device="cpu"))


@dataclass(frozen=True)
class Context:
    model: ModelConfig
    recipe: Recipe
    dtype: torch.dtype
    device: torch.device
    channel: Channel  # to the other tensor-parallel ranks
    sequence_parallel: bool
    vocab_size: int
    fp8_layers: range  # the others keep the model's dtype
    recompute_attention: bool = False
    window: int | None = None  # in a layer's own context: the tokens that a query sees, its own included
    context_parallel: ContextParallel | None = None  # a layer then has only the tokens of its `spans`
    expert_parallel: ExpertParallel = field(default_factory=ExpertParallel)
    balance: Balance | None = None  # the routers' tallies and auxiliary losses, in a model that has experts
    recompute_experts: bool = False

    @property
    def tp_size(self) -> int:
        return self.channel.link.size

    @property
    def saves_fp8(self) -> bool:
        """Whether the FP8 layers keep the inputs of norms and activation functions in E4M3."""
        return self.recipe.activations == "e4m3"

    def partition(self, shape: tuple[int, ...], axis: int, **options: Any) -> Partition:
        """This rank's piece of a parameter that the tensor-parallel ranks divide along `axis`."""
        return Partition(shape, axis, self.channel.link.rank, self.tp_size, **options)

    def vocabulary(self) -> Partition:
        """This rank's rows of the embedding or of the output layer."""
        multiple = self.model.make_vocab_size_divisible_by * self.tp_size
        padded = -(-self.vocab_size // multiple) * multiple
        return self.partition((self.vocab_size, self.model.hidden_size), 0, padded=padded)

    def split(self, kind: Literal["column", "row"]) -> Split | None:
        return Split(kind, self.channel, self.sequence_parallel) if self.tp_size > 1 else None

    @contextlib.contextmanager
    def own_randomness(self, wanted: bool) -> Iterator[None]:
        """Tensor-parallel ranks draw the same numbers, except in this context.

        Its seed comes from the CPU's generator, which recomputation restores and which the GPU need not be asked for.
        """
        if not wanted or self.tp_size == 1:
            yield
            return
        cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        with private.unset_fake_temporarily():
            seed, state = _draw(), generator.get_state()
        generator.manual_seed(seed + self.channel.link.rank)
        try:
            yield
        finally:
            generator.set_state(state)

    def residual_dropout(self, tokens: int, training: bool) -> Dropout | None:
        """The mask for what a layer adds to this rank's `tokens`. Like the seed above, its key comes from the CPU."""
        if not training or not self.model.hidden_dropout:
            return None
        first_row = self.channel.link.rank * tokens if self.sequence_parallel else 0
        return Dropout(self.model.hidden_dropout, Noise(_draw(), first_row))

    def hidden_dropout(self, x: torch.Tensor, training: bool) -> torch.Tensor:
        if not training or not self.model.hidden_dropout:
            return x
        with self.own_randomness(wanted=self.sequence_parallel):
            return F.dropout(x, self.model.hidden_dropout)
