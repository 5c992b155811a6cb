"""Every route into a gradient's sum goes through `Accumulator.add`."""

import ast
from pathlib import Path
from unittest import mock

import pytest
import torch

from fp8.formats import BF16, E4M3, FP32
from fp8.parameter.main_grad import Accumulator, Clock, sum_across_ranks
from fp8.wire import Wire
from tests.fp8.measures import error, randn
from tests.training_runs import batches_for, trainer_for

ROOT = Path(__file__).parents[3]


def accumulator(fmt):
    total = Accumulator(Wire.empty(4, 200, fmt, torch.device("cpu")), Clock(), ("name",))
    total.zero()
    return total


@pytest.mark.parametrize("level", ["O0", "O4"])
def test_a_steps_gradients_are_what_add_was_given(level):
    given, add = {}, Accumulator.add

    def recording(total, values, *, restart=False):
        dw = values[0].float() @ values[1].float() if isinstance(values, tuple) else values.float()
        given[total] = dw.reshape(total.matrix.data.shape) + given.get(total, 0)
        add(total, values, restart=restart)

    with trainer_for(f"--num-layers 1 --bf16 --opt-level {level}") as trainer:
        trainer.optimizer.zero_grad = lambda: None
        with mock.patch.object(Accumulator, "add", recording):
            trainer.train_step(batches_for(trainer))
        for slot in trainer.optimizer.slots:
            limit = 0.1 if slot.grad.matrix.format is E4M3 else 0.01
            assert error(slot.grad.matrix.dequantize(), given[slot.grad]) < limit, slot.name


def test_no_other_file_sets_a_sums_count():
    for path in [*ROOT.glob("fp8/**/*.py"), *ROOT.glob("megatron/fp8lm/**/*.py")]:
        nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
        written = {node.attr for node in nodes if isinstance(node.ctx, ast.Store)}
        assert bool(written & {"addends", "scattered"}) == (path.name == "main_grad.py"), path


def test_what_another_library_adds_to_a_lent_buffer_is_kept():
    total = accumulator(FP32)
    total.lend().add_(2)
    total.add(torch.ones(4, 200))
    assert torch.equal(total.matrix.data, torch.full((4, 200), 3.0))
    with pytest.raises(ValueError, match="only to an FP32 sum, not to bf16"):
        accumulator(BF16).lend()


@pytest.mark.parametrize(("formats", "limit"), [([FP32, FP32], 1e-7), ([BF16], 0.01), ([E4M3], 0.06)])
def test_a_sum_across_ranks_replaces_the_values_and_keeps_the_count(formats, limit):
    sums, values = [accumulator(fmt) for fmt in formats], randn(4, 200)
    for factor, total in enumerate(sums, 1):
        total.add(factor * values), total.add(torch.zeros_like(values))
    sum_across_ranks(sums, lambda part: 3 * part)
    for factor, total in enumerate(sums, 1):
        assert error(total.matrix.dequantize(), 3 * factor * values) < limit and total.addends == 2
