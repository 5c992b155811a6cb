"""The likelihood of continuations, with the work divided among data-parallel replicas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.model import SavedModel
from megatron.fp8lm.parallel.topology import check_agreement
from megatron.fp8lm.tokenizer import Tokenizer

Ids = Sequence[int]


class Score(NamedTuple):
    log_likelihood: float
    is_greedy: bool


def score(model: SavedModel, requests: Sequence[tuple[Ids, Ids]], batch_tokens: int) -> list[Score]:
    """Collective. A request is a context of one token or more, and its continuation.

    A context that is too long loses its start. Requests that differ only in their last token share one pass.
    """
    window, topology = model.config.model.seq_length, model.topology
    asked = {"their hash": hash(tuple(hash((len(context), *context, *rest)) for context, rest in requests))}
    check_agreement(asked, topology.control, "were given different texts to score")
    readers: dict[tuple[int, ...], list[int]] = {}
    for index, (context, continuation) in enumerate(requests):
        if len(continuation) > window:
            raise UserError(f"a continuation of {len(continuation):,} tokens does not fit in --seq-length {window}")
        if continuation:
            readers.setdefault((*context, *continuation)[-window - 1 : -1], []).append(index)

    totals = torch.zeros(len(requests), 2, dtype=torch.float64)  # log-likelihood, and tokens that were not the best
    every = list(_batches(sorted(readers, key=len, reverse=True), batch_tokens))
    own = every[topology.dp_rank :: topology.dp_size]
    for inputs in tqdm(own, unit="batch", leave=False, disable=None if topology.rank == 0 else True):
        padding = (model.tokenizer.eod,) * len(inputs[0])
        hidden = model.hidden(torch.tensor([row + padding[len(row) :] for row in inputs]))
        if hidden is None:
            continue
        wanted = [
            (index, row, position, token)
            for row, ids in enumerate(inputs)
            for index in readers[ids]
            for position, token in enumerate(requests[index][1], len(ids) - len(requests[index][1]))
        ]
        owners, rows, positions, targets = torch.tensor(wanted).unbind(1)
        figures = _judge(model, hidden[rows, positions], targets.to(hidden.device))
        if topology.tp_rank == 0:
            totals.index_add_(0, owners, figures.cpu().double())
    if topology.expert_link is not None and len(own) * topology.dp_size < len(every):
        model.hidden(torch.tensor([[model.tokenizer.eod]]))  # other replicas' last batches need this one's experts
    dist.all_reduce(totals, group=topology.control)
    if totals.isnan().any():
        raise UserError(f"the model's logits are not finite in this precision ({model.describe()})")
    return [Score(likelihood, not misses) for likelihood, misses in totals.tolist()]


def _judge(model: SavedModel, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    figures = []
    for logits in model.logits(hidden):
        these, targets = targets[: len(logits)], targets[len(logits) :]
        likelihood = logits.gather(1, these[:, None])[:, 0] - logits.logsumexp(1)
        figures.append(torch.stack([likelihood, (logits.argmax(1) != these).float()], 1))
    return torch.cat(figures)


def _batches(longest_first: list[tuple[int, ...]], batch_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    start = 0
    while start < len(longest_first):
        count = max(1, batch_tokens // len(longest_first[start]))
        yield longest_first[start : start + count]
        start += count


def start_token(tokenizer: Tokenizer) -> int:
    """What a document follows: its tokenizer's own start token, or else the end of another document."""
    return (tokenizer.encode_prompt("") or [tokenizer.eod])[0]


def windows(ids: Ids, start: int, length: int, stride: int) -> list[tuple[Ids, Ids]]:
    """Requests that score each token of a document once: the first `length`, and then `stride` at a time."""
    requests: list[tuple[Ids, Ids]] = []
    whole, done = [start, *ids], 0
    while done < len(ids):
        stop = min(len(ids), done + (stride if done else length))
        requests.append((whole[max(0, stop - length) : done + 1], whole[done + 1 : stop + 1]))
        done = stop
    return requests
