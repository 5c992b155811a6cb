"""Mixtures of experts in FP32, against Megatron-LM's own loop and against one process. Needs megatron-core 0.21.

Both trainers get the same flags. Megatron's model is given our initial weights before its first step.
"""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

from benchmarks.in_process import open_trainer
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
_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.")


def _initial_weights(flags: str) -> dict[str, torch.Tensor]:
    """Without their padding."""
    with open_trainer(f"{flags} --distributed-backend gloo") as trainer:
        return {
            entry.name: torch.cat([entry.slot.parameter.detach()[at : at + n] for at, _, n in entry.partition.spans()])
            for entry in trainer.entries
        }


def _step_from(weights: dict[str, torch.Tensor], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Megatron's `train_step`, whose third argument is the model. Only expert parallelism may divide that."""
    from megatron.core.utils import unwrap_model

    (model,) = unwrap_model(args[2])
    for name, parameter in model.named_parameters() if weights else ():
        values = weights[_LOCAL_EXPERT.sub("", name)]
        if local := _LOCAL_EXPERT.search(name):
            mixture = model.get_submodule(name.partition(".experts.")[0])
            values = values.split(len(parameter))[mixture.local_expert_indices[int(local[1])]]
        parameter.data.copy_(values)
    weights.clear()
    return step(*args, **kwargs)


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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        training = importlib.import_module("megatron.training.training")
    with mock.patch.object(
        training, "train_step", functools.partial(_step_from, _initial_weights(flags), training.train_step)
    ):
        theirs = launcher.megatron_lm_steps(f"{flags} {EP}", 2)
    return differences(launcher.fp8lm_steps(f"{flags} {EP}", 2), theirs)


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
