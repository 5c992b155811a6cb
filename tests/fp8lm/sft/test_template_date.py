import json
import os
from unittest import mock

import pytest

from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from megatron.fp8lm.sft import template_date
from megatron.fp8lm.sft.template import ChatTemplate
from tests import workers
from tests.fp8lm.published import CHAT, _call, imported, refusal, run, write_lines

DATED = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'undated' }}" + CHAT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dated")
    imported("llama", folder, template=DATED, num_hidden_layers=1)
    write_lines(folder / "data.jsonl", [{"prompt": f"{n}?", "completion": "ab"[n % 2]} for n in range(6)])
    return folder


def sft(folder, save):
    return (
        f"sft --load {folder}/checkpoint --save {save} --train-data-path {folder}/data.jsonl --seq-length 64 "
        f"--global-batch-size 2 --train-iters 3 --log-interval 1 --metrics-file {save}.jsonl --distributed-backend gloo"
    )


def on(day):
    return mock.patch.object(template_date, "today", lambda: day)


def losses(save):
    return [json.loads(line)["lm_loss"] for line in save.with_suffix(".jsonl").read_text().splitlines()]


def test_a_run_resumed_on_another_day_reads_the_same_tokens(folder, tmp_path):
    with on("2031-03-01"):
        run(f"{sft(folder, tmp_path / 'parts')} --exit-interval 1")
    with on("2031-04-02"):
        assert "with the date 2031-03-01" in run(sft(folder, tmp_path / "parts"))
        run(f"{sft(folder, tmp_path / 'whole')} --chat-template-date 2031-03-01")
        run(sft(folder, tmp_path / "later"))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole") != losses(tmp_path / "later")


def test_a_run_that_began_without_a_date_goes_on_without_one(folder, tmp_path):
    with mock.patch.object(template_date.TemplateDate, "apply", lambda self, tokenizer: tokenizer):
        run(f"{sft(folder, tmp_path / 'parts')} --exit-interval 1")
    said = run(sft(folder, tmp_path / "parts"))
    assert "resumed at iteration 1" in said and "with the date" not in said


def _start_around_midnight(command):
    with on(f"2031-03-0{1 + int(os.environ['RANK'])}"):
        return _call(command)


def test_ranks_that_start_on_different_days_agree_and_generate_takes_their_date(folder, tmp_path):
    by_rank = workers.run(2, _start_around_midnight, sft(folder, tmp_path / "run"), join=False)
    assert [status for status, *_ in by_rank] == [0, 0], by_rank
    tokenizer = Checkpoint(checkpoints_in(tmp_path / "run")[0]).tokenizer()
    day = tokenizer.settings[template_date.SETTING]
    assert day in ("2031-03-01", "2031-03-02")

    prompts, original = [], ChatTemplate.prompt

    def noted(template, conversation):
        prompts.append(original(template, conversation))
        return prompts[-1]

    with mock.patch.object(ChatTemplate, "prompt", noted), on("2040-01-05"):
        for load in (f"{tmp_path}/run", f"{tmp_path}/run --chat-template-date 2033-12-24", f"{folder}/checkpoint"):
            run(f"generate --load {load} --chat --prompt Hi --max-new-tokens 1")
    assert [tokenizer.decode(ids)[:11] for ids in prompts] == [f"{day[-2:]} Mar 2031", "24 Dec 2033", "05 Jan 2040"]


def test_a_date_that_cannot_be_used_is_refused(folder, tmp_path):
    assert "is not a date" in refusal(f"{sft(folder, tmp_path)} --chat-template-date 2031-02-30")
    assert "never calls" in refusal(f"{sft(folder, tmp_path)} --chat-template-date 2031-02-03 --chat-template plain")
