"""The router: which experts each token goes to, and the gate that weighs each one's output.

It follows megatron-core's `TopKRouter`, but returns k choices a token where that returns a map of all experts. Its
weight has FP32 state at every level, and its GEMM is never in FP8.
"""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping, group_limited_topk
from torch import nn

from megatron.fp8lm.model.context import Context
from megatron.fp8lm.model.experts.balance import Balance, marked, normalized, scores_of
from megatron.fp8lm.model.parameters import Declared, Partition


class _Logits(torch.autograd.Function):
    """x @ weight.T in `dtype`. It saves x as it came, and not the wider copy."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return x.to(dtype) @ weight.to(dtype).t()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = ctx.saved_tensors
        return (grad @ weight.to(grad.dtype)).to(x.dtype), (grad.t() @ x.to(grad.dtype)).to(weight.dtype), None


class _Balanced(torch.autograd.Function):
    """Passes the gates on. Its backward pass counts the choices and adds the auxiliary losses' gradient."""

    @staticmethod
    def forward(ctx: Any, gates: torch.Tensor, balance: Balance, layer: int, *observed: Any) -> torch.Tensor:
        """`observed` is the logits, the choices and the padding."""
        ctx.save_for_backward(*observed)
        ctx.balance, ctx.layer = balance, layer
        return gates

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, None, None, ctx.balance.observe(ctx.layer, *ctx.saved_tensors), None, None


class Router(nn.Module):
    def __init__(self, context: Context, layer_number: int) -> None:
        super().__init__()
        model = context.model
        assert model.num_experts is not None
        self.context, self.layer_number = context, layer_number
        self.dtype = {None: context.dtype, "fp32": torch.float32, "fp64": torch.float64}[model.moe_router_dtype]
        matrix, vector = Partition((model.num_experts, model.hidden_size)), Partition((model.num_experts,))
        self.weight: Any = Declared(matrix, std=model.init_method_std, summed_over="sequence")
        self.bias: Any = None
        if model.add_bias_linear:
            self.bias = Declared(vector, std=model.init_method_std, summed_over="sequence")
        self.expert_bias: Any = None
        if model.moe_router_enable_expert_bias:
            self.expert_bias = Declared(vector, summed_over="none", trained=False)

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """For x of [sequence, batch, hidden]: the choices and their FP32 gates, each [tokens, k].

        A choice of -1 is dropped, as are all those of the tokens where `padding`, [sequence, batch], is true.
        """
        logits = self.logits(x.flatten(0, 1))
        choices, gates = self.choose(logits)
        if padding is not None:
            choices, gates = choices.masked_fill(padding.reshape(-1, 1), -1), gates * ~padding.reshape(-1, 1)
        if self.context.model.moe_expert_capacity_factor is not None:
            choices, gates = self._within_capacity(choices, gates, logits.shape[1])
        if self.training and (balance := self.context.balance) is not None:
            by_sequence = logits.unflatten(0, x.shape[:2])
            gates = _Balanced.apply(gates, balance, self.layer_number - 1, by_sequence, choices, padding)
        return choices, gates

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        context, model = self.context, self.context.model
        if self.training and (jitter := model.moe_input_jitter_eps):
            with context.own_randomness(wanted=context.sequence_parallel):
                tokens = tokens * torch.empty_like(tokens).uniform_(1 - jitter, 1 + jitter)
        logits = _Logits.apply(tokens, self.weight, self.dtype)
        if self.bias is not None:
            logits = logits + self.bias
        if model.moe_router_force_load_balancing:
            with context.own_randomness(wanted=context.sequence_parallel):
                logits = logits - logits.detach() + torch.randn_like(logits)
        return logits

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        model = self.context.model
        function = model.moe_router_score_function
        if function == "softmax" and not model.moe_router_pre_softmax:
            choices = self._best(logits.detach())
            gates = scores_of(logits.gather(1, choices), function)
        else:
            scores = scores_of(logits, function)
            choices = self._best(scores.detach() if self.expert_bias is None else scores.detach() + self.expert_bias)
            gates = scores.gather(1, choices)
            gates = normalized(gates) if function != "softmax" and model.moe_router_topk > 1 else gates
        factor = model.moe_router_topk_scaling_factor
        return choices, gates if factor is None else gates * factor

    def _best(self, scores: torch.Tensor) -> torch.Tensor:
        model = self.context.model
        if model.moe_router_group_topk is None:
            return scores.topk(model.moe_router_topk).indices
        groups = model.moe_router_num_groups, model.moe_router_group_topk
        return group_limited_topk(scores, model.moe_router_topk, *scores.shape, *groups)[1]

    def _within_capacity(
        self, choices: torch.Tensor, gates: torch.Tensor, experts: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The capacity is a share of this rank's tokens. Padding adds to it, and takes none of it."""
        model = self.context.model
        columns = choices.clamp_min(0)  # padding has gates of zero, and no marks
        every = gates.new_zeros(len(gates), experts).scatter_(1, columns, gates.detach())
        rule = model.moe_router_topk, model.moe_expert_capacity_factor, model.moe_token_drop_policy
        kept = apply_router_token_dropping(every, marked(choices, experts), *rule)[1].gather(1, columns)
        return choices.masked_fill(~kept, -1), gates * kept
