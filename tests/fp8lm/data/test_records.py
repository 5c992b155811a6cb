"""Parquet, Zstandard and folders read like the JSON Lines that they hold."""

import datetime
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from megatron.fp8lm.data.input_files import Fault, expand_paths
from megatron.fp8lm.data.records import Inputs, read_json_records, read_records
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.evaluation.perplexity import text_corpus
from megatron.fp8lm.preprocess import main
from megatron.fp8lm.tokenizer.null import NullTokenizer

ROWS = [{"text": f"{n % 90} {n % 7}", "id": n} for n in range(150)]


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return path


def parquet(table, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table) if isinstance(table, list) else table, sink, **options)
    return sink.getvalue().to_pybytes()


def tokens(*inputs):
    main(["--input", *inputs, "--output-prefix", "out/c", "--tokenizer-type", "NullTokenizer", "--vocab-size", "100"])
    return [Path(f"out/c_text_document.{suffix}").read_bytes() for suffix in ("bin", "idx")]


SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\x00\x00\x00abcd"
FORMS = {
    "a.parquet": parquet(ROWS, row_group_size=70, compression="zstd"),
    "unlabelled": parquet(ROWS),
    "a.jsonl.zst": zstandard.compress(lines(ROWS)),
    "frames.zst": SKIPPABLE_FRAME + zstandard.compress(lines(ROWS)[:99]) + zstandard.compress(lines(ROWS)[99:]),
    "array.json.zst": zstandard.compress(json.dumps(ROWS, indent=1).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_tokens_and_records_of_its_json_lines(name):
    assert tokens(write(name, FORMS[name])) == tokens(write("plain.jsonl", lines(ROWS)))
    assert [record.fields for record in read_json_records(name)] == ROWS


def test_a_folder_is_its_shards_in_order_without_what_lies_beside_them():
    write("corpus/b/0.parquet", parquet(ROWS[50:100]))
    write("elsewhere/0.jsonl.zst", zstandard.compress(lines(ROWS[100:])))
    write("corpus/a.json.gz", gzip.compress(lines(ROWS[:50])))
    os.symlink("../elsewhere", "corpus/c")
    os.symlink("..", "corpus/b/loop")
    for name in ("README.md", "_SUCCESS", ".cache/x.jsonl", "dataset_infos.json", "plot.png"):
        write(f"corpus/{name}", b"not data")
    assert tokens("corpus") == tokens(write("plain.jsonl", lines(ROWS)))
    scored = [text_corpus(path, NullTokenizer(100), 8, 8, None).requests for path in ("corpus", "plain.jsonl")]
    assert scored[0] == scored[1]
    write("corpus/more.jsonl.xz", b"")
    with pytest.raises(UserError, match=r"holds corpus/more\.jsonl\.xz, which is not"):
        expand_paths(["corpus"])
    with pytest.raises(UserError, match="a directory with no"):
        expand_paths(["out"])


def test_a_cut_off_zstandard_file_is_a_fault_and_a_corrupt_one_an_error():
    packed = zstandard.ZstdCompressor(write_checksum=True).compress(lines(ROWS))
    for end in (6, len(packed) // 2, len(packed) - 1):
        assert list(read_json_records(write("a.zst", packed[:end])))[-1].reason == "the file is cut off here"
    with pytest.raises(UserError, match="Zstandard data is damaged"):
        list(read_json_records(write("a.zst", packed[:-1] + bytes([packed[-1] ^ 1]))))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (parquet(ROWS)[:-20], "damaged or cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "damaged or cut off"),
        (parquet(ROWS, compression="none", write_page_checksum=True).replace(b"17 3", b"17 4"), "damaged or cut off"),
        (parquet([{"content": "1"}]), r"no column 'text'; it has \['content'\]"),
        (parquet([{"text": "1"}, {"text": None}]), r"a\.parquet:2: 'text' must be a string, not null"),
        (parquet([{"text": b"1"}, {"text": b"\xff"}]), r"a\.parquet:2: invalid UTF-8"),
        (parquet(pyarrow.table({"text": pyarrow.array([b"1", b"\xff"]).view("string")})), ":2: invalid UTF-8"),
    ],
    ids=["cut off", "pointer", "checksum", "column", "null", "bytes", "string"],
)
def test_a_bad_parquet_file_is_named(content, message):
    with pytest.raises(UserError, match=message):
        tokens(write("a.parquet", content))


def test_a_struct_does_not_gain_the_fields_of_other_rows():
    rows = [{"call": {"city": "Oslo"}, "on": datetime.date(2020, 1, 2)}, {"call": {"n": [1]}, "on": None}]
    read = [record.fields for record in read_json_records(write("a.parquet", parquet(rows)))]
    assert read == [{"call": {"city": "Oslo"}, "on": "2020-01-02"}, {"call": {"n": [1]}, "on": None}]


@pytest.mark.parametrize("name", ["one_row_group.parquet", "a.jsonl.zst"])
def test_memory_does_not_grow_with_the_file(name):
    rows = [{"text": os.urandom(2000).hex()} for _ in range(8000)]  # 32 MB
    pages = {"use_dictionary": False, "write_batch_size": 64, "compression": "none"}
    write(name, parquet(rows, **pages) if name.endswith("parquet") else zstandard.compress(lines(rows), 1))
    before, held = pyarrow.total_allocated_bytes(), []
    tracemalloc.start()
    try:
        for record in read_records(Inputs((name,))):
            assert not isinstance(record, Fault)
            held.append(pyarrow.total_allocated_bytes() - before)
        assert len(held) == len(rows)
        assert max(held) + tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
