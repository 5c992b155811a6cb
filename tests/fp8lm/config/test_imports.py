"""The config package is the bottom of the trainer, so a mistake in the flags is answered before torch is loaded."""

import ast
import subprocess
import sys
from pathlib import Path

from tests.fp8lm.command_lines import SMALLEST

ROOT = Path(__file__).parents[3]


def test_config_imports_nothing_above_it():
    imported = set()
    for path in (ROOT / "megatron/fp8lm/config").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
            imported |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
    foreign = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    below = {"fp8._moved", "fp8.recipe", "megatron.fp8lm.errors"}
    assert {name for name in foreign if not name.startswith("megatron.fp8lm.config")} <= below


def test_parsing_loads_no_torch():
    code = "import sys; from megatron.fp8lm.config import parse; parse(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *SMALLEST.split()], cwd=ROOT, check=True)
