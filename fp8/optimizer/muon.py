"""Muon's update rule, for matrices that one data-parallel rank owns whole.

    M = lerp(M, G, 1 - momentum)
    U = lerp(G, M, momentum) with Nesterov's look-ahead, else M
    W = (1 - lr * weight_decay) W - lr * orthogonalised(U)

M is the only state, and U comes from M before it is rounded. Orthogonalising amplifies any noise in M, so int8 rounds
to nearest, which errs half as much as rounding stochastically. M still decays, with its blocks' scales, and a step's
gradient is many times a last place. The float formats have no such scales, and round stochastically.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from fp8 import kernels
from fp8.formats import BLOCK_SIZE, E4M3, INT8, Block, Format
from fp8.kernels import AdamState, AdamStep, Noise, reference
from fp8.kernels.multi_tensor import adamw_alone
from fp8.kernels.transfers import upload
from fp8.optimizer.newton_schulz import NewtonSchulz
from fp8.optimizer.rule import Decision, UpdateRule
from fp8.optimizer.whole_matrices import MatrixLayout, transform_round
from fp8.parameter.moments import Moments
from fp8.parameter.state import ParameterState, Storage
from fp8.qtensor import QTensor

MOMENTUM = "momentum_buffer"  # PyTorch's name for it
# Of a Muon group beside Adam's. A scheduler that cycles momentum writes it to the first of every group's betas.
UNSET_BETAS = None, None
_STRIPE_ELEMENTS = 1 << 24  # bounds the FP32 temporaries
T = TypeVar("T")


@dataclass(frozen=True)
class MuonStep:
    """The hyperparameters of one step."""

    momentum: float
    nesterov: bool
    newton_schulz: NewtonSchulz
    lr: float = 0.0
    weight_decay: float = 0.0


def is_muon_group(group: Mapping[str, Any]) -> bool:
    """Whether a parameter group is one of `torch.optim.Muon`'s."""
    return "ns_steps" in group


def step_of(group: Mapping[str, Any]) -> MuonStep:
    """The present settings of such a group."""
    scales: dict[str | None, Any] = {"match_rms_adamw": ("spectral", 0.2)}
    scales |= dict.fromkeys((None, "original"), ("shape_scaling", 1.0))
    if group["adjust_lr_fn"] not in scales:
        raise ValueError(f"Muon's adjust_lr_fn {group['adjust_lr_fn']!r} is not supported")
    if group.get("maximize"):
        raise ValueError("Muon's maximize=True is not supported")
    a, b, c = group["ns_coefficients"]
    mode, extra = scales[group["adjust_lr_fn"]]
    iteration = NewtonSchulz(((a, b, c),) * group["ns_steps"], mode, extra, eps=group["eps"])
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    cycled, adams = group.get("betas", UNSET_BETAS)
    momentum = cycled if adams is None and cycled is not None else group["momentum"]
    return MuonStep(float(momentum), bool(group["nesterov"]), iteration, lr, decay)


def rounds(items: Sequence[T], size: Callable[[T], int], ranks: int) -> list[Sequence[T]]:
    """One item for each of so many ranks at a time. Those of a size go together, so that few ranks wait."""
    ordered = sorted(items, key=size, reverse=True)
    return [ordered[start : start + ranks] for start in range(0, len(ordered), ranks)]


