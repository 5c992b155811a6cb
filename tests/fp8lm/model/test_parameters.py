from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.fp8lm.model import parameters
from megatron.fp8lm.model.parameters import Declared, Partition, hashed_normal

CPU = torch.device("cpu")


def test_hashed_values_follow_splitmix64():
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # its first three from seed 0
    chances = torch.tensor([((bits >> 40 ^ 1 << 23) + 0.5) / (1 << 24) for bits in outputs], dtype=torch.float64)
    torch.testing.assert_close(hashed_normal(0, torch.arange(3)), torch.special.ndtri(chances).float())


def test_hashed_values_are_normal_and_independent_across_keys_rows_and_columns():
    first, second = (hashed_normal(key, torch.arange(1 << 18).view(512, 512) + (1 << 33)) for key in (7, 8))
    levels = torch.tensor([0.001, 0.1, 0.5, 0.9, 0.999])
    torch.testing.assert_close(first.quantile(levels), torch.special.ndtri(levels), rtol=0.02, atol=0.01)
    assert all(abs((first * other).mean()) < 0.01 for other in (second, first.roll(1, 0), first.roll(1, 1)))


@pytest.mark.parametrize("division", [{"axis": 0, "parts": 2}, {"axis": 0, "padded": 384}, {"axis": 1}])
def test_a_gpus_pieces_are_those_of_one_matrix(monkeypatch, division):
    monkeypatch.setattr(parameters, "_draw_by_stripe", parameters._draw_by_position)
    whole = Declared(Partition((300, 24)), std=0.02).initial_values("w", 1, CPU)
    assert whole.std() == pytest.approx(0.02, rel=0.05)
    monkeypatch.setattr(parameters, "_HASHED_AT_ONCE", 1000)
    for rank in range(2):
        partition = replace(Partition(whole.shape, rank=rank, ranks=2), **division)
        piece, axis = Declared(partition, std=0.02).initial_values("w", 1, CPU), partition.axis
        for local, start, length in partition.spans():
            assert torch.equal(piece.narrow(axis, local, length), whole.narrow(axis, start, length))


def test_a_gpu_draws_nothing_from_pytorchs_generators():
    used = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used.append(function)
            return function(*args, **kwargs or {})

    with Noting():
        Declared(Partition((300, 24)), std=0.02).initial_values("w", 1, torch.device("meta"))
    assert used and not any(torch.Tag.nondeterministic_seeded in function.tags for function in used)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_hashes_as_the_cpu_does():
    positions = torch.arange(1 << 20) * 4099
    torch.testing.assert_close(hashed_normal(5, positions.cuda()).cpu(), hashed_normal(5, positions), rtol=1e-4, atol=0)
