"""The two FP4 recipes for a linear layer's three GEMMs, which `fp8.linear.gemms` explains.

One packed X is gathered, multiplied, saved, and used again for dW; a layer that rebuilds X, as at O4, packs it again.
W is packed once a step from the weight as it is stored, with its outputs as rows.

    dge-occ   Y  = (Q(clamped X) + outliers) @ Q(W).T      row scales on both
              dX = E5M2(dY) @ Q(W)
              dW = (E5M2(dY).T @ Q(clamped X) + dY.T @ outliers) * slope(W)

    nvfp4     Y  = Q(X) @ Q(W).T                           1x16 blocks for X and dY, 16x16 for W
              dX = Q'(dY) @ Q(W)                           Q' rounds stochastically
              dW = Q'(dY.T @ H) @ Q(Q(X).T @ H).T          H mixes each 16 tokens, and H @ H.T = 1

In dge-occ's backward GEMMs the row scales lie along the dimension that is summed, where no tensor core can apply
them. So they are multiplied into dY before it is rounded.

Where nvfp4 removes the mean row m of X (arXiv 2603.10444), Q(X) stands for Q(X - m). Y then gains m @ W.T, from the
weight as it is stored, and dW gains the sum of dY's rows times m.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from fp8.distributed.channel import Channel
from fp8.distributed.link import Link
from fp8.formats import E4M3, E5M2, Block
from fp8.fp4 import packing
from fp8.fp4.kernels import fp4_estimate
from fp8.fp4.matmul import Route, as_e4m3, decoded_matmul, exact_dtype, fp8_matmul, points_matmul
from fp8.fp4.packed import GROUP, Packed
from fp8.fp4.packing import pack_blocks, pack_rows
from fp8.kernels import Noise
from fp8.kernels.gemm import plain_matmul
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight, version_of
from fp8.qtensor import QTensor
from fp8.quantization import as_matrix, as_tensor, quantize, transpose
from fp8.recipe import Recipe

Operand = torch.Tensor | QTensor


@dataclass(frozen=True)
class _WeightUse:
    weight: torch.Tensor
    transposed: bool


@dataclass
class _OutputGradient:
    """dY, not yet rounded: how it is rounded depends on the GEMM's other operand."""

    values: torch.Tensor
    rounded: QTensor | Packed | None = None  # as it entered the GEMM for dX
    factor: torch.Tensor | float = 1.0  # what it was multiplied by before that

    def dequantize(self) -> torch.Tensor:
        assert self.rounded is not None
        return self.rounded.dequantize() / self.factor


def _outputs_as_rows(weight: torch.Tensor, stored_transposed: bool) -> QTensor:
    matrix = weight.stored if isinstance(weight, Weight) else QTensor.of(weight)
    if not stored_transposed:
        return matrix
    return QTensor.of(matrix.data.t()) if matrix.scale is None else transpose(matrix)


