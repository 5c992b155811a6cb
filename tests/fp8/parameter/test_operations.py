"""Every operation that PyTorch lists for tensors, modules and optimizers: its own result, or an error and no change.

Each is tried with several argument lists, and compared with an unconverted twin wherever that accepts them.
"""

import copy
import functools
import inspect
import types

import pytest
import torch
from torch import nn

import fp8
from tests.fp8.measures import randn, same
from tests.fp8.models import build

pytestmark = pytest.mark.filterwarnings("ignore")

BLOCK_SIZE = 6
START = fp8.quantize(
    torch.rand(BLOCK_SIZE, BLOCK_SIZE, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
).dequantize()
OTHER, INDEX = randn(BLOCK_SIZE, BLOCK_SIZE).abs() + 0.5, torch.tensor([4, 1])
SQUARE_INDEX = torch.arange(BLOCK_SIZE).flip(0).expand(BLOCK_SIZE, BLOCK_SIZE)
TENSOR_ARGUMENTS = [
    (),
    (OTHER,),
    (1,),
    (0.5,),
    (OTHER, OTHER),
    (OTHER, 0.25),
    (OTHER > 1, 0.5),
    (OTHER > 1, OTHER),
    (0, INDEX),
    (0, INDEX, 0.5),
    (0, INDEX, OTHER[:2]),
    (0, SQUARE_INDEX),
    (0, SQUARE_INDEX, OTHER),
    (0, SQUARE_INDEX, OTHER, "sum"),
    (0, INDEX, OTHER[:2], "amax"),
    ((INDEX,), OTHER[:2]),
    (INDEX, OTHER[0, :2]),
    (1, 0),
    (0, 1, 2),
    (2, 0, 1.0),
    (0.25, 0.75),
    ((4, 9),),
    ((2, 2), (1, 2)),
    (lambda value, *others: value + 1,),
    (OTHER, lambda value, other: value + other),
    (torch.float64,),
    (OTHER[0],),
    (OTHER[0], OTHER[1]),
    (OTHER[None], OTHER[None]),
    (OTHER > 1,),
    (INDEX,),
    (OTHER[0], 0, 1),
    ((BLOCK_SIZE, BLOCK_SIZE),),
    ((2, 4),),
]
# Their results are addresses, names, objects without values, or uninitialised memory. They must still not crash.
INCOMPARABLE = {
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "storage_type", "is_set_to", "type", "is_shared"),
    *("new", "new_empty", "new_empty_strided", "__repr__", "__str__", "__format__", "__hash__", "__sizeof__"),
    *("__dir__", "__reduce__", "__reduce_ex__", "__getstate__", "__dict__", "__doc__", "__module__"),
    *("__annotations__", "__weakref__"),
}
OBJECT_PLUMBING = {"__class__", "__init__", "__new__", "__setstate__", "__init_subclass__", "__subclasshook__"}


def operations(kind):
    names = [name for name in dir(kind) if not name.startswith("_") or name.endswith("__")]
    return [name for name in names if name not in OBJECT_PLUMBING and not name.startswith("__torch_")]


def attempt(function, *args):
    """Whether it succeeded, and its result. The arguments are fresh, and random numbers always the same."""
    torch.default_generator.manual_seed(0)
    try:
        result = function(*(arg.clone() if type(arg) is torch.Tensor else arg for arg in args))
        return True, list(result) if isinstance(result, types.GeneratorType | map) else result
    except Exception as error:
        return False, error


