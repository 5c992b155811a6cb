"""The distributed optimizer's default layout, dp_reshardable, traced back to the parameters.

That layout names no parameter. Each tensor- and pipeline-parallel rank saves flat buckets, for each of its virtual
stages a buffer of them. A buffer holds that stage's parameter shards in the reverse of the order in which the modules
were built, each starting at a multiple of 64 elements. No parameter spans two buckets.

So the buckets of one tensor-parallel rank, taken from the last stage to the first, hold the whole model backwards.
Walking both together needs no bucket size and no split of the layers among the stages. The shards' shapes are those of
the saved weights' chunks. The walk must use up both sides, and find every shard's ends at the ends of chunks.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from megatron.fp8lm.checkpoint.megatron_format.windows import Rectangle, Window, flat_windows
from megatron.fp8lm.checkpoint.shards import StoredTensor

BUCKET_KEY = re.compile(
    r"(?:chained_(?P<chain>\d+)\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_(?P<buffer>\d+)"
    r"\.dtype_(?P<dtype>.+)\.bucket_idx_(?P<bucket>\d+)\.(?P<part>\w+)"
)
_ALIGNMENT = 64
_WORD_EMBEDDINGS, _OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
_QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")
_MLP = ("pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2")
_QKV, _PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
_TRANSFORMER_ENGINE = "Transformer Engine's spec"  # whose norms are inside the linear layers after them
_LAYER_ORDERS = MappingProxyType(
    {
        "the local spec": ("input_layernorm", _PROJECTION, _QKV, *_QK_NORMS, *_MLP),
        _TRANSFORMER_ENGINE: (_PROJECTION, "input_layernorm", _QKV, *_QK_NORMS, *_MLP),
    }
)


class UnknownLayout(Exception):
    """The buckets do not hold the parameters in any order that is known here."""


class _Place(NamedTuple):
    """Of a bucket within its rank. Under --fp8-param-gather, the FP8 weights have buffers of their own."""

    is_fp8: bool
    chain: int
    buffer: int
    bucket: int


def bucket_windows(
    tensors: Mapping[str, StoredTensor],
    weights: Mapping[str, StoredTensor],
    part: str,
    in_fp8: Callable[[str], bool],
) -> dict[str, list[Window]]:
    """Where each weight's `part` lies among `tensors`. `in_fp8` says which weights any FP8 buffers would hold."""
    ranks: dict[int, dict[_Place, StoredTensor]] = {}
    for key, tensor in tensors.items():
        if (found := BUCKET_KEY.fullmatch(key)) and found["part"] == part:
            numbers = (int(found[field] or 0) for field in ("chain", "buffer", "bucket"))
            ranks.setdefault(int(found["rank"]), {})[_Place("uint8" in found["dtype"], *numbers)] = tensor
    tensor_ranks = len(weights[_WORD_EMBEDDINGS].chunks) if _WORD_EMBEDDINGS in weights else 0
    if not ranks or not tensor_ranks or len(ranks) % tensor_ranks or sorted(ranks) != list(range(len(ranks))):
        raise UnknownLayout(f"{len(ranks)} ranks saved {part}, and {tensor_ranks} tensor-parallel ranks the embeddings")

    # Only Transformer Engine has FP8 buffers. The vectors that they leave behind may fit the other order as well.
    has_fp8 = any(place.is_fp8 for buckets in ranks.values() for place in buckets)
    failures = []
    for spec, layer_order in _LAYER_ORDERS.items():
        if has_fp8 and spec != _TRANSFORMER_ENGINE:
            continue
        try:
            return _trace([ranks[rank] for rank in sorted(ranks)], tensor_ranks, weights, layer_order, in_fp8)
        except UnknownLayout as failure:
            failures.append(f"in the order of {spec}, {failure}")
    raise UnknownLayout("; ".join(failures))


