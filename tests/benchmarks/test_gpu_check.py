import contextlib
import json
import os
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks.gpu_check import checks, gemms, layers, loss, schedule, training
from benchmarks.gpu_check.bench import Bench, Failed, Skipped
from benchmarks.gpu_check.report import build_report, render
from benchmarks.gpu_check.schedule import Job, Stage
from benchmarks.gpu_check.supervisor import Supervisor
from fp8.recipe import LEVELS
from megatron.fp8lm.config import parse
from megatron.fp8lm.planning.measured import read_report


def job(function, *arguments, name=None, seconds=60):
    return Job(name or function, seconds, f"tests.benchmarks.gpu_check_jobs.{function}", arguments)


def run(*plan):
    supervisor = Supervisor([sys.executable, "-m", "benchmarks.gpu_check.worker"], os.environ, lambda outcomes: None)
    supervisor.run(plan)
    return supervisor.outcomes


def test_it_goes_on_after_every_kind_of_failure_and_reports_them_all(tmp_path):
    hang = job("hang", str(tmp_path / "pid"), seconds=1.5)
    failing = [job(name) for name in ("fail", "run_out_of_memory", "return_nan", "crash")]
    outcomes = run(Stage(120, ((job("succeed"), job("skip"), hang, *failing, job("succeed", name="last")),)))
    statuses = [outcome["status"] for outcome in outcomes.values()]
    assert statuses == ["ok", "skipped", "timed out", "failed", "failed", "failed", "crashed", "ok"]
    assert outcomes["fail"]["result"] == {"partial": 1} and "80 GiB" in outcomes["run_out_of_memory"]["error"]
    assert "signal 9" in outcomes["crash"]["error"] and "last words" in outcomes["crash"]["log"]
    assert outcomes["last"]["result"] != outcomes["succeed"]["result"]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
    report = build_report(outcomes, False, 1.0)
    assert not report["passed"] and len(report["failures"]) == 5 and render(report).count("FAILED") == 5


def test_a_stage_that_runs_out_of_time_leaves_the_next_its_own(tmp_path):
    late = Stage(0.3, ((job("hang", str(tmp_path / "pid")), job("skip")),))
    outcomes = run(late, Stage(60, ((job("succeed"),),)))
    assert [outcome["status"] for outcome in outcomes.values()] == ["timed out", "not run", "ok"]


def test_nothing_runs_without_what_is_needed():
    outcomes = run(Stage(60, ((job("fail"),),), needed=True), Stage(60, ((job("succeed"),),)))
    assert outcomes["succeed"]["status"] == "not run"


def test_lanes_are_timed_one_at_a_time():
    outcomes = run(Stage(60, tuple((job("take_a_turn", name=name),) for name in "abc")))
    first, second, third = sorted(outcome["result"] for outcome in outcomes.values())
    assert first[1] <= second[0] and second[1] <= third[0]


def test_nothing_is_measured_after_a_failed_build_but_a_failed_baseline_stops_nothing():
    for needed, status in ((True, "not run"), (False, "ok")):
        first = Stage(60, ((replace(job("fail"), needed=needed),), (replace(job("succeed"), needed=True),)))
        assert run(first, Stage(60, ((job("succeed", name="next"),),)))["next"]["status"] == status


def test_waiting_for_a_turn_is_not_charged_to_a_job():
    waiter = job("succeed"), job("take_a_turn", seconds=1.5)
    outcomes = run(Stage(60, ((job("share", 2.5),), waiter)))
    assert outcomes["take_a_turn"]["status"] == "ok"


def test_a_sustained_rate_is_the_mean_over_the_whole_time(tmp_path, monkeypatch):
    bench, calls = Bench(False, tmp_path / "lock"), []
    monkeypatch.setattr(bench, "now", lambda: sum(calls))
    seconds = bench.sustained(lambda: calls.append(0.001 if len(calls) < 100 else 0.002), 1.0)  # a clock that drops
    assert 1.0 <= sum(calls[1:]) < 1.05 and seconds == pytest.approx(sum(calls[1:]) / len(calls[1:]))


def test_the_most_valuable_figures_come_first():
    names = [job.name for stage in schedule.stages(False) for job in stage.jobs]
    order = ["build", "gemms bf16", "gemms tiles by tiles", "train O0", "train O4 speed at micro-batch 8", "profile"]
    order += ["kernels", "layer 7B O4", "layer 175B TP8 O4 speed", "target model", "demo", "train O4 dge-occ", "loss"]
    assert len(set(names)) == len(names) and sorted(order, key=names.index) == order


def test_the_loss_job_takes_the_time_that_is_left(tmp_path):
    assert loss.lengths(110, a_step=0.5, a_seed=10, most_steps=1000) == (200, 1)
    assert loss.lengths(130, a_step=0.5, a_seed=10, most_steps=100) == (100, 2)
    with pytest.raises(Skipped, match="--only loss"):
        loss.gpt_125m(Bench(True, tmp_path / "lock", deadline=time.monotonic() + 30))


