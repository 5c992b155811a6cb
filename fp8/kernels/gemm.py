"""The GEMMs: a @ b.T for plain and for FP8 operands, and a plain one that adds itself to a sum.

Both operands are row-major, so the shared dimension runs along the rows. That is the only layout FP8 tensor cores take,
and the reason why a backward pass needs transposed copies.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F

from fp8.formats import BLOCK_SIZE, E5M2, Block, round_up
from fp8.hardware import cpu_multiplies_bf16
from fp8.kernels.mxfp8 import BLOCK as MXFP8_BLOCK
from fp8.kernels.mxfp8 import swizzled_scales
from fp8.kernels.operators import operator
from fp8.qtensor import QTensor

ALIGNMENT = 16  # tensor cores want sizes, strides and addresses in multiples of 16 bytes
_PAIRINGS = (Block.TILE, Block.SQUARE), (Block.TENSOR, Block.TENSOR), (Block.TILE, Block.TILE)


def arithmetic_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which to multiply values of `dtype`: FP32 on a CPU that has no instructions for it."""
    fast = device.type != "cpu" or (dtype == torch.bfloat16 and cpu_multiplies_bf16())
    return dtype if fast else torch.float32


def plain_matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b.T + bias in the dtype of `a`, through FP32 on a CPU that lacks that dtype."""
    if not a.is_cpu and a.dtype is b.dtype and (bias is None or bias.dtype is a.dtype):
        return F.linear(a, b, bias).to(a.dtype)
    dtype = arithmetic_dtype(a.dtype, a.device)
    # Autocast would round the operands back down, and take the slow path.
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
        return F.linear(a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype)).to(a.dtype)


def scaled_matmul(
    a: QTensor,
    b: QTensor,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    *,
    mxfp8: bool = False,
    fast_accum: bool = False,
) -> torch.Tensor:
    """a @ b.T + bias for FP8 operands of any shape, accumulated in FP32.

    With `mxfp8`, block scales go to Blackwell's tensor cores in their format. `fast_accum` lets Hopper's keep their own
    narrower sums, under one scale an operand. Neither changes what a CPU computes.
    """
    if (a.block, b.block) not in _PAIRINGS or (mxfp8 and a.block is Block.TENSOR):
        raise ValueError(f"no GEMM takes {a.block.value} scales by {b.block.value} scales")
    if fast_accum and a.block is not Block.TENSOR:
        raise ValueError("fast accumulation needs one scale an operand")
    if a.data.dtype is b.data.dtype is E5M2.dtype:
        raise ValueError("no GEMM takes two E5M2 operands")
    if (a.data.is_cuda or a.data.is_meta) and 0 not in a.data.shape + b.data.shape:  # meta tensors trace a GPU's path
        return tensor_core_matmul(a, b, dtype, bias, mxfp8=mxfp8, fast_accum=fast_accum)
    # FP8 values under power-of-two scales are exact in BF16, so this differs from tensor cores in summation alone.
    arithmetic = arithmetic_dtype(dtype, a.device)
    left, right = (QTensor(x.data, x.scale, x.block).dequantize(arithmetic) for x in (a, b))
    return plain_matmul(left, right, bias).to(dtype)


def _aligned(operand: QTensor, mxfp8: bool) -> torch.Tensor:
    """The operand's data if tensor cores can read it in place, or else a copy padded with zeros."""
    data = operand.data
    block = operand.block
    rows, columns = data.shape
    height, width = ALIGNMENT, MXFP8_BLOCK if mxfp8 else ALIGNMENT
    # CUDA takes ragged blocks. The shape rule that PyTorch traces with rounds their number down, and so refuses them.
    if (rows | columns) % BLOCK_SIZE and block is not Block.TENSOR and (data.is_meta or torch.compiler.is_compiling()):
        height, width = BLOCK_SIZE if block is Block.SQUARE else ALIGNMENT, BLOCK_SIZE
    if not (rows % height or columns % width or data.stride(0) % ALIGNMENT or data.storage_offset() % ALIGNMENT):
        return data
    shape = round_up(rows, height), round_up(columns, width)
    padded = torch.zeros(shape, dtype=torch.uint8, device=data.device)
    padded[:rows, :columns] = data.view(torch.uint8)
    return padded.view(data.dtype)


