"""Lets unmodified Megatron code run in a process that has no GPU. Nothing here changes its arithmetic.

The patches are never undone, so `install` belongs in a forked rank.
"""

from __future__ import annotations

import collections
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:  # the optimizers accept only CUDA's names
            return func(*args).replace("torch.", "torch.cuda.")
        options = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return func(*(map(_on_cpu, args) if func is torch.Tensor.to else args), **options)


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _asked_by_megatron() -> bool:
    """Megatron asserts that CUDA is there, and PyTorch must go on knowing that it is not."""
    return str(sys._getframe(1).f_globals.get("__name__")).startswith("megatron.")


def _generator_state(*args: object, **kwargs: object) -> torch.Tensor:
    return torch.get_rng_state()


def _mend_resuming(distributed_optimizer: Any) -> None:
    """Without a fused Adam, the distributed optimizer cannot load even its own checkpoints, for two reasons.

    It asks PyTorch's Adam for a step count before that has any state. And it gives all parameters one counter, which
    each of them then increments.
    """
    state_dict, load_state_dict = distributed_optimizer.state_dict, distributed_optimizer.load_state_dict

    def with_initial_state(self: Any) -> Any:
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            if not (state := self.optimizer.state[parameter]):
                state.update({name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")})
                state["step"] = torch.zeros(())
        return state_dict(self)

    def with_own_counters(self: Any, saved: Any) -> None:
        load_state_dict(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    distributed_optimizer.state_dict = with_initial_state
    distributed_optimizer.load_state_dict = with_own_counters


def _share_groups(parallel_state: Any) -> None:
    """One process group for each set of ranks. Megatron makes dozens, and each of gloo's has a thread that polls."""
    create_group, groups = parallel_state.create_group, dict[tuple[int, ...], Any]()

    def shared(ranks: list[int], *args: object, **kwargs: object) -> Any:
        if (members := tuple(sorted(ranks))) not in groups:
            groups[members] = create_group(ranks, *args, **kwargs)
        return groups[members]

    parallel_state.create_group = shared


def _on_host(tensor: torch.Tensor | None, as_numpy: bool = False, **unused: object) -> Any:
    """Megatron turns the experts' split sizes into the arrays that a collective takes only if they are on a GPU."""
    return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor


def install() -> None:
    """Dropout must be off afterwards, as the CUDA generator's state is no longer set."""
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    warnings.simplefilter("ignore")
    answers: dict[str, Any] = {
        "current_device": "cpu",
        "device_count": 1,
        "get_device_capability": (9, 0),
        "get_device_name": "cpu",
        "get_device_properties": SimpleNamespace(major=9, minor=0, name="cpu", total_memory=1 << 36),
        "is_current_stream_capturing": False,
        "mem_get_info": (1 << 36, 1 << 36),
        "memory_stats": collections.defaultdict(int),
        **dict.fromkeys(("empty_cache", "manual_seed", "set_device", "set_rng_state", "synchronize")),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "Event", "Stream", "stream"), mock.MagicMock()),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _returning(answer))
    vars(torch.cuda).update(is_available=_asked_by_megatron, get_rng_state=_generator_state, nvtx=mock.MagicMock())
    vars(random).update(_get_cuda_rng_state=_generator_state, _set_cuda_rng_state=_returning(None))
    # It calls torch.device("cuda", current_device()), and the type itself cannot be patched.
    rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | {"device": _returning(torch.device("cpu"))})
    forking = _returning(multiprocessing.get_context("fork"))  # a spawned checkpoint writer would lack all of this
    for module in (multiprocessing, torch.multiprocessing):
        vars(module).update(get_context=forking)
    _mend_resuming(DistributedOptimizer)
    _share_groups(parallel_state)
    token_dispatcher.maybe_move_tensor_to_cpu = _on_host
    torch._dynamo.config.disable = True
    _CudaMeansCpu().__enter__()
