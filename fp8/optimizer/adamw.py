"""`fp8.AdamW`: the step of `step.py`, with the `state` and the `state_dict` that users of PyTorch's AdamW expect."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8 import _torch_private as private
from fp8.linear.scaling import AmaxHistory
from fp8.optimizer import state_dict as optimizer_state
from fp8.optimizer.data_parallel import DataParallelGroup, GradientReducer, WeightGatherer
from fp8.optimizer.muon import is_muon_group
from fp8.optimizer.rule import UpdateRule
from fp8.optimizer.state_view import StateView
from fp8.optimizer.step import Optimizer
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import ParameterState


def _of_first_group(name: str) -> Any:
    def write(self: AdamW, value: object) -> None:
        setattr(self.data_parallel[0], name, value)

    return property(lambda self: getattr(self.data_parallel[0], name), write)


class AdamW(Optimizer):
    """What `fp8.initialize` returns, also for Muon. `builder.OptimizerBuilder` makes one."""

    reducer: GradientReducer | None = _of_first_group("reducer")
    gatherer: WeightGatherer | None = _of_first_group("gatherer")
    norm_group: dist.ProcessGroup | None = _of_first_group("norm_group")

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
        data_parallel: Sequence[DataParallelGroup] = (),
        rules: Mapping[ParameterState, UpdateRule] | None = None,
    ) -> None:
        """`reducer`, `gatherer` and `norm_group` describe one data-parallel group, and `data_parallel` several.

        `rules` names the slots that another rule than AdamW updates. `adopt` makes the slot of a parameter that is
        unfrozen, or added to the parameter groups, later.
        """
        if data_parallel and (reducer, gatherer, norm_group) != (None, None, None):
            raise ValueError("pass either data_parallel, or reducer, gatherer and norm_group")
        self._state = StateView(self)
        adam = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
        defaults = defaults or {}
        super().__init__(
            param_groups,
            slots,
            clock,
            defaults=defaults if is_muon_group(defaults) else {**adam, **defaults},
            histories=histories or {},
            data_parallel=data_parallel or [DataParallelGroup(slots, reducer, gatherer, norm_group)],
            rules=rules or {},
            adopt=adopt,
        )

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("this optimizer cannot be pickled or copied: use its state_dict()")

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    @property  # type: ignore[override]
    def state(self) -> StateView:
        """Each parameter's `step` and moments, decoded. Writes and deletions take effect."""
        return self._state

    @state.setter
    def state(self, state: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
        self._state.replace(state)

    def sum_over_shards(self, value: torch.Tensor) -> None:
        """Add up, in place, a value to which each rank of `norm_group` contributes."""
        self.data_parallel[0].sum_over_shards(value)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state as plain tensors, in the layout of PyTorch's optimizers."""
        pre_hooks, post_hooks = private.save_hooks(self)
        for before in pre_hooks.values():
            before(self)
        self.finish_weights()
        state_dict = optimizer_state.export(self)
        for after in post_hooks.values():
            state_dict = state_dict if (result := after(self, state_dict)) is None else result
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, at this level or another, or the state of a `torch.optim.AdamW`.

        No weight changes: the saved masters are used once the model holds the weights that were saved with them.
        """
        state_dict = dict(state_dict)
        pre_hooks, post_hooks = private.load_hooks(self)
        for before in pre_hooks.values():
            state_dict = state_dict if (result := before(self, state_dict)) is None else result
        optimizer_state.restore(self, state_dict)
        for after in post_hooks.values():
            after(self)
