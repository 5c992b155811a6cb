"""The three GEMMs of a stack of experts' linear layers, by one grouped call each or by a loop over the experts.

The weights are one parameter, with the experts' matrices one below the other. Operands are prepared by the layer's
`Product` for all experts at once, so the two routes multiply the same bytes. Under tensorwise, delayed and guarded
scaling all experts of a stack therefore share an operand's scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8 import hardware
from fp8.experts.groups import Groups
from fp8.formats import BLOCK_SIZE, E4M3, E5M2, Block, Format, round_up
from fp8.kernels import grouped_gemm
from fp8.kernels.gemm import ALIGNMENT
from fp8.linear.gemms import Fp8Product, NativeProduct, Operand, Product
from fp8.probes import LinearProbe, Role
from fp8.qtensor import QTensor
from fp8.quantization import quantize, transpose

_MOST_GROUPS = 1023  # PyTorch sets the groups up in one thread block


def grouped_obstacle(
    product: Product,
    dtype: torch.dtype,
    target: hardware.Target,
    experts: int,
    shapes: Sequence[tuple[int, int, int]],
) -> str | None:
    """Why these GEMMs need a loop over the experts, or None if PyTorch has a grouped call for them.

    Each of `shapes` has an expert's outputs, the rows that it has in the stack, and its inputs.
    """
    recipe = product.recipe if isinstance(product, Fp8Product) else None
    scaling = "native" if recipe is None else recipe.scaling_name
    multiple = BLOCK_SIZE if scaling == "mxfp8" else ALIGNMENT
    if not hardware.is_gpu(target):
        return "PyTorch has grouped GEMMs for GPUs alone"
    if scaling == "blockwise":
        return "PyTorch has no grouped GEMM with 1x128 and 128x128 scales, as it has for guarded scaling on sm_90"
    if not hardware.has_grouped_products(target, scaling):
        return f"PyTorch has no grouped GEMM for {'BF16' if recipe is None else f'{scaling} scaling'} on this GPU"
    if dtype is not torch.bfloat16:
        return "PyTorch's grouped GEMMs need a BF16 model"
    if recipe is not None and recipe.product == "hybrid":
        return "PyTorch's grouped GEMMs take no E5M2, which the hybrid format has"
    if any(outputs != rows or outputs % multiple or inputs % multiple for outputs, rows, inputs in shapes):
        return f"grouped GEMMs need experts' matrices without padding, whose sides are multiples of {multiple}"
    return f"PyTorch's grouped GEMMs take up to {_MOST_GROUPS} experts" if experts > _MOST_GROUPS else None


def _rows(matrix: Operand, start: int, stop: int) -> Operand:
    if isinstance(matrix, torch.Tensor):
        return matrix[start:stop]
    if matrix.block is Block.SQUARE:  # whose last block may go on into padding
        assert matrix.scale is not None
        scale = matrix.scale[start // BLOCK_SIZE : -(-stop // BLOCK_SIZE)]
        return QTensor(matrix.data[start:stop], scale, Block.SQUARE)
    return matrix.slice_rows(start, stop)


def _columns(matrix: Operand, start: int, stop: int) -> Operand:
    if isinstance(matrix, torch.Tensor):
        return matrix[:, start:stop]
    scale = matrix.scale
    if scale is not None and matrix.block is not Block.TENSOR:
        scale = scale[:, start // BLOCK_SIZE : -(-stop // BLOCK_SIZE)]
    return QTensor(matrix.data[:, start:stop], scale, matrix.block)


def _retiled(stack: QTensor, start: int, stop: int) -> QTensor:
    """Rows that begin inside a 128x128 block, in blocks of their own. Only what becomes subnormal is rounded again."""
    assert stack.scale is not None
    scale = stack.scale[torch.arange(start, stop, device=stack.device) // BLOCK_SIZE]
    return quantize(QTensor(stack.data[start:stop], scale), E4M3, Block.SQUARE)


@dataclass(frozen=True)
class ExpertLinear:
    """One linear layer of every expert. An expert's rows in the stack are its `outputs`, and then any padding.

    In a `transposed` stack each expert's matrix is [inputs, outputs], and has no padding.
    """

    product: Product
    outputs: int
    probe: LinearProbe | None = None
    transposed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.product, Fp8Product | NativeProduct):
            raise ValueError("experts have no FP4 GEMMs: multiply them in FP8 or in the model's dtype, with fp4 'off'")

    @property
    def alignment(self) -> int:
        """What each expert's number of rows must be a multiple of."""
        product = self.product
        return BLOCK_SIZE if isinstance(product, Fp8Product) and product.recipe.blockwise else ALIGNMENT

    def operand_format(self, role: Role) -> Format | None:
        """The FP8 format of X or of dY, if all their GEMMs take that."""
        if not isinstance(self.product, Fp8Product) or not self.product.recipe.fp8_wgrad:
            return None
        return E5M2 if role == "grad" and self.product.recipe.product == "hybrid" else E4M3

    def _stack(self, weight: torch.Tensor, dtype: torch.dtype, *, flipped: bool) -> Operand:
        if isinstance(self.product, Fp8Product):
            return self.product.weight(weight, dtype, flipped)
        values: torch.Tensor = self.product.weight(weight, dtype, transposed=False).flatten(0, -2)
        return values.t() if flipped else values

    def multiply(
        self, role: Role, tokens: Operand, weight: torch.Tensor, groups: Groups, dtype: torch.dtype
    ) -> torch.Tensor:
        """X @ W.T for an "input", and dY @ W for a "grad", each row with its own expert's W. Padding gives zeros."""
        flipped = (role == "grad") != self.transposed
        if groups.spans is None:
            whole = self._stack(weight, dtype, flipped=flipped)
            return grouped_gemm.by_experts(tokens, whole, groups.ends, side_by_side=flipped)
        columns = weight.shape[-1]
        pitch = weight.numel() // columns // len(groups.spans)
        height = pitch if self.transposed else self.outputs
        ragged = self.alignment == BLOCK_SIZE and pitch % BLOCK_SIZE != 0
        stack: Any = self._stack(weight, dtype, flipped=flipped and not ragged)
        result = torch.zeros(groups.rows, columns if flipped else height, dtype=dtype, device=weight.device)
        for expert, (start, count) in enumerate(groups.spans):
            if not count:
                continue
            first = expert * pitch
            if ragged:
                matrix: Any = _retiled(stack, first, first + height)
                matrix = transpose(matrix) if flipped else matrix
            else:
                matrix = (_columns if flipped else _rows)(stack, first, first + height)
            stop = start + round_up(count, ALIGNMENT)
            result[start:stop] = self.product.multiply(_rows(tokens, start, stop), matrix, dtype)
        return result

    def weight_gradient(self, dy_t: Operand, x_t: Operand, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
        """dW from dY.T and X.T, in the weight's shape and dtype. An expert without tokens gets zeros."""
        if groups.spans is None:
            pair = (x_t, dy_t) if self.transposed else (dy_t, x_t)
            return grouped_gemm.over_tokens(*pair, groups.ends).to(weight.dtype).view(weight.shape)
        result = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
        matrices = result.view(len(groups.spans), -1, weight.shape[-1])
        for expert, (start, count) in enumerate(groups.spans):
            if count:
                stop = start + round_up(count, ALIGNMENT)
                operands = _columns(dy_t, start, stop), _columns(x_t, start, stop)
                own = self.product.weight_gradient(*operands, weight, self.transposed)
                matrices[expert, : len(own)] = own
        return result
