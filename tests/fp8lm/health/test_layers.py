import math
from collections import Counter

import pytest
import torch

from megatron.fp8lm.training.interval import Interval
from tests import workers
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TP, ZERO, batches_for, trainer_for

MEASURED = "--log-params-norm --log-interval 1 --init-method-std 0.1"


def _reports(variants):
    """For each set of flags, the reports of two steps."""
    reports = []
    for flags in variants:
        with trainer_for(flags) as trainer:
            interval, batches = Interval(trainer), batches_for(trainer)
            reports.append([])
            for _ in range(2):
                interval.results.append(trainer.train_step(batches))
                reports[-1].append(interval.report())
    return reports


def figures(reports):
    return {
        (r.iteration, f, layer): v for r in reports for f, layers in r.by_layer.items() for layer, v in layers.items()
    }


def test_every_layout_measures_what_one_process_does():
    models = MEASURED, f"{MEASURED} {LLAMA} --calculate-per-token-loss"
    layouts = f"{SP} {INTERLEAVED}", f"{TP} {ZERO} --recompute-granularity selective", PP
    alone = _reports(models)
    divided = workers.run(4, _reports, [f"{model} {layout}" for layout in layouts for model in models])[0]
    for found, expected in zip(divided, alone * len(layouts), strict=True):
        assert figures(found) == pytest.approx(figures(expected), rel=2e-4)
    assert ["output_layer" in reports[0].by_layer["grad_norm"] for reports in alone] == [False, True]


@pytest.mark.parametrize("level", ["--opt-level O4 --bf16", "--fp16 --loss-scale 64"])
def test_norms_are_those_of_the_gradients_and_masters_and_change_no_bit(level):
    flags = f"{level} --num-layers 2 {MEASURED}"
    with trainer_for(flags) as trainer:
        interval, grads, weights = Interval(trainer), Counter(), Counter()
        interval.results.append(trainer.train_step(batches_for(trainer)))
        report = interval.report()
        for entry in trainer.entries:
            layer = ".".join(
                entry.name.split(".")[: 3 if ".layers." in entry.name else 2 if "final" in entry.name else 1]
            )
            grads[layer] += float(torch.square(entry.slot.grad.matrix.dequantize() / trainer.loss_scale.value).sum())
            weights[layer] += float(entry.slot.master_values().square().sum())
    for name, squares in (("grad_norm", grads), ("params_norm", weights)):
        assert report.by_layer[name] == pytest.approx({k: math.sqrt(v) for k, v in squares.items()}, rel=1e-5)
    assert report.params_norm == pytest.approx(math.sqrt(weights.total()))
    measured, plain = _reports([flags, f"{level} --num-layers 2 --init-method-std 0.1"])
    assert [(r.lm_loss, r.grad_norm) for r in measured] == [(r.lm_loss, r.grad_norm) for r in plain]
    assert not plain[-1].by_layer
