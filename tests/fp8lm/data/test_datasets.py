import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.datasets.gpt_dataset import GPTDataset, MockGPTDataset
from megatron.core.datasets.utils import get_blend_from_list

from megatron.fp8lm.data import build_datasets
from megatron.fp8lm.data.builder import build_splits
from megatron.fp8lm.data.sources import resolve_sources
from megatron.fp8lm.errors import UserError
from tests.fp8lm.data.samples import contents, megatrons, run, write_tokens


@pytest.fixture(autouse=True)
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def web(tmp_path):
    return write_tokens(tmp_path / "web")


@pytest.fixture
def code(tmp_path):
    return write_tokens(tmp_path / "code", seed=1)


def build(*paths, flags=(), **settings):
    return build_datasets(*run("--data-path", *paths, "--split", "8,1,1", *flags, **settings))


def assert_same_samples(ours, theirs, sizes):
    for our, their, size in zip((ours.train, ours.valid, ours.test), theirs, sizes, strict=True):
        assert (our is None) == (their is None)
        if our is not None:
            assert contents(our, size) == contents(their, size)


@pytest.mark.parametrize(
    ("words", "train_iters"),
    [("WEB", 10), ("WEB", 90), ("WEB CODE", 10), ("3 WEB 1 CODE", 90), ("1.0 WEB", 10)],
)
def test_samples_come_in_megatrons_order_built_and_cached(tmp_path, web, code, words, train_iters):
    paths = [{"WEB": web, "CODE": code}.get(word, word) for word in words.split()]
    sizes = [4 * train_iters, 8, 8]
    theirs = megatrons(GPTDataset, sizes, tmp_path / "theirs", blend=get_blend_from_list(paths), split="8,1,1")
    for flags in ((), ("--no-mmap-bin-files",)):
        ours = build(*paths, train_iters=train_iters, flags=("--data-cache-path", tmp_path / "ours", *flags))
        assert_same_samples(ours, theirs, sizes)


def test_a_path_for_each_split_gives_megatrons_samples(tmp_path, web, code):
    ours = build_datasets(*run("--train-data-path", 2, web, 1, code, "--valid-data-path", code))
    blends = [([web, code], [2.0, 1.0]), ([code], None), None]
    assert_same_samples(ours, megatrons(GPTDataset, [40, 8, 8], tmp_path / "c", blend_per_split=blends), [40, 8, 8])


