import io
import json
import math
import re
import shlex
import sys
from dataclasses import replace

import pytest

from fp8.gpus import from_device_name
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics import Reporter
from megatron.fp8lm.metrics.reports import Figures, GpuMemory, Health, Origin
from tests.fp8lm.command_lines import resolved
from tests.fp8lm.metrics.samples import GOOD, HEALTH, STEP


def reporter(flag="", path="", *, more="", is_writer=True, first_iteration=0):
    output = f"{flag} {shlex.quote(str(path))}" if flag else ""
    return Reporter(resolved(f"{output} {more}"), is_writer, first_iteration)


def records(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_the_log_lines_are_megatrons(capsys):
    with reporter(more="--log-throughput") as run:
        run.step(STEP)
        run.validation(10, 2.0)
        run.validation(10, 2.0, "test set")
    captured = capsys.readouterr()
    step, validation, test = captured.out.splitlines()
    assert re.sub(r"^ \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\]", "", step) == (
        " iteration       10/     100 | consumed samples:           20 | elapsed time per iteration (ms): 125.0 |"
        " throughput per GPU (TFLOP/s/GPU): 420.0 | learning rate: 3.000000E-04 | global batch size:     2 |"
        " lm loss: 2.500000E+00 | loss scale: 1.0 | grad norm: 1.250 | number of skipped iterations:   0 |"
        " number of nan iterations:   0 | tokens per second: 512.0 | peak memory (MiB): 3.0 |"
        " wire bytes per iteration: 123 |"
    )
    assert validation == " validation loss at iteration 10 | lm loss value: 2.000000E+00 | lm loss PPL: 7.389056E+00 |"
    assert test.startswith(" validation loss at iteration 10 on test set |")
    assert captured.err == ""


def test_skipped_steps_are_said_and_throughput_is_on_request(capsys):
    with reporter() as run:
        run.step(replace(STEP, skipped_iterations=2))
    output = capsys.readouterr().out
    assert "Skipped 2 steps" in output
    assert "TFLOP" not in output


def test_utilisation_is_labelled_and_an_unknown_gpu_gets_none(capsys):
    with reporter(more="--log-throughput") as run:
        run.step(replace(STEP, utilisation=from_device_name("NVIDIA H200").utilisation(420.0)))
        run.step(STEP)
    known, unknown = capsys.readouterr().out.splitlines()
    assert known.endswith(" share of dense BF16 peak: 42.5% | share of dense FP8 peak: 21.2% |")
    assert "%" not in unknown


def test_a_warning_names_the_worst_place_and_comes_again_only_after_a_recovery(capsys):
    clipped = {f"decoder.layers.{n}.mlp.linear_fc2": {"input": Figures(30.0, 0.0, n / 100)} for n in range(3)}
    bad = Health(clipped, {"pipeline": Figures(9.0, 0.5, 0.0), "tensor": GOOD})
    counts = []
    with reporter() as run:
        for health in (HEALTH, bad, bad, None, bad, HEALTH, bad):
            run.step(replace(STEP, health=health))
            output = capsys.readouterr().out
            counts.append(output.count("Warning"))
    assert counts == [0, 3, 0, 0, 0, 0, 3]
    assert "the input of decoder.layers.2.mlp.linear_fc2, the worst of 2, has 2% of its values clipped" in output
    assert "the pipeline link has a signal-to-noise ratio of 9.0 dB, below 12 dB. --pp-link-format" in output


def test_gpu_memory_is_recorded_at_every_step_and_retries_are_announced_once(tmp_path, capsys):
    path, warnings = tmp_path / "metrics.jsonl", []
    with reporter("--metrics-file", path) as run:
        for retries in (0, 3, 0, 5):
            run.step(replace(STEP, gpu_memory=GpuMemory(77 << 30, 1 << 29, retries)))
            warnings.append(re.findall(r"nearly full.*\((.*)\)", capsys.readouterr().out))
    assert warnings == [[], ["retries: 3; reserved: 77.0 GiB; free: 0.5 GiB"], [], []]
    assert [step["allocator_retries"] for step in records(path)] == [0, 3, 0, 5]
    assert records(path)[0].items() >= {"peak_reserved_bytes": 77 << 30, "free_device_bytes": 1 << 29}.items()


def test_a_fault_on_thousands_of_ranks_takes_one_short_line(capsys):
    with reporter() as run:
        run.skipped(7, Origin("the loss", tuple(range(4, 4004)), "node1"))
    assert capsys.readouterr().out.endswith("the loss, on ranks 4 (node1), 5, 6, 7, 8, 9, 10, 11 and 3992 more.\n")


@pytest.mark.parametrize(("log", "health"), [(1, 100), (16, 112), (500, 500)])
def test_health_is_measured_on_logged_steps_by_default(log, health):
    assert resolved(f"--log-interval {log}").logging.health_interval == health


def test_a_terminal_gets_a_bar_that_starts_where_the_run_resumed(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    with reporter(first_iteration=5) as run:
        run.step(STEP)
    assert re.search(r" 5/100.*10/100", terminal.getvalue(), re.DOTALL)


def test_metrics_are_strict_json_and_on_disk_at_once(tmp_path):
    path = tmp_path / "new" / "metrics.jsonl"
    with reporter("--metrics-file", path) as run:
        run.step(replace(STEP, grad_norm=math.inf, skipped_iterations=1))
        run.validation(10, math.nan)
        run.validation(10, 3.0, "test set")
        step, validation, test = records(path)
    assert step == {
        "iteration": 10,
        "lm_loss": 2.5,
        "grad_norm": None,
        "step_ms": 125.0,
        "tokens_per_s": 512.0,
        "peak_memory_bytes": 3 * 2**20,
        "wire_bytes": 123,
        "wire_bytes_by_link": {"gradient": 100, "pipeline": 23},
        "learning_rate": 3e-4,
        "consumed_samples": 20,
        "skipped": 1,
        "tflops_per_gpu": 420.0,
        "version": 1,
    }
    assert validation == {"iteration": 10, "valid_loss": None, "version": 1}
    assert test == {"iteration": 10, "test_loss": 3.0, "version": 1}


@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        ("", []),
        ('{"it', []),
        ('{"iteration": 2, "lm', []),
        ('{"iteration": 2}', [2]),
        pytest.param('{"iteration": 2, "health": "' + "x" * 200_000, [], id="long"),
    ],
)
def test_resuming_appends_after_a_cut_off_line(tmp_path, tail, kept):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"iteration": 1}\n' + tail)
    with reporter("--metrics-file", path, first_iteration=1) as run:
        run.step(STEP)
    assert [record["iteration"] for record in records(path)] == [1, *kept, 10]


