import contextlib
import io
import json
import os
import shlex
import shutil
import signal
import statistics
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from scipy import stats

from megatron.fp8lm.cli import main
from megatron.fp8lm.compare import parse_comparison
from megatron.fp8lm.compare.summary import Gap
from megatron.fp8lm.errors import UserError
from tests import workers
from tests.fp8lm.checkpoint.launches import contents
from tests.released.write import MODEL
from tests.training_runs import SP, ZERO

FLAGS = f"{MODEL} --mock-data --seed 1 --seq-length 512 --micro-batch-size 1 --global-batch-size 2"
FORMAT_1 = Path(__file__).with_name("comparison_format_1")


def run(words, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        assert main(shlex.split(words)) == status, out.getvalue()
    return out.getvalue()


def levels_in(folder):
    return {level["name"]: level for level in json.loads((folder / "summary.json").read_text())["levels"]}


def records(path, key):
    return [record[key] for record in map(json.loads, path.read_text().splitlines()) if key in record]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    return folder, run(f"compare {FLAGS} --seeds 2 --levels O4 '<b>=O2 --main-grads-dtype bf16' --output {folder}")


def test_the_gaps_are_those_of_separate_runs_with_the_same_seeds(compared, tmp_path):
    folder, said = compared
    gaps = []
    for seed in (1, 2):
        for level in ("O0", "O4"):
            run(f"pretrain {FLAGS} --seed {seed} --opt-level {level} --metrics-file {tmp_path}/{level}")
        base, own = (records(tmp_path / level, "valid_loss")[-1] for level in ("O0", "O4"))
        gaps.append(100 * (own / base - 1))
    levels = levels_in(folder)
    assert levels["O4"]["valid_gap"]["by_seed"] == gaps
    assert f"{statistics.mean(gaps):+.2f}% ± {levels['O4']['valid_gap']['margin']:.2f}" in said
    assert levels["O4"]["state_bytes"] < levels["<b>"]["state_bytes"] < levels["O0"]["state_bytes"]
    assert not list(folder.rglob("iter_*"))


def test_the_page_has_the_gap_over_time_and_keeps_names_as_text(compared):
    page = (compared[0] / "report.html").read_text()
    assert page.partition("The gap over time")[2].partition("<h2>")[0].count('class="band"') == 4
    assert "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize("count", [2, 3, 10, 100])
def test_the_interval_is_students(count):
    gaps = [0.1 * (index % 7) ** 1.5 for index in range(count)]
    gap = Gap.of(gaps)
    expected = stats.ttest_1samp(gaps, 0).confidence_interval(0.95)
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(tuple(expected), rel=1e-4)
    assert Gap.of(gaps[:1]).margin is None


def test_interrupted_in_any_way_it_ends_with_the_same_figures(compared, tmp_path):
    from megatron.fp8lm.training.trainer import Trainer

    command, step, taken = f"compare {FLAGS} --levels O4 --output {tmp_path}", Trainer.train_step, []

    def interrupted(trainer, batches):
        taken.append(trainer.iteration)
        if len(taken) in (3, 10):
            os.kill(os.getpid(), signal.SIGTERM if len(taken) == 3 else signal.SIGINT)
        return step(trainer, batches)

    with mock.patch.object(Trainer, "train_step", interrupted):
        assert "Stopped with 2 of the runs unfinished" in run(f"{command} --seeds 1")
        run(f"{command} --seeds 1", 130)
        assert "One seed gives no interval" in run(f"{command} --seeds 1")
        run(f"{command} --seeds 2")
    assert len(taken) == 4 * 6 + 2  # Ctrl-C loses the steps since the last save
    for gap in ("valid_gap", "training_gap"):
        assert levels_in(tmp_path)["O4"][gap] == levels_in(compared[0])["O4"][gap]
    before = contents(tmp_path)
    assert "lr was 0.01 and is 0.02" in run(f"{command} --lr 2e-2", 2) and contents(tmp_path) == before


def test_from_a_checkpoint_it_goes_on_as_the_run_would_and_only_reads_it(tmp_path):
    script = f"{FLAGS} --train-iters 20 --save {tmp_path}/run --load {tmp_path}/run --metrics-file {tmp_path}/run/log"
    run(f"pretrain {script} --exit-interval 4")
    before = contents(tmp_path / "run")
    command = f"compare {script} --steps 3 --output {tmp_path}/out"
    assert "iterations 5 to 7" in run(f"{command} --seeds 1") and contents(tmp_path / "run") == before
    run(f"pretrain {script} --exit-interval 7")
    assert "iterations 5 to 7" in run(f"{command} --seeds 2 --keep-checkpoints")  # though --load has moved on
    assert records(tmp_path / "out/O0/seed-1/metrics.jsonl", "lm_loss") == records(tmp_path / "run/log", "lm_loss")[4:]
    assert [path.name for path in (tmp_path / "out").rglob("iter_*")] == ["iter_0000007"] * 2
    shutil.rmtree(tmp_path / "out/O0/seed-1")
    assert "iterations 5 to 7" in run(f"{command} --seeds 1")
    said = run(f"{command} --levels 'O4 --optimizer muon' --output {tmp_path}/other", 2)
    assert "--no-load-optim" in said and not (tmp_path / "other").exists()
    assert "lies in --load" in run(f"{command} --output {tmp_path}/run/proof", 2)
    assert "lower --steps 99" in run(f"{command} --steps 99", 2)


def test_a_level_that_diverges_is_named_and_the_rest_go_on(tmp_path):
    said = run(f"compare {FLAGS} --divergence-patience 2 --seeds 1 --levels 'wild=O2 --lr 1e9' O2 --output {tmp_path}")
    levels = levels_in(tmp_path)
    assert "0 (and 1 DIVERGED)" in said and levels["wild"]["valid_gap"] is None and levels["O2"]["seeds"] == [1]


def _as_a_rank(words):
    return run(words), dist.is_initialized()


def test_under_torchrun_one_rank_reports_the_traffic(tmp_path):
    layout = f"--hidden-size 128 --seq-length 256 {SP} {ZERO}"
    words = f"compare {FLAGS} {layout} --train-iters 2 --seeds 1 --levels O3 --output {tmp_path}"
    (said, joined), *others = workers.run(4, _as_a_rank, words, join=False)
    assert "4 ranks" in said and not joined and set(others) == {("", False)}
    levels = levels_in(tmp_path)
    assert 0.3 < levels["O3"]["wire_bytes"] / levels["O0"]["wire_bytes"] < 0.6


def test_format_1_is_reported_without_training(tmp_path):
    """Written by this command."""
    shutil.copytree(FORMAT_1, tmp_path / "out")
    said = run(f"compare {FLAGS} --health-interval 0 --seeds 1 --output {tmp_path}/out")
    assert "Run 1" not in said and levels_in(tmp_path / "out") == levels_in(FORMAT_1)


def test_nothing_is_reported_from_unequal_logs_and_no_other_report_is_replaced(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "out")
    command = f"compare {FLAGS} --health-interval 0 --seeds 1 --output {tmp_path}/out"
    assert "log_interval was 1 and is 2" in run(f"{command} --log-interval 2", 2)
    metrics = tmp_path / "out/O4/seed-1/metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:4]))
    assert "lacks iteration 4" in run(command, 2)
    (tmp_path / "report.html").write_text("mine")
    assert "holds report.html and no comparison" in run(f"{command} --output {tmp_path}", 2)


def test_the_baseline_leaves_out_the_flags_for_precision():
    comparison = parse_comparison(f"{FLAGS} --opt-level O3 --fp8-recipe=tensorwise --fp8-hybrid --save own".split())
    baseline, level = (config.precision for config in comparison.levels.values())
    assert list(comparison.levels) == ["O0", "O3"] and baseline.dtype == "bf16"
    assert (baseline.recipe.product, level.recipe.product, level.recipe.scaling) == ("native", "hybrid", "tensorwise")
    assert "--save own" in comparison.notices[0]
    control = parse_comparison(shlex.split(f"{FLAGS} --fp4-format e2m1 --levels O4 'chance=O0 --micro-batch-size 2'"))
    assert [config.precision.recipe.fp4 for config in control.levels.values()] == ["off", "nvfp4", "off"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--levels O3,O4", "each as a word of its own"),
        ("--levels O0", "names O0 twice"),
        ("--levels ..=O4", "needs a short name"),
        ("--levels 'O4 --seed 2'", "changes the seed"),
        ("--levels 'O4 --hidden-size 32'", "changes the model"),
        ("--levels O3 --no-master-residual", "for O3: --no-master-residual needs"),
        ("--seeds 0", "--seeds 0"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse_comparison(shlex.split(f"{FLAGS} {flags}"))
