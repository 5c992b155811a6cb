"""The weights of a checkpoint that stock megatron-core saved, indexed as ours are.

Its index is a pickle. That is read with every class replaced by an inert record, so nothing is imported or called.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from megatron.fp8lm.checkpoint.foreign import LEGACY_ADVICE
from megatron.fp8lm.checkpoint.manifest import RUN_FILE, Placement, StoredParameter, data_key
from megatron.fp8lm.checkpoint.shards import Chunk, DamagedCheckpoint, StoredTensor, read_bytes
from megatron.fp8lm.errors import UserError

_RECORD_MODULES = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.", "pathlib.")
_RECORD_NAMES = ("torch.serialization._get_layout", "builtins.getattr")  # some Pythons pickle enums through getattr
_WEIGHTS = re.compile(r"(embedding|decoder|output_layer)\..*(weight|bias)(_w|_v)?")
# Transformer Engine fuses each norm into the product after it, and megatron-core saves both specs under those names.
FUSED_NORMS = (
    ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
    ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
)


class Record:
    """Stands for any class, function or object that a pickle asks for, and keeps only the state that it is given."""

    state: Any = None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __repr__(self) -> str:
        return "an object"

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *arguments: object) -> Record:
        return Record()

    def __setitem__(self, key: object, value: object) -> None:
        """How a pickle fills a mapping."""

    def extend(self, items: object) -> None:
        """How a pickle fills a list."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if full in ("torch.Size", "collections.OrderedDict"):
            return tuple if name == "Size" else dict
        if full in _RECORD_NAMES or full.startswith(_RECORD_MODULES):
            return Record
        raise pickle.UnpicklingError(f"it asks for {full}, which no checkpoint needs")


def stock_index(directory: Path) -> tuple[dict[str, StoredParameter], dict[str, StoredTensor], bool]:
    """The weights under this project's names, and whether an optimizer's state lies beside them."""
    if any(directory.glob("mp_rank_*")):
        raise UserError(f"{directory} is in Megatron's legacy format: {LEGACY_ADVICE}")
    with _index(directory) as index:
        has_optimizer = any("optimizer" in key for key in index["state_dict_metadata"])
        weights = _join_gate_and_up(dict(pair for item in _weights(index) for pair in _by_layer(*item)))
    if not weights:
        raise DamagedCheckpoint(f"{directory} has no {RUN_FILE}, and no weights of megatron-core's GPT either")
    parameters = {
        name: StoredParameter(tensor.shape, {"weight": None}, {0: Placement.whole(tensor.shape)})
        for name, tensor in weights.items()
    }
    return parameters, {data_key(name, "weight"): tensor for name, tensor in weights.items()}, has_optimizer


def stored_item(directory: Path, key: str) -> bytes | None:
    """The pickled object that was saved among the chunks under `key`, still pickled."""
    with _index(directory) as index:
        places = [place.state for at, place in index["storage_data"].items() if at.state["fqn"].split("/")[0] == key]
        spans = [(Path(place["relative_path"]).name, int(place["offset"]), int(place["length"])) for place in places]
    return next((read_bytes(directory / name, start, length) for name, start, length in spans), None)


@contextmanager
def _index(directory: Path) -> Iterator[dict[str, Any]]:
    """Any error in reading or in walking the index is damage."""
    path = directory / ".metadata"
    content = read_bytes(path)
    try:
        yield _InertUnpickler(io.BytesIO(content)).load().state
    except Exception as error:  # a broken pickle raises nearly anything
        raise DamagedCheckpoint(f"{path} is not the index of a torch_dist checkpoint: {error}") from error


def _weights(index: dict[str, Any]) -> Iterator[tuple[str, StoredTensor]]:
    places = {(at.state["fqn"], at.state.get("offset")): place.state for at, place in index["storage_data"].items()}
    for key, record in index["state_dict_metadata"].items():
        name = key.removeprefix("model.").removeprefix("module.")
        if not _WEIGHTS.fullmatch(name):
            continue
        chunks = []
        for box in record.state["chunks"]:
            offsets, sizes = box.state["offsets"], box.state["sizes"]
            place = places[key, offsets]
            chunks.append(Chunk(offsets, sizes, place["relative_path"], place["offset"], place["length"], None))
        for fused, plain in FUSED_NORMS:
            name = name.replace(fused, plain)
        yield name, StoredTensor(record.state["size"], record.state["properties"].state[0], chunks)


def _by_layer(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Layers that are all alike are saved as one tensor, with the layer as its first index."""
    stacked = re.fullmatch(r"decoder\.layers\.(\D.*)", name)
    if stacked is None:
        yield name, tensor
        return
    for layer in sorted({chunk.offsets[0] for chunk in tensor.chunks}):
        chunks = [c._replace(offsets=c.offsets[1:], sizes=c.sizes[1:]) for c in tensor.chunks if c.offsets[0] == layer]
        yield f"decoder.layers.{layer}.{stacked[1]}", StoredTensor(tensor.shape[1:], tensor.dtype, chunks)


def _join_gate_and_up(weights: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """With `singleton_local_shards`, SwiGLU's halves are saved apart."""
    for name in [key.removesuffix("_w") for key in weights if key.endswith("_w")]:
        gate, up = weights.pop(f"{name}_w"), weights.pop(f"{name}_v")
        below = [chunk._replace(offsets=(chunk.offsets[0] + gate.shape[0], *chunk.offsets[1:])) for chunk in up.chunks]
        weights[name] = StoredTensor((2 * gate.shape[0], *gate.shape[1:]), gate.dtype, gate.chunks + below)
    return weights