def test_someone_elses_unfinished_line_is_kept(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes")
    with reporter("--metrics-file", path) as run:
        run.step(STEP)
    assert path.read_text().startswith('my notes\n{"iteration": 10')


def test_tensorboard_gets_megatrons_tags(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with reporter("--tensorboard-dir", tmp_path, more="--log-validation-ppl-to-tensorboard") as run:
        run.step(replace(STEP, health=HEALTH))
        run.validation(15, 0.0)
    events = EventAccumulator(str(tmp_path)).Reload()
    expected = {
        "lm loss": (10, 2.5),
        "lm loss vs samples": (20, 2.5),
        "grad-norm": (10, 1.25),
        "batch-size": (10, 2),
        "iteration-time": (10, 0.125),
        "lm loss validation vs samples": (30, 0.0),
        "lm loss validation ppl": (15, 1.0),
        "health/input/snr_db": (10, 29.0),
        "health/pipeline-link/snr_db": (10, 31.5),
        "health-by-layer/decoder.layers.0/weight_grad/snr_db": (10, 12.0),
    }
    assert {tag: (events.Scalars(tag)[0].step, events.Scalars(tag)[0].value) for tag in expected} == expected


def test_other_ranks_and_dry_runs_write_nothing(tmp_path, capsys):
    with reporter("--metrics-file", tmp_path / "a" / "m", is_writer=False) as run:
        run.step(STEP)
        run.message("hello")
    assert capsys.readouterr().out == ""
    with reporter("--tensorboard-dir", tmp_path / "b", more="--dry-run") as run:
        run.step(STEP)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("more", ["", "--dry-run"])
@pytest.mark.parametrize(
    ("flag", "name"), [("--metrics-file", "file/m"), ("--metrics-file", "."), ("--tensorboard-dir", "file")]
)
def test_an_unwritable_path_fails_at_the_start(tmp_path, flag, name, more):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"{flag} .* cannot be written"), reporter(flag, tmp_path / name, more=more):
        pytest.fail("the run began")


@pytest.mark.parametrize("moment", ["opening", "writing"])
def test_tensorboard_on_a_full_disk_is_named_once_with_no_traceback(tmp_path, capsys, monkeypatch, moment):
    def open_full(path, mode):
        return open("/dev/full", mode, buffering=0 if moment == "opening" else -1)

    full = reporter("--tensorboard-dir", tmp_path)
    import tensorboard.summary.writer.record_writer  # noqa: F401 (before `Path.open` is replaced)

    monkeypatch.setattr("pathlib.Path.open", open_full)
    with full as run:
        run.step(STEP)
        run.step(STEP)
    captured = capsys.readouterr()
    assert (captured.out.count("No space left"), captured.out.count("lm loss"), captured.err) == (1, 2, "")


def test_any_error_in_an_output_costs_that_output_alone(tmp_path, capsys):
    with reporter("--metrics-file", tmp_path / "metrics") as run:
        run.step(replace(STEP, utilisation={"fp8": math.nan}))  # which strict JSON refuses
        run.step(STEP)
    output = capsys.readouterr().out
    assert (output.count("Training goes on without it"), output.count("lm loss")) == (1, 2)


def test_a_full_disk_is_reported_once_and_training_goes_on(capsys):
    with reporter("--metrics-file", "/dev/full") as run:
        run.step(STEP)
        run.step(STEP)
    output = capsys.readouterr().out
    assert (output.count("No space left"), output.count("lm loss")) == (1, 2)
