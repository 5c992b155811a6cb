"""A layer of the user's own gets FP8 state, links, checkpoints and a plan, with no edit to the package."""

from pathlib import Path

import pytest
import torch

from examples import gated_attention
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning.miniature import micro_batches
from megatron.fp8lm.planning.recorder import Outcomes
from megatron.fp8lm.planning.trace import watched_trainer
from megatron.fp8lm.training.dry_run import trace_step
from megatron.fp8lm.training.summary import count_parameters, summarize
from tests import workers
from tests.fp8lm.checkpoint.commands import RUN, fp8lm
from tests.fp8lm.checkpoint.launches import launch
from tests.fp8lm.planning.jobs import planned
from tests.training_runs import LLAMA, PP, SP, TP, VOCABULARY, ZERO, batches_for, train, trainer_for

EXAMPLE = "--spec examples.gated_attention GatedLayer"
OWN = "--spec tests.fp8lm.model.own_layers"
PARALLEL = f"{OWN} Parallel"


def test_the_example_is_short():
    assert len(Path(gated_attention.__file__).read_text().splitlines()) < 60


def test_own_layers_follow_one_process_under_every_layout():
    # `train` also fails if the copies of a replicated parameter drift apart.
    variants = f"{EXAMPLE} {LLAMA}", PARALLEL, f"{EXAMPLE} --opt-level O4", f"{PARALLEL} --opt-level O4"
    layouts = f"{TP} {PP}", f"{SP} {ZERO}"
    split = iter(train(4, *(f"{flags} {layout}" for flags in variants for layout in layouts)))
    for flags, alone in zip(variants, train(1, *variants), strict=True):
        for _ in layouts:
            outcome = next(split)
            assert outcome.losses == pytest.approx(alone.losses, rel=5e-3 if "O4" in flags else 1e-5)
            assert outcome.norms == pytest.approx(alone.norms, rel=0.1 if "O4" in flags else 1e-4)
        assert all((alone.final[name] != alone.initial[name]).any() for name in alone.final if "spare" not in name)


def _first_step(variants):
    said = []
    for flags in variants:
        with trainer_for(f"{flags} --num-layers 2") as trainer:
            try:
                trainer.train_step(batches_for(trainer))
                said.append(None)
            except UserError as error:
                said.append(str(error))
    return said


def test_a_wrong_summed_over_stops_every_rank_at_the_first_step():
    wrong = f"{OWN} NeverSummed {SP} {ZERO}", f"{OWN} AlwaysSummed {TP} {PP}"
    right = f"{OWN} NeverSummed {TP} {ZERO}", f"{OWN} AlwaysSummed {SP} {PP}"
    for drifting, doubled, *rest in workers.run(4, _first_step, wrong + right):
        assert "layers.0.gain has a different gradient" in drifting and "would count it 2 times" in doubled
        assert rest == [None, None]


def test_attention_cannot_be_called_without_its_packing():
    with trainer_for("") as trainer, pytest.raises(TypeError, match="packing"):
        trainer.model.chunks[0].decoder.layers[0].self_attention(torch.zeros(16, 2, 64))


def test_the_examples_own_linear_is_in_fp8_and_in_the_table_and_the_health_figures():
    with trainer_for(f"{EXAMPLE} --bf16 --opt-level O4 --health-interval 1") as trainer:
        figures = trainer.train_step(batches_for(trainer)).health.layers["decoder.layers.3.self_attention.linear_gate"]
        assert set(figures) == {"input", "weight", "output_grad", "weight_grad"}
        assert "before attention plain (self_attention has its own attend), after it fused" in summarize(trainer)
        held = sum(entry.slot.parameter.numel() for entry in trainer.entries if "word_emb" not in entry.name)
        assert count_parameters(trainer.config.model, VOCABULARY) == held + VOCABULARY * 64


def test_the_example_resumes_under_another_layout(tmp_path):
    flags = f"{EXAMPLE} --num-layers 2 --global-batch-size 4 --bf16 --opt-level O4"
    straight = launch(f"{flags} {TP} {PP} --save {tmp_path}", 4, 4, save_at=[2])
    resumed = launch(f"{flags} {ZERO} --load {tmp_path}", 2, 2)
    assert resumed.losses == pytest.approx(straight.losses[2:], rel=5e-3)


@pytest.mark.parametrize("spec", [EXAMPLE, PARALLEL])
def test_a_plan_equals_a_trace_of_the_whole_job_even_where_layers_differ(spec):
    plan = planned(f"{spec} --opt-level O4 {SP} --global-batch-size 8", 2)
    with watched_trainer(plan.config, 1000, 0, Outcomes(plan.cluster), 1e9) as (trainer, recorder):
        trace_step(trainer, micro_batches(plan.config))
        assert plan.stages[0].sent["tensor"] == pytest.approx(trainer.topology.tensor.meter.sent, rel=0.01)
    assert plan.memory.state == sum(trainer.optimizer.memory().values())
    assert plan.memory.peak == pytest.approx(recorder.peak, rel=0.05)
    assert plan.parameters == count_parameters(plan.config.model, 1000)


def test_a_checkpoint_never_chooses_the_code_to_import(tmp_path):
    assert fp8lm(f"{RUN} {EXAMPLE} --train-iters 1 --save {tmp_path}")[0] == 0
    generate = f"generate --load {tmp_path} --prompt 1 --max-new-tokens 2"
    for command in f"{RUN} --load {tmp_path}", f"{RUN} --load {tmp_path} --use-checkpoint-args", generate:
        status, said = fp8lm(command)
        assert status == 2 and f"pass {EXAMPLE}" in said
    assert fp8lm(f"{generate} {EXAMPLE}")[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{OWN} Undeclared", "Faulty.extra is whole on every tensor-parallel rank, so it must declare summed_over"),
        (f"{OWN} Raw", "Faulty.extra.weight is a torch.nn.Parameter"),
        (f"{OWN} Buffered", "Faulty.extra.running_mean is a buffer"),
        (f"{OWN} Cube", "has shape [2, 2, 2]"),
        (f"{OWN} Indivisible --dry-run {TP}", "does not divide into 2"),
        (f"{OWN} NoTuple", "has shape 4, which is no tuple"),
        (f"{OWN} Listed", "Faulty.extra holds a Declared"),
        (f"{OWN} Misspelt", "and not 'col'"),
        (f"{OWN} OwnForward", "override plain"),
        (f"{OWN} Absent", "has no Absent"),
        (f"{OWN} Norm", "is no subclass of"),
        ("--spec no_such_module Layer", "cannot import no_such_module"),
        ("--spec layers/own.py Layer", "takes a module's dotted name"),
    ],
)
def test_a_faulty_layer_is_refused_with_the_cause(flags, message):
    status, said = fp8lm(f"{RUN} {flags}")
    assert status == 2 and message in said
