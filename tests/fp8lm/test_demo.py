import json
import math
import re

from megatron.fp8lm.cli import main


def test_the_demo_prints_both_losses_both_memory_figures_and_a_sample(capsys):
    assert main(["demo", "--train-iters", "20"]) == 0
    out = capsys.readouterr().out
    bf16, fp8 = map(float, re.findall(r"^(?:BF16|FP8) \(O\d\) +1 +([\d.]+) ", out, re.MULTILINE))
    assert bf16 < 0.9 * math.log(512)
    assert abs(fp8 / bf16 - 1) < 0.03
    assert float(re.search(r"memory ([\d.]+)x", out)[1]) < 5.5 / 18
    assert len(out.split("A sample from the FP8 model:\nReturn the")[1]) > 100


def test_sample_data_writes_text_and_chats_and_never_over_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatron.fp8lm.demo.sample_data.TEXT_BYTES", 50_000)
    assert main(["sample-data", str(tmp_path / "new")]) == 0
    corpus, chats = ((tmp_path / "new" / name).read_text().splitlines() for name in ("corpus.jsonl", "chats.jsonl"))
    assert all(json.loads(line)["text"] for line in corpus) and len(corpus) > 10
    assert {tuple(turn["role"] for turn in json.loads(line)["messages"]) for line in chats} == {("user", "assistant")}
    assert len(chats) == 200
    assert main(["sample-data", str(tmp_path / "new")]) == 2 and "corpus.jsonl exists" in capsys.readouterr().err
