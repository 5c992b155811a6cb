"""The error of a gradient reduction over 2 to 128 ranks, beside the shared-scale methods of the FP8-LM paper.

    python -m benchmarks.communication.reduction_error

Ranks are simulated in one process with the library's own wire format and kernels; a test checks that real ranks give
the same bits. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fp8 import kernels
from fp8.formats import E4M3
from fp8.optimizer import autoscale
from fp8.qtensor import QTensor
from fp8.wire import Wire

RANKS = (2, 4, 8, 16, 32, 64, 128)
SHAPE = 512, 128
TARGETS = {"reduce_scatter": 0.03, "all_reduce": 0.04, "two_hop_reduce_scatter": 0.04, "two_hop_all_reduce": 0.05}


def gaussian() -> torch.Tensor:
    """[ranks, rows, columns]: noise of deviation 1 on each rank, over a signal of 0.3 that they share."""
    return 0.3 * torch.randn(SHAPE) + torch.randn(RANKS[-1], *SHAPE)


def heavy_tailed() -> torch.Tensor:
    """The same with Student's t of 3 degrees of freedom, and rows whose sizes are log-normal."""
    draw = torch.distributions.StudentT(3).sample
    return (0.3 * draw(SHAPE) + draw((RANKS[-1], *SHAPE))) * (2 * torch.randn(SHAPE[0], 1)).exp()


def real(steps: int = 100, length: int = 64) -> torch.Tensor:
    """Gradients of a feed-forward matrix in a one-layer, byte-level transformer trained on Python's help texts."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    tokens, positions, head = nn.Embedding(256, SHAPE[1]), nn.Embedding(length, SHAPE[1]), nn.Linear(SHAPE[1], 256)
    layer = nn.TransformerEncoderLayer(SHAPE[1], 4, SHAPE[0], 0.0, "gelu", batch_first=True, norm_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(length)

    def loss() -> torch.Tensor:
        window = text[torch.randint(len(text) - length, (4, 1)) + torch.arange(length + 1)]
        logits = head(layer(tokens(window[:, :-1]) + positions.weight, mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())

    optimizer = torch.optim.AdamW(nn.ModuleList([tokens, positions, layer, head]).parameters(), lr=3e-3)
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack([torch.autograd.grad(loss(), layer.linear1.weight)[0] for _ in range(RANKS[-1])])


def _stacked(wires: Sequence[Wire]) -> QTensor:
    return wires[0].like(torch.stack([wire.buffer for wire in wires])).matrix()


def _sum(wires: Sequence[Wire]) -> torch.Tensor:
    total = torch.empty(wires[0].rows, wires[0].columns)
    kernels.reduce(_stacked(wires), QTensor(total), 1.0)
    return total


def _sum_to_wire(wires: Sequence[Wire]) -> Wire:
    total = wires[0].like(torch.empty_like(wires[0].buffer))
    kernels.reduce(_stacked(wires), total.matrix(), 1.0)
    return total


def all_to_all(gradients: torch.Tensor, per_node: int) -> dict[str, torch.Tensor]:
    """The sum as each collective gives it. Two hops need several nodes with several ranks on each."""
    wires = [Wire.encode(QTensor(gradient), E4M3) for gradient in gradients]
    sums = {"reduce_scatter": _sum(wires), "all_reduce": _sum_to_wire(wires).matrix().dequantize()}
    if 1 < per_node < len(wires):
        nodes = [_sum_to_wire(wires[start : start + per_node]) for start in range(0, len(wires), per_node)]
        sums["two_hop_reduce_scatter"] = _sum(nodes)
        sums["two_hop_all_reduce"] = _sum_to_wire(nodes).matrix().dequantize()
    return sums


def _error(total: torch.Tensor, gradients: torch.Tensor) -> float:
    exact = gradients.sum(0, dtype=torch.float64)
    return float((total - exact).norm() / exact.norm())


def _underflow(wires: Sequence[Wire], gradients: torch.Tensor) -> float:
    """The share of non-zero values that are sent as zero."""
    sent = torch.stack([wire.matrix().dequantize() for wire in wires])
    return float(((sent == 0) & (gradients != 0)).sum() / (gradients != 0).sum())


def shared_scale(gradients: torch.Tensor, mu: float) -> dict[str, float]:
    """An all-reduce under one scale. `ring_error` is with a rounding after each addition, as an FP8 ring has."""
    scale = autoscale.shared_scale(gradients.abs().amax().view(1, 1), torch.tensor(mu))
    wires = [Wire.encode(QTensor(gradient), E4M3, scale) for gradient in gradients]
    total, ring = _sum_to_wire(wires).matrix(), wires[0]
    for wire in wires[1:]:
        ring = _sum_to_wire([ring, wire])
    return {
        "mu": mu,
        "error": _error(total.dequantize(), gradients),
        "ring_error": _error(ring.matrix().dequantize(), gradients),
        "underflow": _underflow(wires, gradients),
        "overflow": int(autoscale.saturated(total)) / total.data.numel(),
    }


def automatic_scaling(gradients: torch.Tensor) -> dict[str, float]:
    """With mu halved from its first value for as long as the rule asks."""
    result = shared_scale(gradients, autoscale.initial_mu(len(gradients)))
    while result["overflow"] > autoscale.SATURATED_SHARE:
        result = shared_scale(gradients, result["mu"] / 2)
    return result


def measure(gradients: torch.Tensor) -> dict[str, Any]:
    ranks = len(gradients)
    per_node = min(8, ranks // 2)
    errors = {name: _error(total, gradients) for name, total in all_to_all(gradients, per_node).items()}
    underflow = _underflow([Wire.encode(QTensor(gradient), E4M3) for gradient in gradients], gradients)
    return {
        "ranks": ranks,
        "ranks_per_node": per_node,
        "all_to_all": {**errors, "underflow": underflow},  # its sums get scales of their own, and cannot overflow
        "pre_scaling": shared_scale(gradients, 1 / ranks),
        "post_scaling": shared_scale(gradients, 1.0),
        "automatic_scaling": automatic_scaling(gradients),
    }


def _line(row: dict[str, Any]) -> str:
    ours = [f"{row['all_to_all'][name]:6.2%}" if name in row["all_to_all"] else "     -" for name in TARGETS]
    methods = (row[name] for name in ("pre_scaling", "post_scaling", "automatic_scaling"))
    shared = [f"{method['error']:6.2%} {method['underflow']:6.2%} {method['overflow']:6.2%}" for method in methods]
    return " | ".join([f"{row['ranks']:5}", " ".join(ours), *shared])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "results" / "reduction_error.json")
    output = parser.parse_args().output

    results, missed = {}, []
    print(f"ranks | errors of {', '.join(TARGETS)} | pre-, post- and automatic scaling: error, underflow, overflow")
    for source in (gaussian, heavy_tailed, real):
        torch.manual_seed(0)
        gradients = source()
        rows = results[source.__name__] = [measure(gradients[:ranks]) for ranks in RANKS]
        print(source.__name__, *map(_line, rows), sep="\n")
        missed += [
            f"{source.__name__}, {row['ranks']} ranks: {name} is {row['all_to_all'][name]:.2%}, above {target:.0%}"
            for row in rows
            for name, target in TARGETS.items()
            if row["all_to_all"].get(name, 0) > target
        ]
    report = {
        "kind": "measured: relative L2 error of the sum, with ranks simulated in one process",
        "shape": SHAPE,
        "torch": torch.__version__,
        "kernels": kernels.describe("cpu"),
        "targets": TARGETS,
        "missed": missed,
        "gradients": results,
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(report, indent=1) + "\n")
    print(*missed or ["every target is met"], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
