"""A run keeps its way back, rolls back cleanly, finds room to save or stops, and is the run that was asked for."""

import errno
import os
import shutil
from contextlib import closing

import pytest

from megatron.fp8lm.checkpoint import shards
from megatron.fp8lm.checkpoint.directory import TRACKER, SaveDirectory
from megatron.fp8lm.checkpoint.loading import choose_source
from megatron.fp8lm.config.schema import CheckpointConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.training import feed
from megatron.fp8lm.training.trainer import Trainer
from tests.fp8lm.checkpoint.commands import RUN, fp8lm, kept, resume
from tests.fp8lm.checkpoint.launches import contents
from tests.fp8lm.command_lines import refusal

NEW_RATE = "--override-opt-param-scheduler --lr"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    assert resume(folder, "--save-interval 2 --exit-interval 6")[0] == 0
    return folder


@pytest.fixture
def saved(original, tmp_path):
    """Holds iterations 2, 4 and 6."""
    return shutil.copytree(original, tmp_path / "saved")


def test_a_runaway_loss_is_counted_across_restarts_and_the_last_healthy_checkpoint_stays(saved):
    flags = f"{NEW_RATE} 30 --save-interval 1 --keep-last-checkpoints 1 --divergence-patience 6"
    status, printed = resume(saved, f"{flags} --exit-interval 10")
    assert (status, kept(saved), "may be diverging" in printed) == (0, [6, 10], True)
    for more in ("", "", "--dry-run"):
        status, printed = resume(saved, f"{flags} {more}")
        assert (status, kept(saved)) == (1, [6, 13])
        assert "the run has diverged: from iteration 8 on, its loss has gone from" in printed
        assert more or "--ckpt-step 6" in printed
    assert resume(saved, f"{flags} --divergence-patience 0")[0] == 0
    assert kept(saved) == [20]


@pytest.mark.parametrize("flags", ["1e30 --exit-interval 7", "30 --train-iters 7"])
def test_weights_that_the_very_last_step_ruined_displace_nothing_and_are_no_success(saved, flags):
    assert resume(saved, f"--keep-last-checkpoints 1 {NEW_RATE} {flags}")[0] == 1
    assert kept(saved) == [6, 7]


def test_a_run_that_saves_nothing_still_says_that_it_has_diverged():
    assert fp8lm(f"{RUN} --lr 30 --train-iters 4")[0] == 1


def test_a_rise_ends_a_run_only_if_its_data_is_the_same(saved, monkeypatch):
    schedule = Trainer._run_schedule

    def ten_times_the_loss(*arguments, **keywords):
        totals = schedule(*arguments, **keywords)
        return totals * totals.new_tensor([10, 1])

    monkeypatch.setattr(Trainer, "_run_schedule", ten_times_the_loss)
    flags = f"{RUN} --load {saved} --divergence-patience 3 --exit-interval 12"
    assert (fp8lm(flags)[0], fp8lm(f"{flags} --seed 2")[0]) == (1, 0)


@pytest.mark.parametrize(
    ("more", "expected"), [("", [4, 8, 12, 14]), ("--keep-last-checkpoints 3", [4, 8, 10, 12, 14])]
)
def test_milestones_are_kept(saved, more, expected):
    resume(saved, f"--save-interval 2 --save-retain-interval 4 --exit-interval 14 {more}")
    assert kept(saved) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--save a --save-retain-interval 4", "a --save-interval that divides it"),
        ("--save a --save-retain-interval 4 --save-interval 3", "a --save-interval that divides it"),
        ("--ckpt-step 4", "needs --load"),
        ("--divergence-factor 1", "to be above 1"),
    ],
)
def test_flags_that_cannot_take_effect_are_refused(flags, expected):
    assert expected in refusal(flags)


def test_a_rollback_by_the_tracker_sets_later_checkpoints_aside_for_good(saved):
    (saved / TRACKER).write_text("2")
    resume(saved, "--exit-interval 7 --keep-last-checkpoints 2")
    assert (kept(saved), kept(saved, ".abandoned-*")) == ([2, 7], [4, 6])


