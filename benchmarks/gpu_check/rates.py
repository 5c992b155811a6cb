"""The report's "rates", which `fp8lm plan --measured` takes in place of its assumptions. It imports no PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks.gpu_check.schedule import GEMM_KINDS

# Counted instruction time over the time of a copy of the same bytes. No kernel issues in every cycle, so from here up
# its instructions set its speed.
INSTRUCTION_BOUND = 0.8


def _digits(value: float) -> float:
    return float(f"{value:.4g}")


def gemm_tflops(rows: Iterable[Mapping[str, Any]]) -> float:
    """All FLOPs over all time, with one call of each GEMM."""
    flops, microseconds = zip(*((2 * row["m"] * row["n"] * row["k"], row["us"]) for row in rows), strict=True)
    return _digits(sum(flops) / sum(microseconds) / 1e6)


def _issue_share(layers: Iterable[Mapping[str, Any]], copy_gb_per_s: float) -> float | None:
    bound = [
        row
        for layer in layers
        for row in layer["operators"]
        if row["instruction_us"] and row["instruction_us"] >= INSTRUCTION_BOUND * row["bytes"] / copy_gb_per_s / 1e3
    ]
    counted, measured = (sum(row["calls"] * row[key] for row in bound) for key in ("instruction_us", "us"))
    return _digits(counted / measured) if bound else None


def rates(results: Mapping[str, Any]) -> dict[str, Any]:
    """What did not run is left out. So is the host's time for a collective: with one rank NCCL takes a short cut."""
    gemms = {kind: gemm_tflops(results[f"gemms {kind}"]) for kind in GEMM_KINDS if f"gemms {kind}" in results}
    copy = results.get("kernels", {}).get("copy_gb_per_s")
    whole = [layer for name, layer in results.items() if name.startswith("layer 7B")]
    host_us, launches = (sum(layer[key] for layer in whole) for key in ("host_us", "launches"))
    found = {
        "gemm_tflops": gemms,
        "attention_tflops": results.get("attention", {}).get("tflops"),
        "copy_gb_per_s": copy,
        "issue_share": copy and _issue_share(whole, copy),
        "host_us_per_launch": launches and _digits(host_us / launches),
    }
    return {name: value for name, value in found.items() if value}
