from dataclasses import replace

import pytest
import torch

from fp8.linear.fused_casts import FusedCast
from fp8.linear.gemms import Fp8Product
from tests.training_runs import LLAMA, trainer_for

SHAPE = 16, 2, 64


def first_layer(trainer):
    return trainer.model.chunks[0].decoder.layers[0]


def randn(seed, dtype=torch.float32):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(layer, x):
    torch.manual_seed(0)
    return layer(x)[0]


def gradients(layer, dtype):
    x = randn(0, dtype).requires_grad_()
    y = run(layer, x)
    return [y, *torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], randn(1, dtype))]


@pytest.mark.parametrize("flags", ["--position-embedding-type rope", LLAMA])
def test_with_dropout_every_gradient_is_the_slope_of_the_output(flags):
    with trainer_for(f"--num-layers 1 --hidden-dropout 0.3 --init-method-std 0.2 {flags}") as trainer:
        layer, x = first_layer(trainer), randn(0)
        y, *grads = gradients(layer, torch.float32)
        for tensor, grad in zip([x, *layer.parameters()], grads, strict=True):
            step, ends = 0.02 * grad / grad.norm(), []
            with torch.no_grad():
                for move in step, -2 * step:
                    tensor += move
                    ends.append((run(layer, x).double() * randn(1)).sum())
                tensor += step
            assert ends[0] - ends[1] == pytest.approx(0.04 * grad.norm().item(), rel=5e-3)
        assert not torch.equal(layer(x)[0], y), "a second pass draws other masks"
        assert torch.equal(layer.eval()(x)[0], layer(x)[0])


class Unfused(Fp8Product):
    takes_sources = False

    def inputs(self, x, *arguments, **options):
        assert not isinstance(x, FusedCast)
        return super().inputs(x, *arguments, **options)

    def grads(self, dy, *arguments, **options):
        assert not isinstance(dy, FusedCast)
        return super().grads(dy, *arguments, **options)


@pytest.mark.parametrize("scaling", ["blockwise", "tensorwise --fp8-format hybrid", "delayed --fp8-margin 2"])
@pytest.mark.parametrize("flags", ["--opt-level O2", f"--opt-level O4 {LLAMA}"])
def test_fused_operands_are_those_that_a_cast_of_the_plain_values_gives(flags, scaling):
    # In an FP32 model the plain values are the kernels' own, so only re-tiling and O4's reused scale can differ.
    with trainer_for(f"--num-layers 1 --hidden-dropout 0.1 {flags} --fp8-recipe {scaling}") as trainer:
        layer = first_layer(trainer)
        fused = gradients(layer, torch.float32)
        for module in layer.modules():
            if hasattr(module, "product"):
                module.product = Unfused(module.product.recipe, torch.device("cpu"))
        for got, want in zip(fused, gradients(layer, torch.float32), strict=True):
            assert (got - want).norm() <= 5e-3 * want.norm()


def test_delayed_scales_give_the_same_bits_whenever_the_host_learns_of_the_history():
    with trainer_for("--num-layers 1 --bf16 --opt-level O4 --fp8-recipe delayed") as trainer:
        layer, results = first_layer(trainer), []
        for filled in False, True:
            for history in trainer.optimizer.histories.values():
                history.load(torch.full_like(history.past, 2.0))
                history.filled = filled
            results.append(gradients(layer, torch.bfloat16))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("level", ["O0", "O4"])
def test_frozen_weights_and_a_retained_graph_change_no_other_gradient(level):
    with trainer_for(f"--num-layers 1 --bf16 --opt-level {level} --position-embedding-type rope") as trainer:
        layer = first_layer(trainer)
        y, dx, *by_parameter = gradients(layer, torch.bfloat16)
        expected = [grad for grad in by_parameter if grad.dim() == 1]
        vectors = [p for p in layer.parameters() if p.requires_grad_(p.dim() == 1).requires_grad]
        x = randn(0, torch.bfloat16).requires_grad_()
        again = run(layer, x)
        for retain in True, False:
            grads = torch.autograd.grad(again, [x, *vectors], randn(1, torch.bfloat16), retain_graph=retain)
            torch.testing.assert_close([again, *grads], [y, dx, *expected], rtol=0, atol=0)


def test_an_fp32_sum_takes_bf16_products_unrounded_and_still_announces_them():
    with trainer_for("--num-layers 1 --bf16") as trainer:
        layer, announced = first_layer(trainer), []
        slot = layer.mlp.linear_fc1.weight.fp8_slot
        slot.on_gradient = announced.append
        sums = []
        for _ in range(3):
            run(layer, randn(0, torch.bfloat16)).backward(randn(1, torch.bfloat16))
            sums.append(slot.grad.matrix.data.clone())
        assert announced == [slot] * 3 and slot.grad.addends == 3
        addend = sums[2] - sums[1]
        assert 0 < (addend - sums[0]).norm() < 2**-8 * addend.norm()


def test_sequence_parallel_ranks_take_their_own_rows_of_one_dropout_mask():
    with trainer_for("--num-layers 1 --hidden-dropout 0.5") as trainer:
        context = trainer.model.context
        context.channel.link.rank = 3
        assert context.residual_dropout(10, True).noise.row == 0
        assert replace(context, sequence_parallel=True).residual_dropout(10, True).noise.row == 30
        context.channel.link.rank = 0
