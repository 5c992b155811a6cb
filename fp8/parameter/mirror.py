"""A real float tensor that stands for state stored in another format, as a `state_dict`'s entries stand for weights.

PyTorch's users write to such entries (`torch.distributed.checkpoint.load`, moving averages) and expect the model to
change, while safetensors and `torch.save` need real memory. So a mirror holds the decoded values, renews them when the
state has moved on, and stores them whenever an operation has written to them. It is saved and copied as a plain tensor.
"""

from __future__ import annotations

import copy
from typing import Any, Protocol

import torch

from fp8 import _torch_private as private
from fp8._torch_private import tree_leaves, tree_map_only


class Original(Protocol):
    """The state behind a mirror."""

    def stamp(self) -> object:
        """What changes with the state. None once the state no longer exists."""

    def read(self) -> torch.Tensor:
        """The values, as a new tensor."""

    def write(self, values: torch.Tensor) -> None: ...


class _Shared:
    """What a mirror and its views share."""

    def __init__(self, original: Original) -> None:
        with torch.inference_mode(mode=False), torch.no_grad():  # an inference tensor would have no version counter
            self.original = original
            self.values = original.read()
            self.stamp = original.stamp()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """For tools that copy a tensor's attributes, such as the stager of asynchronous checkpoints."""
        return None

    @torch.no_grad()
    def renew(self) -> None:
        stamp = self.original.stamp()
        if stamp is not None and stamp != self.stamp:
            self.values.copy_(self.original.read())
            self.stamp = stamp

    @torch.no_grad()
    def store(self) -> None:
        if self.original.stamp() is not None:
            self.original.write(self.values)
            self.stamp = self.original.stamp()


class Mirror(torch.Tensor):
    """Operations on it give plain tensors, except that its views are mirrors too."""

    link: _Shared | None = None

    @staticmethod
    def of(original: Original) -> Mirror:
        link = _Shared(original)
        with torch.inference_mode(mode=False):
            return _linked(link.values.detach(), link)

    @classmethod
    @private.disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            func = torch.Tensor.detach  # which shares the version counter, so that writes show
        links = {leaf.link for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Mirror) and leaf.link}
        with private.DisableTorchFunctionSubclass():
            for link in links:
                link.renew()
            versions = [private.tensor_version(link.values) for link in links]
            result = func(*args, **kwargs)
            collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")  # moves no version
            if collective and hasattr(result, "wait"):
                result.wait()
            for link, version in zip(links, versions, strict=True):
                if collective or private.tensor_version(link.values) != version:
                    link.store()
            if not isinstance(result, torch.Tensor | tuple) or isinstance(result, torch.Size):
                return result
            return tree_map_only(torch.Tensor, lambda tensor: _mirror_if_view(tensor, links), result)

    def _plain(self) -> torch.Tensor:
        with private.DisableTorchFunctionSubclass():
            if self.link is not None:
                self.link.renew()
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        """`nn.Parameter(mirror)` sets this on an alias, which then becomes an ordinary parameter of its own."""
        with private.DisableTorchFunctionSubclass():
            self.data = self.detach().clone()
        self.__dict__.clear()
        self.__class__ = torch.nn.Parameter  # type: ignore[assignment]


def _linked(tensor: torch.Tensor, link: _Shared) -> Mirror:
    tensor.__class__ = Mirror
    tensor.link = link  # type: ignore[attr-defined]
    return tensor  # type: ignore[return-value]


def _mirror_if_view(tensor: torch.Tensor, links: set[_Shared]) -> torch.Tensor:
    for link in links if type(tensor) is torch.Tensor else ():
        if tensor is not link.values and private.is_alias_of(tensor, link.values):
            return _linked(tensor, link)
    return tensor
