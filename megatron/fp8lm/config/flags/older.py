"""Older spellings, from MS-AMP and from earlier Megatron releases."""

from types import MappingProxyType

from megatron.fp8lm.config.flags.definition import (
    Flag,
)
from megatron.fp8lm.config.values import Choice

OLDER = (
    Flag("--msamp", None, "--opt-level O3, unless a level is given"),
    Flag("--fp8-hybrid", None, "--fp8-format hybrid", sets=("fp8_format", "hybrid")),
    Flag("--fp8-e4m3", None, "--fp8-format e4m3", sets=("fp8_format", "e4m3")),
    Flag("--checkpoint-activations", None, "full recompute", sets=("recompute_granularity", "full")),
    Flag("--recompute-activations", None, "selective recompute", sets=("recompute_granularity", "selective")),
    Flag("--no-weight-decay-cond-type", Choice(("apply_wd_to_qk_layernorm",)), "--apply-wd-to-qk-layernorm"),
    Flag("--use-rotary-position-embeddings", None, "RoPE", sets=("position_embedding_type", "rope")),
    Flag("--no-position-embedding", None, "already so with RoPE"),
)
RENAMED = MappingProxyType(
    {
        "--msamp-opt-level": "--opt-level",
        "--encoder-num-layers": "--num-layers",
        "--encoder-seq-length": "--seq-length",
        "--local_rank": "--local-rank",
        "--disable-data-sharding": "--no-data-sharding",
        "--tokenizer-special-tokens": "--tiktoken-special-tokens",
        "--disable-fp8-wgrad": "--no-fp8-wgrad",
        "--muon-use-nesterov": "--muon-nesterov",
        "--layernorm-epsilon": "--norm-epsilon",
        "--persistent-save-interval": "--save-interval",
        "--override-opt_param-scheduler": "--override-opt-param-scheduler",
        "--use-checkpoint-opt_param-scheduler": "--use-checkpoint-opt-param-scheduler",
    }
)