def close(actual, expected, tolerance):
    if isinstance(expected, torch.Tensor):
        if not isinstance(actual, torch.Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if expected.is_meta or expected.is_mkldnn or expected.is_quantized:
            return True
        if expected.dtype == torch.float32 and expected.layout == torch.strided and torch.equal(actual, expected):
            return True
        a, b = (each.detach().clone().to_dense().to(torch.complex128) for each in (actual, expected))
        finite = b.isfinite()
        if not finite.all():  # a block that holds one such value decodes to NaN
            return not a[~finite].isfinite().any()
        return bool((a - b).norm() <= tolerance * b.norm())
    if isinstance(expected, dict):
        return list(actual) == list(expected) and close(list(actual.values()), list(expected.values()), tolerance)
    if isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(close(*p, tolerance) for p in zip(actual, expected, strict=True))
    if isinstance(expected, int | float | str | torch.dtype | torch.device | types.NoneType):
        return actual == expected
    return True  # a module, a handle or some other object


def call(name):
    def run(target, *args):
        member = getattr(target, name)
        return member(*args) if inspect.isroutine(member) else member

    return run


def stored_tensor(kind):
    layer = nn.Linear(BLOCK_SIZE, BLOCK_SIZE, bias=False)
    layer.weight.data = START.clone()
    layer, optimizer = build("O2", layer)
    layer.weight.grad = START.clone()
    optimizer.slots[0].take_gradient()
    layer.weight.keep_alive = optimizer
    return {"weight": layer.weight, "gradient": layer.weight.grad, "copy": copy.deepcopy(layer).weight}.get(kind, layer)


def for_each(name):
    return lambda *args: getattr(torch, name)(*([arg] if isinstance(arg, torch.Tensor) else arg for arg in args))


@functools.cache
def tensor_cases():
    """For each operation, up to two argument lists that a plain tensor takes, its result and the tensor afterwards."""
    functions = {name: call(name) for name in operations(torch.Tensor)}
    functions |= {name: for_each(name) for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_")}
    functions |= {f"init.{name}": getattr(nn.init, name) for name in nn.init.__all__ if name.endswith("_")}
    del functions["init.trunc_normal_"]  # it draws again where it reads a value out of range, so rounding redirects it
    cases = []
    for name, function in functions.items():
        wanted = 2 if name.endswith("_") and not inspect.isdatadescriptor(getattr(torch.Tensor, name, None)) else 1
        for args in TENSOR_ARGUMENTS:
            twin = START.clone()
            fine, expected = attempt(functools.partial(function, twin), *args)
            cases += [(name, function, args, expected, twin)] * fine
            if not (wanted := wanted - fine):
                break
    return cases


@pytest.mark.parametrize("kind", ["weight", "gradient", "copy", "view", "state dict entry"])
@torch.no_grad()
def test_tensor_operations(kind):
    held = stored_tensor(kind)

    def fresh():
        whole = held.weight if isinstance(held, nn.Module) else held
        if not same(whole, START):
            whole.mul_(0).copy_(START)
        return (
            held.state_dict()["weight"]
            if kind == "state dict entry"
            else whole.data[:]
            if kind == "view"
            else whole.data
        )

    faults, worked = [], set()
    for name, function, args, expected, twin in tensor_cases():
        tensor = fresh()
        done, result = attempt(functools.partial(function, tensor), *args)
        if done:
            worked.add(name)
            right = close(tensor, twin, 0.07) and (name in INCOMPARABLE or close(result, expected, 0.07))
        else:
            right = same(tensor, START)
        faults += [] if right else [f"{name} with {len(args)} arguments gave {result!r}"]
    assert not faults, "\n".join(faults)
    assert len(worked) > 500 and {"lerp_", "clamp_", "__setitem__", "_foreach_lerp_", "init.orthogonal_"} <= worked


@pytest.mark.parametrize("kind", ["weight", "gradient"])
def test_the_memory_that_a_stored_tensor_lacks_cannot_be_reached(kind):
    tensor = stored_tensor(kind).detach()
    reads = [
        lambda: tensor.untyped_storage().tolist(),
        lambda: tensor.untyped_storage().clone().tolist(),
        lambda: tensor.untyped_storage().share_memory_().tolist(),
        lambda: tensor.untyped_storage().fill_(0).tolist(),
        lambda: tensor.storage().tolist(),
        lambda: torch.from_dlpack(tensor).tolist(),
        lambda: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)).tolist(),
        lambda: torch.empty(0).set_(tensor).tolist(),
        lambda: torch.empty(0).set_(tensor.untyped_storage()).tolist(),
        lambda: tensor.as_subclass(torch.Tensor).tolist(),
        lambda: torch.Tensor(tensor).tolist(),
        lambda: torch.tensor(tensor).tolist(),
        lambda: torch.ones(BLOCK_SIZE, BLOCK_SIZE).map_(tensor, lambda a, b: b).tolist(),
        lambda: setattr(plain := torch.ones(BLOCK_SIZE, BLOCK_SIZE), "data", tensor) or plain.tolist(),
    ]
    for read in reads:
        done, result = attempt(read)
        assert not done or result in ([], START.tolist())
    assert same(tensor, START)


