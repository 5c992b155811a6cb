"""A level and the flags that replace its parts, resolved to a recipe."""

from __future__ import annotations

import re
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from fp8.recipe import FP4_OPTIONS, FP4_SWITCHES, LEVELS, Recipe
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.experts import TRANSFER_KEYS
from megatron.fp8lm.config.schema import ParallelConfig, PrecisionConfig
from megatron.fp8lm.config.transformer_engine import check_engine_flags, wants_engine

# Each field of a recipe, and the key of the flag that sets it.
RECIPE_KEYS = MappingProxyType(
    {
        "product": "fp8_format",
        "scaling": "fp8_recipe",
        "cache_transpose": "keep_fp8_transpose_cache",
        "margin": "fp8_margin",
        "amax_history_len": "fp8_amax_history_len",
        "amax_compute_algo": "fp8_amax_compute_algo",
        "weight": "weight_format",
        "grad": "main_grads_dtype",
        "master": "main_params_dtype",
        "exp_avg": "exp_avg_dtype",
        "exp_avg_sq": "exp_avg_sq_dtype",
        "momentum": "muon_momentum_dtype",
        "activations": "saved_activations_format",
        "embedding_weight": "embedding_weight_format",
        "embedding_grad": "embedding_grads_dtype",
        "head_product": "fp8_output_proj",
        "grad_link": "grad_link_format",
        "grad_reduce": "fp8_grad_reduce",
        "tensor_link": "tp_link_format",
        "sequence_link": "sp_link_format",
        "pipeline_link": "pp_link_format",
        "context_link": "cp_link_format",
        "fp8_wgrad": "fp8_wgrad",
        "dispatch_fwd_link": "moe_dispatch_fwd_dtype",
        "combine_fwd_link": "moe_combine_fwd_dtype",
        "combine_bwd_link": "moe_combine_bwd_dtype",
        "dispatch_bwd_link": "moe_dispatch_bwd_dtype",
        "fp4": "fp4_recipe",
        **{option: option for options in FP4_OPTIONS.values() for option in options},
    }
)
_DELAYED = ("fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo")
_DYNAMIC_SCALE = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
_END_LAYERS = ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")


def resolve_precision(args: Arguments) -> PrecisionConfig | None:
    if not args.readable("opt_level", *RECIPE_KEYS.values()):
        return None
    level = args.get("opt_level", "O3" if args["msamp"] else "O0")
    args.at_most_one("bf16", "fp16")
    if args["fp16"] and level != "O0":
        args.errors.append(f"--fp16 works only at --opt-level O0: use --bf16 at {level}")
    _drop_unused_fp8_flags(args, level)
    engine = wants_engine(args, level)
    try:
        recipe = Recipe.for_level(level, **_overrides(args, level, engine))
    except ValueError as error:
        args.errors.append(f"at --opt-level {level}, {_in_terms_of_flags(str(error))}")
        return None
    if args["num_experts"] and recipe.fp4 != "off":
        fp4 = args.show("fp4_recipe" if args["fp4_recipe"] else "fp4_format")
        args.errors.append(f"{fp4} does not work with {args.show('num_experts')}: experts have no FP4 GEMMs")
    if engine:
        check_engine_flags(args, recipe)
    elif args["optimize_for"] == "speed":
        recipe = _for_speed(args, recipe)
    args.refuse_without(recipe.fp4 != "off", "--fp4-format or --fp4-recipe", "fp4_until_iteration")
    args.refuse_without(
        recipe.product != "native", "FP8 GEMMs to go on with: add an --opt-level", "fp4_until_iteration"
    )
    args.refuse_without(not recipe.predicts_scales, "scaling that is not delayed or guarded", "fp4_until_iteration")

    dtype = "fp16" if args["fp16"] else "bf16" if args["bf16"] else "fp32"
    values = args.values_for(PrecisionConfig, opt_level=level, dtype=dtype, recipe=recipe, **_end_layers(args, recipe))
    values["transformer_impl"] = "transformer_engine" if engine else "local"
    values["embedding_weight_chosen"] = recipe.embedding_weight != "int8" or "embedding_weight_format" in args.given
    precision = PrecisionConfig(**values)
    args.refuse_without(args["fp16"], "--fp16", "loss_scale")
    args.ignore_without(args["fp16"], "no --fp16", *_DYNAMIC_SCALE)
    args.ignore_without(args["loss_scale"] is None, "--loss-scale is constant", *_DYNAMIC_SCALE)
    if precision.min_loss_scale > precision.initial_loss_scale:
        args.errors.append(f"{args.show('min_loss_scale', 1)} is above {args.show('initial_loss_scale', '2^32')}")
    return precision


def _drop_unused_fp8_flags(args: Arguments, level: str) -> None:
    """Scripts keep the flags of delayed scaling beside another recipe, and some FP8 flags in a BF16 run."""
    in_fp8 = args.get("fp8_format", LEVELS[level].get("product", "native")) != "native"
    in_fp4 = (args["fp4_format"] or args["fp4_recipe"]) and not args["fp8_output_proj"]
    if "fp8_wgrad" in args.given and (in_fp4 or not in_fp8):
        args.drop("fp8_wgrad", "no FP8 GEMMs")
    if level == "O0" and args["fp8_format"] is None:
        for key in filter(args.is_idle, ("fp8_recipe", *_DELAYED)):
            args.drop(key, "no FP8 GEMMs")
    elif args["fp8_recipe"] not in (None, "delayed"):
        for key in filter(args.given.__contains__, _DELAYED):
            args.drop(key, "scaling is not delayed")


