"""The demo's two runs, side by side."""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch
from tqdm import trange

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data import build_datasets
from megatron.fp8lm.parallel.topology import join
from megatron.fp8lm.tokenizer import build_tokenizer
from megatron.fp8lm.training.feed import open_batches
from megatron.fp8lm.training.summary import summarize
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


def _train(config: RunConfig, label: str) -> Outcome:
    tokenizer = build_tokenizer(config.tokenizer)
    with join(config) as topology:
        datasets, trainer = build_datasets(config, tokenizer), Trainer(config, tokenizer, topology)
        trainer.initialize()
        print(f"\n{label}\n{summarize(trainer)}", flush=True)
        started = time.perf_counter()
        with open_batches(trainer, datasets.train) as stream:
            for _ in (bar := trange(config.training.train_iters, unit="step", leave=False, disable=None)):
                bar.set_postfix_str(f"loss {trainer.train_step(stream).loss:.3f}", refresh=False)
        seconds = time.perf_counter() - started
        with open_batches(trainer, datasets.valid) as stream:
            loss = trainer.evaluate(stream)
        parameters = sum(entry.slot.parameter.numel() for entry in trainer.entries)
        return Outcome(label, loss, sum(trainer.optimizer.memory().values()), parameters, seconds, sample(trainer))


def compare(baseline: RunConfig, low: RunConfig) -> None:
    bf16, fp8 = _train(baseline, "BF16 (O0)"), _train(low, f"FP8 ({low.precision.opt_level})")
    print(f"\n{'':<12}{'validation loss':>16}{'memory':>12}{'bytes a parameter':>20}{'time':>8}")
    for run in (bf16, fp8):
        memory = f"{run.state_bytes / 1e6:>9.2f} MB{run.state_bytes / run.parameters:>20.1f}"
        print(f"{run.label:<12}{run.loss:>16.4f}{memory}{run.seconds:>6.0f} s")
    print(f"FP8 against BF16: loss {fp8.loss / bf16.loss - 1:+.2%}, memory {fp8.state_bytes / bf16.state_bytes:.2f}x.")
    print("Memory is weights, gradients and optimizer state. A model this small shows no speed-up on any device.")
    text = "".join(c if c.isprintable() or c == "\n" else " " for c in fp8.sample)
    print(f"\nA sample from the FP8 model:\n{text}")