def small(level):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 9))
    model, optimizer = build(level, model, lr=1e-3)
    advance(model, optimizer)
    model(torch.arange(9)).square().sum().backward()
    return model, optimizer


def advance(model, optimizer):
    model(torch.arange(9)).float().square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def observed(model, optimizer):
    steps = [float(optimizer.state[p].get("step", 0)) for group in optimizer.param_groups for p in group["params"]]
    return copy.deepcopy([dict(model.state_dict()), [p.grad for p in model.parameters() if p.dim() == 2], steps])


def halve(module):
    for parameter in module.parameters(recurse=False):
        parameter.data.mul_(0.5)


def argument_lists(owner, log):
    """For a model or its optimizer. The hook among them notes its calls in `log`."""
    state = copy.deepcopy(owner.state_dict())
    if isinstance(owner, nn.Module):
        state = {name: -value for name, value in state.items()}
        own = [(halve,), (torch.arange(9),), ("2",), ("2.weight",), ("4", nn.Linear(16, 9)), ("new", torch.ones(2))]
        own += [("new", nn.Parameter(torch.ones(2))), (torch.bfloat16,), (torch.float32,), ("meta",)]
    else:
        own = [({"params": [nn.Parameter(torch.ones(2))]},), (owner.zero_grad,)]
    return [(), (False,), (state,), (lambda *_: log.append(1),), *own]


@pytest.mark.parametrize(("kind", "index"), [(nn.Module, 0), (torch.optim.Optimizer, 1)])
def test_module_and_optimizer_operations(kind, index):
    def outcome(run, name, choice):
        """The result, the state after it, and the state and the hook's calls after a step and a round trip more."""
        log = []
        args = argument_lists(run[index], log)[choice]
        before = observed(*run)
        done, result = attempt(call(name), run[index], *args)
        after = observed(*run)
        if not done:
            return False, same(before, after)
        later = attempt(lambda: [advance(*run), *(each.load_state_dict(each.state_dict()) for each in run)])[0]
        compared = name not in ("state_dict", "__getstate__") or kind is nn.Module
        return True, [result if compared else None, after, later, observed(*run), len(log)]

    faults, worked, plain = [], set(), small(None)
    # Of these, the first would import a compiler, and the others want a device. `to("meta")` stands for those.
    skipped = {"compile", "cuda", "ipu", "mtia", "xpu"}
    for name in (name for name in operations(kind) if not name.startswith("_") and name not in skipped):
        member, accepted = getattr(plain[index], name), 0
        for choice, args in enumerate(argument_lists(plain[index], []) if inspect.isroutine(member) else ()):
            hooks = name.startswith("register_") and name.endswith("_hook")
            if not attempt(inspect.signature(member).bind, *args)[0] or (hooks and choice != 3):
                continue
            if not attempt(call(name), copy.deepcopy(plain[index]), *args)[0]:
                continue
            fine, expected = outcome(small(None), name, choice)
            done, result = outcome(small("O4"), name, choice)
            worked |= {name} if done else set()
            if not (fine and close(result, expected, 0.2) if done else result):
                faults.append((name, choice))
            if (accepted := accepted + 1) == 2 and name != "to":
                break
    assert not faults, faults
    assert {"load_state_dict", "zero_grad", "register_state_dict_post_hook"} <= worked
    assert len(worked) >= (35 if kind is nn.Module else 11)
