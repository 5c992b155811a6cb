"""The update rule: the part of a step that turns reduced, clipped gradients into new weights.

A rule knows nothing of ranks or of the other rules. It sees the rows that this rank owns, of the parameters that were
given to it. `updates.AdamWRule` is the rule of every parameter that was given no other.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8.parameter.moments import Moments
from fp8.parameter.state import ParameterState, Storage


class Decision(NamedTuple):
    """What the check and the clipping decided for all parameters. The tensors are on the device."""

    applied: torch.Tensor  # false if a gradient is not finite; a rule must then change no bit of any state
    grad_scale: torch.Tensor  # what each stored gradient must be multiplied by
    slots: Sequence[ParameterState]  # all that the optimizer holds
    steps: torch.Tensor  # the count of applied steps for each of `slots`


class UpdateRule(abc.ABC):
    whole_matrix = False  # whether one rank must own all rows of a matrix, as an orthogonalisation needs

    @abc.abstractmethod
    def moments(self, storage: Storage, rows: int, columns: int, device: torch.device) -> Moments:
        """The rule's state for so many rows of a parameter. It is counted, saved and restored with the rest."""

    def settings(self, group: Mapping[str, Any]) -> Any:
        """What `step` needs of a parameter group. It may raise, as it is called before anything changes."""
        return group

    @abc.abstractmethod
    def step(self, groups: Sequence[tuple[Any, Sequence[ParameterState]]], decision: Decision) -> None:
        """Update the owned rows of these parameters, under their `settings`, and count it in `decision.steps`.

        Every rank gets the same parameters as its replicas, even those of which it owns no row.
        """
