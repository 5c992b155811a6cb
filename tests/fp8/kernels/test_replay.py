"""A launch that was checked once and replayed, against the entry point itself."""

from unittest import mock

import pytest
import torch

from fp8 import kernels
from fp8.formats import E4M3, Block
from fp8.kernels import Noise, backends, replay
from fp8.kernels.operands import Operands
from fp8.qtensor import QTensor
from fp8.selftest import harness
from fp8.selftest.cases import CASES

CPU = torch.device("cpu")


@pytest.fixture
def launches(monkeypatch):
    made = []
    backend = backends.Backend("recording", lambda *fields: made.append(fields))
    monkeypatch.setattr(backends, "backend_for", lambda device: backend)
    return made


def tiles(rows=4, columns=256):
    return QTensor.empty(rows, columns, E4M3, Block.TILE, CPU)


@pytest.mark.parametrize("case", [case for case in CASES if "many" not in case.name], ids=lambda case: case.name)
def test_a_second_call_on_other_memory_launches_what_the_checks_would(case, launches):
    first, second = (case.arguments(harness.CaseOperands(130, 256, CPU, kernels.reference.cast)) for _ in range(2))
    case.run(*first)
    launches.clear()
    with mock.patch.object(replay.Replayer, "__call__", lambda self, args: self._entry(*args)):
        case.run(*second)
    checked = launches.copy()
    launches.clear()
    case.run(*second)
    assert launches == checked and checked


def test_operands_are_checked_once_and_every_launch_has_its_own_key(launches):
    with mock.patch.object(Operands, "matrix", autospec=True, side_effect=Operands.matrix) as checks:
        for key in 5, 6, 2**32 + 7:
            kernels.accumulate(tiles(3, 384), QTensor(torch.ones(3, 384)), Noise(key, 9))
    assert checks.call_count == 2  # the two operands of the first call
    assert [fields[-1] for fields in launches] == [(5, 9, 0), (6, 9, 0), (7, 9, 0)]


def test_operands_that_were_one_tensor_can_be_two(launches):
    x, y = torch.ones(5, 7), torch.ones(5, 7)
    kernels.cast(QTensor(x), QTensor(x))
    kernels.cast(QTensor(x), QTensor(y))
    assert [fields[2][0] for fields in launches] == [x.data_ptr(), y.data_ptr()]


def test_what_differs_from_the_recorded_call_is_checked_again(launches):
    x = torch.ones(6, 6)
    kernels.cast(QTensor(x), tiles(6, 6))
    freed = torch.ones(6, 6)
    freed.untyped_storage().resize_(0)
    for source, complaint in (x.t(), "unit stride"), (x.double(), "none of the kernels"), (freed, "no storage"):
        with pytest.raises((ValueError, TypeError), match=complaint):
            kernels.cast(QTensor(source), tiles(6, 6))
    with pytest.raises(ValueError, match="is on cpu"):
        kernels.cast(QTensor(x.to("meta")), tiles(6, 6))
    assert len(launches) == 1


def test_a_launch_whose_key_cannot_be_followed_is_never_replayed(launches):
    def entry(x, noise):
        call = Operands(x, "x")
        call.launch("kernel", call.address(x, "x", 4), noise.key * 3)

    replayer = replay.Replayer(entry, [Noise])
    for key in 1, 2:
        replayer((torch.ones(2, 2), Noise(key)))
    assert [fields[-1] for fields in launches] == [3, 6]


def test_ever_new_shapes_take_bounded_memory(launches, monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDED", 4)
    replayer = replay.Replayer(kernels.cast.__wrapped__, [QTensor])
    for rows in range(1, 12):
        replayer((QTensor(torch.ones(rows, 8)), tiles(rows, 8)))
    assert len(replayer._recorded) <= 4 and [fields[1][1] for fields in launches] == list(range(1, 12))