def test_ckpt_step_rolls_back_once_for_each_set_of_flags(saved):
    flags = f"--ckpt-step 4 --keep-last-checkpoints 2 {NEW_RATE} 1e-4 --exit-interval 1"
    assert "resumed at iteration 4" in resume(saved, flags)[1]
    assert (kept(saved), kept(saved, ".abandoned-*")) == ([4, 5], [6])
    status, printed = resume(saved, f"{flags} --lr 1e-5")  # as when the run is extended, with the flag left over
    assert (status, kept(saved)) == (2, [4, 5]) and "is healthy at iteration 5: remove the flag" in printed
    (saved / TRACKER).write_text("4")
    assert "resumed at iteration 4" in resume(saved, f"{flags} --lr 1e-5")[1]
    for iteration in (5, 6):  # as when the job is requeued, also once its starting point is pruned
        assert f"resumed at iteration {iteration}" in resume(saved, f"{flags} --lr 1e-5 --use-checkpoint-args")[1]
    assert (kept(saved), kept(saved, ".abandoned-*")) == ([6, 7], [5, 6])


def test_a_rollback_that_diverges_too_can_be_repeated_under_other_flags(saved):
    resume(saved, f"--ckpt-step 4 {NEW_RATE} 30 --exit-interval 7")
    assert "resumed at iteration 4" in resume(saved, f"--ckpt-step 4 {NEW_RATE} 1e-4 --exit-interval 1")[1]


def test_data_that_can_no_longer_be_read_does_not_cost_the_save(saved, monkeypatch):
    opened, real = [], feed.batches

    def batches(*arguments, **options):
        if opened:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        opened.append(True)
        return real(*arguments, **options)

    monkeypatch.setattr(feed, "batches", batches)
    assert (resume(saved, "--exit-interval 7")[0], kept(saved)) == (0, [2, 4, 6, 7])


def test_ckpt_step_changes_nothing_in_a_directory_that_is_only_read(saved, tmp_path):
    before, flags = contents(saved), f"{RUN} --load {saved} --save {tmp_path}/branch --exit-interval 1"
    for iteration in (2, 3):
        assert f"resumed at iteration {iteration}" in fp8lm(f"{flags} --ckpt-step 2")[1]
    assert "already holds checkpoints" in fp8lm(f"{flags} --ckpt-step 4")[1]
    assert "iter_0000004:" in fp8lm(f"generate --load {saved} --ckpt-step 4 --prompt 1 --max-new-tokens 1")[1]
    assert contents(saved) == before


def disk_for(count, folder, monkeypatch):
    """Make the disk hold at most `count` checkpoints."""
    write = shards.write_shard

    def write_if_there_is_room(*arguments):
        if len(kept(folder)) >= count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr(shards, "write_shard", write_if_there_is_room)


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_full_disk_is_mended_with_the_runs_own_surplus(saved, monkeypatch, mode):
    disk_for(2, saved, monkeypatch)
    status, printed = resume(saved, f"--save-interval 2 --keep-last-checkpoints 2 --exit-interval 10 {mode}")
    assert (status, kept(saved)) == (0, [8, 10])
    assert "deleted iter_0000004, iter_0000002 to make room" in printed


@pytest.mark.parametrize(("flags", "left"), [("", [2, 4, 6]), ("--keep-last-checkpoints 1", [6])])
def test_a_run_with_nowhere_to_save_stops_at_its_second_failure(saved, monkeypatch, flags, left):
    disk_for(1, saved, monkeypatch)
    status, printed = resume(saved, f"--save-interval 2 {flags}")
    assert (status, kept(saved)) == (2, left)
    assert "error: could not save iteration 10" in printed


def test_a_vanished_directory_is_made_again_unless_another_run_has_taken_its_place(original, tmp_path):
    with closing(SaveDirectory(root := tmp_path / "run")) as directory:
        assert not directory.reclaim()
        shutil.rmtree(root)
        assert directory.reclaim() and directory.stage(1).exists() and not directory.reclaim()
        shutil.rmtree(root)
        shutil.copytree(original, root)
        with pytest.raises(OSError, match="another run's checkpoints"):
            directory.reclaim()


