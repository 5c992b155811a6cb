"""What it costs when a script's Megatron flags replace parts of a level's recipe."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

from fp8.recipe import Recipe
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.schema import PrecisionConfig

_BYTES = MappingProxyType(
    {"fp32": 4, "bf16": 2, "fp16": 2, "native": 2, "e4m3": 1, "int8": 1, "residual": 1, "none": 0}
)
# The key of a flag, what it replaces, and the recipe's fields that it sets.
_STATE_FLAGS = (
    ("wide_grads", "gradients", ("grad", "grad_link")),
    ("main_grads_dtype", "gradients", ("grad",)),
    ("main_params_dtype", "master weights", ("master",)),
    ("exp_avg_dtype", "first moments", ("exp_avg",)),
    ("exp_avg_sq_dtype", "second moments", ("exp_avg_sq",)),
    ("muon_momentum_dtype", "momentum", ("momentum",)),
    ("keep_fp8_transpose_cache", "single copy of the weights", ("cache_transpose",)),
)
_SCALING_KEYS = ("fp8_recipe", "fp8_amax_history_len", "fp8_amax_compute_algo", "fp8_margin")


def state_bytes(recipe: Recipe, *, muon: bool = False) -> int:
    """Of a linear layer's parameter in BF16 training, without scales and before sharding."""
    moments = [recipe.momentum_format] if muon else [recipe.exp_avg, recipe.exp_avg_sq]
    return sum(_BYTES[fmt] for fmt in (recipe.weight, recipe.grad, recipe.master, *moments)) + recipe.cache_transpose


def _bytes_under(args: Arguments, recipe: Recipe) -> int:
    return state_bytes(recipe, muon=args.get("optimizer", "adam") != "adam")


def override_notices(args: Arguments, precision: PrecisionConfig, micro_batches: int) -> list[str]:
    """One for each part of the level that is replaced by a dearer or a coarser one. `micro_batches` is a step's."""
    name = precision.opt_level
    if name == "O0":
        return []
    level, recipe = (each.for_micro_batches(micro_batches) for each in (Recipe.for_level(name), precision.recipe))
    costs = [*_state_costs(args, level, recipe), *_gemm_costs(args, precision)]
    notices = [f"{args.show(key)} replaces {name}'s {part}: {cost}." for key, part, cost in costs]
    taken, at_the_level = _bytes_under(args, recipe), _bytes_under(args, level)
    if notices and taken > at_the_level:
        notices[-1] += (
            f" In all, a layer's parameter takes {taken} bytes before sharding, where {name} takes {at_the_level}."
        )
    return notices


def _state_costs(args: Arguments, level: Recipe, recipe: Recipe) -> list[tuple[str, str, str]]:
    costs = []
    for key, part, fields in _STATE_FLAGS:
        if key not in args.given:
            continue
        changed = replace(level, **{field: getattr(recipe, field) for field in fields})
        more = _bytes_under(args, changed) - _bytes_under(args, level)
        link, level_link = _BYTES[changed.grad_link], _BYTES[level.grad_link]
        parts = [f"{more} more byte{'s' * (more > 1)} a parameter"] if more > 0 else []
        parts += [f"{link} bytes a value on the gradient link in place of {level_link}"] if link > level_link else []
        costs += [(key, part, ", and ".join(parts))] if parts else []
    return costs


def _gemm_costs(args: Arguments, precision: PrecisionConfig) -> list[tuple[str, str, str]]:
    recipe, costs = precision.recipe, []
    if recipe.product == "hybrid":
        cost = "E5M2 has a mantissa bit less"
        cost += ", and on a GPU it also rules out block scales" if recipe.blockwise else ""
        costs.append(("fp8_format", "E4M3 output gradients", cost))
    if not recipe.blockwise_weights:
        cost = "under one scale a tensor, small values underflow sooner"
        cost += ", and a stale scale clips large ones" if recipe.scaling == "delayed" else ""
        costs.append((next(key for key in _SCALING_KEYS if key in args.given), "block scales", cost))
    if not recipe.fp8_wgrad:
        cost = "one GEMM in three runs in 16 bits, and the inputs saved for it take 2 bytes a value in place of 1"
        costs.append(("fp8_wgrad", "FP8 weight gradients", cost))
    if ends := precision.num_layers_at_start_in_bf16 + precision.num_layers_at_end_in_bf16:
        costs.append(("first_last_layers_bf16", "FP8 layers", f"{ends} of them keep BF16 weights and GEMMs"))
    return costs
