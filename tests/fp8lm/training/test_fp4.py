"""FP4 in the trainer: flags, layouts, recomputation and checkpoints."""

import functools

import pytest

from benchmarks.in_process import open_saved
from fp8 import Recipe
from megatron.fp8lm.config import parse
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.training.summary import summarize
from tests.fp8lm.checkpoint.launches import launch
from tests.fp8lm.planning.jobs import planned
from tests.training_runs import INTERLEAVED, LLAMA, SP, TINY, TP, ZERO, assert_identical, train, trainer_for

DGE_OCC, NVFP4 = "--fp4-recipe dge-occ", "--fp4-format e2m1"
VARIANTS = (f"{DGE_OCC} --bf16 --opt-level O4 {LLAMA}", f"{NVFP4} --bf16 --opt-level O3", DGE_OCC)


def recipe_of(flags):
    return parse(f"{TINY} {flags}".split()).precision.recipe


def test_flags_set_the_recipe_on_top_of_a_level():
    assert recipe_of(NVFP4) == Recipe(fp4="nvfp4")
    assert recipe_of(f"{DGE_OCC} --opt-level O3 --fp4-dge-k 3 --no-fp4-occ") == Recipe.for_level(
        "O3", fp4="dge-occ", fp4_dge_k=3, fp4_occ=False
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp4-dge-k 5", "--fp4-dge-k 5 needs --fp4-recipe dge-occ"),
        (f"{NVFP4} --fp4-occ-alpha 0.99", "needs --fp4-recipe dge-occ"),
        (f"{DGE_OCC} --no-fp4-hadamard", "needs --fp4-recipe nvfp4"),
        (f"{DGE_OCC} --no-fp4-occ --fp4-occ-alpha 0.99", "needs the absence of --no-fp4-occ"),
        (f"{DGE_OCC} --fp4-occ-alpha 0.01", "above 0.5"),
        (f"{DGE_OCC} --fp4-dge-k 0.5", "at least 1"),
        (f"{NVFP4} --fp8-format e4m3", "the other GEMMs are FP4"),
        (f"{NVFP4} --opt-level O2 --fp8-recipe delayed", "are for FP8"),
        (f"{DGE_OCC} --fp4-operands inputs --fp4-dge-k 3", "no effect with --fp4-operands inputs"),
        (f"{DGE_OCC} --fp4-four-over-six", "needs --fp4-recipe nvfp4"),
        ("--opt-level O2 --fp4-until-iteration 5", "needs --fp4-format"),
        (f"{NVFP4} --fp4-until-iteration 5", "needs FP8 GEMMs to go on with"),
    ],
)
def test_a_flag_that_could_have_no_effect_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        recipe_of(flags)


def test_the_start_up_table_names_the_recipe_and_the_layers_left_out():
    with trainer_for(f"{NVFP4} --bf16 --first-last-layers-bf16 --num-layers-at-start-in-bf16 0") as trainer:
        kinds = {name: type(product).__name__ for name, product in trainer.model.products().items()}
        table = summarize(trainer)
    native = {name.split(".mlp")[0].split(".self")[0] for name, kind in kinds.items() if kind != "Nvfp4Product"}
    assert native == {"decoder.layers.3", "output_layer"}
    assert "e2m1, nvfp4: 1x16 and 16x16 blocks" in table and "emulated: the FP4 codes" in table


@functools.cache
def alone():
    return train(1, *VARIANTS, steps=2)


@pytest.mark.parametrize(("ranks", "layout"), [(2, TP), (2, SP), (4, f"{INTERLEAVED} {ZERO}")])
def test_every_layout_follows_one_process(ranks, layout):
    runs = train(ranks, *(f"{layout} {variant}" for variant in VARIANTS), steps=2)
    for run, reference in zip(runs, alone(), strict=True):
        assert run.losses == pytest.approx(reference.losses, rel=5e-3)
        assert run.norms == pytest.approx(reference.norms, rel=0.1)
    assert runs[-1].losses[0] == pytest.approx(alone()[-1].losses[0], rel=1e-4)  # in FP32, the same codes


def test_recomputation_changes_no_bit():
    recomputed = train(1, *(f"{variant} --recompute-granularity full" for variant in VARIANTS[:2]), steps=2)
    for run, reference in zip(recomputed, alone(), strict=False):
        assert_identical(run, reference)


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_a_resumed_run_is_the_uninterrupted_one_and_loads_without_fp4(tmp_path, variant):
    flags = f"--num-layers 1 --global-batch-size 4 {variant}"
    straight = launch(f"{flags} --save {tmp_path}", 4, save_at=[2])
    resumed = launch(f"{flags} --load {tmp_path}", 2)
    assert (resumed.losses, resumed.final.stored) == (straight.losses[2:], straight.final.stored)
    in_fp8 = launch(f"{flags.replace(DGE_OCC, '').replace(NVFP4, '')} --load {tmp_path}", 1)
    assert in_fp8.losses[0] == pytest.approx(straight.losses[2], rel=0.01) and in_fp8.losses[0] != straight.losses[2]


def test_the_newer_options_train_alike_under_sequence_parallelism():
    options = (
        f"{NVFP4} --fp4-four-over-six --fp4-remove-mean",
        *(f"{DGE_OCC} --fp4-operands {which}" for which in ("weights", "inputs")),
    )
    variants = [f"--num-layers 1 --bf16 --opt-level O4 --health-interval 2 {each}" for each in options]
    split = train(2, *(f"{flags} {SP}" for flags in variants), steps=2)
    for ours, theirs in zip(split, train(1, *variants, steps=2), strict=True):
        assert ours.losses == pytest.approx(theirs.losses, rel=0.005) and ours.norms == pytest.approx(
            theirs.norms, 0.05
        )


def test_the_late_switch_is_a_resumption_in_fp8_wherever_the_run_is_interrupted(tmp_path):
    level = "--num-layers 1 --bf16 --opt-level O4"
    switching = f"{level} {NVFP4} --fp4-until-iteration 2"
    straight = launch(f"{switching} --save {tmp_path}", 4, save_at=[1, 2, 3])
    assert launch(f"{level} {NVFP4}", 2).losses == straight.losses[:2]
    for flags, step in ((level, 2), (switching, 1), (switching, 3)):
        assert launch(f"{flags} --load {tmp_path} --ckpt-step {step}", 4 - step).final.stored == straight.final.stored
    for step, recipe in ((2, "nvfp4"), (3, "off")):
        with open_saved(f"--load {tmp_path} --ckpt-step {step} --distributed-backend gloo") as saved:
            assert saved.config.precision.recipe.fp4 == recipe


def test_a_plan_is_for_the_phase_that_needs_more_memory():
    phases = [planned(f"--opt-level O2 {fp4}", 1).memory.peak for fp4 in ("", NVFP4)]
    plan = planned(f"--opt-level O2 {NVFP4} --fp4-until-iteration 1 --train-iters 5", 1)
    assert plan.memory.peak == max(phases) > min(phases) and "--fp4-until-iteration 1" in plan.notices[-1]