def make(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("names", "load", "expected"),
    [
        ("config.json model.safetensors", "", "a Hugging Face model .* `fp8lm import-hf"),
        ("model.safetensors", "model.safetensors", "a Hugging Face model"),
        ("context/model.yaml weights/__0_0.distcp", "", "a NeMo checkpoint"),
        ("model_config.yaml model_weights/common.pt", "", "a NeMo checkpoint"),
        (f"{TRACKER} iter_0000010/fp8lm.json", "release", "it is missing"),
        ("latest global_step10/mp_rank_00_model_states.pt", "", "a DeepSpeed checkpoint"),
        ("iter_0000010/mp_rank_00/model_optim_rng.pt", "iter_0000010", "legacy format .* --ckpt-convert-format"),
        ("iter_0000010/fp8lm.json", "iter_0000020", "it is missing, and .* has iter_0000010"),
        ("checkpoints/iter_0000010/fp8lm.json", "", "did you mean .*/checkpoints"),
        ("iter_0000010.damaged-0/fp8lm.json", "", "set aside"),
        ("consolidated.00.pth", "", "not known here"),
    ],
)
def test_weights_that_are_not_understood_are_never_a_fresh_start(tmp_path, names, load, expected):
    make(tmp_path, names)
    for save in (None, str(tmp_path / load)):
        with pytest.raises(UserError, match=expected):
            choose_source(CheckpointConfig(load=str(tmp_path / load), save=save))


def test_a_fresh_start_needs_an_empty_or_absent_directory_or_the_runs_own_with_its_logs(tmp_path):
    make(tmp_path, "empty/.lock own/log own/wandb/client.log own/.iter_0000001.0.partial/__0_0.distcp")
    for name, saves in (("absent", False), ("empty", False), ("own", True)):
        path = str(tmp_path / name)
        assert choose_source(CheckpointConfig(load=path, save=path if saves else None)).candidates == []
    with pytest.raises(UserError, match=r"is not empty \(log, wandb\)"):
        choose_source(CheckpointConfig(load=str(tmp_path / "own")))


@pytest.mark.parametrize(
    ("run", "names"),
    [
        ("release", ".lock"),
        ("iter_2", ".lock"),
        ("own", "model.yaml conf/model_config.yaml iter_times.json global_step_loss.json logs/mp_rank_00.log"),
    ],
)
def test_a_first_launch_is_not_refused_for_names_that_only_resemble_weights(tmp_path, run, names):
    make(root := tmp_path / run, names)
    assert choose_source(CheckpointConfig(load=str(root), save=str(root))).candidates == []


def flip_a_byte_in_each(folder):
    for shard in folder.glob("*/*.distcp"):
        content = bytearray(shard.read_bytes())
        content[-5000] ^= 1
        shard.write_bytes(content)


@pytest.mark.parametrize(
    ("flags", "harm", "expected"),
    [
        ("--lr 1e-4", None, "--override-opt-param-scheduler"),
        ("--ckpt-step 5", None, "is not among the checkpoints"),
        ("--micro-batch-size 1 --train-iters 9 --override-opt-param-scheduler", None, "dry run passed"),
        ("", flip_a_byte_in_each, "there is no earlier one"),
        ("--ckpt-step 4", flip_a_byte_in_each, "--ckpt-step names it"),
        ("--save {0}/iter_0000002", None, "is itself a checkpoint"),
    ],
)
def test_a_dry_run_ends_as_the_real_start_does_and_changes_nothing(saved, flags, harm, expected):
    if harm is not None:
        harm(saved)
    before, flags = contents(saved), flags.format(saved)
    dry, printed = resume(saved, f"{flags} --dry-run")
    assert expected in printed
    assert contents(saved) == before
    assert resume(saved, flags)[0] == dry == (0 if "passed" in expected else 2)


def test_a_dry_run_sees_another_jobs_lock(saved, monkeypatch):
    monkeypatch.setattr("megatron.fp8lm.checkpoint.directory._LOCK_PATIENCE_S", 0)
    with closing(SaveDirectory(saved)):
        assert "another job" in resume(saved, "--dry-run")[1]
