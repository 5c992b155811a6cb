"""Adam's masters and moments in a checkpoint of Megatron's, from whichever optimizer and layout saved them.

| saved by | layout | keys |
|---|---|---|
| the plain optimizer | as the weights | optimizer.state.{fp32_param,exp_avg,exp_avg_sq}.WEIGHT |
| the distributed one | fully_reshardable: as the weights | optimizer.state.{param,...}.WEIGHT |
| the same, formerly | fully_sharded_model_space: each shard flattened | optimizer.state.{fp32_param,...}.WEIGHT |
| the same, by default | dp_reshardable: flat buckets | see `buckets` |

Every master is compared with its saved weight as it is read, so a layout that was misread cannot be trained on.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from megatron.fp8lm.checkpoint.manifest import data_key
from megatron.fp8lm.checkpoint.megatron_format.buckets import BUCKET_KEY, UnknownLayout, bucket_windows
from megatron.fp8lm.checkpoint.megatron_format.index import ROUTER_BIAS, Index
from megatron.fp8lm.checkpoint.megatron_format.windows import (
    Rectangle,
    Window,
    WindowedTensor,
    WindowReader,
    flat_windows,
)
from megatron.fp8lm.checkpoint.shards import StoredTensor
from megatron.fp8lm.errors import UserError

PARTS = ("master", "exp_avg", "exp_avg_sq")
WITHOUT_OPTIMIZER = "--no-load-optim goes on from its weights, with Adam's moments at zero"
_MASTER_KEYS = ("param", "fp32_param")
_COMPARED_ELEMENTS = 1 << 18
_FP8_TOLERANCE = 2.0**-3  # twice the rounding error of E4M3
_FP8_FLOOR = 2.0**-8  # of the largest value nearby, for values that underflow


class OptimizerReader(WindowReader):
    """Adds the tensors `master.NAME`, `exp_avg.NAME` and `exp_avg_sq.NAME` to the weights. Raises `UserError`."""

    def __init__(self, index: Index, arguments: Mapping[str, Any]) -> None:
        self._index, self._arguments = index, arguments
        if (kind := arguments.get("optimizer", "adam")) != "adam":
            raise self._refusal(f"it is {kind}'s, and only Adam's is read")
        tensors = {data_key(name, "weight"): WindowedTensor.of(weight) for name, weight in index.weights.items()}
        for part in PARTS:
            found = self._find(part)
            for name, weight in index.weights.items():
                is_its_master = part == "master" and weight.dtype == torch.float32
                if name not in found and not is_its_master and not name.endswith(ROUTER_BIAS):
                    raise self._refusal(f"it has no {part} for {name}{self._layout_name()}")
                tensors[data_key(name, part)] = found.get(name) or tensors[data_key(name, "weight")]
                self._check_dtype(part, tensors[data_key(name, part)].dtype)
        super().__init__(index.directory, tensors)
        self._has_remainders = self._holds_remainders()

    def read(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        """In FP32."""
        values = super().read(key, offsets, sizes)
        part, _, name = key.partition(".")
        if part in PARTS[1:] and name.endswith(ROUTER_BIAS):
            return torch.zeros_like(values, dtype=torch.float32)
        if part != "master" or self.tensors[key] is self.tensors[data_key(name, "weight")]:
            return values.float()
        weight = super().read(data_key(name, "weight"), offsets, sizes)
        if self._has_remainders and weight.dtype == torch.bfloat16:
            # The master's low 16 bits, signed because the weight was rounded to nearest.
            return weight.float().view(torch.int32).add_(values.int()).view(torch.float32)
        pieces = zip(values.view(-1).split(_COMPARED_ELEMENTS), weight.view(-1).split(_COMPARED_ELEMENTS), strict=True)
        if not all(self._agree(name, *pair) for pair in pieces):
            raise self._refusal(f"the master of {name} is not its saved weight{self._layout_name()}")
        return values.float()

    def _agree(self, name: str, master: torch.Tensor, weight: torch.Tensor) -> bool:
        if torch.equal(master.to(weight.dtype), weight):
            return True
        # The precision-aware optimizer rounds a weight and an FP16 master apart, from the same FP32 value.
        limits = torch.finfo(weight.dtype)
        tolerance, floor = limits.eps, limits.eps * limits.tiny
        largest = float(weight.abs().max())
        if self._arguments.get("use_precision_aware_optimizer"):
            floor = largest * torch.finfo(torch.float16).eps
        if self._arguments.get("fp8_param_gather") and self._in_fp8(name):
            tolerance, floor = _FP8_TOLERANCE, largest * _FP8_FLOOR
        return torch.allclose(weight.float(), master.float(), tolerance, floor, equal_nan=True)

    def _find(self, part: str) -> dict[str, WindowedTensor]:
        index, keys = self._index, _MASTER_KEYS if part == "master" else (part,)
        buckets = {found["part"]: t for key, t in index.tensors.items() if (found := BUCKET_KEY.fullmatch(key))}
        for key in keys:
            if key in buckets:
                try:
                    windows = bucket_windows(index.tensors, index.weights, key, self._in_fp8, self._arguments)
                except UnknownLayout as error:
                    raise self._refusal(
                        f"its dp_reshardable buckets do not match its weights: {error}. Have Megatron save it again "
                        "with --dist-ckpt-optim-fully-reshardable"
                    ) from None
                return {
                    name: WindowedTensor(index.weights[name].shape, buckets[key].dtype, windows[name])
                    for name in windows.keys() & index.weights.keys()
                }
        chains = {found[0] for key in index.tensors if (found := re.match(r"chained_\d+\.", key))}
        found_tensors = {
            name: tensor
            for prefix in (f"{chain}optimizer.state.{key}." for chain in ("", *sorted(chains)) for key in keys)
            for name, tensor in index.by_parameter(prefix).items()
            if name in index.weights
        }
        return {name: self._in_model_space(name, tensor) for name, tensor in found_tensors.items()}

    def _in_model_space(self, name: str, tensor: StoredTensor) -> WindowedTensor:
        """Flattened shards have the shape [shards along each axis ..., elements of one shard]."""
        shape = self._index.weights[name].shape
        if tensor.shape == shape:
            return WindowedTensor.of(tensor)
        *grid, elements = tensor.shape
        sizes = [length // max(count, 1) for length, count in zip(shape, grid, strict=False)]
        if len(grid) != len(shape) or torch.Size(grid).numel() * elements != torch.Size(shape).numel():
            raise self._refusal(f"its state for {name} has shape {list(tensor.shape)}, and the weight {list(shape)}")
        windows: list[Window] = []
        for chunk in tensor.chunks:
            corner = [number * size for number, size in zip(chunk.offsets, sizes, strict=False)]
            windows += flat_windows(Rectangle.at(corner, sizes), chunk, chunk.offsets[-1])
        return WindowedTensor(shape, tensor.dtype, windows)

    def _in_fp8(self, name: str) -> bool:
        """Whether --fp8-param-gather would keep this weight in FP8."""
        arguments, layer = self._arguments, re.fullmatch(r"decoder\.layers\.(\d+)\..*", name)
        if layer is None or not re.search(r"\.linear_\w+\.weight$", name):
            return False
        if not arguments.get("first_last_layers_bf16"):
            return True
        end = arguments.get("num_layers", 0) - arguments.get("num_layers_at_end_in_bf16", 1)
        return bool(arguments.get("num_layers_at_start_in_bf16", 1) <= int(layer[1]) < end)

    def _holds_remainders(self) -> bool:
        """Whether the precision-aware optimizer stored remainders. The fully reshardable layout makes them floats."""
        key = data_key(max(self._index.weights, key=lambda name: len(self._index.weights[name].shape)), "master")
        tensor = self.tensors[key]
        if tensor.dtype == torch.int16 or not self._arguments.get("use_precision_aware_optimizer"):
            return tensor.dtype == torch.int16
        row = super().read(key, (0, 0), (1, tensor.shape[-1]))
        return torch.equal(row, row.round()) and bool(row.abs().max() > 1)

    def _check_dtype(self, part: str, dtype: torch.dtype) -> None:
        """Megatron saves the precision-aware optimizer's FP16 and FP8 state with its scales multiplied out."""
        if dtype not in (torch.float32, torch.bfloat16) and (part, dtype) != ("master", torch.int16):
            raise self._refusal(f"its {part} is {dtype}, without the scales of --use-precision-aware-optimizer")

    def _layout_name(self) -> str:
        optimizer = self._index.common.get("optimizer")
        layout = optimizer.get("param_state_sharding_type") if isinstance(optimizer, dict) else None
        return f" (the layout is {layout})" if isinstance(layout, str) else ""

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"cannot take over the optimizer in {self._index.directory}: {cause}. {WITHOUT_OPTIMIZER}")
