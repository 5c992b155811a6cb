"""The distributed optimizer's default layout, dp_reshardable, traced back to the parameters.

That layout names no parameter. Each tensor- and pipeline-parallel rank saves flat buckets, for each of its virtual
stages a buffer of them. A buffer holds that stage's parameter shards in the reverse of the order in which the modules
were built, each starting at a multiple of 64 elements. No parameter spans two buckets.

So the buckets of one tensor-parallel rank, taken from the last stage to the first, hold the whole model backwards.
Walking both together needs no bucket size and no split of the layers among the stages. The shards' shapes are those of
the saved weights' chunks. The walk must use up both sides, and find every shard's ends at the ends of chunks.

Under expert parallelism the experts have an optimizer of their own, the last of the chain. Its ranks are numbered by
expert-tensor, expert and pipeline rank, and its buckets are walked in the same way.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from megatron.fp8lm.checkpoint.megatron_format.index import ROUTER_BIAS
from megatron.fp8lm.checkpoint.megatron_format.windows import Rectangle, Window, flat_windows
from megatron.fp8lm.checkpoint.shards import StoredTensor

BUCKET_KEY = re.compile(
    r"(?:chained_(?P<chain>\d+)\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_(?P<buffer>\d+)"
    r"\.dtype_(?P<dtype>.+)\.bucket_idx_(?P<bucket>\d+)\.(?P<part>\w+)"
)
_ALIGNMENT = 64
_WORD_EMBEDDINGS, _OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
_QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")
_EXPERTS = "mlp.experts"
_SHARED = ("mlp.shared_experts", "mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2")
_MLP = ("pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2", "mlp.router", _EXPERTS, *_SHARED)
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


_Buckets = Mapping[_Place, StoredTensor]  # of one rank


class _Piece(NamedTuple):
    """One of Megatron's parameters: a weight of ours or, of experts, one expert's."""

    name: str
    expert: int
    areas: list[Rectangle]  # its saved chunks, in order

    def shard(self, rank: int, ranks: int) -> list[Rectangle]:
        """What a tensor-parallel rank holds, in its own order: one rectangle, or with SwiGLU two."""
        return self.areas if len(self.areas) == 1 else self.areas[rank::ranks]


class _Holder(NamedTuple):
    """A rank of each pipeline stage, all with the same place in it."""

    stages: list[_Buckets]
    pieces: list[_Piece]
    tensor_rank: int
    tensor_ranks: int


def bucket_windows(
    tensors: Mapping[str, StoredTensor],
    weights: Mapping[str, StoredTensor],
    part: str,
    in_fp8: Callable[[str], bool],
    arguments: Mapping[str, Any],
) -> dict[str, list[Window]]:
    """Where each weight's `part` lies among `tensors`. `in_fp8` says which weights any FP8 buffers would hold."""
    ranks: dict[int, dict[_Place, StoredTensor]] = {}
    for key, tensor in tensors.items():
        if (found := BUCKET_KEY.fullmatch(key)) and found["part"] == part:
            numbers = (int(found[field] or 0) for field in ("chain", "buffer", "bucket"))
            ranks.setdefault(int(found["rank"]), {})[_Place("uint8" in found["dtype"], *numbers)] = tensor
    holders = _holders(ranks, weights, arguments.get("expert_model_parallel_size") or 1)

    # Only Transformer Engine has FP8 buffers. The vectors that they leave behind may fit the other order as well.
    has_fp8 = any(place.is_fp8 for buckets in ranks.values() for place in buckets)
    grouped = bool(arguments.get("moe_grouped_gemm")) and arguments.get("transformer_impl") != "local"
    failures = []
    for spec, layer_order in _LAYER_ORDERS.items():
        if has_fp8 and spec != _TRANSFORMER_ENGINE:
            continue
        order = functools.partial(_position, layer_order=layer_order, grouped=grouped)
        try:
            return _trace(holders, order, in_fp8 if has_fp8 else lambda name: False)
        except UnknownLayout as failure:
            failures.append(f"in the order of {spec}, {failure}")
    raise UnknownLayout("; ".join(failures))


