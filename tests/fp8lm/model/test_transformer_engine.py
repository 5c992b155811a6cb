import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron.fp8lm.errors import UserError
from tests.fp8lm.command_lines import refusal, resolved
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TP, ZERO

ENGINE = "--transformer-impl transformer_engine"
ROPE = "--position-embedding-type rope --rotary-percent 0.5 --use-rope-scaling"
LAYOUTS = {
    "data": f"{ZERO} --ddp-bucket-size 4000 --micro-batch-size 1 --openai-gelu --apply-layernorm-1p {ROPE}",
    "tensor": f"{TP} --disable-bias-linear --add-qkv-bias --qk-layernorm --recompute-granularity selective",
    "sequence": f"{SP} --openai-gelu --recompute-granularity full",
    "interleaved": f"{INTERLEAVED} {LLAMA} --num-layers 4",
}
PLAIN = f"{PP} --openai-gelu --num-layers 4"
DELAYED = f"{ENGINE} {PLAIN} --fp8-format hybrid --fp8-margin 1 --fp8-amax-history-len 8"
BLOCKWISE = f"{ENGINE} {PLAIN} --fp8-format e4m3 --fp8-recipe blockwise --first-last-layers-bf16"
RECOMPUTED = f"{ENGINE} {LAYOUTS['sequence']} --fp8-format hybrid --attention-backend flash"
DROPOUT = f"{ENGINE} {SP} --hidden-dropout 0.2 --attention-dropout 0.2"


@pytest.fixture(scope="module")
def runs():
    flags = [f"{impl}{layout}" for layout in LAYOUTS.values() for impl in ("", f"{ENGINE} ")]
    flags += [DELAYED, RECOMPUTED, BLOCKWISE, PLAIN, DROPOUT, f"{DROPOUT} --recompute-granularity full"]
    command = [sys.executable, "-m", "tests.fp8lm.model.engine_runs", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_megatron_cores_layers_train_as_ours_do_under_the_same_names(runs, layout):
    ours, theirs = runs[LAYOUTS[layout]], runs[f"{ENGINE} {LAYOUTS[layout]}"]
    assert theirs["layer"] == "TELayerNormColumnParallelLinear" != ours["layer"]
    assert theirs["curve"] == pytest.approx(ours["curve"], rel=2e-4)
    assert theirs["names"] == ours["names"] and theirs["products"] == ["None"]


def test_gradients_that_bypass_autograd_still_overlap_their_reduction(runs):
    sent = [runs[f"{impl}{LAYOUTS['data']}"]["buckets sent during the backward pass"] for impl in ("", f"{ENGINE} ")]
    assert sent[0] == sent[1] > 4


def test_fp8_flags_reach_the_recipes_and_cached_weights_follow_each_step(runs):
    assert runs[DELAYED]["products"] == ["('TEDelayedScaling', 'hybrid', 1, 8, [0])"]  # not the other stage's rank
    assert runs[BLOCKWISE]["products"] == ["('Float8BlockScaling', 'e4m3', None, None, [0])", "None"]
    assert "Transformer Engine 2.14.0: hybrid, delayed" in runs[DELAYED]["table"]
    for flags in (DELAYED, BLOCKWISE):  # the stand-in does no rounding
        assert runs[flags]["curve"] == pytest.approx(runs[PLAIN]["curve"], rel=2e-4)


def test_a_second_delayed_model_in_the_process_recomputes_in_fp8_over_its_own_ranks(runs):
    assert runs[RECOMPUTED]["products"] == ["('TEDelayedScaling', 'hybrid', 0, 1, [0, 1])"]
    assert runs[RECOMPUTED]["curve"] == pytest.approx(runs[LAYOUTS["sequence"]]["curve"], rel=2e-4)


def test_the_flag_alone_chooses_the_attention_backend(runs):
    assert runs[RECOMPUTED]["attention variables"] == ["1", "0", "0"]
    assert runs[DELAYED]["attention variables"] == runs[BLOCKWISE]["attention variables"] == ["1", "1", "1"]


def test_recomputation_draws_the_same_dropout(runs):
    assert runs[f"{DROPOUT} --recompute-granularity full"]["curve"] == pytest.approx(runs[DROPOUT]["curve"], rel=1e-5)
    assert "tanh approximation" in runs[DROPOUT]["table"]


def finding(monkeypatch, spec):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: spec if n == "transformer_engine" else find(n, *a))


def test_without_the_package_the_flag_is_refused_at_o0_and_overridden_above(monkeypatch):
    finding(monkeypatch, None)
    assert "Transformer Engine, which is not installed" in refusal(ENGINE)
    assert resolved(f"{ENGINE} --opt-level O2").precision.transformer_impl == "local"


def test_scaling_is_delayed_by_default_as_in_megatron(monkeypatch):
    finding(monkeypatch, object())
    config = resolved(f"{ENGINE} --fp8-format hybrid")
    assert (config.precision.recipe.scaling, config.precision.recipe.amax_history_len) == ("delayed", 1)
    assert "delayed" in config.notices[0]
    assert resolved(f"{ENGINE} --fp8-format hybrid --fp8-recipe tensorwise").precision.recipe.scaling == "tensorwise"


@pytest.mark.parametrize(
    "flag",
    [
        "--weight-format e4m3",
        "--keep-fp8-transpose-cache",
        "--saved-activations-format e4m3",
        "--tp-link-format e4m3",
        "--attention-backend local",
        "--fp4-recipe nvfp4",
        "--fp8-recipe guarded",
        "--first-last-layers-bf16",
    ],
)
def test_what_these_layers_cannot_do_is_refused_by_name(monkeypatch, flag):
    finding(monkeypatch, object())
    message = refusal(f"{ENGINE} {TP} {flag} {'' if 'fp4' in flag else '--fp8-format e4m3'}", 2)
    assert flag in message and ENGINE in message


def test_a_cpu_and_ragged_fp8_shapes_are_refused_before_anything_is_built(monkeypatch):
    from megatron.fp8lm.model import transformer_engine

    finding(monkeypatch, object())
    config = resolved(f"{ENGINE} --fp8-format e4m3 --ffn-hidden-size 200")
    with pytest.raises(UserError, match="needs a GPU"):
        transformer_engine.check_engine(config, config.precision.recipe, torch.device("cpu"))
    monkeypatch.setattr(transformer_engine, "transformer_engine_release", lambda device: "2.12.0")
    with pytest.raises(UserError, match="a rank has 200 MLP channels"):
        transformer_engine.check_engine(config, config.precision.recipe, torch.device("cuda"))


def test_mxfp8_is_passed_on_as_itself_and_needs_whole_blocks(monkeypatch):
    from megatron.fp8lm.model import transformer_engine

    finding(monkeypatch, object())
    monkeypatch.setattr(transformer_engine, "transformer_engine_release", lambda device: "2.14.0")
    monkeypatch.setattr(transformer_engine, "core_config", lambda config, dtype, **fields: fields)
    config = resolved(f"{ENGINE} --fp8-format e4m3 --fp8-recipe mxfp8 --ffn-hidden-size 208")
    assert transformer_engine.engine_config(config, config.precision.recipe, torch.bfloat16)["fp8_recipe"] == "mxfp8"
    with pytest.raises(UserError, match=r"multiples of 32.* 208 MLP channels"):
        transformer_engine.check_engine(config, config.precision.recipe, torch.device("cuda"))
