"""The index of a checkpoint that stock megatron-core saved: its tensors under our names, and its pickled objects."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron.fp8lm.checkpoint.foreign import LEGACY_ADVICE
from megatron.fp8lm.checkpoint.manifest import RUN_FILE, Placement, StoredParameter, data_key
from megatron.fp8lm.checkpoint.megatron_format.pickles import load_index, load_plain
from megatron.fp8lm.checkpoint.shards import Chunk, DamagedCheckpoint, StoredTensor, read_bytes
from megatron.fp8lm.errors import UserError

_WEIGHTS = re.compile(r"(embedding|decoder|output_layer)\..*(weight|bias)(_w|_v)?")
_EXPERTS = re.compile(r"(?P<module>.*\.mlp\.experts)\.experts\.(?:(?P<expert>\d+)\.)?(?P<parameter>linear_fc[12]\..*)")
ROUTER_BIAS = ".router.expert_bias"  # ends the name of a buffer, which is FP32 and has no optimizer state
# Transformer Engine fuses each norm into the GEMM after it, and megatron-core saves both specs under those names.
FUSED_NORMS = (
    ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
    ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
)


class Index:
    """`tensors` and `objects` have Megatron's keys, and `weights` our names. Raises `DamagedCheckpoint`."""

    def __init__(self, directory: Path) -> None:
        if any(directory.glob("mp_rank_*")):
            raise UserError(f"{directory} is in Megatron's legacy format: {LEGACY_ADVICE}")
        self.directory = directory
        self.tensors: dict[str, StoredTensor] = {}
        self.objects: dict[str, Chunk] = {}
        content = read_bytes(directory / ".metadata")
        with self._parsing():
            self._list(load_index(content))
        self.weights = self.by_parameter("")
        if not self.weights:
            raise DamagedCheckpoint(f"{directory} has no {RUN_FILE}, and no weights of megatron-core's GPT either")

    @property
    def has_optimizer(self) -> bool:
        return any("optimizer" in key for key in (*self.tensors, *self.objects))

    @property
    def parameters(self) -> dict[str, StoredParameter]:
        """The weights, described as in a checkpoint of ours."""
        return {
            name: StoredParameter(tensor.shape, {"weight": None}, {0: Placement.whole(tensor.shape)})
            for name, tensor in self.weights.items()
        }

    def by_parameter(self, prefix: str) -> dict[str, StoredTensor]:
        """The tensors whose keys are a weight's after `prefix`, by our name for that weight."""
        found: dict[str, StoredTensor] = {}
        with self._parsing():
            for key, tensor in self.tensors.items():
                name = key.removeprefix(prefix).removeprefix("model.").removeprefix("module.")
                if key.startswith(prefix) and _WEIGHTS.fullmatch(name):
                    for fused, plain in FUSED_NORMS:
                        name = name.replace(fused, plain)
                    found.update(_by_layer(name, tensor))
            return _stack_experts(_join_gate_and_up(found))

    @functools.cached_property
    def common(self) -> dict[str, Any]:
        """What all ranks share: in `common.pt` up to megatron-core 0.16, and later among the chunks."""
        state = self.file("common.pt") or self.item("common_state")
        return state if isinstance(state, dict) else {}

    def file(self, name: str) -> Any:
        """The plain content of a file that `torch.save` wrote, or None if there is none."""
        path = self.directory / name
        return self._plain(read_bytes(path), name) if path.exists() else None

    def item(self, key: str) -> Any:
        """The plain content of an object that was saved among the chunks, or None if there is none."""
        chunk = next((chunk for name, chunk in self.objects.items() if name.split("/")[0] == key), None)
        if chunk is None:
            return None
        shards = self._plain(read_bytes(self.directory / chunk.file, chunk.start, chunk.length), key)
        return shards[0] if isinstance(shards, list) and shards else None

    def _plain(self, content: bytes, name: str) -> Any:
        try:
            return load_plain(content)
        except Exception as error:
            raise DamagedCheckpoint(f"{name} in {self.directory} cannot be read: {error}") from error

    def _list(self, fields: dict[str, Any]) -> None:
        places = {
            (at.state["fqn"], at.state.get("offset")): place.state for at, place in fields["storage_data"].items()
        }

        def chunk(key: str, offsets: Any = None, sizes: Any = ()) -> Chunk:
            place = places[key, offsets]
            if Path(file := place["relative_path"]).name != file:
                raise ValueError(f"it places {key} in {file!r}, which is not one of its files")
            return Chunk(offsets or (), sizes, file, int(place["offset"]), int(place["length"]), None)

        for key, record in fields["state_dict_metadata"].items():
            if not record.state:
                self.objects[key] = chunk(key)
                continue
            chunks = [chunk(key, box.state["offsets"], box.state["sizes"]) for box in record.state["chunks"]]
            self.tensors[key] = StoredTensor(record.state["size"], record.state["properties"].state[0], chunks)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        """Any error in reading or in walking the index is damage."""
        try:
            yield
        except Exception as error:
            path = self.directory / ".metadata"
            raise DamagedCheckpoint(f"{path} is not the index of a torch_dist checkpoint: {error}") from error