def _holders(ranks: Mapping[int, _Buckets], weights: Mapping[str, StoredTensor], expert_size: int) -> list[_Holder]:
    dense = [_Piece(name, 0, _areas(weight)) for name, weight in weights.items() if _is_dense(name)]
    experts = [piece for name in weights if f".{_EXPERTS}." in name for piece in _by_expert(name, weights)]
    tensor_ranks = len(weights[_WORD_EMBEDDINGS].chunks) if _WORD_EMBEDDINGS in weights else 0
    shards = next((len(piece.areas) for piece in experts if piece.name.endswith("fc2.weight")), tensor_ranks)
    holders = []
    if experts and (expert_size > 1 or shards != tensor_ranks):
        last = max(place.chain for buckets in ranks.values() for place in buckets)
        held, width = (experts[-1].expert + 1) // expert_size or 1, expert_size * shards
        for rank in range(width):
            stages = [_of_chains(ranks[each], range(last, last + 1)) for each in sorted(ranks) if each % width == rank]
            own = [piece for piece in experts if piece.expert // held == rank // shards]
            holders.append(_Holder(stages, own, rank % shards, shards))
        ranks, experts = {rank: rest for rank in ranks if (rest := _of_chains(ranks[rank], range(last)))}, []
    if not ranks or not tensor_ranks or len(ranks) % tensor_ranks or sorted(ranks) != list(range(len(ranks))):
        raise UnknownLayout(f"{len(ranks)} ranks saved them, and {tensor_ranks} tensor-parallel ranks the embeddings")
    if _OUTPUT_LAYER not in weights and len(ranks) > tensor_ranks:  # the last stage has a copy of tied embeddings
        dense.append(_Piece(_OUTPUT_LAYER, 0, _areas(weights[_WORD_EMBEDDINGS])))
    for rank in range(tensor_ranks):
        stages = [ranks[each] for each in range(rank, len(ranks), tensor_ranks)]
        holders.append(_Holder(stages, dense + experts, rank, tensor_ranks))
    return holders


def _is_dense(name: str) -> bool:
    return f".{_EXPERTS}." not in name and not name.endswith(ROUTER_BIAS)


def _of_chains(buckets: _Buckets, chains: range) -> _Buckets:
    return {place: bucket for place, bucket in buckets.items() if place.chain in chains}


def _areas(weight: StoredTensor) -> list[Rectangle]:
    return [Rectangle.at(chunk.offsets, chunk.sizes) for chunk in sorted(weight.chunks)]


def _by_expert(name: str, weights: Mapping[str, StoredTensor]) -> list[_Piece]:
    weight, router = weights[name], weights.get(f"{name.partition(_EXPERTS)[0]}mlp.router.weight")
    if router is None:
        raise UnknownLayout(f"{name} has no router")
    height = weight.shape[0] // router.shape[0]
    by_expert = itertools.groupby(sorted(weight.chunks), lambda chunk: chunk.offsets[0] // height)
    return [_Piece(name, expert, _areas(replace(weight, chunks=list(chunks)))) for expert, chunks in by_expert]


def _trace(
    holders: Sequence[_Holder], order: Callable[[_Piece], tuple[int, ...]], in_fp8: Callable[[str], bool]
) -> dict[str, list[Window]]:
    windows: dict[str, list[Window]] = {}
    for stages, pieces, rank, ranks in holders:
        for is_fp8 in (False, True):
            held = sorted((piece for piece in pieces if in_fp8(piece.name) == is_fp8), key=order, reverse=True)
            shards = [(piece.name, piece.shard(rank, ranks)) for piece in held]
            for own, piece in zip(list(_walk(_last_to_first(stages, is_fp8=is_fp8), shards)), held, strict=True):
                if rank == 0 or len(piece.areas) > 1:  # else it is a replica
                    windows.setdefault(piece.name, []).extend(own)
    return windows


def _position(piece: _Piece, layer_order: Sequence[str], *, grouped: bool) -> tuple[int, ...]:
    """A key that sorts parameters as `GPTModel.named_parameters` yields them.

    `grouped` experts, Transformer Engine's, have one module for each linear layer. Otherwise each expert is a module.
    """
    module, _, attribute = piece.name.rpartition(".")
    layer, is_bias = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module), attribute == "bias"
    before = ("embedding.word_embeddings", "embedding.position_embeddings")
    after = ("decoder.final_layernorm", "output_layer")
    if layer and layer[2].startswith(f"{_EXPERTS}."):
        within = module.endswith("fc2"), is_bias
        return (
            int(layer[1]),
            layer_order.index(_EXPERTS),
            *((*within, piece.expert) if grouped else (piece.expert, *within)),
        )
    if layer and layer[2] in layer_order:
        return int(layer[1]), layer_order.index(layer[2]), is_bias
    if module in before:
        return -1, before.index(module)
    if module in after:
        return 1 << 30, after.index(module), is_bias
    raise UnknownLayout(f"{piece.name} has no known place")


def _last_to_first(stages: Sequence[_Buckets], *, is_fp8: bool) -> list[StoredTensor]:
    """The buckets of one tensor-parallel rank. A virtual stage goes through all pipeline ranks before the next does."""
    ordered = {}
    for stage, buckets in enumerate(stages):
        places = [place for place in buckets if place.is_fp8 == is_fp8]
        buffers = sorted({(place.chain, place.buffer) for place in places})
        for place in places:
            ordered[-buffers.index((place.chain, place.buffer)), -stage, place.bucket] = buckets[place]
    return [ordered[key] for key in sorted(ordered)]


def _walk(buckets: Sequence[StoredTensor], shards: Sequence[tuple[str, list[Rectangle]]]) -> Iterator[list[Window]]:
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
            yield windows
            position = -(-end // _ALIGNMENT) * _ALIGNMENT
    for name, _ in waiting:
        raise UnknownLayout(f"{name} is in no bucket")
