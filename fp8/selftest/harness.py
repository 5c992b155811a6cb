"""What a case is, how its operands are made at any size, and the trial that compares a device with the reference.

Operands are small to check a kernel, and large to time it. A trial returns what is wrong, or None.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch

from fp8.formats import BF16, E4M3, E5M2, FP32, Block, Format, scale_for
from fp8.kernels import backends, reference
from fp8.kernels.gemm import scaled_matmul
from fp8.qtensor import QTensor
from fp8.recipe import Recipe

Arguments = tuple[Any, ...]


class CaseOperands:
    """Makes a case's operands, and counts the bytes that the kernel must move for them."""

    def __init__(self, rows: int, columns: int, device: torch.device, cast: Callable[..., None]) -> None:
        self.rows = rows
        self.columns = columns
        self.device = device
        self._cast = cast
        self._generator = torch.Generator(device).manual_seed(0)
        self.moved = 0

    def values(self, *shape: int) -> torch.Tensor:
        """Random values. Rows differ in size, so that a scale from the wrong block gives a wrong answer."""
        noise = torch.randn(shape, generator=self._generator, dtype=torch.float32, device=self.device)
        sizes = torch.randint(-3, 3, (*shape[:-1], 1), generator=self._generator, device=self.device)
        return noise.mul_(sizes.float().exp2_())

    def stored(self, values: torch.Tensor, fmt: Format, block: Block = Block.TILE) -> QTensor:
        matrix = QTensor.empty(values.shape[0], values.shape[1], fmt, block, self.device)
        if matrix.scale is not None and block is Block.TENSOR:
            matrix.scale.copy_(scale_for(2 * values.abs().amax(), fmt))
        self._cast(QTensor(values), matrix)
        return matrix

    def counted(self, operand: Any, passes: int = 1) -> Any:
        self.moved += passes * operand.nbytes
        return operand

    def matrix(self, fmt: Format, block: Block = Block.TILE, passes: int = 1, transposed: bool = False) -> QTensor:
        """An input or an output; with two `passes`, both. Outputs start as noise, so an idle kernel is caught."""
        shape = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        return self.counted(self.stored(self.values(*shape), fmt, block), passes)

    @staticmethod
    def as_operand(matrix: QTensor) -> QTensor:
        """The matrix with its 1x128 scales column-major, as a GEMM reads them."""
        if matrix.scale is None or matrix.block is not Block.TILE:
            return matrix
        return QTensor(matrix.data, matrix.scale.t().contiguous().t())

    def operand(self, fmt: Format, block: Block = Block.TILE, transposed: bool = False) -> QTensor:
        """An output that a GEMM reads next."""
        return self.as_operand(self.matrix(fmt, block, transposed=transposed))

    def floats(self, *values: float) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


@dataclass(frozen=True)
class Case:
    """`run` and `reference` take the same arguments and write into them. Only `exact` kernels promise equal bits."""

    name: str
    run: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Callable[[CaseOperands], Arguments]
    exact: bool = True


CPU = torch.device("cpu")
SHAPE = 144, 272  # a whole block and a ragged one, or more, in each direction
WHOLE_SHAPE = 128, 256  # some of a GPU's specialised kernels take whole blocks alone
# Where sums may go in another order. A last bit can flip a rounding, so one value may be off by a last place of the
# coarsest format; but flips are rare, so the whole is far closer.
LAST_PLACE = 0.26
TOLERANCE = 0.015


def _copied(argument: Any, device: torch.device) -> Any:
    if is_dataclass(argument) and not isinstance(argument, type):
        return replace(argument, **{name: _copied(value, device) for name, value in vars(argument).items()})
    if isinstance(argument, list | tuple):
        return type(argument)(_copied(item, device) for item in argument)
    return argument.to(device, copy=True) if isinstance(argument, torch.Tensor) else argument


def _values(argument: Any) -> list[torch.Tensor]:
    """Each tensor in an argument, decoded to FP32 without any native kernel."""
    if isinstance(argument, list | tuple):
        return [values for item in argument for values in _values(item)]
    if isinstance(argument, QTensor):
        values = torch.empty(argument.data.shape, dtype=torch.float32)
        reference.cast(_copied(argument, CPU), QTensor(values))
        return [values]
    if is_dataclass(argument):
        return _values(list(vars(argument).values()))
    return [argument.cpu().float()] if isinstance(argument, torch.Tensor) else []


