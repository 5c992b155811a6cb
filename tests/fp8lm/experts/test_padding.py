"""What fills a tuning row after its last example reaches no expert, and counts in no loss or tally."""

import itertools

import pytest
import torch

from megatron.fp8lm.data import Batch
from megatron.fp8lm.sft.rows import Rows
from megatron.fp8lm.sft.template import Example
from tests import workers
from tests.document_runs import PLAIN_MOMENT, gradient_error
from tests.fp8lm.checkpoint.launches import own_state, whole_state
from tests.fp8lm.experts.runs import DEEPSEEK, EP2, MIXTRAL, O4
from tests.training_runs import PP, SP, TP, VOCABULARY, trainer_for

TUNING = f"{PLAIN_MOMENT} --calculate-per-token-loss --reset-attention-mask"
EVERY_LOSS = "--moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.2 0.3"
UNEVEN = 5, 14, 0, 0  # the second micro-batch has no token at all


def _batches(trainer, lengths):
    ids = [
        torch.randint(VOCABULARY, (n + 1,), generator=torch.Generator().manual_seed(i)) for i, n in enumerate(lengths)
    ]
    packed = [[Example(row.numpy(), (row >= 0).numpy())] if len(row) > 1 else [] for row in ids]
    rows = Rows(packed, trainer.config.model.seq_length, len(packed), 1, None)
    size, topology = trainer.config.training.micro_batch_size, trainer.topology
    for start in itertools.count(topology.dp_rank * size, size * topology.dp_size):
        samples = [rows[index] for index in range(start, start + size)]
        yield Batch(**{name: torch.stack([sample[name] for sample in samples]) for name in samples[0]})


def _step(lengths, variants):
    found = []
    for flags in variants:
        with trainer_for(f"{TUNING} {flags}") as trainer:
            assert not trainer.train_step(_batches(trainer, lengths)).skipped
            found.append((own_state(trainer), trainer.experts.report(with_load=True)[0]))
    return found


def step(lengths, *variants, ranks=1):
    """The gradient and the experts' figures, for each set of flags."""
    by_rank = [_step(lengths, variants)] if ranks == 1 else workers.run(ranks, _step, lengths, variants)
    outcomes = []
    for runs in zip(*by_rank, strict=True):
        values = whole_state([state for state, _ in runs]).values.items()
        gradient = {name: each for (name, part), each in values if part == "exp_avg" and "expert_bias" not in name}
        outcomes.append((gradient, runs[0][1]))
    return outcomes


def assert_alike(found, expected):
    assert gradient_error(found[0], expected[0]) < 1e-4
    assert found[1].load == expected[1].load and found[1].figures == pytest.approx(expected[1].figures, rel=1e-5)


def test_padded_rows_train_like_rows_that_are_just_long_enough():
    flags = f"{MIXTRAL} {EVERY_LOSS}"
    exact, *padded = step([8] * 4, f"{flags} --seq-length 8", flags, f"{flags} --moe-layer-recompute")
    assert [sum(counts) for counts in exact[1].load.values()] == [4 * 8 * 2] * 2
    for each in padded:
        assert_alike(each, exact)


def test_padding_takes_none_of_the_capacity():
    flags = f"{MIXTRAL} --moe-expert-capacity-factor"
    exact, padded = step([8] * 4, f"{flags} 1 --seq-length 8", f"{flags} 0.5")
    assert exact[1].figures["dropped_share"] > 0
    assert_alike(padded, exact)


def test_uneven_and_empty_rows_under_every_division_of_a_row():
    flags = f"{DEEPSEEK} --moe-z-loss-coeff 0.01"
    (alone,) = step(UNEVEN, f"{flags} --micro-batch-size 1")
    layouts = f"{EP2} {SP}", f"{EP2} {PP} --recompute-granularity full", f"{TP} --context-parallel-size 2"
    *exact, rounded = step(UNEVEN, *(f"{flags} {each}" for each in (*layouts, f"{EP2} {SP} {O4}")), ranks=4)
    for each in exact:
        assert_alike(each, alone)
    assert [sum(counts) for counts in rounded[1].load.values()] == [sum(UNEVEN) * 3] * 2
