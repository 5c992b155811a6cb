"""GEMMs of packed matrices' points, summed in FP32. Row scales and outliers are the caller's to apply.

Every E2M1 value is an E4M3 value, so without block scales FP8 tensor cores multiply it exactly. Times an E4M3 block
scale it has up to six significant bits, which takes FP4 tensor cores or BF16.
"""

from __future__ import annotations

import enum

import torch
import torch.nn.functional as F

from fp8 import hardware
from fp8.formats import E4M3, Block, round_up
from fp8.fp4.kernels import fp4_unpack
from fp8.fp4.packed import GROUP, Packed
from fp8.kernels.gemm import plain_matmul, scaled_matmul
from fp8.qtensor import QTensor
from fp8.quantization import transpose

_ONE = 0x38  # as an E4M3 byte


class Route(enum.Enum):
    FP4 = "FP4 tensor cores"
    FP8 = "FP8 tensor cores, which hold E2M1 exactly"
    DECODED = "emulated: the FP4 codes are decoded, exactly, and multiplied"

    @staticmethod
    def on(target: hardware.Target, has_blocks: bool) -> Route:
        """The route on a device. The CPU takes Hopper's, and emulates the tensor cores at their end."""
        if hardware.has_fp4_products(target):
            return Route.FP4
        fp8 = target == torch.device("cpu") or hardware.has_fp8_products(target)
        return Route.FP8 if fp8 and not has_blocks else Route.DECODED

    def describe(self, device: torch.device) -> str:
        return (self if device.type == "cuda" else Route.DECODED).value


def exact_dtype(device: torch.device) -> torch.dtype:
    """The fastest float that holds every point."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def as_e4m3(packed: Packed, transposed: bool = False) -> QTensor:
    """The points of a matrix without block scales, a byte each."""
    data = torch.empty(packed.rows, packed.columns, dtype=E4M3.dtype, device=packed.device)
    points = QTensor(data, torch.ones(1, 1, dtype=torch.float32, device=packed.device), Block.TENSOR)
    fp4_unpack(packed.buffer, packed.has_blocks, points, scaled=False)
    return transpose(points) if transposed else points


def decoded_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b.T in FP32, for operands in `exact_dtype`."""
    return plain_matmul(a, b) if a.device.type == "cpu" else torch.mm(a, b.t(), out_dtype=torch.float32)


def fp8_matmul(a: QTensor, b: QTensor, route: Route) -> torch.Tensor:
    """a @ b.T for FP8 operands, also on a GPU that has no tensor cores for them."""
    if route is Route.DECODED:
        return decoded_matmul(*(operand.dequantize(exact_dtype(a.device)) for operand in (a, b)))
    return scaled_matmul(a, b, torch.float32)


def points_matmul(a: Packed, b: Packed, route: Route, transposed: bool = False) -> torch.Tensor:
    """a @ b.T; or if `transposed` a @ b, where 16 rows of b share their block scales."""
    if route is Route.FP4 and a.rows and a.columns and b.rows and b.columns:
        return tensor_core_matmul(a, b, transposed)
    if route is Route.FP8:
        return scaled_matmul(as_e4m3(a), as_e4m3(b, transposed), torch.float32)
    left, right = (operand.points(exact_dtype(a.device)) for operand in (a, b))
    return decoded_matmul(left, right.t() if transposed else right)


def _hardware_operand(packed: Packed, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes in whole groups of 32 rows, and block scales in the order that cuBLASLt reads."""
    codes = F.pad(packed.codes, (0, 0, 0, -packed.rows % (2 * GROUP)))
    blocks = packed.block_scales
    scales = codes.new_full((packed.rows, packed.groups), _ONE) if blocks is None else blocks.view(torch.uint8)
    if transposed:
        even, odd = codes[0::2], codes[1::2]
        codes = torch.stack([(even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)], 2).flatten(1).t()
        scales = scales[::GROUP].t().repeat_interleave(GROUP, 0)
    rows, groups = round_up(len(codes), 128), round_up(2 * codes.shape[1] // GROUP, 4)
    scales = F.pad(scales, (0, groups - scales.shape[1], 0, rows - len(scales)))
    # Groups of 128 rows by 4 scales follow each other; within one, rows r, r + 32, r + 64 and r + 96 are neighbours.
    swizzled = scales.view(rows // 128, 4, 32, groups // 4, 4).permute(0, 3, 2, 1, 4).flatten()
    return codes.contiguous().view(torch.float4_e2m1fn_x2), swizzled.view(E4M3.dtype)


def tensor_core_matmul(a: Packed, b: Packed, transposed: bool) -> torch.Tensor:
    """The call that a GPU with FP4 tensor cores makes."""
    left, left_scales = _hardware_operand(a, transposed=False)
    right, right_scales = _hardware_operand(b, transposed)
    blocks = F.ScalingType.BlockWise1x16
    swizzle = F.SwizzleType.SWIZZLE_32_4_4
    out = F.scaled_mm(
        left, right.t(), left_scales, blocks, right_scales, blocks, swizzle, swizzle, output_dtype=torch.float32
    )
    return out[: a.rows, : b.columns if transposed else b.rows].contiguous()
