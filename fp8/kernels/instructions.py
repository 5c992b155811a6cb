"""How many instructions each CUDA kernel issues, for the planner. These are counts, not timings.

One thread block of each kernel's sm_90a machine code (nvcc 13.0) was run in an interpreter, on ordinary values and a
4096 x 4096 matrix. A figure is the issue slots for each element of the busiest pipe: every instruction takes one slot
of issue; integer, logic and conversion instructions two of their pipes; exponentials and reciprocals eight; a line or a
wavefront of the L1 cache four. A multiprocessor has `SLOTS_PER_CLOCK`. docs/kernels.md has the figures for a layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

SLOTS_PER_CLOCK = 128

# By function and input. The columns are the outputs: plain; rows, columns and both in blocks; the same under one scale.
# Biases and their gradients are included where a GPT layer has them. The norms write rows alone.
_SPECIALISED = MappingProxyType(
    {
        ("recast", "plain"): (4.3, 8.3, 8.1, 13.7, 7.4, 7.5, 10.6),
        ("recast", "fp8"): (5.7, 9.7, 9.3, 14.1, 8.7, 8.7, 11.8),
        ("renormalize", "plain"): (8.1, 12.1, 11.7, 16.5, 11.1, 11.1, 14.2),
        ("renormalize", "fp8"): (10.5, 14.4, 14.1, 18.9, 13.5, 13.5, 16.6),
        ("gelu", "plain"): (17.8, 21.8, 21.4, 26.2, 20.8, 20.8, 23.9),
        ("gelu", "fp8"): (18.8, 22.8, 22.4, 27.2, 21.9, 21.8, 24.9),
        ("gelu_backward", "plain"): (23.9, 27.9, 27.7, 32.2, 27.0, 27.1, 30.1),
        ("gelu_backward", "fp8"): (25.1, 29.1, 28.8, 33.3, 28.1, 28.2, 31.3),
        ("gelu_tanh", "plain"): (16.0, 16.0, 16.0, 20.2, 16.0, 16.1, 17.8),
        ("gelu_tanh", "fp8"): (16.0, 16.8, 16.4, 21.2, 16.0, 16.1, 18.9),
        ("gelu_tanh_backward", "plain"): (19.9, 23.9, 23.7, 28.2, 23.0, 23.1, 26.1),
        ("gelu_tanh_backward", "fp8"): (21.1, 25.1, 24.8, 29.3, 24.1, 24.2, 27.3),
        ("swiglu", "plain"): (16.0, 16.9, 16.7, 21.5, 16.0, 16.1, 19.2),
        ("swiglu", "fp8"): (17.1, 21.0, 20.8, 25.5, 20.1, 20.2, 23.2),
        ("swiglu_backward", "plain"): (17.2, 21.1, 20.9, 25.6, 20.2, 20.3, 23.3),
        ("swiglu_backward", "fp8"): (21.8, 25.9, 25.5, 30.4, 24.8, 25.0, 28.0),
        ("rotate_backward", "plain"): (15.1, 18.5, 18.3, 22.8, 17.5, 17.7, 20.7),
        ("norm", "plain"): (23.6, 28.0, 0, 0, 29.9),
        ("add_norm", "plain"): (34.1, 34.9, 0, 0, 36.1),
        ("add", "plain"): (16.0,),
        ("norm_backward", "plain"): (32.3, 37.5, 0, 0, 37.3),
        ("norm_backward", "fp8"): (34.6, 39.7, 0, 0, 39.5),
    }
)
_GENERAL = MappingProxyType(
    {
        ("recast", "plain"): (15.2, 17.8, 20.0, 27.3, 18.8, 21.7, 28.5),
        ("recast", "fp8"): (16.0, 18.6, 21.6, 28.0, 19.6, 22.4, 30.2),
        ("renormalize", "plain"): (20.3, 23.0, 27.0, 32.4, 25.0, 27.7, 35.6),
        ("renormalize", "fp8"): (22.7, 25.8, 30.0, 34.9, 27.9, 30.7, 38.5),
        ("gelu", "plain"): (29.2, 32.4, 36.5, 41.4, 34.5, 37.2, 45.1),
        ("gelu", "fp8"): (29.6, 32.8, 36.9, 41.8, 34.9, 37.6, 45.5),
        ("gelu_backward", "plain"): (39.6, 42.8, 43.7, 48.6, 44.9, 44.4, 52.3),
        ("gelu_backward", "fp8"): (40.0, 43.2, 44.1, 49.0, 45.3, 44.8, 52.7),
        ("gelu_tanh", "plain"): (23.3, 26.5, 30.6, 35.5, 28.6, 31.3, 39.2),
        ("gelu_tanh", "fp8"): (23.7, 26.8, 31.0, 35.9, 28.9, 31.7, 39.5),
        ("gelu_tanh_backward", "plain"): (35.8, 39.0, 39.9, 44.8, 41.1, 40.6, 48.5),
        ("gelu_tanh_backward", "fp8"): (36.2, 39.4, 40.3, 45.2, 41.5, 41.0, 48.9),
        ("swiglu", "plain"): (22.7, 25.9, 30.0, 34.9, 28.0, 30.7, 38.6),
        ("swiglu", "fp8"): (28.8, 32.0, 36.1, 41.0, 34.1, 36.8, 44.6),
        ("swiglu_backward", "plain"): (27.8, 31.0, 35.1, 40.0, 33.1, 35.9, 43.7),
        ("swiglu_backward", "fp8"): (33.9, 37.1, 41.2, 46.1, 39.2, 41.9, 49.8),
        ("rotate_backward", "plain"): (29.7, 32.8, 33.8, 38.7, 34.9, 34.5, 42.3),
        ("norm", "plain"): (45.9, 49.7, 0, 0, 53.9),
        ("add_norm", "plain"): (56.1, 59.9, 0, 0, 64.1),
        ("add", "plain"): (25.9,),
        ("norm_backward", "plain"): (55.0, 57.8, 0, 0, 56.4),
        ("norm_backward", "fp8"): (52.2, 55.0, 0, 0, 55.1),
    }
)
_SAVING_IN_GELU, _SAVING = 5.0, 6.2  # more for each input that is also saved in E4M3; the second in norms and SwiGLU
_DROPOUT = 19.8  # more than the general kernel without it, as counted in `recast`
_ACCUMULATE = MappingProxyType({1: 51.4, 2: 21.2, 4: 36.0})  # the general kernel, by the sum's bytes an element
_ACCUMULATE_TILES = 18.8
_REDUCE, _REDUCE_TILES = (11.7, 19.2), (4.5, 8.0)  # for each part and for an FP8 result, from 2 and 8 parts
_ADAMW_FP8, _ADAMW_PLAIN = 216.2, 159.3  # at O2, which takes 10 more than O4, and at O0
# Each with the argument whose elements it counts.
_FIXED = MappingProxyType(
    {
        "transpose": ("source", 6.7),
        "rotate": ("packed", 10.9),
        "rotate_heads": ("source", 10.9),
        "cross_entropy": ("logits", 22.9),
    }
)
# These have only the general kernel and were not counted: each is priced as the nearest function that was.
_PRICED_AS = MappingProxyType({"geglu": "swiglu", "squared_relu": "gelu_tanh"})
# The argument that has the input's shape. RoPE's backward pass has three.
_INPUTS = MappingProxyType(
    {
        **dict.fromkeys(("cast", "recast", "renormalize", "activate", "activate_backward"), ("source_data",)),
        "norm_backward": ("source_data",),
        "add_norm": ("source",),
        "rotate_backward": ("grads_queries", "grads_keys", "grads_values"),
    }
)


def _has_usual_formats(given: Mapping[str, Any]) -> bool:
    matrices = [value for key, value in given.items() if key.endswith("_data") or key in ("source", "grads_keys")]
    return all(str(matrix.dtype) in ("torch.bfloat16", "torch.float8_e4m3fn") for matrix in matrices)


def _function(name: str, given: Mapping[str, Any]) -> str:
    if name.startswith("activate"):
        return name.replace("activate", _PRICED_AS.get(given["kind"], given["kind"]))
    if name == "add_norm":
        return "norm" if "addend" not in given else "add_norm" if "norm_gain" in given else "add"
    return "recast" if name == "cast" else name


def _producer_slots(name: str, given: Mapping[str, Any], *, specialised: bool) -> float:
    function = _function(name, given)
    drops = bool(given.get("dropout_probability"))
    table = _SPECIALISED if specialised and not drops and given.get("kind") not in _PRICED_AS else _GENERAL
    rows, columns = "target_scale" in given, "transposed_scale" in given
    one_scale = (rows or columns) and given["target_block" if rows else "transposed_block"] == "TENSOR"
    each = table[function, "fp8" if "source_scale" in given else "plain"][rows + 2 * columns + 3 * one_scale]
    saves = ("saved_data" in given) + ("saved_up_data" in given)
    each += saves * (_SAVING_IN_GELU if function.startswith("gelu") else _SAVING) + drops * _DROPOUT
    elements: int = sum(given[key].numel() for key in _INPUTS[name])
    return each * elements * (2 if function == "swiglu_backward" else 1)


def issue_slots(name: str, arguments: Mapping[str, Any], *, specialised: bool = True) -> float:
    """The slots of one call of `torch.ops.fp8lm.NAME`, given its arguments by their names in the schema.

    `specialised` is false for GPUs before sm_90. Shapes are taken to be whole 1x128 blocks, and formats that were not
    counted cost what the general kernel's nearest case does. It is zero for an operator that was not counted.
    """
    given = {key.removeprefix("out_"): value for key, value in arguments.items() if value is not None}
    if name in ("adamw", "adamw_many"):
        moments = given["states_exp_avg_data"] if name == "adamw_many" else [given["exp_avg_data"]]
        return float(sum(m.numel() * (_ADAMW_FP8 if m.element_size() == 1 else _ADAMW_PLAIN) for m in moments))
    if name in _FIXED:
        key, each = _FIXED[name]
        return float(each * given[key].numel())
    if name in _INPUTS:
        return _producer_slots(name, given, specialised=specialised and _has_usual_formats(given))
    if name == "accumulate":
        total = given["target_data"]
        tiles = specialised and _has_usual_formats(given) and "target_scale" in given
        return float(total.numel() * (_ACCUMULATE_TILES if tiles else _ACCUMULATE[total.element_size()]))
    if name == "reduce":
        tiles = specialised and _has_usual_formats(given) and "parts_scale" in given
        part, result = _REDUCE_TILES if tiles else _REDUCE
        return float(part * given["parts_data"].numel() + result * given["target_data"].numel())
    return 0.0
