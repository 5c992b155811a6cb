"""A program that was written against commit d790477 still finds every name, and can call it as it did."""

import functools
import importlib
import inspect
import json
from pathlib import Path

from megatron.fp8lm.mcore_compat import import_core

RELEASED = json.loads((Path(__file__).with_name("d790477") / "interface.json").read_text())


def _fault(module, name, parameters):
    *owners, last = name.split(".")
    owner = functools.reduce(getattr, owners, module)
    if not hasattr(owner, last) and last not in getattr(owner, "__annotations__", {}):
        return "is gone"
    target = getattr(owner, last, None)
    if not parameters or not callable(target):
        return None
    if inspect.ismethod(target):
        parameters = parameters[1:]
    signature = inspect.signature(target)
    if inspect.isclass(target):  # a record's inherited fields come first, and are listed with its base
        inherited = {name for base in target.__bases__ for name in getattr(base, "__dataclass_fields__", ())}
        own = [value for key, value in signature.parameters.items() if key not in inherited]
        signature, parameters = (
            signature.replace(parameters=own),
            [p for p in parameters if p.rstrip("=") not in inherited],
        )
    by_place = [name.rstrip("=") for name in parameters if name[0] != "*"]
    if any(parameter.kind is parameter.KEYWORD_ONLY for parameter in signature.parameters.values()):
        by_place = [] if getattr(getattr(target, "__dataclass_params__", None), "kw_only", False) else by_place
    try:
        signature.bind(**{name.lstrip("*"): 0 for name in parameters if name[-1] != "="})
        signature.bind(**{name.strip("*="): 0 for name in parameters})
    except TypeError as error:
        return str(error)
    return None if list(signature.parameters)[: len(by_place)] == by_place else "has its parameters in another order"


def test_every_released_name_is_there_and_takes_its_arguments():
    import_core()
    faults = {}
    for module, names in RELEASED.items():
        for name, parameters in names.items():
            try:
                faults[f"{module}.{name}"] = _fault(importlib.import_module(module), name, parameters.split())
            except (AttributeError, ImportError) as error:
                faults[f"{module}.{name}"] = str(error)
    broken = "\n".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
    assert not broken, broken