def _stripes(slot: ParameterState) -> Iterator[tuple[int, int]]:
    height = BLOCK_SIZE * max(1, _STRIPE_ELEMENTS // (BLOCK_SIZE * slot.columns))
    return ((start, min(start + height, slot.rows)) for start in range(0, slot.rows, height))


class MuonRule(UpdateRule):
    whole_matrix = True

    def __init__(
        self, momentum: Format, fixed: MuonStep | None = None, layouts: Mapping[str, MatrixLayout] | None = None
    ) -> None:
        """Without `fixed` settings, the parameter groups must be `torch.optim.Muon`'s.

        `layouts` are by the parameter's name. One that has none is a single matrix, or a stack of experts.
        """
        self._format = momentum
        self._fixed = fixed
        self._layouts = dict(layouts or {})

    def moments(self, storage: Storage, rows: int, columns: int, device: torch.device) -> Moments:
        return Moments({MOMENTUM: self._format}, rows, columns, device)

    def settings(self, group: Mapping[str, Any]) -> MuonStep:
        if self._fixed is None:
            return step_of(group)
        return replace(self._fixed, lr=float(group["lr"]), weight_decay=float(group["weight_decay"]))

    def layout(self, slot: ParameterState) -> MatrixLayout:
        return self._layouts.get(slot.name) or MatrixLayout(len(slot.parameter) if slot.storage.stacked else 1)

    def step(self, groups: Sequence[tuple[MuonStep, Sequence[ParameterState]]], decision: Decision) -> None:
        work = [(slot, settings) for settings, slots in groups for slot in slots]
        places = {slot: place for place, slot in enumerate(decision.slots)}
        counted = upload([places[slot] for slot, _ in work], torch.int64, decision.steps.device)
        decision.steps[counted] += decision.applied
        by_peers: dict[Any, list[tuple[ParameterState, MuonStep]]] = {}
        for slot, settings in work:
            slot.changed()
            if slot.owned:
                by_peers.setdefault(self.layout(slot).peers, []).append((slot, settings))
        for peers, owned in by_peers.items():
            for each in rounds(owned, lambda job: job[0].rows * job[0].columns, len(peers.ranks) if peers else 1):
                self.update_round(each, decision)

    def update_round(self, work: Sequence[tuple[ParameterState, MuonStep]], decision: Decision) -> None:
        """Update slots that have the same peers, at most one for each of those."""
        looked_ahead = (_advance_momentum(slot, settings, decision) for slot, settings in work)
        jobs = [(self.layout(slot), settings.newton_schulz) for slot, settings in work]
        for update, (slot, settings) in zip(transform_round(looked_ahead, jobs), work, strict=True):
            _descend(slot, update, settings, decision.applied)


def _advance_momentum(slot: ParameterState, settings: MuonStep, decision: Decision) -> torch.Tensor:
    """Store the new M, if the step is applied, and return U."""
    update = torch.empty(slot.rows, slot.columns, dtype=settings.newton_schulz.dtype, device=slot.device)
    key = Noise.keyed(slot.clock.seed, slot.clock.step, "momentum", slot.name, slot.part).key
    for start, stop in _stripes(slot):
        stored = slot.moments[MOMENTUM].slice_rows(start, stop)
        grad = slot.grad.matrix.slice_rows(start, stop).dequantize().mul_(decision.grad_scale)
        momentum = stored.dequantize().lerp_(grad, 1 - settings.momentum)
        update[start:stop] = grad.lerp_(momentum, settings.momentum) if settings.nesterov else momentum
        rounded = QTensor.empty(stop - start, slot.columns, stored.format, Block.TILE, slot.device).zero_()
        kernels.accumulate(rounded, QTensor(momentum), None if stored.format is INT8 else Noise(key, start))
        reference.write(stored, rounded, decision.applied)
    return update


def _descend(slot: ParameterState, update: torch.Tensor, settings: MuonStep, applied: torch.Tensor) -> None:
    """AdamW's kernel knows every format of weight and master. With no history, and one for its denominator, it
    subtracts lr * update. The moments that it writes are thrown away."""
    step = AdamStep(settings.lr, beta1=0.0, beta2=0.0, eps=1.0, weight_decay=settings.weight_decay)
    factors = torch.cat([applied.float().view(1), upload([1.0, 1.0, 0.0], torch.float32, slot.device)])[None]
    key = Noise.keyed(slot.clock.seed, slot.clock.step, *slot.noise_label).key
    for start, stop in [(0, slot.rows)] if slot.storage.weight is Block.TENSOR else _stripes(slot):
        master = None if slot.master is None else slot.master.slice_rows(start, stop)
        m, v = (QTensor.empty(stop - start, slot.columns, E4M3, Block.TILE, slot.device).zero_() for _ in range(2))
        state = AdamState(slot.weight.slice_rows(start, stop), master, QTensor(update[start:stop]), m, v, 0, start)
        adamw_alone(kernels.adamw, state, step, factors, key)
