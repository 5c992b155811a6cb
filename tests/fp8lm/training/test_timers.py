import json
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.training import timers
from megatron.fp8lm.training.interval import Interval
from tests import workers
from tests.fp8lm.published import run
from tests.fp8lm.training.test_queueing import watched
from tests.training_runs import PP, SP, TINY, TP, ZERO, batches_for, trainer_for

SLOW_RANK = 2


def _reports_with_a_slow_rank(layouts):
    reports = []
    for layout in layouts:
        with trainer_for(f"{layout} --num-layers 2 --timing-log-level 2 --log-straggler") as trainer:
            batches = batches_for(trainer)
            trainer.train_step(batches)
            trainer.timers.report(1)
            if dist.get_rank() == SLOW_RANK:
                trainer.model.chunks[0].decoder.layers[0].register_forward_pre_hook(lambda *_: time.sleep(0.4))
            interval = Interval(trainer)
            interval.results.append(trainer.train_step(batches))
            reports.append(interval.report())
    return reports


def test_the_slowest_rank_is_the_one_that_computes_longest_and_not_one_that_waits_for_it():
    for report in workers.run(4, _reports_with_a_slow_rank, [f"{SP} {ZERO} --opt-level O3", f"{TP} {PP}"])[0]:
        (slowest,), (fastest,) = report.stragglers.slowest, report.stragglers.fastest
        assert slowest.rank == report.timers["computation"].max_rank == SLOW_RANK
        assert slowest.compute_ms > 800 and slowest.ratio > 1.5 and fastest.ratio <= 1
        assert report.timers["communication"].max_ms > 700 and report.timers["communication"].max_rank != SLOW_RANK
        assert report.timers["tensor-communication"].max_rank == SLOW_RANK + 1


def test_a_rank_is_compared_with_its_own_pipeline_stage():
    places = [(f"node{rank // 2}", rank // 3) for rank in range(6)]
    found = timers.find_stragglers([10, 13, 10, 20, 21, 19], places, 2)
    assert [(r.rank, r.host, r.ratio) for r in found.slowest] == [(1, "node0", 1.3), (4, "node2", 1.05)]
    assert found.fastest[0].rank == 5
    assert timers.find_stragglers([10, 30], [("a", 0), ("b", 1)], 1).slowest[0].ratio == 3


def test_a_gpu_step_is_timed_by_events_that_are_read_after_its_one_wait():
    made = []

    class Event:
        """It has no way to wait, and completes only when the host waits for the device."""

        def __init__(self, enable_timing):
            made.append(self)

        def record(self):
            self.waits_before = len(waits.callers)

        def elapsed_time(self, other):
            assert len(waits.callers) > max(self.waits_before, other.waits_before)
            return 1.0

    flags = f"--opt-level O3 {SP} {PP} {ZERO} --num-layers 2 --timing-log-level 2 --log-straggler"
    with (
        mock.patch.object(timers, "_HostClock", timers._DeviceClock),
        mock.patch.object(torch.cuda, "Event", Event),
        watched(flags, 8, 2) as (trainer, step, _, waits),
    ):
        step(), step()
        events = len(made)
        step()
        trainer.optimizer.finish_weights()
    assert waits.callers == ["train_step in trainer.py"] * 3
    assert len(made) == events > 20


def test_timers_reach_every_output_and_the_profile_and_change_no_bit(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    base = f"pretrain {TINY} --num-layers 1 --train-iters 4 --log-interval 2 --num-workers 0 --distributed-backend gloo"
    base += " --eval-iters 1 --eval-interval 2"
    plain = run(f"{base} --metrics-file {tmp_path}/plain.jsonl")
    said = run(
        f"{base} --metrics-file {tmp_path}/timed.jsonl --timing-log-level 2 --timing-log-option all --log-straggler "
        f"--no-barrier-with-level-1-timing --log-timers-to-tensorboard --tensorboard-dir {tmp_path} --log-params-norm "
        f"--save {tmp_path}/saved --profile --profile-step-start 1 --profile-step-end 3 --nvtx-ranges"
    )
    names = {"batch-generator", "forward-backward", "forward-compute", "backward-compute", "optimizer"}
    assert "across ranks" not in plain and "times across ranks (ms):\n  save-checkpoint:\n     rank  0: " in said
    assert "slowest: rank 0" in said and "params norm: " in said and "--nvtx-ranges has no effect" in said

    untimed, timed = (read_metrics(tmp_path / f"{name}.jsonl") for name in ("plain", "timed"))
    assert [step["by_step"] for step in timed.steps] == [step["by_step"] for step in untimed.steps]
    times = timed.steps[-1]["timers"]
    assert names <= set(times) and not any("timers" in step for step in untimed.steps)
    assert times["forward-compute"] + times["backward-compute"] < times["forward-backward"] < times["computation"]
    assert times["computation"] < timed.steps[-1]["step_ms"]
    assert [[record["iteration"] for record in records] for records in timed.pauses.values()] == [[4], [2]]

    board = events.EventAccumulator(str(tmp_path)).Reload()
    assert board.Scalars("optimizer-time")[-1].value == pytest.approx(times["optimizer"] / 1000)
    tags = {"save-checkpoint-time", "slowest-rank", "params-norm", "grad-norm-by-layer/decoder.layers.0"}
    assert tags <= set(board.Tags()["scalars"])
    trace = json.loads((tmp_path / "rank0.pt.trace.json").read_text())["traceEvents"]
    ranges = [event["name"] for event in trace if event.get("cat") == "user_annotation"]
    assert names | {"evaluate"} <= set(ranges) and ranges.count("train-step") == 2

    run(f"report {tmp_path}/timed.jsonl {tmp_path}/plain.jsonl --output {tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("save-checkpoint", "Slowest ranks of", "Weight norm by layer", "2 of 2"))
