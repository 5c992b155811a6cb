"""The demo's two runs, which `fp8lm compare` trains, and a sample of what the second has learnt."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron.fp8lm.compare import Comparison
from megatron.fp8lm.compare.runs import Run
from megatron.fp8lm.compare.training import run_comparison
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.stopping import StopConditions
from megatron.fp8lm.training.trainer import Trainer

PROMPT = "Return the "
SAMPLE_TOKENS, TEMPERATURE = 120, 0.7


@dataclass(frozen=True)
class Outcome:
    label: str
    loss: float
    state_bytes: int
    parameters: int
    seconds: float
    sample: str


@torch.no_grad()
def sample(trainer: Trainer) -> str:
    (model,), tokenizer = trainer.model.chunks, trainer.tokenizer
    model.eval()
    generator, ids = torch.Generator().manual_seed(0), tokenizer.encode(PROMPT.rstrip())
    for _ in range(SAMPLE_TOKENS):
        hidden = model(torch.tensor([ids[-trainer.config.model.seq_length :]], device=trainer.topology.device))
        logits = model.output_layer.logits(hidden[-1], model.output_weight)[0].float().cpu()
        logits[tokenizer.eod] = -torch.inf
        ids.append(int(torch.multinomial((logits / TEMPERATURE).softmax(0), 1, generator=generator)))
    return tokenizer.decode(ids)


def compare(baseline: RunConfig, low: RunConfig) -> list[Outcome]:
    samples: dict[str, str] = {}

    def write_sample(run: Run, trainer: Trainer) -> None:
        samples[run.level] = sample(trainer)

    levels = {"BF16 (O0)": baseline, f"FP8 ({low.precision.opt_level})": low}
    with tempfile.TemporaryDirectory(prefix="fp8lm-demo-") as folder, StopConditions(baseline.checkpoint) as stop:
        comparison = Comparison(levels, Path(folder), given=("log_interval", "eval_interval", "save_interval"))
        summary = run_comparison(comparison, stop, write_sample, with_files=False)
    assert summary is not None
    bf16, fp8 = (
        Outcome(
            level.name,
            level.valid_loss,
            int(level.state_bytes) if level.seeds else 0,
            summary.parameters,
            summary.tokens / level.tokens_per_s,
            samples.get(level.name, ""),
        )
        for level in summary.levels
    )
    memory = fp8.state_bytes / max(1, bf16.state_bytes)
    print(f"\nFP8 against BF16: loss {fp8.loss / bf16.loss - 1:+.2%}, memory {memory:.2f}x.")
    print("A model this small shows no speed-up on any device. `fp8lm compare` does the same for a model of your own.")
    text = "".join(c if c.isprintable() or c == "\n" else " " for c in fp8.sample)
    print(f"\nA sample from the FP8 model:\n{text}")
    return [bf16, fp8]
