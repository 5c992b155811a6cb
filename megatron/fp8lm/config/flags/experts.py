"""Flags for mixtures of experts: the layer, its router, its ranks and the formats of its four transfers."""

from fp8.recipe import choices
from megatron.fp8lm.config.flags.definition import AMOUNT, COUNT, FRACTION, POSITIVE, SIZE, Flag, field_choice
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.config.values import Choice, LayerPattern

_BALANCING = Choice(
    ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    otherwise="it would have balanced the experts in a way that fp8-lm lacks",
)
_TRANSFER = Choice(
    choices()["dispatch_fwd_link"],
    {"bf16": "native", "fp8": "e4m3", "mxfp8": "e4m3"},
    otherwise="it would have sent tokens in a format that fp8-lm lacks",
)

EXPERTS = (
    Flag("--num-experts", COUNT, "replace MLPs by mixtures of so many experts", off=("0",)),
    Flag("--moe-ffn-hidden-size", SIZE, "the width of one expert (--ffn-hidden-size)"),
    Flag("--moe-layer-freq", LayerPattern(), "experts in every Nth layer, or where [0]*3+[1]*58 has a 1 (1)"),
    Flag("--moe-shared-expert-intermediate-size", SIZE, "the width of an MLP that every token also passes"),
    Flag("--moe-shared-expert-gate", None, "weigh that MLP by a learned sigmoid"),
    Flag("--moe-router-topk", SIZE, "experts for each token (2)"),
    Flag("--moe-router-score-function", field_choice(ModelConfig, "moe_router_score_function"), "(softmax)"),
    Flag("--moe-router-pre-softmax", None, "take the softmax over all experts, not over the chosen ones"),
    Flag("--moe-router-topk-scaling-factor", POSITIVE, "multiplies the gates"),
    Flag("--moe-router-num-groups", SIZE, "divide the experts into so many groups"),
    Flag("--moe-router-group-topk", SIZE, "and choose within each token's best few"),
    Flag("--moe-router-dtype", Choice(("fp32", "fp64")), "of the router's logits (the model's)"),
    Flag("--moe-router-load-balancing-type", _BALANCING, "auxiliary losses (aux_loss)", count="many"),
    Flag("--moe-aux-loss-coeff", AMOUNT, "one for each of them (0)", count="many"),
    Flag("--moe-z-loss-coeff", AMOUNT, "keeps the router's logits small"),
    Flag("--moe-router-enable-expert-bias", None, "balance by a bias on the choice of experts"),
    Flag("--moe-router-bias-update-rate", AMOUNT, "its change in a step (1e-3)"),
    Flag("--moe-input-jitter-eps", FRACTION, "multiplicative noise on the router's input"),
    Flag("--moe-router-force-load-balancing", None, "route at random, for benchmarks"),
    Flag("--moe-expert-capacity-factor", POSITIVE, "drop an expert's tokens beyond so many times its share"),
    Flag("--moe-token-drop-policy", field_choice(ModelConfig, "moe_token_drop_policy"), "(probs)"),
    Flag("--moe-layer-recompute", None, "run each mixture again in the backward pass"),
    Flag("--moe-per-layer-logging", None, "record each layer's losses and each expert's load in every logged step"),
    Flag("--expert-model-parallel-size", SIZE, "ranks among which a layer's experts are dealt (1)"),
    Flag("--expert-tensor-parallel-size", SIZE, "ranks that divide each expert (--tensor-model-parallel-size)"),
    Flag("--moe-dispatch-fwd-dtype", _TRANSFER, "tokens on their way to the experts"),
    Flag("--moe-combine-fwd-dtype", _TRANSFER, "the experts' outputs on their way back"),
    Flag("--moe-combine-bwd-dtype", _TRANSFER, "the gradients of those outputs"),
    Flag("--moe-dispatch-bwd-dtype", _TRANSFER, "the gradients of the tokens"),
)