def stock_index(directory: Path) -> tuple[dict[str, StoredParameter], dict[str, StoredTensor], bool]:
    """The weights under this project's names, and whether an optimizer's state lies beside them."""
    index = Index(directory)
    tensors = {data_key(name, "weight"): tensor for name, tensor in index.weights.items()}
    return index.parameters, tensors, index.has_optimizer


def _by_layer(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Layers that are all alike are saved as one tensor, with the layer as its first index."""
    stacked = re.fullmatch(r"decoder\.layers\.(\D.*)", name)
    if stacked is None:
        yield name, tensor
        return
    for layer, part in _by_first_index(tensor).items():
        yield f"decoder.layers.{layer}.{stacked[1]}", part


def _by_first_index(tensor: StoredTensor) -> dict[int, StoredTensor]:
    parts: dict[int, list[Chunk]] = {}
    for chunk in tensor.chunks:
        if chunk.sizes[0] != 1:
            raise ValueError("a chunk holds several layers or experts, as under --moe-use-legacy-grouped-gemm")
        parts.setdefault(chunk.offsets[0], []).append(chunk._replace(offsets=chunk.offsets[1:], sizes=chunk.sizes[1:]))
    return {index: StoredTensor(tensor.shape[1:], tensor.dtype, parts[index]) for index in sorted(parts)}


def _one_below_the_other(tensors: list[StoredTensor]) -> StoredTensor:
    (height, *rest), dtype = tensors[0].shape, tensors[0].dtype
    chunks = [
        chunk._replace(offsets=(chunk.offsets[0] + index * height, *chunk.offsets[1:]))
        for index, tensor in enumerate(tensors)
        for chunk in tensor.chunks
    ]
    return StoredTensor((len(tensors) * height, *rest), dtype, chunks)


def _join_gate_and_up(weights: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """With `singleton_local_shards`, SwiGLU's halves are saved apart."""
    for name in [key.removesuffix("_w") for key in weights if key.endswith("_w")]:
        weights[name] = _one_below_the_other([weights.pop(f"{name}_w"), weights.pop(f"{name}_v")])
    return weights


def _stack_experts(weights: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Megatron's experts are a first index or, with `singleton_local_shards`, a part of the key."""
    stacks: dict[str, dict[int, StoredTensor]] = {}
    for found in filter(None, map(_EXPERTS.fullmatch, list(weights))):
        tensor = weights.pop(found[0])
        experts = _by_first_index(tensor) if found["expert"] is None else {int(found["expert"]): tensor}
        stacks.setdefault(f"{found['module']}.{found['parameter']}", {}).update(experts)
    return weights | {name: _one_below_the_other([held[i] for i in range(len(held))]) for name, held in stacks.items()}
