"""The table of moved names serves old programs, and the project itself needs none of it."""

import ast
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import fp8
from fp8._moved import MODULES, NAMES

ROOT = Path(__file__).parents[2]


def test_every_entry_leads_somewhere():
    for module in MODULES.values():
        path = ROOT.joinpath(*module.split("."))
        assert path.with_suffix(".py").is_file() or (path / "__init__.py").is_file(), module
    for old, new in NAMES.items():
        module, _, name = old.rpartition(".")
        assert getattr(importlib.import_module(module), name) is pkgutil.resolve_name(new), old


def test_an_old_path_works_in_every_form_of_import():
    names = {}
    exec("from fp8.slot import *; from fp8.kernels import tables; from fp8.linear import linear", names)
    assert names["Slot"] is fp8.slot.Slot is pkgutil.resolve_name("fp8.parameter.state:ParameterState")
    assert names["tables"].Table is fp8.kernels.Table
    assert names["linear"] is pkgutil.resolve_name("fp8.linear.function:linear")
    with pytest.raises(ImportError, match="no_such_name"):
        exec("from fp8.slot import no_such_name")


def test_patching_an_old_name_changes_what_runs():
    gemms = importlib.import_module("fp8.linear.gemms")
    before = gemms.product_for
    with mock.patch("fp8.products.product_for") as patched:
        assert gemms.product_for is patched
    assert gemms.product_for is before


def test_a_benchmark_runs_under_its_old_name():
    done = subprocess.run([sys.executable, "-m", "benchmarks.replicas", "--help"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0 and b"--output" in done.stdout, done.stderr


def test_the_project_imports_nothing_by_an_old_name():
    stale = []
    for folder in "fp8", "megatron", "benchmarks", "examples", "tools":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                    full = f"{node.module}.{alias.name}"
                    submodule = ROOT.joinpath(*full.split(".")).with_suffix(".py").is_file()
                    if not submodule and (node.module in MODULES or full in MODULES or full in NAMES):
                        stale.append(f"{path.relative_to(ROOT)}: {full}")
    assert not stale
