"""Muon at O4 against Muon at O0, its memory, and its steps in FP32 against `torch.optim.Muon`'s."""

from __future__ import annotations

import torch

import fp8
from benchmarks.comparisons import compare, gaps
from benchmarks.footprint.memory import state
from benchmarks.runs import SMALL, corpus_flags, record

MUON = f"{SMALL} --train-iters 640 --optimizer muon"
# Steps of a fifth the size, at which the loss is far higher, and follows every change in their useful part.
SHORT_STEPS = "--muon-momentum 0.95 --muon-nesterov --muon-extra-scale-factor 0.2"
WIDE_MOMENTUM = "O4 --muon-momentum-dtype fp32"
PARTS = {"O4": "O4", "FP32 momentum": WIDE_MOMENTUM, "and BF16 sums": f"{WIDE_MOMENTUM} --main-grads-dtype bf16"}


def update_errors(steps: int = 5) -> dict[str, float]:
    """The largest relative difference of a step from PyTorch's, on the same Gaussian gradients.

    For scale, PyTorch's Muon also gets those gradients times 1.01. That changes nothing but its roundings.
    """
    layers = [torch.nn.Linear(128, 384, bias=False) for _ in range(3)]
    optimizers = [torch.optim.Muon(layer.parameters(), lr=0.02, weight_decay=0.0) for layer in layers]
    _, optimizers[1] = fp8.initialize(layers[1], optimizers[1], "O0")
    worst = torch.zeros(2)
    for step in range(steps):
        gradient, moves = torch.randn(384, 128, generator=torch.Generator().manual_seed(step)), []
        for layer, optimizer, factor in zip(layers, optimizers, (1.0, 1.0, 1.01), strict=True):
            before, layer.weight.grad = layer.weight.detach().clone(), gradient * factor
            optimizer.step()
            moves.append(layer.weight.detach() - before)
        worst = worst.maximum(torch.stack([(move - moves[0]).norm() / moves[0].norm() for move in moves[1:]]))
    return {name: round(float(error), 4) for name, error in zip(("ours", "pytorch_itself"), worst, strict=True)}


def main() -> None:
    flags = f"{corpus_flags(__doc__)} {MUON}"
    results = {
        "update_error_against_pytorch": update_errors(),
        "bytes_a_layer_parameter_at_O4": state("--opt-level O4 --optimizer muon --muon-num-ns-steps 1"),
        "megatrons_defaults": gaps(compare("muon-default", flags, {"O4": "O4"}, seeds=3)),
        "short_steps": gaps(compare("muon", f"{flags} {SHORT_STEPS}", PARTS)),
    }
    record("loss_muon", results)


if __name__ == "__main__":
    main()
