"""A layer of one's own: attention with a sigmoid gate on its output, and a learnt scale for its queries' channels.

    fp8lm pretrain --spec examples.gated_attention GatedLayer --opt-level O4 ...

Only the forward pass is written here. docs/layers.md says what the trainer then does for it.
"""

from typing import Any

import torch

from megatron.fp8lm.model.layer import (
    Context,
    Declared,
    Layer,
    Packing,
    ParallelLinear,
    Partition,
    Rotary,
    SelfAttention,
)


class GatedAttention(SelfAttention):
    def __init__(self, context: Context, rotary: Rotary | None, fp8: bool) -> None:
        super().__init__(context, rotary, fp8=fp8)
        model = context.model
        # Split like the heads, so each tensor-parallel rank gates its own.
        shape = model.num_attention_heads * model.kv_channels, model.hidden_size
        self.linear_gate = ParallelLinear(context, "column", shape, bias=False, fp8=fp8)
        # One vector for all heads. Each rank sees some of them, so the ranks' gradients are summed.
        self.query_scale: Any = Declared(Partition((model.kv_channels,)), fill=1.0, summed_over="tensor")

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q, k, v = super().project(x)
        return q * self.query_scale, k, v

    def attend(self, x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
        return super().attend(x, packing) * self.linear_gate(x).sigmoid()


class GatedLayer(Layer):
    """The half after attention is unchanged, so it stays fused."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.self_attention = GatedAttention(self.context, self.rotary, fp8=self.fp8)
