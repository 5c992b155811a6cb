"""The largest attention logit of each layer, which fused attention never shows. Its growth often precedes a spike."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from megatron.fp8lm.model.build import Model
from megatron.fp8lm.model.modules import CoreAttention
from megatron.fp8lm.model.packing import Packing

BLOCK_LOGITS = 1 << 24  # that exist at once, in FP32


@torch.no_grad()
def raise_to_largest_logit(
    largest: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    spans: Sequence[range] | None = None,
    packing: Packing | None = None,
    window: int | None = None,
    scale: float | None = None,
) -> None:
    """Raise `largest` to the largest scaled q·k among the pairs that attend, without waiting for the device.

    Heads are [sequence, batch, heads, channels]. `k` has every position, and `q` those of `spans`, or else all.
    """
    (length, batch, groups, channels), heads = k.shape, q.shape[2]
    side = max(1, math.isqrt(BLOCK_LOGITS // (batch * heads)))
    positions = torch.arange(length, device=k.device)
    # The first position that each query sees, [batch or 1, sequence].
    oldest = (positions - (window or length) + 1)[None]
    if packing is not None:
        flat = torch.arange(batch * length, dtype=packing.bounds.dtype, device=k.device)
        starts = packing.bounds[torch.searchsorted(packing.bounds, flat, right=True) - 1].view(batch, length)
        oldest = torch.maximum(oldest, starts % length)
    reach = min(window or length, length if packing is None else max(packing.lengths))
    spans = spans or [range(length)]
    for span, queries in zip(spans, q.split([len(span) for span in spans]), strict=True):
        for top, block in zip(range(span.start, span.stop, side), queries.split(side), strict=True):
            rows = slice(top, top + len(block))
            grouped = block.float().unflatten(2, (groups, -1)).permute(1, 2, 3, 0, 4).flatten(2, 3)
            for left in range(max(0, top - reach + 1), rows.stop, side):
                columns = slice(left, min(left + side, rows.stop))
                logits = grouped @ k[columns].float().permute(1, 2, 3, 0)
                best = logits.view(batch, heads, len(block), -1).amax(1)
                unseen = (positions[columns] > positions[rows, None]) | (positions[columns] < oldest[:, rows, None])
                found = best.masked_fill_(unseen, -math.inf).amax() * (scale or channels**-0.5)
                torch.maximum(largest, found, out=largest)


class LogitSurvey:
    """Made before a step and finished after it, on every rank. It sees every micro-batch."""

    def __init__(self, model: Model) -> None:
        self._largest = torch.full((model.context.model.num_layers,), -math.inf, device=model.context.device)
        self._watched: list[CoreAttention] = []
        for chunk in model.chunks:
            for number, layer in enumerate(chunk.decoder.layers, chunk.first_layer):
                for module in layer.modules():
                    if isinstance(module, CoreAttention):
                        module.watch_logits = functools.partial(raise_to_largest_logit, self._largest[number])
                        self._watched.append(module)

    def stop(self) -> None:
        for module in self._watched:
            module.watch_logits = None

    def finish(self) -> dict[str, float]:
        """Collective. By layer. A NaN counts as infinite, and a layer with an attention of its own is left out."""
        largest = self._largest.nan_to_num(math.inf, math.inf, -math.inf)
        if dist.get_world_size() > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX)
        return {f"decoder.layers.{n}": value for n, value in enumerate(largest.tolist()) if value > -math.inf}
