"""The calls on which the fused producers must equal their reference, on ragged, misaligned and non-finite operands.

Sums and exponentials differ in their last bits, and a last bit can decide a rounding. So a kernel is held to two
things: its FP32 values are the reference's within a few last places, and each other output is, byte for byte, what the
reference's cast makes of those very values.
"""

import itertools
import math
import zlib
from dataclasses import dataclass, replace
from functools import partial

import torch

from fp8.kernels import Noise, producer_reference, producers, reference
from fp8.kernels.arguments import GATED, Dropout, Norm, Outputs, Rotation
from fp8.qtensor import QTensor
from tests.fp8.kernels.cases import LAYOUTS, Arena, assert_same

DROPOUT = Dropout(0.3, Noise(0xDEADBEEF, row=2**32 - 3))
SHAPES = ((130, 272), (1, 1), (7, 33), (128, 128), (3, 1300), (129, 16), (5, 200))
TARGETS = (
    ("e4m3/tile", "e4m3/tile"),
    ("bf16", None),
    ("e5m2/tensor", "e5m2/tensor"),
    (None, "e4m3/tile"),
    ("e4m3/tile", "e4m3/square"),
    (None, "int8/square"),
    ("int8/tile", None),
    ("e4m3/tensor", None),
    ("fp16", "bf16"),
    ("e4m3/tile", None),
    (None, None),
)


class Inputs(Arena):
    """Values of moderate size, for which a tolerance means something, and on request three that are not finite."""

    def matrix(self, kind, rows, columns, mean=0.0):
        x = 3 * torch.randn(rows, columns, generator=self.generator) + mean
        x[1::11] = 0
        if self.fill == "nonfinite":
            for value in math.inf, -math.inf, math.nan:
                x.view(-1)[torch.randint(x.numel(), (), generator=self.generator)] = value
        return self.holding(kind, x)

    def dense(self, *shape, dtype=torch.float32):
        strides = torch.empty(shape, device="meta").stride()
        values = torch.randn(shape, generator=self.generator)
        return self._strided(dtype, shape, strides, int(self.layout == "odd")).copy_(values)

    def heads(self, dtype, positions, batch, count, channels):
        """In three orders, and with gaps."""
        pitch = channels + 3 * (self.layout == "odd")
        strides = {
            "dense": (batch * count * pitch, count * pitch, pitch, 1),
            "wire": (count * pitch, positions * count * pitch, pitch, 1),
        }.get(self.layout, (pitch, count * positions * pitch, positions * pitch, 1))
        heads = self._strided(dtype, (positions, batch, count, channels), strides, int(self.layout == "odd"))
        return heads.copy_(self.matrix("fp32", positions * batch * count, channels).data.reshape(heads.shape))


def _dtype(kind):
    return {"fp32": torch.float32, "fp16": torch.float16}.get(kind, torch.bfloat16)


def _norm(inputs, dtype, rows, columns, centred):
    gain, bias = (inputs.dense(columns, dtype=dtype) for _ in range(2))
    statistics = inputs.dense(rows, 2).mul_(0.2).add_(0.5)
    statistics[:, 0] *= centred
    return Norm(gain, bias if centred else None, statistics, 1e-5, centred, float(columns % 2))


# Each makes its inputs, and returns the output's width and a function of the outputs that makes the call. That returns
# the by-products: FP32 ones must be close to the reference's, and those in other formats identical.


def recast(kind, dropout, ops, inputs, rows, columns):
    source = inputs.matrix(kind, rows, columns)
    return columns, lambda out: ops.recast(source, out, dropout)


def activate(function, kind, biased, saves, ops, inputs, rows, columns):
    parts = 2 if function in GATED else 1
    source, up, *_ = *(inputs.matrix(kind, rows, columns) for _ in range(parts)), None
    bias = inputs.dense(parts * columns, dtype=_dtype(kind)) if biased else None
    saved = [inputs.empty("e4m3/tile", rows, columns) for _ in range(parts * saves)]
    return columns, lambda out: ops.activate(function, source, up, bias, out, *saved) or saved


def activate_backward(function, kind, biased, ops, inputs, rows, columns):
    parts = 2 if function in GATED else 1
    source, up, *_ = *(inputs.matrix(kind, rows, columns) for _ in range(parts)), None
    bias = inputs.dense(parts * columns, dtype=_dtype(kind)) if biased else None
    grad = inputs.matrix(kind if "/" not in kind else "bf16", rows, columns).data
    return parts * columns, lambda out: ops.activate_backward(function, source, up, bias, grad, out)


