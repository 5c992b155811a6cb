"""Causal attention for some spans of a sequence's queries, over all of its keys and values.

The keys that a span needs end where it ends, so its queries are their last positions, as FlashAttention takes them.
Tensors are [sequence, batch, heads, channels].
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from megatron.fp8lm.model.attention import attend, flash_attention, has_varlen_kernel
from megatron.fp8lm.model.packing import Packing


def attend_spans(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    spans: Sequence[range],
    dropout: float,
    backend: str,
    packing: Packing | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """`attend` or `attend_packed` for a `q` that holds the positions of `spans`, one span after another."""
    options: dict[str, Any] = {"dropout": dropout, "window": window, "scale": scale}
    outputs = []
    rows = [] if packing is None else list(zip(k.unbind(1), v.unbind(1), strict=True))
    for span, queries in zip(spans, q.split([len(span) for span in spans]), strict=True):
        if packing is None:
            seen = slice(_first_key(span.start, 0, window), span.stop)
            outputs.append(attend(queries, k[seen], v[seen], backend=backend, **options))
        else:
            by_row = [
                _attend_documents(own, *rows[row], span, row * len(k), packing, backend, options)
                for row, own in enumerate(queries.unbind(1))
            ]
            outputs.append(torch.stack(by_row, 1))
    return torch.cat(outputs)


def _first_key(query: int, document_start: int, window: int | None) -> int:
    return document_start if window is None else max(document_start, query - window + 1)


def _attend_documents(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    span: range,
    row_start: int,
    packing: Packing,
    backend: str,
    options: dict[str, Any],
) -> torch.Tensor:
    """One span of one row, as [tokens, heads, channels]. Only its first document can have keys before the span."""
    edges = [0, *itertools.accumulate(packing.lengths)]  # the host's copy of `packing.bounds`
    start, stop = row_start + span.start, row_start + span.stop
    first, last = bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)
    first_key = _first_key(start, edges[first], options["window"])
    ends = [*edges[first + 1 : last], stop]
    queries, keys = ([b - a for a, b in itertools.pairwise([begin, *ends])] for begin in (start, first_key))
    k, v = (x[first_key - row_start : span.stop] for x in (k, v))
    if has_varlen_kernel(q.device, q.dtype, q.shape[-1], backend):
        bounds = (packing.bounds[first : last + 1].clamp(begin, stop) - begin for begin in (start, first_key))
        return flash_attention(q, k, v, *bounds, max(queries), max(keys), **options).flatten(1)
    documents = zip(q[:, None].split(queries), k[:, None].split(keys), v[:, None].split(keys), strict=True)
    return torch.cat([attend(*document, backend=backend, shapes_vary=True, **options) for document in documents])[:, 0]
