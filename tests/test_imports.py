"""Imports point one way. Those under TYPE_CHECKING and inside functions count too."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The library from the bottom up. A module or a package imports only from the lines above its own.
LAYERS = (
    "_moved _torch_private",
    "gpus recipe",
    "formats hardware",
    "qtensor",
    "kernels probes",
    "quantization wire",
    "parameter",
    "distributed",
    "fp4",
    "linear",
    "experts optimizer",
    "selftest",
    "conversion",
    "accelerate",
    "hugging_face",
)
# The imports that public names need: `QTensor.dequantize`, `fp8.quantize` to "e2m1", and `dequantize` of its result.
UPWARD = {
    ("fp8.qtensor", "fp8.kernels"),
    ("fp8.quantization", "fp8.fp4.packing"),
    ("fp8.quantization", "fp8.fp4.packed"),
    ("fp8.fp4.packed", "fp8.fp4.kernels"),
}


@functools.cache
def imports():
    """For each module of the library and the trainer, those of them that it imports."""
    paths = [*ROOT.glob("fp8/**/*.py"), *ROOT.glob("megatron/fp8lm/**/*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {module: set() for module in modules}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in modules else node.module for name in names}
        graph[module] &= modules.keys()
    return graph


def downward(package):
    inside = {module: others for module, others in imports().items() if f"{module}.".startswith(f"{package}.")}
    return {module: {other for other in others if (module, other) not in UPWARD} for module, others in inside.items()}


@pytest.mark.parametrize("package", ["fp8", "megatron.fp8lm"])
def test_there_is_no_cycle(package):
    graphlib.TopologicalSorter(downward(package)).prepare()


def test_each_exception_is_still_needed():
    assert all(other in imports()[module] for module, other in UPWARD)


def test_the_library_imports_only_from_lower_layers_and_nothing_of_the_trainer():
    height = {f"fp8.{name}": index for index, line in enumerate(LAYERS) for name in line.split()}
    height["fp8"] = len(LAYERS)
    wrong = []
    for module, others in downward("fp8").items():
        for other in others:
            here, there = (".".join(name.split(".")[:2]) for name in (module, other))
            if here != there and not height.get(there, len(LAYERS)) < height[here]:
                wrong.append(f"{module} imports {other}")
    assert not wrong
