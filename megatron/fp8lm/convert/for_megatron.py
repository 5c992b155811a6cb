"""Weights as megatron-core's own `GPTModel` saves them, for `dist_checkpointing.load` under any layout."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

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


def write(
    folder: Path,
    model: ModelConfig,
    shapes: dict[str, tuple[int, ...]],
    values: Callable[[str], torch.Tensor],
    tokenizer: Tokenizer,
) -> None:
    release, layers = folder / _RELEASE, model.num_layers
    release.mkdir()
    tensors = shards.write_shard(release, 0, _pieces(shapes, values, layers))
    nothing = io.BytesIO()
    torch.save([None], nothing)
    keys = [f"decoder.layers.{m}._extra_state/shard_{i}_{layers}" for m in _WITH_EXTRA_STATE for i in range(layers)]
    keys.append("decoder.final_layernorm._extra_state/shard_0_1")
    objects = dict.fromkeys(keys, shards.Chunk((), (), _OBJECTS_FILE, 0, nothing.tell(), None))
    # Megatron-LM reorders the QKV rows of a checkpoint whose version is below 2.
    files = torch_dist_files(tensors, 0, objects, {"checkpoint_version": 3.0}) | {_OBJECTS_FILE: nothing.getvalue()}
    for name, content in files.items():
        (release / name).write_bytes(content)
    (folder / "tokenizer").mkdir()
    for name, content in tokenizer.files().items():
        (folder / "tokenizer" / name).write_bytes(content)
    (folder / "model.json").write_text(
        json.dumps(asdict(model) | {"vocab_size": model.embeddings(tokenizer.vocab_size)}, indent=1) + "\n"
    )
    (folder / TRACKER).write_text(_RELEASE)

    written = Checkpoint(release)
    for name in shapes:
        if not torch.equal(written.values(name), values(name).float()):
            raise UserError(f"nothing was exported: {name} does not read back as it was written")


def _pieces(
    shapes: dict[str, tuple[int, ...]], values: Callable[[str], torch.Tensor], layers: int
) -> Iterator[shards.Piece]:
    """All layers share one tensor for each parameter, with the layer as its first index."""
    for name, shape in shapes.items():
        corner = (0,) * len(shape)
        if (layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)) is None:
            yield shards.Piece(name, shape, corner, values(name))
            continue
        key = layer[2]
        for fused, plain in FUSED_NORMS:
            key = key.replace(plain, fused)
        yield shards.Piece(f"decoder.layers.{key}", (layers, *shape), (int(layer[1]), *corner), values(name)[None])
