"""Flags for tiny mixtures of experts."""

from tests.training_runs import LLAMA

EP2, EP4, ETP1 = "--expert-model-parallel-size 2", "--expert-model-parallel-size 4", "--expert-tensor-parallel-size 1"
O4 = "--bf16 --opt-level O4"
# With biases, and top 1.
SWITCH = "--num-experts 4 --moe-ffn-hidden-size 32 --moe-router-topk 1 --moe-router-pre-softmax"
MIXTRAL = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 48 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01"
DEEPSEEK = f"""
    {LLAMA} --num-experts 8 --moe-ffn-hidden-size 32 --moe-router-topk 3 --moe-router-score-function sigmoid
    --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5 --moe-router-dtype fp32
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.005 --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 0.1 --moe-shared-expert-intermediate-size 32 --moe-shared-expert-gate
"""
