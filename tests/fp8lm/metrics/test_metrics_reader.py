import json
import math
from dataclasses import replace

import pytest

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.metrics.metrics_file import MetricsFile
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from tests.fp8lm.metrics.samples import HEALTH, STEP


def step(iteration, loss=1.0):
    return json.dumps({"iteration": iteration, "lm_loss": loss})


def valid(iteration, loss=1.0):
    return json.dumps({"iteration": iteration, "valid_loss": loss})


@pytest.fixture
def read(tmp_path):
    def run(*lines, encoding="utf-8", ending="\n"):
        (tmp_path / "m").write_bytes(ending.join(lines).encode(encoding))
        return read_metrics(tmp_path / "m")

    return run


def losses(records, key="lm_loss"):
    return [(record["iteration"], record[key]) for record in records]


def test_it_reads_what_a_run_writes(tmp_path):
    file = MetricsFile(tmp_path / "m")
    file.step(replace(STEP, grad_norm=math.inf, health=HEALTH))
    file.close()
    [record] = read_metrics(tmp_path / "m").steps
    assert (record["lm_loss"], record["wire_bytes_by_link"]["pipeline"]) == (2.5, 23)
    assert math.isnan(record["grad_norm"])
    assert record["health"].places[-2:] == (("decoder.layers.0.mlp.linear_fc2", "input"), ("", "pipeline"))
    assert list(record["health"].values[-6:]) == pytest.approx([30, 0.02, 0, 31.5, 1e-4, 0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n \n\n"])
def test_messy_files_read_like_clean_ones(read, encoding, ending):
    lines = step(1), step(2), valid(2), ""
    assert read(*lines, encoding=encoding, ending=ending) == read(*lines)


def test_a_file_in_another_encoding_is_refused(read):
    with pytest.raises(UserError, match="holds no logged step"):
        read(step(1), step(2), encoding="utf-16")


def test_a_file_cut_at_any_byte_keeps_its_whole_records(read):
    for length in range(1, len(step(2))):
        metrics = read(step(1), step(2)[:length])
        assert (losses(metrics.steps), metrics.damaged_lines) == ([(1, 1.0)], [2])


@pytest.mark.parametrize("debris", [step(2)[:20], "\0" * 50])
def test_a_record_that_follows_debris_on_its_line_counts(read, debris):
    assert losses(read(step(1), debris + step(2, 5.0)).steps) == [(1, 1.0), (2, 5.0)]


def test_a_resumed_run_replaces_all_that_it_abandoned(read):
    metrics = read(step(10), valid(10), step(20), valid(20), step(30), valid(30), step(20, 2.0), step(25, 2.0))
    assert losses(metrics.steps) == [(10, 1.0), (20, 2.0), (25, 2.0)]
    assert (losses(metrics.validations, "valid_loss"), metrics.restarts) == ([(10, 1.0)], [20])


def test_validating_a_finished_run_again_abandons_nothing(read):
    metrics = read(step(10), valid(10), valid(10, 2.0))
    assert (len(metrics.steps), losses(metrics.validations, "valid_loss"), metrics.restarts) == (1, [(10, 2.0)], [])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "holds no logged step"),
        ("iteration,lm_loss", "holds no logged step"),
        (step(1, "2.5"), 'line 1: lm_loss is "2.5", which is not a number'),
        (step(-1), "iteration is -1"),
        (step(None), "iteration is null"),
        ('{"iteration": 1, "version": 2}', "upgrade"),
        ('{"iteration": 1, "health": {"layers": [1]}}', "layers is [1], which is not an object"),
    ],
)
def test_what_cannot_be_read_is_named(read, line, expected):
    with pytest.raises(UserError) as caught:
        read(line)
    assert expected in str(caught.value)
