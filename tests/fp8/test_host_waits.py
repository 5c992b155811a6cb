import pytest
import torch

import fp8
from fp8 import kernels
from fp8.distributed.link import Pending
from fp8.linear import scaling as history
from fp8.parameter.tensors import Weight
from tests.device_model import HostWaits, Races
from tests.fp8.measures import same
from tests.fp8.models import LEVELS, Tiny, batch, build, train, weights

RECIPES = [
    *((level, {}) for level in LEVELS),
    ("O0", {"product": "e4m3"}),
    ("O2", {"scaling": "tensorwise"}),
    ("O4", {"scaling": "delayed", "product": "hybrid"}),
]


def two_steps(model, optimizer, tokens):
    """With all that a user's loop may do: micro-batches, both kinds of clipping, and a schedule that moves betas."""
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
    for clip in (fp8.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        for _ in range(2):
            model(tokens).backward()
        clip(model.parameters(), 1.0)
        optimizer.step(max_norm=0.5)
        optimizer.zero_grad()
        schedule.step()


@pytest.mark.parametrize(("level", "options"), RECIPES)
def test_a_step_reads_nothing_back(level, options):
    model, optimizer = build(level, **options)
    with HostWaits("cpu").watching() as waits:
        two_steps(model, optimizer, batch(0))
        float(optimizer.grad_norm)
    # On a GPU `poll` reads only what has arrived. It asks about all layers at once, until their histories are filled.
    asked = ["poll in transfers.py"] if options.get("scaling") == "delayed" else []
    assert waits.callers == [*asked, "test_a_step_reads_nothing_back in test_host_waits.py"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("level", "options"), RECIPES)
def test_cuda_reports_no_synchronisation_in_a_step(level, options):
    model, optimizer = build(level, Tiny().cuda().bfloat16(), **options)
    tokens = batch(0).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        two_steps(model, optimizer, tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.applied


def test_when_the_host_learns_of_a_filled_history_changes_no_bit(monkeypatch):
    def run():
        model, optimizer = build("O2", scaling="delayed", margin=1)
        return train(model, optimizer, 4), weights(model), [each.filled for each in optimizer.histories.values()]

    *prompt, filled = run()
    monkeypatch.setattr(history.Download, "poll", lambda self: None)
    *never, unfilled = run()
    assert same(prompt, never) and all(filled) and not any(unfilled)


@pytest.mark.parametrize(("level", "options", "times"), [("O0", {"product": "e4m3"}, 1), ("O2", {}, 0), ("O4", {}, 0)])
def test_a_weight_is_quantised_once_a_step_or_else_only_by_the_optimizer(level, options, times, monkeypatch):
    model, optimizer = build(level, **options)
    weight, reads, cast = model.up.weight, [], kernels.cast
    address = (weight.stored.data if isinstance(weight, Weight) else weight).data_ptr()

    def counting(source, target, *rest):
        operands = [source] if times else [target] * (target is not None)
        reads.extend(matrix for matrix in operands if matrix.data.data_ptr() == address)
        cast(source, target, *rest)

    monkeypatch.setattr(kernels, "cast", counting)
    train(model, optimizer, 2, micro_batches=3)
    assert len(reads) == 2 * times


def reading(values):
    total = values.sum()
    yield None
    return total


@pytest.mark.parametrize("how", ["waited for", "dropped", "waited for on another stream", "not kept"])
def test_the_inputs_of_a_collective_outlive_its_use_of_them(how):
    with Races().watching() as races:
        side, other = (type(races.main)() for _ in range(2))
        values = torch.ones(8)
        pending = Pending(reading(values), side, None if how == "not kept" else values)
        del values
        if how == "dropped":
            del pending
        elif how != "not kept":
            with torch.cuda.stream(races.main if how == "waited for" else other):
                pending.wait()
        torch.ones(8)
    assert bool(races.found) == (how == "not kept")
