"""The optimizer's step: reduce, check, clip, update, gather.

Only "update" belongs to an `UpdateRule`, and only "reduce" and "gather" to a `DataParallelGroup`. One optimizer may
have several of each, and still takes one gradient norm, one clipping factor and one decision to skip.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8.linear.scaling import AmaxHistory, Histories
from fp8.optimizer.clipping import GroupedGradients, clip_factor
from fp8.optimizer.data_parallel import DataParallelGroup, GradientReducer, WeightGatherer
from fp8.optimizer.rule import Decision, UpdateRule
from fp8.optimizer.updates import AdamWRule
from fp8.parameter.main_grad import Clock
from fp8.parameter.restore import Parts
from fp8.parameter.state import ParameterState, slot_of

_Work = dict[UpdateRule, list[tuple[Any, list[ParameterState]]]]  # for each rule, what its `step` takes


class Optimizer(torch.optim.Optimizer):
    """The base of `fp8.AdamW`. A step whose gradients are not all finite changes nothing, on any rank.

    The decision is taken on the device, so a step never waits for it: `applied`, `grad_norm` and `skipped_steps` are
    tensors, for the caller to read when it wants to.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        slots: Sequence[ParameterState],
        clock: Clock,
        *,
        defaults: Mapping[str, Any],
        histories: Mapping[str, AmaxHistory],
        data_parallel: Sequence[DataParallelGroup],
        rules: Mapping[ParameterState, UpdateRule],
        adopt: Callable[[torch.nn.Parameter], ParameterState] | None,
    ) -> None:
        self.slots: list[ParameterState] = []
        self.user_state: dict[torch.Tensor, dict[str, Any]] = {}  # what the user has added to `state`
        super().__init__(param_groups, dict(defaults))
        self.param_groups = param_groups  # the caller's own list, which its scheduler may hold already
        self.slots = list(slots)
        self.clock = clock
        self.histories = dict(histories)
        self.data_parallel = list(data_parallel)
        self.device = next(p.device for group in param_groups for p in group["params"])
        self.steps = torch.zeros(len(self.slots), dtype=torch.float64, device=self.device)  # applied, for each slot
        self.grad_norm = torch.zeros((), device=self.device)
        self.applied = torch.ones((), dtype=torch.bool, device=self.device)
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=self.device)
        self.clipped = GroupedGradients(self.data_parallel)  # for `fp8.clip_grad_norm_`, whose parameters may be others
        self.waiting_masters: dict[ParameterState, list[Parts]] = {}  # until the next step: see `parameter.masters`
        self.waiting_scales: dict[ParameterState, list[torch.Tensor]] = {}  # the same, of whole int8 weights
        self._stepped = GroupedGradients(self.data_parallel)
        self._adamw = AdamWRule(self.device)
        self._adopt = adopt
        self._histories = Histories(self.histories.values()) if self.histories else None
        for slot in self.slots:
            slot.optimizer = self
            slot.rule = rules.get(slot, slot.rule)
        # Buckets that went during the backward pass must be waited for before any other group's are sent.
        reducers = sorted(self.reducers, key=lambda reducer: not reducer.overlap)
        for reducer in reducers:
            reducer.peers = reducers

    @private.disable_dynamo  # a compiled training step calls it as it is
    @torch.no_grad()
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        max_norm: float | None = None,
        multiplier: torch.Tensor | float = 1.0,
        wait: bool = True,
    ) -> Any:
        """Update from the gradients times `multiplier`, clipped to `max_norm`; the stored gradients stay as they are.

        Without `wait`, sharded weights are still being gathered on return: see `WeightGatherer.wait`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()

        # Reduce. Most buckets went during the backward pass.
        self.finish_gradients()
        self.finish_weights()
        work = self._work()

        # Check.
        slots = [slot for groups in work.values() for _, members in groups for slot in members]
        self.grad_norm = self._stepped.squared_norm(slots, self.device).sqrt().float() * multiplier
        self.applied = self.grad_norm.isfinite()
        self.skipped_steps += ~self.applied

        # Clip, by a factor that the rules apply as they read the gradients.
        clip = clip_factor(self.grad_norm, max_norm) if max_norm else torch.ones_like(self.grad_norm)
        decision = Decision(self.applied, clip * multiplier, self.slots, self.steps)

        # Update.
        for rule, groups in work.items():
            rule.step(groups, decision)
        self._end_step()

        # Gather.
        self.gather_weights(wait=wait)
        return loss

    def _work(self) -> _Work:
        """The slots that have gradients, by rule and then by parameter group."""
        work: _Work = {}
        seen = set()  # PyTorch only warns of a parameter that is listed twice
        for group in self.param_groups:
            members: dict[UpdateRule, list[ParameterState]] = {}
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel() and (slot := self.slot_for(parameter)) not in seen:
                    slot.take_gradient()
                    members.setdefault(slot.rule or self._adamw, []).append(slot)
                    seen.add(slot)
            for rule, slots in members.items():
                work.setdefault(rule, []).append((rule.settings(group), slots))
        return work

    def _end_step(self) -> None:
        """Move on what is fixed for the length of a step: predicted scales, and the keys of stochastic rounding."""
        if self._histories is not None:
            self._histories.advance(self.applied)
        for reducer in self.reducers:
            for autoscale in filter(None, reducer.autoscales):
                autoscale.advance(self.applied)
        self.clock.step += 1
        self.waiting_masters.clear()
        self.waiting_scales.clear()

    @property
    def reducers(self) -> list[GradientReducer]:
        return [group.reducer for group in self.data_parallel if group.reducer is not None]

    @property
    def gatherers(self) -> list[WeightGatherer]:
        return [group.gatherer for group in self.data_parallel if group.gatherer is not None]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this context accumulate without reducing across ranks."""
        with contextlib.ExitStack() as stack:
            for reducer in self.reducers:
                stack.enter_context(reducer.no_sync())
            yield

    def finish_gradients(self) -> None:
        """Complete the reduction across ranks."""
        if reducers := self.reducers:
            reducers[0].finish()  # and with it its peers

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also ends the reduction of a backward pass that raised, so that the batch can be skipped."""
        if any(reducer.interrupted for reducer in self.reducers):
            self.finish_gradients()
        super().zero_grad(set_to_none)

    def gather_weights(self, wait: bool = True) -> None:
        """Send the rows that this rank owns to its replicas."""
        for gatherer in self.gatherers:
            gatherer.start()
        if wait:
            self.finish_weights()

    def finish_weights(self) -> None:
        """Complete a gather that `step(wait=False)` left under way."""
        for gatherer in self.gatherers:
            gatherer.wait()

    @property
    def adopts(self) -> bool:
        """Whether parameters can still be unfrozen or added."""
        return self._adopt is not None

    def slot_for(self, parameter: torch.nn.Parameter) -> ParameterState:
        """The state of a parameter in the groups, made now if it had none."""
        slot = slot_of(parameter)
        if slot is None:
            if self._adopt is None:
                raise RuntimeError("a parameter was unfrozen or added after data-parallel training was set up")
            slot = self._adopt(parameter)
            slot.optimizer = self
            self.slots.append(slot)
            self.steps = torch.cat([self.steps, self.steps.new_zeros(1)])
        elif slot.parameter is not parameter:
            raise RuntimeError(f"a new parameter was made from the .data of {slot.name}: make it from a clone()")
        return slot

    @property
    def stale_scales(self) -> torch.Tensor | None:
        """How often a predicted scale did not suit its operand in this rank's steps so far; None if none is predicted.

        Guarded scaling cast each of those again. Delayed scaling clipped them, and counts an operand once a step.
        """
        return None if self._histories is None else self._histories.stale

    def scaling_state(self) -> dict[str, torch.Tensor]:
        """This rank's amax histories and automatic-scaling factors, by name. Both rebuild themselves if lost."""
        state = {f"amax.{name}": history.past for name, history in self.histories.items()}
        for reducer in self.reducers:
            for bucket, autoscale in zip(reducer.buckets, reducer.autoscales, strict=True):
                if autoscale is not None:
                    names = [f"mu.{slot.name}" for slot in bucket if slot.storage.grad_link.scaled]
                    state.update(zip(names, autoscale.mu.split(1), strict=True))
        return state

    def load_scaling_state(self, state: Mapping[str, torch.Tensor]) -> None:
        """Take over those entries of a `scaling_state` that fit this run."""
        for name, own in self.scaling_state().items():
            if name in state and state[name].shape == own.shape:
                own.copy_(state[name])
        if self._histories is not None:
            self._histories.reload()

    def memory(self) -> dict[str, int]:
        """Bytes of weights, gradients and optimizer state on this rank, for the parameters that it trains."""
        ledgers = [slot.ledger() for slot in self.slots]
        return {part: sum(ledger[part] for ledger in ledgers) for part in ("weights", "gradients", "optimizer")}
