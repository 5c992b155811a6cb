"""The router against megatron-core's routing, and the whole mixture against its definition."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import moe_utils

from tests.fp8lm.experts.runs import DEEPSEEK, MIXTRAL, SWITCH
from tests.training_runs import trainer_for

CAPACITY = "--moe-expert-capacity-factor 0.8"
MODELS = [SWITCH, MIXTRAL, DEEPSEEK, f"{MIXTRAL} --moe-router-pre-softmax {CAPACITY}"]
MODELS += [f"{DEEPSEEK} {CAPACITY} --moe-token-drop-policy position"]


def megatron_gates(model, logits, bias):
    gates, chosen = moe_utils.topk_routing_with_score_function(
        logits,
        model.moe_router_topk,
        model.moe_router_pre_softmax,
        model.moe_router_num_groups,
        model.moe_router_group_topk,
        model.moe_router_topk_scaling_factor,
        model.moe_router_score_function,
        bias,
    )
    if model.moe_expert_capacity_factor is None:
        return gates
    rule = model.moe_router_topk, model.moe_expert_capacity_factor, model.moe_token_drop_policy
    kept, _ = moe_utils.apply_router_token_dropping(gates, chosen, *rule)
    assert kept.count_nonzero() < gates.count_nonzero()
    return kept


def megatron_losses(model, logits, batch):
    chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(
        logits, model.moe_router_topk, model.moe_router_score_function
    )
    rows = batch if model.moe_router_load_balancing_type == ("seq_aux_loss",) else 1
    sizes = len(logits) // rows, model.moe_router_topk, model.num_experts, *model.moe_aux_loss_coeff
    balance = sum(
        moe_utils.switch_load_balancing_loss_func(scores[row::rows], chosen[row::rows].sum(0), *sizes)
        for row in range(rows)
    )
    return balance / rows + moe_utils.z_loss_func(logits, model.moe_z_loss_coeff or 0)


def by_definition(model, mlp, x):
    """Every expert on every token, weighed by gates that are mostly zero."""
    tokens = x.flatten(0, 1)
    logits = F.linear(tokens, mlp.router.weight, mlp.router.bias)
    gates, y = megatron_gates(model, logits, mlp.router.expert_bias), 0

    def linear(stack, expert, x):
        weight = stack.weight.chunk(model.num_experts)[expert][: stack.partition.height]
        return F.linear(x, weight, None if stack.bias is None else stack.bias.chunk(model.num_experts)[expert])

    def activation(h):
        return F.silu(h.chunk(2, 1)[0]) * h.chunk(2, 1)[1] if model.swiglu else F.gelu(h)

    for expert in range(model.num_experts):
        inner = activation(linear(mlp.experts.linear_fc1, expert, tokens))
        y = y + gates[:, expert, None] * linear(mlp.experts.linear_fc2, expert, inner)
    if (shared := mlp.shared_experts) is not None:
        inner = activation(F.linear(tokens, shared.linear_fc1.weight))
        y = y + F.linear(inner, shared.linear_fc2.weight) * F.linear(tokens, shared.gate_weight).sigmoid()
    return y.view(x.shape), megatron_losses(model, logits, x.shape[1])


@pytest.mark.parametrize("flags", MODELS, ids=["switch", "mixtral", "deepseek", "capacity", "by position"])
def test_outputs_and_gradients_match_the_definition(flags):
    with trainer_for(f"{flags} --num-layers 1") as trainer:
        mlp = trainer.model.chunks[0].decoder.layers[0].mlp
        torch.manual_seed(0)
        with torch.no_grad():
            for parameter in mlp.parameters():
                parameter.normal_(0, 0.1)
        x, dy = torch.randn(16, 3, 64, requires_grad=True), torch.randn(16, 3, 64) / 100
        inputs = [x, *(parameter for parameter in mlp.parameters() if parameter.requires_grad)]
        expected, losses = by_definition(trainer.config.model, mlp, x)
        found = mlp(x)
        torch.testing.assert_close(found, expected)
        grads = torch.autograd.grad((expected * dy).sum() + losses, inputs)
        torch.testing.assert_close(torch.autograd.grad(found, inputs, dy), grads, rtol=1e-4, atol=1e-6)
