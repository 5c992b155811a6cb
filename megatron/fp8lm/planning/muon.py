"""Muon's part of a step. Its cost goes by matrix and not by row, so each is traced alone, and then dealt to its owner.

A miniature would mislead here: it has few matrices and few replicas, and its first rank owns whichever fall to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from unittest import mock

import torch

from fp8.optimizer.muon import MuonRule, rounds
from fp8.optimizer.rule import Decision
from fp8.parameter.state import ParameterState
from megatron.fp8lm.planning.cost import Cost
from megatron.fp8lm.planning.recorder import Recorder
from megatron.fp8lm.planning.stand_ins import MeanLink


@dataclass(frozen=True)
class MatrixUpdate:
    """What updating one parameter asks of each of the `ranks` that hold its pieces."""

    elements: int
    ranks: int
    leading: Cost  # as the largest of its round, for whose orthogonalisation all wait
    following: Cost  # as another
    sent: Cost  # the bytes alone
    peak: int  # of a whole round of its like


def trace_update(slot: ParameterState, recorder: Recorder, spent: Callable[[], Cost]) -> MatrixUpdate:
    """`slot` owns all its rows. `spent` gives all that has been recorded so far."""
    rule: MuonRule = slot.rule
    peers, one = rule.layout(slot).peers, torch.ones((), device=slot.device)
    ranks = 1 if peers is None else len(peers.ranks)
    decision, settings = Decision(one.bool(), one, [slot], one), rule.settings({"lr": 1.0, "weight_decay": 0.0})

    def traced(count: int) -> tuple[Cost, int]:
        before = spent()
        recorder.peak = live = recorder.live
        with mock.patch.object(MeanLink, "averages", False):
            rule.update_round([(slot, settings)] * count, decision)
        return spent() - before, recorder.peak - live

    full, peak = traced(ranks)
    alone = traced(1)[0] if ranks > 1 else full
    leading, following = (replace(cost, tensor=0.0, experts=0.0) for cost in (alone, full - alone))
    sent = Cost(tensor=full.tensor / ranks, experts=full.experts / ranks)
    return MatrixUpdate(slot.rows * slot.columns, ranks, leading, following * (1 / max(1, ranks - 1)), sent, peak)


def busiest_owner(updates: Sequence[tuple[MatrixUpdate, int]], owners: int) -> Cost:
    """Of parameters, each with its owner: the work of the busiest owner, and the bytes that the mean one sends."""
    by_owner: dict[int, list[MatrixUpdate]] = {}
    for update, owner in updates:
        by_owner.setdefault(owner, []).append(update)

    def work(owned: list[MatrixUpdate]) -> list[Cost]:
        costs = []
        for ranks in {update.ranks for update in owned}:
            alike = [update for update in owned if update.ranks == ranks]
            for first, *others in rounds(alike, lambda update: update.elements, ranks):
                costs += [first.leading, *(update.following for update in others)]
        return costs

    most = max(map(work, by_owner.values()), key=lambda costs: sum(cost.seconds for cost in costs), default=[])
    return sum(most, sum((update.sent for update, _ in updates), Cost()) * (1 / owners))
