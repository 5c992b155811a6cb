"""`python -m benchmarks.fp4.shuffled_slopes FLAGS`: `fp8lm compare`, with the estimator's slopes dealt out at random.

Each row of a weight's gradient is multiplied by the same slopes as ever, in an order that changes with every step. So
the noise that the estimator adds is kept, and all that it knows of a weight's place between two points is lost.
"""

from __future__ import annotations

import sys
from unittest import mock

import torch

from fp8.fp4 import gemms
from fp8.fp4.kernels import fp4_estimate
from fp8.qtensor import QTensor
from megatron.fp8lm.cli import main as fp8lm


def shuffled(grad: torch.Tensor, weight: QTensor, buffer: torch.Tensor, k: float) -> None:
    slopes = torch.ones_like(grad)
    fp4_estimate(slopes, weight, buffer, k)
    step = torch.Generator().manual_seed(torch.initial_seed())  # the trainer seeds each step
    grad *= slopes[:, torch.randperm(grad.shape[1], generator=step)]


def main() -> None:
    with mock.patch.object(gemms, "fp4_estimate", shuffled):
        sys.exit(fp8lm(["compare", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
