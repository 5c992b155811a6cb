from dataclasses import fields, replace

import pytest
import torch

from fp8.parameter.state import Storage
from fp8.recipe import LEVELS, Recipe
from megatron.fp8lm.config.overrides import state_bytes
from megatron.fp8lm.config.precision import RECIPE_KEYS
from tests.fp8lm.command_lines import refusal, resolved

ALONE = {
    "product": ("--fp8-format hybrid", "hybrid"),
    "scaling": ("--fp8-recipe tensorwise", "tensorwise"),
    "cache_transpose": ("--keep-fp8-transpose-cache", True),
    "fp8_wgrad": ("--disable-fp8-wgrad", False),
    "weight": ("--weight-format native", "native"),
    "grad": ("--main-grads-dtype bf16", "bf16"),
    "master": ("--main-params-dtype fp32", "fp32"),
    "exp_avg": ("--exp-avg-dtype bf16", "bf16"),
    "exp_avg_sq": ("--exp-avg-sq-dtype fp8", "e4m3"),
    "activations": ("--saved-activations-format e4m3", "e4m3"),
    "embedding_weight": ("--embedding-weight-format native", "native"),
    "embedding_grad": ("--embedding-grads-dtype fp32", "fp32"),
    "head_product": ("--fp8-output-proj", "fp8"),
    "grad_link": ("--grad-link-format bf16", "bf16"),
    "grad_reduce": ("--fp8-grad-reduce autoscale", "autoscale"),
    "tensor_link": ("--tp-link-format e5m2", "e5m2"),
    "sequence_link": ("--sp-link-format int8", "int8"),
    "pipeline_link": ("--pp-link-format native", "native"),
    "context_link": ("--cp-link-format e4m3", "e4m3"),
}


def recipe(flags):
    return resolved(flags).precision.recipe


def test_every_field_of_a_recipe_has_a_flag():
    assert set(RECIPE_KEYS) == {field.name for field in fields(Recipe)}


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_names_its_recipe(level):
    assert recipe(f"--opt-level {level}") == Recipe.for_level(level)


@pytest.mark.parametrize("field", ALONE)
def test_one_flag_changes_one_field(field):
    flags, value = ALONE[field]
    assert recipe(f"--opt-level O3 {flags}") == replace(Recipe.for_level("O3"), **{field: value})


def test_delayed_scaling_has_megatrons_defaults():
    delayed = recipe("--opt-level O2 --fp8-recipe delayed --fp8-margin 2")
    assert (delayed.margin, delayed.amax_history_len, delayed.amax_compute_algo) == (2, 1, "most_recent")


def test_o4_can_drop_its_residual():
    assert recipe("--opt-level O4 --no-master-residual") == Recipe.for_level("O4", master="none")


def test_widening_a_levels_gradients_is_announced():
    config = resolved("--opt-level O3 --grad-reduce-in-bf16")
    assert (config.precision.recipe.grad, config.precision.recipe.grad_link) == ("bf16", "bf16")
    assert "--grad-reduce-in-bf16 replaces O3's" in config.notices[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--accumulate-allreduce-grads-in-fp32", "3 more bytes a parameter, and 4 bytes a value on the gradient link"),
        ("--main-params-dtype fp32 --exp-avg-dtype bf16", "takes 9 bytes before sharding, where O4 takes 5"),
        ("--keep-fp8-transpose-cache", "1 more byte a parameter"),
        ("--fp8-hybrid", "--fp8-hybrid replaces O4's E4M3 output gradients"),
        ("--fp8-amax-history-len 1024", "--fp8-amax-history-len 1024 replaces O4's block scales"),
        ("--no-fp8-wgrad", "one GEMM in three runs in 16 bits"),
        ("--first-last-layers-bf16", "2 of them keep BF16"),
    ],
)
def test_an_override_of_a_level_says_what_it_costs(flags, expected):
    assert expected in " ".join(resolved(f"--opt-level O4 {flags}").notices)


def test_flags_that_agree_with_a_level_cost_nothing():
    assert resolved("--opt-level O4 --fp8-format e4m3 --fp8-param-gather --exp-avg-dtype fp8").notices == ()
    assert resolved("--opt-level O4 --global-batch-size 1024 --main-grads-dtype bf16").notices == ()  # O4's own choice


@pytest.mark.parametrize("level", LEVELS)
def test_the_bytes_in_a_notice_are_those_that_are_stored(level):
    storage = Storage.of(recipe := Recipe.for_level(level).for_micro_batches(1), "linear", torch.bfloat16)
    state = storage.master, storage.grad, storage.exp_avg, storage.exp_avg_sq
    assert state_bytes(recipe) == (2 if storage.weight is None else 1) + sum(fmt.dtype.itemsize for fmt in state)


def test_flags_of_another_scaling_are_listed():
    config = resolved("--opt-level O1 --fp8-recipe blockwise --fp8-amax-history-len 1024 --bf16 --hysteresis 4")
    assert config.precision.recipe == recipe("--opt-level O1 --fp8-recipe blockwise")
    assert "1024 (scaling is not delayed), --hysteresis 4 (no --fp16)" in config.notices[0]


def test_end_layers_count_only_when_asked_for():
    assert resolved("--opt-level O2").precision.num_layers_at_start_in_bf16 == 0
    ends = resolved("--opt-level O2 --first-last-layers-bf16 --num-layers-at-end-in-bf16 3").precision
    assert (ends.num_layers_at_start_in_bf16, ends.num_layers_at_end_in_bf16) == (1, 3)


def test_a_format_for_an_absent_link_is_listed():
    assert "--pp-link-format int8 (no such link)" in resolved("--pp-link-format int8").notices[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--opt-level O1 --fp16", "use --bf16"),
        ("--bf16 --fp16", "exclude each other"),
        ("--opt-level O3 --no-master-residual", "--opt-level O4"),
        ("--opt-level O4 --weight-format native", "--main-params-dtype residual needs --weight-format e4m3"),
        ("--fp8-grad-reduce autoscale", "--fp8-grad-reduce autoscale needs --grad-link-format e4m3"),
        ("--fp8-amax-history-len 4", "need --fp8-format"),
        ("--fp8-recipe blockwise", "--fp8-recipe blockwise has no effect"),
        ("--opt-level O1 --fp8-recipe mxfp8 --fp8-format hybrid", "--fp8-recipe mxfp8 multiplies E4M3 alone"),
        ("--fp8-recipe guarded", "needs --fp8-format e4m3"),
        ("--opt-level O1 --fp8-recipe custom", "code or settings of your own"),
        ("--bf16 --loss-scale 8", "needs --fp16"),
        ("--first-last-layers-bf16", "needs FP8 layers"),
        ("--opt-level O1 --first-last-layers-bf16 --num-layers-at-end-in-bf16 8", "more than --num-layers 8"),
        ("--tensor-model-parallel-size 2 --sequence-parallel --tp-link-format e4m3", "use --sp-link-format"),
    ],
)
def test_impossible_precisions_are_refused_by_flag(flags, expected):
    assert expected in refusal(flags, world_size=2)
