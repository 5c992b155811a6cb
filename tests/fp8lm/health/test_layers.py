import math
from collections import Counter

import pytest
import torch

from megatron.fp8lm.health import attention_logits
from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.training.interval import Interval
from tests import workers
from tests.fp8lm.training.test_queueing import watched
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TP, ZERO, batches_for, trainer_for

MEASURED = "--log-params-norm --log-max-attention-logit --log-interval 1 --init-method-std 0.1"
WINDOW = "--window-size 4,0 --qk-layernorm"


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
    models = f"{MEASURED} --num-layers 4", f"{MEASURED} --num-layers 2 {LLAMA} {WINDOW} --calculate-per-token-loss"
    layouts = [
        (0, f"{SP} {INTERLEAVED}"),
        (0, f"{ZERO} --context-parallel-size 2 --cp-comm-type a2a"),
        (1, f"{TP} --context-parallel-size 2 --cp-comm-type all_gather"),
        (1, f"{PP} --recompute-granularity selective"),
    ]
    alone = _reports(models)
    divided = workers.run(4, _reports, [f"{models[model]} {layout}" for model, layout in layouts])[0]
    for found, (model, layout) in zip(divided, layouts, strict=True):
        assert figures(found) == pytest.approx(figures(alone[model]), rel=2e-4), layout
    assert len(alone[0][0].by_layer["max_attention_logit"]) == 4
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


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("lengths", [None, (5, 1, 8, 14)])
@pytest.mark.parametrize("spans", [None, (range(2, 5), range(9, 12))])
def test_the_largest_logit_is_that_of_a_dense_mask_in_small_blocks(window, lengths, spans, monkeypatch):
    monkeypatch.setattr(attention_logits, "BLOCK_LOGITS", 2 * 4 * 4**2)
    index = torch.arange(14)
    positions = index.repeat(2, 1) if lengths is None else torch.cat([torch.arange(n) for n in lengths]).view(2, 14)
    distance = index[:, None] - index
    allowed = (distance >= 0) & (distance < (window or 14)) & (distance <= positions[:, :, None])
    own = index if spans is None else torch.tensor([at for span in spans for at in span])
    packing = lengths and Packing.of(positions, torch.device("cpu"))
    for seed in range(20):
        q, k = torch.randn(14, 2, 6, 8, generator=torch.Generator().manual_seed(seed)).split([4, 2], 2)
        dense = torch.einsum("ibhc,jbhc->hbij", q, k.repeat_interleave(2, 2)).masked_fill(~allowed, -math.inf)
        found = torch.tensor(-math.inf)
        attention_logits.raise_to_largest_logit(found, q[own], k, spans=spans, packing=packing, window=window)
        assert float(found) == pytest.approx(float(dense[:, :, own].max()) / 8**0.5, rel=1e-5)


def test_logits_are_measured_only_in_logged_steps_and_read_after_them():
    with watched("--log-max-attention-logit --log-interval 2") as (_, step, _, waits):
        assert [bool(step().attention_logits) for _ in range(3)] == [False, True, False]
    assert [caller.split()[0] for caller in waits.callers] == ["train_step", "train_step", "finish", "train_step"]
