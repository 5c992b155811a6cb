"""--optimize-for speed: what it chooses, and that the run is the same run."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks.speed import host_time
from fp8 import gpus
from megatron.fp8lm.cli import main
from megatron.fp8lm.config import parse
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning import micro_batch
from megatron.fp8lm.planning.cluster import Assumptions, Cluster
from megatron.fp8lm.planning.planner import Planner
from megatron.fp8lm.training.interval import Interval
from tests.training_runs import INTERLEAVED, LLAMA, SP, TINY, ZERO, batches_for, train, trainer_for

SPEED = "--bf16 --opt-level O4 --optimize-for speed"
OPEN = TINY.replace("--micro-batch-size 2", "")


def config(flags, ranks=1):
    return parse(f"{OPEN} {flags}".split(), ranks)


@pytest.mark.parametrize(
    ("flags", "scaling", "cached"),
    [
        (SPEED, "guarded", True),
        ("--bf16 --fp8-format hybrid --optimize-for speed", "guarded", True),
        (f"{SPEED} --fp8-recipe blockwise", "blockwise", True),
        (f"{SPEED} --fp8-margin 2", "delayed", True),
        (f"{SPEED} --fp4-recipe nvfp4", "auto", False),
        ("--bf16 --optimize-for speed", "auto", False),
        ("--bf16 --opt-level O4 --optimize-for memory --micro-batch-size 2", "auto", False),
    ],
)
def test_it_chooses_only_what_the_flags_leave_open(flags, scaling, cached):
    chosen = config(flags)
    assert (chosen.precision.recipe.scaling, chosen.precision.recipe.cache_transpose) == (scaling, cached)
    assert any("--optimize-for speed" in notice for notice in chosen.notices) == ("speed" in flags)


def test_the_global_batch_never_depends_on_the_choice():
    with pytest.raises(UserError, match=r"^--optimize-for speed chooses the micro-batch, so it needs --global-batch"):
        parse(f"{OPEN.replace('--global-batch-size 8', '')} {SPEED}".split())
    given = config(f"{SPEED} --micro-batch-size 2")
    assert micro_batch.for_this_machine(given, 300) is given
    assert micro_batch.candidates(config(f"{SPEED} --global-batch-size 24", 2)) == [1, 2, 3, 4, 6, 12]
    assert micro_batch.candidates(config(f"{SPEED} --global-batch-size 24 --rampup-batch-size 8 8 64", 2)) == [1, 2, 4]
    assert micro_batch.candidates(config(f"{SPEED} {INTERLEAVED}", 2)) == [1, 2, 4]


def test_repairs_have_a_price_in_a_plan():
    job = config(f"{SPEED} --num-layers 1 --hidden-size 4096 --seq-length 4096 --micro-batch-size 4")
    never, always = (Planner(300, Cluster(assumptions=Assumptions(repairs=share))).plan(job) for share in (0, 1))
    assert always.tokens_per_s < 0.9 * never.tokens_per_s


def test_it_takes_the_largest_micro_batch_that_fits_and_says_so_if_none_does():
    job = config(f"{SPEED} --num-layers 1 --hidden-size 1024 --seq-length 8192 --global-batch-size 64")

    def on(mebibytes):
        planner = Planner(300, Cluster(replace(gpus.named("h100"), memory_mib=mebibytes)))
        return micro_batch.planned(job, planner), planner

    chosen, planner = on(8000)
    count = chosen.training.micro_batch_size
    assert 1 < count < 64 and f"micro-batch {count}, the largest that fits" in chosen.notices[-1]
    larger = planner.plan(replace(chosen, training=replace(chosen.training, micro_batch_size=2 * count)))
    assert planner.plan(chosen).fits and larger.memory.peak > 0.95 * larger.usable_bytes
    assert "micro-batch 1, though even that may not fit" in on(100)[0].notices[-1]


def test_under_a_pipeline_the_bubble_keeps_the_micro_batch_small(capsys):
    flags = "--preset gpt-7b --num-layers 4 --pipeline-model-parallel-size 4 --global-batch-size 8 --json"
    assert main(["plan", *f"{flags} {SPEED}".split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["layout"]["micro_batch_size"], plan["layout"]["global_batch_size"]) == (1, 8)
    assert any("the fastest that fits" in notice for notice in plan["notices"])


def test_a_resumed_run_makes_the_same_choices_and_the_same_steps(tmp_path, capsys):
    def losses(name, flags):
        files = f"--save {tmp_path / name} --load {tmp_path / name} --metrics-file {tmp_path / name}.jsonl"
        run = f"{OPEN} {SPEED} --num-layers 1 --train-iters 4 --log-interval 1 --distributed-backend gloo"
        assert main(["pretrain", *f"{run} --data-cache-path {tmp_path} {files} {flags}".split()]) == 0
        records = map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines())
        return [(record["lm_loss"], record["scales_repaired"]) for record in records]

    whole = losses("whole", "--micro-batch-size 8")
    losses("parts", "--exit-interval 2")
    assert "chose micro-batch 8, the largest that divides" in capsys.readouterr().out
    with mock.patch.object(micro_batch, "_room", return_value=0):  # as on a machine where a plan would choose 1
        assert losses("parts", "") == whole
    out = capsys.readouterr().out
    assert "chose micro-batch 8, as in the checkpoint" in out and "e4m3, guarded" in out and "converted" not in out
    assert "stale scales repaired: " in out


@pytest.mark.parametrize(("recipe", "counted"), [("guarded", "scales_repaired"), ("delayed", "scales_clipped")])
def test_an_activation_that_grows_100_fold_between_micro_batches_is_counted_in_the_log(recipe, counted):
    with trainer_for(f"{SPEED} --fp8-recipe {recipe} --num-layers 1 --lr 1e-6 --health-interval 0") as trainer:
        interval, batches, passes = Interval(trainer), batches_for(trainer), iter(range(100))
        attention = trainer.model.chunks[0].decoder.layers[0].self_attention
        attention.register_forward_hook(lambda module, inputs, out: out * 100 if next(passes) == 10 else out)
        counts = []
        for _ in range(3):
            interval.results.append(trainer.train_step(batches))
            counts.append(interval.report().stale_scales[counted])
    assert counts[0] == 0 and counts[2] > counts[1] and (recipe == "delayed" or counts[1] == 0)


def test_every_layout_follows_one_process_and_recomputation_changes_no_bit():
    base = f"{SPEED} {LLAMA}"
    alone, recomputed = train(1, base, f"{base} --recompute-granularity full")
    assert recomputed.losses == alone.losses
    for outcome in train(2, f"{base} {SP}", f"{base} {INTERLEAVED}", f"{base} {ZERO}"):
        assert outcome.losses == pytest.approx(alone.losses, rel=5e-3)


@pytest.mark.parametrize(("setting", "ranks", "budget"), [("O0", 1, 1300), ("O4", 1, 2100), ("O4 for speed", 8, 2600)])
def test_a_layers_python_calls_stay_within_their_budget(setting, ranks, budget):
    """The counts include calls inside torch and megatron-core, so they differ by about a hundred between stacks."""
    assert host_time.measure(host_time.SETTINGS[setting], ranks, rounds=1)["calls"] <= budget
