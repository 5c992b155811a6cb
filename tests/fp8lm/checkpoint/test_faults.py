"""Damage, full disks, second jobs and wrong flags are named, and harm nothing that was saved."""

import hashlib
import json
import resource
import shutil
import subprocess
import threading

import pytest
import torch.distributed as dist

from megatron.fp8lm.checkpoint import checkpoints_in, shards
from megatron.fp8lm.checkpoint.directory import TRACKER, SaveDirectory
from megatron.fp8lm.errors import UserError
from tests import workers
from tests.fp8lm.checkpoint.launches import SMALL, contents, launch, listing, opened, own_state, refusal
from tests.training_runs import ZERO, batches_for

FLAGS = f"{SMALL} {ZERO}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, launch(f"{FLAGS} --save {folder}", 3, 2, save_at=[1, 2, 3])


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "saved")


def flip(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def test_one_flipped_byte_names_the_shard_and_the_run_goes_on_from_the_checkpoint_before(original, saved):
    shard = saved / "iter_0000003" / "__1_0.distcp"
    flip(shard)
    run = launch(f"{FLAGS} --load {saved} --save {saved} --keep-last-checkpoints 2", 1, 2)
    assert f"checkpoint iter_0000003 is damaged: {shard} fails its checksum" in run.said
    assert run.loaded.progress["iteration"] == 2
    assert run.final.stored == original[1].final.stored
    assert [name.split("-")[0] for name in listing(saved)] == ["iter_0000002", "iter_0000003", "iter_0000003.damaged"]


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("__1_0.distcp", lambda path: path.unlink()),
        ("fp8lm.json", flip),
        ("fp8lm.json", lambda path: path.unlink()),
        ("fp8lm.json", lambda path: [file.unlink() for file in path.parent.glob("*.json")]),
        ("fp8lm.json", lambda path: [file.unlink() for file in path.parent.glob("[fS]*")]),
        ("fp8lm_index.json", flip),
        ("SHA256SUMS", lambda path: flip(path, 3)),
        ("", shutil.rmtree),
    ],
)
def test_any_damage_is_named_and_a_directory_that_is_only_read_stays_as_it_is(saved, file, harm):
    harm(saved / "iter_0000003" / file)
    before = contents(saved)
    run = launch(f"{SMALL} --load {saved}")
    assert "iter_0000003 is damaged" in run.said
    assert file in run.said
    assert run.loaded.progress["iteration"] == 2
    assert contents(saved) == before


def test_a_run_never_starts_afresh_because_every_checkpoint_is_damaged(saved):
    for shard in saved.glob("*/__0_0.distcp"):
        flip(shard)
    before = contents(saved)
    assert "iter_0000001 is damaged, and there is no earlier one" in refusal(f"{SMALL} --load {saved} --save {saved}")
    assert contents(saved) == before


def rewrite(folder, name, change):
    """Change a JSON file as another release might have written it: with the right sum."""
    old = (folder / name).read_bytes()
    values = json.loads(old)
    change(values)
    (folder / name).write_text(json.dumps(values))
    sums = [hashlib.sha256(content).hexdigest() for content in (old, (folder / name).read_bytes())]
    (folder / "SHA256SUMS").write_text((folder / "SHA256SUMS").read_text().replace(*sums))


def test_a_newer_format_is_refused_and_not_passed_over(saved):
    rewrite(saved / "iter_0000003", "fp8lm.json", lambda run: run.update(version=99))
    assert "has format 99" in refusal(f"{SMALL} --load {saved}")


def test_a_missing_weight_is_an_error_that_names_it_on_every_rank(saved):
    name = "decoder.layers.1.mlp.linear_fc2.weight"
    rewrite(saved / "iter_0000003", "fp8lm_index.json", lambda index: index["parameters"].pop(name))
    assert refusal(f"{SMALL} --load {saved} --pipeline-model-parallel-size 2", 2).endswith(f"lacks {name}")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--load {0} --num-attention-heads 2", "num_attention_heads was 4 and is 2"),
        ("--load {0} --vocab-size 301", "another tokenizer"),
        ("--load {0} --lr 1e-4", "--override-opt-param-scheduler"),
        ("--load {0}/none --exit-on-missing-checkpoint", "holds no checkpoint"),
        ("--load {0}/none --finetune", "holds no checkpoint"),
        ("--save {0}", "already holds checkpoints"),
        ("--save {0} --load {0}/none", "already holds checkpoints"),
        ("--save {0} --load {0} --finetune", "--save it elsewhere"),
        ("--save {0}/iter_0000003", "is itself a checkpoint"),
        (f"--save {{0}}/{TRACKER}/below", "cannot write to --save"),
    ],
)
def test_wrong_flags_are_refused_and_change_nothing(saved, flags, expected):
    before = contents(saved)
    assert expected in refusal(f"{SMALL} {flags.format(saved)}")
    assert contents(saved) == before


