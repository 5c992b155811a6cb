"""Where SmolLM2's loss goes in an FP8 forward pass, and what other roundings of the layers' inputs would give back.

The roundings are simulated in Transformers' BF16 model, on the held-out answers of `instruction_tuning`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.fine_tuning.instruction_tuning import split
from benchmarks.fine_tuning.pretrained import SMOLLM2
from benchmarks.runs import record
from fp8.formats import BLOCK_SIZE, E4M3, INT8, Block, Format
from fp8.quantization import quantize
from megatron.fp8lm.convert.published import Published
from megatron.fp8lm.evaluation.perplexity import answer_corpus
from megatron.fp8lm.sft.template import ChatTemplate

Rounding = Callable[[torch.Tensor], torch.Tensor]


def rounded(x: torch.Tensor, fmt: Format = E4M3, block: Block = Block.TILE) -> torch.Tensor:
    return quantize(x.flatten(0, -2), fmt, block).dequantize(x.dtype).view(x.shape)


def with_fp32_scales(x: torch.Tensor) -> torch.Tensor:
    """The largest value of each 1x128 block becomes exact."""
    blocks = F.pad(x.float(), (0, -x.shape[-1] % BLOCK_SIZE)).unflatten(-1, (-1, BLOCK_SIZE))
    scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / E4M3.largest
    return ((blocks / scale).to(E4M3.dtype).float() * scale).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def without_means(x: torch.Tensor) -> torch.Tensor:
    """Each channel's mean over the tokens bypasses the rounding. The first token, an outlier, is left out of it."""
    mean = x[:, 1:].float().mean(1, keepdim=True)
    return (rounded(x - mean) + mean).to(x.dtype)


def losses(model: Any, requests: list[Any], inputs: Rounding | None) -> torch.Tensor:
    """The summed loss of each answer."""
    layers = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda _, x: inputs(x[0])) for layer in layers] if inputs else []
    head, found = model.lm_head.weight.float(), []
    for context, answer in requests:
        hidden = model.model(torch.tensor([[*context, *answer[:-1]]])).last_hidden_state[0, -len(answer) :]
        found.append(F.cross_entropy(F.linear(hidden.float(), head), torch.tensor(answer), reduction="sum"))
    for hook in hooks:
        hook.remove()
    return torch.stack(found)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="as for instruction_tuning")
    held_out = split(parser.parse_args().file) / "held_out.jsonl"
    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    template = ChatTemplate(Published(SMOLLM2).tokenizer(model.config.vocab_size))
    requests = answer_corpus(str(held_out), template, 256, None).requests
    baseline, results = losses(model, requests, None), {}

    def measure(name: str, inputs: Rounding | None) -> None:
        change = losses(model, requests, inputs) - baseline
        gap = change.sum() / baseline.sum()
        error = (change - gap * baseline).std() * len(change) ** 0.5 / baseline.sum()  # of a ratio, over answers
        results[name] = {"gap_percent": round(100 * float(gap), 2), "standard_error": round(100 * float(error), 2)}
        record("forward_rounding", results)

    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.copy_(rounded(weight, INT8) if "embed_tokens" in name else rounded(weight, E4M3, Block.SQUARE))
    measure("O4's weights alone", None)
    measure("and its inputs", rounded)
    measure("inputs with FP32 scales", with_fp32_scales)
    measure("inputs without their channels' means", without_means)


if __name__ == "__main__":
    main()
