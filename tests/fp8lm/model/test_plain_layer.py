"""The plain layer is the definition, and the fused path must agree with it."""

import pytest
import torch

from megatron.fp8lm.training.summary import summarize
from tests.fp8lm.model.test_layer import first_layer, gradients, randn
from tests.training_runs import LLAMA, PP, SP, TP, train, trainer_for

GPT = "--position-embedding-type rope --rotary-percent 0.5 --openai-gelu"


def results(flags, dtype, hooked=None):
    with trainer_for(f"--num-layers 1 --hidden-dropout 0.1 --init-method-std 0.1 {flags}") as trainer:
        layer = first_layer(trainer)
        if hooked:
            layer.get_submodule(hooked).register_forward_hook(lambda *_: None)
        return gradients(layer, dtype), [half.describe() for half in layer.halves]


def errors(got, want):
    return [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(got, want, strict=True)]


@pytest.mark.parametrize("model", ["", GPT, LLAMA])
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3", "O4", "O4 --fp8-recipe delayed", "O4 --fp4-recipe nvfp4"])
def test_plain_equals_fused_to_rounding(level, model):
    # In an FP32 model both forms cast the same values. O4's fused form then rebuilds its GEMMs' inputs from E4M3.
    flags = f"--opt-level {level} {model}"
    fused, forms = results(flags, torch.float32)
    plain, plain_forms = results(f"{flags} --no-layer-fusion", torch.float32)
    assert forms == ["fused"] * 2 and plain_forms == ["plain (--no-layer-fusion)"] * 2
    output, *grads = errors(plain, fused)
    assert output < 1e-5
    assert max(grads) < (1e-5 if level == "O0" else 0.25 if "fp4" in level else 0.08 if "O4" in level else 0.01)


@pytest.mark.parametrize("level", ["O0", "O4"])
def test_in_bf16_plain_is_as_near_to_exact_arithmetic_as_fused(level):
    exact, _ = results(LLAMA, torch.float32)
    fused, plain = (
        results(f"{LLAMA} --bf16 --opt-level {level} {form}", torch.bfloat16)[0] for form in ("", "--no-layer-fusion")
    )
    assert sum(errors(plain, exact)) == pytest.approx(sum(errors(fused, exact)), rel=0.3)


@pytest.mark.parametrize(("hooked", "fused"), [("input_layernorm", [False, True]), ("mlp.linear_fc2", [True, False])])
def test_a_hook_makes_its_half_plain_and_leaves_the_other_fused(hooked, fused):
    got, forms = results(GPT, torch.float32, hooked)
    assert [form == "fused" for form in forms] == fused
    assert max(errors(got, results(GPT, torch.float32)[0])) < 1e-5


def test_a_forward_hook_fires_on_any_module_of_the_layer():
    with trainer_for("--num-layers 1 --bf16 --opt-level O4") as trainer:
        layer = first_layer(trainer)
        assert len(list(layer.modules())) == 12
        for name, module in layer.named_modules():
            seen = []
            with module.register_forward_hook(lambda *call, seen=seen: seen.append(call)):
                layer(randn(0, torch.bfloat16))
            assert seen, name
        assert "layers             fused\n" in summarize(trainer)


def test_attention_still_takes_queries_keys_and_values():
    with trainer_for("--num-layers 1") as trainer:
        attention = first_layer(trainer).self_attention
        heads = attention.project(randn(0))
        assert torch.equal(attention(*heads), attention.attend(randn(0), None))


def test_the_plain_layer_trains_under_every_layout_as_the_fused_one_does_alone():
    (alone,) = train(1, GPT)
    plain = f"{GPT} --no-layer-fusion"
    for outcome in train(4, f"{plain} {TP} {PP}", f"{plain} {SP} --recompute-activations"):
        assert outcome.losses == pytest.approx(alone.losses, rel=1e-5)
        assert outcome.norms == pytest.approx(alone.norms, rel=1e-4)
