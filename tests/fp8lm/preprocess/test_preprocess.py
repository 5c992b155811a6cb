import functools
import gzip
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from megatron.fp8lm import cli
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.preprocess import main

TOOL = Path(__file__).parents[3] / "tools" / "preprocess_data.py"
CLEAN = '{"text": "1 2"}\n{"text": "3"}\n'
FLAGS = ["--output-prefix", "out/corpus", "--tokenizer-type", "NullTokenizer", "--vocab-size", "100"]


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def preprocess(content, *flags, name="in.jsonl"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    main(["--input", name, *FLAGS, *map(str, flags)])
    return documents()


def documents(key="text"):
    dataset = IndexedDataset(f"out/corpus_{key}_document")
    return [dataset[index].tolist() for index in range(len(dataset))]


def output():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65_499, np.uint16), (65_500, np.int32)])
def test_the_files_equal_those_of_megatrons_builder(vocab_size, dtype):
    generator = random.Random(0)
    ids = [[], *([generator.randrange(vocab_size) for _ in range(generator.randrange(5))] for _ in range(50))]
    preprocess(json_lines(" ".join(map(str, row)) for row in ids), "--vocab-size", vocab_size, "--append-eod")
    builder = IndexedDatasetBuilder("theirs.bin", dtype=dtype)
    for row in ids:
        builder.add_document(np.array([*row, vocab_size - 1] if row else []), [len(row) + 1] if row else [])
    builder.finalize("theirs.idx")
    assert output() == {f"corpus_text_document{end}": Path(f"theirs{end}").read_bytes() for end in (".bin", ".idx")}


def test_token_id_70000_round_trips():
    assert preprocess(json_lines(["70000 1"]), "--vocab-size", 70_002, "--append-eod") == [[70_000, 1, 70_001]]


def test_one_worker_and_four_write_the_same_bytes(capsys):
    lines = [json.dumps({"text": f"{n % 97} {n % 89} " * (n % 3)}) if n % 9001 else "{" for n in range(70_000)]
    Path("in.jsonl").write_text("\n".join(lines))
    results = []
    for workers in ("1", "4"):
        main(["--input", "in.jsonl", *FLAGS, "--workers", workers, "--skip-bad-records"])
        results.append((output(), capsys.readouterr()))
    assert results[0] == results[1]
    assert "bad records skipped: 8" in results[0][1].out
    dataset = IndexedDataset("out/corpus_text_document")
    assert dataset[len(dataset) - 1].tolist() == [69_998 % 97, 69_998 % 89] * 2
    assert len(dataset.document_indices) == 70_000 - 8 + 1


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff" + CLEAN).encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        ("\n" + CLEAN.replace("\n", "\n \t\n")).encode(),
        CLEAN.strip().encode(),
        ('{"text": ""}\n' + CLEAN).encode(),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN[:9].encode(), mtime=0) + gzip.compress(CLEAN[9:].encode(), mtime=0),
    ],
    ids=["BOM", "CRLF", "CR", "joined", "blank lines", "no last newline", "empty text first", "UTF-16", "gzip"],
)
@pytest.mark.parametrize("name", ["in.jsonl", "unlabelled"])
def test_messy_files_read_like_clean_ones(content, name):
    assert preprocess(content, name=name) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"body": "4"}\n', r"no key 'text'; the line has \['body'\]"),
        (b'{"text": "4 \xff"}\n', "invalid UTF-8"),
        (b'{"text": "4 5', "invalid or cut-off JSON"),
        (b'{"text": null}\n', "'text' must be a string, not null"),
        (b"[\n", "a JSON array"),
        (b'"4"\n', "not a JSON object"),
        (b'{"text": "\\ud83d"}\n', "'text' holds half of a surrogate pair"),
        (b'{"text": "100"}\n', "token id 100"),
        (b'{"text": "' + b"4 " * 100 + b'"}\n', "the line is longer than the limit"),
    ],
    ids=["missing key", "bad UTF-8", "cut off", "null", "array", "string", "surrogate", "large id", "too long"],
)
def test_a_fault_is_named_by_file_and_line_or_skipped_and_counted(line, message, capsys, monkeypatch):
    monkeypatch.setattr("megatron.fp8lm.data.input_files.MAX_DOCUMENT_CHARACTERS", 100)
    content = CLEAN.encode() + b"\n" + line
    with pytest.raises(UserError, match=rf"in\.jsonl:4: {message}"):
        preprocess(content)
    assert output() == {}
    assert preprocess(content, "--skip-bad-records") == [[1, 2], [3]]
    printed = capsys.readouterr()
    assert "in.jsonl:4" in printed.err
    assert "bad records skipped: 1" in printed.out


def test_a_failed_run_keeps_the_earlier_output():
    preprocess(CLEAN)
    before = output()
    with pytest.raises(UserError, match=r"in\.jsonl:2"):
        preprocess('{"text": "9"}\n{', "--workers", 2)
    assert output() == before


