"""Weights as megatron-core's own `GPTModel` saves them, for `dist_checkpointing.load` under any layout."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType

import torch

from fp8.formats import round_up
from megatron.fp8lm.checkpoint import Checkpoint, shards
from megatron.fp8lm.checkpoint.compatibility import VOCABULARIES
from megatron.fp8lm.checkpoint.directory import TRACKER
from megatron.fp8lm.checkpoint.megatron_format.index import FUSED_NORMS
from megatron.fp8lm.checkpoint.megatron_format.torch_dist import torch_dist_files
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

_RELEASE = "release"  # Megatron's name for weights that belong to no iteration
_MOST_TENSOR_RANKS = 8  # for which the vocabulary is padded in advance
_OBJECTS_FILE = "__0_1.distcp"
# Modules that ask for an "extra state", under the local spec or Transformer Engine's. None means that there is none.
_WITH_EXTRA_STATE = ("self_attention.core_attention", "self_attention.linear_qkv", "self_attention.linear_proj")
_LINEARS = ("linear_fc1", "linear_fc2")
_QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")  # they ask too, if the model has them
# The settings of our model that megatron-core's GPT lacks, with the values at which it is the same model.
_OURS_ALONE = MappingProxyType(
    {
        "spec": None,
        "qk_layernorm_across_heads": False,
        "norm_placement": "pre",
        "window_rotary_base": None,
        "scale_embeddings": False,
    }
)
_WITHOUT_A_FLAG = MappingProxyType({"geglu": False})  # which megatron-core can build, and Megatron-LM cannot ask for


def check_model(model: ModelConfig, *, for_megatron_lm: bool) -> None:
    """Refuse a model that Megatron would load and then compute otherwise."""
    settings = _OURS_ALONE | (_WITHOUT_A_FLAG if for_megatron_lm else {})
    if used := [f"--{name.replace('_', '-')}" for name, stock in settings.items() if getattr(model, name) != stock]:
        reader = "Megatron-LM" if for_megatron_lm else "megatron-core's GPT"
        raise UserError(f"nothing was exported: this model uses {', '.join(used)}, which {reader} cannot reproduce")


def write(
    folder: Path,
    model: ModelConfig,
    shapes: dict[str, tuple[int, ...]],
    values: Callable[[str], torch.Tensor],
    tokenizer: Tokenizer,
) -> None:
    (release := folder / _RELEASE).mkdir()

    def pieces() -> Iterator[shards.Piece]:
        for name, shape in shapes.items():
            padded, weight = padded_shape(name, shape, model), values(name)
            yield from pieces_of(name, padded, model, weight)
            if padded != shape:
                mean = weight.mean(0, dtype=torch.float32).to(weight.dtype)
                yield from pieces_of(name, padded, model, mean.expand(padded[0] - shape[0], -1), shape[0])

    write_index(release, shards.write_shard(release, 0, pieces()), model, 0, {})
    write_description(folder, model, tokenizer)
    (folder / TRACKER).write_text(_RELEASE)

    written = Checkpoint(release)
    for name, shape in shapes.items():
        if not torch.equal(written.values(name)[: shape[0]], values(name).float()):
            raise UserError(f"nothing was exported: {name} does not read back as it was written")


def padded_shape(name: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
    """Megatron pads the vocabulary, and its softmax includes the padding.

    Rows that a checkpoint lacks would be zeros there, with logits that may dwarf the real ones. So they are written as
    the mean row: n of them beside V real ones raise the loss by at most n / V.
    """
    multiple = model.make_vocab_size_divisible_by * _MOST_TENSOR_RANKS
    return (round_up(shape[0], multiple), shape[1]) if name in VOCABULARIES else shape


def _layer_key(model: ModelConfig, layer: int) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """A layer's prefix, and the sizes and indices before its tensors' own. Layers that are alike share tensors."""
    if model.moe_layer_freq == 1:
        return "decoder.layers.", (model.num_layers,), (layer,)
    return f"decoder.layers.{layer}.", (), ()


def pieces_of(
    name: str, shape: tuple[int, ...], model: ModelConfig, values: torch.Tensor, row: int = 0, prefix: str = ""
) -> Iterator[shards.Piece]:
    """A parameter's rows from `row` on, under Megatron's key."""
    values, corner = (values.flatten(), (0,)) if len(shape) == 1 else (values, (row, 0))
    if (layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)) is None:
        yield shards.Piece(prefix + name, shape, corner, values)
        return
    start, sizes, indices = _layer_key(model, int(layer[1]))
    key = layer[2].replace("mlp.experts.", "mlp.experts.experts.")
    for fused, plain in FUSED_NORMS:
        key = key.replace(plain, fused)
    parts = [((*indices, *corner), values)]
    if model.num_experts is not None and key.startswith("mlp.experts."):  # each has an index of its own
        height, parts = shape[0] // model.num_experts, []
        shape = model.num_experts, height, *shape[1:]
        for expert in range(corner[0] // height, -(-(corner[0] + len(values)) // height)):
            top = expert * height - corner[0]
            parts.append(((*indices, expert, max(0, -top), *corner[1:]), values[max(0, top) : top + height]))
    for offsets, data in parts:
        yield shards.Piece(prefix + start + key, (*sizes, *shape), offsets, data[(None,) * (len(offsets) - data.dim())])


def _extra_state_keys(model: ModelConfig) -> Iterator[str]:
    def key(module: str, sizes: tuple[int, ...], indices: tuple[int, ...]) -> str:
        return f"{module}._extra_state/shard_{'.'.join(map(str, indices or (0,)))}_{'.'.join(map(str, sizes or (1,)))}"

    yield key("decoder.final_layernorm", (), ())
    for layer in range(model.num_layers):
        start, sizes, indices = _layer_key(model, layer)
        modules = [*_WITH_EXTRA_STATE, *(_QK_NORMS if model.qk_layernorm else ())]
        if model.num_experts is None or not model.has_experts(layer + 1):
            modules += [f"mlp.{linear}" for linear in _LINEARS]
        else:
            shared = _LINEARS if model.moe_shared_expert_intermediate_size else ()
            modules += ["pre_mlp_layernorm", *(f"mlp.shared_experts.{linear}" for linear in shared)]
            for linear, expert in itertools.product(_LINEARS, range(model.num_experts)):
                yield key(f"{start}mlp.experts.experts.{linear}", (*sizes, model.num_experts), (*indices, expert))
        yield from (key(start + module, sizes, indices) for module in modules)


def write_index(
    directory: Path,
    tensors: Mapping[str, shards.StoredTensor],
    model: ModelConfig,
    iteration: int,
    shared: Mapping[str, object],
) -> None:
    """All of a checkpoint but its tensors. `shared` is the state that is the same on all ranks."""
    torch.save([None], nothing := io.BytesIO())
    objects = dict.fromkeys(_extra_state_keys(model), shards.Chunk((), (), _OBJECTS_FILE, 0, nothing.tell(), None))
    if model.num_experts is not None:  # Transformer Engine's spec, unlike the local one, keeps this norm's own name
        tensors = {**tensors, **{key.replace(*FUSED_NORMS[1]): tensor for key, tensor in tensors.items()}}
    # Megatron-LM reorders the QKV rows of a checkpoint whose version is below 2.
    files = torch_dist_files(tensors, iteration, objects, {"checkpoint_version": 3.0, **shared})
    for name, content in (files | {_OBJECTS_FILE: nothing.getvalue()}).items():
        (directory / name).write_bytes(content)


def write_description(folder: Path, model: ModelConfig, tokenizer: Tokenizer) -> None:
    """The model's settings and the tokenizer's files, for the user to point Megatron at."""
    (folder / "tokenizer").mkdir()
    for name, content in tokenizer.files().items():
        (folder / "tokenizer" / name).write_bytes(content)
    (folder / "model.json").write_text(
        json.dumps(asdict(model) | {"vocab_size": model.embeddings(tokenizer.vocab_size)}, indent=1) + "\n"
    )
