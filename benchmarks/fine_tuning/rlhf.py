"""The RLHF example in BF16 (O0) and at O4, against one reward model: held-out reward, and the memory that each holds.

Finished stages stay under runs/benchmarks. Delete that folder to measure again after a change to the code.
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.runs import KEEP_LARGE_TENSORS, ROOT, WORK, record
from examples.rlhf.preferences import InputError, read_pairs, split
from examples.rlhf.settings import Settings, parse

BASELINE, LEVEL = "O0", "O4"
SEEDS = (0, 1, 2)  # of the policy's runs
STARTS = (("published weights", "examples.rlhf"), ("spread masters", "benchmarks.fine_tuning.rlhf_control"))
PAPER_SAVINGS = (("weights", 32), ("optimizer", 62))  # per cent, quoted from FP8-LM's RLHF run


def _options(settings: Settings) -> dict[str, Any]:
    places = ("pairs", "output", "opt_level", "reward_model")
    return {name: value for name, value in dataclasses.asdict(settings).items() if name not in places}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def reward_model(settings: Settings) -> dict[str, float]:
    """Train it once, at O4, for both runs."""
    done = settings.output / "reward.json"
    if not done.exists():
        from examples.rlhf.cpu_products import bf16_through_fp32
        from examples.rlhf.reward import train_reward_model

        with bf16_through_fp32():
            scores = train_reward_model(settings, *split(read_pairs(settings.pairs), settings.held_out))
        done.write_text(json.dumps(scores))
    return json.loads(done.read_text())


def policy_run(settings: Settings, level: str, module: str) -> dict[str, Any]:
    """The example's report, from a process of its own."""
    output = settings.output / f"{module}-{level}-{_digest(_options(settings))}"
    if not (output / "report.json").exists():
        flags = ["--opt-level", level, "--reward-model", settings.output / "reward", "--output", output]
        command = [sys.executable, "-m", module, settings.pairs, "--seed", settings.seed, *flags]
        subprocess.run(list(map(str, command)), check=True, cwd=ROOT)
    return json.loads((output / "report.json").read_text())


def first_step(settings: Settings, level: str) -> float:
    """How far a first AdamW step moves a matrix of the policy as GEMMs see it, over how far its master moves."""
    import torch
    from transformers import AutoModelForCausalLM

    import fp8

    policy = AutoModelForCausalLM.from_pretrained(settings.policy, dtype=torch.bfloat16)
    layers = [module for module in policy.modules() if isinstance(module, torch.nn.Linear)]
    layer, rate = layers[len(layers) // 2], 1e-4
    layer, optimizer = fp8.initialize(layer, torch.optim.AdamW(layer.parameters(), rate, weight_decay=0), level)
    identity = torch.eye(layer.in_features, dtype=torch.bfloat16)
    before = layer(identity).float()
    gradient = torch.randn(before.shape, generator=torch.Generator().manual_seed(0)).sign()
    before.backward(gradient)
    optimizer.step()
    with torch.no_grad():
        return round(float(((before - layer(identity)) * gradient).mean()) / rate, 2)


def compare(baseline: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """`run` against `baseline`. Rewards are compared prompt by prompt."""
    from examples.rlhf.judging import summary

    def total(report: Mapping[str, Any], part: str) -> int:
        held = report["bytes"][part]
        return sum(held.values()) if part == "weights" else held

    prompts = list(zip(run["prompts"], baseline["prompts"], strict=True))
    return {
        "held_out_reward_minus_baseline": {
            name: summary([ours["rewards"][name] - theirs["rewards"][name] for ours, theirs in prompts])
            for name in run["held_out"]
        },
        "percent_less_memory": {
            part: round(100 * (1 - total(run, part) / total(baseline, part)), 1) for part in run["bytes"]
        },
    }


def condensed(report: Mapping[str, Any]) -> dict[str, Any]:
    steps, prompts = report["steps"], report["prompts"]
    after = [text for prompt in prompts for text in prompt["after"]]
    return {
        **{key: report[key] for key in ("held_out", "bytes", "skipped_steps")},
        "held_out_prompts": len(prompts),
        "distinct_completions_after": [len(set(after)), len(after)],
        "kl_a_token_in_last_five_steps": statistics.fmean(step["kl"] for step in steps[-5:]),
        **{f"{key}_by_step": " ".join(f"{step[key]:.2f}" for step in steps) for key in ("reward", "kl")},
    }


def plot(starts: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(starts), sharey=True)
    for axes, (start, seeds) in zip(panels, starts.items(), strict=True):
        for level, label, color in ((BASELINE, "BF16 (O0)", "black"), (LEVEL, LEVEL, "tab:blue")):
            for reports in seeds:
                rewards = [step["reward"] for step in reports[level]["steps"]]
                (line,) = axes.plot(range(1, len(rewards) + 1), rewards, color=color, linewidth=1)
            line.set_label(label)
        axes.set(xlabel="step", title=f"From {start}")
    panels[0].set(ylabel="reward of the training batch")
    panels[1].legend()
    figure.savefig(ROOT / "benchmarks" / "results" / "rlhf.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="preference pairs, as examples.rlhf reads them")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="of the policy's runs (0 1 2)")
    options = parser.parse_args()
    pairs = options.pairs.resolve()
    try:
        folder = WORK / f"rlhf-{_digest(read_pairs(pairs))}"
    except InputError as error:
        parser.error(str(error))
    os.environ.update(KEEP_LARGE_TENSORS, OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1")
    settings = parse([str(pairs), "--output", str(folder), "--opt-level", LEVEL])
    scores = reward_model(settings)
    seeded = [dataclasses.replace(settings, seed=seed) for seed in options.seeds]
    starts = {
        start: [{level: policy_run(run, level, module) for level in (BASELINE, LEVEL)} for run in seeded]
        for start, module in STARTS
    }
    results = {
        "settings": _options(settings),
        "reward_model": scores,
        **{
            f"from {start}, seed {seed}": {level: condensed(report) for level, report in reports.items()}
            | compare(reports[BASELINE], reports[LEVEL])
            for start, seeds in starts.items()
            for seed, reports in zip(options.seeds, seeds, strict=True)
        },
        "first_step_over_the_masters": {level: first_step(settings, level) for level in (BASELINE, LEVEL)},
        "percent_less_memory_quoted_from_the_paper": dict(PAPER_SAVINGS),
    }
    record("rlhf", results)
    plot(starts)


if __name__ == "__main__":
    main()
