"""Steps of the real trainer on rows of several documents, with the whole model's first gradient."""

import itertools
from dataclasses import dataclass

import torch

from megatron.fp8lm.data import Batch
from tests import workers
from tests.fp8lm.checkpoint.launches import own_state, whole_state
from tests.training_runs import VOCABULARY, trainer_for

EOD = VOCABULARY - 1
MASKS = "--reset-attention-mask --reset-position-ids"
# Without momentum or clipping, Adam's first moment is the gradient.
PLAIN_MOMENT = "--adam-beta1 0 --clip-grad 0 --num-layers 2 --global-batch-size 4"


def row(index, length):
    """Tokens and a last label. Some rows are one document, and some have documents of a single token."""
    tokens = torch.randint(EOD, (length + 1,), generator=torch.Generator().manual_seed(index))
    ends = [[3, 4, 10], [], [0, 7, length - 1], [12]][index % 4]
    return tokens.index_fill(0, torch.tensor(ends, dtype=torch.int64), EOD)


def batches_for(trainer):
    """The loss mask leaves the context-parallel ranks unequal shares, and some of them none."""
    size, length = trainer.config.training.micro_batch_size, trainer.config.model.seq_length
    topology = trainer.topology
    for start in itertools.count(trainer.consumed_samples + topology.dp_rank * size, size * topology.dp_size):
        rows = torch.stack([row(index, length) for index in range(start, start + size)])
        yield Batch(rows[:, :-1], rows[:, 1:], (torch.arange(length) < length * 11 // 16).float().expand(size, -1))


@dataclass
class Outcome:
    figures: list  # each step's loss and gradient norm, and then a validation loss
    gradient: dict  # of the first step
    health: object  # of the last


def _train(variants):
    outcomes = []
    for flags in variants:
        with trainer_for(f"{PLAIN_MOMENT} --eval-iters 1 {flags}") as trainer:
            batches = batches_for(trainer)
            first, state = trainer.train_step(batches), own_state(trainer)
            second = trainer.train_step(batches)
            figures = [first.loss, first.grad_norm, second.loss, second.grad_norm, trainer.evaluate(batches)]
            outcomes.append((figures, state, second.health))
    return outcomes


def train(ranks, *variants):
    """An `Outcome` of two steps for each set of flags, from `ranks` real processes."""
    outcomes = []
    for by_rank in zip(*workers.run(ranks, _train, variants), strict=True):
        figures, states, health = zip(*by_rank, strict=True)
        assert all(other == figures[0] for other in figures), "the ranks report different steps"
        gradient = {name: values for (name, part), values in whole_state(states).values.items() if part == "exp_avg"}
        outcomes.append(Outcome(figures[0], gradient, health[0]))
    return outcomes


def gradient_error(found, expected):
    """The largest relative L2 error of any parameter's gradient."""
    assert found.keys() == expected.keys()
    return max(float((found[name] - grad).norm() / grad.norm()) for name, grad in expected.items())
