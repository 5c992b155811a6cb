"""The optimizer's `state_dict`: plain tensors that `torch.load(weights_only=True)` reads, under a format version.

What belongs to the run and to no parameter is under "fp8", and once more in the first parameter group, because
`torch.distributed.checkpoint.state_dict` keeps only "state" and "param_groups". That package also takes equal keys on
several ranks for replicas, so a shard's entries lie under a key that names its rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fp8.formats import INT8, Block, get_format
from fp8.optimizer.muon import MOMENTUM, is_muon_group
from fp8.optimizer.older_embeddings import pack_scales, return_to_e4m3, unpack_scales
from fp8.optimizer.state_view import entry_of
from fp8.optimizer.step import Optimizer
from fp8.optimizer.updates import check_group
from fp8.parameter import masters
from fp8.parameter.restore import (
    WEIGHT_PARTS,
    InMemory,
    Parts,
    restore_moments,
    restore_weight,
    stored_parts,
    values_of,
)
from fp8.parameter.state import ParameterState, slot_of
from fp8.parameter.tensors import Weight
from fp8.qtensor import QTensor

VERSION = 3  # 2 adds int8 weights, and 3 Muon's momentum; a state is written in the lowest format that holds it


def load_parts(slot: ParameterState, parts: Parts) -> None:
    """Set the owned rows from another slot's `stored_parts`: byte for byte where the formats agree."""
    restore_weight(slot, InMemory(slot, parts))
    restore_moments(slot, InMemory(slot, parts))


