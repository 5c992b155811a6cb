"""How layers are dealt out to pipeline stages, and under interleaving to each stage's chunks.

Chunks are counted in forward order: with P stages, chunk c runs on stage c % P.
"""

from __future__ import annotations

import itertools
import re
from typing import Any

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.schema import ParallelConfig

_PIPELINE, _LAYOUT = "pipeline_model_parallel_size", "pipeline_model_parallel_layout"
_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_ACCOUNTED = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_CHUNK, _CHUNKS = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"
UNEVEN = frozenset({*_ENDS, *_ACCOUNTED, _LAYOUT})
_MOST_REPEATS = 9999


def chunk_layers(num_layers: int, parallel: ParallelConfig) -> list[range]:
    """The layers of each chunk. Only the first and the last chunk can be empty."""
    sizes = parallel.layers_per_chunk or _deal(
        _stage_sizes(num_layers, parallel), parallel.virtual_pipeline_model_parallel_size or 1
    )
    return [range(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def stage_layers(num_layers: int, pipeline: int, first: int | None, last: int | None) -> set[int] | None:
    """The numbers of layers that pipeline stages hold, or None if the stages between the ends cannot be equal."""
    ends = [count for count in (first, last) if count is not None]
    layers, stages = num_layers - sum(ends), pipeline - len(ends)
    if stages <= 0:
        return set(ends) if layers == 0 else None
    return {*ends, layers // stages} if layers > 0 and layers % stages == 0 else None


def _stage_sizes(num_layers: int, parallel: ParallelConfig) -> list[int]:
    stages = parallel.pipeline_model_parallel_size
    embedding, loss = parallel.account_for_embedding_in_pipeline_split, parallel.account_for_loss_in_pipeline_split
    first, last = parallel.decoder_first_pipeline_num_layers, parallel.decoder_last_pipeline_num_layers
    ends = [count for count in (first, last) if count is not None]
    sizes = [(num_layers + embedding + loss - sum(ends)) // max(1, stages - len(ends))] * stages
    sizes[0] = first or sizes[0] - embedding
    sizes[-1] = last or sizes[-1] - loss
    return sizes


def _deal(stages: list[int], virtual: int) -> tuple[int, ...]:
    """Where a stage's layers do not divide, the chunks nearest the embedding and the loss get one fewer."""
    sizes = []
    for turn, (stage, layers) in itertools.product(range(virtual), enumerate(stages)):
        from_the_end = turn if stage == 0 else virtual - 1 - turn
        sizes.append((layers + from_the_end) // virtual)
    return tuple(sizes)


def resolve_pipeline(args: Arguments, num_layers: int | None, stages: int) -> dict[str, Any]:
    """The fields of `ParallelConfig` that follow from the flags. After a mistake they say nothing of chunks."""
    if stages == 1:
        args.refuse_without(None, "--pipeline-model-parallel-size above 1", *_ENDS, _CHUNK, _CHUNKS, _LAYOUT)
        args.ignore_without(None, "one pipeline stage", *_ACCOUNTED)
        return dict.fromkeys(_ACCOUNTED, False)
    if num_layers is None or not args.readable(*UNEVEN, _CHUNK, _CHUNKS):
        return {}
    mistakes = len(args.errors)
    for end, accounted in itertools.product(_ENDS, _ACCOUNTED):
        args.at_most_one(end, accounted)
    for key in (*_ENDS, *_ACCOUNTED):
        args.at_most_one(key, _LAYOUT)
    args.at_most_one(_CHUNK, _CHUNKS, _LAYOUT)
    if len(args.errors) > mistakes:
        return {}
    try:
        return _from_layout(args, num_layers, stages) if args[_LAYOUT] else _from_counts(args, num_layers, stages)
    except ValueError as error:
        args.errors.append(str(error))
        return {}


def _from_counts(args: Arguments, num_layers: int, stages: int) -> dict[str, Any]:
    first, last = (args[key] for key in _ENDS)
    accounted = [key for key in _ACCOUNTED if args[key]]
    if stage_layers(num_layers + len(accounted), stages, first, last) is None:
        layers = " less ".join(args.show(key) for key in ("num_layers", *_ENDS) if args[key] is not None)
        layers += "".join(f" and one for {args.show(key)}" for key in accounted)
        raise ValueError(f"{layers} does not divide evenly among the stages of {args.show(_PIPELINE)}")
    sizes = _stage_sizes(num_layers + len(accounted), ParallelConfig(**_fields(args, _PIPELINE, *_ENDS)))
    ordinary = sizes[first is not None : stages - (last is not None)]
    key = _CHUNK if args[_CHUNK] is not None else _CHUNKS
    divisor, full = args.get(key, 1), max(ordinary or sizes)
    if full % divisor and (ordinary or key == _CHUNK):
        raise ValueError(f"a pipeline stage's {full} layers are not a multiple of {args.show(key)}")
    virtual = full // divisor if key == _CHUNK else divisor
    if virtual == 1:
        return {}
    values: dict[str, Any] = {"virtual_pipeline_model_parallel_size": virtual}
    if not ordinary or any(size % virtual for size in sizes):  # which megatron-core's own fields cannot describe
        values["layers_per_chunk"] = chunks = _deal(sizes, virtual)
        if 0 in chunks[1:-1]:
            raise ValueError(f"{args.show(key)} gives a stage {virtual} chunks, and one has only {min(sizes)} layers")
    return values


def _fields(args: Arguments, *keys: str) -> dict[str, Any]:
    return {key: args[key] for key in keys}


def _from_layout(args: Arguments, num_layers: int, stages: int) -> dict[str, Any]:
    """Megatron's notation: E is the embedding, t a layer and L the loss; | ends a chunk, and *N repeats."""
    written, text = args.show(_LAYOUT), args[_LAYOUT].replace(",", "")

    def repeat(match: re.Match[str]) -> str:
        if len(match[2]) > len(str(_MOST_REPEATS)):
            raise ValueError(f"{written}: the most repeats are {_MOST_REPEATS}")
        return match[1] * int(match[2])

    text = re.sub(r"([^()])\*(\d+)", repeat, text)
    text = re.sub(r"\(([^()]+)\)\*(\d+)", repeat, text)
    if not re.fullmatch(r"E[t|]*L", text):
        raise ValueError(f"{written}: give E, then a t for each layer with | between chunks, then L, as in Et|tt*2|tL")
    sizes = tuple(chunk.count("t") for chunk in text.split("|"))
    if sum(sizes) != num_layers:
        raise ValueError(f"{written} has {sum(sizes)} layers, and not {args.show('num_layers')}")
    if len(sizes) % stages:
        raise ValueError(f"{written} has {len(sizes)} chunks, which is not a multiple of {args.show(_PIPELINE)}")
    if 0 in sizes[1:-1]:
        raise ValueError(f"{written} has an empty chunk")
    virtual = len(sizes) // stages
    return {"layers_per_chunk": sizes, "virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None}