def _difference(actual: torch.Tensor, expected: torch.Tensor, exact: bool) -> str | None:
    if torch.equal(actual, expected):
        return None
    if not actual.any():
        return "returned only zeros"
    if not actual.isfinite().all():
        return "returned values that are not finite"
    if exact:
        return f"{int((actual != expected).sum())} of {actual.numel()} values differ from the reference"
    gaps = (actual - expected).abs()
    typical = expected.square().mean(-1, keepdim=True).sqrt()
    if wrong := int((gaps > LAST_PLACE * expected.abs() + TOLERANCE * typical).sum()):
        return f"{wrong} of {actual.numel()} values are far from the reference"
    distance = float(gaps.norm() / expected.norm())
    return None if distance <= TOLERANCE else f"the values are {distance:.0%} away from the reference"


def check_kernel(case: Case, device: torch.device) -> str | None:
    failure = check_kernel_at(SHAPE, case, device)
    return failure or (check_kernel_at(WHOLE_SHAPE, case, device) if device.type == "cuda" else None)


def check_kernel_at(shape: tuple[int, int], case: Case, device: torch.device) -> str | None:
    """Compare a kernel with its reference at one shape. Inputs are compared too: it must not write to them."""
    expected = case.arguments(CaseOperands(*shape, CPU, reference.cast))
    actual = _copied(expected, device)
    case.run(*actual)
    case.reference(*expected)
    exact = case.exact and backends.backend_for(device).launch is not None
    pairs = zip(_values(actual), _values(expected), strict=True)
    return next(filter(None, (_difference(*pair, exact) for pair in pairs)), None)


@dataclass(frozen=True)
class GemmCase:
    name: str
    left: tuple[Format, Block]
    right: tuple[Format, Block]
    biased: bool = False
    mxfp8: bool = False


def products_of(recipe: Recipe) -> list[GemmCase]:
    """The three GEMMs of a linear layer. With block scales, the second operand of each is in 128x128 blocks."""
    if not recipe.multiplies_in_fp8:
        return []
    tiles, squares = (Block.TILE, Block.SQUARE) if recipe.blockwise else (Block.TENSOR, Block.TENSOR)
    grads = E5M2 if recipe.product == "hybrid" else E4M3
    mxfp8 = recipe.scaling == "mxfp8"
    kind = recipe.scaling_name if recipe.blockwise else "tensorwise"
    return [
        GemmCase(f"{kind} forward GEMM", (E4M3, tiles), (E4M3, squares), biased=True, mxfp8=mxfp8),
        GemmCase(f"{kind} input gradient from {grads.name}", (grads, tiles), (E4M3, squares), mxfp8=mxfp8),
        GemmCase(f"{kind} weight gradient from {grads.name}", (grads, tiles), (E4M3, squares), mxfp8=mxfp8),
    ]


def check_product(product: GemmCase, device: torch.device) -> str | None:
    rows, inner = SHAPE
    columns = 400
    make = CaseOperands(rows, inner, CPU, reference.cast)

    def operand(count: int, fmt: Format, block: Block) -> QTensor:
        # Each block has its own size too, so that scales read in the wrong order give a wrong answer.
        down, across = (torch.arange(length) // 128 for length in (count, inner))
        return make.stored(make.values(count, inner) * 2.0 ** ((2 * down[:, None] + across) % 4), fmt, block)

    a, b = operand(rows, *product.left), operand(columns, *product.right)
    left, right = _values((a, b))
    expected = left @ right.t()
    bias = (make.values(columns).sign() * expected.abs().median()).bfloat16() if product.biased else None
    if bias is not None:
        expected += bias
    for fmt in (BF16, FP32):
        operands = _copied(a, device), _copied(b, device), fmt.dtype, _copied(bias, device)
        actual = scaled_matmul(*operands, mxfp8=product.mxfp8)
        if failure := _difference(actual.cpu().float(), expected, exact=False):
            return failure
    return None
