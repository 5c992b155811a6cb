"""The calls on which every backend must equal the reference: ragged, strided, misaligned and non-finite ones too."""

import itertools
import math
import zlib
from dataclasses import dataclass
from functools import partial

import torch

from fp8 import kernels
from fp8.formats import FORMATS, Block
from fp8.kernels import AdamState, AdamStep, Noise, multi_tensor, reference
from fp8.qtensor import QTensor

BLOCKS = {"tile": Block.TILE, "square": Block.SQUARE, "tensor": Block.TENSOR}
PLAIN = ("fp32", "bf16", "fp16")
KINDS = (*PLAIN, *(f"{name}/{block}" for name in ("e4m3", "e5m2", "int8", "fp16") for block in BLOCKS))
ROW_KINDS = tuple(kind for kind in KINDS if "square" not in kind)
LAYOUTS = ("dense", "wire", "odd", "padded")
FILLS = ("normal", "wild", "nonfinite")
SHAPES = ((130, 272), (1, 1), (7, 33), (128, 128), (3, 1300), (257, 16), (129, 127))


def values(rows, columns, fill, generator):
    """Gaussian values. Each later fill adds something: zeros and many magnitudes, extremes, NaN and infinities."""
    x = torch.randn(rows, columns, generator=generator)
    if fill == "normal":
        return x
    x *= torch.exp2(torch.randint(-22, 3, x.shape, generator=generator).float())
    if fill == "spread":
        x[::2] *= torch.exp2(torch.randint(-20, 1, x[::2].shape, generator=generator).float())
        x[5::9, ::7], x[6::50], x[:, 3::100] = -0.0, 0, 0
        return x
    x *= torch.exp2(torch.randint(-30, 30, (rows, 1), generator=generator).float())
    x[1::11], x[2::11], x[3::67] = 0, x[2::11].sign() * 1e-40, x[3::67].sign() * 2.0**-120
    special = [0.0, -0.0, 1e-45, 448.0, 449.0, -57344.0, 65504.0, 65520.0, 1e38, -3e38]
    for value in special + [math.inf, -math.inf, math.nan, -math.nan] * (fill == "nonfinite"):
        x.view(-1)[torch.randint(x.numel(), (), generator=generator)] = value
    return x


