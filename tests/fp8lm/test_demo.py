import json
import math
import re

from megatron.fp8lm.cli import main


def test_the_demo_prints_both_losses_both_memory_figures_and_a_sample(capsys):
    assert main(["demo", "--train-iters", "20"]) == 0
    out = capsys.readouterr().out
    (bf16, bf16_bytes), (fp8, fp8_bytes) = (
        map(float, row)
        for row in re.findall(r"^(?:BF16|FP8) \(O\d\) +([\d.]+) +[\d.]+ MB +([\d.]+)", out, re.MULTILINE)
    )
    assert bf16 < 0.9 * math.log(512)
    assert abs(fp8 / bf16 - 1) < 0.03
    assert bf16_bytes == 18.0
    assert fp8_bytes < 5.5
    assert len(out.split("A sample from the FP8 model:\nReturn the")[1]) > 100


def test_sample_data_writes_text_and_chats_and_never_over_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatron.fp8lm.demo.sample_data.TEXT_BYTES", 50_000)
    assert main(["sample-data", str(tmp_path / "new")]) == 0
    corpus, chats = ((tmp_path / "new" / name).read_text().splitlines() for name in ("corpus.jsonl", "chats.jsonl"))
    assert all(json.loads(line)["text"] for line in corpus) and len(corpus) > 10
    assert {tuple(turn["role"] for turn in json.loads(line)["messages"]) for line in chats} == {("user", "assistant")}
    assert len(chats) == 200
    assert main(["sample-data", str(tmp_path / "new")]) == 2 and "corpus.jsonl exists" in capsys.readouterr().err
