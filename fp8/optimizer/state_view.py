"""`optimizer.state`, as PyTorch's AdamW has it: each parameter's step count and moments, over their stored forms."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8.optimizer.step import Optimizer
from fp8.parameter.mirror import Mirror
from fp8.parameter.moments import AdamMoments
from fp8.parameter.state import ParameterState, slot_of
from fp8.parameter.stored import plain


def _names(parameter: torch.Tensor) -> tuple[str, ...]:
    """The entries that the optimizer itself keeps. A parameter that has no slot yet will get Adam's."""
    slot = slot_of(parameter)
    return "step", *(AdamMoments.NAMES if slot is None else slot.moments)


def _count(slot: ParameterState) -> torch.Tensor:
    """A view of the number of steps that were applied to this slot."""
    optimizer: Any = slot.optimizer
    return optimizer.steps[optimizer.slots.index(slot)]


def _read(slot: ParameterState, name: str) -> torch.Tensor:
    if name == "step":
        return _count(slot).to("cpu", torch.float32)
    if slot.sharded:
        raise RuntimeError(f"the moments of {slot.name} are sharded across ranks: use the optimizer's state_dict()")
    return slot.moments.decode(name, slot.moments[name]).view(slot.parameter.shape)


def _check(slot: ParameterState, name: str, value: Any) -> None:
    if name != "step" and value.shape != slot.parameter.shape:
        raise ValueError(f"{name} of {slot.name} must have shape {tuple(slot.parameter.shape)}")


def _write(slot: ParameterState, values: Mapping[str, Any]) -> None:
    """Set some of the entries. Moments are given whole, even to a slot that holds a shard of them."""
    if values.keys() & slot.moments:
        whole = {name: plain(values[name]).detach() if name in values else _read(slot, name) for name in slot.moments}
        owned = slice(slot.owned.start, slot.owned.stop)
        slot.set_moments({name: moment.reshape(slot.rows, -1)[owned] for name, moment in whole.items()})
    count = _count(slot)
    count.fill_(float(values.get("step", count)))  # which also moves the version that mirrors watch


class _Entry:
    """One entry of a slot, as the `Original` behind a `Mirror`. It does not keep the optimizer alive."""

    def __init__(self, slot: ParameterState, name: str) -> None:
        self.slot: Callable[[], Any] = weakref.ref(slot)
        self.name = name

    def stamp(self) -> object:
        slot = self.slot()
        return None if slot is None else (len(slot.optimizer.steps), private.tensor_version(slot.optimizer.steps))

    def read(self) -> torch.Tensor:
        return _read(self.slot(), self.name)

    def write(self, values: torch.Tensor) -> None:
        _write(self.slot(), {self.name: values})


def entry_of(slot: ParameterState, name: str) -> torch.Tensor:
    """A slot's "step", or one of its moments, in FP32, as a mirror."""
    return Mirror.of(_Entry(slot, name))


class StateEntry(MutableMapping[str, Any]):
    """One parameter's entries. The optimizer's are listed once it has stepped, and deleting one sets it to zero."""

    def __init__(self, optimizer: Optimizer, parameter: Any) -> None:
        self._optimizer = optimizer
        self._parameter = parameter

    def _added(self) -> dict[str, Any]:
        return self._optimizer.user_state.get(self._parameter, {})

    def __iter__(self) -> Iterator[str]:
        slot = slot_of(self._parameter)
        return iter([*(_names(self._parameter) if slot is not None and _count(slot) else ()), *self._added()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return any(name == each for each in self)

    def __getitem__(self, name: str) -> Any:
        slot = slot_of(self._parameter)
        return entry_of(slot, name) if slot is not None and name in _names(self._parameter) else self._added()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, other: Any = (), /, **more: Any) -> None:
        values = dict(other, **more)
        if own := {name: values.pop(name) for name in _names(self._parameter) if name in values}:
            slot = self._optimizer.slot_for(self._parameter)
            for name, value in own.items():
                _check(slot, name, value)
            _write(slot, own)
        if values:
            self._optimizer.user_state.setdefault(self._parameter, {}).update(values)

    def __delitem__(self, name: str) -> None:
        if name in _names(self._parameter):
            self[name] = torch.zeros_like(self[name])
        else:
            del self._added()[name]

    def clear(self) -> None:
        self._optimizer.user_state.pop(self._parameter, None)
        if (slot := slot_of(self._parameter)) is not None:
            slot.moments.zero_()
            _count(slot).zero_()

    def copy(self) -> dict[str, Any]:
        """The present values, no longer tied to the optimizer."""
        return {name: value.clone() if name in _names(self._parameter) else value for name, value in self.items()}

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(dict(self))


class StateView(MutableMapping[torch.Tensor, Any]):
    """The entries, by parameter. Like PyTorch's `defaultdict`, it answers for one that has not stepped yet."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[torch.Tensor]:
        counts = zip(self._optimizer.slots, self._optimizer.steps.tolist(), strict=True)
        return iter(dict.fromkeys([*(slot.parameter for slot, count in counts if count), *self._optimizer.user_state]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, parameter: object) -> bool:
        return any(parameter is each for each in self)

    def __getitem__(self, parameter: torch.Tensor) -> StateEntry:
        held = (p for group in self._optimizer.param_groups for p in group["params"])
        if not any(parameter is p for p in held) and parameter not in self:
            raise KeyError("this parameter is in none of the optimizer's groups")
        return StateEntry(self._optimizer, parameter)

    def get(self, parameter: torch.Tensor, default: Any = None) -> Any:
        return StateEntry(self._optimizer, parameter) if parameter in self else default

    def __setitem__(self, parameter: torch.Tensor, values: Mapping[str, Any]) -> None:
        self._set({parameter: values}, [parameter])

    def replace(self, state: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
        """Hold this state and no other."""
        if state is not self and (state or self._optimizer.slots):
            self._set(state, [*(slot.parameter for slot in self._optimizer.slots), *self._optimizer.user_state])

    def _set(self, state: Mapping[torch.Tensor, Mapping[str, Any]], cleared: list[torch.Tensor]) -> None:
        """Everything is checked, and copied if it mirrors this optimizer, before anything is cleared."""
        new = []
        for parameter, entries in state.items():
            values = {name: value.clone() if isinstance(value, Mirror) else value for name, value in entries.items()}
            trained = parameter.requires_grad or slot_of(parameter) is not None or self._optimizer.adopts
            if parameter.numel() and trained:
                new.append((self[parameter], values))
                for name in values.keys() & _names(parameter):
                    _check(self._optimizer.slot_for(parameter), name, values[name])  # type: ignore[arg-type]
        for parameter in cleared:
            StateEntry(self._optimizer, parameter).clear()
        for target, values in new:
            target.update(values)

    def __delitem__(self, parameter: torch.Tensor) -> None:
        self[parameter].clear()

    def pop(self, parameter: torch.Tensor, *default: Any) -> Any:  # type: ignore[override]
        if parameter not in self:
            if not default:
                raise KeyError("this parameter has no state")
            return default[0]
        values = self[parameter].copy()
        del self[parameter]
        return values

    def popitem(self) -> tuple[torch.Tensor, Any]:
        parameter, _ = dict.fromkeys(self).popitem()
        return parameter, self.pop(parameter)

    def clear(self) -> None:
        self.replace({})

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return dict, (list(self.items()),)

    def __repr__(self) -> str:
        return repr(dict(self))