class Fp4Product(abc.ABC):
    """The base of the FP4 GEMMs. With `across`, each input row continues on that link's other ranks."""

    takes_sources = False
    packs_weights = True

    def __init__(self, recipe: Recipe, device: torch.device, across: Link | None) -> None:
        self.recipe = recipe
        self.across = across
        self.route = Route.on(device, has_blocks=recipe.fp4 == "nvfp4")
        self._cached: tuple[object, Packed] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached": None}

    @abc.abstractmethod
    def describe(self) -> str:
        """The recipe in a few words."""

    @abc.abstractmethod
    def _pack_inputs(self, x: Operand) -> Packed: ...

    @abc.abstractmethod
    def _pack_weight(self, weight: QTensor) -> Packed: ...

    @abc.abstractmethod
    def _input_gradient(self, dy: _OutputGradient, w: Packed, weight: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def _weight_gradient(self, dy: torch.Tensor, x: Packed, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        """dW, [outputs, inputs], in FP32."""

    def for_gather(self, matrix: torch.Tensor, channel: Channel) -> Packed:
        """X packed to FP4, whatever the link's format: the GEMM would make these bytes of it anyway."""
        return self._pack_inputs(matrix)

    def inputs(
        self, x: Operand | Packed, dtype: torch.dtype, straight: bool, transposed: bool, record: bool
    ) -> tuple[Any, Any]:
        packed = x if isinstance(x, Packed) else self._pack_inputs(x)
        return packed if straight else None, packed if transposed else None

    def grads(self, dy: Operand, dtype: torch.dtype, straight: bool, transposed: bool) -> tuple[Any, Any]:
        gradient = _OutputGradient(dy if isinstance(dy, torch.Tensor) else as_tensor(dy, dtype))
        return gradient if straight else None, gradient if transposed else None

    def weight(self, weight: torch.Tensor, dtype: torch.dtype, transposed: bool) -> _WeightUse:
        return _WeightUse(weight, transposed)

    def packed_weight(self, weight: torch.Tensor, stored_transposed: bool = False) -> Packed:
        state = version_of(weight)
        if self._cached is not None and self._cached[0] == state:
            return self._cached[1]
        self._cached = None
        packed = self._pack_weight(_outputs_as_rows(weight, stored_transposed))
        if state is not None:
            self._cached = state, packed
        return packed

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
        if isinstance(a, _OutputGradient):
            return self._input_gradient(
                a, self.packed_weight(b.weight, stored_transposed=not b.transposed), b.weight
            ).to(dtype)
        w = self.packed_weight(b.weight, stored_transposed=b.transposed)
        y = points_matmul(a, w, self.route).mul_(a.scale)
        if a.outliers:
            y += packing.residual_times(a, as_e4m3(w, transposed=True).dequantize(exact_dtype(w.device)))
        y *= w.scale.t().contiguous()
        if a.mean is not None:
            y += plain_matmul(a.mean, _outputs_as_rows(b.weight, b.transposed).dequantize())
        return (y if bias is None else y.add_(bias)).to(dtype)

    def weight_gradient(self, dy: _OutputGradient, x: Packed, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        dw = self._weight_gradient(dy.values, x, weight, transposed)
        return (dw.t() if transposed else dw).to(weight.dtype, memory_format=torch.contiguous_format)

    def histories(self) -> dict[str, Any]:
        return {}


class DgeOccProduct(Fp4Product):
    """The recipe of arXiv 2501.17116."""

    def describe(self) -> str:
        recipe = self.recipe
        parts = ["a scale for each token and channel" if recipe.fp4_scaling == "vector" else "one scale a tensor"]
        if recipe.fp4_operands != "both":
            parts.insert(0, f"the {recipe.fp4_operands} alone")
        if recipe.fp4_dge and recipe.fp4_operands != "inputs":
            parts.append(f"DGE at k = {recipe.fp4_dge_k:g}")
        if recipe.fp4_occ and recipe.fp4_operands != "weights":
            kept = "compensated" if recipe.fp4_compensation else "not compensated"
            parts.append(f"outliers clamped at {recipe.fp4_occ_alpha:g} and {kept}")
        return ", ".join([*parts, "e5m2 output gradients"])

    def _pack_inputs(self, x: Operand) -> Packed:
        recipe = self.recipe
        return pack_rows(
            x if isinstance(x, torch.Tensor) else as_tensor(x, torch.float32),
            one_scale=recipe.fp4_scaling == "tensor",
            alpha=recipe.fp4_occ_alpha if recipe.fp4_occ else None,
            compensate=recipe.fp4_compensation,
            across=self.across,
        )

    def _pack_weight(self, weight: QTensor) -> Packed:
        values = weight.data if weight.scale is None else weight.dequantize()
        return pack_rows(values, one_scale=self.recipe.fp4_scaling == "tensor", across=self.across)

    def _input_gradient(self, dy: _OutputGradient, w: Packed, weight: torch.Tensor) -> torch.Tensor:
        dy.factor = w.scale.t().contiguous()
        dy.rounded = quantize(dy.values.to(torch.float32, copy=True).mul_(dy.factor), E5M2, Block.TENSOR)
        return fp8_matmul(dy.rounded, as_e4m3(w, transposed=True), self.route)

    def _weight_gradient(self, dy: torch.Tensor, x: Packed, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        # Given as the scales of dY's 1x128 blocks, the tokens' scales are multiplied in by the cast.
        scaled = QTensor(QTensor.of(dy).data, x.scale.expand(Block.TILE.grid(*dy.shape)))
        rounded = transpose(quantize(scaled, E5M2, Block.TENSOR))
        dw = fp8_matmul(rounded, as_e4m3(x, transposed=True), self.route)
        if x.outliers:
            dw += packing.residual_transposed_times(x, dy.to(exact_dtype(dy.device)).contiguous()).t()
        return self._estimated(dw, weight, transposed)

    def _estimated(self, dw: torch.Tensor, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        if self.recipe.fp4_dge and self.packs_weights:
            packed = self.packed_weight(weight, stored_transposed=transposed)
            fp4_estimate(
                dw, _outputs_as_rows(weight, stored_transposed=transposed), packed.buffer, self.recipe.fp4_dge_k
            )
        return dw


class Fp4WeightsProduct(DgeOccProduct):
    """The paper's W4A8 ablation: inputs in E4M3. No GEMM takes those by FP4 rows, so they are decoded."""

    def __init__(self, recipe: Recipe, device: torch.device, across: Link | None) -> None:
        super().__init__(recipe, device, across)
        self.route = Route.DECODED

    def for_gather(self, matrix: torch.Tensor, channel: Channel) -> Any:
        return channel.encode(matrix)

    def inputs(self, x: Any, dtype: torch.dtype, straight: bool, transposed: bool, record: bool) -> tuple[Any, Any]:
        rounded = quantize(x, E4M3)
        return rounded if straight else None, rounded if transposed else None

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
        if isinstance(a, _OutputGradient):
            return super().multiply(a, b, dtype)
        w, wide = self.packed_weight(b.weight, stored_transposed=b.transposed), exact_dtype(a.device)
        y = decoded_matmul(a.dequantize(wide), w.points(wide)).mul_(w.scale.t().contiguous())
        return (y if bias is None else y.add_(bias)).to(dtype)

    def _weight_gradient(self, dy: torch.Tensor, x: Any, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        wide = exact_dtype(dy.device)
        dw = decoded_matmul(quantize(dy, E5M2, Block.TENSOR).dequantize(wide).t(), x.dequantize(wide).t())
        return self._estimated(dw, weight, transposed)


class Fp4InputsProduct(DgeOccProduct):
    """The paper's W8A4 ablation: the weight as it is stored, which is decoded likewise."""

    packs_weights = False

    def __init__(self, recipe: Recipe, device: torch.device, across: Link | None) -> None:
        super().__init__(recipe, device, across)
        self.route = Route.DECODED

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
        wide = exact_dtype(b.weight.device)
        left = a
        if isinstance(a, _OutputGradient):
            left = a.rounded = quantize(a.values, E5M2, Block.TENSOR)
        y = decoded_matmul(left.dequantize(wide), _outputs_as_rows(b.weight, b.transposed).dequantize(wide))
        return (y if bias is None else y.add_(bias)).to(dtype)


def hadamard() -> torch.Tensor:
    """Sylvester's orthonormal 16x16 matrix, with the rows' signs flipped by one fixed random draw."""
    signs = Noise.keyed("hadamard").key
    entries = [
        [(-1) ** ((row & column).bit_count() + (signs >> row)) for column in range(GROUP)] for row in range(GROUP)
    ]
    return torch.tensor(entries, dtype=torch.float32) / 4


class Nvfp4Product(Fp4Product):
    def __init__(self, recipe: Recipe, device: torch.device, across: Link | None) -> None:
        super().__init__(recipe, device, across)
        self._mixing = hadamard().to(device) if recipe.fp4_hadamard else None
        self._step = -1
        self._draws = 0
        self.keys: tuple[Clock, tuple[object, ...]] = Clock(), ()  # of the noise, for a weight that has no slot

    def describe(self) -> str:
        rounding = "stochastically" if self.recipe.fp4_stochastic_rounding else "to nearest"
        mixing = ", Hadamard transform for the weight gradient" if self.recipe.fp4_hadamard else ""
        scaled = " scaled to 4 or 6" if self.recipe.fp4_four_over_six else ""
        centred = ", inputs less their mean" if self.recipe.fp4_remove_mean else ""
        return f"1x16 and 16x16 blocks{scaled}{centred}, gradients rounded {rounding}{mixing}"

    def for_gather(self, matrix: torch.Tensor, channel: Channel) -> Packed:
        return self._pack_inputs(matrix, channel.link)

    def _pack_inputs(self, x: Operand, gathering: Link | None = None) -> Packed:
        """The ranks of a `gathering` link have equally many tokens, and take out the mean of them all."""
        if not self.recipe.fp4_remove_mean:
            return pack_blocks(as_matrix(x), four_over_six=self.recipe.fp4_four_over_six)
        values = as_matrix(x).dequantize().flatten(0, -2)
        mean = values.sum(0, keepdim=True).div_(max(1, len(values)) * (1 if gathering is None else gathering.size))
        if gathering is not None:
            gathering.run(gathering.all_reduce_plain(mean), mean.device)
        return replace(pack_blocks(QTensor(values.sub_(mean)), four_over_six=self.recipe.fp4_four_over_six), mean=mean)

    def _pack_weight(self, weight: QTensor) -> Packed:
        return pack_blocks(weight, squares=True, four_over_six=self.recipe.fp4_four_over_six)

    def _noise(self, weight: torch.Tensor) -> Noise | None:
        """The next stochastic rounding's noise, counted from the step's start so that a resumed run draws the same."""
        if not self.recipe.fp4_stochastic_rounding:
            return None
        slot = slot_of(weight)
        clock, label = self.keys if slot is None else (slot.clock, slot.grad.label)
        if clock.step != self._step:
            self._step = clock.step
            self._draws = 0
        self._draws += 1
        return Noise.keyed("fp4", self._step, self._draws, clock.seed, *label)

    def _along_tokens(self, matrix: torch.Tensor) -> QTensor:
        """The transpose times the Hadamard matrix. Tokens are filled with zeros to whole groups."""
        if self._mixing is None:
            return QTensor.of(matrix.t())
        if len(matrix) % GROUP:
            matrix = F.pad(matrix, (0, 0, 0, -len(matrix) % GROUP))
        groups = matrix.float().unflatten(0, (len(matrix) // GROUP, GROUP)).permute(2, 0, 1)
        return QTensor.of(plain_matmul(groups, self._mixing.t()).flatten(1))

    def _input_gradient(self, dy: _OutputGradient, w: Packed, weight: torch.Tensor) -> torch.Tensor:
        dy.rounded = pack_blocks(QTensor.of(dy.values), noise=self._noise(weight))
        return points_matmul(dy.rounded, w, self.route, transposed=True).mul_(dy.rounded.scale * w.scale[:1])

    def _weight_gradient(self, dy: torch.Tensor, x: Packed, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        left = pack_blocks(self._along_tokens(dy), noise=self._noise(weight))
        centred = replace(x, mean=None).dequantize()
        right = pack_blocks(self._along_tokens(centred), four_over_six=self.recipe.fp4_four_over_six)
        dw = points_matmul(left, right, self.route).mul_(left.scale * right.scale[:1])
        return dw if x.mean is None else dw.addcmul_(dy.sum(0, dtype=torch.float32)[:, None], x.mean)


def fp4_product(recipe: Recipe, device: torch.device, across: Link | None = None) -> Fp4Product:
    paper = {"both": DgeOccProduct, "weights": Fp4WeightsProduct, "inputs": Fp4InputsProduct}[recipe.fp4_operands]
    return (Nvfp4Product if recipe.fp4 == "nvfp4" else paper)(recipe, device, across)
