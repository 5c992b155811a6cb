import importlib.util
import json
import os
import re
import sys

import pytest

from benchmarks.footprint.pages import filled
from benchmarks.paper_tables import __main__ as command
from benchmarks.paper_tables import submission
from benchmarks.paper_tables.rows import OUR_NAMES, ROWS, Setting, settings
from benchmarks.paper_tables.speed_up import speed_up
from benchmarks.paper_tables.tables import Results, blocks
from megatron.fp8lm import cli
from megatron.fp8lm.config import parse
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning.assumptions import Assumptions
from tests import workers
from tests.fp8lm.planning.jobs import planned


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """Stands in for sbatch. Returns a function that takes the submissions so far: (options, trainer's words)."""
    program, submitted = tmp_path / "sbatch", tmp_path / "submitted"
    submitted.mkdir()
    program.write_text(f"#!/bin/sh\nprintf '%s\\0' \"$@\" > '{submitted}'/$$\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def take():
        jobs = {}
        for path in submitted.iterdir():
            words = path.read_text().split("\0")[:-1]
            path.unlink()
            script = words.index("env") - 1
            assert os.path.isfile(words[script])
            options = dict(word.partition("=")[::2] for word in words[: words.index(sys.executable)])
            jobs[options["--job-name"].removeprefix("fp8lm-")] = options, words[words.index("pretrain") :]
        return jobs

    return take


def test_every_row_is_submitted_at_the_papers_layout_and_saves_nothing(queue, tmp_path):
    failed = submission.submit(settings(False), tmp_path / "my runs", ["--time=5", "--partition=gpu"])
    jobs = queue()
    assert len(jobs) == len(failed) == 18
    for name, (options, words) in jobs.items():
        config = parse(words[1:], int(options["--nodes"]) * int(options["--ntasks-per-node"]))
        parallel = config.parallel
        layout = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size, parallel.data_parallel_size
        assert layout == {"7B": (1, 1, 32), "13B": (2, 1, 16), "175B": (8, 4, 4)}[name.split("-")[0]]
        assert config.logging.metrics_file == str(tmp_path / "my runs" / f"{name}.jsonl")
        assert (config.checkpoint.save, options["--time"], options["--partition"]) == (None, "5", "gpu")


class _WithTransformerEngine(Setting):
    @property
    def flags(self):
        return [*super().flags, "--transformer-impl", "transformer_engine"]


def test_only_transformer_engines_tensor_parallelism_gets_one_hardware_queue(queue, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "transformer_engine" or find(name))
    rows = [
        _WithTransformerEngine("13B", 2, "BF16"),
        _WithTransformerEngine("7B", 2, "BF16"),
        Setting("175B", 1, "BF16"),
    ]
    submission.submit(rows, tmp_path, [])
    jobs, name = queue(), "CUDA_DEVICE_MAX_CONNECTIONS"
    seen = [(jobs[row.name][0].get(name), jobs[row.name][0].get("--unset")) for row in rows]
    assert seen == [("1", None), (None, name), (None, name)]


def _run(commands):
    return [cli.main(words) for words in commands]


def test_shrunken_jobs_fill_the_measured_column_and_are_not_submitted_again(queue, tmp_path, monkeypatch, capsys):
    ran = ("7B-BF16-2-shrunk", "13B-FP8-LM-2-shrunk")
    kept = json.loads(command.KEPT.read_text())["rows"]  # planning is tested elsewhere, and takes most of the time
    monkeypatch.setattr(command, "_project", lambda _: {"rows": {f"{name}-shrunk": kept[name] for name in kept}})
    arguments = ["--submit", "--shrink", "--runs", str(tmp_path), "--models", "7B", "13B"]
    assert command.main(arguments) == 1
    jobs = queue()
    assert workers.run(2, _run, [jobs[name][1] for name in ran]) == [[0, 0]] * 2
    whole = (tmp_path / f"{ran[0]}.jsonl").read_text()
    (tmp_path / "7B-TE-2-shrunk.jsonl").write_text(whole[:20])  # killed in its first line

    assert command.main(arguments) == 1
    assert set(queue()) == set(jobs) - set(ran)
    assert "7B-TE-2-shrunk did not finish" in capsys.readouterr().err
    page = (tmp_path / "shrunk.md").read_text()
    assert "2 of the 18 jobs have run" in page

    def cell(table, row):
        line = re.search(rf"## {table}\n.*?\| {row} \|(.*?)\n", page, re.DOTALL)[1]
        return line.split("|")[-3].strip()

    parameters = 2 * (12 * 64 * 64 + 13 * 64) + 512 * 64 + 2 * 64
    assert cell("weight_traffic", r"7B \| 2 \| BF16") == f"{(4 + 2) * parameters / 2 / 2**30:.2g} m"
    assert re.fullmatch(r"[\d,.]+ m", cell("samples", r"13B \| 2 \| FP8-LM"))
    assert cell("samples", r"7B \| 2 \| TE") == ""


def test_a_machine_without_slurm_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="sbatch is not installed"):
        command.main(["--submit", "--runs", str(tmp_path)])


def _kept_blocks(**changes):
    kept = json.loads(command.KEPT.read_text())["rows"]
    projected = {setting: kept[setting.name] for setting in settings(False)}
    projected[Setting("7B", 2, "BF16")] |= changes
    return blocks(Results(ROWS, projected, {}))


def test_the_page_labels_each_cell_and_explains_each_large_difference():
    page, texts = command.PAGE.read_text(), _kept_blocks()
    assert filled(page, {name: texts[name] for name in ("by micro batch", "speed ups")}) == page
    rows = re.findall(r"^\| \d+B \| \d \| [\w-]+ \| (.*) \|$", page, re.MULTILINE)
    assert len(rows) > len(ROWS)
    for row in rows:
        paper, job, ours, difference, at_o4, *runs = row.split(" | ")
        assert paper.endswith(" q") and ours.endswith(" p") and at_o4.endswith(" p")
        assert job in OUR_NAMES.values() and all(run.endswith(" m") for run in runs if run.strip())
        notes = re.findall(r"[A-Z]+", difference)
        assert notes or int(difference[1:-1]) <= 10
        assert all(f"\n**{note}. " in page for note in notes)
    assert "UNEXPLAINED" in _kept_blocks(memory=100)["memory"]  # the notes explain less memory, not more


def test_the_pages_show_the_kept_projections_and_the_planners_constants():
    texts = command.projected_blocks(json.loads(command.KEPT.read_text()))
    for page in (command.README, command.PLANNING, command.PAGE):
        assert filled(page.read_text(), texts) == page.read_text()
    ranges, page = Assumptions().ranges(), command.PLANNING.read_text()
    for name, value in vars(Assumptions()).items():
        ends = "{slow:g}, {fast:g} |".format(**ranges[name]) if name in ranges else ""
        assert f"| `{name}` | {'' if value is None else f'{value:g} '}| {ends}" in page


def test_a_ratios_range_gives_each_constant_one_value_in_both_jobs():
    wide, narrow = (planned(f"--preset gpt-7b --opt-level {level}", 32, base="") for level in ("O0", "O4"))
    assert speed_up(wide, wide) == (1, 1, 1)
    central, least, most = speed_up(narrow, wide)
    assert central == pytest.approx(narrow.tokens_per_s / wide.tokens_per_s)
    slow, fast = (a / b for a, b in zip(narrow.tokens_per_s_range, wide.tokens_per_s_range, strict=True))
    assert narrow.tokens_per_s_range[0] / wide.tokens_per_s_range[1] < least < slow < central < fast < most
