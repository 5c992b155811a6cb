import contextlib
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8 import kernels
from fp8.formats import E4M3, FP16, Block
from fp8.kernels import AdamStep, Noise, backends
from fp8.qtensor import QTensor

STEP = AdamStep(1e-3, 0.9, 0.95, 1e-8, 0.0)


def plain(rows=4, columns=200, device="cpu"):
    return QTensor(torch.ones(rows, columns, device=device))


def scaled(rows=4, columns=200, block=Block.TILE, device="cpu", fmt=E4M3):
    return QTensor.empty(rows, columns, fmt, block, torch.device(device))


def adamw(**changes):
    state = {"weight": scaled(block=Block.SQUARE), "master": None, "grad": plain(), "exp_avg": plain()}
    rest = {"exp_avg_sq": plain(), "step": STEP, "factors": torch.ones(4), "noise": Noise(0)}
    kernels.adamw(**{**state, **rest, **changes})


def freed():
    matrix = plain()
    matrix.data.untyped_storage().resize_(0)
    return matrix


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(func)


MISTAKES = {
    "must have 2 dimensions": lambda: kernels.cast(QTensor(torch.ones(4)), scaled()),
    r"target must have shape \(4, 200\)": lambda: kernels.cast(plain(), scaled(4, 199)),
    r"transposed must have shape \(200, 4\)": lambda: kernels.cast(plain(), None, scaled()),
    "unit stride": lambda: kernels.cast(QTensor(torch.ones(200, 4).t()), scaled()),
    "rows must not overlap": lambda: kernels.cast(plain(), QTensor(torch.ones(200).expand(4, 200))),
    "none of the kernels' formats": lambda: kernels.cast(QTensor(torch.ones(4, 200).double()), scaled()),
    "must be float32": lambda: kernels.cast(plain(), QTensor(scaled().data, torch.ones(4, 2).half())),
    r"must have shape \(4, 2\)": lambda: kernels.cast(plain(), QTensor(scaled().data, torch.ones(4, 1))),
    "must have one scale": lambda: kernels.cast(QTensor(scaled().data, torch.ones(2), Block.TENSOR), plain()),
    "so must not overlap": lambda: kernels.cast(plain(), QTensor(scaled().data, torch.ones(2).expand(4, 2))),
    "without scales": lambda: kernels.cast(plain(), QTensor(scaled().data)),
    "never written with scales": lambda: kernels.cast(plain(), QTensor(plain().data, torch.ones(4, 2))),
    "target is on meta": lambda: kernels.cast(plain(), scaled(device="meta")),
    "has no storage": lambda: kernels.cast(freed(), scaled()),
    "is a Wrapper": lambda: kernels.cast(QTensor(torch.Tensor._make_wrapper_subclass(Wrapper, (4, 200))), scaled()),
    "amax must be 1 adjacent float32": lambda: kernels.amax(plain(), torch.zeros(0)),
    "one-byte elements": lambda: kernels.transpose(plain().data, plain(200, 4).data),
    r"target must have shape \(200, 4\)": lambda: kernels.transpose(scaled().data, scaled().data),
    "target cannot be in 128x128": lambda: kernels.accumulate(scaled(block=Block.SQUARE), plain(), None),
    "addend must have shape": lambda: kernels.accumulate(plain(), plain(1), None),
    "no parts": lambda: kernels.reduce(QTensor(torch.ones(0, 4, 200)), plain(), 1),
    "there are 3 parts": lambda: kernels.reduce(
        QTensor(scaled(12).data.view(3, 4, 200), torch.ones(2, 4, 2)), plain(), 1
    ),
    "out must be 4 separate float32": lambda: kernels.row_squares(plain(), torch.zeros(3)),
    "factors must be 4": lambda: adamw(factors=torch.ones(3)),
    "exp_avg_sq must have shape": lambda: adamw(exp_avg_sq=plain(5)),
    "needs an e4m3 or int8": lambda: adamw(weight=plain(), master=QTensor(torch.zeros(4, 200, dtype=torch.int8))),
    "master must be plain or in 1x128 blocks": lambda: adamw(master=scaled(block=Block.TENSOR, fmt=FP16)),
    "new_scale belongs": lambda: adamw(new_scale=torch.ones(1, 1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_operand_is_refused_by_name_before_any_backend_is_reached(message, monkeypatch):
    monkeypatch.delattr(backends, "backend_for")
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("kind", ["no rows", "no columns", "meta", "fake"])
def test_operands_without_values_are_checked_and_reach_no_backend(kind, monkeypatch):
    monkeypatch.delattr(backends, "backend_for")
    rows, columns, device = 4 * (kind != "no rows"), 200 * (kind != "no columns"), "meta" if kind == "meta" else "cpu"
    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        x, tiles = plain(rows, columns, device), scaled(rows, columns, device=device)
        flipped, sums = scaled(columns, rows, device=device), torch.ones(rows, device=device)
        kernels.cast(x, tiles, flipped, torch.zeros(1, device=device))
        kernels.transpose(tiles.data, flipped.data)
        kernels.accumulate(tiles, x, Noise(0))
        kernels.reduce(QTensor(tiles.data[None], tiles.scale[None]), x, 1.0)
        kernels.row_squares(tiles, sums)
        kernels.adamw(x, None, tiles, x, x, STEP, torch.ones(4, device=device), Noise(0))
        with pytest.raises(ValueError, match="must have shape"):
            kernels.cast(x, flipped)
    if kind == "no columns":
        assert sums.tolist() == [0] * 4


@pytest.fixture
def native(monkeypatch):
    """Stands something in for the native module, in a process that has not chosen its backends yet."""
    monkeypatch.setattr(backends, "backend_for", backends.backend_for.__wrapped__)
    return lambda module: monkeypatch.setitem(sys.modules, backends.NATIVE, module)


def test_without_the_module_the_reference_serves_and_says_why(native):
    native(None)
    assert kernels.describe("cpu").startswith("PyTorch reference (no native kernels were built: they need a C++")
    target = scaled()
    kernels.cast(plain(), target)
    assert torch.equal(target.dequantize(), plain().data)


def test_a_module_that_does_not_load_is_reported(native, monkeypatch):
    def refuse(name):
        raise ImportError("GLIBCXX_3.4.30 not found")

    monkeypatch.setattr(backends, "importlib", SimpleNamespace(import_module=refuse))
    assert kernels.describe("cpu") == "PyTorch reference (the native kernels do not load: GLIBCXX_3.4.30 not found)"


def test_what_the_module_lacks_is_reported_for_each_device(native, monkeypatch):
    native(SimpleNamespace(cpu_obstacle=lambda: "this CPU lacks AVX2", cuda_obstacle=lambda: "no nvcc"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert kernels.describe("cpu") == "PyTorch reference (this CPU lacks AVX2)"
    assert kernels.describe("cuda") == "PyTorch reference (no nvcc)"


def test_the_cpu_is_served_natively(avx2):
    assert kernels.describe("cpu").startswith("native AVX2")


def test_a_launch_that_fails_raises(avx2):
    module = importlib.import_module(backends.NATIVE)
    if not hasattr(module, "cuda") or module.cuda_obstacle() is None:
        pytest.skip("needs the CUDA kernels on a machine that cannot run them")
    x, out = torch.zeros(128), torch.zeros(1)
    with pytest.raises(RuntimeError, match="cannot launch the cast kernel: "):
        module.cuda.cast(0, (x.data_ptr(), 1, 128, 512, 0, 0, 0, 0, 0), (), (), out.data_ptr())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_kernels_run_on_the_current_stream_of_their_operands_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    x, out, stream = torch.zeros(4, 200, device=device), torch.zeros(1, device=device), torch.cuda.Stream(device)
    kernels.amax(QTensor(x), out)  # loading the kernel would wait for the device
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.fill_(3)
        with torch.cuda.device(0):
            kernels.amax(QTensor(x), out)
    torch.cuda.synchronize(device)
    assert out.item() == 3
