import json
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.communication import nccl_check
from tests import workers


def test_two_ranks_pass_over_gloo(tmp_path):
    workers.run(2, nccl_check.check, "gloo", tmp_path / "report.json", ("O4",), join=False)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [finding for finding in report["findings"] if finding["met"] is False] == []
    assert report["finished"] and report["passed"]
    assert len(report["findings"]) == 9 + 2 * len(nccl_check.LAYOUTS)


def _with_one_rank_losing_its_sums(output):
    real = nccl_check.wire.all_reduce

    def lossy(tensor):
        real(tensor)
        tensor[:1] += torch.distributed.get_rank()

    with mock.patch.object(nccl_check.wire, "all_reduce", lossy):
        return nccl_check.check("gloo", output, ())


def test_one_wrong_value_on_one_rank_fails_it_and_the_rest_still_runs(tmp_path):
    report = workers.run(2, _with_one_rank_losing_its_sums, tmp_path / "report.json", join=False)[0]
    failed = [finding["what"] for finding in report["findings"] if finding["met"] is False]
    assert failed == ["all_reduce: values that differ from rank 0's"]
    assert report["finished"] and not report["passed"]


def _most_parts_held():
    real, parts, held = nccl_check._values, [], []

    def values(*args):
        parts.append(StorageWeakRef((part := real(*args)).untyped_storage()))
        held.append(sum(not storage.expired() for storage in parts))
        return part

    with mock.patch.object(nccl_check, "_values", values):
        assert all(figure <= limit for _, figure, limit in nccl_check.collectives(torch.device("cpu"), 1024))
    return max(held)


def test_the_expected_sums_do_not_hold_every_ranks_part_at_once():
    assert workers.run(4, _most_parts_held) == [3] * 4
