"""Layers as users might write them, rightly and wrongly."""

import torch

from megatron.fp8lm.model.layer import Declared, Layer, Norm, ParallelLinear, Partition


class Parallel(Layer):
    """Attention and MLP side by side; in every second layer a replicated linear, a norm of heads and a spare vector."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        context, hidden = self.context, self.context.model.hidden_size
        self.mix = None
        if self.layer_number % 2 == 0:
            self.mix = ParallelLinear(context, "replicated", (hidden, hidden), bias=True, fp8=self.fp8)
            self.head_norm = Norm(context.model, context.model.kv_channels, summed_over="tensor")
            self.shift = Declared(context.partition((hidden,), 0), std=0.1)
            self.spare = Declared(Partition((3,)), summed_over="tensor")

    def plain(self, x, packing):
        attention = self.self_attention
        heads = attention.attend(self.input_layernorm(x), packing)
        if self.mix is not None:
            heads = self.head_norm(heads.unflatten(2, (-1, self.context.model.kv_channels))).flatten(2) + self.shift
            x = x + self.mix(x)
        return x + attention.linear_proj(heads) + self.mlp(self.pre_mlp_layernorm(x))


def _adding(make):
    class Faulty(Layer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.extra = make(self.context)

    return Faulty


Undeclared = _adding(lambda context: Declared(Partition((4,))))
Raw = _adding(lambda context: torch.nn.Linear(4, 4))
Buffered = _adding(lambda context: torch.nn.BatchNorm1d(4, affine=False))
Cube = _adding(lambda context: Declared(Partition((2, 2, 2)), summed_over="none"))
Indivisible = _adding(lambda context: Declared(context.partition((3,), 0)))
NoTuple = _adding(lambda context: Declared(Partition(4), summed_over="none"))
Listed = _adding(lambda context: [Declared(Partition((4,)), summed_over="none")])
Misspelt = _adding(lambda context: ParallelLinear(context, "col", (8, 8), bias=False, fp8=True))


class OwnForward(Layer):
    def forward(self, x):
        return x


def _scaled(summed_over):
    class Scaled(Layer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.gain = Declared(Partition((self.context.model.hidden_size,)), fill=1.0, summed_over=summed_over)

        def plain(self, x, packing):
            return super().plain(x, packing) * self.gain

    return Scaled


NeverSummed, AlwaysSummed = _scaled("none"), _scaled("tensor")
