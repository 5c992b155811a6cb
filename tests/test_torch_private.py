"""Private PyTorch names stand in one module, and the installed PyTorch has them all."""

import ast
import inspect
import pkgutil
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from fp8 import _torch_private as private

ROOT = Path(__file__).parents[1]
TORCH_ROOTS = {"torch", "dist", "nn", "F", "aten"}
SPELLED_OUT = {name for names in private.SPELLED_OUT.values() for name in names}


def torch_objects():
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(layer.parameters())
    return layer, layer.weight, layer.weight.untyped_storage(), optimizer, torch.ops.aten.add.Tensor


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """What `source` takes from PyTorch's private parts: by import, through a module, on an object or as a string."""
    nodes = list(ast.walk(ast.parse(source)))
    of_objects = {name for each in torch_objects() for name in dir(each) if is_private(name)}
    own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    roots, found = set(TORCH_ROOTS), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.split(".")[0] == "torch":
                roots.add(alias.asname or alias.name)
                found += [path] * any(map(is_private, path.split(".")))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            if text.split(".")[0] in roots or node.attr in of_objects - own:
                found.append(text)
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for name in filter(is_private, filter(str.isidentifier, strings - SPELLED_OUT - own)):
        found += [name] * (name in of_objects or hasattr(torch.ops.aten, name))
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.distributed.checkpoint import filesystem; filesystem._StorageInfo",
        "torch.ops.aten._unsafe_view(x, shape)",
        "weight._version",
        "getattr(module, '_buffers')",
    ],
)
def test_the_search_finds_each_way_to_use_one(source):
    assert private_names(source)


def test_no_other_file_uses_one():
    paths = {*ROOT.glob("fp8/**/*.py"), *ROOT.glob("megatron/fp8lm/**/*.py")} - {Path(private.__file__)}
    found = {str(path.relative_to(ROOT)): names for path in paths if (names := private_names(path.read_text()))}
    assert not found, f"bind these in fp8/_torch_private.py: {found}"


def test_the_installed_pytorch_has_them_all():
    """Those that are bound were found when the module was imported."""
    for getter in (value for value in vars(private).values() if isinstance(value, attrgetter)):
        _, names = getter.__reduce__()
        assert any(all(hasattr(each, name) for name in names) for each in torch_objects()), names
    for path, names in private.SPELLED_OUT.items():
        owner = pkgutil.resolve_name(path)
        for name in names:
            assert hasattr(owner, name) or name in inspect.getsource(owner), f"{path}.{name}"
    assert isinstance(private.fake_store(), torch.distributed.Store)
    assert private.storage_info("file", 3, 4).offset == 3
