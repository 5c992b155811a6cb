"""A converted linear layer under `torch.compile`.

Dynamo sees one operator, `fp8lm::linear`. Autograd's tracer opens it and finds the eager layer, with a product whose
casts and multiplications are operators again. Those run the eager code, so the results are the same bits, and the
compiler cannot rearrange an operand that tensor cores need in one layout.

Amax histories and a step's cached weight stay out of the graph, where changing them would force a new one. The
operators find them through a handle, which is an input: all layers of one shape share their compiled code.

Saving activations in FP8 has a form of its own here, with no saved-tensor hooks and no nested backward pass. A function
is applied twice: to its inputs, for the result, and to their FP8 roundings under a checkpoint, for the gradient.
Nothing reads the second result, so the compiler drops it from the forward pass and saves only the bytes.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fp8 import _torch_private as private
from fp8.formats import E4M3, INT8, Block
from fp8.kernels.operators import LIBRARY, NAMESPACE
from fp8.linear.function import linear
from fp8.linear.gemms import Fp8Product, NativeProduct
from fp8.parameter.tensors import Weight
from fp8.qtensor import QTensor
from fp8.quantization import quantize
from fp8.recipe import Recipe

Tensor = torch.Tensor
# An operator takes no Python objects, so a handle holds a key of this.
_LAYERS: weakref.WeakValueDictionary[int, CompiledLinear] = weakref.WeakValueDictionary()


@functools.cache
def _source_digest() -> str:
    """PyTorch's caches on disk know `fp8lm::linear` by its arguments alone, and must miss once its code changes."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class CompiledLinear:
    """What one layer calls while it is being compiled."""

    def __init__(self, module: torch.nn.Module, product: Fp8Product | NativeProduct, stored_in_fp8: bool) -> None:
        self.module, self.product = module, product
        recipe = product.recipe if isinstance(product, Fp8Product) else None
        self.settings = json.dumps([_source_digest(), recipe and dataclasses.asdict(recipe)])
        self.handle = None
        if recipe is not None and (recipe.predicts_scales or recipe.cache_transpose or not stored_in_fp8):
            with torch.inference_mode(False):
                self.handle = torch.tensor([id(self)], device="cpu")
            _LAYERS[id(self)] = self

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, cached: bool) -> Tensor:
        """With `cached`, `weight` is the module's own, and its copy for this step may serve."""
        return torch.ops.fp8lm.linear(x, weight, bias, self.settings, self.handle, transposed, cached)


@functools.cache
def _recipe(settings: str) -> Recipe | None:
    fields = json.loads(settings)[1]
    return None if fields is None else Recipe(**fields)


@functools.cache
def _stateless(settings: str) -> Fp8Product:
    """One that makes operands of the same shapes. It keeps no history, and gets no weight that it would cache."""
    recipe = _recipe(settings)
    assert recipe is not None
    scaling: Any = "tensorwise" if recipe.predicts_scales else recipe.scaling
    return Fp8Product(Recipe(product=recipe.product, scaling=scaling), torch.device("cpu"))


def _product(settings: str, handle: Tensor | None) -> Any:
    return _stateless(settings) if handle is None else _LAYERS[int(handle)].product


def _operand(parts: list[Tensor], blockwise: bool, block: Block = Block.TILE) -> QTensor:
    return QTensor(parts[0], parts[1], block if blockwise else Block.TENSOR)


def _cast(
    handle: Tensor | None, settings: str, x: Tensor, is_grad: bool, straight: bool, transposed: bool, record: bool
) -> list[Tensor]:
    product, wanted = _product(settings, handle), (x, x.dtype, straight, transposed)
    operands = product.grads(*wanted) if is_grad else product.inputs(*wanted, record)
    parts = [part for operand in operands if operand is not None for part in operand.tensors()]
    if len(parts) == 4 and parts[3] is parts[1]:
        parts[3] = parts[3].clone()  # an operator's results must not share memory
    return parts


