"""What one operator asks of a GPU: its arithmetic, its bytes and its instructions, as times at the quoted peaks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fp8 import _torch_private as private
from fp8._torch_private import tree_leaves
from fp8.gpus import Gpu
from fp8.kernels.instructions import issue_slots
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.cost import Collective, Launch, Unit, reference_seconds

_ADDING_PRODUCTS = frozenset({"addmm", "baddbmm", "add_product"})  # their first argument is the addend
_GROUPED_PRODUCTS = frozenset({"_grouped_mm", "_scaled_grouped_mm"})
_PRODUCTS = _ADDING_PRODUCTS | _GROUPED_PRODUCTS | {"mm", "bmm", "_scaled_mm", "_scaled_mm_v2"}
# Our kernels return nothing, and these also read what they write.
_UPDATING = frozenset({"accumulate", "add_product", "adamw", "adamw_many", "multiply_many", "cross_entropy"})
_PICKING = frozenset({"index_select", "gather", "index", "embedding"})  # these read as much as they return
_SCATTERING = frozenset({"scatter_add_", "scatter_", "index_add_", "index_put_"})  # and these write what they take
_NO_KERNEL = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"})
_GUARD_KERNELS = 2  # a guarded producer checks its scale, and has a second pass that nearly always returns at once


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
        if tensor.numel()
    )


def _scaled_unit(arguments: dict[str, Any]) -> Unit:
    """FP4 GEMMs count as FP8 ones with one scale."""
    scalings = {F.ScalingType(number) for key in ("recipe_a", "recipe_b") for number in arguments.get(key, ())}
    if F.ScalingType.BlockWise128x128 in scalings:
        return "tiles_by_squares"
    if F.ScalingType.BlockWise1x128 in scalings:
        return "tiles_by_tiles"
    return "mxfp8" if F.ScalingType.BlockWise1x32 in scalings else "fp8"


def _gemm(name: str, arguments: dict[str, Any], gpu: Gpu) -> tuple[Unit, float]:
    args = list(arguments.values())
    a, b = args[1:3] if name in _ADDING_PRODUCTS else args[:2]
    flops = 2 * a.numel() * (2 if a.dtype is torch.float4_e2m1fn_x2 else 1) * b.shape[-1]
    grouped = name in _GROUPED_PRODUCTS
    if a.element_size() > 1:
        peak = gpu.bf16_tflops if a.element_size() == 2 else gpu.plain_tflops
        return "grouped_bf16" if grouped else "bf16", flops / (peak * 1e12)
    assert gpu.fp8_tflops is not None, "the recipe was resolved for this GPU"
    return "grouped_fp8" if grouped else _scaled_unit(arguments), flops / (gpu.fp8_tflops * 1e12)


def _attention_seconds(name: str, args: Sequence[Any], gpu: Gpu) -> float:
    """Two GEMMs forward and five backward, over the causal half."""
    backward = name.endswith("backward")
    query, key = args[1:3] if backward else args[:2]
    flops = (5 if backward else 2) * query.numel() * key.shape[-2]
    return float(flops * (query.element_size() // 2) ** 2 / (gpu.bf16_tflops * 1e12))


def _flash_seconds(arguments: dict[str, Any], window: int | None, gpu: Gpu) -> float:
    """The same for FlashAttention's own operator, whose last query sees the last key. All rows count as the longest."""
    queries, keys = arguments["max_q"], arguments["max_k"]
    seen = keys if window is None or window < 0 else min(keys, window + 1)
    rising = max(0, seen - (keys - queries))  # the first queries, which see fewer keys than the last
    mean_keys = seen - rising**2 / (2 * queries)
    gemms = 5 if "grad_out" in arguments else 2
    return float(2 * gemms * arguments["query"].numel() * mean_keys / (gpu.bf16_tflops * 1e12))


def demand_of(
    operator: Any,
    args: Sequence[Any],
    taken: Sequence[torch.Tensor],
    made: Sequence[torch.Tensor],
    gpu: Gpu,
    kwargs: Mapping[str, Any] | None = None,
) -> Launch | Collective | None:
    """None if no kernel runs. `taken` are the tensors among the arguments, and `made` those that are returned."""
    name = operator.overloadpacket.__name__
    if operator.namespace == "c10d":
        return Collective(name)
    if name in _NO_KERNEL or operator.namespace not in ("aten", "fp8lm"):
        return None
    if name in _PICKING:
        moved = 2 * _bytes(made)
    elif name in _SCATTERING:
        moved = 2 * _bytes(taken[1:])
    elif name in ("copy_", "zero_", "fill_"):
        moved = _bytes(taken)
    elif name in _UPDATING:
        written = [
            value
            for value, argument in zip(args, private.operator_schema(operator).arguments, strict=False)
            if argument.is_write
        ]
        moved = _bytes(taken) + _bytes([leaf for leaf in tree_leaves(written) if leaf is not None])
    else:
        moved = _bytes(taken) + _bytes(made)
    memory = moved / (gpu.memory_gb_per_s * 1e9)
    arguments = {
        argument.name: value for argument, value in zip(private.operator_schema(operator).arguments, args, strict=False)
    }
    if name in _PRODUCTS:
        return Launch(name, memory, *_gemm(name, arguments, gpu))
    if name.startswith("_scaled_dot_product"):
        return Launch(name, memory, "attention", _attention_seconds(name, args, gpu))
    if name.startswith("_flash_attention"):
        return Launch(name, memory, "flash", _flash_seconds(arguments, (kwargs or {}).get("window_size_left"), gpu))
    guarded = any(key.endswith("guard") and value is not None for key, value in arguments.items())
    slots = issue_slots(name, arguments, specialised=gpu.capability >= (9, 0)) if operator.namespace == "fp8lm" else 0
    return Launch(name, memory, instructions=slots / gpu.instructions_per_s, tiny_kernels=_GUARD_KERNELS * guarded)


def operator_seconds(
    operator: Any, args: Sequence[Any], taken: Sequence[torch.Tensor], made: Sequence[torch.Tensor], cluster: Cluster
) -> float | None:
    """That demand, as `reference_seconds` prices it."""
    demand = demand_of(operator, args, taken, made, cluster.gpu)
    return reference_seconds([demand], cluster) if isinstance(demand, Launch) else None
