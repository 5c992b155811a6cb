"""Saving a norm's or an activation function's input in FP8, and rebuilding its output from that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8.formats import E4M3
from fp8.qtensor import QTensor
from fp8.quantization import quantize

Function = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class InputOrigin:
    """How to get a tensor again: apply `function` to the decoded `saved`. A linear layer keeps this, not the tensor."""

    function: Function
    saved: QTensor
    dtype: torch.dtype


class _Compact(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, origin: InputOrigin, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*origin.saved.tensors())
        ctx.function = origin.function
        ctx.parameters = parameters
        ctx.shape = x.shape
        ctx.dtype = x.dtype
        kind = x.device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return origin.function(x)

    @staticmethod
    @private.disable_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "there is no second derivative (create_graph=True) of a function that saved its input in FP8: "
                'pass activations="native" to fp8.initialize'
            )
        x = QTensor(*ctx.saved_tensors).dequantize(ctx.dtype).view(ctx.shape).requires_grad_()
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            y = ctx.function(x)
        needed = ctx.needs_input_grad[1:]
        wanted = [tensor for tensor, needs in zip((x, *ctx.parameters), needed, strict=True) if needs]
        grads = iter(torch.autograd.grad(y, wanted, grad))
        return None, *(next(grads) if needs else None for needs in needed)


def compact(
    function: Function, x: torch.Tensor, parameters: Sequence[torch.Tensor] = ()
) -> tuple[torch.Tensor, InputOrigin | None]:
    """`function(x)`, saving nothing but `x` in E4M3. It must be cheap and deterministic: it is run again.

    `parameters` are the leaf tensors that `function` reads. The origin is None when no gradient is needed.
    """
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parameters))):
        return function(x), None
    origin = InputOrigin(function, quantize(x, E4M3), x.dtype)
    return _Compact.apply(origin, x, *parameters), origin


@contextlib.contextmanager
def saving_in_fp8() -> Iterator[None]:
    """In this context autograd saves batches of activations (floats of three or more dimensions) in E4M3."""
    # Only the innermost hooks run, so pass everything on to those of an enclosing checkpoint or offload.
    outer: Any = private.top_saved_tensors_hooks(False)  # ignore_is_tracing, which has no keyword
    put, get = outer or (torch.Tensor.detach, lambda tensor: tensor)

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if dtype not in (torch.float32, torch.bfloat16, torch.float16) or len(shape) < 3:
            return functools.partial(get, put(tensor))
        data, scale = map(put, quantize(tensor, E4M3).tensors())
        return lambda: QTensor(get(data), get(scale), shape=shape).dequantize(dtype)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
        yield
