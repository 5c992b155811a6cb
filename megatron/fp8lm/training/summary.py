"""The start-up table: the precision of each kind of layer, state and link, read from what was built."""

from __future__ import annotations

from collections import Counter

import torch

from fp8 import kernels
from fp8.conversion.summary import describe_product, describe_state
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.model.attention import describe_attention, describe_window, has_varlen_kernel
from megatron.fp8lm.model.muon import describe_muon
from megatron.fp8lm.model.spec import outline_layers
from megatron.fp8lm.model.transformer_engine import describe_engine
from megatron.fp8lm.training.experts import describe_experts
from megatron.fp8lm.training.trainer import Trainer


def count_parameters(model: ModelConfig, vocab_size: int) -> int:
    """In the whole model, without the vocabulary's padding."""
    hidden = model.hidden_size
    final_norm = hidden * (2 if model.normalization == "LayerNorm" else 1)
    tables = model.embeddings(vocab_size) * (1 + model.untie_embeddings_and_output_weights)
    tables += model.max_position_embeddings * (model.position_embedding_type == "learned_absolute")
    return sum(layer.count for layer in outline_layers(model)) + tables * hidden + final_norm


def describe_layers(model: ModelConfig) -> str:
    """Which form each half of the layers runs in."""
    kinds: Counter[str] = Counter()
    for outline in outline_layers(model):
        before, after = (half.describe() for half in outline.layer.halves)
        kinds[before if before == after else f"before attention {before}, after it {after}"] += 1
    own = "" if model.spec is None else f"{' '.join(model.spec)}: "
    return "\n".join(own + text + (f", in {count}" if len(kinds) > 1 else "") for text, count in kinds.items())


def _links(trainer: Trainer) -> dict[str, str]:
    recipe, topology, config = trainer.recipe, trainer.topology, trainer.config
    dtype, rows = config.precision.dtype, {}
    if trainer.optimizer.reducers:
        two_hops = topology.gradients.hops is not None and recipe.grad_reduce != "autoscale"
        rows["gradient link"] = f"{recipe.grad_link}, {recipe.grad_reduce}, {'two hops' if two_hops else 'one hop'}"
    if trainer.optimizer.gatherers:
        rows["weight link"] = f"as stored: layers {recipe.weight}, embeddings {recipe.embedding_weight}"
    if topology.tp_size > 1:
        kind = "sequence" if config.parallel.sequence_parallel else "tensor"
        rows[f"{kind} link"] = getattr(recipe, f"{kind}_link")
        if kind == "sequence" and recipe.fp4 != "off":
            rows["sequence link"] += "; the inputs of FP4 layers are gathered in e2m1"
    if topology.pp_size > 1:
        rows["pipeline link"] = recipe.pipeline_link
    if topology.cp_size > 1:
        method = "all-to-all over heads" if config.parallel.cp_comm_type == "a2a" else "gathered keys and values"
        rows["context link"] = f"{recipe.context_link}, {method}"
    if topology.expert_link is not None:
        rows["expert link"] = (
            f"dispatch {recipe.dispatch_fwd_link}, combine {recipe.combine_fwd_link}; "
            f"their gradients {recipe.dispatch_bwd_link} and {recipe.combine_bwd_link}"
        )
    return {name: text.replace("native", dtype) for name, text in rows.items()} or {"links": "none: one rank"}


def summarize(trainer: Trainer) -> str:
    config, topology, model = trainer.config, trainer.topology, trainer.model
    device, dtype = topology.device, config.precision.dtype
    products = model.products()
    layers = {describe_product(product, device) for name, product in products.items() if name != "output_layer"}
    if topology.pp_size > 1 and len(model.context.fp8_layers) < config.model.num_layers:
        layers = {f"{text} (on this pipeline stage)" for text in layers}
    head = trainer.recipe.product if trainer.recipe.head_product == "fp8" else dtype
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    context = f" x context {topology.cp_size}" if topology.cp_size > 1 else ""
    rows = {
        "model": f"{count_parameters(config.model, trainer.tokenizer.vocab_size):,} parameters in {dtype}, "
        f"level {config.precision.opt_level}",
        "ranks": f"{config.parallel.world_size} on {hardware}: "
        f"tensor {topology.tp_size} x pipeline {topology.pp_size}{context} x data {topology.dp_size}",
        "layers": describe_layers(config.model),
        "experts": describe_experts(config, model),
        "optimizer": describe_muon(config.optimizer),
        "layer GEMMs": "\n".join(sorted(layers)).replace("the model's dtype", dtype),
        "output GEMM": head,
        "attention": f"{dtype}; {describe_attention(config.model, device)}",
        "sliding window": describe_window(config.model, model.context.dtype, device),
        "saved activations": f"linear inputs as multiplied; norm and activation inputs {dtype}"
        if trainer.recipe.activations == "native"
        else "norm and activation inputs e4m3, from which their outputs are rebuilt; other linear inputs as multiplied",
    }
    halves = [half for outline in outline_layers(config.model) for half in outline.layer.halves]
    if model.context.saves_fp8 and any(half.obstacle for half in halves):
        rows["saved activations"] += "\nplain halves rebuild nothing: they keep every linear's input as multiplied too"
    if config.data.masks_documents or config.parallel.cp_comm_type == "all_gather":
        varlen = has_varlen_kernel(
            device, model.context.dtype, config.model.kv_channels, config.model.attention_backend
        )
        part = "example" if config.data.instruction_tuning else "document" if config.data.masks_documents else "chunk"
        rows["attention"] = (
            f"{dtype}; FlashAttention over packed {part}s" if varlen else f"{rows['attention']}, {part} by {part}"
        )
    for label, kinds in {
        "linear layers": ("linear", "other"),
        "embeddings": ("embedding",),
        "vectors": ("vector",),
    }.items():
        chosen = [entry.slot.parameter for entry in model.entries if model.declared[entry.name].kind in kinds]
        rows[label] = describe_state(chosen)
    memory = trainer.optimizer.memory()
    rows |= _links(trainer)
    rows["kernels"] = kernels.describe(device)
    rows[f"state on rank {topology.rank}"] = ", ".join(f"{name} {size / 1e6:,.1f} MB" for name, size in memory.items())
    notices = [*config.notices, *trainer.notices]
    if config.precision.transformer_impl == "transformer_engine":
        replaced, notes = describe_engine(config, trainer.recipe, device)
        rows, notices = rows | replaced, notices + notes
    if (last := config.precision.fp4_until_iteration) is not None:
        rows["layer GEMMs"] += f"\nafter iteration {last}: {trainer.recipe.product}"
    if trainer.recipe.fp4 != "off":
        rows[f"state on rank {topology.rank}"] += "; packed FP4 weights add a little over half a byte a parameter"
    width = max(map(len, rows)) + 2
    lines = [f"{label:<{width}}" + text.replace("\n", "\n" + " " * width) for label, text in rows.items() if text]
    return "\n".join([*lines, *(f"note: {notice}" for notice in notices)])
