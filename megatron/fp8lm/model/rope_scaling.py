"""RoPE's frequencies, and the three ways of stretching them to a longer context: linear, Llama 3.1's and YaRN."""

from __future__ import annotations

import math

import torch

from megatron.fp8lm.config.schema import ModelConfig


def rope_frequencies(model: ModelConfig, width: int) -> torch.Tensor:
    """Radians a token, in FP32, for each pair of the `width` channels that rotate."""
    frequencies = model.rotary_base ** (-torch.arange(0, width, 2, dtype=torch.float32) / width)
    if model.position_embedding_type == "yarn":
        slowed = _yarn_ramp(model, width)
        return frequencies * (1 - slowed + slowed / model.rotary_scaling_factor)
    if model.use_rope_scaling:
        # Llama 3.1: slow channels, which turn less than once in 8,192 tokens, are slowed further; those that turn
        # more than four times are kept; the ones between are blended.
        kept = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / model.rope_scaling_factor)
    return frequencies / (model.rotary_seq_len_interpolation_factor or 1)


def _yarn_ramp(model: ModelConfig, width: int) -> torch.Tensor:
    """How far each pair is slowed: 0 if it turns `beta_fast` times in the original context, 1 at `beta_slow` times."""

    def pair_with(turns: float) -> float:
        tokens_a_radian = model.yarn_original_max_position_embeddings / (2 * math.pi * turns)
        return width / 2 * math.log(tokens_a_radian, model.rotary_base)

    first, last = pair_with(model.yarn_beta_fast), pair_with(model.yarn_beta_slow)
    if model.yarn_correction_range_round_to_int:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return ((torch.arange(width // 2, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)


def rope_magnitude(model: ModelConfig) -> float:
    """The factor on cosines and sines, by which YaRN sharpens attention over the longer context."""
    if model.position_embedding_type != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(1.0, model.rotary_scaling_factor))
    return (1 + model.mscale * growth) / (1 + model.mscale_all_dim * growth)
