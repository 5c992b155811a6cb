"""The precision of one layer's three GEMMs.

    forward          Y  = X  @ W.T      multiply(X,    W)
    input gradient   dX = dY @ W        multiply(dY,   W.T)
    weight gradient  dW = dY.T @ X      multiply(dY.T, X.T)

`multiply(a, b)` is a @ b.T, so each of X, W and dY is needed in both layouts. A `Product` prepares those
operands and multiplies them. It belongs to its layer: no ambient context can change a layer's precision.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch

from fp8 import kernels
from fp8.distributed.channel import Channel
from fp8.distributed.link import Link
from fp8.formats import E4M3, E5M2, FORMAT_OF_DTYPE, Block
from fp8.fp4.gemms import fp4_product
from fp8.kernels.arguments import Outputs
from fp8.kernels.gemm import plain_matmul, scaled_matmul
from fp8.linear.fused_casts import FusedCast
from fp8.linear.scaling import AmaxHistory, OperandCaster
from fp8.parameter.tensors import Weight, version_of
from fp8.qtensor import QTensor
from fp8.quantization import as_matrix, as_tensor, quantize, transpose
from fp8.recipe import Recipe
from fp8.wire import Wire

Operand = torch.Tensor | QTensor


def to_wire(x: torch.Tensor | FusedCast, channel: Channel) -> Wire:
    """`x` as the channel carries it. A fused cast writes straight into the message."""
    if not isinstance(x, FusedCast):
        return channel.encode(x)
    wire = Wire.empty(x.rows, x.columns, channel.format or FORMAT_OF_DTYPE[x.dtype], x.device)
    x.write(Outputs(wire.matrix()))
    return wire


class Product(Protocol):
    """A layer's three GEMMs at one precision. Only the object that prepared an operand can multiply it.

    An operand that is kept for the backward pass is a tensor, a QTensor or a Wire, or of a subclass of Wire.
    """

    takes_sources: bool  # whether X and dY may be a `FusedCast`; if not, they are first produced as plain tensors

    def for_gather(self, x: Any, channel: Channel) -> Wire:
        """What a sequence-parallel column layer sends and keeps of its own tokens. `inputs` gets its `matrix()`."""

    def inputs(self, x: Operand, dtype: torch.dtype, straight: bool, transposed: bool, record: bool) -> tuple[Any, Any]:
        """X if `straight` and X.T if `transposed`, or None. `record` is false if no backward pass follows."""

    def grads(self, dy: Operand, dtype: torch.dtype, straight: bool, transposed: bool) -> tuple[Any, Any]:
        """dY if `straight` and dY.T if `transposed`, with None for one not asked for."""

    def weight(self, weight: torch.Tensor, dtype: torch.dtype, transposed: bool) -> Any:
        """W or W.T."""

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
        """a @ b.T + bias."""

    def weight_gradient(self, dy_t: Any, x_t: Any, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        """dW from dY.T and X.T, in the weight's dtype, and `transposed` if the weight is stored so."""

    def histories(self) -> dict[str, AmaxHistory]:
        """The state that the optimizer advances at each step."""