def _hardware_scale(operand: QTensor, rows: int, mxfp8: bool) -> tuple[torch.Tensor, F.ScalingType]:
    """Scales as cuBLASLt reads them, column-major: [rows, K/128] for 1x128, [K/128 padded to 4, N/128] for 128x128."""
    scale = operand.scale
    assert scale is not None
    if mxfp8:
        return swizzled_scales(operand), F.ScalingType.BlockWise1x32
    if operand.block is Block.TENSOR:
        return scale.clone() if scale.storage_offset() % 4 else scale, F.ScalingType.TensorWise
    height = rows
    kind = F.ScalingType.BlockWise1x128
    if operand.block is Block.SQUARE:
        scale, height, kind = scale.t(), scale.shape[1] + -scale.shape[1] % 4, F.ScalingType.BlockWise128x128
    down, across = scale.shape
    if down != height:
        padded = scale.new_ones(across, height).t()
        padded[:down] = scale
        return padded, kind
    if scale.stride() == (1, height) and scale.storage_offset() % 4 == 0:
        return scale, kind
    return scale.new_empty_strided(scale.shape, (1, height)).copy_(scale), kind


def _hardware_bias(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous bias: cuBLASLt gets only its address, and would misread a strided one without an error."""
    bias = bias.to(dtype).contiguous()
    return bias if bias.storage_offset() * bias.element_size() % ALIGNMENT == 0 else bias.clone()


def tensor_core_matmul(
    a: QTensor,
    b: QTensor,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    *,
    mxfp8: bool = False,
    fast_accum: bool = False,
) -> torch.Tensor:
    """The call that a GPU makes: pad, lay out the scales, multiply, and cut the padding off."""
    left, right = _aligned(a, mxfp8), _aligned(b, mxfp8)
    rows, columns = a.data.shape[0], b.data.shape[0]
    fused = bias is not None and dtype != torch.float32 and right.shape[0] == columns
    options: dict[str, Any] = {"use_fast_accum": True} if fast_accum else {}
    if mxfp8:
        options["swizzle_a"] = options["swizzle_b"] = F.SwizzleType.SWIZZLE_32_4_4
    out = F.scaled_mm(
        left,
        right.t(),
        *_hardware_scale(a, left.shape[0], mxfp8),
        *_hardware_scale(b, right.shape[0], mxfp8),
        bias=_hardware_bias(bias, dtype) if bias is not None and fused else None,
        output_dtype=dtype,
        **options,
    )
    if out.shape != (rows, columns):
        out = out[:rows, :columns].contiguous()
    return out if bias is None or fused else out.add_(bias)


_STRIPE_ELEMENTS = 1 << 22  # a CPU widens about this many values of `a` and of `total` at a time


def can_add_product(total: torch.dtype, operands: torch.dtype) -> bool:
    """Whether cuBLAS can add the result of a GEMM in this dtype to a sum."""
    return total in (torch.float32, operands)


@operator("total")
def add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, overwrite: bool = False) -> None:
    """total += a @ b, where `total` is FP32 or of the operands' dtype. With `overwrite`, `total` is not read.

    It is an operator of ours because PyTorch 2.11 cannot trace its own form of this.
    """
    if not can_add_product(total.dtype, a.dtype):
        raise TypeError(f"a GEMM in {a.dtype} cannot add to a sum in {total.dtype}")
    if total.is_meta:
        return
    beta = 0 if overwrite else 1
    on_cpu = total.device.type == "cpu"
    native = not on_cpu or a.dtype is torch.float32 or (a.dtype is torch.bfloat16 and cpu_multiplies_bf16())
    if total.dtype is a.dtype and native:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    else:
        height = max(256, _STRIPE_ELEMENTS // max(1, *b.shape))
        wide = b.float()
        for sums, rows in zip(total.split(height), a.split(height), strict=True):
            if (result := sums.float().addmm_(rows.float(), wide, beta=beta)) is not sums:
                sums.copy_(result)
