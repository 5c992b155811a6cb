import json
import re
from pathlib import Path

import pytest

from megatron.fp8lm.cli import main
from megatron.fp8lm.config import parse
from megatron.fp8lm.data import batches
from megatron.fp8lm.data.datasets import local_datasets
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.tokenizer import build_tokenizer
from tests.fp8lm.data.samples import write_tokens
from tests.fp8lm.tokenizer.test_tik_token import write as write_vocabulary

MODEL = """
    --num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 2 --global-batch-size 4
    --lr 1e-2 --lr-decay-style constant --eval-iters 0 --hidden-dropout 0 --attention-dropout 0
    --distributed-backend gloo
"""
NULL = "--tokenizer-type NullTokenizer --vocab-size 100"


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fp8lm(capsys):
    def run(words, status=0):
        capsys.readouterr()
        assert main(words.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("order", ["single", "cyclic", "cyclic --no-data-sharding"])
def test_each_sample_is_what_its_rank_reads_in_that_micro_batch(fp8lm, order):
    blend = f"2 {write_tokens('web')} 1 {write_tokens('code', seed=1)}"
    flags = f"{MODEL} {NULL} --train-iters 9 --global-batch-size 12 --gpus 3 --data-path {blend}"
    flags += f" --dataloader-type {order}"
    shown = {}
    for sample in fp8lm(f"show-step 5 pretrain {flags}").out.split("\n\n")[1:-1]:
        place = tuple(map(int, re.match(r"sample \d+: micro-batch (\d), data-parallel rank (\d)", sample).groups()))
        shown.setdefault(place, []).append(
            [int(word) for text in re.findall(r"\| (.*)", sample) for word in text.split()]
        )
    config = parse(f"{flags} --dry-run".split())
    train = local_datasets(config, build_tokenizer(config.tokenizer)).train
    assert len(shown) == 6
    for rank in range(3):
        options = {"micro_batch_size": 2, "dp_rank": rank, "dp_size": 3, "num_workers": 0, "pin_memory": False}
        for number, batch in zip(range(2), batches(train, consumed_samples=48, **options), strict=False):
            assert [ids[:-1] for ids in shown[number, rank]] == batch.tokens.tolist()
            assert [ids[1:] for ids in shown[number, rank]] == batch.labels.tolist()


def spikes_in_report(fp8lm):
    fp8lm("report m.jsonl --output report.html")
    return [int(step) for step in re.findall(r"<td>(\d+)[^<]*</td><td>loss</td>", Path("report.html").read_text())]


def test_a_planted_document_is_found_from_the_report_and_the_run_goes_on_past_it(fp8lm):
    run = f"""{MODEL} {NULL} --train-data-path corpus_text_document --train-iters 39 --log-interval 10
        --save run --load run --save-interval 10 --metrics-file m.jsonl"""
    preprocess = f"preprocess --input corpus.jsonl --output-prefix corpus --append-eod {NULL}"
    texts = [" ".join(str(at % 8) for at in range(15))] * 161
    texts[0] = ""  # which has a number, and no tokens
    write_lines("corpus.jsonl", ({"text": text} for text in texts))
    fp8lm(preprocess)
    # The order depends on the lengths alone, so this document comes late, when the model has learnt to count.
    config = parse(run.split())
    line = int(local_datasets(config, build_tokenizer(config.tokenizer)).train.pieces(105)[0].place.split()[1])
    texts[line - 1] = "0" + " 77" * 14
    write_lines("corpus.jsonl", ({"text": text} for text in texts))
    fp8lm(preprocess)
    fp8lm(f"pretrain {run}")

    [step] = spikes_in_report(fp8lm)
    shown = fp8lm(f"show-step {step} --load run")
    suspect = shown.out.split("The least usual samples")[1].splitlines()[1]
    assert suspect.endswith(f"corpus_text_document, document {line}") and not shown.err
    assert f"document {line}, tokens 0 to 15\n  | {texts[line - 1]} 99\n" in shown.out

    said = fp8lm(f"pretrain {run} --ckpt-step {(step - 1) // 10 * 10} --iterations-to-skip {step}").out
    assert "resumed at iteration 20" in said and f"iteration {step} is left out" in said
    assert spikes_in_report(fp8lm) == [] and read_metrics(Path("m.jsonl")).steps[-1]["iteration"] == 39

    assert "there is no step 40" in fp8lm("show-step 40 --load run", status=2).err
    write_tokens("corpus_text_document", documents=200)
    assert "may have seen other documents" in fp8lm(f"show-step {step} --load run").err


def test_tuning_examples_are_named_by_line_and_their_text_cannot_steer_the_terminal(fp8lm):
    tokenizer = f"--tokenizer-type TikTokenizer --tokenizer-model {write_vocabulary('v.json')} --vocab-size 1270"
    fp8lm(f"pretrain {MODEL} {tokenizer} --seq-length 96 --mock-data --train-iters 1 --save base")
    Path("chats").mkdir()
    answer = "\x1b[2J\r\u202e\x9b\nsample 9: é"
    write_lines("chats/a.jsonl", ({"instruction": f"Q{line}", "output": answer} for line in range(1, 7)))
    flags = "--load base --data-path chats --split 1 --epochs 1 --no-packing --global-batch-size 4 --no-bf16"
    fp8lm(f"sft {flags} --save tuned --iterations-to-skip 1 --distributed-backend gloo --metrics-file m.jsonl")
    assert [step["iteration"] for step in read_metrics(Path("m.jsonl")).steps] == [2]
    shown = [fp8lm(f"show-step {step} --load tuned").out for step in (1, 2)]
    assert shown[1] == fp8lm(f"show-step 2 sft {flags}").out and shown[1].count("(padding)") == 2
    found = re.findall(r"  chats/a\.jsonl, line (\d), tokens.*?Q(\d)", "".join(shown), re.DOTALL)
    assert sorted(found) == [(str(line), str(line)) for line in range(1, 7)]
    assert "\\x1b[2J\\r\\u202e\\x9b\n  | sample 9: é" in shown[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [("0 --load run", "from 1 on"), ("3", "from 1 on"), ("3 --load absent", "holds no checkpoint")],
)
def test_mistakes_are_named(fp8lm, words, message):
    assert message in fp8lm(f"show-step {words}", status=2).err
