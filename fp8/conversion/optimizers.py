"""PyTorch's own optimizers, as `fp8.initialize` checks them and takes their place."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from fp8 import _torch_private as private
from fp8.optimizer.adamw import AdamW
from fp8.optimizer.muon import MOMENTUM, UNSET_BETAS, MuonRule, is_muon_group
from fp8.optimizer.updates import check_group
from fp8.parameter.state import Kind

Groups = list[dict[str, Any]]


def as_list(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    if given is None:
        return []
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) and given else [given]
    for optimizer in optimizers:
        if type(optimizer) not in (torch.optim.AdamW, torch.optim.Adam, torch.optim.Muon):
            raise ValueError(f"fp8.initialize takes torch.optim.AdamW, Adam or Muon, not {type(optimizer).__name__}")
    return optimizers


def parameter_groups(optimizers: Sequence[Optimizer]) -> Groups:
    """The groups themselves, which schedulers may hold already; of a single optimizer, its very list."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        check_group(group)
    held = [{id(p) for group in optimizer.param_groups for p in group["params"]} for optimizer in optimizers]
    if sum(map(len, held)) > len(set().union(*held)):
        raise ValueError("a parameter is in two of the optimizers: give each to one")
    return optimizers[0].param_groups if len(optimizers) == 1 else groups


def defaults(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """For groups that are added later: Adam's, unless there is only Muon."""
    return min((optimizer.defaults for optimizer in optimizers), key=is_muon_group)


def rules(groups: Groups, muon: MuonRule, kinds: Mapping[int, Kind]) -> dict[int, MuonRule]:
    """By the id of each parameter that Muon updates."""
    matrices = [p for group in groups if is_muon_group(group) for p in group["params"]]
    for matrix in matrices:
        if matrix.dim() != 2 and kinds.get(id(matrix)) != "experts":
            shape = tuple(matrix.shape)
            raise ValueError(f"Muon updates matrices and converted experts, not a parameter of shape {shape}")
    return dict.fromkeys(map(id, matrices), muon)


class _SharedHooks(ChainMap[int, Any]):
    """Several optimizers' hooks as one dictionary. New ones go to the first."""

    def move_to_end(self, key: int, last: bool = True) -> None:
        self.maps[0].move_to_end(key, last)  # type: ignore[attr-defined]


def take_over(optimizers: Sequence[Optimizer], new: AdamW) -> None:
    """Move the state and share the hooks, so that their handles still work. The old optimizers then refuse to work."""
    states = {parameter: state for old in optimizers for parameter, state in old.state.items()}
    new.state = {p: {"step": 1, **state} if MOMENTUM in state else state for p, state in states.items()}  # type: ignore[assignment]
    for name in [name for name in vars(optimizers[0]) if name.endswith("_hooks")]:
        hooks = [getattr(old, name) for old in optimizers]
        setattr(new, name, _SharedHooks(*hooks) if hooks[1:] else hooks[0])
    for group in filter(is_muon_group, new.param_groups if "betas" in new.defaults else ()):
        group["betas"] = UNSET_BETAS

    def note_step(*_: object) -> None:
        """A scheduler made for an old optimizer would warn that it never steps."""
        for old in optimizers:
            old.__dict__["_opt_called"] = True

    for old in optimizers:
        old.state.clear()
        old.register_step_pre_hook(_refuse_replaced)
        old.register_state_dict_pre_hook(_refuse_replaced)
        old.register_load_state_dict_pre_hook(_refuse_replaced)
    new.register_step_post_hook(private.disable_dynamo(note_step))


def _refuse_replaced(optimizer: Optimizer, *_: object) -> None:
    if not isinstance(optimizer, AdamW):
        raise RuntimeError("this optimizer has been replaced: use the one that fp8.initialize returned")