def test_the_twelve_gemms_are_those_of_a_layer():
    found = list(gemms.layer_gemms(4096, 100))
    assert len(found) == 12 and sum(2 * gemm.m * gemm.n * gemm.k for gemm in found) == 72 * 100 * 4096**2
    assert [gemm[-3:] for gemm in found[:3]] == [(100, 12288, 4096), (100, 4096, 12288), (12288, 4096, 100)]


def test_one_rank_of_eight_runs_a_layer_and_its_ten_collectives(tmp_path):
    result = layers.layer(Bench(True, tmp_path / "lock"), "gpt-175b", 8, 1, "--opt-level O4 --optimize-for speed")
    assert result["collectives"] == 10 and result["launches"] > 20
    assert {"add_norm", "reduce", "accumulate"} <= {row["operator"] for row in result["operators"]}


def test_the_budgets_add_up_to_under_ten_minutes_and_the_cpu_mode_has_every_kind_of_job():
    gpu, cpu = schedule.stages(False), schedule.stages(True)
    assert sum(stage.seconds for stage in gpu) <= 10 * 60 - 15
    for stage in (stage for stage in gpu if len(stage.lanes) > 1):  # the slowest lane leaves time for the others' turns
        assert max(sum(job.seconds for job in lane) for lane in stage.lanes) <= stage.seconds - 10
    assert {job.function for stage in gpu for job in stage.jobs} == {job.function for job in cpu[0].jobs}
    chosen = schedule.selected(gpu, ["train O4 t*"])
    assert [job.name for stage in chosen for job in stage.jobs] == ["device", "train O4 tensorwise"]
    assert schedule.selected(gpu, ["nothing"]) == []


