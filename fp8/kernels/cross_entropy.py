"""The softmax cross-entropy of rows of logits, in one launch that overwrites the logits with their gradient.

Column c stands for the word `first + c`, and the columns from `words` on are padding: they are not read, and their
gradient is zero. A label that names none of the words adds no target. A logit that is not finite makes its row's
loss and gradient NaN.

Where ranks share the vocabulary, each runs `softmax_statistics` on its shard, and gives `cross_entropy` all ranks'.
"""

from __future__ import annotations

import torch

from fp8.kernels.operands import Fields, Operands
from fp8.kernels.operators import operator
from fp8.qtensor import QTensor

STATISTICS = 3  # for each row: the largest logit, the sum of exp(logit - largest), and the label's logit or zero
_NO_PEAK = torch.finfo(torch.float32).min  # finite, as a rank may hold nothing but padding
_STRIPE_ELEMENTS = 1 << 23  # the references work on this many logits at a time, in FP32


def _stripes(logits: torch.Tensor) -> list[slice]:
    height = max(1, _STRIPE_ELEMENTS // logits.shape[1])
    return [slice(start, start + height) for start in range(0, len(logits), height)]


def _label_columns(labels: torch.Tensor, first: int, words: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each label's column, or 0, and whether it has one. Both are [rows, 1]."""
    held = ((labels >= first) & (labels < first + words))[:, None]
    return (labels[:, None] - first) * held, held


def reference_statistics(logits: torch.Tensor, labels: torch.Tensor, first: int, words: int, out: torch.Tensor) -> None:
    """`softmax_statistics` in plain PyTorch."""
    if not words:
        out.zero_()[:, 0] = _NO_PEAK
        return
    columns, held = _label_columns(labels, first, words)
    for rows in _stripes(logits):
        values = logits[rows, :words].float()
        peak = values.amax(1, keepdim=True)
        total = (values - peak).exp_().sum(1, keepdim=True) + 0 * values.amin(1, keepdim=True)
        out[rows] = torch.cat([peak, total, torch.where(held[rows], values.gather(1, columns[rows]), 0.0)], 1)


def reference_cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor,
    first: int,
    words: int,
    losses: torch.Tensor,
    weights: torch.Tensor | None = None,
    statistics: torch.Tensor | None = None,
    z_loss: float = 0.0,
) -> None:
    """`cross_entropy` in plain PyTorch."""
    if statistics is None:
        statistics = losses.new_empty(1, len(logits), STATISTICS)
        reference_statistics(logits, labels, first, words, statistics[0])
    peaks, sums, targets = statistics.unbind(2)
    peak = peaks.amax(0)
    total = (sums * (peaks - peak).exp()).sum(0)
    losses.copy_(total.log() + (peak - targets.sum(0)))
    if weights is None:
        return
    columns, held = _label_columns(labels, first, words)
    gains = weights * (1 + 2 * z_loss * (total.log() + peak)) / total
    for rows in _stripes(logits) if words else ():
        grad = (logits[rows, :words].float() - peak[rows, None]).exp_().mul_(gains[rows, None])
        logits[rows, :words] = grad.scatter_add_(1, columns[rows], torch.where(held[rows], -weights[rows, None], 0.0))
    logits[:, words:] = 0


def _operands(
    logits: torch.Tensor, labels: torch.Tensor, first: int, words: int
) -> tuple[Operands, tuple[Fields, int, int, int]]:
    call = Operands(logits, "logits")
    if labels.dtype is not torch.int64 or labels.shape != (call.rows,) or not labels.is_contiguous():
        raise ValueError(f"labels must be {call.rows} adjacent int64, but are {labels.dtype} {tuple(labels.shape)}")
    if first < 0 or not 0 <= words <= call.columns:
        raise ValueError(f"{call.columns} columns of logits cannot stand for {words} words from word {first} on")
    return call, (call.target(QTensor(logits), "logits"), call.address(labels, "labels", 8), first, words)


@operator("out")
def softmax_statistics(logits: torch.Tensor, labels: torch.Tensor, first: int, words: int, out: torch.Tensor) -> None:
    """Write this shard's statistics, [rows, 3] in FP32."""
    call, fields = _operands(logits, labels, first, words)
    if out.shape != (call.rows, STATISTICS):
        raise ValueError(f"out must have shape {(call.rows, STATISTICS)}, but has {tuple(out.shape)}")
    if not call.launch("cross_entropy", *fields, call.floats(out, "out", out.numel()), 0, 0, 0, 0, 0.0):
        reference_statistics(logits, labels, first, words, out)


@operator("logits", "losses")
def cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor,
    first: int,
    words: int,
    losses: torch.Tensor,
    weights: torch.Tensor | None = None,
    statistics: torch.Tensor | None = None,
    z_loss: float = 0.0,
) -> None:
    """Write each row's loss. Given `weights`, overwrite the logits with the gradient of sum(weights * losses).

    `statistics` are those of all shards, [ranks, rows, 3]. Without them the rows are whole. With `z_loss`, the gradient
    is that of losses + z_loss * logsumexp(logits)^2. The losses that are written leave that term out.
    """
    call, fields = _operands(logits, labels, first, words)
    shards = 0, 0
    if statistics is not None:
        if statistics.shape[1:] != (call.rows, STATISTICS) or not len(statistics):
            raise ValueError(f"statistics must be [ranks, {call.rows}, 3], but are {list(statistics.shape)}")
        shards = call.floats(statistics, "statistics", statistics.numel()), len(statistics)
    weighted = 0 if weights is None else call.floats(weights, "weights", call.rows)
    written = call.floats(losses, "losses", call.rows)
    if not call.launch("cross_entropy", *fields, 0, *shards, weighted, written, float(z_loss)):
        reference_cross_entropy(logits, labels, first, words, losses, weights, statistics, z_loss)
