"""The validation loss and the balance of a mixture of experts at EP=2: O4 against O0, and each transfer alone.

Training is chaotic in the routers' choices, so paired runs differ by more than one transfer costs. Each transfer is
therefore also rounded alone, in each format, in the finished O0 models, where the same batches give an exact figure.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from benchmarks.in_process import open_trainer
from benchmarks.runs import KEEP_MEMORY, ROOT, SMALL, WORK, corpus_flags, launcher, record
from fp8.recipe import Recipe

if TYPE_CHECKING:
    from megatron.fp8lm.data import Batch
    from megatron.fp8lm.training.trainer import Trainer

MODEL = f"""
    {SMALL} --swiglu --normalization RMSNorm --disable-bias-linear --num-experts 8 --moe-ffn-hidden-size 128
    --moe-aux-loss-coeff 0.01 --moe-router-dtype fp32 --expert-model-parallel-size 2 --use-distributed-optimizer
    --train-iters 384 --eval-iters 24 --health-interval 0 --distributed-backend gloo
"""
SEEDS = 1, 2, 3
# Each transfer by its flag's middle words, and by its field in `ExpertLinks`.
TRANSFERS = {
    "dispatch-fwd": "dispatch",
    "combine-fwd": "combine",
    "combine-bwd": "combine_grad",
    "dispatch-bwd": "dispatch_grad",
}
FORMATS = "e4m3", "int8", "int8-hadamard"
BALANCE_STEPS, PROBED_BATCHES = 64, 4


def _passes(trainer: Trainer, batches: list[Batch]) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's final hidden states, and its whole gradient before any reduction."""
    (chunk,) = trainer.model.chunks
    hidden: list[torch.Tensor] = []
    hook = chunk.decoder.register_forward_hook(lambda _, inputs, output: hidden.append(output.detach().float()))
    with hook, trainer.optimizer.no_sync():
        for batch in batches:
            chunk(batch.tokens, batch.labels, batch.loss_mask).backward()
    gradient = torch.cat([entry.slot.grad.matrix.dequantize().flatten() for entry in trainer.entries])
    trainer.optimizer.zero_grad()
    return torch.cat(hidden), gradient


def _error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """Relative and L2, over both ranks, in per cent."""
    squares = torch.stack([(found - exact).square().sum(), exact.square().sum()])
    dist.all_reduce(squares)
    return 100 * float(squares[0] / squares[1]) ** 0.5


def probe_formats(trainer: Trainer, batches: list[Batch]) -> dict[str, dict[str, float]]:
    """What one transfer in one format does to a trained model's hidden states, its gradient and its loss."""
    stacks = [layer.mlp.experts for layer in trainer.model.chunks[0].decoder.layers]
    native, found = stacks[0].links, {}
    trainer.model.chunks[0].train()
    hidden, gradient = _passes(trainer, batches[:PROBED_BATCHES])
    loss = trainer.evaluate(iter(batches))
    for (transfer, field), name in itertools.product(TRANSFERS.items(), FORMATS):
        for stack in stacks:
            stack.links = replace(native, **{field: name})
        trainer.model.chunks[0].train()
        rounded = _passes(trainer, batches[:PROBED_BATCHES])
        figures = found[f"{transfer} {name}"] = {"gradient_error": _error(rounded[1], gradient)}
        if transfer.endswith("fwd"):
            figures["hidden_error"] = _error(rounded[0], hidden)
            figures["loss_gap"] = 100 * (trainer.evaluate(iter(batches)) / loss - 1)
    return found


def _train(flags: str) -> dict[str, Any]:
    with open_trainer(flags) as trainer:
        from megatron.fp8lm.data import build_datasets
        from megatron.fp8lm.training.feed import open_batches

        assert trainer.experts is not None
        datasets, training = build_datasets(trainer.config, trainer.tokenizer), trainer.config.training
        peaks = []
        with open_batches(trainer, datasets.train) as stream:
            for _ in range(training.train_iters):
                assert not trainer.train_step(stream).skipped
                load = trainer.experts.balance.load.double()
                peaks.append(float((load.amax(1) / load.mean(1)).mean()))
        with open_batches(trainer, datasets.valid) as stream:
            batches = list(itertools.islice(stream or (), training.eval_iters))  # one on each rank is a global batch
        found: dict[str, Any] = {"valid_loss": trainer.evaluate(iter(batches))}
        found["busiest_over_mean"] = statistics.fmean(peaks[-BALANCE_STEPS:])
        return found | ({"formats": probe_formats(trainer, batches)} if trainer.recipe == Recipe() else {})


def _kept(flags: str) -> Path:
    """Runs are kept by their flags, like those of `benchmarks.runs`."""
    return WORK / f"experts-{hashlib.sha256(repr(flags.split()).encode()).hexdigest()[:16]}.json"


def _train_all(runs: Sequence[str]) -> None:
    dist.init_process_group("gloo")
    for flags in runs:
        found = _train(flags)
        if dist.get_rank() == 0:
            _kept(flags).write_text(json.dumps(found))
    dist.destroy_process_group()


def train(runs: Sequence[str]) -> list[dict[str, Any]]:
    """One launch of two ranks makes those that are not kept yet."""
    if missing := [flags for flags in runs if not _kept(flags).exists()]:
        command = [*launcher(2), "-m", "benchmarks.experts.loss", *missing]
        subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, **KEEP_MEMORY, "OMP_NUM_THREADS": "1"})
    return [json.loads(_kept(flags).read_text()) for flags in runs]


def main() -> None:
    if "RANK" in os.environ:
        return _train_all(sys.argv[1:])
    flags, level = f"{MODEL} {corpus_flags(__doc__)}", Recipe.for_level("O4")
    variants = {"O0": "", "O4": "--opt-level O4"}
    for transfer in TRANSFERS:
        variants[f"{transfer} alone"] = f"--moe-{transfer}-dtype {getattr(level, transfer.replace('-', '_') + '_link')}"
    found = iter(train([f"{flags} {more} --seed {seed}" for more in variants.values() for seed in SEEDS]))
    runs = {name: [next(found) for _ in SEEDS] for name in variants}
    results: dict[str, Any] = {}
    for name, seeds in runs.items():
        gaps = [100 * (run["valid_loss"] / base["valid_loss"] - 1) for run, base in zip(seeds, runs["O0"], strict=True)]
        results[name] = {
            "valid_loss": [round(run["valid_loss"], 4) for run in seeds],
            "gap": [round(gap, 3) for gap in gaps],
            "mean_gap": round(statistics.fmean(gaps), 3),
            "busiest_over_mean": [round(run["busiest_over_mean"], 3) for run in seeds],
        }
    probed = [run["formats"] for run in runs["O0"]]
    results["in the trained models, per cent"] = {
        case: {figure: round(statistics.fmean(each[case][figure] for each in probed), 4) for figure in figures}
        for case, figures in probed[0].items()
    }
    record("experts_loss", results)


if __name__ == "__main__":
    main()
