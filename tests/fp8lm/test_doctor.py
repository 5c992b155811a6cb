import json
import sys
from types import SimpleNamespace

import pytest
import torch

from fp8 import hardware, kernels, selftest
from fp8.kernels import backends
from megatron.fp8lm import doctor, mcore_compat
from megatron.fp8lm.errors import UserError


@pytest.fixture(autouse=True)
def without_the_slow_import(monkeypatch):
    monkeypatch.setattr(mcore_compat, "import_core", lambda: None)


def test_a_sound_machine_is_reported_as_json(capsys):
    doctor.main(["--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["software"]["torch"] == torch.__version__ and report["software"]["megatron-core"]
    cpu = report["devices"][0]
    assert cpu["kernels"] == kernels.describe("cpu") and "emulated" in cpu["products"]
    assert {"blockwise forward GEMM", "tensorwise weight gradient from e5m2", "adamw at O4"} < set(cpu["self_test"])
    assert set(cpu["self_test"].values()) == {"passed"} and report["problems"] == []


def test_a_broken_kernel_and_a_wrong_release_fail_it(monkeypatch, capsys):
    monkeypatch.setattr(backends, "backend_for", lambda device: backends.Backend("native", lambda *fields: None))
    monkeypatch.setattr(selftest, "CASES", selftest.CASES[:1])
    monkeypatch.setattr(mcore_compat, "import_core", lambda: mcore_compat.check_release("0.9.0"))
    with pytest.raises(SystemExit, match="1"):
        doctor.main([])
    out = capsys.readouterr().out
    assert "problem: megatron-core 0.9.0 is not supported" in out and "problem: cpu: cast bf16 to e4m3 tiles" in out


def test_gpus_are_described_and_one_without_kernels_is_a_problem(monkeypatch):
    cards = [("NVIDIA H100 80GB HBM3", 9), ("NVIDIA A100-SXM4-80GB", 8), ("NVIDIA Unheard-of", 12)]
    found = [SimpleNamespace(name=name, major=major, minor=0, total_memory=80 << 30) for name, major in cards]
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "get_device_properties": lambda device: found[device.index],
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(hardware.torch.version, "cuda", "13.0")
    monkeypatch.setattr(doctor, "software", dict)
    monkeypatch.setattr(selftest, "run", lambda recipes, device: [selftest.Result("cast", None)])
    monkeypatch.setattr(selftest, "run_experts", lambda recipes, device: [])
    monkeypatch.setattr(kernels, "describe", lambda d: "PyTorch reference (no nvcc)" if d.index == 2 else "native")
    report = doctor.diagnose()
    h100, a100, unknown = report["devices"][1:]
    assert (h100["products"], h100["scaling"], h100["notes"]) == ("FP8 tensor cores", "blockwise", [])
    assert "storage and traffic stay FP8" in a100["notes"][0] and unknown["scaling"] == "mxfp8"
    assert doctor.render(report).count("(quoted)") == 2
    assert len(report["problems"]) == 1 and "cuda:2" in report["problems"][0] and "no nvcc" in report["problems"][0]


def test_the_megatron_core_that_is_reported_and_checked_is_the_one_that_would_be_imported(tmp_path, monkeypatch):
    (tmp_path / "core").mkdir()
    (tmp_path / "core/__init__.py").touch()
    (tmp_path / "core/package_info.py").write_text("MAJOR = 0\nMINOR = 9\nPATCH = 0\nPRE_RELEASE = 'rc1'\n")
    monkeypatch.undo()
    monkeypatch.delitem(sys.modules, "megatron.core", raising=False)
    monkeypatch.setattr(sys.modules["megatron"], "__path__", [str(tmp_path)])
    assert doctor.software()["megatron-core"] == "0.9.0rc1"
    with pytest.raises(UserError, match=r"0\.9\.0rc1 is not supported"):
        mcore_compat.import_core()
