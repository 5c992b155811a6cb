"""Which flags go with --transformer-impl transformer_engine, the baseline made of megatron-core's own layers."""

from __future__ import annotations

import importlib.util

from fp8.recipe import Recipe
from megatron.fp8lm.config.architecture import model_defaults
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.long_context import CONTEXT, DOCUMENT_KEYS
from megatron.fp8lm.config.schema import ParallelConfig, RunConfig

_FLAG = "--transformer-impl transformer_engine"
# What happens inside our layers, where Transformer Engine's have ways of their own: a recipe's field, and its flag.
_INSIDE_LAYERS = (
    ("weight", "weight_format"),
    ("cache_transpose", "keep_fp8_transpose_cache"),
    ("fp8_wgrad", "fp8_wgrad"),
    ("activations", "saved_activations_format"),
    ("tensor_link", "tp_link_format"),
    ("sequence_link", "sp_link_format"),
)
_NOT_IN_BASELINE = (
    "qk_layernorm_across_heads",
    "norm_placement",
    "geglu",
    "squared_relu",
    "window_size",
    "softmax_scale",
    "rotary_seq_len_interpolation_factor",
)


def wants_engine(args: Arguments, level: str) -> bool:
    """MS-AMP's scripts ask for Transformer Engine and for a level; the level wins."""
    asked = args["transformer_impl"] == "transformer_engine"
    if asked and level != "O0":
        args.notices.append(f"{_FLAG} is overridden: {level} uses fp8-lm's layers.")
    return asked and level == "O0"


def check_engine_pipeline(args: Arguments, parallel: ParallelConfig) -> None:
    """Its layers are numbered by megatron-core, which knows only the usual ways to divide them."""
    if parallel.layers_per_chunk is not None:
        args.errors.append(
            f"{_FLAG} takes no --pipeline-model-parallel-layout, and interleaves uneven stages only if some stage is "
            "an ordinary one and the chunks divide every stage evenly"
        )


def wants_one_hardware_queue(config: RunConfig) -> bool:
    """Whether to set CUDA_DEVICE_MAX_CONNECTIONS=1, by which these layers start a collective before the next GEMM."""
    return config.precision.transformer_impl == "transformer_engine" and config.parallel.tensor_model_parallel_size > 1


def check_engine_flags(args: Arguments, recipe: Recipe) -> None:
    if importlib.util.find_spec("transformer_engine") is None:
        args.errors.append(
            f"{_FLAG} needs Transformer Engine, which is not installed: install transformer-engine[pytorch], or "
            "remove the flag; --fp8-format gives FP8 GEMMs in fp8-lm's own layers"
        )
    refused = [key for field, key in _INSIDE_LAYERS if getattr(recipe, field) != getattr(Recipe(), field)]
    refused += ["fp4_recipe" if args["fp4_recipe"] else "fp4_format"] if recipe.fp4 != "off" else []
    refused += ["attention_backend"] if args["attention_backend"] == "local" else []
    refused += ["spec"] if args["spec"] and list(args["spec"]) != ["local"] else []
    refused += ["num_experts"] if args["num_experts"] else []
    refused += ["layer_fusion"] if args["layer_fusion"] is False else []
    refused += ["fp8_recipe"] if recipe.scaling == "guarded" else []
    refused += ["optimize_for"] if args["optimize_for"] == "speed" else []
    refused += [key for key in DOCUMENT_KEYS if args[key]] + [CONTEXT] * (args.get(CONTEXT, 1) > 1)
    args.errors += [f"{args.show(key)} belongs to fp8-lm's own layers: remove it or {_FLAG}" for key in refused]
    defaults = model_defaults()
    unwired = [key for key in _NOT_IN_BASELINE if args.get(key, defaults[key]) != defaults[key]]
    unwired += ["position_embedding_type"] if args["position_embedding_type"] == "yarn" else []
    args.errors += [f"{args.show(key)} is built only in fp8-lm's own layers: remove {_FLAG}" for key in unwired]
    if recipe.scaling == "delayed" and args["first_last_layers_bf16"]:
        args.errors.append(
            f"with {_FLAG}, --first-last-layers-bf16 needs --fp8-recipe tensorwise or blockwise, not delayed scaling"
        )
