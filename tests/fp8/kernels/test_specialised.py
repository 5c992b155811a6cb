"""The specialised CUDA kernels: their bits, and that a layer's launches reach them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fp8 import selftest
from fp8.kernels.instructions import issue_slots
from fp8.parameter.main_grad import Clock
from fp8.selftest import harness
from megatron.fp8lm.config import parse
from megatron.fp8lm.mcore_compat import import_core
from tests.fp8.kernels import builds, cases
from tests.fp8.kernels.specialised_cases import CASES, entry_points

SHIM = pytest.mark.parametrize("device", ["cuda-shim"], indirect=True)


@pytest.mark.parametrize("device", ["cuda-shim", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_they_equal_the_reference(device):
    for group in CASES.values():
        for case in group:
            case.check(device)


@SHIM
@pytest.mark.parametrize("kernel", CASES)
def test_each_gives_the_bits_of_the_general_kernel_that_older_gpus_get(kernel, device):
    for case in CASES[kernel]:
        outcomes = []
        for major in 9, 8:
            with builds.watching(builds.shim_module(sanitized=False), major=major) as launches:
                outcomes.append(case.outcome(entry_points(case), device))
            special = {launch.kernel for launch in launches if launch.kernel.startswith("specialised::")}
            assert special == ({f"specialised::{kernel}"} if major == 9 else set()), str(case)
        cases.assert_same(*outcomes, case)


@SHIM
def test_a_gpus_self_test_tries_each(device):
    with builds.watching(builds.shim_module(sanitized=False)) as launches:
        for case in selftest.CASES:
            assert harness.check_kernel_at(harness.WHOLE_SHAPE, case, torch.device(device)) is None, case.name
    assert {launch.kernel for launch in launches} >= {f"specialised::{kernel}" for kernel in CASES}


class Calls(TorchDispatchMode):
    """Keeps the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if func.namespace == "fp8lm":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def _layer_calls(flags, ranks):
    """Those of one layer at its real size, on meta tensors, in a micro-batch that is not its step's first."""
    import_core()
    from megatron.fp8lm.model.build import build_model
    from megatron.fp8lm.parallel.topology import pretend
    from megatron.fp8lm.planning.stand_ins import cuda_operators

    small = (
        "--num-layers 1 --pipeline-model-parallel-size 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 511"
    )
    config, device = parse(f"{flags} {small}".split(), ranks), torch.device("meta")
    with pretend(config.parallel, 0, device) as topology, cuda_operators():
        model = build_model(config, config.precision.recipe.for_micro_batches(16), 512, topology, Clock())
        shape = config.model.seq_length // ranks, 2, config.model.hidden_size
        for _ in range(2):
            x, grad = (torch.empty(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
            with Calls() as mode:
                model.chunks[0].decoder.layers[0](x.requires_grad_())[0].backward(grad)
    return mode.calls


def _untouched(meta):
    """A tensor laid out alike, whose pages are never made."""
    storage = torch.empty(meta.untyped_storage().nbytes() // meta.itemsize, dtype=meta.dtype)
    return storage.as_strided(meta.shape, meta.stride(), meta.storage_offset())


@SHIM
@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--preset gpt-7b --opt-level O0", 1),
        ("--preset gpt-7b --opt-level O4", 1),
        ("--preset gpt-7b --opt-level O4 --fp8-recipe guarded", 1),
        ("--preset gpt-125m --opt-level O2 --fp8-recipe tensorwise", 1),
        ("--preset gpt-175b --opt-level O4", 8),
        ("--preset gpt-175b --opt-level O4 --fp8-recipe guarded", 8),
        ("--preset llama2-7b --opt-level O4", 1),
        ("--preset llama3-8b --opt-level O2 --fp8-recipe delayed", 1),
        ("--preset qwen3-8b --opt-level O4", 1),
    ],
)
def test_a_presets_layer_launches_them_and_the_planner_has_counts_for_it(flags, ranks, device):
    memory_bound = {"rotate", "transpose_bytes"}
    repairs = {"produce_any", "add_norm_any", "norm_backward_any"}
    large = [(func, args) for func, args in _layer_calls(flags, ranks) if _is_large(func, args)]
    assert len(large) >= 9
    for func, args in large:
        with builds.watching(builds.shim_module(sanitized=False), run=False) as launches:
            func(*tree_map_only(torch.Tensor, _untouched, args))
        first, *guard = (launch.kernel for launch in launches)
        assert first.startswith(("specialised::", "head_norm")) or first in memory_bound, (func, first)
        assert not guard or (guard[0] == "decide" and guard[1] in repairs and launches[2].blocks <= 264), (func, guard)
        named = {argument.name: value for argument, value in zip(func._schema.arguments, args, strict=False)}
        slots = [issue_slots(func.overloadpacket.__name__, named, specialised=known) for known in (True, False)]
        assert 0 < slots[0] <= slots[1] and (slots[0] == slots[1]) == (first in memory_bound), func


def _is_large(func, args):
    """Not a vector's gradient, nor O0's GEMM into FP32."""
    first = next(value for value in args if isinstance(value, torch.Tensor))
    return first.numel() > 2**17 and func.overloadpacket.__name__ != "add_product"
