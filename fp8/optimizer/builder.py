"""The one builder of parameter state and of the optimizer, for `fp8.initialize` and for the trainer alike.

Shards depend on the shapes of all parameters, yet no rank may hold the whole model in high precision. So a builder is
first told of every parameter, then makes their states one at a time, and at last makes the optimizer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from fp8.distributed.link import Link
from fp8.linear.gemms import Product
from fp8.optimizer.adamw import AdamW
from fp8.optimizer.data_parallel import BUCKET_ELEMENTS, DataParallelGroup, GradientReducer, WeightGatherer
from fp8.optimizer.rule import UpdateRule
from fp8.optimizer.sharding import place
from fp8.parameter.main_grad import Clock
from fp8.parameter.state import ParameterState, Storage, adam_moments, has_one_owner, slot_shape


@dataclass(frozen=True, eq=False)
class Replicas:
    """The ranks that hold copies of some parameters, and over which their gradients are averaged.

    `model_parallel` holds the ranks that together make up one copy, and `everyone` those of all copies. They are where
    the gradient norm is summed: over `everyone` if the optimizer is `sharded`, and over `model_parallel` otherwise.

    Two groups may both `overlap` only if their gradients arrive in the same order on all ranks.
    """

    link: Link | None = None  # None where there is one copy
    sharded: bool = False
    overlap: bool = True  # reduce during the backward pass
    weights_link: Link | None = None  # for gathering sharded weights; by default `link`
    model_parallel: dist.ProcessGroup | None = None  # None if one rank holds a whole copy
    everyone: dist.ProcessGroup | None = None  # by default the link's ranks

    def __post_init__(self) -> None:
        if self.sharded and self.size > 1 and self.model_parallel is not None and self.everyone is None:
            raise ValueError("a sharded optimizer under model parallelism needs `everyone` for the gradient norm")

    @property
    def size(self) -> int:
        return 1 if self.link is None else self.link.size

    @property
    def rank(self) -> int:
        return 0 if self.link is None else self.link.rank

    def norm_group(self) -> dist.ProcessGroup | None:
        group = self.model_parallel
        if self.link is not None and self.link.size > 1 and self.sharded:
            group = self.everyone or self.link.group or dist.group.WORLD
        return group if group is not None and dist.get_world_size(group) > 1 else None


@dataclass(frozen=True, eq=False)
class ParameterSpec:
    """A parameter, before it has any state. `part` and `counted` are as `ParameterState` takes them."""

    name: str
    shape: Sequence[int]
    storage: Storage
    part: int = 0
    counted: bool = True
    group: int = 0  # its place in the builder's `replicas`
    rule: UpdateRule | None = None  # None for AdamW

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return slot_shape(self.shape, stacked=self.storage.stacked)

    @property
    def whole_matrix(self) -> bool:
        return self.rule is not None and self.rule.whole_matrix


class OptimizerBuilder:
    def __init__(self, specs: Sequence[ParameterSpec], clock: Clock, replicas: Sequence[Replicas] = ()) -> None:
        """`specs` come in forward order. Every rank must list the same `replicas`; by default there is one copy."""
        self._clock = clock
        self._replicas = list(replicas) or [Replicas()]
        self._slots: dict[ParameterSpec, ParameterState | None] = dict.fromkeys(specs)
        self._cuts: dict[ParameterSpec, tuple[int, ...]] = {}
        for index, group in enumerate(self._replicas):
            members = [spec for spec in specs if spec.group == index]
            matrices = [(*s.matrix_shape, has_one_owner(s.storage, whole_matrix=s.whole_matrix)) for s in members]
            self._cuts.update(zip(members, place(matrices, group.size), strict=True))
        if stray := [spec for spec in specs if spec not in self._cuts]:
            raise ValueError(f"{stray[0].name} is in group {stray[0].group}, and there are {len(self._replicas)}")

    def state(self, spec: ParameterSpec, parameter: nn.Parameter) -> ParameterState:
        """Give a parameter its gradient, master and moments. Its values are then set with `assign`."""
        replicas = self._replicas[spec.group]
        slot = self._slots[spec] = ParameterState(
            spec.name,
            parameter,
            spec.storage,
            self._clock,
            cuts=self._cuts[spec],
            rank=replicas.rank,
            sharded=replicas.sharded,
            part=spec.part,
            counted=spec.counted,
            moments=adam_moments if spec.rule is None else spec.rule.moments,
            whole_matrix=spec.whole_matrix,
        )
        slot.rule = spec.rule
        return slot

    def optimizer(
        self,
        param_groups: list[dict[str, Any]],
        *,
        defaults: Mapping[str, Any] | None = None,
        gemms: Mapping[str, Product] | None = None,
        adopt: Callable[[nn.Parameter], ParameterState] | None = None,
        bucket_elements: int = BUCKET_ELEMENTS,
        autoscale: bool = False,
        late: Collection[ParameterState] = (),
        finish_with_backward: bool = False,
        find_unused: bool = False,
    ) -> AdamW:
        """The optimizer of all the states. It advances the amax histories of `gemms`, which are by layer name.

        `adopt` is `AdamW`'s argument, and those after it are `GradientReducer`'s.
        """
        slots = {spec: slot for spec, slot in self._slots.items() if slot is not None}
        if missing := [spec.name for spec in self._slots if spec not in slots]:
            raise ValueError(f"{missing[0]} has no state yet")
        groups = []
        for index, replicas in enumerate(self._replicas):
            members = [slot for spec, slot in slots.items() if spec.group == index]
            group = DataParallelGroup(members, norm_group=replicas.norm_group())
            groups.append(group)
            if replicas.link is None or replicas.size == 1:
                continue
            group.reducer = GradientReducer(
                members,
                replicas.link,
                bucket_elements=bucket_elements,
                overlap=replicas.overlap,
                autoscale=autoscale,
                late=set(late),
                finish_with_backward=finish_with_backward,
                find_unused=find_unused,
            )
            if replicas.sharded:
                group.gatherer = WeightGatherer(members, replicas.weights_link or replicas.link, bucket_elements)
        return AdamW(
            param_groups,
            list(slots.values()),
            self._clock,
            defaults=defaults,
            histories={
                f"{name}.{operand}": history
                for name, gemm in (gemms or {}).items()
                for operand, history in gemm.histories().items()
            },
            adopt=adopt,
            data_parallel=groups,
        )