def _parameters(optimizer: Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _shard_key(slot: ParameterState) -> str:
    return f"rows_{slot.owned.start}_to_{slot.owned.stop}"


def _version_for(slot: ParameterState) -> int:
    return 3 if MOMENTUM in slot.moments else 2 if slot.storage.weight is Block.TILE else 1


def export(optimizer: Optimizer, groups: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """`groups` are the parameter groups as they are saved, with numbers for parameters; by default the optimizer's."""
    numbers: dict[torch.nn.Parameter, int] = {}
    for index, parameter in enumerate(_parameters(optimizer)):
        numbers.setdefault(parameter, index)
    state = {}
    for parameter, index in numbers.items():
        if (slot := slot_of(parameter)) is None:
            continue
        slot.sync_master()
        own: dict[str, Any] = {"rows": [slot.owned.start, slot.owned.stop]}
        for name, part in stored_parts(slot).items():
            # A checkpoint is read into these tensors and into the model's in any order, so they must not overlap.
            shared = name in WEIGHT_PARTS and isinstance(parameter, Weight)
            own.update(_entries(name, masters.copied(part, slot.device) if shared else part))
        if own.get("weight_format") == INT8.name:
            own.update(pack_scales(slot, own["weight_scale"]))
        state[index] = {"step": entry_of(slot, "step"), "grad_format": slot.grad.wire.format.name}
        state[index].update({_shard_key(slot): own} if slot.sharded else own)
        if added := optimizer.user_state.get(parameter):
            state[index]["added"] = dict(added)
    clock = optimizer.clock
    version = max((_version_for(slot) for slot in optimizer.slots), default=1)
    int8_weights = any(slot.storage.weight is Block.TILE for slot in optimizer.slots)
    run = {"version": version, "seed": clock.seed, "step": clock.step, "scaling": optimizer.scaling_state()}
    run["skipped"] = int(optimizer.skipped_steps)
    if version > 2:
        run["int8_weights"] = int8_weights
    first, *others = groups or ({**g, "params": [numbers[p] for p in g["params"]]} for g in optimizer.param_groups)
    return {"state": state, "param_groups": [{**first, "fp8": dict(run)}, *others], "fp8": run}


def _run(saved: Mapping[str, Any]) -> Mapping[str, Any] | None:
    return saved.get("fp8") or next((group["fp8"] for group in saved["param_groups"] if "fp8" in group), None)


def _as_stack(slot: ParameterState, entry: Mapping[str, Any]) -> dict[str, Any] | None:
    """For the state of converted experts that was saved while they were not, with a row to each: the same in FP32."""
    if not slot.storage.stacked or slot.sharded or entry.get("rows") != [0, len(slot.parameter)]:
        return None
    parts = {name: _part(entry, name) for name in (*WEIGHT_PARTS, *slot.moments) if _has(entry, name)}
    if slot.rows == len(slot.parameter) or any(part.data.numel() != slot.parameter.numel() for part in parts.values()):
        return None
    values = {name: slot.moments.decode(name, part) for name, part in parts.items() if name in slot.moments}
    values["master"] = values_of(parts)
    kept = {key: entry[key] for key in ("step", "added") if key in entry}
    stacked = {name: each.reshape(slot.rows, slot.columns) for name, each in values.items()}
    return {**kept, **stacked, "rows": [0, slot.rows], "grad_format": slot.grad.wire.format.name}


def _check(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[ParameterState, Mapping[str, Any]]:
    """Pair each saved entry with its slot, or raise before anything has been changed."""
    run = _run(saved)
    if run is not None and run["version"] > VERSION:
        raise ValueError(f"this optimizer state has format {run['version']}, and this release reads up to {VERSION}")
    if run is None and any("grad_format" in entry for entry in saved["state"].values()):
        raise ValueError("this optimizer state has lost its 'fp8' entry")
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the saved parameter groups have sizes {sizes[0]}, and the optimizer's have {sizes[1]}")
    for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        if is_muon_group(group) != is_muon_group(own):
            raise ValueError("the saved state and this optimizer give different parameter groups to Muon")
        check_group(group)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    entries: dict[ParameterState, Mapping[str, Any]] = {}
    for key, parameter in zip(keys, _parameters(optimizer), strict=True):
        entry = saved["state"].get(key)
        if not entry or not parameter.numel():
            continue
        if not (parameter.requires_grad or slot_of(parameter) or optimizer.adopts):
            continue
        slot = optimizer.slot_for(parameter)
        entry = {**entry, **entry.get(_shard_key(slot), {})}
        if run is not None and (experts := _as_stack(slot, entry)) is not None:
            entry = experts
        rows = range(slot.rows) if run is None else range(*entry.get("rows", (-1, 0)))
        if run is not None and rows != slot.owned:
            raise ValueError(f"the saved state of {slot.name} has another shape, or is another rank's shard")
        if missing := [name for name in slot.moments if not _has(entry, name)]:
            raise ValueError(f"the saved state of {slot.name} has no {missing[0]}: another update rule made it")
        moments = [_part(entry, name) for name in slot.moments]
        if any(moment.data.numel() != len(rows) * slot.columns for moment in moments):
            raise ValueError(f"the saved state of {slot.name} has another shape, or is another rank's shard")
        if run is not None and any(moment.columns != slot.columns for moment in moments):
            raise ValueError(f"the saved state of {slot.name} has another shape")
        entry["step"] = float(entry.get("step", 1) if MOMENTUM in slot.moments else entry["step"])  # Muon has none
        entries[slot] = entry
    return entries


def restore(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    entries = _check(optimizer, saved)
    run = _run(saved)
    optimizer.finish_weights()
    for group, values in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update({key: value for key, value in values.items() if key not in ("params", "fp8")})
    optimizer.user_state = {slot.parameter: dict(each["added"]) for slot, each in entries.items() if "added" in each}
    for index, slot in enumerate(optimizer.slots):
        entry = entries.get(slot)
        optimizer.steps[index] = 0 if entry is None else entry["step"]
        if entry is None:
            slot.moments.zero_()
        elif run is None:
            owned = slice(slot.owned.start, slot.owned.stop)
            slot.set_moments({name: entry[name].reshape(slot.rows, -1)[owned] for name in slot.moments})
        else:
            names = [name for name in (*WEIGHT_PARTS, *slot.moments) if _has(entry, name)]
            parts = {name: _part(entry, name, slot.device) for name in names}
            if not run.get("int8_weights", run["version"] > 1):
                return_to_e4m3(optimizer, slot, parts)
            if slot.sharded and slot.storage.weight is Block.TILE:
                _share_scales(optimizer, slot, parts)
            masters.load(slot, parts)
            restore_moments(slot, InMemory(slot, parts))
            if slot.grad.widen_after is not None and entry["grad_format"] == "bf16":
                slot.grad.convert(get_format("bf16"))
    if run is not None:
        optimizer.clock.seed, optimizer.clock.step = run["seed"], run["step"]
        optimizer.skipped_steps.fill_(run["skipped"])
        optimizer.load_scaling_state(run.get("scaling", {}))
    optimizer.gather_weights()


def _share_scales(optimizer: Optimizer, slot: ParameterState, parts: Parts) -> None:
    """Give each rank all of a saved int8 weight's scales, in case the model's state is loaded afterwards."""
    scales = torch.zeros_like(slot.weight.tensors()[1])
    if slot.owned and (saved := masters.weight_of(parts, Block.TILE)).format is INT8:
        scales[slot.owned.start : slot.owned.stop] = saved.tensors()[1]
    link = next(each.link for each in optimizer.gatherers if any(slot in bucket for bucket in each.buckets))
    link.run(link.all_reduce_plain(scales), slot.device)
    if scales.all():
        masters.set_scales_aside(slot, scales)


def _entries(name: str, part: QTensor) -> dict[str, Any]:
    """Scaled values go as bytes, which `pickle` can take, and under a name that no stock optimizer would misread."""
    if part.scale is None:
        return {name: part.data}
    described = {"bytes": part.data.view(torch.uint8), "format": part.format.name}
    return {f"{name}_{key}": v for key, v in {**described, "scale": part.scale, "block": part.block.value}.items()}


def _has(entry: Mapping[str, Any], name: str) -> bool:
    return name in entry or f"{name}_bytes" in entry


def _part(entry: Mapping[str, Any], name: str, device: torch.device | None = None) -> QTensor:
    if name in entry:
        return QTensor(entry[name].to(device))
    data = entry[f"{name}_bytes"].to(device).view(get_format(entry[f"{name}_format"]).dtype)
    if data.dtype is INT8.dtype and name == "weight":
        return QTensor(data, unpack_scales(entry[f"{name}_block"], data), Block.TILE)
    return QTensor(data, entry[f"{name}_scale"].to(device), Block(entry[f"{name}_block"]))
