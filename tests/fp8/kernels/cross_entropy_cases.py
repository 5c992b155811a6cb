"""The cross-entropy kernel against `F.cross_entropy`, for the tests and for the sanitisers."""

import itertools

import torch
import torch.nn.functional as F

from fp8.kernels.cross_entropy import cross_entropy, softmax_statistics

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Columns, words and ranks: one word; ragged spans; several rounds of a block; a rank with nothing but padding.
SHAPES = ((1, 1, 1), (37, 35, 1), (384, 300, 1), (8448, 8441, 1), (384, 300, 3), (512, 130, 4))


def operands(columns, words, dtype, device, rows=5):
    """Rows lie an odd distance apart unless `columns` is a multiple of 128. The padding is poisoned."""
    generator = torch.Generator().manual_seed(columns)
    values = torch.randn(rows, columns + bool(columns % 128) * 2, generator=generator) * 3
    values[1] += 90
    values[2] -= 200
    values[:, words:] = torch.nan
    labels = torch.randint(words, (rows,), generator=generator)
    labels[0], labels[-1] = 0, words - 1
    weights = torch.rand(rows, generator=generator)
    weights[3] = 0
    return values.to(device, dtype)[:, :columns], labels.to(device), weights.to(device)


def run(logits, labels, words, weights, ranks=1, z_loss=0.0):
    """Each rank's losses. The ranks' shards are views of `logits`."""
    width = logits.shape[1] // ranks
    shards = [
        (logits[:, first : first + width], labels, first, min(max(words - first, 0), width))
        for first in range(0, logits.shape[1], width)
    ]
    statistics = None
    if ranks > 1:
        statistics = torch.empty(ranks, len(logits), 3, device=logits.device)
        for shard, out in zip(shards, statistics, strict=True):
            softmax_statistics(*shard, out)
    losses = torch.empty(ranks, len(logits), device=logits.device)
    for shard, out in zip(shards, losses, strict=True):
        cross_entropy(*shard, out, weights, statistics, z_loss)
    return losses


def check_all(device):
    for (columns, words, ranks), dtype in itertools.product(SHAPES, DTYPES):
        logits, labels, weights = operands(columns, words, dtype, device)
        exact = logits[:, :words].double().requires_grad_()
        expected = F.cross_entropy(exact, labels, reduction="none")
        (expected * weights).sum().backward()
        losses = run(logits, labels, words, weights, ranks)
        assert (losses == losses[0]).all()
        torch.testing.assert_close(losses[0].double(), expected.detach(), rtol=1e-5, atol=1e-6)
        rounding = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(logits[:, :words].double(), exact.grad, rtol=rounding + 1e-5, atol=2e-7)
        assert not logits[:, words:].any()