def _multiply(handle: None, settings: str, a: list[Tensor], b: list[Tensor], dtype: torch.dtype) -> Tensor:
    product = _product(settings, handle)
    blockwise = product.recipe.blockwise
    return product.multiply(_operand(a, blockwise), _operand(b, blockwise, Block.SQUARE), dtype)


def _multiply_by_weight(
    handle: Tensor | None,
    settings: str,
    a: list[Tensor],
    parts: list[Tensor],
    transposed: bool,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    """`parts` is a plain weight, or an FP8 one's bytes and scales."""
    weight: Any = None if handle is None else _LAYERS[int(handle)].module.weight
    if weight is None or _parts(weight)[0].data_ptr() != parts[0].data_ptr():
        handle = weight = None  # such as another weight, put in its place for one call
    product = _product(settings, handle)
    recipe = _recipe(settings)
    assert recipe is not None
    if weight is None and len(parts) == 1:
        weight = parts[0].detach()
    elif weight is None and parts[0].dtype is INT8.dtype:
        weight = Weight(QTensor(parts[0], parts[1], Block.TILE), dtype)
    elif weight is None:
        weight = Weight(_operand(parts, recipe.blockwise_weights, Block.SQUARE), dtype)
    return product.multiply(_operand(a, recipe.blockwise), product.weight(weight, dtype, transposed), dtype, bias)


def _parts(weight: Tensor) -> list[Tensor]:
    return weight.stored.tensors() if isinstance(weight, Weight) else [weight]


def _operator(function: Callable[..., Any], signature: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function` twice: a call with a handle reads Python's state, which a CUDA graph would not replay."""
    overloads = []
    for suffix, tags in (("", ()), ("_with_state", (torch.Tag.cudagraph_unsafe,))):
        name = f"linear{function.__name__}{suffix}"
        LIBRARY.define(f"{name}(Tensor? handle, str settings, {signature}", tags=(torch.Tag.needs_exact_strides, *tags))
        LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=LIBRARY)
        overloads.append(getattr(torch.ops.fp8lm, name).default)
    return lambda handle, *rest: overloads[handle is not None](handle, *rest)


_CAST = _operator(
    _cast,
    "Tensor x, bool is_grad, bool straight, bool transposed, bool record) -> Tensor[]",
    lambda _, *arguments: _cast(None, *arguments),
)
# These two cannot run on fake tensors: PyTorch's stand-in for a scaled GEMM refuses ragged blocks.
_MULTIPLY = _operator(
    _multiply,
    "Tensor[] a, Tensor[] b, ScalarType dtype) -> Tensor",
    lambda _, settings, a, b, dtype: a[0].new_empty(a[0].shape[0], b[0].shape[0], dtype=dtype),
)
_MULTIPLY_BY_WEIGHT = _operator(
    _multiply_by_weight,
    "Tensor[] a, Tensor[] parts, bool transposed, ScalarType dtype, Tensor? bias) -> Tensor",
    lambda _, settings, a, w, flipped, dtype, bias: a[0].new_empty(a[0].shape[0], w[0].shape[flipped], dtype=dtype),
)


class _TracedProduct(Fp8Product):
    """FP8 GEMMs in terms of those operators."""

    def __init__(self, recipe: Recipe, settings: str, handle: Tensor | None, cached: bool) -> None:
        self.recipe, self.settings = recipe, settings
        self._histories = handle if recipe.predicts_scales else None
        self._weights = handle if cached else None

    def _operands(self, x: Any, *, is_grad: bool, straight: bool, transposed: bool, record: bool) -> tuple[Any, Any]:
        parts = _CAST(self._histories, self.settings, x, is_grad, straight, transposed, record)
        blockwise, flipped = self.recipe.blockwise, Block.TILE if is_grad else Block.SQUARE
        return (
            _operand(parts[:2], blockwise) if straight else None,
            _operand(parts[-2:], blockwise, flipped) if transposed else None,
        )

    def inputs(self, x: Any, dtype: torch.dtype, straight: bool, transposed: bool, record: bool) -> tuple[Any, Any]:
        if transposed and not self.recipe.fp8_wgrad:
            return super().inputs(x, dtype, straight, transposed, record)
        return self._operands(x, is_grad=False, straight=straight, transposed=transposed, record=record)

    def grads(self, dy: Any, dtype: torch.dtype, straight: bool, transposed: bool) -> tuple[Any, Any]:
        if transposed and not self.recipe.fp8_wgrad:
            return super().grads(dy, dtype, straight, transposed)
        return self._operands(dy, is_grad=True, straight=straight, transposed=transposed, record=True)

    def weight(self, weight: Tensor, dtype: torch.dtype, transposed: bool) -> Any:
        """Left to the multiplication: an operator could return the step's cached weight only as a copy."""
        return _parts(weight), transposed

    def multiply(self, a: Any, b: Any, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        if isinstance(a, Tensor):  # the weight gradient, without `fp8_wgrad`
            return super().multiply(a, b, dtype, bias)
        if isinstance(b, QTensor):
            return _MULTIPLY(None, self.settings, a.tensors(), b.tensors(), dtype)
        return _MULTIPLY_BY_WEIGHT(self._weights, self.settings, a.tensors(), *b, dtype, bias)


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, settings: str, handle: Tensor | None, transposed: bool, cached: bool
) -> Tensor:
    recipe = _recipe(settings)
    product = NativeProduct() if recipe is None else _TracedProduct(recipe, settings, handle, cached)
    return linear(x, weight, bias, product, transposed=transposed)


LIBRARY.define(
    "linear(Tensor x, Tensor w, Tensor? bias, str settings, Tensor? handle, bool transposed, bool cached) -> Tensor"
)
LIBRARY.impl("linear", _linear, "CompositeImplicitAutograd")


_FLOATS = torch.float32, torch.bfloat16, torch.float16
_SAVING_THEIR_INPUTS = torch.mul, Tensor.mul, Tensor.__mul__, F.silu, F.gelu


def _define(signature: str, function: Callable[..., Any]) -> None:
    name = LIBRARY.define(signature, tags=(torch.Tag.needs_exact_strides,))
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", function, lib=LIBRARY)


_define("to_tiles(Tensor x) -> (Tensor, Tensor)", lambda x: tuple(quantize(x, E4M3).tensors()))
_define(
    "from_tiles(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    lambda data, scale, dtype: QTensor(data, scale).dequantize(dtype),
)


class _Graft(torch.autograd.Function):
    """The values of one tensor, whose gradient goes to another."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, carrier: Tensor) -> Tensor:
        return values.clone()  # autograd forbids writing to a returned input; a compiler removes the copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def traced_compact(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], parameters: Sequence[Tensor] = ()
) -> Tensor:
    """`function(*inputs)`, saving nothing but the inputs in E4M3 blocks. `parameters` are the leaves that it reads."""

    def on_roundings(*stored: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        decoded = [(torch.ops.fp8lm.from_tiles(data, scale, x.dtype).view(x.shape), x) for x, data, scale in stored]
        return function(*[_Graft.apply(values, x) for values, x in decoded])

    with private.DisableTorchFunction():  # an enclosing `SavingInFp8` has nothing left to do here
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *parameters))):
            return function(*inputs)
        with torch.no_grad():
            exact = function(*inputs)
        stored = [(x, *torch.ops.fp8lm.to_tiles(x.detach())) for x in inputs]
        return _Graft.apply(exact, checkpoint(on_roundings, *stored, use_reentrant=False, preserve_rng_state=False))


def _is_batch(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _FLOATS and value.dim() >= 3


class SavingInFp8(TorchFunctionMode):
    """`activations.saving_in_fp8` for what a gated block does between its layers: products, SiLU and GELU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        writes = options.get("inplace") or "out" in options
        if func in _SAVING_THEIR_INPUTS and not writes and args and all(_is_batch(x) for x in args):
            return traced_compact(lambda *inputs: func(*inputs, **options), args)
        return func(*args, **options)
