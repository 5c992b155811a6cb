"""Mixtures of experts in FP32, against Megatron-LM's own loop and against one process. Needs megatron-core 0.21.

Both trainers get the same flags, and start from an export of our weights after one step.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from typing import Any

from benchmarks.megatron_lm import launcher
from benchmarks.runs import record

COMMON = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
    --micro-batch-size 2 --global-batch-size 8 --lr 1e-3 --lr-decay-style constant --weight-decay 0.1 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 256 --eval-iters 0 --eval-interval 1000 --split 100,0,0
    --moe-token-dispatcher-type alltoall --no-moe-grouped-gemm --ffn-hidden-size 128
"""
_LLAMA = """
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights
"""
MODELS = {
    "softmax": f"{_LLAMA} --num-experts 4 --moe-aux-loss-coeff 0.02 --moe-z-loss-coeff 0.01",
    "sigmoid": f"""
        {_LLAMA} --num-experts 8 --moe-ffn-hidden-size 32 --moe-layer-freq [0]+[1] --moe-router-topk 4
        --moe-router-score-function sigmoid --moe-router-num-groups 4 --moe-router-group-topk 2
        --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.01
        --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.02 0.05
        --moe-shared-expert-intermediate-size 32 --moe-shared-expert-gate --calculate-per-token-loss
    """,
    "capacity": """
        --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax --moe-aux-loss-coeff 0.02
        --moe-expert-capacity-factor 1.0
    """,
}
EP = "--expert-model-parallel-size 2"
LAYOUTS = {
    "EP x DP": f"{EP} --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    "EP x TP": f"{EP} --tensor-model-parallel-size 2 --sequence-parallel",
    "EP x PP": f"{EP} --pipeline-model-parallel-size 2",
    "EP x CP": f"{EP} --context-parallel-size 2",
}


def differences(found: launcher.Steps, expected: launcher.Steps) -> dict[str, float]:
    """The largest relative ones."""
    assert found.keys() == expected.keys() and found
    return {
        figure: float(f"{max(abs(found[i][figure] / expected[i][figure] - 1) for i in expected):.2g}")
        for figure in ("lm_loss", "grad_norm")
    }


def against_megatron_lm(model: str, steps: int) -> Mapping[str, float]:
    """At EP=2."""
    flags = f"{COMMON} {model} --train-iters {steps}"
    with tempfile.TemporaryDirectory() as folder:
        launcher.fp8lm(f"{flags} --exit-interval 1 --save {folder}/run")
        launcher.export(f"--format megatron-core --load {folder}/run --output {folder}/start")
        flags += f" {EP} --load {folder}/start --finetune"
        return differences(launcher.fp8lm_steps(flags, 2), launcher.megatron_lm_steps(flags, 2))


def main() -> None:
    steps = 20
    flags = f"{COMMON} {MODELS['softmax']} --train-iters {steps}"
    results: dict[str, Any] = {"steps": steps}
    results["Megatron-LM at EP=2"] = {name: against_megatron_lm(model, steps) for name, model in MODELS.items()}
    alone = launcher.fp8lm_steps(flags)
    results["one process"] = {
        name: differences(launcher.fp8lm_steps(f"{flags} {layout}", 4), alone) for name, layout in LAYOUTS.items()
    }
    record("experts_parity", results)


if __name__ == "__main__":
    main()