def test_every_level_runs_with_every_scaling_on_eight_layers_and_16_micro_batches(tmp_path):
    base = training.eight_layers(Bench(False, tmp_path / "lock"))
    ours = [flags for flags in schedule.recipes().values() if schedule.ENGINE not in flags]
    configs = [parse(f"{base} {flags}".split(), 1) for flags in ours]
    covered = {(config.precision.opt_level, config.precision.recipe.scaling) for config in configs}
    assert covered >= {(level, s) for level in LEVELS.keys() - {"O0"} for s in ("auto", "tensorwise", "delayed")}
    model, batches = configs[0].model, configs[0].training
    assert (model.num_layers, model.hidden_size, batches.batches.final // batches.micro_batch_size) == (8, 4096, 16)


def ok(results):
    return {name: {"status": "ok", "result": result} for name, result in results.items()}


def trained(step_ms, *, micro_batch=2, memory=40, first_loss=11.0, ours=True, **more):
    """Eight layers, whose head takes 100 ms of a step."""
    return {
        "tokens_per_s": 1e6 / step_ms,
        "share_of_dense_peak": {"bf16": 0.5},
        "peak_memory_bytes": memory,
        "losses": [first_loss],
        "micro_batch_size": micro_batch,
        "global_batch_size": 32,
        "layers": 8,
        "step_ms": step_ms,
        "head_ms": 100.0,
        **({"flags": ""} if ours else {}),
        **more,
    }


def headline(large_memory=30):
    return {
        "train compiled bf16": trained(1200.0, first_loss=12.0, ours=False),
        "train compiled bf16 at micro-batch 8": trained(1000.0, micro_batch=8, memory=60, ours=False),
        "train O0": trained(1100.0),
        "train O4 speed": trained(800.0, memory=20),
        "train O4 speed at micro-batch 8": trained(750.0, micro_batch=8, memory=large_memory),
    }


def verdicts(outcomes):
    report = build_report(outcomes, False, 60.0)
    assert render(report).count("MISSED") == [target["met"] for target in report["targets"]].count(False)
    return report["passed"], {target["what"]: (target["figure"], target["met"]) for target in report["targets"]}


SETTING = "the speed setting over BF16, scaled to 32 layers, at"


def test_speed_ups_are_over_the_fastest_bf16_run_of_the_same_micro_batch_and_a_miss_fails_the_check():
    others = {"train O2": trained(900.0, first_loss=11.22), "train O4 nvfp4": trained(90.0, global_batch_size=4)}
    outcomes = ok(headline() | others)
    passed, targets = verdicts(outcomes)
    assert targets[f"{SETTING} micro-batch 2"] == (round(4100 / 2900, 3), True)
    assert targets[f"{SETTING} micro-batch 8"] == (round(3700 / 2700, 3), False) and not passed
    assert targets["largest gap of a first loss to O0's, %"] == (2.0, False)
    training = build_report(outcomes, False, 1.0)["training"]
    assert training["bf16_baseline"] == "O0"
    assert [training["each"][name]["speed_up"] for name in ("O4 speed", "O4 nvfp4")] == [1.375, None]


@pytest.mark.parametrize(("memory", "expected"), [(40, (1.519, True)), (41, (1.414, False))])
def test_at_equal_memory_a_larger_micro_batch_counts_only_if_it_fits_in_bf16s(memory, expected):
    assert verdicts(ok(headline(memory)))[1][f"{SETTING} equal memory"] == expected


def test_no_speed_up_is_claimed_without_the_tuned_baseline_and_none_is_asked_of_other_jobs():
    lost = {"train compiled bf16": {"status": "crashed", "error": "signal 11"}}
    _, targets = verdicts(ok(headline()) | lost)
    assert targets[f"{SETTING} micro-batch 2"] == targets[f"{SETTING} equal memory"] == (None, False)
    assert verdicts(ok({"train O4 speed": trained(800.0)})) == (True, {"minutes for this check": (1.0, True)})


def gemm(role, m, us):
    return {"role": role, "m": m, "n": 1000, "k": 1000, "us": us}


def timed_layer(host_us, launches, collectives, *operators):
    keys = "calls", "us", "bytes", "instruction_us"
    rows = [dict(zip(keys, operator, strict=True)) for operator in operators]
    return {"host_us": host_us, "gpu_us": 1.0, "launches": launches, "collectives": collectives, "operators": rows}


def measured():
    return {
        "device": {"name": "NVIDIA H100 80GB HBM3"},
        "gemms bf16": [gemm("forward", 1000, 4.0), gemm("dW", 3000, 8.5)],
        "gemms tensorwise": [gemm("forward", 1000, 2.2), gemm("dW", 3000, 4.2)],
        f"gemms {schedule.FAST_ACCUMULATION}": [gemm("forward", 1000, 2.0)],
        "attention": {"tflops": 400.0, "kernels": [{"kernel": "cudnn_sdpa"}]},
        "kernels": {"copy_gb_per_s": 3000.0, "gb_per_s": {}},
        # 300 MB take a copy 100 us, so the first two kernels are bound by their instructions.
        "layer 7B O4": timed_layer(2000, 50, 0, (2, 150, 3e8, 90), (1, 200, 3e8, 120), (1, 105, 3e8, 30)),
        "layer 7B O0": timed_layer(1600, 30, 0, (1, 500, 1e6, None)),
        "layer 175B TP8 O4": timed_layer(9000, 70, 10, (1, 999, 3e8, 100)),
    }


def test_rates_are_totals_over_totals_and_the_planner_reads_them(tmp_path):
    report = build_report(ok(measured()), False, 1.0)
    assert report["rates"] == {
        "gemm_tflops": {"bf16": 640.0, "tensorwise": 1250.0},
        "attention_tflops": 400.0,
        "copy_gb_per_s": 3000.0,
        "issue_share": 0.6,
        "host_us_per_launch": 45.0,
    }
    assert report["gemms"]["fast_accumulation_speed_up"] == 1.1
    assert "cudnn_sdpa" in render(report) and "175B TP8 O4" in render(report)
    (tmp_path / "report").write_text(json.dumps(report))
    _, constants = read_report(tmp_path / "report", None)
    assert constants.keys() == {"bf16", "fp8", "attention", "memory", "issue", "launch_us"}


def test_what_did_not_run_has_no_rate():
    assert build_report({"gemms mxfp8": {"status": "skipped", "reason": "none"}}, False, 1.0)["rates"] == {}
    without_copy = {name: result for name, result in measured().items() if name.startswith("layer")}
    assert build_report(ok(without_copy), False, 1.0)["rates"] == {"host_us_per_launch": 45.0}


def test_kernels_stand_beside_a_copy_and_their_compiled_references():
    native = {"copy_gb_per_s": 3000.0, "served_by": "native CUDA", "gb_per_s": {"cast": 2700.0, "adamw": 1500.0}}
    results = {"kernels": native, "compiled kernels 0": {"cast": 900.0}, "compiled kernels 1": {"adamw": "Unsupported"}}
    report = build_report({name: {"status": "ok", "result": result} for name, result in results.items()}, False, 1.0)
    assert [row["over_compiled_reference"] for row in report["kernels"]["each"].values()] == [3.0, None]
    assert [(target["figure"], target["met"]) for target in report["targets"][:2]] == [(0.9, True), (0.5, False)]


def test_a_model_that_does_not_fit_gives_way_to_the_next(tmp_path, monkeypatch):
    def attempt(bench, flags, timed):
        if "small" not in flags:
            raise torch.OutOfMemoryError
        return {"parameters": 7}

    monkeypatch.setattr(training, "_run", attempt)
    bench = Bench(True, tmp_path / "lock")
    assert training.first_that_fits(bench, ["huge", "small"]) == {"parameters": 7, "out_of_memory_with": ["huge"]}
    with pytest.raises(Failed, match="every attempt"):
        training.first_that_fits(bench, ["huge"])


def test_failed_and_skipped_tests_are_told_apart(tmp_path):
    cases = '<testcase name="a"/><testcase name="b"><skipped/></testcase>'
    cases += '<testcase classname="m" name="c"><failure>1 != 2</failure></testcase>'
    (tmp_path / "junit.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    assert checks.read_junit(tmp_path / "junit.xml") == {"passed": 1, "skipped": 1, "failed": {"m::c": "1 != 2"}}
