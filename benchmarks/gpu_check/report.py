"""The jobs' outcomes as one report, with each figure beside its target. This module does not import PyTorch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.gpu_check.rates import gemm_tflops, rates
from benchmarks.gpu_check.schedule import (
    COMPILED,
    FAST_ACCUMULATION,
    LARGE_MICRO_BATCH,
    MICRO_BATCH,
    SPEED,
    at_micro_batch,
)

FORMAT_VERSION = 1
SPEED_UP, SPEED_UP_AT_EQUAL_MEMORY = 1.4, 1.5
SHARE_OF_COPY, LOSS_GAP_PERCENT, MINUTES = 0.8, 1.0, 10
TARGET_PARAMETERS = 12.8e9  # GPT-13B
FULL_DEPTH = 32  # GPT-7B's layers
_BF16_RUNS = (COMPILED, "O0", "Transformer Engine bf16")
_MICRO_BATCHES = MICRO_BATCH, LARGE_MICRO_BATCH
Run = Mapping[str, Any]


def _prefixed(results: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): result for name, result in results.items() if name.startswith(prefix)}


def _kernels(results: Mapping[str, Any]) -> dict[str, Any]:
    native = results.get("kernels") or {"gb_per_s": {}}
    compiled = {name: rate for shard in _prefixed(results, "compiled kernels").values() for name, rate in shard.items()}
    rows = {}
    for name, rate in native["gb_per_s"].items():
        other = compiled.get(name)
        rows[name] = {
            "gb_per_s": rate,
            "share_of_copy": round(rate / native["copy_gb_per_s"], 3),
            "compiled_reference_gb_per_s": other,
            "over_compiled_reference": round(rate / other, 2) if isinstance(other, float) and other else None,
        }
    return {"served_by": native.get("served_by"), "copy_gb_per_s": native.get("copy_gb_per_s"), "each": rows}


def _gemms(results: Mapping[str, Any]) -> dict[str, Any]:
    each, gain = _prefixed(results, "gemms "), None
    if {"tensorwise", FAST_ACCUMULATION} <= each.keys():
        forward = [row for row in each["tensorwise"] if row["role"] == "forward"]
        gain = round(gemm_tflops(each[FAST_ACCUMULATION]) / gemm_tflops(forward), 3)
    return {"fast_accumulation_speed_up": gain, "each": each}


def _full_depth_ms(run: Run) -> float:
    """The step of all of GPT-7B: the head counts once, and everything else grows with the layers."""
    return float(run["head_ms"] + (run["step_ms"] - run["head_ms"]) * FULL_DEPTH / run["layers"])


def _bf16_runs(runs: Mapping[str, Run], micro_batch: int) -> dict[str, Run]:
    """None count if the compiled baseline is missing, as it may be the fastest."""
    names = [at_micro_batch(name, micro_batch) for name in _BF16_RUNS]
    return {name: runs[name] for name in names if name in runs} if names[0] in runs else {}


def _speed_ups(run: Run, baselines: Mapping[str, Run]) -> dict[str, float | None]:
    """Over the fastest of the `baselines` that took steps of the same size."""
    alike = [other for other in baselines.values() if other["global_batch_size"] == run["global_batch_size"]]
    if not alike:
        return {"speed_up": None, "speed_up_at_full_depth": None}
    return {
        "speed_up": round(run["tokens_per_s"] / max(other["tokens_per_s"] for other in alike), 3),
        "speed_up_at_full_depth": round(min(map(_full_depth_ms, alike)) / _full_depth_ms(run), 3),
    }


def _at_equal_memory(runs: Mapping[str, Run]) -> dict[str, Any] | None:
    """The fastest run of the speed setting in no more memory than any BF16 run at the preset's micro-batch took."""
    baselines = _bf16_runs(runs, MICRO_BATCH)
    room = min((run["peak_memory_bytes"] for run in baselines.values()), default=0)
    names = [at_micro_batch(SPEED, count) for count in _MICRO_BATCHES]
    fitting = [name for name in names if baselines and name in runs and runs[name]["peak_memory_bytes"] <= room]
    best = min(fitting, key=lambda name: _full_depth_ms(runs[name]), default=None)
    return None if best is None else {"run": best, **_speed_ups(runs[best], baselines)}


