"""AdamW's update rule, in a few launches: one for each parameter group, or three with whole-tensor scales."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8 import kernels
from fp8.kernels import AdamState, AdamStep, Noise, Table
from fp8.kernels.transfers import upload
from fp8.optimizer import muon
from fp8.optimizer.rule import Decision, UpdateRule
from fp8.parameter.moments import Moments
from fp8.parameter.state import ParameterState, Storage, adam_moments

Groups = Sequence[tuple[AdamStep, Sequence[ParameterState]]]  # the slots that have gradients, under their settings


def check_group(group: Mapping[str, Any]) -> None:
    """Refuse the options of PyTorch's Adam that a step would otherwise ignore."""
    if muon.is_muon_group(group):
        muon.step_of(group)
        return
    for option in ("amsgrad", "maximize", "differentiable"):
        if group.get(option):
            raise ValueError(f"fp8.AdamW does not support Adam's {option}=True")
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("Adam's weight_decay is an L2 penalty, which is not supported: use AdamW")


def step_of(group: Mapping[str, Any]) -> AdamStep:
    """A parameter group's present settings."""
    beta1, beta2 = group["betas"]
    return AdamStep(*map(float, (group["lr"], beta1, beta2, group["eps"], group["weight_decay"])))


class _Group(NamedTuple):
    states: Table[AdamState]
    labels: list[bytes]  # what each state's noise is keyed by, after the seed and the step


class AdamWRule(UpdateRule):
    """AdamW. It keeps the multi-tensor kernels' tables while the same slots, in the same memory, have gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._layout: object = None
        self._groups: list[_Group] = []
        self._betas: tuple[object, torch.Tensor] | None = None

    def moments(self, storage: Storage, rows: int, columns: int, device: torch.device) -> Moments:
        return adam_moments(storage, rows, columns, device)

    def settings(self, group: Mapping[str, Any]) -> AdamStep:
        check_group(group)
        return step_of(group)

    def step(self, groups: Groups, decision: Decision) -> None:
        self.update(groups, self.factors(decision.slots, groups, decision.steps, decision.applied, decision.grad_scale))

    def _prepare(self, slots: Sequence[ParameterState], groups: Groups) -> None:
        layout = len(slots), [[slot.placement() for slot in members] for _, members in groups]
        if layout == self._layout:
            return
        rows = {slot: row for row, slot in enumerate(slots)}
        owners = [[slot for slot in members if slot.owned] for _, members in groups]
        self._groups = [
            _Group(Table(s.adam_state(rows[s]) for s in own), [Noise.label(*s.noise_label) for s in own])
            for own in owners
        ]
        self._layout = layout
        self._betas = None

    def _used_and_betas(self, slots: Sequence[ParameterState], groups: Groups) -> torch.Tensor:
        """For each slot: whether it has a gradient, and its two betas."""
        betas = [(step.beta1, step.beta2) for step, _ in groups]
        if self._betas is None or self._betas[0] != betas:
            used = {slot: (1.0, *pair) for pair, (_, members) in zip(betas, groups, strict=True) for slot in members}
            rows = [used.get(slot, (0.0, 0.0, 0.0)) for slot in slots]
            self._betas = betas, upload(rows, torch.float64, self.device).view(-1, 3)
        return self._betas[1]

    def factors(
        self,
        slots: Sequence[ParameterState],
        groups: Groups,
        steps: torch.Tensor,
        applied: torch.Tensor,
        scale: torch.Tensor,
    ) -> torch.Tensor:
        """Count the step in `steps`, and return a row of `kernels.adamw`'s factors for each slot."""
        self._prepare(slots, groups)
        used, beta1, beta2 = self._used_and_betas(slots, groups).unbind(1)
        apply = used * applied
        steps += apply
        count = steps.clamp_min(1)
        corrections = (1 - beta1**count).reciprocal(), (1 - beta2**count).rsqrt()
        return torch.stack([apply, scale.double().expand_as(apply), *corrections], 1).float()

    def update(self, groups: Groups, factors: torch.Tensor) -> None:
        """Update every slot of the `groups` that `factors` was made for. `ParameterState.update` is its plain twin."""
        for (step, members), (states, labels) in zip(groups, self._groups, strict=True):
            torch.autograd.graph.increment_version([slot.parameter for slot in members])
            if states:
                clock = members[0].clock
                kernels.adamw_many(states, step, factors, Noise.keys((clock.seed, clock.step), labels))
