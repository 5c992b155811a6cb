"""Against a stand-in for the wandb package, which writes its calls to a file. Nothing leaves the machine."""

import json
import math
import sys
import time
from dataclasses import replace

import pytest

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics import Reporter, wandb_run
from tests.fp8lm.command_lines import resolved
from tests.fp8lm.metrics.samples import HEALTH, STEP

STAND_IN = """
import json, pathlib, time

def note(name, /, **arguments):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as file:
        print(json.dumps([name, arguments]), file=file)

class Run:
    def define_metric(self, name, step_metric): pass
    def log(self, values): note("log", **values)
    def finish(self, exit_code): note("finish", exit_code=exit_code)

def init(**arguments):
    note("init", **arguments)
    if arguments["project"] == "locked":
        raise RuntimeError("no API key")
    time.sleep(60 * (arguments["project"] == "silent"))
    return Run()
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    for name, value in {"PYTHONPATH": tmp_path, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, str(value))
    path = tmp_path / "calls"
    return lambda wanted: [args for name, args in map(json.loads, path.read_text().splitlines()) if name == wanted]


def reporter(tmp_path, flags):
    return Reporter(resolved(f"--save {tmp_path}/saved --wandb-project {flags}"), is_writer=True)


def test_it_gets_megatrons_flags_and_tags(tmp_path, calls):
    with reporter(tmp_path, "p --wandb-exp-name n --wandb-entity e") as run:
        run.resume_at(0, 0, 100)
        run.step(replace(STEP, health=HEALTH))
        run.validation(10, math.nan)
    [start], (step, validation) = calls("init"), calls("log")
    assert [start[key] for key in ("project", "name", "entity", "dir")] == ["p", "n", "e", f"{tmp_path}/saved/wandb"]
    assert start["config"]["model"]["num_layers"] == 8
    assert (step["iteration"], step["lm loss"], step["health/input/snr_db"]) == (10, 2.5, 29.0)
    assert math.isnan(validation["lm loss validation"])
    assert calls("finish") == [{"exit_code": 0}]


def test_a_run_that_fails_is_not_shown_as_finished(tmp_path, calls):
    with pytest.raises(SystemExit), reporter(tmp_path, "p") as run:
        run.resume_at(0, 0, 100)
        raise SystemExit("diverged")
    assert calls("finish") == [{"exit_code": 1}]


def test_a_resumed_run_is_the_same_run_and_a_fresh_or_renamed_one_is_not(tmp_path, calls):
    for name, iteration in (("a", 0), ("a", 5), ("b", 5), ("a", 9), ("a", 0)):
        with reporter(tmp_path, f"p --wandb-exp-name {name}") as run:
            run.resume_at(iteration, 0, 100)
    ids = [start["id"] for start in calls("init")]
    assert [ids.index(run_id) for run_id in ids] == [0, 0, 2, 0, 4]


def test_a_client_that_fails_is_reported_once_and_training_goes_on(tmp_path, calls, capsys):
    output, deadline = "", time.monotonic() + 30
    with reporter(tmp_path, "locked") as run:
        run.resume_at(0, 0, 100)
        while "its client failed" not in output and time.monotonic() < deadline:
            time.sleep(0.05)
            run.step(STEP)
            output += capsys.readouterr().out
        run.step(STEP)
    assert (output + capsys.readouterr().out).count("Training goes on") == 1
    assert "no API key" in (tmp_path / "saved/wandb/client.log").read_text()


def test_a_client_that_hangs_holds_up_neither_the_steps_nor_the_end(tmp_path, calls, capsys, monkeypatch):
    monkeypatch.setattr(wandb_run, "CLOSING_SECONDS", 0.1)
    with reporter(tmp_path, "silent") as run:
        run.resume_at(0, 0, 100)
        for _ in range(300):  # more than a pipe holds
            run.step(replace(STEP, health=HEALTH))
    assert "`wandb sync` sends the rest" in capsys.readouterr().out


@pytest.mark.parametrize("more", ["", "--dry-run"])
def test_a_missing_package_is_refused_at_the_start(tmp_path, monkeypatch, more):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"), reporter(tmp_path, f"p {more}"):
        pytest.fail("the run began")


def test_its_other_flags_alone_are_listed_as_idle():
    assert "--wandb-entity e (no --wandb-project)" in resolved("--wandb-entity e").notices[-1]