def _training(results: Mapping[str, Any]) -> dict[str, Any]:
    """Each run's speed-ups are over BF16 at the same micro-batch."""
    runs = _prefixed(results, "train ")
    plain = _bf16_runs(runs, MICRO_BATCH)
    return {
        "bf16_baseline": max(plain, key=lambda name: plain[name]["tokens_per_s"], default=None),
        "at_equal_memory": _at_equal_memory(runs),
        "each": {
            name: {**_speed_ups(run, _bf16_runs(runs, run["micro_batch_size"])), **run} for name, run in runs.items()
        },
    }


def _speed_targets(training: Mapping[str, Any], planned: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, float]]:
    def asked(name: str, micro_batch: int) -> bool:
        return f"train {at_micro_batch(name, micro_batch)}" in planned

    what = f"the speed setting over BF16, scaled to {FULL_DEPTH} layers, at"
    if asked(COMPILED, MICRO_BATCH) and asked(SPEED, LARGE_MICRO_BATCH):
        figure = (training["at_equal_memory"] or {}).get("speed_up_at_full_depth")
        yield f"{what} equal memory", figure, "at least", SPEED_UP_AT_EQUAL_MEMORY
    for count in _MICRO_BATCHES:
        if asked(COMPILED, count) and asked(SPEED, count):
            figure = training["each"].get(at_micro_batch(SPEED, count), {}).get("speed_up_at_full_depth")
            yield f"{what} micro-batch {count}", figure, "at least", SPEED_UP


def _targets(report: Mapping[str, Any], planned: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, float]]:
    """(what, figure, "at least" or "at most", target), for the jobs that were asked for. No figure is a miss."""
    runs = report["training"]["each"]
    yield from _speed_targets(report["training"], planned)
    first = [run["losses"][0] for name, run in runs.items() if "flags" in run]  # all start from the same weights
    if "O0" in runs and len(first) > 1:
        worst = max(abs(loss / runs["O0"]["losses"][0] - 1) for loss in first)
        yield "largest gap of a first loss to O0's, %", round(100 * worst, 3), "at most", LOSS_GAP_PERCENT
    for name, kernel in report["kernels"]["each"].items():
        yield f"{name}: share of a copy's bandwidth", kernel["share_of_copy"], "at least", SHARE_OF_COPY
    if "target model" in planned:
        trained = (report["target_model"] or {}).get("parameters")
        yield "parameters trained at O4, with the residual", trained, "at least", TARGET_PARAMETERS
    if "demo" in planned:
        yield "the demo's loss gap, %", (report["demo"] or {}).get("loss_gap_percent"), "at most", LOSS_GAP_PERCENT
    for level in (report["loss"] or {}).get("levels", [])[1:]:
        gap = level["valid_gap"] and round(level["valid_gap"]["mean"], 3)
        yield f"GPT-125M's loss gap at {level['name']}, %", gap, "at most", LOSS_GAP_PERCENT
    yield "minutes for this check", round(report["seconds"] / 60, 2), "at most", MINUTES


