"""A mixture through the commands: what `pretrain` logs and `report` draws, and `sft`, `eval` and `generate`."""

import json
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.in_process import open_saved, saved_logits
from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from megatron.fp8lm.inference.scoring import score
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.training.interval import flops_per_token
from tests import workers
from tests.fp8lm.checkpoint.launches import opened
from tests.fp8lm.command_lines import resolved
from tests.fp8lm.experts.runs import DEEPSEEK, EP2, O4, SWITCH
from tests.fp8lm.published import _call, refusal, run, save_tokenizer, write_lines
from tests.released.write import MODEL
from tests.training_runs import PP, TP, sample

LAYERS = ["decoder.layers.0", "decoder.layers.2"]
SAVED = Path(__file__).with_name("format_2")
SAVED_MODEL = f"""
    {MODEL} --mock-data --opt-level O4 --swiglu --disable-bias-linear --num-experts 4 --moe-ffn-hidden-size 8
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias
"""
TEXT = "Four experts share a layer, and each token picks some of them. " * 3


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of three steps with a capacity, and their log."""
    folder = tmp_path_factory.mktemp("mixture")
    save_tokenizer(folder)
    log = run(f"""
        pretrain {DEEPSEEK} {O4} --num-layers 3 --moe-layer-freq 2 --hidden-size 64 --num-attention-heads 4
        --seq-length 128 --micro-batch-size 2 --train-iters 3 --lr 1e-3 --init-method-std 0.1 --moe-z-loss-coeff 0.01
        --moe-expert-capacity-factor 1 --mock-data --tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}
        --eval-iters 0 --num-workers 0 --log-interval 1 --health-interval 2 --distributed-backend gloo
        --save {folder}/model --metrics-file {folder}/metrics.jsonl --tensorboard-dir {folder}/events
    """)
    return folder, log


def test_load_and_balance_reach_every_output(trained):
    folder, log = trained
    first, surveyed, last = (json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines())
    assert "expert_load" not in first and list(surveyed["expert_load"]) == LAYERS
    load = torch.tensor(list(last["expert_load"].values())).double()
    imbalance = load.amax(1) / load.mean(1)
    assert list(last["by_layer"]["expert_imbalance"].values()) == pytest.approx(imbalance.tolist(), rel=1e-5)
    assert last["expert_imbalance"] == pytest.approx(imbalance.mean()) and last["idle_experts"] == (load == 0).sum()
    assert 0 < last["dropped_share"] == pytest.approx(1 - load.sum() / (len(LAYERS) * 2 * 128 * 3))
    assert 1 < last["seq_load_balancing_loss"] < 1.5 and "load_balancing_loss" not in last

    line = [line for line in log.splitlines() if "lm loss:" in line][-1]
    events = EventAccumulator(str(folder / "events")).Reload()
    for key in "seq_load_balancing_loss", "z_loss", "expert_imbalance", "idle_experts":
        name = key if key.endswith("loss") else key.replace("_", " ")
        assert float(re.search(rf"\| {name}: (\S+)", line)[1]) == pytest.approx(last[key], rel=1e-3)
        assert events.Scalars(name.replace(" ", "-"))[-1].value == pytest.approx(last[key])

    run(f"report {folder} --output {folder}/report.html")
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("<h2>Experts</h2>", "Choices dropped", "Tokens of each expert at iteration 3"))
    assert f"{load.max():#.5g} in layer" in page


def test_the_report_drops_a_load_that_a_restart_abandoned_and_refuses_a_ragged_one(tmp_path):
    steps = [{"iteration": 2, "lm_loss": 1, "expert_load": {"a": [1, 2]}}, {"iteration": 3, "lm_loss": 1}]
    assert read_metrics(write_lines(tmp_path / "m", steps)).expert_load.iteration == 2
    assert read_metrics(write_lines(tmp_path / "m", [*steps, {"iteration": 2, "lm_loss": 1}])).expert_load is None
    write_lines(tmp_path / "m", [steps[0] | {"expert_load": {"a": [1, 2], "b": [3]}}])
    assert "line 1: the layers of expert_load differ" in refusal(f"report {tmp_path}/m --output {tmp_path}/r.html")


def test_flops_count_the_experts_that_a_token_passes():
    mixture = "--num-experts 16 --moe-router-topk 3 --moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 64"
    assert flops_per_token(resolved(mixture).model, 100) == flops_per_token(
        resolved("--ffn-hidden-size 160").model, 100
    )


def test_tuning_counts_the_examples_tokens_alone(trained):
    folder, _ = trained
    data = write_lines(folder / "data.jsonl", [{"instruction": "a" * n, "output": "b"} for n in (1, 2, 3)])
    log = run(f"""
        sft --load {folder}/model --train-data-path {data} --epochs 1 --no-packing --global-batch-size 4 --num-workers 0
        --moe-expert-capacity-factor 8 --moe-per-layer-logging --metrics-file {folder}/tuned.jsonl
        --distributed-backend gloo
    """)
    (step,) = read_metrics(folder / "tuned.jsonl").steps
    tokens = sum(len(f"#user\n{'a' * n}#\n#assistant\nb") for n in (1, 2, 3))  # each # is one special token
    load = read_metrics(folder / "tuned.jsonl").expert_load.layers
    assert [sum(counts) for counts in load.values()] == [3 * tokens] * 2 and "dropped share: 0.00%" in log
    assert step["by_layer"]["z_loss"].layers == tuple(LAYERS)


def test_eval_and_generate_drop_no_token_and_the_cache_changes_no_text(trained):
    folder, _ = trained
    flags = f"--load {folder}/model --distributed-backend gloo"
    cached, plain = (_call(f"generate {flags} --no-bf16 --max-new-tokens 12 {more}") for more in ("", "--no-kv-cache"))
    assert cached[:2] == plain[:2] and not cached[0] and "No token is dropped here" in cached[2]
    (folder / "text.txt").write_text(TEXT)
    assert "text.txt" in run(f"eval {flags} --text {folder}/text.txt")


def _scores(variants):
    """Three batches, which two replicas cannot share evenly, and the last logits with a cache and without."""
    found, tokens = [], sample(0, 9)[None]
    for flags in variants:
        with open_saved(f"{flags} --distributed-backend gloo") as model:
            requests = [([1, 2 + n], [3 + n] * (2 + n)) for n in range(3)]
            found.append([each.log_likelihood for each in score(model, requests, batch_tokens=1)])
            whole, cache = saved_logits(model, tokens), model.new_cache()
            pieces = [model.hidden(piece, cache) for piece in tokens.split((8, 1, 1), 1)]
            if whole is not None and model.config.precision.dtype == "fp32":
                torch.testing.assert_close(next(model.logits(pieces[-1][0])), whole[:, -1], rtol=1e-4, atol=1e-4)
    return found


def test_saved_mixtures_score_alike_under_every_layout(trained, tmp_path):
    with opened(f"{SWITCH} --num-layers 2 --init-method-std 0.15 --save {tmp_path}") as (trainer, checkpoints, _):
        trainer.iteration = 1
        checkpoints.save(trainer, "data")
    deep, biased = f"--load {trained[0]}/model --no-bf16", f"--load {tmp_path}"
    cases = [(deep, f"{EP2} {TP}"), (deep, "--expert-model-parallel-size 4"), (biased, f"{EP2} {PP}"), (biased, TP)]
    alone = dict(zip((deep, biased), _scores([deep, biased]), strict=True))
    for found in workers.run(4, _scores, [" ".join(case) for case in cases]):
        assert found == [pytest.approx(alone[model], rel=1e-4) for model, _ in cases]


def test_a_saved_mixture_holds_the_values_that_it_was_written_with():
    """Written by `pretrain` on four ranks, with `SAVED_MODEL`, `EP2`, `TP` and `--exit-interval 3`."""
    saved = Checkpoint(checkpoints_in(SAVED)[0])
    expected = torch.load(SAVED / "masters.pt")
    torch.testing.assert_close({name: saved.values(name) for name in saved.parameters}, expected, rtol=0, atol=0)
    assert "resumed at iteration 3" in run(f"pretrain {SAVED_MODEL} --load {SAVED}")