def test_mock_data_is_megatrons(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.core.datasets.gpt_dataset.MockGPTLowLevelDataset.size", 30)
    theirs = megatrons(MockGPTDataset, [40, 8, 8], tmp_path)
    assert_same_samples(build_datasets(*run("--mock-data")), theirs, [40, 8, 8])


@pytest.mark.parametrize("weighted", [False, True])
def test_splits_that_are_not_evaluated_are_not_built(tmp_path, weighted):
    tiny = write_tokens(tmp_path / "tiny", documents=2)
    datasets = build(*([1, tiny, 1, tiny] if weighted else [tiny]), eval_iters=0)
    assert (len(datasets.train) >= 40, datasets.valid, datasets.test) == (True, None, None)


def test_a_blend_of_many_datasets_fills_a_small_validation_set(tmp_path, web):
    others = [word for seed in range(30) for word in (1, write_tokens(tmp_path / f"part{seed}", seed=seed))]
    assert len(contents(build(1000, web, *others).valid, 8)) == 8


def test_eod_mask_loss_masks_what_follows_the_end_of_a_document(web):
    train = build(web, flags=["--eod-mask-loss"]).train
    tokens, mask = (torch.stack([train[i][name] for i in range(len(train))]) for name in ("tokens", "loss_mask"))
    assert (tokens == 99).any()
    assert torch.equal(mask, (tokens != 99).float())


def test_an_id_beyond_the_vocabulary_is_named_when_the_probes_miss_it(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.fp8lm.data.token_files._PROBES", 2)
    monkeypatch.setattr("megatron.fp8lm.data.token_files._PROBE_BYTES", 8)
    prefix = write_tokens(tmp_path / "web")
    tokens = np.fromfile(prefix + ".bin", np.uint16)
    tokens[100:300] = 100
    tokens.tofile(prefix + ".bin")
    train = build(prefix).train
    with pytest.raises(UserError, match=r"web\.bin holds token id 100"):
        contents(train, len(train))


def test_the_fingerprint_changes_exactly_when_the_order_does(tmp_path, web, code):
    moved = str(tmp_path / "moved")
    for suffix in (".bin", ".idx"):
        shutil.copy(web + suffix, moved + suffix)
    runs = [build(web, train_iters=iters) for iters in (10, 20, 40, 45, 60, 90)]
    runs += [build(moved), build(web, eval_iters=0), build(web, seed=8), build(code)]
    runs += [build(1, web, 1, code), build(2, moved, 2, code, train_iters=20), build(1, web, 2, code)]
    orders = [str(contents(datasets.train, 40)) for datasets in runs]
    assert 1 < len(set(orders)) < len(orders)
    for one, one_order in zip(runs, orders, strict=True):
        for other, other_order in zip(runs, orders, strict=True):
            assert (one.fingerprint == other.fingerprint) == (one_order == other_order)


def test_the_cache_is_reused_but_not_for_new_data_at_the_same_path(tmp_path, web, code):
    def stamps():
        return {path: path.stat().st_ino for path in Path(web, "cache").rglob("*.indices")}

    build(web)
    before = stamps()
    build(web)
    assert before
    assert stamps() == before
    write_tokens(web, seed=1)
    assert contents(build(web).train, 40) == contents(build(code).train, 40)


class Marker:
    """Creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("damage", ["truncated", "empty", "missing", "pickle", "object array"])
def test_a_damaged_cache_is_rebuilt_and_never_unpickled(tmp_path, web, code, damage):
    flags = ("--data-cache-path", tmp_path / "cache")
    expected = contents(build(1, web, 1, code, flags=flags).train, 40)
    marker = Marker(tmp_path / "ran")
    for path in sorted((tmp_path / "cache").iterdir())[::2]:
        content = path.read_bytes()
        path.unlink()
        if damage == "pickle":
            np.array([marker]).dump(path)
        elif damage == "object array":
            with path.open("wb") as file:
                np.save(file, np.array([marker]), allow_pickle=True)
        elif damage != "missing":
            path.write_bytes(content[:-4] if damage == "truncated" else b"")
    assert contents(build(1, web, 1, code, flags=flags).train, 40) == expected
    assert not os.path.exists(marker.path)


def test_a_read_only_data_directory_works(tmp_path, web, caplog):
    (tmp_path / "locked").mkdir()
    locked = write_tokens(tmp_path / "locked" / "web")
    Path(locked).touch()  # Permissions do not stop root; a file where the cache directory would go does.
    (tmp_path / "locked").chmod(0o555)
    try:
        assert contents(build(locked).train, 40) == contents(build(web).train, 40)
    finally:
        (tmp_path / "locked").chmod(0o755)
    assert "cannot cache sample indices" in caplog.text
    assert "path_to_cache" not in caplog.text


def test_a_cache_path_that_cannot_be_written_is_an_error(web):
    with pytest.raises(UserError, match="cannot write to --data-cache-path"):
        build(web, flags=("--data-cache-path", web + ".bin/cache"))


def test_ranks_succeed_together_and_fail_together(tmp_path, web, code):
    command = [sys.executable, "-m", "tests.fp8lm.data.two_ranks", str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=600)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    alone = contents(build(1, web, 2, code).train, 40)
    for outcome in (first, second):
        assert outcome["shared cache"] == outcome["a cache each"] == outcome["after failures"] == alone
        assert "absent.idx does not exist" in outcome["rank 0 lacks a file"]
        assert "absent.idx does not exist" in outcome["rank 1 lacks a file"]
        assert "see different training data" in outcome["different data"]
    assert second["rank 0 lacks a file"].startswith("on rank 0")


BOTH_READERS = pytest.mark.parametrize("flags", [(), ("--no-mmap-bin-files",)], ids=["mapped", "read"])


@BOTH_READERS
def test_a_job_keeps_its_data_when_the_files_are_touched_replaced_or_deleted(web, flags):
    train = build(web, flags=flags).train
    expected = contents(train, 20)
    for change in (
        lambda: os.utime(web + ".bin", (0, 0)),
        lambda: write_tokens(web, seed=5),
        lambda: os.remove(web + ".bin"),
    ):
        change()
        assert contents(train, 20) == expected


@BOTH_READERS
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize(
    "change", [lambda old: b"", lambda old: old[:40] + old[42:] + old[40:42]], ids=["cut", "edited"]
)
def test_a_job_stops_when_its_files_are_written_in_place(web, flags, suffix, change):
    path = Path(web + suffix)
    os.utime(path, (0, 0))  # a file system's clock may not tick within this test
    train = build(web, flags=flags).train
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match="overwritten while the job was reading it"):
        train[0]


def test_files_that_are_replaced_between_their_check_and_their_opening_are_refused(web):
    config, tokenizer = run("--data-path", web, "--split", "8,1,1")
    sources = resolve_sources(config, tokenizer)
    write_tokens(web, seed=5)
    with pytest.raises(UserError, match="while the job was"):
        build_splits(config, sources, tokenizer)
