"""--transformer-impl transformer_engine: megatron-core's own layers, as a baseline under our loop and optimizer.

A chunk is first built with our layers, which declare parameters and hold none. Its block is then exchanged for one
from megatron-core's Transformer Engine spec, whose parameters take the declared names and initial values. So both
kinds of run start from the same weights and share checkpoints. Embedding, final norm and output layer stay ours.

Our flags in megatron-core's terms, for the Transformer Engine baseline, with Megatron-LM's default fusions on.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import nn

from fp8.parameter.state import slot_of
from fp8.recipe import Recipe
from megatron.fp8lm.config.schema import ModelConfig, RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.mcore_compat import transformer_engine_layer, transformer_engine_release
from megatron.fp8lm.model.gpt import GPT, core_config
from megatron.fp8lm.parallel.topology import Topology

_FLAG = "--transformer-impl transformer_engine"


def check_engine(config: RunConfig, recipe: Recipe, device: torch.device) -> None:
    """Refuse what Transformer Engine would fail on later, before anything is allocated."""
    if transformer_engine_release(device) is None:
        raise UserError(
            f"{_FLAG} needs a GPU and a Transformer Engine that megatron-core can import (`fp8lm doctor` shows both), "
            "and cannot be traced without them: remove it to use fp8-lm's own layers"
        )
    model, parallel = config.model, config.parallel
    ranks = parallel.tensor_model_parallel_size
    tokens = config.training.micro_batch_size * model.seq_length // (ranks if parallel.sequence_parallel else 1)
    sizes = {
        "tokens in a micro-batch": tokens,
        "hidden channels": model.hidden_size,
        "attention channels": model.num_attention_heads * model.kv_channels // ranks,
        "key and value channels": 2 * model.num_query_groups * model.kv_channels // ranks,
        "MLP channels": model.ffn_hidden_size // ranks,
    }
    edge = 32 if recipe.scaling == "mxfp8" else 16
    if recipe.product != "native" and (odd := [f"{size} {what}" for what, size in sizes.items() if size % edge]):
        raise UserError(f"{_FLAG} with --fp8-format needs multiples of {edge}, and a rank has {' and '.join(odd)}")


def _fuses_gelu(model: ModelConfig) -> bool:
    return model.add_bias_linear and not model.swiglu


def engine_config(config: RunConfig, recipe: Recipe, dtype: torch.dtype) -> Any:
    """The block's own config. The schedules keep reading ours, in which sequence parallelism is already counted."""
    model, precision = config.model, config.precision
    tanh = model.openai_gelu and not _fuses_gelu(model)  # megatron-core's fused GELU is the tanh form already
    fp8: dict[str, Any] = {}
    if recipe.product != "native":
        ends = precision.num_layers_at_start_in_bf16, precision.num_layers_at_end_in_bf16
        fp8 = {
            "fp8": recipe.product,
            "fp8_recipe": recipe.scaling_name,
            "fp8_margin": recipe.margin,
            "fp8_amax_history_len": recipe.amax_history_len,
            "fp8_amax_compute_algo": recipe.amax_compute_algo,
            "first_last_layers_bf16": any(ends),
            "num_layers_at_start_in_bf16": ends[0],
            "num_layers_at_end_in_bf16": ends[1],
        }
    return core_config(
        config,
        dtype,
        transformer_impl="transformer_engine",
        tensor_model_parallel_size=config.parallel.tensor_model_parallel_size,
        sequence_parallel=config.parallel.sequence_parallel,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        num_query_groups=model.num_query_groups,
        ffn_hidden_size=model.ffn_hidden_size,
        normalization=model.normalization,
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.apply_layernorm_1p,
        gated_linear_unit=model.swiglu,
        activation_func=F.silu if model.swiglu else functools.partial(F.gelu, approximate="tanh") if tanh else F.gelu,
        add_bias_linear=model.add_bias_linear,
        add_qkv_bias=model.add_qkv_bias,
        qk_layernorm=model.qk_layernorm,
        hidden_dropout=model.hidden_dropout,
        attention_dropout=model.attention_dropout,
        recompute_granularity=config.training.recompute_granularity,
        deterministic_mode=config.training.deterministic_mode,
        perform_initialization=False,
        bias_activation_fusion=model.swiglu or _fuses_gelu(model),
        bias_dropout_fusion=True,
        apply_rope_fusion=model.position_embedding_type == "rope",
        gradient_accumulation_fusion=recipe.grad == "fp32",
        **fp8,
    )


def describe_engine(config: RunConfig, recipe: Recipe, device: torch.device) -> tuple[dict[str, str], list[str]]:
    """The rows of the start-up table that this baseline replaces, and notes on where it differs from our layers."""
    name, dtype = f"Transformer Engine {transformer_engine_release(device)}", config.precision.dtype
    scaling = recipe.scaling_name
    rows = {
        "layers": f"megatron-core's, on {name}",
        "layer GEMMs": f"{name}: {dtype if recipe.product == 'native' else f'{recipe.product}, {scaling}'}",
        "attention": f"{dtype}; {name}, backend {config.model.attention_backend}",
        "saved activations": f"as {name} chooses",
    }
    notes = []
    if _fuses_gelu(config.model) and not config.model.openai_gelu:
        notes.append("as in Megatron-LM, the fused GELU of these layers is the tanh approximation")
    if config.parallel.tensor_model_parallel_size > 1:
        notes.append("the log's wire bytes leave out what these layers send to other tensor-parallel ranks")
    if scaling == "delayed" and (config.checkpoint.save or config.checkpoint.load):
        notes.append("checkpoints leave out Transformer Engine's amax history: a resumed run starts a new one")
    return rows, notes