def _for_speed(args: Arguments, recipe: Recipe) -> Recipe:
    """The fastest FP8 GEMMs that hold the loss. A scaling that the flags name, or imply, is kept."""
    if not recipe.multiplies_in_fp8:
        args.notices.append("--optimize-for speed leaves the GEMMs as they are: none is in FP8.")
        return recipe
    if recipe.scaling == "auto" and "fp8_recipe" not in args.given:
        recipe = replace(recipe, scaling="guarded")
        scaling = "chose --fp8-recipe guarded (one scale an operand, checked at every cast)"
    else:
        scaling = f"keeps your --fp8-recipe {recipe.scaling}"
    args.notices.append(f"--optimize-for speed {scaling}, and caches transposes, for FP8 GEMMs.")
    return replace(recipe, cache_transpose=True)


def note_absent_links(args: Arguments, parallel: ParallelConfig) -> None:
    tensor, sequence = parallel.tensor_model_parallel_size > 1, parallel.sequence_parallel
    replicated = max(parallel.replicas, parallel.expert_replicas) > 1
    args.ignore_without(replicated, "no such link", "grad_link_format", "fp8_grad_reduce")
    dispatches = parallel.expert_tensor_parallel_size is not None and parallel.expert_ranks > 1
    args.ignore_without(dispatches, "no such link", *TRANSFER_KEYS)
    args.ignore_without(tensor, "no such link", "tp_link_format")
    args.ignore_without(sequence, "no such link", "sp_link_format")
    args.ignore_without(parallel.pipeline_model_parallel_size > 1, "no such link", "pp_link_format")
    args.ignore_without(parallel.context_parallel_size > 1, "no such link", "cp_link_format")
    if "sp_link_format" in args.given:
        args.ignore_without(not sequence, "--sp-link-format applies", "tp_link_format")
    else:
        args.refuse_without(not sequence, "--no-sequence-parallel: with it, use --sp-link-format", "tp_link_format")


def _overrides(args: Arguments, level: str, engine: bool) -> dict[str, Any]:
    """Flags that set several fields come first, so that a flag for one field has the last word."""
    overrides: dict[str, Any] = {}
    if wide := args["wide_grads"]:
        overrides |= {"grad": wide, "embedding_grad": wide, "grad_link": wide}
    if args["main_grads_dtype"] in ("fp32", "bf16"):
        overrides["embedding_grad"] = args["main_grads_dtype"]

    delayed_flags = [args.show(key) for key in _DELAYED if key in args.given]
    if engine and args["fp8_format"] and not delayed_flags:
        delayed_flags = [args.show("transformer_impl")]
    if args["fp8_recipe"] == "delayed" or (delayed_flags and args["fp8_recipe"] is None):
        # Megatron's defaults, where the library's are MS-AMP's.
        overrides |= {"scaling": "delayed", "amax_history_len": 1, "amax_compute_algo": "most_recent"}
        if args["fp8_recipe"] is None:
            args.notices.append(f"Scaling is delayed, as in Megatron, because of {' and '.join(delayed_flags)}.")
    delayed = overrides.get("scaling") == "delayed"
    args.refuse_without(delayed, "--fp8-recipe delayed", *_DELAYED)

    stray = _stray_fp4_options(args)
    for field, key in RECIPE_KEYS.items():
        if key in args.given and (delayed or key not in _DELAYED) and key not in stray:
            overrides[field] = "fp8" if field == "head_product" else args[key]
    if args["fp4_format"]:
        overrides.setdefault("fp4", "nvfp4")  # as in Megatron
    if "fp4" in overrides:
        args.refuse_without(args["fp8_output_proj"], "--fp8-output-proj: the other GEMMs are FP4", "fp8_format")
    if args["no_master_residual"]:
        if {**LEVELS[level], **overrides}.get("master") in ("residual", "none"):
            overrides["master"] = "none"
        else:
            args.errors.append("--no-master-residual needs masters that have a residual: use --opt-level O4")
    return overrides


def _stray_fp4_options(args: Arguments) -> set[str]:
    """Refuse those that could have no effect, also where they only repeat their default."""
    recipe = args["fp4_recipe"] or (args["fp4_format"] and "nvfp4")
    rules = [(recipe == owner, f"--fp4-recipe {owner}", keys) for owner, keys in FP4_OPTIONS.items()]
    rules += [(switch not in args.given, f"the absence of {args.show(switch)}", (key,)) for switch, key in FP4_SWITCHES]
    for met, needed, keys in rules:
        args.refuse_without(met, needed, *keys)
    return {key for met, _, keys in rules if not met for key in keys}


def _end_layers(args: Arguments, recipe: Recipe) -> dict[str, int]:
    wanted = args["first_last_layers_bf16"]
    args.refuse_without(wanted, "--first-last-layers-bf16", *_END_LAYERS)
    in_fp8 = recipe.product != "native" or recipe.weight != "native" or recipe.fp4 != "off"
    args.refuse_without(in_fp8, "FP8 layers: add --fp8-format or an --opt-level", "first_last_layers_bf16")
    counts = {key: args.get(key, 1) if wanted else 0 for key in _END_LAYERS}
    if args["num_layers"] is not None and sum(counts.values()) > args["num_layers"]:
        ends = " and ".join(args.show(key, 1) for key in _END_LAYERS)
        args.errors.append(f"{ends} add up to more than {args.show('num_layers')}")
    return counts


def _in_terms_of_flags(message: str) -> str:
    """A recipe's complaint with its fields renamed, so that the rules are written once."""
    message = message.replace("delayed scaling", "scaling delayed (which --fp8-amax-* and --fp8-margin imply)")
    fields = re.compile(rf"(?<![\w'-])({'|'.join(RECIPE_KEYS)})(?![\w'-])")
    return fields.sub(lambda match: "--" + RECIPE_KEYS[match[1]].replace("_", "-"), message).replace("'", "")
