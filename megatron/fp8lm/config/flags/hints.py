"""Megatron's flags that are accepted and have no effect here. One that another group defines is that group's."""

from megatron.fp8lm.config.flags.definition import SIZE, Flag
from megatron.fp8lm.config.values import Choice

# These choose between Megatron's own implementations, or ask for what is always so here.
_HINT_SWITCHES = """
    --attention-softmax-in-fp32 --cross-entropy-loss-fusion --no-bias-dropout-fusion --no-bias-gelu-fusion
    --no-bias-swiglu-fusion --no-create-attention-mask-in-dataloader --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-one-logger --no-overlap-p2p-communication --no-persist-layer-norm
    --no-query-key-layer-scaling --no-rope-fusion --tp-comm-overlap --use-flash-attn --use-mcore-models
    --use-precision-aware-optimizer
"""
HINTS = (
    *(Flag(name, None) for name in _HINT_SWITCHES.split()),
    Flag("--tiktoken-pattern", Choice(("v1", "v2"))),
    Flag("--tensorboard-queue-size", SIZE),
    Flag("--num-dataset-builder-threads", SIZE),
)
