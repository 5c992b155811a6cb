"""The FP4 kernels against their references, on ragged, misaligned and non-finite operands."""

import itertools
import math
from dataclasses import replace

import torch

from fp8.formats import E4M3, Block
from fp8.fp4 import kernels, reference
from fp8.fp4.packed import Packed
from fp8.kernels import Noise
from fp8.kernels.reference import cast
from fp8.qtensor import QTensor
from tests.fp8.measures import randn

SHAPES = [(1, 1), (3, 17), (5, 48), (18, 161), (2, 256)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, E4M3.dtype]


def matrix(values, dtype, offset, device):
    """Its rows start `offset` elements into longer ones, and the last ends where its memory does."""
    data = torch.zeros(len(values), offset + values.shape[1], dtype=dtype, device=device)[:, offset:]
    scale = torch.full((1, 1), 0.5, device=device) if dtype is E4M3.dtype else None
    made = QTensor(data, scale, Block.TENSOR)
    cast(QTensor(values.to(device)), made, None, None)
    return made


def assert_equal(actual, expected, **tolerances):
    tolerances = tolerances or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual.cpu().float(), expected.float(), equal_nan=True, **tolerances)


def check_all(device):
    modes = itertools.product((False, True), (None, Noise(7, 3, 16)), (False, True))
    for index, (shape, (has_blocks, noise, given)) in enumerate(itertools.product(SHAPES, modes)):
        dtype, offset = DTYPES[index // 3 % 4], index % 3
        values = randn(*shape, seed=index) * randn(*shape, seed=index + 1).mul(2).exp()
        if index % 5 == 0 and dtype is not E4M3.dtype and values.numel() > 3:
            values.view(-1)[:4] = torch.tensor([math.inf, -math.inf, 0.0, 1e-40])
        scale = torch.full((shape[0], 1), 0.004 if has_blocks else 0.7)
        scale[1:2], values[1:2, :1] = math.nan, math.nan
        bounds = torch.tensor([[0.25, 3.0]]).repeat(shape[0], 1) if given and not has_blocks else None
        amaxes = randn(-(-shape[0] // 16), -(-shape[1] // 16)).abs() * 9 if given and has_blocks else None

        expected = Packed.allocate(*shape, torch.device("cpu"), has_blocks)
        expected.buffer.fill_(0xA5)
        expected.scale.copy_(scale)
        packed = replace(expected, buffer=expected.buffer.to(device, copy=True))
        source, on_cpu = matrix(values, dtype, offset, device), matrix(values, dtype, 0, "cpu")
        reference.pack(on_cpu, expected, bounds, amaxes, noise)
        extras = (None if extra is None else extra.to(device) for extra in (bounds, amaxes))
        kernels.fp4_pack(source, packed.buffer, has_blocks, *extras, noise)
        finite = scale.isfinite()[:, 0]  # the sign of a NaN is left open
        assert_equal(packed.buffer.cpu()[finite], expected.buffer[finite])

        if has_blocks and noise is None and not given:
            reference.pack(on_cpu, expected, None, None, None, four_over_six=True)
            kernels.fp4_pack(source, packed.buffer, has_blocks, None, None, None, four_over_six=True)
            assert_equal(packed.buffer.cpu()[finite], expected.buffer[finite])

        packed.buffer.copy_(expected.buffer)
        target, wanted = matrix(values, dtype, offset, device), matrix(values, dtype, 0, "cpu")
        kernels.fp4_unpack(packed.buffer, has_blocks, target, given)
        reference.unpack(expected, wanted, given)
        assert_equal(target.data, wanted.data)

        if not has_blocks:
            grad, wanted = matrix(values, torch.float32, offset, device).data, values.clone()
            kernels.fp4_estimate(grad, source, packed.buffer, 5.0)
            reference.estimate(wanted, on_cpu, expected, 5.0)
            assert_equal(grad, wanted, rtol=1e-5, atol=1e-38)
