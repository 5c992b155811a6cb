import json

import pytest

from megatron.fp8lm.config import RunConfig
from tests.fp8lm.command_lines import refusal, resolved
from tests.fp8lm.experts.runs import DEEPSEEK, EP2, EP4, ETP1
from tests.training_runs import PP, TP

EIGHT = "--num-experts 8"


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [("1", "11111111"), ("3", "10010010"), ("'([0]*1+[1]*3) * 2'", "01110111"), ("[0,0]+6*[1]", "00111111")],
)
def test_layer_patterns_mean_what_they_do_in_megatron(pattern, layers):
    model = resolved(f"{EIGHT} --moe-layer-freq {pattern}").model
    assert "".join(str(int(model.has_experts(number))) for number in range(1, 9)) == layers


def test_defaults_and_a_trip_through_json():
    config = resolved(f"{DEEPSEEK} --moe-layer-freq [0]+[1]*7 {EP2} {TP}", 8)
    assert RunConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert (config.parallel.expert_tensor_parallel_size, config.parallel.expert_replicas) == (2, 2)
    assert resolved(EIGHT).model.moe_ffn_hidden_size == 256
    assert resolved(f"{EIGHT} {EP4} {ETP1} {TP} {PP} --dry-run").parallel.world_size == 8


def test_a_dense_model_lists_the_flags_and_is_unchanged_by_them():
    config = resolved("--num-experts 0 --moe-router-topk 4 --moe-grouped-gemm --moe-combine-fwd-dtype int8")
    assert config.model == resolved().model and config.parallel == resolved().parallel
    assert all(flag in config.notices[-1] for flag in ("--moe-router-topk 4", "--moe-grouped-gemm", "--moe-combine"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (EP2, f"{EP2} needs --num-experts"),
        (f"--num-experts 6 {EP4}", f"--num-experts 6 is not a multiple of {EP4}"),
        ("--num-experts 6 --expert-model-parallel-size 3", "needs a multiple of 3 ranks, and this run has 4"),
        (f"{EIGHT} {EP4} {TP} --disable-bias-linear", "size 2 (the default) × --pipeline"),
        (f"{EIGHT} {TP}", "cannot divide experts that have biases"),
        (f"{EIGHT} {TP} --moe-ffn-hidden-size 33 --disable-bias-linear", "33 is not a multiple of --expert-tensor"),
        (f"{EIGHT} {TP} {ETP1} --moe-shared-expert-intermediate-size 33", "33 is not a multiple of --tensor-model"),
        (f"{EIGHT} --moe-shared-expert-gate", "needs --moe-shared-expert-intermediate-size"),
        ("--num-experts 1", "--moe-router-topk 2 (the default) is above --num-experts 1"),
        (f"{EIGHT} --moe-router-topk 1", "needs --moe-router-pre-softmax"),
        (f"{EIGHT} --moe-router-enable-expert-bias", "needs --moe-router-score-function sigmoid"),
        (f"{EIGHT} --moe-router-group-topk 1", "needs --moe-router-num-groups"),
        (f"{EIGHT} --moe-router-group-topk 1 --moe-router-num-groups 3", "not a multiple of --moe-router-num-groups"),
        (f"{EIGHT} --moe-router-group-topk 1 --moe-router-num-groups 8", "is above the 1 experts that"),
        (f"{EIGHT} --moe-router-load-balancing-type aux_loss seq_aux_loss", "must have one value for each"),
        (f"{EIGHT} --moe-router-load-balancing-type sinkhorn", "it would have balanced the experts"),
        (f"{EIGHT} --moe-layer-freq [0,1]", "lists 2 layers, for --num-layers 8"),
        (f"{EIGHT} --moe-layer-freq [0]*8", "leaves no layer with experts"),
        *(
            (f"{EIGHT} --moe-layer-freq '{bad}'", "a list of 0s and 1s")
            for bad in ("[2]*8", "f([1])", "[1", "[1]*9**9")
        ),
        (f"{EIGHT} --moe-latent-size 32", "--moe-latent-size 32 is refused"),
        (f"{EIGHT} --fp4-recipe nvfp4", "experts have no FP4 GEMMs"),
    ],
)
def test_mistakes_are_named(flags, message):
    assert message in refusal(flags, 4)
