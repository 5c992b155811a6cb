import contextlib
import inspect
from unittest import mock

import pytest
import torch.distributed as dist

from tests import workers
from tests.training_runs import PP, SP, ZERO, batches_for, trainer_for

COLLECTIVES = ("all_reduce", "all_to_all_single", "all_gather", "all_gather_into_tensor", "broadcast")


@contextlib.contextmanager
def groups_used():
    """(The collective, its group) of each call."""
    used = set()

    def noting(name, function):
        def call(*args, **kwargs):
            used.add((name, inspect.signature(function).bind(*args, **kwargs).arguments.get("group")))
            return function(*args, **kwargs)

        return call

    names = [name for name in (*COLLECTIVES, "all_gather_single") if hasattr(dist, name)]
    with mock.patch.multiple(dist, **{name: noting(name, getattr(dist, name)) for name in names}):
        yield used


def _first_used_in_a_step(flags):
    with contextlib.ExitStack() as stack:
        with groups_used() as before:
            trainer = stack.enter_context(trainer_for(f"--num-layers 2 --opt-level O4 --bf16 {flags}"))
        with groups_used() as during:
            trainer.train_step(batches_for(trainer))
        assert during
        exchanges = {use for use in during if use[0] == "all_to_all_single"}
        gathering = [{group for name, group in uses if "gather" in name} for uses in (during, before)]
        groups = {group or dist.group.WORLD for _, group in during} - {group or dist.group.WORLD for _, group in before}
        return len(groups), len(exchanges - before), len(gathering[0] - gathering[1])


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        (f"{SP} {PP}", 1),
        (ZERO, 2),
        (f"{ZERO} --opt-level O3 --fp8-grad-reduce autoscale", 2),
        ("--context-parallel-size 2 --cp-comm-type all_gather", 1),
    ],
    ids=["TP x PP", "DP in two hops", "DP in one hop across nodes", "CP x DP"],
)
def test_a_step_uses_no_group_that_was_not_connected_before_the_model_was_built(flags, nodes):
    assert workers.run(4, _first_used_in_a_step, flags, nodes=nodes) == [(0, 0, 0)] * 4


def test_a_job_of_one_gives_nccl_no_collective():
    with groups_used() as used, trainer_for("--num-layers 1 --health-interval 1 --eval-iters 1") as trainer:
        assert trainer.train_step(batches_for(trainer)).health is not None
        trainer.evaluate(batches_for(trainer))
        assert {group for _, group in used} <= {trainer.topology.control}
