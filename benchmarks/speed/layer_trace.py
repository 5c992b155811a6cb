"""What one GPT-7B layer asks of a GPU for a micro-batch, forward and backward: launches, waits and bytes.

The trainer's own layer runs on meta tensors, which take a GPU's path, in a micro-batch that is not its step's first.
Each operator counts as reading its inputs once and writing its outputs once. That leaves out what a product or
attention reads again through the caches, and what stays in a cache between two kernels, on both sides alike.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.runs import SYNTHETIC, record
from fp8.parameter.main_grad import Clock
from megatron.fp8lm.config import parse
from megatron.fp8lm.mcore_compat import import_core

MODEL = f"--preset gpt-7b --num-layers 1 --global-batch-size 32 {SYNTHETIC}"
TOKENS = HIDDEN = 4096
UNIT = TOKENS * HIDDEN
SCALINGS = ("blockwise", "tensorwise", "delayed", "guarded")
LEVELS = MappingProxyType(
    {
        f"O{level} {scaling}": f"--opt-level O{level} --fp8-recipe {scaling}"
        for level in range(1, 5)
        for scaling in SCALINGS
    }
)
OTHERS = MappingProxyType(
    {
        "O0": "--opt-level O0",
        "O0 with FP8 GEMMs": "--opt-level O0 --fp8-format e4m3",
        "O4 for speed": "--opt-level O4 --optimize-for speed --micro-batch-size 2",
        "O2 blockwise, BF16 gradient sums": "--opt-level O2 --main-grads-dtype bf16",
        "O2 blockwise, transposes cached": "--opt-level O2 --keep-fp8-transpose-cache",
        "O2 blockwise, dropout": "--opt-level O2 --hidden-dropout 0.1",
    }
)

_NO_KERNEL = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"})
_WRITE_ONLY = frozenset({"copy_", "fill_", "zero_", "new_ones", "new_zeros"})  # they do not read their first argument
_ADDS_TO_OUTPUT = frozenset({"accumulate", "add_product"})
_WAITS = frozenset({"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "unique"})


@dataclass
class Traffic:
    """By the kind of kernel."""

    launches: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)
    waits: int = 0

    def add(self, kind: str, size: int) -> None:
        self.launches[kind] += 1
        self.moved[kind] += size

    def summary(self) -> dict[str, Any]:
        return {
            "launches": self.launches.total(),
            "host_synchronisations": self.waits,
            "bytes": self.moved.total(),
            "bytes_a_token_and_hidden_unit": round(self.moved.total() / UNIT, 1),
            "by_kernel": {kind: round(size / UNIT, 1) for kind, size in self.moved.most_common() if size > UNIT / 20},
        }


def _size(values: Iterable[Any]) -> int:
    """A broadcast dimension counts once."""
    return sum(
        value.element_size() * math.prod(n for n, step in zip(value.shape, value.stride(), strict=True) if step)
        for value in tree_leaves(list(values))
        if isinstance(value, torch.Tensor)
    )


class Counting(TorchDispatchMode):
    """Counts what runs on meta tensors. A value that the host asks for reads as zero, and counts as a wait."""

    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a stored weight or gradient, which comes back as the kernels that it runs
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        devices = {x.device.type for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor) and x.dim()}
        if name in _WAITS and args[0].is_meta:
            self.traffic.waits += 1
            return 0
        result = func(*args, **kwargs)
        devices |= {x.device.type for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.dim()}
        if "meta" in devices and "cpu" in devices:  # a copy between host and device
            self.traffic.waits += 1
        elif "meta" in devices and not func.is_view and name not in _NO_KERNEL:
            self.traffic.add(name.strip("_"), self._moved(func, name, [*args, *kwargs.values()], result))
        return result

    @staticmethod
    def _moved(func: Any, name: str, values: list[Any], result: Any) -> int:
        if func.namespace == "aten":
            return _size(values[name in _WRITE_ONLY :]) + _size([result])
        written = _size(value for value, at in zip(values, func._schema.arguments, strict=False) if at.is_write)
        if name == "rotate":  # of the packed matrix it reads only the heads that it writes
            return _size(values[1:]) + written
        return _size(values) + written * (name in _ADDS_TO_OUTPUT)


def trace(flags: str) -> Traffic:
    import_core()
    from megatron.fp8lm.model.build import build_model
    from megatron.fp8lm.parallel.topology import pretend
    from megatron.fp8lm.planning.stand_ins import cuda_operators

    config, device = parse(f"{MODEL} {flags}".split(), 1), torch.device("meta")
    with pretend(config.parallel, 0, device) as topology, cuda_operators():
        model = build_model(config, config.precision.recipe.for_micro_batches(16), 512, topology, Clock())
        for product in model.products().values():
            for history in product.histories().values():
                history.filled = True  # as in every step but a run's first
        layer, shape = model.chunks[0].decoder.layers[0], (config.model.seq_length, -1, HIDDEN)
        for _ in range(2):
            x, grad = (torch.empty(UNIT, dtype=torch.bfloat16, device=device).view(shape) for _ in range(2))
            with Counting() as counting:
                layer(x.requires_grad_())[0].backward(grad)
    return counting.traffic


def fused_bf16() -> Traffic:
    """Megatron's layer with every fusion, counted by hand in bytes for each token and hidden unit.

    Each residual sum is fused with the norm after it, even across layers, and the weight gradient is added in FP32
    inside its product. Vectors, their gradients and all statistics are free here, though not in the traces.
    """
    traffic, weight = Traffic(), HIDDEN / TOKENS

    def kernel(kind: str, *operands: float) -> None:
        traffic.add(kind, round(UNIT * sum(operands)))

    for inputs, outputs in (1, 3), (1, 1), (1, 4), (4, 1):
        for _ in "forward", "input gradient":
            kernel("products", 2 * inputs, 2 * inputs * outputs * weight, 2 * outputs)
        kernel("products", 2 * inputs, 2 * outputs, (4 + 4) * inputs * outputs * weight)
    for _ in range(2):
        kernel("residual and norm", 2, 2, 2, 2)  # the stream and a branch; their sum and its norm
        kernel("residual and norm", 2, 2, 2, 2)  # the gradient, the sum, the stream's gradient; the new one
    kernel("rotary positions", 4, 4)  # queries and keys
    kernel("rotary positions", 6, 6)  # three gradients, packed into one
    kernel("attention", 6, 2)
    kernel("attention", 6, 2, 2, 6)
    kernel("bias and GELU", 8, 8)
    kernel("bias and GELU", 8, 8, 8)
    return traffic


def main() -> None:
    baseline = fused_bf16()
    results = {"fused BF16 baseline": baseline.summary()}
    for name, flags in {**LEVELS, **OTHERS}.items():
        traffic = trace(flags)
        results[name] = {"over_baseline": round(traffic.moved.total() / baseline.moved.total(), 3), **traffic.summary()}
    record("layer_trace", results)


if __name__ == "__main__":
    main()