def build_report(outcomes: Mapping[str, Mapping[str, Any]], cpu: bool, seconds: float) -> dict[str, Any]:
    """In the CPU mode no target is judged: its sizes are toys."""
    results = {name: outcome["result"] for name, outcome in outcomes.items() if outcome.get("result") is not None}
    failures = {name: o["error"] for name, o in outcomes.items() if o["status"] not in ("ok", "skipped")}
    figures = {
        "seconds": round(seconds, 1),
        "rates": rates(results),
        "gemms": _gemms(results),
        "attention": results.get("attention"),
        "layers": _prefixed(results, "layer "),
        "kernels": _kernels(results),
        "product_tflops": results.get("products"),
        "training": _training(results),
        **{
            name.replace(" ", "_"): results.get(name)
            for name in ("target model", "largest model", "demo", "profile", "loss")
        },
        **{name: results.get(name) for name in ("build", "doctor")},
        "speed_profile": results.get("profile speed"),
        "tests": {name: result for name, result in results.items() if name.endswith(" tests")},
    }
    targets = []
    for what, figure, sense, target in _targets(figures, outcomes):
        met = figure is not None and (figure >= target if sense == "at least" else figure <= target)
        targets.append({"what": what, "figure": figure, "target": f"{sense} {target:g}", "met": None if cpu else met})
    kind = "a trial of the script at toy sizes, which measures nothing" if cpu else "measured"
    return {
        "version": FORMAT_VERSION,
        "kind": kind if results else "nothing was measured",
        "device": results.get("device", {}).get("name"),
        "passed": not failures and all(target["met"] is not False for target in targets),
        "failures": failures,
        "targets": targets,
        **figures,
        "jobs": {name: {k: v for k, v in outcome.items() if k != "result"} for name, outcome in outcomes.items()},
    }


def _training_lines(runs: Mapping[str, Run]) -> Iterator[str]:
    columns = ("tokens/s", "speed-up", f"{FULL_DEPTH} layers", "head", "BF16 peak", "FP8 peak", "GiB")
    if runs:
        yield f"\n{'':<32}" + "".join(f"{column:>11}" for column in columns)
    for name, run in runs.items():
        shares = run["share_of_dense_peak"] or {}
        cells = (
            f"{run['tokens_per_s']:.0f}",
            run["speed_up"] or "-",
            run["speed_up_at_full_depth"] or "-",
            f"{run['head_ms'] / run['step_ms']:.1%}",
            *(f"{shares[kind]:.1%}" if kind in shares else "-" for kind in ("bf16", "fp8")),
            f"{run['peak_memory_bytes'] / 2**30:.1f}",
        )
        yield f"{name:<32}" + "".join(f"{cell:>11}" for cell in cells)


def _layer_lines(layers: Mapping[str, Any]) -> Iterator[str]:
    if layers:
        yield f"\n{'one layer':<32}{'host us':>11}{'GPU us':>11}{'launches':>11}{'collectives':>13}"
    for name, layer in layers.items():
        times = f"{layer['host_us']:>11.0f}{layer['gpu_us']:>11.0f}"
        yield f"{name:<32}{times}{layer['launches']:>11g}{layer['collectives']:>13g}"


def _rate_lines(report: Mapping[str, Any]) -> Iterator[str]:
    found = dict(report["rates"])
    found = {f"gemm_tflops, {kind}": rate for kind, rate in found.pop("gemm_tflops", {}).items()} | found
    if gain := report["gemms"]["fast_accumulation_speed_up"]:
        found["fast_accumulation_speed_up"] = gain
    yield from (f"{name:<32}{value:>11g}" for name, value in found.items())
    if kernels := (report["attention"] or {}).get("kernels"):
        yield f"attention's longest kernel: {kernels[0]['kernel']}"


def render(report: Mapping[str, Any]) -> str:
    lines = [f"{report['device'] or 'No device'}: {report['kind']}", *_rate_lines(report)]
    lines += [*_training_lines(report["training"]["each"]), *_layer_lines(report["layers"])]
    if parameters := (report["largest_model"] or {}).get("parameters"):
        lines.append(f"\nThe largest model that trained has {parameters:,} parameters.")
    verdicts = {True: "met", False: "MISSED", None: "unjudged"}
    lines += ["", *(f"{verdicts[t['met']]:<10}{t['what']}: {t['figure']} ({t['target']})" for t in report["targets"])]
    jobs = report["jobs"]
    lines += [f"skipped   {name}: {job['reason']}" for name, job in jobs.items() if job["status"] == "skipped"]
    not_run = [name for name in report["failures"] if jobs[name]["status"] == "not run"]
    lines += [f"FAILED    {name}: {error}" for name, error in report["failures"].items() if name not in not_run]
    return "\n".join(lines + [f"NOT RUN   {', '.join(not_run)}"] * bool(not_run))
