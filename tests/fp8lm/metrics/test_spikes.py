import json
from unittest import mock

import numpy as np
import pytest
import torch

from megatron.fp8lm.metrics.html.spikes import MOST_SHOWN, find_spikes
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.training import loop
from tests.fp8lm.published import run, write_lines
from tests.training_runs import TINY, batches_for


def curves(steps=3000):
    random = np.random.RandomState(0)
    loss = 2 + 8 * np.exp(-np.arange(steps) / 200) + random.normal(0, 0.03, steps)
    return loss, np.exp(random.normal(0, 0.2, steps))


def spikes(path, loss, norm, interval, *, by_step=True):
    records = []
    for end in range(interval, len(loss) + 1, interval):
        each = {"lm_loss": loss[end - interval : end].tolist(), "grad_norm": norm[end - interval : end].tolist()}
        records.append({"iteration": end, "lm_loss": np.mean(each["lm_loss"]), "grad_norm": norm[end - 1]})
        records[-1] |= {"by_step": each} if by_step and interval > 1 else {}
    found, count = find_spikes(read_metrics(write_lines(path / "m.jsonl", records)))
    return [(spike.quantity, spike.where) for spike in found], count


@pytest.mark.parametrize("interval", [1, 100])
def test_spikes_are_named_by_their_exact_steps_and_noise_is_not(interval, tmp_path):
    loss, norm = curves()
    assert spikes(tmp_path, loss, norm, interval) == ([], 0)
    loss[36] += 1
    loss[1499:1505] += [1, 2, 4, 3, 2, 1]
    norm[2222] *= 20
    loss[2500], norm[2500] = np.nan, np.inf
    expected = [("loss", "37"), ("loss", "1500 to 1505, peak at 1502"), ("gradient norm", "2223")]
    assert spikes(tmp_path, loss, norm, interval) == (expected, 3)


def test_a_file_of_means_gives_the_interval(tmp_path):
    loss, norm = curves()
    loss[2004] += 10
    assert spikes(tmp_path, loss, norm, 10, by_step=False)[0] == [("loss", "somewhere in 2001 to 2010")]


def test_only_the_highest_of_many_are_listed(tmp_path):
    loss, norm = curves()
    loss[99::100] += np.arange(30) + 3
    found, count = spikes(tmp_path, loss, norm, 50)
    assert (len(found), count, found[-1]) == (MOST_SHOWN, 30, ("loss", "3000"))


def test_the_report_names_the_step_that_read_a_bad_batch(tmp_path):
    step = loop.Trainer.train_step

    def planted(trainer, _):
        batch = next(batches_for(trainer))
        if trainer.iteration + 1 == 73:
            batch.labels.copy_(torch.randint(100, batch.labels.shape, generator=torch.Generator().manual_seed(0)))
        return step(trainer, iter([batch]))

    flags = "--num-layers 1 --micro-batch-size 8 --lr 1e-2 --train-iters 80 --log-interval 20 --num-workers 0"
    with mock.patch.object(loop.Trainer, "train_step", planted):
        run(f"pretrain {TINY} {flags} --metrics-file {tmp_path}/m.jsonl --distributed-backend gloo")
    assert [json.loads(line)["iteration"] for line in (tmp_path / "m.jsonl").read_text().splitlines()][-1] == 80
    assert "m: loss spike at iteration 73" in run(f"report {tmp_path}/m.jsonl --output {tmp_path}/report.html")
    assert "<td>73" in (tmp_path / "report.html").read_text()
