"""Weights as megatron-core's own `GPTModel` saves them, for `dist_checkpointing.load` under any layout."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType

import torch

from megatron.fp8lm.checkpoint import Checkpoint, shards
from megatron.fp8lm.checkpoint.directory import TRACKER
from megatron.fp8lm.checkpoint.megatron_format.index import FUSED_NORMS
from megatron.fp8lm.checkpoint.megatron_format.torch_dist import torch_dist_files
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

_RELEASE = "release"  # Megatron's name for weights that belong to no iteration
_OBJECTS_FILE = "__0_1.distcp"
# Modules that ask for an "extra state", under the local spec or Transformer Engine's. None means that there is none.
_WITH_EXTRA_STATE = (
    "self_attention.core_attention",
    "self_attention.linear_qkv",
    "self_attention.linear_proj",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)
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
    pieces = (piece_of(name, shape, model.num_layers, values(name)) for name, shape in shapes.items())
    write_index(release, shards.write_shard(release, 0, pieces), model, 0, {})
    write_description(folder, model, tokenizer)
    (folder / TRACKER).write_text(_RELEASE)

    written = Checkpoint(release)
    for name in shapes:
        if not torch.equal(written.values(name), values(name).float()):
            raise UserError(f"nothing was exported: {name} does not read back as it was written")


def piece_of(
    name: str, shape: tuple[int, ...], layers: int, values: torch.Tensor, row: int = 0, prefix: str = ""
) -> shards.Piece:
    """A parameter's rows from `row` on, under Megatron's key. All layers share one tensor, indexed by layer first."""
    values, corner = (values.flatten(), (0,)) if len(shape) == 1 else (values, (row, 0))
    if (layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)) is None:
        return shards.Piece(prefix + name, shape, corner, values)
    key = layer[2]
    for fused, plain in FUSED_NORMS:
        key = key.replace(plain, fused)
    return shards.Piece(f"{prefix}decoder.layers.{key}", (layers, *shape), (int(layer[1]), *corner), values[None])


def write_index(
    directory: Path,
    tensors: Mapping[str, shards.StoredTensor],
    model: ModelConfig,
    iteration: int,
    shared: Mapping[str, object],
) -> None:
    """All of a checkpoint but its tensors. `shared` is the state that is the same on all ranks."""
    layers = model.num_layers
    torch.save([None], nothing := io.BytesIO())
    norms = [module for module in _QK_NORMS if f"decoder.layers.{module}.weight" in tensors]
    modules = (*_WITH_EXTRA_STATE, *norms)
    keys = [f"decoder.layers.{m}._extra_state/shard_{i}_{layers}" for m in modules for i in range(layers)]
    keys.append("decoder.final_layernorm._extra_state/shard_0_1")
    objects = dict.fromkeys(keys, shards.Chunk((), (), _OBJECTS_FILE, 0, nothing.tell(), None))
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
