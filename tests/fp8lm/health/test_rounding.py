import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.fp8lm.health.rounding import matrix_names
from megatron.fp8lm.metrics.health_figures import HealthWarnings
from megatron.fp8lm.metrics.reports import TENSORS
from tests import workers
from tests.training_runs import INTERLEAVED, PP, SP, TP, ZERO, assert_identical, batches_for, train, trainer_for

UNOBSERVED = "--health-interval 0 --no-check-for-nan-in-loss-and-grad"
FC2 = "decoder.layers.0.mlp.linear_fc2"


def _health(flags):
    with trainer_for(f"--bf16 --health-interval 1 {flags}") as trainer:
        return trainer.train_step(batches_for(trainer)).health


def _healths(variants):
    return [_health(flags) for flags in variants]


def test_every_layout_reports_all_layers_as_one_process_does_and_the_links_that_it_rounds():
    layouts = {
        f"{SP} {ZERO}": {"sequence": 31.5, "gradients": 30, "weights": 31.5},
        f"{TP} {INTERLEAVED}": {"tensor": 31.5, "pipeline": 44},
        f"{PP} --recompute-granularity full --fp8-recipe tensorwise": {"pipeline": 44, "gradients": 30},
    }
    alone = _health("--opt-level O4")
    assert list(alone.layers) == matrix_names(4)[:-1]
    assert all(tuple(alone.layers[name]) == TENSORS for name in matrix_names(4)[2:-1])
    assert not alone.links
    by_rank = workers.run(4, _healths, [f"--opt-level O4 {flags}" for flags in layouts])
    assert all(healths == by_rank[0] for healths in by_rank)
    for health, links in zip(by_rank[0], layouts.values(), strict=True):
        assert {link: figures.snr_db for link, figures in health.links.items()} == pytest.approx(links, abs=2)
        assert list(health.layers) == list(alone.layers)
        for name in matrix_names(4)[2:-1]:
            for tensor in TENSORS[:3]:
                assert health.layers[name][tensor].snr_db == pytest.approx(alone.layers[name][tensor].snr_db, abs=2)
            assert 20 < health.layers[name]["weight_grad"].snr_db < 32


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, f"{SP} {ZERO} --opt-level O4 --hidden-dropout 0.1"),
        (4, f"{PP} --opt-level O3 --fp8-recipe delayed --fp8-grad-reduce autoscale --recompute-granularity full"),
        (2, f"{SP} --opt-level O3 --fp4-recipe nvfp4"),
    ],
)
def test_observing_changes_no_bit_and_no_traffic(ranks, flags):
    flags = f"--bf16 --num-layers 2 {flags}"
    observed, plain = train(ranks, f"{flags} --health-interval 1", f"{flags} {UNOBSERVED}")
    assert_identical(observed, plain)
    assert observed.sent == plain.sent
    torch.testing.assert_close(observed.scaling, plain.scaling, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["dge-occ", "nvfp4"])
def test_fp4_operands_and_packed_weights_are_what_is_measured_and_raise_no_warning(recipe):
    health = _health(f"--opt-level O2 --num-layers 1 --fp4-recipe {recipe}")
    assert all(15 < health.layers[FC2][tensor].snr_db < 27 for tensor in TENSORS[:3])
    assert not HealthWarnings().lines(1, health)


def test_only_what_is_rounded_is_reported():
    health = _health("--opt-level O0 --num-layers 1")
    assert {tensor for tensors in health.layers.values() for tensor in tensors} == {"weight"}
    assert health.layers[FC2]["weight"].snr_db == pytest.approx(55.6, abs=0.5)
    assert "weight" not in _health("--opt-level O4 --no-master-residual --num-layers 1").layers[FC2]


def test_an_fp8_output_layer_reports_its_operands():
    head = _health("--opt-level O2 --num-layers 1 --fp8-output-proj").layers["output_layer"]
    assert {tensor: figures.snr_db > 25 for tensor, figures in head.items()} == {"input": True, "output_grad": True}


def test_a_longer_one_byte_sum_is_noisier():
    flags = "--opt-level O2 --num-layers 1 --micro-batch-size 1 --global-batch-size"
    one, many = (_health(f"{flags} {count}").layers[FC2]["weight_grad"].snr_db for count in (1, 32))
    assert one == pytest.approx(31.5, abs=0.5)
    assert many < one - 8


def test_a_jump_saturates_delayed_scales_and_a_drop_underflows_them():
    with trainer_for("--bf16 --opt-level O2 --fp8-recipe delayed --num-layers 1 --health-interval 2") as trainer:
        batches, found = batches_for(trainer), []
        for factor in (1, 100, 1, 1e-6):
            trainer.model.core.grad_scale_func = lambda loss, factor=factor: loss * factor
            found.append(trainer.train_step(batches).health)
    assert found[0] is found[2] is None
    jump, drop = (found[step].layers[FC2]["output_grad"] for step in (1, 3))
    assert (jump.saturation > 0.5, jump.snr_db < 3, jump.underflow) == (True, True, 0)
    assert (drop.underflow > 0.5, drop.saturation) == (True, 0)


def _reduce_equal_gradients():
    with trainer_for("--bf16 --opt-level O2 --num-layers 1 --health-interval 1 --fp8-grad-reduce autoscale") as trainer:
        for autoscale in trainer.optimizer.reducer.autoscales:
            autoscale.mu.fill_(8)
        return trainer.train_step(batches_for(trainer)).health.links["gradients"]


def test_sums_that_overflow_a_shared_scale_show_on_the_gradient_link():
    figures, _ = workers.run(2, _reduce_equal_gradients)
    assert figures.saturation > 0.01
    assert figures.snr_db < 15


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        return func(*args, **(kwargs or {}))


def _host_reads(flags):
    """Of a step: values read back, and operations whose shape depends on values."""
    with trainer_for(f"--bf16 --opt-level O4 --num-layers 2 {PP} {flags}") as trainer:
        tolist, lists = torch.Tensor.tolist, []
        with HostReads() as reads, pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", lambda tensor: lists.append(1) or tolist(tensor))
            trainer.train_step(batches_for(trainer))
        return reads.count + len(lists)


def _added_host_reads():
    plain, ordinary, measured = map(_host_reads, (UNOBSERVED, "", "--health-interval 1"))
    return ordinary - plain, measured - plain


def test_an_ordinary_step_reads_nothing_back_and_a_measured_one_a_single_table():
    assert workers.run(4, _added_host_reads) == [(0, 1)] * 4
