"""The files by which megatron-core and PyTorch recognise a distributed checkpoint and find its chunks.

They are written for those tools alone. Nothing here reads them back, as `.metadata` is a pickle.
"""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping

import torch
from torch.distributed.checkpoint import metadata

from fp8 import _torch_private as private
from megatron.fp8lm.checkpoint.shards import Chunk, StoredTensor


def torch_dist_files(
    tensors: Mapping[str, StoredTensor],
    iteration: int,
    objects: Mapping[str, Chunk] | None = None,
    shared: Mapping[str, object] | None = None,
) -> dict[str, bytes]:
    """`objects` are pickled items among the chunks, and `shared` holds plain values for `common.pt`."""
    described: dict[str, metadata.STORAGE_TYPES] = {}
    places = {}
    for key, tensor in tensors.items():
        boxes = [metadata.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in tensor.chunks]
        properties = metadata.TensorProperties(dtype=tensor.dtype)
        described[key] = metadata.TensorStorageMetadata(properties, torch.Size(tensor.shape), boxes)
        for position, chunk in enumerate(tensor.chunks):
            place = private.storage_info(chunk.file, chunk.start, chunk.length)
            places[metadata.MetadataIndex(key, chunk.offsets, position)] = place
    for key, chunk in (objects or {}).items():
        described[key] = metadata.BytesStorageMetadata()
        places[metadata.MetadataIndex(key)] = private.storage_info(chunk.file, chunk.start, chunk.length)
    common = io.BytesIO()
    torch.save({"iteration": iteration, **(shared or {})}, common)
    return {
        ".metadata": pickle.dumps(metadata.Metadata(described, storage_data=places, version="1.0.0")),
        "common.pt": common.getvalue(),
        "metadata.json": json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}).encode(),
    }
