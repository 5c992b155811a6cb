"""Blends of more shards than a process may open, and blends that come in a file."""

import gc
import json
import os
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
from megatron.core.datasets.gpt_dataset import GPTDataset

from megatron.fp8lm.data import check_data, mapping
from megatron.fp8lm.data.datasets import local_datasets
from megatron.fp8lm.data.index_cache import cached_indices, content_hash
from megatron.fp8lm.errors import UserError
from tests.fp8lm.data.samples import contents, megatrons, run, write_tokens

SHARDS = 100


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return [write_tokens(folder / f"s{shard}", documents=20, seed=shard) for shard in range(SHARDS)]


@pytest.fixture
def few_descriptors():
    """Room for fewer than one a shard."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    gc.collect()
    limit = 4 * psutil.Process().num_fds() // 3 + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    yield limit
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture(scope="module")
def expected(shards, tmp_path_factory):
    blend = shards, [1.0] * SHARDS
    return contents(
        megatrons(GPTDataset, [400, 0, 0], tmp_path_factory.mktemp("c"), blend_per_split=[blend, None, None])[0], 400
    )


@pytest.mark.parametrize("flags", [(), ("--no-mmap-bin-files",)], ids=["mapped", "read"])
def test_a_blend_needs_no_descriptor_for_each_shard(shards, expected, few_descriptors, flags):
    words = [word for prefix in shards for word in (1, prefix)]
    train = local_datasets(*run("--train-data-path", *words, *flags, train_iters=100)).train
    assert contents(train, 400) == expected


def test_a_shard_without_a_descriptor_is_never_read_through_its_old_index(tmp_path, few_descriptors):
    prefixes = [write_tokens(tmp_path / f"s{shard}", documents=3) for shard in range(few_descriptors // 4 + 1)]
    config, tokenizer = run("--train-data-path", *prefixes, "--no-mmap-bin-files", train_iters=1)
    held, *_, reopened = local_datasets(config, tokenizer).train.datasets
    expected = contents(held, 2)
    os.utime(prefixes[-1] + ".bin", (0, 0))
    assert contents(reopened, 2) == expected
    for prefix in prefixes:
        write_tokens(prefix, seed=5)
    assert contents(held, 2) == expected
    with pytest.raises(UserError, match=r"(replaced|overwritten) while the job was reading it"):
        reopened[0]


def test_too_many_maps_are_refused_at_start_up(shards, monkeypatch):
    monkeypatch.setattr(mapping, "max_map_count", lambda: 10_000 + 3 * SHARDS - 1)
    with pytest.raises(UserError, match=r"100 datasets need up to 300 memory maps, and vm\.max_map_count is 10,299"):
        check_data(*run("--train-data-path", *shards))


def test_a_map_lives_as_long_as_a_view_of_it(tmp_path):
    (tmp_path / "mapped").write_bytes(b"abcd")
    with open(tmp_path / "mapped", "rb") as file:
        view = np.frombuffer(mapping.map_file(file.fileno()), np.uint8, 2, 1)
    (tmp_path / "mapped").unlink()
    gc.collect()
    assert (view.tobytes(), view.flags.writeable) == (b"bc", False)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del view
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_cache_of_version_1_is_still_read(tmp_path):
    for name, values in {"a": [1, 2], "b": [[3], [4]]}.items():
        np.save(tmp_path / f"v1-{content_hash('key')[:32]}-{name}.npy", np.array(values, np.int32))
    loaded = cached_indices(tmp_path, "key", ("a", "b"), pytest.fail, required=True)
    assert [array.tolist() for array in loaded] == [[1, 2], [[3], [4]]]


def test_a_blend_in_a_file_is_the_blend_on_the_command_line(tmp_path):
    path = tmp_path / "blend"
    path.write_text("\ufeff0.7 web\r\n\r\n0.3\tcode")
    config, _ = run("--data-args-path", path, "--split", "9,1")
    assert (config.data.data_path, config.data.split) == (("0.7", "web", "0.3", "code"), "9,1")
    path.write_text(json.dumps({"train": [0.7, "web", "0.3", "my code"], "valid": "a  b", "test": None}))
    data = run("--per-split-data-args-path", path)[0].data
    assert data.train_data_path == ("0.7", "web", "0.3", "my code")
    assert (data.valid_data_path, data.test_data_path) == (("a", "b"), ())


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("--data-args-path F", " \n", "names no dataset"),
        ("--data-args-path F.absent", "", "cannot be read"),
        ("--data-args-path F --data-path a", "b", "exclude each other"),
        ("--per-split-data-args-path F --valid-data-path a", '{"train": "b"}', "exclude each other"),
        ("--per-split-data-args-path F", '{"train": "a", "validation": "b"}', "key 'validation' is none"),
        ("--per-split-data-args-path F", '{"train": [[1, "a"]]}', "a flat list"),
        ("--per-split-data-args-path F", "[" * 100_000, "not valid JSON"),
        ("--data-args-path F", "1 a\n\n1 b\nc\n1 d", "line 4 has 'c' in place of a weight"),
        ("--data-args-path F", "1 a\r\n2\r\n", "line 2 ends with a weight"),
        ("--data-args-path F", "# the web\n1 a", "line 1 has a comment"),
        ("--data-args-path F", "a\nb\0", "line 2 has .* cannot be a file's name"),
        ("--per-split-data-args-path F", '{"train": "a", "test": ["\\ud800"]}', '"test" has .* a file.s name'),
    ],
    ids=range(12),
)
def test_a_bad_blend_file_is_one_mistake(tmp_path, flags, content, message):
    (tmp_path / "f").write_text(content)
    with pytest.raises(UserError, match=message) as raised:
        run(*flags.replace("F", str(tmp_path / "f")).split())
    assert "mistakes" not in str(raised.value)