class Arena:
    """Makes one call's operands in buffers of their own, which end with their last element."""

    def __init__(self, seed, layout, fill, device):
        self.generator = torch.Generator().manual_seed(seed)
        self.layout, self.fill, self.device = layout, fill, device
        self.made = []  # each buffer, with the tensors that lie in it

    def _buffer(self, size):
        buffer = torch.full((size,), 0x25, dtype=torch.uint8, device=self.device)
        self.made.append((buffer, []))

    def _view(self, dtype, shape, strides, offset=0):
        buffer, views = self.made[-1]
        views.append(
            torch.empty(0, dtype=dtype, device=self.device).set_(buffer.untyped_storage(), offset, shape, strides)
        )
        return views[-1]

    def _strided(self, dtype, shape, strides, offset=0):
        self._buffer((offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))) * dtype.itemsize)
        return self._view(dtype, shape, strides, offset)

    def floats(self, *numbers):
        return self._strided(torch.float32, (len(numbers),), (1,)).copy_(torch.tensor(numbers))

    def empty(self, kind, rows, columns):
        """Storage full of leftover bytes. A whole-tensor scale is given: no power of two where values are extreme."""
        name, _, block = kind.partition("/")
        dtype, grid = FORMATS[name].dtype, BLOCKS[block].grid(rows, columns) if block else None
        if self.layout == "wire" and block == "tile":  # each row is followed by its scales
            words = -(-columns * dtype.itemsize // 4)
            self._buffer(4 * rows * (words + grid[1]))
            data = self._view(dtype, (rows, columns), (4 * (words + grid[1]) // dtype.itemsize, 1))
            return QTensor(data, self._view(torch.float32, grid, (words + grid[1], 1), words))
        stride, offset = {"odd": (columns + 3, 1), "padded": (-(-columns // 64) * 64 + 64, 0)}.get(
            self.layout, (columns, 0)
        )
        data = self._strided(dtype, (rows, columns), (stride, 1), offset)
        if not block:
            return QTensor(data)
        scale = self._strided(torch.float32, grid, (grid[1], 1) if self.layout == "dense" else (1, grid[0] + 1))
        if block == "tensor":
            scale.fill_(2.0**-5 if self.fill in ("normal", "spread") else 0.0123)
        return QTensor(data, scale, BLOCKS[block])

    def filled(self, kind, rows, columns, positive=False):
        x = values(rows, columns, self.fill, self.generator)
        return self.holding(kind, x.abs() if positive else x)

    def holding(self, kind, x):
        matrix = self.empty(kind, *x.shape)
        if kind == "int8":
            matrix.data.copy_(torch.randint(-127, 128, x.shape, generator=self.generator))
        else:
            staged = QTensor(*(part.cpu() for part in matrix.tensors()), block=matrix.block)
            reference.cast(QTensor(x), staged)
            for part, made in zip(matrix.tensors(), staged.tensors(), strict=True):
                part.copy_(made)
        return matrix

    def contents(self):
        """Every byte of every buffer, gaps included, with all NaNs made alike."""
        for buffer, views in self.made:
            for view in views:
                if view.is_floating_point():
                    raw = view.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[view.element_size()])
                    raw.masked_fill_(view.float().isnan(), -1)
            yield buffer.cpu()


def cast(source, target, transposed, with_amax, ops, arena, rows, columns):
    ops.cast(
        arena.filled(source, rows, columns),
        target and arena.empty(target, rows, columns),
        transposed and arena.empty(transposed, columns, rows),
        arena.floats(0.5) if with_amax else None,
    )


def amax(source, start, ops, arena, rows, columns):
    ops.amax(arena.filled(source, rows, columns), arena.floats(start))


def transpose(ops, arena, rows, columns):
    ops.transpose(arena.filled("int8", rows, columns).data, arena.empty("int8", columns, rows).data)


def accumulate(target, addend, stochastic, ops, arena, rows, columns):
    noise = Noise(0xDEADBEEF, row=2**32 - 3, column=2**33 - 70) if stochastic else None
    ops.accumulate(arena.filled(target, rows, columns), arena.filled(addend, rows, columns), noise)


def reduce(source, target, count, ops, arena, rows, columns):
    stacked = arena.filled(source, count * rows, columns)
    scale = stacked.scale
    if scale is not None:
        each = arena.floats(*(0.5 + i for i in range(count))).view(count, 1, 1)
        scale = each if stacked.block is Block.TENSOR else scale.unflatten(0, (count, rows))
    parts = QTensor(stacked.data.unflatten(0, (count, rows)), scale, stacked.block)
    ops.reduce(parts, arena.empty(target, rows, columns), 1 / 3)


def adam_matrices(weight, master, grad, exp_avg, exp_avg_sq, arena, rows, columns):
    start = values(rows, columns, arena.fill, arena.generator)
    w, kept = arena.holding(weight, start), master and arena.holding(master, start)
    if kept is not None and w.scale is None:
        w.data.copy_(reference.master_values(kept, None))
    w.data[0, 0] = 3.0  # as if written behind the optimizer's back
    state = w, kept, arena.filled(grad, rows, columns), arena.filled(exp_avg, rows, columns)
    return (*state, arena.filled(exp_avg_sq, rows, columns, positive=True))


def adamw(weight, master, grad, exp_avg, exp_avg_sq, apply, ops, arena, rows, columns):
    state = adam_matrices(weight, master, grad, exp_avg, exp_avg_sq, arena, rows, columns)
    w = state[0]
    step = AdamStep(lr=0.013, beta1=0.9, beta2=0.95, eps=0.0 if columns == 33 else 1e-8, weight_decay=0.1)
    rest = step, arena.floats(apply, 0.37, 1.7, 2.3), Noise(12345, row=128, column=77)
    if w.scale is not None and w.block is Block.TENSOR:
        ops.adamw(*state, *rest, amax=arena.floats(-1.0))
        ops.adamw(*state, *rest, new_scale=arena.floats(2.0**-6).view(1, 1))
    else:
        ops.adamw(*state, *rest)


def _shapes_from(rows, columns):
    start = SHAPES.index((rows, columns))
    return SHAPES[start:] + SHAPES[:start]


def adamw_many(first, ops, arena, rows, columns):
    """Five kinds of state in one table, each with a shape, a key and factors of its own. The fourth is skipped."""
    kinds, states = (STATES * 3)[first::5][:5], []
    for index, (kind, shape) in enumerate(zip(kinds, _shapes_from(rows, columns), strict=False)):
        states.append(AdamState(*adam_matrices(*kind, arena, *shape), factors_row=5 - index, noise_row=128 * index))
    factors = arena.floats(*(x for row in range(6) for x in (float(row != 2), 0.37 + row, 1.7, 2.3))).view(6, 4)
    step, keys = AdamStep(0.013, 0.9, 0.95, 1e-8, 0.1), [2**32 - 1, 0, 7, 8, 9]
    if ops is reference:
        for state, key in zip(states, keys, strict=True):
            multi_tensor.adamw_alone(reference.adamw, state, step, factors, key)
    else:
        ops.adamw_many(states, step, factors, keys)


def multiply_many(factor, ops, arena, rows, columns):
    targets = [arena.filled(kind, *shape) for kind, shape in zip(PLAIN * 2, _shapes_from(rows, columns), strict=False)]
    factor = arena.floats(factor)
    if ops is reference:
        for target in targets:
            reference.multiply(target, factor)
    else:
        ops.multiply_many([target.data for target in targets], factor)


@dataclass(frozen=True)
class Case:
    call: partial
    shape: tuple[int, int]
    layout: str
    fill: str

    def __str__(self):
        return f"{self.call.func.__name__}{self.call.args} {self.shape} {self.layout} {self.fill}"

    def outcome(self, ops, device):
        arena = Arena(zlib.crc32(str(self).encode()), self.layout, self.fill, device)
        self.call(ops, arena, *self.shape)
        return list(arena.contents())

    def check(self, device):
        """The dispatch leaves every buffer as the reference does."""
        assert_same(self.outcome(kernels, device), self.outcome(reference, "cpu"), self)


def assert_same(outcome, expected, name):
    for index, (got, want) in enumerate(zip(outcome, expected, strict=True)):
        if not torch.equal(got, want):
            wrong = (got != want).nonzero().flatten()
            shown = [(int(i), int(got[i]), int(want[i])) for i in wrong[:6]]
            raise AssertionError(f"{name}: {len(wrong)} bytes of buffer {index} differ, as (at, got, want): {shown}")


STATES = (
    ("fp32", None, "fp32", "fp32", "fp32"),
    ("bf16", "fp32", "fp32", "fp32", "fp32"),
    ("bf16", "fp16/tile", "bf16", "e4m3/tile", "fp16/tile"),
    ("bf16", None, "bf16", "bf16", "bf16"),
    ("fp32", "fp16/tile", "fp32", "fp16/tile", "e4m3/tile"),
    ("fp32", "fp16/tile", "fp32", "e4m3/tile", "fp16/tile"),
    ("fp16", "fp32", "fp16", "fp16", "fp16"),
    ("bf16", "fp16/tile", "bf16", "e4m3/tile", "e4m3/tile"),
    *(
        (f"e4m3/{block}", *rest)
        for block in ("square", "tensor")
        for rest in (
            ("fp32", "e4m3/tile", "fp32", "fp32"),
            ("fp16/tile", "e4m3/tile", "e4m3/tile", "fp16/tile"),
            ("int8", "e4m3/tile", "e4m3/tile", "e4m3/tile"),
            (None, "bf16", "e4m3/tile", "e4m3/tile"),
        )
    ),
    ("int8/tile", "fp32", "fp32", "fp32", "fp32"),
    ("int8/tile", "fp16/tile", "bf16", "e4m3/tile", "fp16/tile"),
    ("int8/tile", "int8", "bf16", "e4m3/tile", "e4m3/tile"),
    ("int8/tile", "int8", "fp32", "fp32", "fp32"),
    ("int8/tile", None, "bf16", "e4m3/tile", "e4m3/tile"),
)
HOT_CASTS = (
    *itertools.product(("bf16", "fp32"), ("e4m3/tile", "e4m3/tensor"), (None,)),
    *((source, kind, kind) for source in ("bf16", "fp32") for kind in ("e4m3/tile", "e5m2/tile", "e4m3/tensor")),
    *itertools.product(("e4m3/tile", "e4m3/square", "e4m3/tensor"), ("bf16", "fp32"), (None,)),
    *((source, "e5m2/tile", None) for source in ("bf16", "fp32")),
    *((source, "e4m3/square", "e4m3/square") for source in ("bf16", "fp32")),
    ("e4m3/tile", None, "e4m3/tile"),
    ("e4m3/tile", "e4m3/tensor", "e4m3/tensor"),
)


def _varied(calls, repeats):
    """Each call `repeats` times, with shapes, layouts and fills taken in turn: their counts share no factor."""
    settings = zip(itertools.cycle(SHAPES), itertools.cycle(LAYOUTS), itertools.cycle(FILLS))
    return [Case(call, *next(settings)) for call in calls for _ in range(repeats)]


def _hot(calls):
    """Calls that have paths of their own, with every fill on a shape that has both whole and ragged blocks."""
    settings = ("dense", "normal"), ("odd", "spread"), ("wire", "wild"), ("padded", "nonfinite")
    return [Case(call, SHAPES[0], *setting) for call in calls for setting in settings]


_pairs = list(itertools.product(KINDS, KINDS))
_accumulators = itertools.product(ROW_KINDS, ("bf16", "fp32", "e4m3/tile"), (True, False))
_reductions = itertools.product(("fp32", "bf16", "e4m3/tile", "e5m2/tensor", "int8/tile"), ROW_KINDS)
GROUPS = {
    "amax": _varied([partial(amax, kind, start) for kind in KINDS for start in (-1.0, 5.0, -math.nan)], 1),
    "cast": _varied([partial(cast, a, b, None, i % 2) for i, (a, b) in enumerate(_pairs)], 1),
    "cast-transposed": _varied(
        [partial(cast, a, (None, *KINDS)[i % 16], b, i % 2) for i, (a, b) in enumerate(_pairs)], 1
    ),
    "cast-hot": _hot([partial(cast, *kinds, with_amax) for kinds in HOT_CASTS for with_amax in (0, 1)]),
    "transpose": _varied([partial(transpose)], 28),
    "accumulate": _varied([partial(accumulate, *kinds) for kinds in _accumulators], 2),
    "accumulate-hot": _hot([partial(accumulate, a, b, True) for a in ("e4m3/tile", *PLAIN) for b in ("bf16", "fp32")]),
    "reduce": _varied([partial(reduce, a, b, 1 + i % 5) for i, (a, b) in enumerate(_reductions)], 1),
    "adamw": _varied([partial(adamw, *state, 1.0) for state in STATES], 3),
    "adamw-hot": _hot([partial(adamw, *state, 1.0) for state in STATES]),
    "adamw-skipped": _varied([partial(adamw, *state, 0.0) for state in STATES], 1),
    "adamw-many": _varied([partial(adamw_many, first) for first in range(len(STATES))], 1),
    "multiply-many": _varied([partial(multiply_many, factor) for factor in (0.37, 1e30, math.nan, 1e-30)], 3),
}
