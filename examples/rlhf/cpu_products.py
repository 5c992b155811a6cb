"""BF16 GEMMs through FP32, for a CPU on which PyTorch's own are 10 to 100 times slower.

`fp8` does this for the layers that it converts. This covers the rest, at every level: attention, TRL's output layer
and all of a BF16 model. Operands and results stay BF16 and sums are FP32, as on tensor cores.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fp8.hardware import cpu_multiplies_bf16

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value


def _through_fp32(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs)
    out = kwargs.pop("out", None)
    operator = getattr(torch.ops.aten, name.removesuffix(".out"))
    result = operator(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})
    if out is not None:
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    if name == _ATTENTION:
        return result[0].bfloat16(), result[1]  # the second holds the softmax's FP32 normalisers
    return tuple(part.bfloat16() for part in result) if isinstance(result, tuple) else result.bfloat16()


@contextlib.contextmanager
def bf16_through_fp32() -> Iterator[None]:
    """In this context PyTorch's CPU kernels are replaced, unless the CPU multiplies BF16 itself. GPUs see no change."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        names = () if cpu_multiplies_bf16() else ("mm", "mm.out", "addmm", "bmm", _ATTENTION, f"{_ATTENTION}_backward")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")  # that a kernel is replaced
            for name in names:
                kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, functools.partial(_through_fp32, name, kernel), "CPU", with_keyset=True)
        yield