def _trace(
    ranks: Sequence[Mapping[_Place, StoredTensor]],
    tensor_ranks: int,
    weights: Mapping[str, StoredTensor],
    layer_order: Sequence[str],
    in_fp8: Callable[[str], bool],
) -> dict[str, list[Window]]:
    names = sorted(weights, key=lambda name: _position(name, layer_order), reverse=True)
    if _OUTPUT_LAYER not in weights and len(ranks) > tensor_ranks:
        names.insert(0, _WORD_EMBEDDINGS)  # the last stage's copy of tied embeddings, which the first stage's replaces
    has_fp8 = any(place.is_fp8 for buckets in ranks for place in buckets)
    windows: dict[str, list[Window]] = {name: [] for name in weights}
    for rank in range(tensor_ranks):
        found = {}
        for is_fp8 in {False, has_fp8}:
            held = [name for name in names if (has_fp8 and in_fp8(name)) == is_fp8]
            shards = [(name, _shard(weights[name], rank, tensor_ranks)) for name in held]
            found.update(_walk(_last_to_first(ranks[rank::tensor_ranks], is_fp8=is_fp8), shards))
        for name, own in found.items():
            if rank == 0 or len(weights[name].chunks) > 1:  # else it is a replica
                windows[name] += own
    return windows


def _position(name: str, layer_order: Sequence[str]) -> tuple[int, int, bool]:
    """A key that sorts parameters as `GPTModel.named_parameters` yields them."""
    module, _, attribute = name.rpartition(".")
    layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module)
    before = ("embedding.word_embeddings", "embedding.position_embeddings")
    after = ("decoder.final_layernorm", "output_layer")
    if layer and layer[2] in layer_order:
        return int(layer[1]), layer_order.index(layer[2]), attribute == "bias"
    if module in before:
        return -1, before.index(module), False
    if module in after:
        return 1 << 30, after.index(module), attribute == "bias"
    raise UnknownLayout(f"{name} has no known place")


def _shard(weight: StoredTensor, rank: int, tensor_ranks: int) -> list[Rectangle]:
    """What a tensor-parallel rank holds, in its own order: one rectangle, or with SwiGLU two."""
    areas = [Rectangle.at(chunk.offsets, chunk.sizes) for chunk in sorted(weight.chunks)]
    return areas if len(areas) == 1 else areas[rank::tensor_ranks]


def _last_to_first(stages: Sequence[Mapping[_Place, StoredTensor]], *, is_fp8: bool) -> list[StoredTensor]:
    """The buckets of one tensor-parallel rank. A virtual stage goes through all pipeline ranks before the next does."""
    ordered = {}
    for stage, buckets in enumerate(stages):
        places = [place for place in buckets if place.is_fp8 == is_fp8]
        buffers = sorted({(place.chain, place.buffer) for place in places})
        for place in places:
            ordered[-buffers.index((place.chain, place.buffer)), -stage, place.bucket] = buckets[place]
    return [ordered[key] for key in sorted(ordered)]


def _walk(
    buckets: Sequence[StoredTensor], shards: Sequence[tuple[str, list[Rectangle]]]
) -> Iterator[tuple[str, list[Window]]]:
    waiting = iter(shards)
    for bucket in buckets:
        chunks, position = sorted(bucket.chunks), 0
        starts = [chunk.offsets[0] for chunk in chunks]
        while position < bucket.shape[0]:
            name, areas = next(waiting, ("", []))
            if not name:
                raise UnknownLayout("the buckets hold more than the model")
            end = position + sum(area.elements for area in areas)
            own = chunks[bisect.bisect_left(starts, position) : bisect.bisect_left(starts, end)]
            if not own or (own[0].offsets[0], own[-1].offsets[0] + own[-1].sizes[0]) != (position, end):
                raise UnknownLayout(f"{name} does not fit its place")
            windows: list[Window] = []
            for area in areas:
                windows += [window for c in own for window in flat_windows(area, c, c.offsets[0] - position)]
                position += area.elements
            yield name, windows
            position = -(-end // _ALIGNMENT) * _ALIGNMENT
    for name, _ in waiting:
        raise UnknownLayout(f"{name} is in no bucket")
