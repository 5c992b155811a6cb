"""Pipelines whose chunks differ in size, or hold only the embedding or the loss, against one process."""

import pytest
import torch

from benchmarks.in_process import open_saved, saved_logits
from tests import workers
from tests.fp8lm.checkpoint.launches import assert_same_values, launch
from tests.training_runs import PP, sample, train

ACCOUNTED = f"{PP} --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
UNEVEN = f"{PP} --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 3"
CHUNKS = "--num-virtual-stages-per-pipeline-rank"
LAYOUTS = (
    f"{ACCOUNTED} --num-layers-per-virtual-pipeline-stage 1",  # 0, 1, 1, 1, 1, 0 layers
    f"{UNEVEN} {CHUNKS} 2 --recompute-granularity full",  # 0, 2, 1, 1
    f"{PP} --pipeline-model-parallel-layout E|t*4L",
    f"{PP} --pipeline-model-parallel-layout Et*4|L",
)


def test_fp32_matches_one_process():
    (alone,) = train(1, "", steps=2)
    for run in train(2, *LAYOUTS, steps=2):
        torch.testing.assert_close(run.initial, alone.initial, rtol=0, atol=0)
        assert run.losses + run.norms == pytest.approx(alone.losses + alone.norms, rel=1e-4)


def _logits(flags):
    with open_saved(flags) as model:
        return saved_logits(model, sample(0, 7)[None])


def test_a_checkpoint_of_uneven_chunks_resumes_and_generates_under_other_stages(tmp_path):
    flags = "--num-layers 4 --bf16 --opt-level O4"
    saved = launch(f"{flags} {LAYOUTS[1]} --save {tmp_path}", 1, 2)
    assert_same_values(launch(f"{flags} {LAYOUTS[0]} --load {tmp_path}", 0, 2).loaded, saved.final)
    running = f"--load {tmp_path} --no-bf16 --distributed-backend gloo"
    torch.testing.assert_close(workers.run(2, _logits, f"{running} {ACCOUNTED}")[1], _logits(running))
