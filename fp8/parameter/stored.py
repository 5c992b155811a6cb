"""Tensors that look like floats to PyTorch and are stored as something else: what weights and gradients share.

Reading one decodes it. An in-place operation runs on its most precise values, in FP32, and the result is stored again,
so an operation that fails has changed nothing. What needs the memory of a float tensor raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from fp8 import _torch_private as private
from fp8._torch_private import tree_leaves, tree_map_only

aten = torch.ops.aten

CHANGED_LAYOUT = (
    "a model cannot be moved, cast or resized after fp8.initialize: do that before, or call fp8.revert(model) first"
)
_COPIES = frozenset({"clone", "_to_copy", "copy_", "cat", "stack", "_foreach_copy_"})
_BY_METHOD = frozenset({"_foreach_mul_", "_foreach_div_", "_foreach_add_", "_foreach_zero_", "_foreach_copy_"})
_UNMAPPED = 1 << 62


def _needs_memory(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{name} needs float memory, which a tensor in low precision lacks: use a clone() of it")

    return refuse


class Stored(torch.Tensor):
    """The base of FP8 weights, accumulated gradients and their views."""

    __torch_function__ = private.disabled_torch_function  # type: ignore[assignment]
    description = "a view of a tensor that is stored in low precision"
    # The living results of `detach` and of view operations, by id. The trainer makes no use of them, and keeps none.
    aliases: weakref.WeakValueDictionary[int, Stored] | None = None

    def decoded(self) -> torch.Tensor:
        """The values as a plain tensor of the logical dtype."""
        raise TypeError("only subclasses hold values")

    def precise(self) -> torch.Tensor:
        """The values that an in-place operation starts from, as a new FP32 tensor."""
        raise TypeError("only subclasses hold values")

    def write(self, values: torch.Tensor) -> None:
        """Store the result of an in-place operation on `precise()`."""
        raise TypeError("only subclasses hold values")

    def check_writable(self, operation: str) -> None:
        """Raise if `write` cannot be honoured."""

    def note_copy(self) -> None:
        """The user has taken a copy of the values, and may write it back."""

    def stamp(self) -> int | None:
        """A number that changes with the values, or None if there is none."""
        return None

    def separate(self, others: list[Any]) -> None:
        """Give these aliases of this tensor one copy of its present values, in place of its own storage."""
        raise TypeError("only subclasses hold values")

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operation on the stored form whose first argument is this tensor, or NotImplemented."""
        return NotImplemented

    def track_aliases(self) -> None:
        """From now on, aliases keep the values that they had when `.data` is set, as in PyTorch."""
        self.aliases = weakref.WeakValueDictionary()

    def release_aliases(self, *more: Stored) -> None:
        """This tensor is about to hold another value altogether, which its aliases must not see."""
        living = [*more, *(() if self.aliases is None else self.aliases.values())]
        for view in living:
            if isinstance(view, _DecodedView):
                view.freeze()
        if whole := [alias for alias in living if not isinstance(alias, _DecodedView)]:
            self.separate(whole)
        if living and self.aliases is not None:
            self.note_copy()
            self.aliases.clear()
            for alias in living:
                alias.aliases = None

    @classmethod
    @private.disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not torch.is_inference_mode_enabled():
            return _dispatch(func, args, kwargs)
        # Inference mode hands over composite operations whole, and a view of a normal tensor must be a normal one.
        result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        with torch.inference_mode(not func.is_view or args[0].is_inference()):
            return _dispatch(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """PyTorch's own setter would swap a storage that nothing reads."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(CHANGED_LAYOUT)
        if values is not self:
            self._set_data(values)

    def _set_data(self, values: torch.Tensor) -> None:
        aliases = self.aliases
        if aliases is not None and id(self) in aliases:
            self.separate([aliases.pop(id(self))])
            self.aliases = None
        elif aliases is not None and id(values) in aliases and type(values) is type(self):
            return  # as after `p.data += x`
        else:
            self.release_aliases()
        self.detach().copy_(values.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.note_copy()
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        self.note_copy()
        return self.decoded().clone()

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        self.note_copy()
        values = self.decoded().numpy(force=force)
        values.setflags(write=False)
        return values

    def _identity(self) -> object:
        """An object that all aliases of this tensor share."""
        return self

    def data_ptr(self) -> int:
        """Equal for aliases alone, as checks for ties expect. It is no valid address, so no kernel can misread it."""
        return _UNMAPPED | id(self._identity())

    def untyped_storage(self) -> torch.UntypedStorage:
        """It has a size and no memory. PyTorch refuses every access to that but sharing, which would crash."""
        storage = super().untyped_storage()
        storage.__dict__.update(dict.fromkeys(("_share_fd_cpu_", "_share_filename_cpu_"), _needs_memory("sharing")))
        return storage

    share_memory_ = _needs_memory("share_memory_")  # type: ignore[assignment]
    __dlpack__ = _needs_memory("DLPack")
    apply_ = _needs_memory("apply_")
    map_ = _needs_memory("map_")
    map2_ = _needs_memory("map2_")


def _stored_among(values: Any) -> list[Stored]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Stored)]


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], Stored):
        result = args[0]._handle(func, args, kwargs)
        if result is not NotImplemented:
            return result
    name = func.overloadpacket.__name__
    if name == "_foreach_norm":
        return [aten.linalg_vector_norm(tensor, *args[1:2], **kwargs) for tensor in args[0]]
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(func, *args)
    written = _written(func, args, kwargs)
    if _stored_among(written):
        return _write(func, args, kwargs, written)
    if name == "set_":
        raise RuntimeError("set_ cannot share the memory of a tensor that is stored in low precision: use copy_")
    for source in _stored_among(args) if name in _COPIES else ():
        source.note_copy()
    decoded, options = tree_map_only(Stored, lambda tensor: tensor.decoded(), (args, kwargs))
    result = func(*decoded, **options)
    if not func.is_view or not isinstance(args[0], Stored):
        return result
    return tree_map_only(torch.Tensor, lambda values: _DecodedView.of(args[0], values), result)


def _unscale(func: Any, grads: list[torch.Tensor], found: torch.Tensor, inverse: torch.Tensor) -> None:
    """What GradScaler asks of gradients: note any value that is not finite, and undo the loss scale."""
    for grad in grads:
        if isinstance(grad, Stored):
            grad.unscale(found, inverse)  # type: ignore[attr-defined]
        else:
            func([grad], found, inverse)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an operation writes to."""
    collective = func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_")  # their schemas do not say
    found = []
    for index, argument in enumerate(private.operator_schema(func).arguments):
        if (collective and index == 0) or (argument.alias_info is not None and argument.alias_info.is_write):
            found += tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))
    return [tensor for tensor in found if tensor is not None]


