"""Muon in the trainer: its rule, layouts, checkpoints and plans."""

from pathlib import Path

import pytest
import torch

from megatron.fp8lm.checkpoint import Checkpoint
from megatron.fp8lm.cli import main
from megatron.fp8lm.planning.recorder import Outcomes
from tests import workers
from tests.fp8.measures import error
from tests.fp8lm import command_lines
from tests.fp8lm.checkpoint.launches import assert_same_values, launch, opened, refusal
from tests.fp8lm.experts.runs import EP2, ETP1, MIXTRAL, O4
from tests.fp8lm.planning.jobs import planned
from tests.fp8lm.planning.test_planner import _real_step
from tests.released.write import MODEL
from tests.training_runs import LLAMA, PP, SP, TINY, TP, ZERO, assert_identical, batches_for, train, trainer_for

MUON = "--optimizer muon --num-layers 2"
EXACT = f"{MUON} --muon-fp32-matmul-prec highest --muon-nesterov --adam-eps 1e-4"
AS_IN_PYTORCH = "--muon-coefficient-type simple --muon-momentum 0.95 --muon-nesterov --muon-extra-scale-factor 0.2"
FORMAT_3 = Path(__file__).parents[1] / "checkpoint" / "format_3"


def matrices(name, values, flags):
    """What Muon should orthogonalise apart, for a model with 2 groups of 2 heads, and 4 experts."""
    if "experts" in name:
        return list(values.view(4, 128, -1)[:, : 96 if "fc1" in name else 64])
    if "qkv" not in name or "no-split" in flags:
        return [values]
    if "per-head" in flags:
        return list(values.view(-1, 16, 64))
    return [part.flatten(0, 1) for part in values.view(2, 64, 64).split([32, 16, 16], 1)]


@pytest.mark.parametrize("flags", [LLAMA, f"{LLAMA} --muon-no-split-qkv", f"{MIXTRAL} --muon-split-qkv-per-head"])
def test_a_step_is_that_of_pytorchs_muon_on_each_matrix(flags):
    with trainer_for(f"{MUON} {AS_IN_PYTORCH} {flags} --num-layers 1 --seq-length 256 --clip-grad 0") as trainer:
        before = {entry.name: entry.slot.master_values() for entry in trainer.entries}
        trainer.train_step(batches_for(trainer))
        on_muon = [entry for entry in trainer.entries if "momentum_buffer" in entry.slot.moments]
        assert [entry.name.split(".")[-2] for entry in on_muon] == [
            f"linear_{n}" for n in ("qkv", "proj", "fc1", "fc2")
        ]
        for entry in on_muon:
            stages = before[entry.name], entry.slot.grad.matrix.dequantize(), entry.slot.master_values()
            for old, grad, new in zip(*(matrices(entry.name, each, flags) for each in stages), strict=True):
                twin = torch.nn.Parameter(old.clone())
                twin.grad = grad.clone()
                torch.optim.Muon([twin], lr=3e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()
                # BF16's rounding decides the directions that a gradient of low rank lacks.
                assert error(new - old, twin.detach() - old) < 0.25, entry.name
                ours, theirs = (float(((each - old) * grad).sum()) for each in (new, twin.detach()))
                assert ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (LLAMA, [f"{SP} {ZERO}", f"{TP} {PP}", f"--context-parallel-size 2 {ZERO}"]),
        ("--muon-split-qkv-per-head", ["--tensor-model-parallel-size 4"]),
        (f"{MIXTRAL} --moe-aux-loss-coeff 0", [f"{SP} {EP2} {ZERO}", f"{SP} {EP2} {ETP1} {ZERO}"]),
    ],
)
def test_every_layout_gives_the_result_of_one_process(model, layouts):
    (alone,) = train(1, f"{EXACT} {model}", steps=2)
    for outcome in train(4, *(f"{EXACT} {model} {layout}" for layout in layouts), steps=2):
        assert outcome.losses == pytest.approx(alone.losses, rel=1e-5)
        for name, final in alone.final.items():
            assert error(outcome.final[name] - alone.initial[name], final - alone.initial[name]) < 5e-3, name


def test_at_o4_sharding_changes_no_bit_and_all_that_muon_sends_is_one_byte():
    flags = f"{MUON} {O4} {LLAMA} --hidden-size 256 --ffn-hidden-size 256 --grad-link-format fp32"
    whole, sharded, cut, adam = train(2, flags, f"{flags} {ZERO}", f"{flags} {SP}", f"{flags} {SP} --optimizer adam")
    assert_identical(whole, sharded)
    assert cut.losses == pytest.approx(whole.losses, rel=0.02)
    counts = [values.numel() for name, values in whole.final.items() if "linear" in name]
    assert sharded.sent["weights"] / 3 < 1.1 * sum(values.numel() for values in whole.final.values())
    assert 1 < (cut.sent["tensor"] - adam.sent["tensor"]) / (3 * sum(counts)) < 1.05  # half of each goes, and returns


