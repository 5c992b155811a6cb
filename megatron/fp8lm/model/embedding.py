"""Token and position embeddings. The vocabulary is divided among the tensor-parallel ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fp8.linear.function import Split
from fp8.parameter.tensors import Weight
from fp8.quantization import as_tensor
from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.parameters import Declared, Partition, SummedOver

# PyTorch's CUDA kernel adds up to this many rows in their own dtype, and more in FP32. The CPU's never widens.
_MOST_IDS_SUMMED_NARROW = 3072


def _sum_by_id(rows: torch.Tensor, ids: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """A table of `count` rows in `dtype` from sums of FP32 `rows`, with no FP32 copy of the table and no host wait."""
    places = torch.searchsorted(ids.sort().values, ids)  # below len(ids), and equal only for equal ids
    sums = torch.ops.aten.embedding_dense_backward(rows, places, len(ids), -1, False).to(dtype)
    return sums.new_zeros(count, rows.shape[1]).index_copy_(0, ids, sums[places])  # repeated ids write the same row


class _Lookup(torch.autograd.Function):
    """Each rank looks up the ids that it holds, zeros for the rest, and the ranks' results are summed."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor, split: Split | None) -> torch.Tensor:
        flat, foreign = ids.reshape(-1), None
        if split is not None:
            flat = flat - split.channel.link.rank * len(weight)
            foreign = (flat < 0) | (flat >= len(weight))
            flat = flat.masked_fill(foreign, 0)
        rows = weight.rows(flat) if isinstance(weight, Weight) else weight.index_select(0, flat)
        if split is not None and foreign is not None:
            rows = split.reduce_now(rows.masked_fill_(foreign[:, None], 0))
        ctx.save_for_backward(flat, foreign)
        ctx.split, ctx.count = split, len(weight)
        return rows.view(-1, *ids.shape[1:], rows.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        flat, foreign = ctx.saved_tensors
        # A frequent token's sum is too long for 16 bits.
        widen = grad.is_cpu or len(flat) <= _MOST_IDS_SUMMED_NARROW
        dtype = torch.float32 if widen else grad.dtype
        rows = grad.flatten(0, -2)
        rows = as_tensor(rows if ctx.split is None else ctx.split.gather(rows), dtype)
        if foreign is not None:
            rows = rows.masked_fill(foreign[:, None], 0)
        if widen:
            return _sum_by_id(rows, flat, ctx.count, grad.dtype), None, None
        return torch.ops.aten.embedding_dense_backward(rows, flat, ctx.count, -1, False), None, None


class Table(nn.Module):
    def __init__(self, partition: Partition, std: float, split: Split | None) -> None:
        super().__init__()
        summed_over: SummedOver = "sequence" if partition.axis is None else "none"
        self.weight: Any = Declared(partition, "embedding", std, summed_over=summed_over)
        self.split = split

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return _Lookup.apply(self.weight, ids, self.split)


class Embedding(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, model = context, context.model
        self.word_embeddings = Table(context.vocabulary(), model.init_method_std, context.split("row"))
        self.position_embeddings = None
        if model.position_embedding_type == "learned_absolute":
            positions = Partition((model.max_position_embeddings, model.hidden_size))
            self.position_embeddings = Table(positions, model.init_method_std, None)

    def forward(self, tokens: torch.Tensor, packing: Packing | None = None) -> torch.Tensor:
        """[batch, sequence] ids to [sequence, batch, hidden]; under sequence parallelism, this rank's positions."""
        x = self.word_embeddings(tokens.t())
        if self.context.model.scale_embeddings:
            x = x * x.new_full((), x.shape[-1] ** 0.5)  # Gemma's factor is rounded to the model's dtype
        if self.position_embeddings is not None:
            first = self.context.channel.link.rank * len(x) if self.context.sequence_parallel else 0
            if packing is None:
                positions = torch.arange(first, first + len(x), device=x.device)[:, None]
            else:
                positions = packing.positions[first : first + len(x)]
            x = x + self.position_embeddings(positions)
        return self.context.hidden_dropout(x, self.training)
