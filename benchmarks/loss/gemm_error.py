"""The error of each GEMM under each scaling, on the operands of a trained model, whose outliers are real.

An error is the relative L2 distance from the FP32 product, in per cent: the mean and the worst over the model's linear
layers. "Guarded" is one scale an operand, at the most headroom that its guard lets pass.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8
from benchmarks.fine_tuning.pretrained import SMOLLM2_BASE
from benchmarks.runs import record
from fp8 import kernels
from fp8.formats import E4M3, scale_for

TOKENS = 512


def _rounded(x: torch.Tensor, block: str, headroom: float = 1.0) -> torch.Tensor:
    stored = fp8.quantize(x, "e4m3", block)
    if headroom != 1 and stored.scale is not None:
        stored.scale.copy_(scale_for(x.abs().amax() * headroom, E4M3))
        kernels.cast(fp8.QTensor.of(x), stored)
    return stored.dequantize()


def _errors(gemm: str, a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[str, float]]:
    """Of a @ b.T. Only the weight gradient's second operand is predicted, or could be in 1x128 blocks."""
    ways = {"1x128 by 128x128": ("1x128", "128x128", 1), "guarded": ("tensor", "tensor", 16)}
    if gemm == "weight gradient":
        ways["1x128 by 1x128"] = "1x128", "1x128", 1
    exact = a @ b.t()
    for name, (left, right, headroom) in ways.items():
        product = _rounded(a, left, headroom) @ _rounded(b, right, headroom if gemm == "weight gradient" else 1).t()
        yield f"{gemm}, {name}", float(100 * (product - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='JSON Lines with a "text" field')
    with parser.parse_args().corpus.open(encoding="utf-8-sig") as lines:
        text = json.loads(next(lines))["text"]
    ids = AutoTokenizer.from_pretrained(SMOLLM2_BASE)(text, return_tensors="pt").input_ids[:, :TOKENS]
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2_BASE, dtype=torch.float32).requires_grad_(False)
    found: defaultdict[str, list[float]] = defaultdict(list)

    def watch(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        x, w = inputs[0].detach()[0], layer.get_parameter("weight")

        def compare(grad: torch.Tensor) -> None:
            gemms = {"forward": (x, w), "input gradient": (grad[0], w.t()), "weight gradient": (grad[0].t(), x.t())}
            for gemm, (a, b) in gemms.items():
                for name, error in _errors(gemm, a.contiguous(), b.contiguous()):
                    found[name].append(error)

        output.register_hook(compare)

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(watch)
    model(inputs_embeds=model.model.embed_tokens(ids).requires_grad_(), labels=ids).loss.backward()
    summary = {name: {"mean": round(statistics.mean(x), 3), "worst": round(max(x), 3)} for name, x in found.items()}
    record("gemm_error", {"tokens": ids.shape[1], "layers": len(found["forward, guarded"]), "error_percent": summary})


if __name__ == "__main__":
    main()