def test_a_run_resumes_bit_for_bit_and_under_another_layout(tmp_path):
    flags = f"{MUON} {O4} {MIXTRAL}"
    straight = launch(f"{flags} {ZERO} --save {tmp_path}", 4, 2, save_at=[2])
    resumed = launch(f"{flags} {ZERO} --load {tmp_path}", 2, 2)
    assert (resumed.losses, resumed.final.stored) == (straight.losses[2:], straight.final.stored)
    assert resumed.final.steps == {4}
    assert_same_values(launch(f"{flags} {EP2} --load {tmp_path}", 0, 2).loaded, resumed.loaded)
    for key, values in launch(f"{flags} {SP} --opt-level O0 --load {tmp_path}", 0, 2).loaded.values.items():
        assert error(values, resumed.loaded.values[key]) < 1e-6, key

    assert "--optimizer muon, or --no-load-optim" in refusal(f"{flags} --optimizer adam --load {tmp_path}")
    assert "start from zero" in launch(f"{flags} --optimizer adam --no-load-optim --load {tmp_path}", 1).said


def test_format_3_holds_the_momentum_that_it_was_written_with(tmp_path, capsys):
    """Written by `pretrain` with `MODEL`, `--mock-data --opt-level O4 --optimizer muon --exit-interval 3`."""
    saved, expected = Checkpoint(FORMAT_3 / "iter_0000003"), torch.load(FORMAT_3 / "momentum.pt")
    assert saved.run["version"] == 3 and len(expected) == 4
    found = {name: saved.moment(name, "momentum_buffer") for name in expected}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with opened(f"{MODEL} --opt-level O4 --optimizer muon --weight-decay 0.01 --load {FORMAT_3}") as (_, _, said):
        assert said[0] == f"resumed at iteration 3 from {FORMAT_3}/iter_0000003"
    assert main(f"export-hf --format megatron-lm --load {FORMAT_3} --output {tmp_path}/out".split()) == 2
    assert "--optimizer muon" in capsys.readouterr().err


def test_a_plan_matches_real_ranks():
    flags = f"{MUON} {O4} {LLAMA} {SP} {ZERO} --hidden-size 512 --ffn-hidden-size 1024 --muon-num-ns-steps 1"
    peaks, states, sent = zip(*workers.run(4, _real_step, flags), strict=True)
    plan = planned(flags, 4, cluster=None, base=TINY)
    assert plan.memory.state == max(states)
    assert plan.memory.peak == pytest.approx(max(peaks), rel=0.05)
    total = {link: sum(each[link] for each in sent) for link in sent[0]}
    assert plan.wire_bytes_by_link == pytest.approx(total, rel=0.01)


def test_a_plan_counts_the_iterations_of_the_busiest_owner():
    from megatron.fp8lm.planning.trace import watched_trainer
    from megatron.fp8lm.training.dry_run import trace_step

    flags = "--opt-level O4 --optimizer muon --hidden-size 2048 --num-layers 4 --global-batch-size 8"
    alone, adam = planned(flags, 1), planned(f"{flags} --optimizer adam", 1)
    with watched_trainer(alone.config, 1000, 0, Outcomes(alone.cluster), 1e9) as (trainer, recorder):
        building = recorder.seconds
        trace_step(trainer, 4)
    assert alone.work[0].each.seconds * 4 + alone.work[0].once.seconds == pytest.approx(
        recorder.seconds - building, 0.02
    )
    assert alone.time.update > 5 * adam.time.update
    assert 1 / 4 < planned(f"{flags} --use-distributed-optimizer", 4).time.update / alone.time.update < 0.4


def test_flags_have_megatrons_defaults_and_spellings():
    config = command_lines.resolved("--optimizer dist_muon --muon-use-nesterov --muon-tp-mode duplicated", 2)
    muon = config.optimizer
    assert (muon.optimizer, muon.muon_momentum, muon.muon_nesterov, muon.muon_split_qkv) == ("muon", 0.9, True, True)
    assert config.parallel.use_distributed_optimizer
    idle = command_lines.resolved("--muon-momentum 0.5")
    assert idle.optimizer == command_lines.resolved().optimizer and "no --optimizer muon" in idle.notices[-1]
    dearer = command_lines.resolved("--optimizer muon --opt-level O4 --muon-momentum-dtype fp32")
    assert "takes 7 bytes before sharding, where O4 takes 4" in dearer.notices[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--optimizer muon --muon-tp-mode blockwise {TP}", "depends on the layout"),
        ("--optimizer muon --muon-no-split-qkv --muon-split-qkv-per-head", "absence of --muon-no-split-qkv"),
        ("--optimizer muon --muon-scalar-optimizer lion", "updated by Adam"),
        ("--muon-momentum-dtype int8", "needs --optimizer muon"),
        ("--optimizer adaptive_muon", "use --optimizer adam or muon"),
    ],
)
def test_what_cannot_take_effect_is_refused(flags, message):
    assert message in command_lines.refusal(flags, 2)
