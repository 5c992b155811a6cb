"""Imported GPT-2 and SmolLM2 against Transformers: their FP32 logits under several layouts, and a round trip at O0.

The round trip loads the import into the trainer under another layout, saves its masters, and exports those.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.fine_tuning.pretrained import GPT2, SMOLLM2, fp8lm, imported
from benchmarks.in_process import open_saved, open_trainer, saved_logits
from benchmarks.runs import ROOT, launcher, record

TEXT = (
    "The lighthouse keeper climbed the 214 steps each evening, trimmed the wick, and wrote the weather in his log. "
    "On the night of the storm, he wrote only: “Wind from the north-west; lamp steady; no ships.”"
)
TENSOR_RANKS = {GPT2: 2, SMOLLM2: 3}  # SmolLM2 has three groups of keys and values


def on_each_rank(checkpoint: str, tensor: str, folder: str) -> None:
    dist.init_process_group("gloo")
    layout = f"--load {checkpoint} --tensor-model-parallel-size {tensor} --pipeline-model-parallel-size 2"
    layout += " --distributed-backend gloo"
    with open_saved(f"{layout} --no-bf16") as model:
        logits = saved_logits(model, torch.load(Path(folder, "tokens.pt")))
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(logits, Path(folder, "logits.pt"))
    del model

    from megatron.fp8lm.checkpoint import Checkpointer

    training = "--use-checkpoint-args --bf16 --mock-data --micro-batch-size 1 --lr 1e-5 --train-iters 1"
    with (
        open_trainer(f"{layout} {training} --save {folder}/saved --no-save-optim") as trainer,
        Checkpointer(trainer.config, trainer.topology, trainer.tokenizer, lambda message: None) as checkpoints,
    ):
        checkpoints.load(trainer, "")
        checkpoints.save(trainer, "")
    dist.destroy_process_group()


@torch.no_grad()
def compare(name: str, folder: Path) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    checkpoint, tensor = ROOT / imported(name), TENSOR_RANKS[name]
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor([AutoTokenizer.from_pretrained(name).encode(TEXT)])
    expected = theirs(tokens).logits
    with open_saved(f"--load {checkpoint} --no-bf16 --distributed-backend gloo") as model:
        found = {"one process": saved_logits(model, tokens)}

    torch.save(tokens, folder / "tokens.pt")
    command = [
        *launcher(2 * tensor),
        "-m",
        "benchmarks.fine_tuning.hugging_face_parity",
        str(checkpoint),
        str(tensor),
        str(folder),
    ]
    subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1"})
    found[f"TP={tensor} x PP=2"] = torch.load(folder / "logits.pt")

    fp8lm("export-hf", "--load", folder / "saved", "--output", folder / "again", "--dtype", "fp32")
    before, after = theirs.state_dict(), AutoModelForCausalLM.from_pretrained(folder / "again").state_dict()
    return {
        "tokens": tokens.numel(),
        "largest_logit_difference": {layout: float((ours - expected).abs().max()) for layout, ours in found.items()},
        "tensors": len(before),
        "tensors_equal_after_the_round_trip": sum(torch.equal(values, after[key]) for key, values in before.items()),
    }


def main() -> None:
    if "RANK" in os.environ:
        on_each_rank(*sys.argv[1:])
        return
    results = {}
    for name in TENSOR_RANKS:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = compare(name, Path(folder))
    record("hugging_face_parity", results)


if __name__ == "__main__":
    main()
