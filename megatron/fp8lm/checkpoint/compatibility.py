"""Whether a checkpoint is of the model that the flags describe."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from megatron.fp8lm.checkpoint.megatron_format.arguments import arguments_in, model_settings
from megatron.fp8lm.checkpoint.reader import Checkpoint
from megatron.fp8lm.config.architecture import YARN, model_defaults
from megatron.fp8lm.config.schema import ModelConfig, OptimizerConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

# With another value the weights have another shape or another meaning.
_FIXED = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "ffn_hidden_size",
    "normalization",
    "apply_layernorm_1p",
    "swiglu",
    "geglu",
    "squared_relu",
    "qk_layernorm",
    "qk_layernorm_across_heads",
    "norm_placement",
    "scale_embeddings",
    "add_bias_linear",
    "add_qkv_bias",
    "untie_embeddings_and_output_weights",
    "num_experts",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "moe_shared_expert_gate",
    "moe_router_enable_expert_bias",
)
# These change what the model computes too, but training on for a longer context changes them on purpose.
_ADJUSTABLE = (
    "position_embedding_type",  # only between "rope" and "yarn"
    "rotary_base",
    "rotary_percent",
    "use_rope_scaling",
    "rope_scaling_factor",
    "rotary_seq_len_interpolation_factor",
    *YARN,
    "window_size",
    "window_attn_skip_freq",
    "window_rotary_base",
    "softmax_scale",
    "norm_epsilon",
    "openai_gelu",
    "moe_router_topk",
    "moe_router_score_function",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_expert_capacity_factor",
)
VOCABULARIES = ("embedding.word_embeddings.weight", "output_layer.weight")
_NAMED = 4


def check_settings(checkpoint: Checkpoint, model: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    """Refuse another architecture or tokenizer, and return a notice for each lesser change."""
    if checkpoint.megatron_index is not None:
        recorded = arguments_in(checkpoint.megatron_index)
        saved = model_settings(recorded, checkpoint.directory)
    else:
        saved = model_defaults() | checkpoint.run["config"]["model"]  # an older one lacks the newer settings
    own = asdict(model)

    def changes(names: Collection[str]) -> list[str]:
        changed = [name for name in names if _listed(saved.get(name, own[name])) != _listed(own[name])]
        return [f"{name} was {saved[name]} and is {own[name]}" for name in changed]

    if not checkpoint.is_stock and saved.get("spec") and model.spec is None:
        raise UserError(
            f"{checkpoint.directory} was trained with a layer of your own, and a checkpoint never chooses code to run: "
            f"pass --spec {shlex.join(saved['spec'])}"
        )
    learned = ["max_position_embeddings"] if model.position_embedding_type == "learned_absolute" else []
    rotary = model.uses_rope and saved.get("position_embedding_type") in ("rope", "yarn")
    if differences := changes([*_FIXED, *([] if rotary else ["position_embedding_type"]), *learned]):
        raise UserError(f"{checkpoint.directory} holds another architecture: {'; '.join(differences)}")
    notices = [f"the model differs from the checkpoint's: {change}" for change in changes(_ADJUSTABLE)]
    if model.spec is not None and list(model.spec) != saved.get("spec"):
        was = " ".join(saved.get("spec") or ["the stock one"])
        notices.append(f"the model differs from the checkpoint's: its layer was {was} and is {' '.join(model.spec)}")
    if checkpoint.is_stock:
        if spec := recorded.get("spec"):
            notices.append(f"Megatron built this model from --spec {spec!r:.80}: check that the flags give the same")
        if recorded.get("mtp_num_layers"):
            notices.append("the checkpoint's layers for multi-token prediction are left out")
        return notices + _stock_notices(recorded, model.embeddings(tokenizer.vocab_size))
    if checkpoint.run["tokenizer"] != tokenizer.fingerprint:
        theirs = checkpoint.tokenizer()
        raise UserError(
            f"{checkpoint.directory} was trained with another tokenizer ({theirs.kind}, {theirs.vocab_size} tokens) "
            f"than the flags name ({tokenizer.kind}, {tokenizer.vocab_size} tokens); its files are in its tokenizer/"
        )
    if not checkpoint.run.get("healthy", True):
        notices.append(f"{checkpoint.directory} was saved during a spike of the loss or a divergence")
    return notices


def check_optimizer(checkpoint: Checkpoint, optimizer: OptimizerConfig) -> None:
    """Adam's moments and Muon's momentum do not convert. Of Megatron's own state, only Adam's is read."""
    saved = "adam" if checkpoint.is_stock else checkpoint.config().optimizer.optimizer
    if checkpoint.megatron_index and arguments_in(checkpoint.megatron_index).get("optimizer", "adam") != "adam":
        return  # which its reader refuses
    if saved != optimizer.optimizer:
        raise UserError(
            f"{checkpoint.directory} holds the state of --optimizer {saved}, and this run uses {optimizer.optimizer}: "
            f"pass --optimizer {saved}, or --no-load-optim to go on from its weights with new moments"
        )


def _listed(value: object) -> object:
    """As JSON gives it back."""
    return list(value) if isinstance(value, tuple) else value


def _stock_notices(recorded: Mapping[str, Any], embeddings: int) -> list[str]:
    """A stock checkpoint keeps no tokenizer to compare with, but the size of its vocabulary shows most wrong ones."""
    if not recorded:
        return ["the checkpoint records no settings, so only the names and shapes of its weights are checked"]
    sizes: list[Any] = [
        recorded.get(key) for key in ("padded_vocab_size", "make_vocab_size_divisible_by", "tensor_model_parallel_size")
    ]
    if not all(isinstance(size, int) for size in sizes):
        return []
    padded, multiple, ranks = sizes
    if padded - embeddings <= multiple * ranks:
        return []
    return [
        f"the checkpoint has {padded} embeddings for its {recorded.get('tokenizer_type')}, and the flags use only "
        f"{embeddings}: check the tokenizer, or keep them all with --padded-vocab-size {padded}"
    ]


def check_weights(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` are those of the whole model. A weight too many is refused too: to drop it would change the model."""
    stored, directory = checkpoint.parameters, checkpoint.directory
    if missing := [name for name in shapes if name not in stored]:
        raise UserError(f"{directory} lacks {_some(missing)}")
    if extra := [name for name in stored if name not in shapes]:
        raise UserError(f"{directory} holds {_some(extra)}, which the model in the flags does not have")
    for name, shape in shapes.items():
        found = stored[name].shape
        padded = checkpoint.is_stock and name in VOCABULARIES and found[0] > shape[0]
        if (found[1:] != shape[1:]) if padded else (found != shape):
            raise UserError(f"{name} has shape {list(found)} in {directory}, and {list(shape)} by the flags")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
