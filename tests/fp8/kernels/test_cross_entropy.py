import pytest
import torch

from fp8.kernels.cross_entropy import cross_entropy, softmax_statistics
from tests.fp8.kernels.cross_entropy_cases import check_all, operands, run


def test_losses_and_gradients_are_pytorchs_on_whole_and_on_sharded_rows(device):
    check_all(device)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_z_loss_changes_the_gradient_and_not_the_losses(device, ranks):
    logits, labels, weights = operands(384, 300, torch.float32, device)
    exact = logits[:, :300].double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, labels, reduction="none")
    ((expected + 0.01 * exact.logsumexp(1).square()) * weights).sum().backward()
    losses = run(logits, labels, 300, weights, ranks, z_loss=0.01)
    torch.testing.assert_close(losses[0].double(), expected.detach(), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(logits[:, :300].double(), exact.grad, rtol=1e-5, atol=1e-6)


def test_without_weights_the_logits_stay_and_the_losses_are_the_same_bits(device):
    logits, labels, weights = operands(384, 384, torch.bfloat16, device)
    before = logits.clone()
    losses = run(logits, labels, 384, None)
    assert torch.equal(logits, before)
    assert torch.equal(run(logits, labels, 384, weights), losses)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_logit_that_is_not_finite_spoils_its_own_row_alone(device, value, ranks):
    logits, labels, weights = operands(384, 300, torch.bfloat16, device)
    logits[0, 299] = logits[3, 5] = value  # row 3 has no weight
    spoiled = torch.tensor([True, False, False, True, False], device=device)
    assert (run(logits, labels, 300, weights, ranks).isnan() == spoiled).all()
    assert (logits[:, :300].isnan() == spoiled[:, None]).all()


def test_a_label_that_names_no_word_adds_no_target(device):
    logits, labels, weights = operands(384, 300, torch.float32, device)
    labels[:] = torch.tensor([-100, 300, 383, 384, 1 << 40])
    before = logits[:, :300].clone()
    torch.testing.assert_close(run(logits, labels, 300, weights)[0], before.logsumexp(1))
    torch.testing.assert_close(logits[:, :300], before.softmax(1) * weights[:, None])


def test_the_number_of_threads_changes_no_bit(avx2):
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            logits, labels, weights = operands(4096, 4000, torch.float32, "cpu", rows=64)
            results.append((run(logits, labels, 4000, weights), logits))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_operands_that_would_be_read_out_of_bounds_are_refused():
    logits, labels, weights = operands(128, 128, torch.bfloat16, "cpu")
    losses = torch.empty(5)
    with pytest.raises(ValueError, match="labels must be 5 adjacent int64"):
        cross_entropy(logits, labels.int(), 0, 128, losses)
    with pytest.raises(ValueError, match="cannot stand for 129 words"):
        cross_entropy(logits, labels, 0, 129, losses)
    with pytest.raises(ValueError, match="weights must be 5 adjacent float32"):
        cross_entropy(logits, labels, 0, 128, losses, weights[:4])
    with pytest.raises(ValueError, match=r"statistics must be \[ranks, 5, 3\]"):
        cross_entropy(logits, labels, 0, 128, losses, weights, torch.zeros(2, 4, 3))
    with pytest.raises(ValueError, match="out must have shape"):
        softmax_statistics(logits, labels, 0, 128, torch.zeros(5, 2))
