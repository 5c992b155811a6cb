"""Run under AddressSanitizer by test_cuda_source.py: the cases on the CUDA source and on the AVX2 kernels."""

import sys

import torch

from fp8 import kernels
from fp8.kernels import backends, reference
from tests.fp8.kernels import builds, cross_entropy_cases, fp4_cases, producer_cases, routing_cases, specialised_cases
from tests.fp8.kernels.cases import GROUPS, Arena, assert_same


def main(path):
    module = builds.load(path)
    cuda = builds.shim_backend(module)
    served = [backend for backend in (cuda, backends.cpu_backend(module)) if backend.launch]
    # Every fifth case: five shares no factor with the numbers of shapes, layouts and fills, so all still meet.
    for case in [case for group in GROUPS.values() for case in group][::5]:
        expected = case.outcome(reference, "cpu")
        for backend in served:
            backends.backend_for = lambda device, backend=backend: backend
            assert_same(case.outcome(kernels, "cpu"), expected, f"{backend.description}: {case}")
    for backend in served:
        backends.backend_for = lambda device, backend=backend: backend
        arena = Arena(0, "odd", "nonfinite", "cpu")
        kernels.row_squares(arena.filled("e4m3/tile", 9, 700), arena.floats(*[0.0] * 9))
        sources = [arena.filled("e4m3/tile", 9, 700), arena.filled("fp32", 1, 3), arena.filled("bf16", 17, 129)]
        kernels.row_squares_many(sources, arena.floats(*[0.0] * 27))
        fp4_cases.check_all("cpu")
        cross_entropy_cases.check_all("cpu")
        routing_cases.check_all("cpu")
        for name, group in producer_cases.GROUPS.items():
            for produced in group[:: -1 if name == "usual" and backend is cuda else -2]:
                produced.check("cpu")
    backends.backend_for = lambda device: cuda
    for group in specialised_cases.CASES.values():
        for case in group[:: 1 if len(group) < 12 else 3]:
            case.outcome(specialised_cases.entry_points(case), "cpu")
    print("every case passed", flush=True)

    # A description that claims one element too many shows that the sanitiser was watching. That element lies in the
    # allocation's own red zone; one further away could lie in a neighbour, live or freed.
    short, amax = torch.zeros(128), torch.zeros(1)
    cuda.launch("cast", (short.data_ptr(), 1, 129, 516, 0, 0, 0, 0, 0), (), (), amax.data_ptr())


if __name__ == "__main__":
    main(sys.argv[1])
