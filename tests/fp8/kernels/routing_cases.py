"""The kernels that move tokens against their references, for the tests and for the sanitisers."""

import itertools

import torch

from fp8.kernels import routing
from tests.fp8.kernels.cases import FILLS, LAYOUTS, PLAIN, Arena

KINDS = (*PLAIN, "e4m3/tile", "e5m2/tile", "int8/tile")
# The source's rows, the target's, the columns, and the widest transform that divides them.
SHAPES = ((9, 21, 384, 128), (1, 1, 1, 1), (5, 40, 200, 8), (33, 7, 96, 32), (3, 4, 1344, 64), (4, 3, 130, 2))


def indices(arena, sources, *shape):
    """Some name no row."""
    return torch.randint(-2, sources + 2, shape, generator=arena.generator, dtype=torch.int32).to(arena.device)


def permute(run, kind, _, arena, sources, rows, columns, width):
    run(arena.filled(kind, sources, columns), indices(arena, sources, rows), arena.empty(kind, rows, columns))


def combine(run, kind, result, arena, sources, rows, columns, width):
    source, places = arena.filled(kind, sources, columns), indices(arena, sources, rows, 3)
    weights = torch.randn(rows, 3, generator=arena.generator).to(arena.device)
    run(source, places, weights, arena.empty(result, rows, columns), width, 1.0)
    run(source, places, None, arena.empty(result, rows, columns), max(1, width // 2), 0.3)
    run(source, None, None, arena.empty(result, sources, columns))


def check_moves(device):
    """Every byte must be equal, those between the rows included."""
    settings = zip(itertools.cycle(SHAPES * 2 + SHAPES[:1]), itertools.cycle(LAYOUTS), itertools.cycle(FILLS))
    calls = [(permute, kind, None) for kind in KINDS * 3] + [(combine, a, b) for a in KINDS for b in KINDS]
    for (call, kind, result), (shape, layout, fill) in zip(calls, settings, strict=False):
        expected, actual = Arena(1, layout, fill, "cpu"), Arena(1, layout, fill, device)
        call(getattr(routing, f"reference_{call.__name__}"), kind, result, expected, *shape)
        call(getattr(routing, call.__name__), kind, result, actual, *shape)
        equal = all(map(torch.equal, actual.contents(), expected.contents()))
        assert equal, (call.__name__, kind, result, shape, layout, fill)


def check_gates(device):
    for (kind, (_, rows, columns, _)), layout in zip(itertools.product(PLAIN, SHAPES), itertools.cycle(LAYOUTS)):
        arena = Arena(2, layout, "normal", device)
        grad, values = (arena.filled(kind, rows, columns).data for _ in range(2))
        gates, out = (arena.floats(*torch.rand(rows, generator=arena.generator).tolist()) for _ in range(2))
        expected = [(matrix.float() * gates[:, None]).to(matrix.dtype) for matrix in (grad, values)]
        sums = (grad.double() * values.double()).sum(1)
        routing.gate_backward(grad, values, gates, out)
        assert torch.equal(grad, expected[0]) and torch.equal(values, expected[1])
        torch.testing.assert_close(out.double(), sums, rtol=1e-6, atol=2e-5)


def check_all(device):
    check_moves(device)
    check_gates(device)
