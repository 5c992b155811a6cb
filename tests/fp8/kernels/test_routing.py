import pytest
import torch

from fp8.formats import E4M3, Block
from fp8.kernels import routing
from fp8.qtensor import QTensor
from fp8.quantization import quantize
from tests.fp8.kernels import routing_cases
from tests.fp8.measures import randn


def test_each_backend_equals_the_reference(device):
    routing_cases.check_all(device)


def test_the_transform_is_sylvesters_matrix(device):
    matrix = torch.ones(1, 1)
    while len(matrix) < 128:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    result = torch.empty(256, 256, device=device)
    routing.combine(QTensor(torch.eye(256, device=device)), None, None, QTensor(result), 128)
    assert torch.equal(result.cpu(), torch.block_diag(matrix, matrix))


def test_a_source_without_rows_gives_zeros():
    source, rows = QTensor.empty(0, 40, E4M3, Block.TILE, torch.device("cpu")), torch.zeros(3, dtype=torch.int32)
    permuted, combined = quantize(randn(3, 40)), QTensor(randn(3, 40))
    routing.permute(source, rows, permuted)
    routing.combine(source, rows[:, None], None, combined)
    assert not permuted.dequantize().any() and not combined.data.any()


def test_operands_that_a_kernel_would_misread_are_refused():
    plain, rows = QTensor(randn(3, 40)), torch.zeros(3, dtype=torch.int32)
    with pytest.raises(ValueError, match="adjacent int32"):
        routing.permute(plain, rows.long(), plain)
    with pytest.raises(ValueError, match="one format"):
        routing.permute(quantize(plain), rows, plain)
    with pytest.raises(ValueError, match="1x128 blocks"):
        routing.combine(quantize(plain, E4M3, "128x128"), None, None, plain)
    with pytest.raises(ValueError, match="divides 40"):
        routing.combine(plain, None, None, plain, 16)
    with pytest.raises(ValueError, match="weights must have shape"):
        routing.combine(plain, rows[:, None], torch.ones(3, 2), plain)
