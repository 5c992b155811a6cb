"""The FP4 kernels' cases, whose packed rows are compared as bytes, and trials of the FP4 GEMMs against the CPU's."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from fp8.formats import BF16, E2M1, E4M3, FP32, Block
from fp8.fp4 import kernels, reference
from fp8.fp4.kernels import fp4_estimate
from fp8.fp4.matmul import Route, points_matmul
from fp8.fp4.packed import Packed
from fp8.fp4.packing import pack_blocks, pack_rows
from fp8.kernels import Noise
from fp8.qtensor import QTensor
from fp8.selftest.harness import Arguments, Case, CaseOperands


def _rows(make: CaseOperands, has_blocks: bool) -> torch.Tensor:
    """Packed rows with every code in them, under scales of a size that suits `make`'s values."""
    packed = Packed.allocate(make.rows, make.columns, make.device, has_blocks)
    packed.buffer.copy_(make.values(*packed.buffer.shape).mul_(1000).int() & 255)
    packed.scale.fill_(0.5)
    if packed.block_scales is not None:
        packed.block_scales.view(torch.uint8).bitwise_and_(63)  # positive and finite
    return packed.buffer


def _pack(source: QTensor, buffer: torch.Tensor, has_blocks: bool, *options: Any) -> None:
    reference.pack(source, Packed(buffer, source.columns, E2M1, has_blocks=has_blocks), *options)


def _unpack(buffer: torch.Tensor, has_blocks: bool, target: QTensor, scaled: bool) -> None:
    reference.unpack(Packed(buffer, target.columns, E2M1, has_blocks=has_blocks), target, scaled)


def _estimate(grad: torch.Tensor, weight: QTensor, buffer: torch.Tensor, k: float) -> None:
    reference.estimate(grad, weight, Packed(buffer, weight.columns, E2M1), k)


def _packing(make: CaseOperands, *, has_blocks: bool, noise: Noise | None) -> Arguments:
    return make.matrix(BF16), make.counted(_rows(make, has_blocks)), has_blocks, None, None, noise


FP4_CASES = (
    Case(
        "fp4_pack under row scales", kernels.fp4_pack, _pack, functools.partial(_packing, has_blocks=False, noise=None)
    ),
    Case(
        "fp4_pack in blocks, stochastically",
        kernels.fp4_pack,
        _pack,
        functools.partial(_packing, has_blocks=True, noise=Noise(3)),
    ),
    Case(
        "fp4_pack in blocks, to 4 or 6",
        kernels.fp4_pack,
        _pack,
        lambda make: (*_packing(make, has_blocks=True, noise=None), True),
    ),
    Case(
        "fp4_unpack",
        kernels.fp4_unpack,
        _unpack,
        lambda make: (make.counted(_rows(make, has_blocks=True)), True, make.matrix(BF16), False),
    ),
    Case(
        "fp4_estimate",
        kernels.fp4_estimate,
        _estimate,
        lambda make: (
            make.matrix(FP32, passes=2).data,
            make.matrix(E4M3, Block.SQUARE),
            _rows(make, has_blocks=False),
            5.0,
        ),
        exact=False,
    ),
)


def _points(packed: Packed) -> torch.Tensor:
    values = torch.empty(packed.rows, packed.columns)
    reference.unpack(replace(packed, buffer=packed.buffer.cpu()), QTensor(values), scaled=False)
    return values


def check_fp4(has_blocks: bool, device: torch.device) -> str | None:
    values = torch.randn(48, 160, generator=torch.Generator().manual_seed(0))
    source = values.to(device)
    packed = pack_blocks(QTensor(source), squares=True) if has_blocks else pack_rows(source)
    expected = replace(packed, buffer=packed.buffer.to("cpu", copy=True))
    amaxes = values.abs().view(3, 16, 10, 16).amax((1, 3)) if has_blocks else None
    reference.pack(QTensor(values), expected, None, amaxes, None)
    points = _points(expected)
    if not torch.equal(_points(packed), points) or not (points * expected.scale - values).norm() < 0.2 * values.norm():
        return "the packed codes differ from the reference's"
    route = Route.on(device, has_blocks)
    square = pack_rows(source[:, :48])
    for a, transposed in ((packed, False), (square, True)):
        exact = _points(a) @ (points if transposed else points.t())
        if not (points_matmul(a, packed, route, transposed).cpu() - exact).norm() < 1e-2 * exact.norm():
            return "the GEMM differs from that of the decoded operands"
    if not has_blocks:
        slopes = torch.ones_like(source)
        fp4_estimate(slopes, QTensor(source), packed.buffer, 5.0)
        if not torch.allclose(slopes.cpu(), reference.slope(values / expected.scale, 5.0), rtol=1e-4):
            return "the gradient estimator differs from the reference"
    return None
