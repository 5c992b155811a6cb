"""AdamW on low-precision state. A step has one order: reduce, check, clip, update, gather."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8.linear.scaling import AmaxHistory, Histories
from fp8.optimizer import state_dict as optimizer_state
from fp8.optimizer.clipping import Gradients, clip_factor
from fp8.optimizer.data_parallel import GradientReducer, WeightGatherer
from fp8.optimizer.state_view import StateView
from fp8.optimizer.updates import Groups, Updater, step_of
from fp8.parameter.main_grad import Clock
from fp8.parameter.masters import Parts
from fp8.parameter.state import ParameterState
from fp8.parameter.tensors import slot_of


class AdamW(torch.optim.Optimizer):
    """What `fp8.initialize` returns. A step whose gradients are not all finite changes nothing, on any rank.

    The decision is taken on the device, so a step never waits for it: `applied`, `grad_norm` and `skipped_steps` are
    tensors, for the caller to read when it wants to.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        slots: Sequence[ParameterState],
        clock: Clock,
        *,
        defaults: Mapping[str, Any] | None = None,
        histories: Mapping[str, AmaxHistory] | None = None,
        reducer: GradientReducer | None = None,
        gatherer: WeightGatherer | None = None,
        norm_group: dist.ProcessGroup | None = None,
        adopt: Callable[[torch.nn.Parameter], ParameterState] | None = None,
    ) -> None:
        """`norm_group` holds the ranks among which the gradient is divided, if it is.

        `adopt` makes the slot of a parameter that is unfrozen, or added to the groups, later.
        """
        stock = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
        self.slots: list[ParameterState] = []
        self._state = StateView(self)
        super().__init__(param_groups, {**stock, **(defaults or {})})
        self.param_groups = param_groups  # the caller's own list, which its rate scheduler may hold already
        self.slots, self.clock, self.histories = list(slots), clock, dict(histories or {})
        self.reducer, self.gatherer, self.norm_group, self._adopt = reducer, gatherer, norm_group, adopt
        self.device = next(p.device for group in param_groups for p in group["params"])
        self.steps = torch.zeros(len(self.slots), dtype=torch.float64, device=self.device)  # applied, for each slot
        self.grad_norm = torch.zeros((), device=self.device)
        self.applied = torch.ones((), dtype=torch.bool, device=self.device)
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=self.device)
        self._updater, self._stepped = Updater(self.device), Gradients()
        self.clipped = Gradients()  # those that `fp8.clip_grad_norm_` was last given
        self.waiting_masters: dict[ParameterState, list[Parts]] = {}  # until the next step: see `masters`
        self._histories = Histories(self.histories.values()) if self.histories else None
        for slot in self.slots:
            slot.optimizer = self

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("this optimizer cannot be pickled or copied: use its state_dict()")

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    @property  # type: ignore[override]
    def state(self) -> StateView:
        """Each parameter's `step`, `exp_avg` and `exp_avg_sq`, decoded. Writes and deletions take effect."""
        return self._state

    @state.setter
    def state(self, state: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
        self._state.replace(state)

    @property
    def adopts(self) -> bool:
        """Whether parameters can still be unfrozen or added."""
        return self._adopt is not None

    @property
    def stale_scales(self) -> torch.Tensor | None:
        """How often a predicted scale did not suit its operand in this rank's steps so far; None if none is predicted.

        Guarded scaling cast each of those again. Delayed scaling clipped them, and counts an operand once a step.
        """
        return None if self._histories is None else self._histories.stale

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in this context accumulate without reducing across ranks."""
        return contextlib.nullcontext() if self.reducer is None else self.reducer.no_sync()

    def finish_gradients(self) -> None:
        """Complete the reduction across ranks."""
        if self.reducer is not None:
            self.reducer.finish()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also ends the reduction of a backward pass that raised, so that the batch can be skipped."""
        if self.reducer is not None and self.reducer.interrupted:
            self.reducer.finish()
        super().zero_grad(set_to_none)

    def finish_weights(self) -> None:
        """Complete a gather that `step(wait=False)` left under way."""
        if self.gatherer is not None:
            self.gatherer.wait()

    def gather_weights(self, wait: bool = True) -> None:
        """Send the rows that this rank owns to the others."""
        if self.gatherer is not None:
            self.gatherer.start()
        if wait:
            self.finish_weights()

    def sum_over_shards(self, value: torch.Tensor) -> None:
        """Add up, in place, a value of which each holder of a part of the gradient has its own part."""
        if self.norm_group is not None:
            dist.all_reduce(value, group=self.norm_group)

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

    def _groups_with_gradients(self) -> Groups:
        groups, seen = [], set()  # PyTorch only warns of a parameter that is listed twice
        for group in self.param_groups:
            optimizer_state.check_group(group)
            members = []
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel() and (slot := self.slot_for(parameter)) not in seen:
                    slot.take_gradient()
                    members.append(slot)
                    seen.add(slot)
            groups.append((step_of(group), members))
        return groups

    @torch._disable_dynamo  # a compiled training step calls it as it is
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
        self.finish_gradients()
        self.finish_weights()
        groups = self._groups_with_gradients()
        squares = self._stepped.squared_norm([slot for _, members in groups for slot in members], self.device)
        self.sum_over_shards(squares)
        self.grad_norm = squares.sqrt().float() * multiplier
        self.applied = self.grad_norm.isfinite()
        self.skipped_steps += ~self.applied
        clip = clip_factor(self.grad_norm, max_norm) if max_norm else torch.ones_like(self.grad_norm)

        factors = self._updater.factors(self.slots, groups, self.steps, self.applied, clip * multiplier)
        self._updater.update(groups, factors)
        if self._histories is not None:
            self._histories.advance(self.applied)
        for autoscale in self.reducer.autoscales if self.reducer is not None else ():
            if autoscale is not None:
                autoscale.advance(self.applied)
        self.clock.step += 1
        self.waiting_masters.clear()
        self.gather_weights(wait)
        return loss

    def scaling_state(self) -> dict[str, torch.Tensor]:
        """This rank's amax histories and automatic-scaling factors, by name. Both rebuild themselves if lost."""
        state = {f"amax.{name}": history.past for name, history in self.histories.items()}
        if self.reducer is not None:
            for bucket, autoscale in zip(self.reducer.buckets, self.reducer.autoscales, strict=True):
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

    def state_dict(self) -> dict[str, Any]:
        """This rank's state as plain tensors, in the layout of PyTorch's optimizers."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        self.finish_weights()
        state_dict = optimizer_state.export(self)
        for after in self._optimizer_state_dict_post_hooks.values():
            state_dict = state_dict if (result := after(self, state_dict)) is None else result
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, at this level or another, or the state of a `torch.optim.AdamW`.

        No weight changes: the saved masters are used once the model holds the weights that were saved with them.
        """
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = state_dict if (result := before(self, state_dict)) is None else result
        optimizer_state.restore(self, state_dict)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
