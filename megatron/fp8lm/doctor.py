"""`fp8lm doctor`: report the software and the devices, and run the self-test on each. Exits 1 if anything is wrong."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.fp8lm.errors import UserError

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1
PACKAGES = ("fp8-lm", "torch", "megatron-core", "transformer-engine", "torchao", "triton")


def _release(package: str) -> str | None:
    """What an imported module says of itself comes first: pip may know of another copy, or of none."""
    if isinstance(own := getattr(sys.modules.get(package.replace("-", "_")), "__version__", None), str):
        return own
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def software() -> dict[str, str | None]:
    """Releases by name; None for what is absent."""
    import torch

    from megatron.fp8lm.mcore_compat import core_release

    on_gpu = torch.cuda.is_available()
    driver = Path("/sys/module/nvidia/version")
    return {
        "python": platform.python_version(),
        "system": platform.platform(),
        **{package: _release(package) for package in PACKAGES},
        "torch": str(torch.__version__),
        "megatron-core": core_release(),
        "cuda": torch.version.cuda,
        "driver": driver.read_text().strip() if os.access(driver, os.R_OK) else None,
        "nccl": _nccl() if on_gpu and torch.distributed.is_nccl_available() else None,
        "cudnn": str(torch.backends.cudnn.version()) if on_gpu and torch.backends.cudnn.is_available() else None,
    }


def _nccl() -> str:
    import torch

    return ".".join(map(str, torch.cuda.nccl.version()))


def examine(device: torch.device) -> dict[str, Any]:
    """One device: what it is, what a run would get there, and the self-test for every recipe that it can run."""
    import torch

    from fp8 import gpus, hardware, kernels, selftest
    from fp8.recipe import Recipe

    report: dict[str, Any] = {"device": str(device), "name": platform.machine()}
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        known = gpus.from_device_name(found.name)
        report |= {
            "name": found.name,
            "capability": f"sm_{found.major}{found.minor}",
            "memory_bytes": found.total_memory,
            "quoted_dense_tflops": known and {"bf16": known.bf16_tflops, "fp8": known.fp8_tflops},
        }
    default, notices = hardware.resolve(Recipe.for_level("O2"), device)
    others = [hardware.resolve(Recipe(product=kind, scaling="tensorwise"), device)[0] for kind in ("e4m3", "hybrid")]
    started = time.perf_counter()
    results = selftest.run([default, *others, Recipe(fp4="dge-occ"), Recipe(fp4="nvfp4")], device)
    results += selftest.run_experts([Recipe(), default, *others], device)
    return report | {
        "kernels": kernels.describe(device),
        "products": hardware.describe_products(device),
        "scaling": default.scaling_name,
        "notes": notices,
        "self_test": {result.name: result.failure or "passed" for result in results},
        "self_test_seconds": round(time.perf_counter() - started, 3),
    }


def diagnose() -> dict[str, Any]:
    """The whole report. `problems` lists what would stop a run, or leave a GPU without its kernels."""
    import torch

    from megatron.fp8lm.mcore_compat import import_core

    problems, devices = [], []
    try:
        import_core()
    except UserError as error:
        problems.append(str(error))
    except Exception as error:  # most often an optional package of its own, built for another PyTorch
        problems.append(f"megatron-core does not import: {type(error).__name__}: {error}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and Path("/dev/nvidia0").exists():
        problems.append(f"this node has a GPU that PyTorch {torch.__version__} cannot use: check the driver and build")
    for device in [torch.device("cpu"), *(torch.device("cuda", index) for index in range(count))]:
        try:
            devices.append(report := examine(device))
        except RuntimeError as error:
            problems.append(f"{device} does not answer: {error}")
            continue
        problems += [f"{device}: {name}: {text}" for name, text in report["self_test"].items() if text != "passed"]
        if device.type == "cuda" and not report["kernels"].startswith("native"):
            problems.append(f"{device} would train several times slower than it can, on the {report['kernels']}")
    return {"version": FORMAT_VERSION, "software": software(), "devices": devices, "problems": problems}


def render(report: dict[str, Any]) -> str:
    rows = [(name, release or "absent") for name, release in report["software"].items()]
    for device in report["devices"]:
        title = device["name"]
        if "capability" in device:
            title += f", {device['capability']}, {device['memory_bytes'] / 2**30:.1f} GiB"
        rows += [("", ""), (device["device"], title)]
        if peaks := device.get("quoted_dense_tflops"):
            rates = ", ".join(f"{rate:g} in {kind.upper()}" for kind, rate in peaks.items() if rate)
            rows.append(("  dense TFLOP/s", f"{rates} (quoted)"))
        rows += [("  kernels", device["kernels"]), ("  GEMMs", device["products"]), ("  scaling", device["scaling"])]
        rows += [("  note", note) for note in device["notes"]]
        verdicts = list(device["self_test"].values())
        passed = f"{verdicts.count('passed')} of {len(verdicts)} passed in {device['self_test_seconds']:.2f} s"
        rows.append(("  self-test", passed))
    verdict = [f"problem: {problem}" for problem in report["problems"]] or ["No problems found."]
    return "\n".join([*(f"{label:<20}{text}".rstrip() for label, text in rows), "", *verdict])


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("fp8lm doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    report = diagnose()
    print(json.dumps(report, indent=1) if options.json else render(report))
    if report["problems"]:
        raise SystemExit(1)
