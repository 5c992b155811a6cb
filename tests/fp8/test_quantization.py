import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8
from fp8.formats import BF16, E4M3, E5M2, FP32, INT8
from fp8.parameter.main_grad import Accumulator, Clock
from fp8.qtensor import QTensor
from fp8.wire import Wire
from tests.fp8.measures import error, randn, same

BLOCKS = ["1x128", "128x128", "tensor"]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("fmt", "limit"), [("e4m3", 0.03), ("e5m2", 0.06), ("int8", 0.012)])
def test_any_shape_comes_back_from_one_byte_a_value(device, block, fmt, limit):
    for x in (randn(1000), randn(3, 70, 129), randn(200, 130).t(), randn(2, 999).double()):
        q = fp8.quantize(x.to(device), fmt, block)
        assert q.data.element_size() == 1 and q.data.numel() == x.numel()
        assert error(q.dequantize().cpu(), x) < limit
    assert fp8.quantize(torch.tensor(3.0, device=device), fmt, block).dequantize().item() == pytest.approx(3)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
def test_zeros_and_extremes_give_finite_bytes_and_scales(device, block, fmt):
    zero_row = randn(3, 130).index_fill(0, torch.tensor(1), 0)
    for x in (torch.zeros(3, 130), zero_row, torch.full((2, 5), 1e-40), torch.full((2, 5), -1e38), torch.zeros(0, 4)):
        q = fp8.quantize(x.to(device), fmt, block)
        assert q.data.float().isfinite().all() and q.scale.isfinite().all() and (q.scale > 0).all()
        values = q.dequantize().cpu()
        assert not values[x == 0].any()
        assert (values.double() - x).norm() <= 0.13 * x.double().norm() + 1e-39


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_saturation_never_hides_a_fault(device, block, fault):
    x = torch.ones(2, 300, device=device)
    x[1, 200] = fault
    assert fp8.quantize(x, "e4m3", block).dequantize()[1, 200].isnan()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="e3m4"):
        fp8.quantize(torch.ones(2), "e3m4")
    with pytest.raises(ValueError, match="64x64"):
        fp8.quantize(torch.ones(2), "e4m3", "64x64")
    with pytest.raises(TypeError, match="int64"):
        fp8.quantize(torch.arange(2))


@pytest.mark.parametrize("fmt", [E4M3, E5M2, INT8, BF16, FP32], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("columns", [1, 131, 513])
def test_any_run_of_a_wires_rows_decodes_alone(fmt, columns):
    x = randn(6, columns)
    wire = Wire.encode(QTensor(x), fmt)
    assert same(wire.like(wire.buffer[2:5].clone()).matrix().dequantize(), fp8.quantize(x, fmt).dequantize()[2:5])


def test_small_addends_survive_beside_a_large_value():
    total = Accumulator(Wire.empty(64, 128, E4M3, torch.device("cpu")), Clock(), ("weight",))
    total.add(torch.ones(64, 128).index_fill(1, torch.tensor(0), 4))
    for _ in range(64):
        total.add(torch.full((64, 128), 1 / 64).index_fill(1, torch.tensor(0), 0))
    values = total.whole().dequantize()
    assert (values[:, 0] == 4).all()
    assert values[:, 1:].mean() == pytest.approx(2, rel=0.02)


IMPORT = """
import os, sys, torch, torch.distributed
owners = (torch, torch.Tensor, torch.nn.Parameter, torch.nn.Module, torch.nn.Linear, torch.nn.functional,
          torch.nn.utils, torch.optim, torch.optim.AdamW, torch.distributed)
def state():
    settings = dict(os.environ), torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()
    return settings, [{k: id(v) for k, v in vars(o).items() if not isinstance(v, type(sys))} for o in owners]
before = state()
import fp8
assert state() == before
assert not [name for name in sys.modules if name.split(".")[0] in ("megatron", "transformers")]
"""


def test_importing_changes_nothing_and_needs_no_megatron():
    subprocess.run([sys.executable, "-c", IMPORT], cwd=Path(fp8.__file__).parents[1], check=True)
