"""What a device can multiply, and the recipe that follows from it."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8.gpus import Gpu
from fp8.recipe import Recipe

# A `Gpu` from the table stands for one that is not in this machine, with a recent CUDA.
Target = torch.device | Gpu


@functools.cache
def cpu_multiplies_bf16() -> bool:
    """Whether this CPU has BF16 dot products. Without them a BF16 GEMM is 10 to 100 times slower than FP32."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and private.cpu_has_avx512_bf16()
    )


def is_gpu(target: Target) -> bool:
    return isinstance(target, Gpu) or target.type == "cuda"


def _capability(target: Target) -> tuple[int, int]:
    """(0, 0) for anything but an NVIDIA GPU: PyTorch calls AMD's "cuda" too, and numbers them from 9.0."""
    if isinstance(target, Gpu):
        return target.capability
    return torch.cuda.get_device_capability(target) if target.type == "cuda" and torch.version.cuda else (0, 0)


def has_fp8_products(target: Target) -> bool:
    """Whether the device has FP8 tensor cores."""
    return _capability(target) >= (8, 9)


def has_fp4_products(target: Target) -> bool:
    """Whether the device has FP4 tensor cores."""
    return _capability(target) >= (10, 0)


def has_blockwise_products(target: Target) -> bool:
    """cuBLASLt has 1x128 and 128x128 scales from 12.9 on, for Hopper alone. The CPU emulates them."""
    return not is_gpu(target) or (_capability(target)[0] == 9 and _has_toolkit(target, (12, 9)))


def has_mxfp8_products(target: Target) -> bool:
    """cuBLASLt has MXFP8 from 12.8 on, for Blackwell and later. The CPU emulates it."""
    return not is_gpu(target) or (_capability(target)[0] >= 10 and _has_toolkit(target, (12, 8)))


def has_grouped_products(target: Target, scaling: str) -> bool:
    """Whether PyTorch has one GEMM for all experts: in BF16 ("native"), in "mxfp8", or under one scale an operand."""
    major = _capability(target)[0]
    if scaling == "mxfp8":  # its kernel comes from a library that a build may leave out
        return major == 10 and (isinstance(target, Gpu) or _built_with_mslk())
    return major in (9, 10) if scaling == "native" else major == 9 and scaling != "blockwise"


@functools.cache
def _built_with_mslk() -> bool:
    return "-DUSE_MSLK" in torch.__config__.show()


def _has_toolkit(target: Target, release: tuple[int, int]) -> bool:
    return isinstance(target, Gpu) or tuple(map(int, (torch.version.cuda or "0").split(".")[:2])) >= release


def resolve(recipe: Recipe, target: Target) -> tuple[Recipe, list[str]]:
    """The recipe that will run on `target`, and a notice for each way in which it differs from the one asked for."""
    notices = []
    if recipe.multiplies_in_fp8 and is_gpu(target) and not has_fp8_products(target):
        recipe, notice = _without_fp8_products(recipe)
        name = target.name if isinstance(target, Gpu) else torch.cuda.get_device_name(target)
        notices.append(f"{name} has no FP8 tensor cores that fp8-lm can use (NVIDIA's sm_89 or later): {notice}")
    if recipe.scaling == "mxfp8" and not has_mxfp8_products(target):
        raise ValueError("MXFP8 GEMMs need an sm_100 GPU or later, and CUDA 12.8 or later: leave the scaling at auto")
    obstacle = _blockwise_obstacle(recipe, target)
    instead: Any = "mxfp8" if has_mxfp8_products(target) and recipe.product == "e4m3" else "tensorwise"
    if obstacle and recipe.scaling == "blockwise":
        raise ValueError(f"{obstacle}: use {instead} scaling")
    if obstacle and recipe.scaling == "auto" and instead == "mxfp8":
        recipe = replace(recipe, scaling=instead)  # the same operands, so there is nothing to announce
    elif obstacle and recipe.scaling == "auto":
        notices.append(f"{obstacle}: scaling is tensorwise")
        recipe = replace(recipe, scaling="tensorwise")
    return recipe, notices


def _without_fp8_products(recipe: Recipe) -> tuple[Recipe, str]:
    defaults = Recipe()
    reset = ("product", "head_product", "scaling", "cache_transpose", "margin", "amax_history_len", "amax_compute_algo")
    plain = replace(recipe, **{name: getattr(defaults, name) for name in reset}, fp8_wgrad=True)
    notice = "GEMMs run in the model's own dtype"
    if plain != defaults:
        notice = f"storage and traffic stay FP8, but {notice}"
    if not recipe.blockwise_weights and "e4m3" in (recipe.weight, recipe.embedding_weight):
        notice += f", and weights have block scales, not {recipe.scaling} ones"
    return plain, notice


def _blockwise_obstacle(recipe: Recipe, target: Target) -> str | None:
    if recipe.multiplies_in_fp8 and not has_blockwise_products(target):
        return "blockwise GEMMs need an sm_90 GPU and CUDA 12.9 or later"
    if recipe.product == "hybrid" and is_gpu(target):
        return "PyTorch's blockwise GEMMs take no E5M2, which the hybrid format has"
    return None


def describe_products(device: torch.device) -> str:
    """How FP8 GEMMs run on this device."""
    if device.type == "cuda":
        return "FP8 tensor cores" if has_fp8_products(device) else "none: they run in the model's own dtype"
    unit = "BF16 (exactly; FP32 for an FP32 model)" if cpu_multiplies_bf16() else "FP32"
    return f"emulated: the FP8 bytes are decoded to {unit} and multiplied"
