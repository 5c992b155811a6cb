"""Plans as a person reads them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import asdict, astuple

from megatron.fp8lm.planning.plan import MicroBatch, Plan, links_of


def size(count: float) -> str:
    unit, name = next(((u, n) for u, n in ((2**40, "TiB"), (2**30, "GiB")) if count >= u), (2**20, "MiB"))
    return f"{count / unit:,.2f} {name}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]


def _by_stage(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Equal neighbours share a row."""
    merged = [["stage", *header]]
    for row, group in itertools.groupby(enumerate(rows, 1), lambda numbered: numbered[1]):
        numbers = [number for number, _ in group]
        merged.append([f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]), *row])
    return _table(merged)


def _stages(plan: Plan) -> list[str]:
    unit, name = (2**30, "GiB") if plan.memory.peak >= 2**30 else (2**20, "MiB")
    memory = [
        [str(stage.layers), *(f"{part / unit:,.2f}" for part in (*asdict(stage.memory).values(), stage.memory.peak))]
        for stage in plan.stages
    ]
    lines = ["", f"Tensors on each stage's most loaded rank, in {name}:"]
    lines += _by_stage(["layers", *asdict(plan.memory), "peak"], memory)
    if plan.config.parallel.world_size > 1:
        links = links_of(plan.config.parallel)
        sent = [[size(stage.sent[link]) if stage.sent[link] else "-" for link in links] for stage in plan.stages]
        lines += ["", "Sent by a rank in a step:", *_by_stage(links, sent)]
    return lines


def _verdict(plan: Plan) -> str:
    text = size(plan.memory.peak) + f" on stage {plan.heaviest_stage + 1}" * (len(plan.stages) > 1)
    if plan.cluster is None:
        return text
    room = f"the {size(plan.usable_bytes)} that tensors can use"
    return f"{text}: fits in {room}" if plan.fits else f"{text}: DOES NOT FIT in {room}; --search looks for a layout"


def _micro_batch(each: MicroBatch) -> str:
    gpu = sum(each.gpu.values())
    gemms = sum(seconds for name, seconds in each.gpu.items() if name.startswith("gemm_"))
    parts = {"GEMMs": gemms, "attention": each.gpu.get("attention", 0), "tensor link": each.gpu.get("tensor_link", 0)}
    parts["context link"] = each.gpu.get("context_link", 0)
    parts["expert link"] = each.gpu.get("experts_link", 0)
    parts["idle for the host"] = each.gpu.get("idle", 0)
    parts["other kernels"] = gpu - sum(parts.values())
    shares = ", ".join(f"{name} {seconds / gpu:.0%}" for name, seconds in parts.items() if seconds)
    return f"GPU {1000 * gpu:,.1f} ms ({shares}); host {1000 * each.host:,.1f} ms" + ", the limit" * (each.host > gpu)


def _speed(plan: Plan) -> dict[str, str]:
    assert plan.time and plan.cluster and plan.micro_batch and plan.step_seconds_range
    parts = ", ".join(f"{name.replace('_', '-')} {seconds:.3f}" for name, seconds in asdict(plan.time).items())
    (fast, slow), (low, high) = plan.step_seconds_range, plan.tokens_per_s_range
    return {
        "step": f"{plan.time.total:,.3f} s ({fast:,.3f} to {slow:,.3f}): {parts}",
        "micro-batch": _micro_batch(plan.micro_batch),
        "throughput": f"{plan.tokens_per_s:,.0f} tokens/s ({low:,.0f} to {high:,.0f}); "
        f"{plan.tflops_per_gpu:,.0f} TFLOP/s a GPU",
        "": plan.cluster.gpu.describe_utilisation(plan.tflops_per_gpu),
    }


def _caveats(plan: Plan) -> list[str]:
    if plan.cluster is None:
        return ["All figures are projected."]
    lines = ["All figures are projected; a range has every uncertain constant at its best, and at its worst."]
    if measured := [f"{name}={getattr(plan.cluster.assumptions, name):.3g}" for name in plan.cluster.measured]:
        return [*lines, f"Measured, in place of assumptions: {', '.join(measured)}"]
    return [*lines, "No step time has been checked on a GPU: --measured reads the rates that gpu-check finds on yours."]


def describe(plan: Plan) -> str:
    config, parallel = plan.config, plan.config.parallel
    virtual = parallel.virtual_pipeline_model_parallel_size
    head = {
        "model": f"{plan.parameters:,} parameters in {config.precision.dtype}, level {config.precision.opt_level}"
        + ", with Muon" * (config.optimizer.optimizer == "muon"),
        "ranks": f"{parallel.world_size:,} on {'CPU' if plan.cluster is None else plan.cluster.describe()}",
        "layout": f"tensor {parallel.tensor_model_parallel_size} x pipeline {len(plan.stages)}"
        + (f" ({virtual} chunks each)" if virtual else "")
        + (f" x context {parallel.context_parallel_size} ({parallel.cp_comm_type})" if parallel.cp_comm_type else "")
        + f" x data {parallel.data_parallel_size}; micro-batch {config.training.micro_batch_size} of "
        f"{config.training.batches.largest:,} samples",
    }
    if config.model.num_experts is not None:
        head["experts"] = (
            f"expert-tensor {parallel.expert_tensor_parallel_size} x expert {parallel.expert_model_parallel_size} x "
            f"expert-data {parallel.expert_replicas}"
        )
    head["peak memory"] = _verdict(plan)
    if plan.reserve is not None and plan.cluster is not None and plan.cluster.assumptions.usable is None:
        names = "CUDA context", "NCCL", "streams' pools", "gaps"
        head["reserved"] = ", ".join(f"{n} {size(b)}" for n, b in zip(names, astuple(plan.reserve), strict=True) if b)
    head["checkpoint"] = size(plan.checkpoint_bytes)
    if plan.time is not None:
        head |= _speed(plan)
    lines = [f"{label:<13}{text}" for label, text in head.items()]
    return "\n".join([*lines, *_stages(plan), "", *_caveats(plan), *plan.notices])


def describe_layouts(plans: Sequence[Plan]) -> str:
    columns = {"tensor": "tensor", "pipeline": "pipeline", "chunks": "virtual"}
    if any(plan.config.parallel.context_parallel_size > 1 for plan in plans):
        columns["context"] = "context"
    if any(plan.config.model.num_experts for plan in plans):
        columns |= {"expert": "expert", "expert-tensor": "expert_tensor"}
    columns |= {"data": "data", "micro-batch": "micro_batch_size", "recompute": "recompute"}
    rows = [[*columns, "peak memory", "tokens/s"]]
    for plan in plans:
        layout = plan.to_json()["layout"]
        cells = [layout[key] or "-" for key in columns.values()]
        rows.append([*map(str, cells), size(plan.memory.peak), f"{plan.tokens_per_s:,.0f}"])
    return "\n".join(_table(rows))
