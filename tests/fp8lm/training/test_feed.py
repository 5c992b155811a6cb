"""Whole runs with phases, steps that are left out, and full and several validation sets."""

import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron.fp8lm.cli import main
from megatron.fp8lm.data.token_files import TokenFileWriter, token_dtype
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.training.trainer import Trainer
from tests import workers
from tests.fp8lm.data.samples import write_tokens

TINY = """
    --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 --global-batch-size 4
    --lr 1e-3 --eval-iters 0 --log-interval 1 --tokenizer-type NullTokenizer --vocab-size 1000 --metrics-file m.jsonl
    --distributed-backend gloo
"""


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def seen(monkeypatch):
    """The first token of each sample that is trained on, by iteration."""
    steps, launch = {}, Trainer.launch_step

    def recording(self, batches, samples):
        def passing():
            for batch in batches:
                steps.setdefault(self.iteration + 1, []).extend(batch.tokens[:, 0].tolist())
                yield batch

        return launch(self, passing(), samples)

    monkeypatch.setattr(Trainer, "launch_step", recording)
    return steps


def pretrain(flags):
    return main(["pretrain", *f"{TINY} {flags}".split()])


def counting(prefix, start, samples):
    """One document whose samples all start with different tokens."""
    with TokenFileWriter(prefix, token_dtype(1000)) as writer:
        writer.add(np.arange(start, start + 8 * samples + 1), np.array([8 * samples + 1]))
        writer.commit()


def records(key):
    return [record for record in map(json.loads, Path("m.jsonl").read_text().splitlines()) if key in record]


def test_a_new_phase_reads_its_data_once_through_across_restarts(seen, capsys):
    counting("old", 0, 30)
    counting("new", 500, 16)
    run = "--train-iters 9 --phase-transition-iterations 5 --save run --load run --train-data-path"
    assert pretrain(f"{run} old") == 0
    assert max(seen) == 5 and "stopping after iteration 5: --phase-transition" in capsys.readouterr().out
    assert pretrain(f"{run} new --exit-interval 7") == 0
    assert pretrain(f"{run} new --global-batch-size 2 --override-opt-param-scheduler --dry-run") == 2
    assert "needs the checkpoint's batch sizes" in capsys.readouterr().err
    assert pretrain(f"{run} new") == 0
    assert sorted(token for step in range(6, 10) for token in seen[step]) == list(range(500, 628, 8))
    said = capsys.readouterr().out
    assert "phase 2 of 2: iterations 6 to 9, from sample 8 of its 16" in said and "differ" not in said

    assert main(["show-step", "8", "--load", "run"]) == 0
    shown = [int(line.split()[1]) for line in capsys.readouterr().out.splitlines() if line.startswith("  |")]
    assert shown == seen[8]
    assert main(["show-step", "2", "--load", "run/iter_0000009"]) == 2
    assert "no checkpoint from the phase of step 2" in capsys.readouterr().err


def test_a_phase_that_names_the_same_data_again_is_warned_of(capsys):
    counting("old", 0, 30)
    for _ in range(2):
        assert pretrain("--train-iters 3 --phase-transition-iterations 1 --save r --load r --train-data-path old") == 0
    assert "repeats its samples in order" in capsys.readouterr().out


def test_a_step_that_is_left_out_moves_only_the_iteration_and_the_data(seen, capsys):
    counting("a", 0, 60)
    run = "--train-data-path a --train-samples 40 --global-batch-size 8 --rampup-batch-size 2 2 12"
    assert pretrain(run) == 0
    whole = dict(seen)
    seen.clear()
    Path("m.jsonl").unlink()
    run += " --iterations-to-skip 2 4 5 7 --log-interval 100"
    assert pretrain(run) == 0
    assert seen == {step: whole[step] for step in (1, 3, 6)} and max(whole) == 7
    straight = records("lm_loss")
    trained = np.cumsum([len(whole[step]) for step in seen])
    assert [step["learning_rate"] for step in straight] == pytest.approx(1e-3 * (1 - trained / 40))
    assert [step["iteration"] for step in records("left_out")] == [2, 4, 5, 7]

    for stop in ("--exit-interval 4", ""):
        assert pretrain(f"{run} --save run --load run {stop}") == 0
    resumed = read_metrics(Path("m.jsonl")).steps
    assert [step["lm_loss"] for step in resumed] == [step["lm_loss"] for step in straight]
    assert Path("run/iter_0000007").is_dir()
    capsys.readouterr()
    assert main(["show-step", "6", *f"{TINY} {run}".split()]) == 0
    assert [int(line.split()[1]) for line in capsys.readouterr().out.splitlines() if line[:3] == "  |"] == whole[6]


VALIDATING = """
    --train-data-path a --train-iters 1 --lr-warmup-iters 0 --num-layers 4 --hidden-dropout 0 --attention-dropout 0
    --global-batch-size 8 --full-validation --valid-data-path
"""


def _pretrain_in(folder, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return pretrain(flags)


def test_each_validation_set_has_its_whole_loss_under_any_layout_and_in_every_output(tmp_path, capsys):
    write_tokens("a")
    counting("b", 100, 5)
    counting("c", 300, 19)
    several = f"{VALIDATING} b c --multiple-validation-sets --validation-set-names wiki <code>"
    assert pretrain(f"{several} --tensorboard-dir tb") == 0
    assert " validation-wiki loss at iteration 1 on validation set |" in capsys.readouterr().out
    assert main(["report", "m.jsonl", "--output", "r.html"]) == 0
    assert "Validation loss on set &lt;code&gt;" in Path("r.html").read_text()
    # 24 samples are three whole batches, so the plain path can score the same samples.
    assert pretrain(f"{VALIDATING.replace('--full-validation', '--eval-iters 3')} b c") == 0
    layout = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    assert workers.run(4, _pretrain_in, tmp_path, f"{several} {layout}", join=False) == [0] * 4

    alone, plain, parallel = records("valid_loss")
    wiki, code = alone["valid_losses"].values()
    assert wiki != code and alone["valid_loss"] == pytest.approx((wiki + code) / 2)
    assert plain["valid_loss"] == pytest.approx((5 * wiki + 19 * code) / 24, rel=1e-6)
    assert parallel["valid_losses"] == pytest.approx(alone["valid_losses"], rel=1e-5)
    assert EventAccumulator("tb").Reload().Scalars("lm loss validation-wiki")[0].value == pytest.approx(wiki)