class _Direct(Product):
    """The base of the precisions that take fused casts, and whose dW is a single GEMM."""

    takes_sources = True

    def for_gather(self, x: Any, channel: Channel) -> Wire:
        return to_wire(x, channel)

    def weight_gradient(self, dy_t: Any, x_t: Any, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        return self.multiply(*((x_t, dy_t) if transposed else (dy_t, x_t)), weight.dtype)


class NativeProduct(_Direct):
    """GEMMs in the model's own dtype. Operands that are stored or sent in FP8 are decoded first."""

    def inputs(self, x: Operand, dtype: torch.dtype, straight: bool, transposed: bool, record: bool) -> tuple[Any, Any]:
        return self.grads(x, dtype, straight, transposed)

    def grads(self, dy: Operand, dtype: torch.dtype, straight: bool, transposed: bool) -> tuple[Any, Any]:
        values = dy.plain().to(dtype) if isinstance(dy, FusedCast) else as_tensor(dy, dtype)
        return values if straight else None, values.t() if transposed else None

    def weight(self, weight: torch.Tensor, dtype: torch.dtype, transposed: bool) -> torch.Tensor:
        values = weight.stored.dequantize(dtype) if isinstance(weight, Weight) else weight.to(dtype)
        return values.t() if transposed else values

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
        return plain_matmul(a, b, bias).to(dtype)

    def histories(self) -> dict[str, AmaxHistory]:
        return {}


def _under_one_scale(weight: QTensor) -> QTensor:
    """A weight's 128x128 blocks moved to the largest of their scales. Only what becomes subnormal is rounded again."""
    assert weight.scale is not None
    copy = QTensor(torch.empty_like(weight.data), weight.scale.amax().view(1, 1), Block.TENSOR)
    kernels.cast(weight, copy)
    return copy


def _plain_transpose(x: Operand | FusedCast, dtype: torch.dtype) -> torch.Tensor:
    """A fused cast runs again for this, so that its FP8 operand has the same bits whether or not dW is wanted."""
    return as_tensor(x.plain() if isinstance(x, FusedCast) else x, dtype).t()


class Fp8Product(_Direct):
    """All three GEMMs in FP8, or without `fp8_wgrad` the first two: X.T and dY.T are then plain tensors.

    With block scales X.T is in 128x128 blocks, like a weight, because tensor cores multiply 1x128 by 128x128 blocks
    faster than 1x128 by 1x128. Guarded scaling keeps a copy of the weight under one scale for the length of a step.
    """

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        self._inputs = OperandCaster(E4M3, recipe, device)
        self._grads = OperandCaster(E5M2 if recipe.product == "hybrid" else E4M3, recipe, device)
        self._cached_for: tuple[int, int] | None = None
        self._cache: dict[bool, QTensor] = {}  # by whether it is transposed

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached_for": None, "_cache": {}}

    def inputs(self, x: Operand, dtype: torch.dtype, straight: bool, transposed: bool, record: bool) -> tuple[Any, Any]:
        if transposed and not self.recipe.fp8_wgrad:
            cast = self.inputs(x, dtype, straight=True, transposed=False, record=record)[0] if straight else None
            return cast, _plain_transpose(x, dtype)
        if isinstance(x, FusedCast):
            return self._inputs.produce(x, straight, transposed, record, squares=True)
        return self._inputs(as_matrix(x), straight, transposed, record, squares=True)

    def grads(self, dy: Operand, dtype: torch.dtype, straight: bool, transposed: bool) -> tuple[Any, Any]:
        if transposed and not self.recipe.fp8_wgrad:
            cast = self.grads(dy, dtype, straight=True, transposed=False)[0] if straight else None
            return cast, _plain_transpose(dy, dtype)
        if isinstance(dy, FusedCast):
            return self._grads.produce(dy, straight, transposed, record=True)
        return self._grads(as_matrix(dy), straight, transposed, record=True)

    def weight(self, weight: torch.Tensor, dtype: torch.dtype, transposed: bool) -> QTensor:
        state = version_of(weight)
        if state != self._cached_for:
            self._cached_for = state
            self._cache = {}
        cache = {} if state is None else self._cache
        if False not in cache:
            block = Block.SQUARE if self.recipe.blockwise else Block.TENSOR
            stored = weight.stored if isinstance(weight, Weight) else quantize(weight, E4M3, block)
            stored = stored if stored.format is E4M3 else quantize(stored, E4M3, block)  # an int8 output layer
            cache[False] = stored if stored.block is block else _under_one_scale(stored)
        if transposed in cache:
            return cache[transposed]
        flipped = transpose(cache[False])
        if self.recipe.cache_transpose:
            assert flipped.scale is not None
            flipped = cache[True] = QTensor(flipped.data, flipped.scale.contiguous(), flipped.block)
        return flipped

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not self.recipe.fp8_wgrad and not isinstance(a, QTensor):
            return plain_matmul(a, b, bias).to(dtype)
        if self.recipe.scaling == "mxfp8":
            return scaled_matmul(a, b, dtype, bias, mxfp8=True)
        return scaled_matmul(a, b, dtype, bias)

    def weight_gradient(self, dy_t: Any, x_t: Any, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        if transposed and self.recipe.fp8_wgrad and x_t.block is Block.SQUARE:  # only a second operand can be
            return self.multiply(dy_t, x_t, weight.dtype).t().contiguous()
        return super().weight_gradient(dy_t, x_t, weight, transposed)

    def histories(self) -> dict[str, AmaxHistory]:
        casters = {"input": self._inputs, "grad": self._grads}
        return {name: caster.history for name, caster in casters.items() if caster.history is not None}


def product_for(recipe: Recipe, device: torch.device, fp8: bool = True, across: Link | None = None) -> Product:
    """The GEMMs of a layer under a resolved recipe. `fp8` is false for a layer that is kept out of FP8.

    A row layer's input features are divided `across` a link, which matters to FP4's scales of whole rows.
    """
    if fp8 and recipe.fp4 != "off":
        return fp4_product(recipe, device, across)
    return Fp8Product(recipe, device) if fp8 and recipe.product != "native" else NativeProduct()


def head_product_for(recipe: Recipe, device: torch.device) -> Product:
    """The GEMMs of the output layer, which are never FP4."""
    return Fp8Product(recipe, device) if recipe.head_product == "fp8" else NativeProduct()
