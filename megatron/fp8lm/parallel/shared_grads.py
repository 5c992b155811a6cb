"""Parameters that several model-parallel ranks hold, and of whose gradient each computes only a part.

Each says so itself, in its declaration's `summed_over`.
"""

from __future__ import annotations

from collections.abc import Sequence

from fp8.distributed.channel import Channel
from fp8.formats import E4M3
from fp8.parameter.main_grad import sum_across_ranks
from fp8.parameter.state import ParameterState
from fp8.recipe import Recipe
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS, Entry
from megatron.fp8lm.parallel.topology import Topology


class SharedGradients:
    """Sums those parts before the data-parallel reduction. Every holder gets the same bits, so copies never drift."""

    def __init__(
        self, entries: Sequence[Entry], topology: Topology, recipe: Recipe, sequence: bool, tied: bool
    ) -> None:
        """Under `sequence` parallelism each rank sees some tokens; `tied` embeddings sit on two pipeline stages."""
        wanted = () if topology.tp_size == 1 else ("tensor", "sequence") if sequence else ("tensor",)
        replicated = [entry for entry in entries if entry.partition.axis is None and entry.summed_over in wanted]
        self._vectors = [entry.slot for entry in replicated if entry.slot.parameter.dim() == 1]
        self._exact = Channel(topology.tensor, None)
        # Rows of an embedding's gradient differ by orders of magnitude, which E4M3 covers whatever the link's format.
        link_format = recipe.sequence_link if sequence else recipe.tensor_link
        across_tokens = Channel(topology.tensor, None if link_format == "native" else E4M3)
        self._matrices = [
            (entry.slot, self._exact if entry.kind == "vector" else across_tokens)  # a router's state is FP32
            for entry in replicated
            if entry.slot.parameter.dim() > 1
        ]
        if tied and topology.tied is not None:
            across_stages = Channel(topology.tied, None if recipe.pipeline_link == "native" else E4M3)
            self._matrices += [(entry.slot, across_stages) for entry in entries if entry.name == WORD_EMBEDDINGS]

    @property
    def slots(self) -> list[ParameterState]:
        return self._vectors + [slot for slot, _ in self._matrices]

    def sum_gradients(self) -> None:
        for slot in self.slots:
            slot.require_gradient()
        if self._vectors:
            sum_across_ranks([slot.grad for slot in self._vectors], self._exact.all_reduce_now)
        for slot, channel in self._matrices:
            sum_across_ranks([slot.grad], channel.all_reduce_now)
