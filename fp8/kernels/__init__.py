"""One entry point for each kernel, served by AVX2, CUDA or the PyTorch reference as the device allows."""

from fp8.kernels.arguments import AdamStep, Noise
from fp8.kernels.backends import describe
from fp8.kernels.dispatch import accumulate, adamw, amax, cast, reduce, row_squares, transpose
from fp8.kernels.multi_tensor import AdamState, Table, adamw_many, multiply_many, row_squares_many
from fp8.kernels.reference import master_values, residual_of

__all__ = [
    "AdamState",
    "AdamStep",
    "Noise",
    "Table",
    "accumulate",
    "adamw",
    "adamw_many",
    "amax",
    "cast",
    "describe",
    "master_values",
    "multiply_many",
    "reduce",
    "residual_of",
    "row_squares",
    "row_squares_many",
    "transpose",
]
