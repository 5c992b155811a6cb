"""Where a run of Megatron's stands, apart from its tensors: step, data position, schedule and loss scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron.fp8lm.checkpoint.megatron_format.index import Index
from megatron.fp8lm.checkpoint.shards import DamagedCheckpoint

# What Megatron's scheduler saves of its settings. It takes the others from the flags.
SCHEDULE_FIELDS = (
    *("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style"),
    *("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style"),
)
# Our names for the state of the dynamic loss scale, and Megatron's.
LOSS_SCALE_FIELDS = (("value", "scale"), ("patience", "hysteresis_tracker"), ("clean_steps", "growth_tracker"))


@dataclass(frozen=True)
class Progress:
    iteration: int
    consumed_train_samples: int
    consumed_valid_samples: int
    scheduler: dict[str, Any]  # its state dict; empty under --no-save-optim
    adam_steps: int | None  # fewer than `iteration` if some were skipped
    loss_scale: dict[str, Any] | None  # under our names


def read_progress(index: Index, arguments: Mapping[str, Any]) -> Progress | None:
    """None if there is no run to resume, as with converted weights or a release.

    Release 0.16 counts the samples among its recorded `arguments`, and later ones in a file of their own.
    """
    counters = index.file("train_state.pt") or {**arguments, "step": index.common.get("iteration")}
    try:
        iteration, consumed = counters.get("step"), counters.get("consumed_train_samples")
        if not iteration or not consumed or counters.get("release") or index.directory.name == "release":
            return None
        states = list(_optimizer_states(index))
        steps = {int(state[key]) for state in states for key in ("step", "common_step") if state.get(key) is not None}
        scaler = next((state for state in states if "growth_tracker" in state), None)
        return Progress(
            iteration=int(iteration),
            consumed_train_samples=int(consumed),
            consumed_valid_samples=int(counters.get("consumed_valid_samples", 0)),
            scheduler=dict(index.common.get("opt_param_scheduler") or {}),
            adam_steps=max(steps, default=None),  # a fused Adam does not count in a group that is empty on its rank
            loss_scale=scaler and {ours: scaler[theirs] for ours, theirs in LOSS_SCALE_FIELDS},
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"the progress that {index.directory} records cannot be read: {error!r}") from error


def _optimizer_states(index: Index) -> Iterator[dict[str, Any]]:
    """Every mapping within the optimizers' state dicts. With dp_reshardable, each rank saves those among the chunks."""
    keys = [key.split("/")[0] for key in index.objects]
    first_rank = [key for key in keys if key.endswith(("dp_group_idx_0.optimizer", "dp_group_idx_0.grad_scaler"))]
    waiting, seen = [index.common.get("optimizer"), *map(index.item, first_rank)], set()
    for value in waiting:
        if isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            waiting.extend(value.values() if isinstance(value, dict) else value)
            if isinstance(value, dict):
                yield value
