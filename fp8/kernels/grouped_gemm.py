"""PyTorch's grouped GEMMs: all experts of a layer in one call, which reads their row counts on the device.

Operands are as in `gemm`: row-major, and multiplied as a @ b.T. `ends` is int32 and says where each expert's tokens
end. Every expert must have some, in whole blocks, because these kernels leave an empty group's result unwritten.

PyTorch has them for BF16, for E4M3 with a scale for each row, and for MXFP8. One scale an operand is passed as that
scale repeated for every row. Results are BF16.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fp8 import _torch_private as private
from fp8.formats import BLOCK_SIZE, Block
from fp8.kernels.mxfp8 import swizzled_scales
from fp8.qtensor import QTensor

_ATOM_WORDS = 128  # MXFP8 scales lie in runs of 512 bytes, each for 128 x 128 values


def _repeated(operand: QTensor, *shape: int) -> torch.Tensor:
    assert operand.scale is not None
    return operand.scale.reshape(1).expand(shape).contiguous()


def _stacked(matrix: torch.Tensor, experts: int, *, side_by_side: bool) -> torch.Tensor:
    """A view with the experts along its first dimension."""
    return matrix.unflatten(1, (experts, -1)).transpose(0, 1) if side_by_side else matrix.unflatten(0, (experts, -1))


def by_experts(
    tokens: torch.Tensor | QTensor, weights: torch.Tensor | QTensor, ends: torch.Tensor, *, side_by_side: bool
) -> torch.Tensor:
    """Each expert's rows of `tokens` @ its matrix.T. The matrices lie one below the other, or `side_by_side`."""
    experts = len(ends)
    if isinstance(tokens, torch.Tensor):
        assert isinstance(weights, torch.Tensor)
        return F.grouped_mm(tokens, _stacked(weights, experts, side_by_side=side_by_side).mT, offs=ends)
    assert isinstance(weights, QTensor) and weights.scale is not None
    data = _stacked(weights.data, experts, side_by_side=side_by_side)
    if weights.block is Block.TENSOR:
        scales = _repeated(tokens, tokens.rows), _repeated(weights, *data.shape[:2])
    else:
        data = data.view(torch.uint8).contiguous().view(data.dtype)  # the MXFP8 kernel takes no strides
        blocks = _stacked(weights.scale, experts, side_by_side=side_by_side).flatten(0, 1)
        stack = QTensor(data.flatten(0, 1), blocks, Block.SQUARE)
        scales = swizzled_scales(tokens).view(tokens.rows, -1), swizzled_scales(stack).view(experts, -1)
    result: torch.Tensor = private.scaled_grouped_mm(tokens.data, data.mT, *scales, ends, out_dtype=torch.bfloat16)
    return result


def _swizzled_by_group(operand: QTensor, ends: torch.Tensor) -> torch.Tensor:
    """MXFP8 scales in which each group of columns is swizzled as a matrix of its own, and follows the last."""
    down, across = operand.rows // BLOCK_SIZE, operand.columns // BLOCK_SIZE
    edges = F.pad(ends // BLOCK_SIZE, (1, 0)).long()
    columns = torch.arange(across, device=ends.device)
    after = torch.searchsorted(edges, columns, right=True)
    start, stop = edges[after - 1], edges[after]
    places = start * (down - 1) + columns + torch.arange(down, device=ends.device)[:, None] * (stop - start)
    atoms = swizzled_scales(operand).view(torch.int32).view(-1, _ATOM_WORDS)
    return (
        torch.empty_like(atoms).index_copy_(0, places.view(-1), atoms).view(operand.rows, -1).view(torch.float8_e8m0fnu)
    )


def over_tokens(a: torch.Tensor | QTensor, b: torch.Tensor | QTensor, ends: torch.Tensor) -> torch.Tensor:
    """a @ b.T over each expert's columns, as [experts, rows of a, rows of b]: the weights' gradients."""
    if isinstance(a, torch.Tensor):
        assert isinstance(b, torch.Tensor)
        return F.grouped_mm(a, b.t(), offs=ends)
    assert isinstance(b, QTensor)
    if a.block is Block.TENSOR:
        scales = _repeated(a, len(ends) * a.rows), _repeated(b, len(ends) * b.rows)
    else:
        scales = _swizzled_by_group(a, ends), _swizzled_by_group(b, ends)
    result: torch.Tensor = private.scaled_grouped_mm(a.data, b.data.t(), *scales, ends, out_dtype=torch.bfloat16)
    return result
