import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

from megatron.fp8lm.mcore_compat import building_model


def test_building_the_model_hides_transformer_engines_variables_and_writes_no_other(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    before = dict(os.environ)
    with mock.patch("os.putenv", wraps=os.putenv) as put, mock.patch("os.unsetenv", wraps=os.unsetenv) as unset:
        with building_model():
            assert "NVTE_FUSED_ATTN" not in os.environ
            os.environ["NVTE_FLASH_ATTN"] = "1"
        written = {call.args[0] for call in put.call_args_list + unset.call_args_list}
    assert dict(os.environ) == before
    assert written and all(name.startswith(b"NVTE_") for name in written)


def test_the_images_build_fails_if_megatron_core_cannot_be_imported():
    root = Path(__file__).parents[2]
    (check,) = re.findall(r"python -I -c ('.*import_core.*')", (root / "Dockerfile").read_text())
    broken = f"import sys; sys.modules['megatron.core'] = None; {shlex.split(check)[0]}"
    done = subprocess.run([sys.executable, "-c", broken], cwd=root, capture_output=True, text=True, timeout=120)
    assert "ModuleNotFoundError" in done.stderr and "in import_core" in done.stderr
