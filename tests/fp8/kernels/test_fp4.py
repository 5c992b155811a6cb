import pytest
import torch

from benchmarks.fp4.values import SLOPES, rounding_mismatches, slopes
from fp8.fp4 import kernels
from fp8.qtensor import QTensor
from tests.fp8.kernels import fp4_cases


def test_each_backend_equals_the_reference(device):
    fp4_cases.check_all(device)


def test_every_bf16_value_rounds_as_in_ml_dtypes(device):
    assert rounding_mismatches(device) == (0, 65536 - 254)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_estimator_has_its_check_values(device, sign):
    weights, expected = zip(*SLOPES, strict=True)
    assert slopes([sign * weight for weight in weights], device) == pytest.approx(expected, abs=1e-4)


def test_a_buffer_that_is_too_short_or_misaligned_is_refused():
    source, buffer = QTensor(torch.zeros(2, 64)), torch.zeros(2, 64, dtype=torch.uint8)
    with pytest.raises(ValueError, match="cannot hold packed rows of 64"):
        kernels.fp4_pack(source, buffer[:, :32], False, None, None, None)
    with pytest.raises(ValueError, match="multiples of 16 bytes"):
        kernels.fp4_pack(source, buffer[:, 4:], False, None, None, None)