def _write(func: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
    name = func.overloadpacket.__name__
    targets = _stored_among(written)
    for each in targets:
        each.check_writable(name)
    if name.startswith("_foreach_") and name.endswith("_") and (len(written) > 1 or name in _BY_METHOD):
        return _one_by_one(func, args, kwargs)
    if func.namespace != "aten" or torch.Tag.inplace_view in func.tags or len(written) > 1:
        raise RuntimeError(f"{name} cannot write to {targets[0].description}: run it on a clone(), and copy_ that in")

    target: Any = targets[0]
    base: Any = target.base_tensor if isinstance(target, _DecodedView) else target
    values = base.precise()
    part = values.as_strided(target.shape, target.stride(), target.storage_offset())
    random = torch.Tag.nondeterministic_seeded in func.tags  # a seed gives other numbers in another dtype
    working = part.to(target.dtype) if random else part

    def operand(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is target:
            return working
        if isinstance(tensor, Stored):
            tensor = tensor.precise()
        return tensor.to(working.dtype) if tensor.dtype == target.dtype else tensor

    operands, options = tree_map_only(torch.Tensor, operand, (args, kwargs))
    result = func(*operands, **options)
    if working.shape != target.shape:
        raise RuntimeError(CHANGED_LAYOUT)
    if working is not part:
        part.copy_(working)
    base.write(values)
    return None if result is None else target


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A `_foreach` operation as a loop, so that each tensor of a mixed list is handled by its own kind."""
    name = func.overloadpacket.__name__
    if any(isinstance(operand, list | tuple) and len(operand) != len(args[0]) for operand in args):
        raise RuntimeError(f"the lists of {name} must have one length")
    for index, tensor in enumerate(args[0]):
        if name in _BY_METHOD:
            operands = [operand[index] if isinstance(operand, list | tuple) else operand for operand in args[1:]]
            getattr(tensor, name.removeprefix("_foreach_"))(*operands, **kwargs)
        else:
            func(*([operand[index]] if isinstance(operand, list | tuple) else operand for operand in args), **kwargs)


class _DecodedView(Stored):
    """A slice, transpose or reshape: a decoded copy, which is renewed when `base_tensor` has changed."""

    _copy: torch.Tensor
    _seen: int | None = None
    base_tensor: Stored | None = None

    def __new__(cls, values: torch.Tensor) -> _DecodedView:
        self = private.make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        self._copy = values
        return self

    @staticmethod
    def of(source: Stored, values: torch.Tensor) -> _DecodedView:
        """`values` is a view of `source.decoded()`."""
        view = _DecodedView(values)
        base = source.base_tensor if isinstance(source, _DecodedView) else source
        if base is not None and values.dtype == base.dtype and not values.is_neg():
            view.base_tensor = base
            view._seen = base.stamp()
            view.aliases = base.aliases
            if base.aliases is not None:
                base.aliases[id(view)] = view
        return view

    def _part(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def decoded(self) -> torch.Tensor:
        base = self.base_tensor
        if base is not None and (self._seen is None or self._seen != base.stamp()):
            self._copy = self._part(base.decoded())
            self._seen = base.stamp()
        return self._copy

    def precise(self) -> torch.Tensor:
        base = self.base_tensor
        return self._copy.to(torch.float32, copy=True) if base is None else self._part(base.precise())

    def freeze(self) -> None:
        """Keep the present values for good."""
        self.decoded()
        self.base_tensor = None

    def check_writable(self, operation: str) -> None:
        if self.base_tensor is None:
            raise RuntimeError(f"{operation} cannot write to this view, which is a read-only copy")
        self.base_tensor.check_writable(operation)

    def note_copy(self) -> None:
        if self.base_tensor is not None:
            self.base_tensor.note_copy()

    def _set_data(self, values: torch.Tensor) -> None:
        raise RuntimeError(f"the .data of {self.description} cannot be set: use copy_")

    def data_ptr(self) -> int:
        base = self.base_tensor
        return super().data_ptr() if base is None else base.data_ptr() + self.element_size() * self.storage_offset()  # type: ignore[return-value]

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        self.decoded()
        return ["_copy"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *_: object) -> _DecodedView:
        return _DecodedView(inner["_copy"])


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a dense, ordinary tensor."""
    if isinstance(tensor, Stored):
        return tensor.decoded()
    return tensor.to_dense() if tensor.is_sparse else tensor
