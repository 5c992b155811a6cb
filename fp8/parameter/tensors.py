"""FP8 weights, as the tensors that PyTorch sees. `stored` has what they share with accumulated gradients."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8.formats import BLOCK_SIZE, Block
from fp8.parameter import masters
from fp8.parameter.main_grad import Gradient as Gradient
from fp8.parameter.main_grad import add_to_running_sum as add_to_running_sum
from fp8.parameter.state import slot_of, weight_format
from fp8.parameter.stored import Stored, plain
from fp8.qtensor import QTensor, matrix_shape
from fp8.quantization import store

aten = torch.ops.aten


def version_of(weight: torch.Tensor) -> tuple[int, int] | None:
    """Cache key for a quantised copy of a weight, or None if it must not be cached.

    Writes through `.data` move no version counter, so the library makes its plain weights `WatchedParameter`s.
    """
    slot = slot_of(weight)
    return None if slot is None else (id(slot), private.tensor_version(slot.parameter))


class WatchedParameter(torch.nn.Parameter):
    """A plain weight whose quantised copy is cached for a step. Writes through its `.data` move its version too."""

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


@dataclass
class Unrounded:
    """In a copy of a model, the values that were last written to a weight. A moving average would stall in FP8."""

    values: torch.Tensor | None = None  # in the model's dtype; replaced, never written to
    shown: bool = False  # whether reads give them: not after a mere load, which must match the model it came from


class Weight(Stored):
    """A matrix stored once, in one byte. Writes go to its master if it has one, and in a copy to `unrounded`.

    With a `shape` it stands for a stack of matrices, which are stored one below the other.
    """

    description = "an FP8 weight"
    unrounded: Unrounded | None = None
    loading = False  # while `load_state_dict` runs
    stored: QTensor

    def __new__(cls, stored: QTensor, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Weight:
        self = private.make_wrapper_subclass(cls, shape or stored.data.shape, dtype=dtype, device=stored.device)
        self.stored = stored
        return self

    def decoded(self) -> torch.Tensor:
        kept = self.unrounded
        if kept is not None and kept.values is not None and kept.shown:
            return kept.values.clone()
        return self._shaped(self.stored.dequantize(self.dtype))

    def _shaped(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix if self.dim() == 2 else private.unsafe_view(matrix, self.shape)

    # A compiler sees through the wrapper to these two tensors.
    stored_data = property(lambda self: self.stored.data)
    stored_scale = property(lambda self: self.stored.scale)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Block, torch.dtype]]:
        return ["stored_data", "stored_scale"], (self.stored.block, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], kind: tuple[Block, torch.dtype], shape: Sequence[int] | None = None, *_: object
    ) -> Weight:
        return Weight(QTensor(inner["stored_data"], inner["stored_scale"], kind[0]), kind[1], shape)

    def exported(self) -> torch.Tensor:
        """The most precise values that this rank holds whole: the master's, or else the weight's own."""
        slot = slot_of(self)
        self.note_copy()
        return self.decoded() if slot is not None and slot.sharded else self.precise().to(self.dtype)

    def precise(self) -> torch.Tensor:
        slot = slot_of(self)
        kept = self.unrounded
        if slot is not None and not slot.sharded:
            return self._shaped(slot.master_values())
        if kept is not None and kept.values is not None:
            return kept.values.to(torch.float32, copy=True)
        values = self.stored.dequantize()
        if slot is not None:
            values[slot.owned.start : slot.owned.stop] = slot.master_values()
        return self._shaped(values)

    def check_writable(self, operation: str) -> None:
        if self.unrounded is None and slot_of(self) is None:
            raise RuntimeError(
                f"{operation} cannot write to a weight that was frozen in FP8, where a small change would be rounded "
                "away: copy_ new values into it, or call fp8.revert(model) first"
            )

    def write(self, values: torch.Tensor) -> None:
        slot = slot_of(self)
        if slot is None:
            self._store(values, shown=True)
        elif not torch.equal(values, self.precise()):
            masters.before_write(slot)
            slot.assign(values)

    def overwrite(self, source: torch.Tensor, *, loading: bool) -> None:
        """`copy_`. With `loading`, the values come from a state dict."""
        if isinstance(source, Weight) and source.stored is self.stored:
            return
        source = source.exported() if isinstance(source, Weight) else plain(source)
        values = source.to(self.device, self.dtype).float().expand(self.shape)
        slot = slot_of(self)
        if slot is None:
            self._store(values, shown=not loading)
        else:
            precise = source.dtype == torch.float32  # a master can hold more than the model's dtype
            masters.overwrite(slot, source.to(self.device).expand(self.shape) if precise else values, loading=loading)

    def _store(self, values: torch.Tensor, *, shown: bool) -> None:
        store(QTensor.of(values.contiguous()), self.stored)
        if (kept := self.unrounded) is not None:
            exact = values.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            kept.values = None if torch.equal(exact, self._shaped(self.stored.dequantize(self.dtype))) else exact
            kept.shown = shown
        torch.autograd.graph.increment_version(self)

    def note_copy(self) -> None:
        if (slot := slot_of(self)) is not None:
            slot.copied_at = slot.clock.step

    def stamp(self) -> int | None:
        return None if self.is_inference() else private.tensor_version(self)

    def separate(self, others: list[Weight]) -> None:
        stored = masters.copied(self.stored, self.device)
        kept = copy.copy(self.unrounded) or Unrounded()
        for alias in others:
            alias.__dict__.update(stored=stored, unrounded=kept, fp8_slot=None)

    def _set_data(self, values: torch.Tensor) -> None:
        own, other = slot_of(self), slot_of(values)
        if own is not None and other is not None and own is not other and own.optimizer is other.optimizer:
            raise RuntimeError(
                f"{own.name} cannot share the memory of {other.name}: "
                "tie the parameters themselves, as in a.weight = b.weight, or use copy_"
            )
        super()._set_data(values)

    def _identity(self) -> object:
        return self.stored

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """An embedding lookup, which decodes the chosen rows alone."""
        stored = self.stored
        flat = indices.reshape(-1)
        assert stored.scale is not None
        data = stored.data.view(torch.uint8).index_select(0, flat).view(stored.data.dtype)
        shape = (*indices.shape, stored.columns)
        if stored.block is Block.TENSOR:
            return QTensor(data, stored.scale, Block.TENSOR, shape).dequantize(self.dtype)
        scale = stored.scale.index_select(0, flat if stored.block is Block.TILE else flat // BLOCK_SIZE)
        return QTensor(data, scale, Block.TILE, shape).dequantize(self.dtype)

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            alias = Weight(self.stored, self.dtype, self.shape)
            alias.__dict__.update(fp8_slot=slot_of(self), unrounded=self.unrounded, aliases=self.aliases)
            if self.aliases is not None:
                self.aliases[id(alias)] = alias
            return alias
        if func is aten.embedding.default:
            return self.rows(args[1])
        if func is aten.copy_.default:
            self.overwrite(args[1], loading=self.loading)
            return self
        return NotImplemented

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of a model keeps its FP8 weights, but no training state."""
        if not isinstance(self, torch.nn.Parameter):
            return self.exported().__reduce_ex__(protocol)
        self.note_copy()
        data, scale = self.stored.tensors()
        kept = () if self.unrounded is None else (self.unrounded.values, self.unrounded.shown)
        kind = self.stored.block, self.dtype, self.requires_grad
        return _rebuild_weight, (data.view(torch.uint8).view(self.shape), scale, *kind, *kept)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not isinstance(self, torch.nn.Parameter):
            return self.exported()
        rebuild, (data, scale, *rest) = self.__reduce_ex__(None)
        return rebuild(data.clone(), scale.clone(), *rest)


def _rebuild_weight(
    data: torch.Tensor, scale: torch.Tensor, block: Block, dtype: torch.dtype, requires_grad: bool, *unrounded: Any
) -> torch.nn.Parameter:
    stored = QTensor(data.flatten(0, -2).view(weight_format(block).dtype), scale, block)
    weight: Any = torch.nn.Parameter(Weight(stored, dtype, data.shape), requires_grad)
    weight.unrounded = Unrounded(*unrounded)
    weight.track_aliases()
    return weight


def empty_parameter(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, block: Block | None
) -> torch.nn.Parameter:
    """An uninitialised parameter: one byte a value in these blocks, or plain."""
    if block is None:
        return torch.nn.Parameter(torch.empty(tuple(shape), dtype=dtype, device=device))
    stored = QTensor.empty(*matrix_shape(tuple(shape)), weight_format(block), block, device)
    return torch.nn.Parameter(Weight(stored, dtype, shape))
