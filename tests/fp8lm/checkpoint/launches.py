"""One launch of a run: load what there is, take some steps, and save if there is somewhere to."""

import contextlib
import itertools
from dataclasses import dataclass

import torch

from fp8.parameter.restore import stored_parts
from megatron.fp8lm.checkpoint import Checkpointer
from megatron.fp8lm.errors import UserError
from tests import workers
from tests.training_runs import batches_for, trainer_for

# Widths that leave ragged blocks, also once they are halved.
RAGGED = "--num-layers 2 --hidden-size 160 --ffn-hidden-size 272 --global-batch-size 4 --micro-batch-size 1"
SMALL = "--num-layers 2 --global-batch-size 4 --bf16 --opt-level O3"


@dataclass
class State:
    progress: dict
    rate: float
    stored: list  # for each rank, the bytes of all that it holds
    values: dict  # whole FP32 tensors, by (name, "master" or a moment's name)
    steps: set


@dataclass
class Launch:
    said: str
    loaded: State
    final: State
    losses: list


@contextlib.contextmanager
def opened(flags, data="data"):
    """A trainer that has loaded what there is, its checkpointer, and the list of what that says."""
    said = []
    with (
        trainer_for(flags) as trainer,
        Checkpointer(trainer.config, trainer.topology, trainer.tokenizer, said.append) as checkpoints,
    ):
        if checkpoints.will_load:  # the real loop leaves the weights uninitialised
            for slot in trainer.optimizer.slots:
                slot.assign(torch.full((slot.rows, slot.columns), torch.nan))
            checkpoints.load(trainer, data)
        yield trainer, checkpoints, said


def own_state(trainer):
    trainer.optimizer.finish_weights()
    held, values = list(trainer.optimizer.scaling_state().values()), []
    for entry in trainer.entries:
        slot = entry.slot
        held += [tensor for part in (slot.weight, *stored_parts(slot).values()) for tensor in part.tensors()]
        moments = {name: slot.moments.decode(name, stored) for name, stored in slot.moments.items()}
        for part, owned in {"master": slot.master_values(), **moments}.items():
            local = torch.full((slot.rows, slot.columns), torch.nan)
            local[slot.owned.start : slot.owned.stop] = owned
            values.append(((entry.name, part), entry.partition, local.view(entry.partition.local_shape)))
    stored = [tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes() for tensor in held if tensor.numel()]
    return State(trainer.state_dict(), trainer.learning_rate, [stored], values, set(trainer.optimizer.steps.tolist()))


def whole_state(by_rank):
    values = {}
    for key, partition, local in itertools.chain.from_iterable(state.values for state in by_rank):
        whole = values.setdefault(key, torch.full(partition.shape, torch.nan))
        for start, position, length in partition.spans():
            target = whole.narrow(partition.axis or 0, position, length)
            if whole.dim() > 1 and partition.of_experts:
                target = target.narrow(1, partition.first_column, local.shape[1])
            source = local.narrow(partition.axis or 0, start, length)
            target.copy_(torch.where(source.isnan(), target, source))
    assert not any(whole.isnan().any() for whole in values.values())
    steps = set().union(*(state.steps for state in by_rank))
    return State(by_rank[0].progress, by_rank[0].rate, [state.stored[0] for state in by_rank], values, steps)


def _launch(flags, steps, save_at, data):
    try:
        with opened(flags, data) as (trainer, checkpoints, said):
            loaded, batches, losses = own_state(trainer), batches_for(trainer), []
            for _ in range(steps):
                losses.append(trainer.train_step(batches).loss)
                if trainer.iteration in save_at:
                    checkpoints.save(trainer, data)
                checkpoints.poll()
            if not save_at:
                checkpoints.save(trainer, data)
            final = own_state(trainer)
    except UserError as error:
        return str(error)
    return Launch("\n".join(said), loaded, final, losses)


def launch(flags, steps=0, ranks=1, save_at=(), data="data"):
    """In new processes. It saves at the iterations `save_at`, or else at its end."""
    by_rank = workers.run(ranks, _launch, flags, steps, save_at, data)
    assert not isinstance(by_rank[0], str), by_rank[0]
    loaded, final = (whole_state([getattr(one, when) for one in by_rank]) for when in ("loaded", "final"))
    return Launch(by_rank[0].said, loaded, final, by_rank[0].losses)


def refusal(flags, ranks=1):
    """The message with which every rank ends."""
    (message,) = set(workers.run(ranks, _launch, flags, 0, (), "data"))
    return message


def assert_same_values(first, second):
    torch.testing.assert_close(first.values, second.values, rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def listing(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())