def test_a_cut_off_gzip_can_be_skipped_but_a_corrupt_one_cannot():
    packed = gzip.compress(CLEAN.encode(), compresslevel=0)
    with pytest.raises(UserError, match=r"in\.gz:2: the file is cut off"):
        preprocess(packed[:-12], name="in.gz")
    assert preprocess(packed[:-12], "--skip-bad-records", name="in.gz") == [[1, 2]]
    with pytest.raises(UserError, match="gzip data is damaged"):
        preprocess(packed.replace(b'"3"', b'"4"'), "--skip-bad-records", name="in.gz")


@pytest.mark.parametrize(
    ("unit", "expected"), [("paragraph", [[1, 2], [3]]), ("line", [[1], [2], [3]]), ("file", [[1, 2, 3]])]
)
def test_plain_text_is_divided_as_asked(unit, expected, capsys):
    assert preprocess("\n1\r\n2\r\n \r\n\r\n3", "--text-documents", unit, name="in.txt") == expected
    assert f"in.txt as plain text, one document a {unit}" in capsys.readouterr().err


def test_bad_bytes_in_plain_text_are_named_by_their_own_line():
    with pytest.raises(UserError, match=r"in\.txt:4: invalid UTF-8"):
        preprocess(b"1\n\n2\n\xe9\n", name="in.txt")


def test_several_inputs_are_read_in_order_and_several_keys_written_apart():
    for name, number in (("b2.jsonl", 3), ("b1.jsonl", 2), ("c.jsonl", 1)):
        Path(name).write_text(json.dumps({"text": f"{number}", "title": f"{number}0"}))
    main(["--input", "c.jsonl", "b*.jsonl", *FLAGS, "--json-keys", "text", "title"])
    assert (documents(), documents("title")) == ([[1], [2], [3]], [[10], [20], [30]])


@pytest.mark.parametrize(
    ("content", "name", "flags", "message"),
    [
        ("", "in.jsonl", [], "no usable text"),
        (b"\xfd7zXZ\x00....", "in.jsonl.xz", [], "xz"),
        ("1,2\n", "in.csv", [], "looks like a table"),
        ("1\n", "in.txt", ["--json-keys", "a", "b"], "plain text"),
        (CLEAN, "in.jsonl", ["--input", "absent.jsonl"], "absent.jsonl: no such file"),
        (CLEAN, "in.jsonl", ["--workers", "0"], "--workers: must be a whole number above zero"),
        (CLEAN, "in.jsonl", ["--split-sentences"], "unrecognized arguments: --split-sentences"),
        (CLEAN, "in.jsonl", ["--output-prefix", "out/"], "must end in a name"),
        (CLEAN, "in.jsonl", ["--output-prefix", "in.jsonl/corpus"], "cannot write"),
    ],
)
def test_mistakes_are_named(content, name, flags, message):
    with pytest.raises(UserError, match=message):
        preprocess(content, *flags, name=name)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_output_and_no_workers(stop):
    command = [sys.executable, TOOL, "--input", "/dev/stdin", *FLAGS, "--workers", "2"]
    # A shell's background jobs, which these tests may be, pass on an ignored SIGINT.
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=interruptible) as process:
        # A pipe holds far less than this, so once it is written, chunks have come back from the workers.
        process.stdin.write(json_lines(["1 2 3 " * 1000] * 400).encode())
        process.stdin.flush()
        workers = psutil.Process(process.pid).children()
        process.send_signal(stop)
        process.wait(timeout=120)
        # The workers share this stderr, so it ends only when the last of them has.
        assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode in (130, -signal.SIGKILL)
    assert len(workers) >= 2
    assert not [name for name in output() if not name.endswith(".partial")]


def test_the_tool_exits_2_on_a_fault_and_never_imports_torch():
    Path("in.jsonl").write_text(CLEAN + "{")
    command = [sys.executable, TOOL, "--input", "in.jsonl", *FLAGS]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    lines = done.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    (message,) = (line for line in lines if not line.startswith("import time:"))
    assert (done.returncode, "in.jsonl:3" in message) == (2, True)
    assert ("numpy" in imported, "torch" in imported) == (True, False)


def test_what_is_lost_repeated_or_passed_over_is_named(tmp_path, capsys):
    (folder := tmp_path / "corpus").mkdir()
    (folder / "a.jsonl").write_text("{\n" * 12)  # more than are shown
    (folder / "_b.jsonl").write_text('{"text": "1"}\n')
    (folder / "c.jsonl.gz").write_bytes(gzip.compress(b'{"text": "1 2"}\n' * 50)[:-4])
    flags = f"--tokenizer-type NullTokenizer --vocab-size 9 --output-prefix {tmp_path}/out --skip-bad-records"
    assert cli.main(f"preprocess --input {folder} {folder}/a.jsonl {flags}".split()) == 0
    out, err = capsys.readouterr()
    assert f"{folder}/c.jsonl.gz is cut off: all from line 51 on is lost" in out
    assert f"more than once: 1, such as {folder}/a.jsonl" in err and f"1, such as {folder}/_b.jsonl" in err