def renormalize(kind, centred, ops, inputs, rows, columns):
    source, norm = inputs.matrix(kind, rows, columns), _norm(inputs, _dtype(kind), rows, columns, centred)
    return columns, lambda out: ops.renormalize(source, norm, out)


def add_norm(kind, centred, adds, dropout, ops, inputs, rows, columns):
    source, norm = inputs.matrix(kind, rows, columns, 20.0).data, _norm(inputs, _dtype(kind), rows, columns, centred)
    addend, total = (inputs.matrix(kind, rows, columns).data if adds else None for _ in range(2))
    bias = inputs.dense(columns, dtype=_dtype(kind)) if adds and centred else None
    saved, alone = inputs.empty("e4m3/tile", rows, columns), inputs.empty(kind, rows, columns).data

    def call(out):
        ops.add_norm(source, addend, bias, dropout, total, norm, out.target, out.amax, out.bound, saved, out.guard)
        if adds:
            ops.add_norm(source, addend, bias, dropout, alone)
        return [norm.statistics, saved, *([QTensor(total), QTensor(alone)] if adds else [])]

    return columns, call


def norm_backward(kind, centred, planes, dropout, ops, inputs, rows, columns):
    plain = kind if "/" not in kind else "bf16"
    grad, residual = (inputs.matrix(plain, rows, columns).data for _ in range(2))
    source, norm = inputs.matrix(kind, rows, columns), _norm(inputs, _dtype(kind), rows, columns, centred)
    total, sums = inputs.empty(plain, rows, columns).data, inputs.dense(planes, -(-rows // 50), columns)

    def call(out):
        arguments = grad, source, norm, residual if planes > 1 else None, total, sums, dropout
        ops.norm_backward(*arguments, out.target, out.amax, out.bound, out.guard)
        return [total, sums]

    return columns, call


def _rotation(inputs, dtype, positions, batch, groups, queries, channels, half):
    heads = [inputs.heads(dtype, positions, batch, groups * n, channels) for n in (queries, 1, 1)]
    return Rotation(*heads, *(inputs.dense(positions + 1, half) for _ in range(2 if half else 0)))


def rotate_backward(kind, heads, ops, inputs, rows, columns):
    batch = next(size for size in (3, 2, 1) if rows % size == 0)
    grads = _rotation(inputs, _dtype(kind), rows // batch, batch, *heads)
    return heads[0] * (heads[1] + 2) * heads[2], lambda out: ops.rotate_backward(grads, out)


def rotate(kind, heads, in_place, ops, inputs, rows, columns):
    groups, queries, channels, _ = heads
    batch = next(size for size in (3, 2, 1) if rows % size == 0)
    packed = inputs.matrix(kind, rows, groups * (queries + 2) * channels).data
    rotation = _rotation(inputs, packed.dtype, rows // batch, batch, *heads)
    if in_place:
        grouped = packed.unflatten(0, (-1, batch)).unflatten(2, (groups, 3, channels))
        rotation = replace(rotation, queries=grouped[:, :, :, 0], keys=grouped[:, :, :, 1], values=None)
    results = [packed] if in_place else [rotation.queries, rotation.keys, rotation.values]
    return 0, lambda out: ops.rotate(packed, rotation) or results


def rotate_heads(kind, heads, in_place, ops, inputs, rows, columns):
    groups, queries, channels, half = heads
    batch = next(size for size in (3, 2, 1) if rows % size == 0)
    source = inputs.matrix(kind, rows, groups * queries * channels).data
    target = inputs.heads(source.dtype, rows // batch, batch, groups * queries, channels)
    if in_place:
        target = source.unflatten(0, (-1, batch)).unflatten(2, (-1, channels))
    tables = [inputs.dense(rows // batch, half) for _ in range(2)]
    return 0, lambda out: ops.rotate_heads(source, *tables, target) or [target]


def head_norm(kind, centred, width, ops, inputs, rows, columns):
    """Both passes of a bare norm of narrow rows, which has kernels of its own. `kind` is that of the saved input."""
    source, grad = (inputs.matrix("bf16", rows, width).data for _ in range(2))
    forward, backward = (_norm(inputs, torch.bfloat16, rows, width, centred) for _ in range(2))
    kept, saved = inputs.matrix(kind, rows, width), inputs.empty("e4m3/tile", rows, width)
    target, total = (inputs.empty("bf16", rows, width).data for _ in range(2))
    sums = inputs.dense(1 + centred, -(-rows // 4) + 1, width)

    def call(out):
        ops.add_norm(source, norm=forward, target=QTensor(target), saved=saved)
        ops.norm_backward(grad, kept, backward, None, total, sums)
        return [forward.statistics, saved, target, total, sums]

    return 0, call


def assert_close(got, want, name):
    """Within rounding of the largest value about. Which value that is not finite stands in a place is left open."""
    last_place = torch.finfo(want.dtype).eps
    got, want = got.cpu().double(), want.cpu().double()
    finite = want.isfinite()
    assert torch.equal(got.isfinite(), finite), f"{name}: other values are finite"
    got, want = got.where(finite, 0), want.where(finite, 0)
    limit = 3e-6 * (1 + want.abs().amax(-1, keepdim=True)) + last_place * want.abs()
    assert ((got - want).abs() <= limit).all(), f"{name}: off by {(got - want).abs().max()}"


def _stored(matrix):
    return [part.cpu().float().nan_to_num(-1.0).flatten().view(torch.int32) for part in matrix.tensors()]


@dataclass(frozen=True)
class Case:
    call: partial
    shape: tuple[int, int]
    layout: str
    fill: str
    targets: tuple

    def __str__(self):
        return f"{self.call.func.__name__}{self.call.args} {self.shape} {self.layout} {self.fill} {self.targets}"

    def _inputs(self, device):
        return Inputs(zlib.crc32(str(self).encode()), self.layout, self.fill, device)

    def _prepared(self, ops, device):
        return self.call(ops, self._inputs(device), *self.shape)

    def _check_by_products(self, by_products, expected):
        for got, want in zip(by_products or [], expected or [], strict=True):
            if isinstance(got, QTensor):
                assert_same(_stored(got), _stored(want), self)
            else:
                assert_close(got, want, self)

    def _outputs(self, device, rows, columns):
        arena, (target, transposed) = Arena(0, self.layout, "normal", device), self.targets
        target = target and arena.empty(target, rows, columns)
        transposed = transposed and not self.by_rows and arena.empty(transposed, columns, rows)
        bound = arena.floats(7.0) if zlib.crc32(str(self).encode()) % 2 else None
        guarded = bound is not None and (self.targets[0] or "").endswith("tensor") and self.shape[0] > 5
        guard = arena.floats(0.0, 0.0, 4.0) if guarded else None
        return arena, Outputs(target, transposed or None, arena.floats(0.5), bound, guard=guard)

    @property
    def by_rows(self):
        return self.call.func in (add_norm, norm_backward)

    def outcome(self, ops, device):
        """Every byte that the call can reach."""
        inputs, rows = self._inputs(device), self.shape[0]
        width, call = self.call(ops, inputs, *self.shape)
        arena, out = self._outputs(device, rows, width)
        call(replace(out, sums=inputs.dense(-(-rows // 128), width)))
        return [*inputs.contents(), *arena.contents()]

    def check(self, device):
        (width, call), (_, reference_call) = (
            self._prepared(producers, device),
            self._prepared(producer_reference, "cpu"),
        )
        values, expected = torch.empty(self.shape[0], width, device=device), torch.empty(self.shape[0], width)
        by_products = reference_call(Outputs(QTensor(expected)))
        self._check_by_products(call(Outputs(QTensor(values))), by_products)
        if not width:
            return
        assert_close(values, expected, self)

        arena, out = self._outputs(device, *values.shape)
        sums = torch.empty(-(-len(values) // 128), values.shape[1], device=device)
        _, call = self._prepared(producers, device)
        self._check_by_products(call(out if self.by_rows else replace(out, sums=sums)), by_products)
        expected_arena, out = self._outputs("cpu", *values.shape)
        producer_reference.recast(QTensor(values.cpu()), replace(out, amax=None))
        reference.amax(QTensor(values.cpu()), out.amax)
        assert_same(list(arena.contents()), list(expected_arena.contents()), self)
        if not self.by_rows:
            assert_close(sums, torch.stack([stripe.double().sum(0) for stripe in values.split(128)]).float(), self)


def _varied(calls, repeats, shapes=SHAPES):
    """Shapes, layouts, fills and outputs are taken in turn."""
    fills = ("normal", "nonfinite", "normal", "normal", "nonfinite")
    settings = zip(*map(itertools.cycle, (shapes, LAYOUTS, fills, TARGETS)), strict=False)
    return [Case(call, *next(settings)) for call in calls for _ in range(repeats)]


def _each(function, *choices):
    return [partial(function, *arguments) for arguments in itertools.product(*choices)]


PLAIN, BOTH = ("bf16", "fp32", "fp16"), (True, False)
STORED, FUNCTIONS = (*PLAIN, "e4m3/tile"), ("gelu", "gelu_tanh", "swiglu")
GENERAL = "geglu", "squared_relu"  # which have no specialised kernels
# Groups, queries in a group, channels, and channels that turn with another.
HEADS = ((2, 1, 128, 64), (1, 3, 80, 40), (3, 2, 24, 6), (5, 1, 7, 0), (1, 1, 300, 130))
FEW_ROWS = ((6, 0), (1, 0), (130, 0), (9, 0), (4, 0), (2, 0), (3, 0))
WIDE = ((2, 16400), (3, 16390))  # more than a block of each norm kernel holds


def _usual(calls):
    """BF16 and FP8 in whole, aligned spans have CUDA kernels of their own, which leave ragged squares to the others."""
    targets = (*TARGETS[:4], ("e5m2/tile", "e5m2/tile"), ("e4m3/tensor", "e4m3/tensor"), (None, None))
    targets += (None, "e4m3/square"), ("e5m2/tile", "e5m2/square"), ("e4m3/tensor", None), ("e4m3/tile", None)
    shapes = (144, 272), (128, 128), (144, 144)
    choices = shapes, ("dense", "padded"), ("normal", "nonfinite", "normal", "nonfinite", "normal"), targets
    settings = zip(*map(itertools.cycle, choices), strict=False)
    return [Case(call, *next(settings)) for call in calls]


NARROW, WHOLE_HEADS = ("bf16", "e4m3/tile"), ((1, 1, 128, 64), (1, 2, 80, 16), (2, 1, 32, 0))
GROUPS = {
    "usual": _usual(
        _each(recast, (*NARROW, "e5m2/tile"), (None, DROPOUT))
        + _each(activate, FUNCTIONS, NARROW, [True], BOTH)
        + _each(activate_backward, FUNCTIONS, NARROW, BOTH)
        + _each(renormalize, NARROW, BOTH)
        + _each(add_norm, ["bf16"], BOTH, [True], (None, DROPOUT))
        + _each(add_norm, ["bf16"], BOTH, [False], [None])
        + _each(norm_backward, NARROW, BOTH, (1, 3), [DROPOUT])
        + _each(rotate, ["bf16"], WHOLE_HEADS, [False])
        + _each(rotate, ["bf16"], WHOLE_HEADS[:1], [True])
        + _each(rotate_backward, ["bf16"], 2 * WHOLE_HEADS)
    ),
    "head_norm": _usual(_each(head_norm, NARROW, BOTH, (48, 128, 256))),
    "rotate_heads": _usual(_each(rotate_heads, ["bf16"], WHOLE_HEADS[:2], BOTH))
    + _varied(_each(rotate_heads, PLAIN, HEADS[1:3], BOTH), 1, FEW_ROWS),
    "general_activations": _usual(
        _each(activate, GENERAL, NARROW, [True], [True]) + _each(activate_backward, GENERAL, NARROW, [True])
    )
    + _varied(_each(activate, GENERAL, ["fp32"], BOTH, [False]) + _each(activate_backward, GENERAL, PLAIN, [False]), 1),
    "recast": _varied(_each(recast, (*STORED, "e5m2/tensor"), (None, DROPOUT)), 2),
    "activate": _varied(_each(activate, FUNCTIONS, STORED, BOTH, BOTH), 1),
    "activate_backward": _varied(_each(activate_backward, FUNCTIONS, STORED, BOTH), 2),
    "renormalize": _varied(_each(renormalize, STORED, BOTH), 2),
    "add_norm": _varied(_each(add_norm, PLAIN, BOTH, [True], (None, DROPOUT)), 2)
    + _varied(_each(add_norm, PLAIN, BOTH, [False], [None]), 1)
    + _varied(_each(add_norm, ["bf16"], BOTH, [True], [DROPOUT]), 1, WIDE),
    "norm_backward": _varied(_each(norm_backward, STORED, BOTH, (1, 2, 3), (None, DROPOUT)), 1)
    + _varied(_each(norm_backward, ["bf16"], BOTH, [3], [DROPOUT]), 1, WIDE),
    "rotate": _varied(_each(rotate, PLAIN, HEADS, [False]) + _each(rotate, PLAIN, HEADS[::4], [True]), 1, FEW_ROWS),
    "rotate_backward": _varied(_each(rotate_backward, PLAIN, HEADS), 1, FEW_ROWS),
}
