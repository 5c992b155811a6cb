"""Published FP8 weights, read as the values that their bytes and scales stand for."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from fp8.formats import E4M3, E5M2
from megatron.fp8lm.convert.published import Weights
from megatron.fp8lm.errors import UserError

_SCALES = "_scale_inv", "_scale"  # both multiply; the second is the name in files with one scale a matrix
_FOR_SERVING = ".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale"  # scales of activations
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu  # "ue8m0": the scale is 2^(byte - 127)


def is_fp8(described: dict[str, Any]) -> bool:
    """Whether a config.json describes the FP8 format of vLLM and Transformers."""
    settings = described.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "fp8"


def block_size(described: dict[str, Any], origin: str) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if the config names no blocks."""
    size = described["quantization_config"].get("weight_block_size")
    if size is None:
        return None
    if not (isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
        raise UserError(f"{origin}: weight_block_size must be two positive whole numbers, and is {size!r}")
    return size[0], size[1]


class Fp8Weights(Weights):
    """Lists each scaled matrix as FP32, and no scales. It reads as BF16 where that is exact, as under ue8m0 scales."""

    def __init__(self, files: list[Path], block: tuple[int, int] | None, origin: str) -> None:
        super().__init__(files)
        self._origin = origin
        self._scaled: dict[str, tuple[str, tuple[int, int]]] = {}  # each matrix's scales, and their block
        for name in [name for name, (_, dtype) in self.kinds.items() if dtype in (E4M3.dtype, E5M2.dtype)]:
            scale = next((name + suffix for suffix in _SCALES if name + suffix in self.kinds), None)
            shape = self.kinds[name][0]
            if scale is None or len(shape) != 2:
                raise UserError(f"{name} is FP8 in {origin}, but is not a matrix with a {name}{_SCALES[0]} beside it")
            self._scaled[name] = scale, self._block_of(scale, shape, block)
            self.kinds[name] = shape, torch.float32
            del self.kinds[scale]
        left_out = [name for name in self.kinds if name.endswith(_FOR_SERVING)]
        for name in left_out:
            del self.kinds[name]
        self.notices = [f"decoded {len(self._scaled)} FP8 matrices"]
        if left_out:
            self.notices.append(f"left out {len(left_out)} fixed scales of activations, such as {left_out[0]}")

    def _block_of(self, scale: str, shape: tuple[int, ...], block: tuple[int, int] | None) -> tuple[int, int]:
        found, dtype = self.kinds[scale]
        if dtype not in (*_EXPONENTS, torch.float32, torch.bfloat16, torch.float16):
            raise UserError(f"{scale} is {dtype} in {self._origin}: scales must be FP32, BF16, FP16 or ue8m0")
        block = block or (shape[0], shape[1])
        grid = tuple(-(-side // size) for side, size in zip(shape, block, strict=True))
        if found != grid and not (grid == (1, 1) and found in ((), (1,))):
            raise UserError(
                f"{scale} has shape {list(found)} in {self._origin}, and {list(grid)} by the weight_block_size in its "
                "config.json"
            )
        return min(block[0], shape[0]), min(block[1], shape[1])

    def read(self, name: str) -> torch.Tensor:
        if name not in self._scaled:
            return super().read(name)
        scale_name, (height, width) = self._scaled[name]
        values, scale = super().read(name).float(), super().read(scale_name)
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype in _EXPONENTS else scale).float()
        # Blocks at the edges are ragged.
        across = scale.reshape(-(-len(values) // height), -1).repeat_interleave(width, 1)[:, : values.shape[1]]
        values *= across.repeat_interleave(height, 0)[: len(values)]
        return narrow if torch.equal((narrow := values.bfloat16()).float(), values) else values