# Transformer Engine keeps each norm inside the linear layer that follows it.
_RENAMED = (
    ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
    ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
)


def _seed_dropout(seed: int) -> None:
    """The generator that differs among tensor-parallel ranks. Layers built before it exists never use it."""
    tracker = get_cuda_rng_tracker()
    tracker.reset()
    tracker.add("model-parallel-rng", seed)


class EngineBlock(TransformerBlock):
    angles: torch.Tensor | None = None

    def set_is_first_microbatch(self) -> None:
        """The schedules call this at the start of a step, when the CPU's generator has been seeded for that step."""
        super().set_is_first_microbatch()
        _seed_dropout(int(torch.randint(1 << 31, ())) + self.pg_collection.tp.rank())

    def forward(self, hidden_states: torch.Tensor | None, attention_mask: None) -> torch.Tensor:
        return super().forward(hidden_states, attention_mask, rotary_pos_emb=self.angles)


def _before_linear(module: Any, inputs: object) -> None:
    """The weight-gradient GEMM adds straight into `main_grad`, and hands autograd None.

    The slot's hook runs all the same, so data-parallel reduction still overlaps the backward pass.
    """
    slot = slot_of(module.weight)
    assert slot is not None
    if module.training:
        slot.require_gradient()  # zeros, for the step's first micro-batch to add to
    module.weight.main_grad = slot.grad.lend()


def _set_process_state(config: RunConfig, tp_rank: int) -> None:
    """What Megatron-LM's start-up leaves behind for these layers: global groups, a generator and variables."""
    parallel = config.parallel
    parallel_state.destroy_model_parallel()
    # Otherwise each FP8 pass would go on reducing the maxima of an earlier model, over that model's ranks.
    importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager.reset()
    # Delayed scaling reduces its maxima over one of these groups; without them it would take all pipeline stages.
    parallel_state.initialize_model_parallel(
        parallel.tensor_model_parallel_size,
        parallel.pipeline_model_parallel_size,
        distributed_timeout_minutes=parallel.distributed_timeout_minutes,
        create_gloo_process_groups=False,
    )
    _seed_dropout(config.training.seed + tp_rank)
    for backend in ("flash", "fused", "unfused"):  # also under auto, which a variable left in the shell would narrow
        os.environ[f"NVTE_{backend.upper()}_ATTN"] = str(int(config.model.attention_backend in (backend, "auto")))
    if config.training.deterministic_mode:
        os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"


def exchange_layers(
    chunks: list[GPT], config: RunConfig, recipe: Recipe, dtype: torch.dtype, topology: Topology
) -> dict[str, nn.Parameter]:
    """Collective. Returns the new layers' uninitialised parameters, under the names that ours have."""
    core, model = engine_config(config, recipe, dtype), config.model
    _set_process_state(config, topology.tp_rank)
    if core.fp8 and recipe.scaling == "delayed":  # NCCL takes this group's memory now, and not at a step's peak
        amax_group = parallel_state.get_amax_reduction_group(with_context_parallel=True)
        if amax_group.size() > 1:
            dist.all_reduce(torch.zeros(1, device=topology.device), group=amax_group)
    angles = None
    if model.position_embedding_type == "rope":
        half = RotaryEmbedding(
            model.kv_channels,
            model.rotary_percent,
            rotary_base=model.rotary_base,
            rope_scaling=model.use_rope_scaling,
            rope_scaling_factor=model.rope_scaling_factor,
        ).get_freqs_non_repeated(model.seq_length)
        angles = torch.cat([half, half], -1)[:, None, None]
    parameters = {}
    for chunk in chunks:
        ours = chunk.decoder
        block = chunk.decoder = EngineBlock(
            core,
            TransformerBlockSubmodules([transformer_engine_layer(qk_layernorm=model.qk_layernorm)] * len(ours.layers)),
            pre_process=chunk.pre_process,
            post_process=chunk.post_process,
            pg_collection=topology.groups,
            vp_stage=chunk.vp_stage,
        )
        block.final_layernorm, block.angles = ours.final_layernorm, angles
        for number, layer in enumerate(block.layers, chunk.first_layer):
            for name, parameter in layer.named_parameters():
                name = functools.reduce(lambda text, pair: text.replace(*pair), _RENAMED, name)
                parameters[f"decoder.layers.{number}.{name}"] = parameter
            attention, mlp = layer.self_attention, layer.mlp
            linears = attention.linear_qkv, attention.linear_proj, mlp.linear_fc1, mlp.linear_fc2
            for linear in linears if core.gradient_accumulation_fusion else ():
                linear.register_forward_pre_hook(_before_linear)
    return parameters