def test_a_second_job_is_refused_and_the_next_one_clears_what_the_first_left(saved):
    first = SaveDirectory(saved)
    try:
        staging = first.stage(4)
        assert f"another job ({first.owner})" in refusal(f"{FLAGS} --load {saved} --save {saved}", 2)
        assert staging.exists()
    finally:
        first.close()
    SaveDirectory(saved).close()
    assert listing(saved) == ["iter_0000001", "iter_0000002", "iter_0000003"]


def _run_out_of_space(flags, folder):
    """Rank 1 cannot write at iterations 4 and 6."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError) as caught, opened(flags) as (trainer, checkpoints, said):
        batches, listings = batches_for(trainer), []
        for full in (True, False, True):
            trainer.train_step(batches)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20000, limits[1]) if full and dist.get_rank() else limits)
            checkpoints.save(trainer, "data")
            checkpoints.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            listings.append([path.name for path in checkpoints_in(folder)])
    return said, listings, str(caught.value)


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_full_disk_prunes_nothing_and_ends_the_run_with_an_error_only_if_it_lasts(saved, mode):
    flags = f"{FLAGS} --load {saved} --save {saved} --keep-last-checkpoints 1 {mode}"
    for said, listings, error in workers.run(2, _run_out_of_space, flags, saved):
        assert "could not save iteration 4" in said[1]
        assert "File too large" in said[1]
        assert listings == [["iter_0000003", "iter_0000002", "iter_0000001"], ["iter_0000005"], ["iter_0000005"]]
        assert "could not save iteration 6" in error
    assert listing(saved) == ["iter_0000005"]
    assert launch(f"{SMALL} --load {saved}").loaded.progress["iteration"] == 5


def _save_slowly(flags, folder):
    gate, write = threading.Event(), shards.write_shard
    shards.write_shard = lambda *arguments: gate.wait() and write(*arguments)
    if dist.get_rank() == 0:
        gate.set()
    with opened(flags) as (trainer, checkpoints, said):
        batches = batches_for(trainer)
        trainer.train_step(batches)
        checkpoints.save(trainer, "data")
        state = own_state(trainer)
        for _ in range(2):
            trainer.train_step(batches)
            checkpoints.poll()
        assert checkpoints_in(folder) == []
        dist.barrier()
        gate.set()
        while not said:
            trainer.train_step(batches)
            checkpoints.poll()
    return state.stored[0]


def test_a_slow_asynchronous_save_holds_the_state_of_its_own_step(tmp_path):
    stored = workers.run(2, _save_slowly, f"{FLAGS} --save {tmp_path} --async-save", tmp_path)
    loaded = launch(f"{FLAGS} --load {tmp_path}", 0, 2).loaded
    assert (loaded.progress["iteration"], loaded.stored) == (1, stored)


@pytest.mark.parametrize(("text", "expected"), [("\ufeff2\r\n", [2, 1]), ("9", [9, 3, 2, 1])])
def test_the_tracker_says_where_to_begin(saved, text, expected):
    (saved / TRACKER).write_text(text)
    assert [int(path.name.removeprefix("iter_")) for path in checkpoints_in(saved)] == expected


@pytest.mark.parametrize("text", ["", "3x", "iter_0000002", "0"])
def test_a_tracker_that_names_no_checkpoint_is_an_error_unless_a_step_is_given(saved, text):
    (saved / TRACKER).write_text(text)
    with pytest.raises(UserError, match=r"write there the iteration to load \(1, 2, 3\)"):
        checkpoints_in(saved)
    assert checkpoints_in(saved, 2) == [saved / "iter_0000002"]


def test_sha256sum_checks_the_small_files(saved):
    result = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=saved / "iter_0000003", capture_output=True)
    assert (result.returncode, result.stdout.count(b": OK")) == (0, 6)
