"""Muon's orthogonalisation: a few polynomial steps that push all singular values of a matrix towards one.

    X = U / |U|, transposed if it is tall;   then, for each (a, b, c):   A = X @ X.T;   X = a X + (b A + c A @ A) @ X

Small singular values are raised hundreds of times, and any rounding of U with them. So U is kept in two bytes or more.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import torch

from fp8.kernels.gemm import arithmetic_dtype

Coefficients = tuple[float, float, float]
ScaleMode = Literal["spectral", "unit_rms_norm", "shape_scaling"]

# The published coefficients, under Megatron's names: Keller Jordan's, modded-nanogpt's, and Polar Express's
# (arXiv 2505.16932).
_SIMPLE = (3.4445, -4.7750, 2.0315)
_SETS = MappingProxyType(
    {
        "simple": (_SIMPLE,),
        "quintic": (
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ),
        "polar_express": (
            (8.2051, -22.9019, 16.4607),
            (4.0664, -2.8612, 0.5184),
            (3.9096, -2.8234, 0.5250),
            (3.2856, -2.4153, 0.4853),
            (2.2779, -1.6198, 0.3985),
            (1.8726, -1.2307, 0.3585),
            (1.8564, -1.2132, 0.3568),
            (1.8750, -1.2500, 0.3750),
        ),
        "deepseekv4": (*[_SIMPLE] * 8, (2.0, -1.5, 0.5)),
    }
)


def coefficients(kind: str, steps: int) -> tuple[Coefficients, ...]:
    """One triple a step. As in Megatron, "quintic" starts over at its end, and the others repeat their last."""
    triples = _SETS[kind]
    return tuple(triples[i % len(triples) if kind == "quintic" else min(i, len(triples) - 1)] for i in range(steps))


@dataclass(frozen=True)
class NewtonSchulz:
    """It runs in `dtype`. Its result is multiplied by `extra_scale`, and by a factor for the matrix's shape."""

    coefficients: tuple[Coefficients, ...]
    scale_mode: ScaleMode
    extra_scale: float = 1.0
    dtype: torch.dtype = torch.bfloat16
    eps: float = 1e-7

    def scale(self, outputs: int, inputs: int) -> float:
        ratio = outputs / inputs
        squares = {"spectral": max(outputs, inputs), "unit_rms_norm": ratio, "shape_scaling": max(1, ratio)}
        return self.extra_scale * math.sqrt(squares[self.scale_mode])

    def __call__(self, matrices: torch.Tensor) -> torch.Tensor:
        """`matrices` is [count, outputs, inputs], in `dtype`, and is overwritten."""
        outputs, inputs = matrices.shape[1:]
        wide = arithmetic_dtype(self.dtype, matrices.device)

        def rounded(product: torch.Tensor) -> torch.Tensor:
            return product.to(self.dtype).to(wide)

        norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x = matrices.div_(norms.clamp_min_(self.eps)).to(wide)
        x = x.mT if outputs > inputs else x
        for a, b, c in self.coefficients:
            gram = rounded(torch.bmm(x, x.mT))
            gram = rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
            x = rounded(torch.baddbmm(x, gram, x, beta=a))
        return (x.mT if outputs > inputs else x).mul_(self.scale(outputs, inputs)).to(self.dtype)
