import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8.parameter import main_grad
from tests.training_runs import batches_for, trainer_for

UNTIED = "--untie-embeddings-and-output-weights"
THIRD = torch.tensor(1 / 3)


def backward(trainer, loss_grad, passes=2):
    """Micro-batches in three chunks each, whose losses get a gradient of a third."""
    chunk, batches = trainer.model.chunks[0], batches_for(trainer)
    for _ in range(passes):
        batch = next(batches)
        chunk.output_layer.chunk_tokens = -(-batch.labels.numel() // 3)
        (chunk(batch.tokens, batch.labels, batch.loss_mask, loss_grad=loss_grad) / 3).backward()
    return {entry.name: entry.slot.grad.matrix.dequantize().clone() for entry in trainer.entries}


def head_slot(trainer):
    return next(entry.slot for entry in trainer.entries if entry.name == "output_layer.weight")


class WeightSized(TorchDispatchMode):
    """Counts the new tensors of the output layer's shape."""

    def __init__(self, slot):
        super().__init__()
        self.shape, self.count = (slot.rows, slot.columns), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.shape == self.shape and func._schema.returns[0].alias_info is None:
            self.count += 1
        return out


def weight_sized_tensors(trainer):
    head, weight = trainer.model.chunks[0].output_layer, head_slot(trainer).parameter
    x = torch.randn(16, 3, weight.shape[1], dtype=weight.dtype, requires_grad=True)
    head.chunk_tokens = 16
    with WeightSized(head_slot(trainer)) as seen:
        (head(x, weight, torch.ones(3, 16, dtype=torch.long), torch.ones(3, 16), loss_grad=THIRD) / 3).backward()
    return seen.count


@pytest.fixture
def bf16_gemms(monkeypatch):
    """As on a GPU. A CPU that lacks them widens the weight for each GEMM."""
    monkeypatch.setattr("fp8.kernels.gemm.cpu_multiplies_bf16", lambda: True)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("", 1e-6),
        (f"--bf16 {UNTIED}", 0.01),
        (f"--bf16 --opt-level O1 {UNTIED}", 0.01),
        ("--fp16", 0.002),
        ("--bf16 --opt-level O2 --fp8-output-proj --fp8-recipe delayed", 0.01),
    ],
)
def test_a_known_loss_gradient_gives_the_gradients_that_autograd_does(flags, error):
    results = []
    for loss_grad in (None, THIRD):
        with trainer_for(f"--num-layers 1 {flags}") as trainer:
            results.append(backward(trainer, loss_grad))
    # Further down, FP8 layers would round a slightly different gradient to other values.
    for name, grad in list(results[0].items())[-3 if "O1" in flags else 0 :]:
        assert (results[1][name] - grad).norm() < error * grad.norm(), name


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_chunks_add_in_place_and_count_as_addends(bf16_gemms, level):
    with trainer_for(f"--num-layers 1 --bf16 --opt-level {level} {UNTIED}") as trainer:
        assert weight_sized_tensors(trainer) == 0
        assert head_slot(trainer).grad.addends == 3


def test_a_bf16_sum_that_would_stall_rounds_stochastically(bf16_gemms, monkeypatch):
    monkeypatch.setattr(main_grad, "_BF16_STALLS", 2)
    with trainer_for(f"--num-layers 1 --bf16 --opt-level O1 {UNTIED}") as trainer:
        assert weight_sized_tensors(trainer) == 1
        assert head_slot(trainer).grad.addends == 3


def test_a_new_step_starts_a_new_sum():
    with trainer_for(f"--num-layers 1 --bf16 {UNTIED}") as trainer:
        first = backward(trainer, THIRD)
        trainer.optimizer.zero_grad()
        torch.testing.assert_close(backward(trainer, THIRD), first, rtol=0, atol=0)


def test_a_frozen_weight_gets_no_gradient_and_the_layers_still_do():
    with trainer_for(f"--num-layers 1 {UNTIED}") as trainer:
        expected = backward(trainer, THIRD)["decoder.final_layernorm.weight"]
        trainer.optimizer.zero_grad()
        weight = head_slot(trainer).parameter.requires_grad_(False)
        torch.testing.assert_close(backward(trainer, THIRD)["decoder.final_layernorm.weight"], expected)
        assert weight.grad is None


def test_a_broken_promise_raises():
    with trainer_for("--num-layers 1") as trainer:
        with pytest.raises(RuntimeError, match="not the loss_grad"):
            backward(trainer, THIRD * 1.001)
        batch = next(batches_for(trainer))
        loss = trainer.model.chunks[0](batch.tokens, batch.labels, batch.loss_mask, loss_grad=torch.tensor(1.0))
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="run that again first"):
            loss.backward()
