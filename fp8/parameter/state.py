"""Everything that training keeps for one parameter. All of it is allocated here, so this is also the memory ledger."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fp8 import _torch_private as private
from fp8 import kernels
from fp8._moved import forwarding
from fp8._torch_private import FakeTensor
from fp8.formats import BLOCK_SIZE, E4M3, FP16, FP32, INT8, Block, Format, get_format
from fp8.kernels import AdamState, AdamStep, Noise
from fp8.kernels.multi_tensor import adamw_alone
from fp8.parameter.main_grad import Accumulator, Clock, Gradient
from fp8.parameter.moments import AdamMoments, Moments
from fp8.parameter.moments import holds_root as holds_root
from fp8.parameter.moments import second_moment as second_moment
from fp8.parameter.stored import CHANGED_LAYOUT, Stored, plain
from fp8.qtensor import QTensor, matrix_shape
from fp8.quantization import quantize, store
from fp8.recipe import ONE_BYTE_MICRO_BATCHES, Recipe
from fp8.wire import Wire

# "other" is any matrix that is not multiplied in FP8: a convolution, or a linear layer kept in the model's dtype.
# "experts" is a 3-D stack of "linear" matrices.
Kind = Literal["linear", "experts", "embedding", "other", "vector"]
_CHUNK_ELEMENTS = 1 << 20  # plain PyTorch arithmetic on state goes in pieces, to keep its temporaries small


@dataclass(frozen=True)
class Storage:
    """The formats of one parameter's state."""

    weight: Block | None  # the blocks of a one-byte weight, which give its `weight_format`; None for a plain one
    master: Format | None  # INT8 for a residual; None if the weight is its own master
    grad: Format
    exp_avg: Format
    exp_avg_sq: Format
    grad_link: Format
    widen_after: int | None = None
    former_weight: Block | None = None  # of an embedding that is int8 by default: its E4M3 blocks in older saved state
    stacked: bool = False  # whether the parameter is experts' matrices, [experts, rows, columns]

    @staticmethod
    def of(recipe: Recipe, kind: Kind, dtype: torch.dtype) -> Storage:
        """What `recipe` gives a parameter of this kind in a model of this dtype."""
        if kind == "experts":
            return replace(Storage.of(recipe, "linear", dtype), stacked=True)
        link = get_format(recipe.grad_link)
        if kind == "vector":
            master = None if dtype == torch.float32 else FP32
            return Storage(None, master, FP32, FP32, FP32, FP32 if link.scaled else link)
        weight = {"linear": recipe.weight, "embedding": recipe.embedding_weight, "other": "native"}[kind]
        blocks = {"e4m3": Block.SQUARE if recipe.blockwise_weights else Block.TENSOR, "int8": Block.TILE}
        fp8 = weight in blocks
        masters = {"fp32": FP32, "fp16": FP16, "residual": INT8 if fp8 else FP16, "none": None if fp8 else FP16}
        grad = recipe.grad if kind == "linear" else recipe.embedding_grad
        return Storage(
            weight=blocks.get(weight),
            master=masters[recipe.master] if fp8 or dtype != torch.float32 else None,
            grad=E4M3 if grad == "auto" else get_format(grad),
            exp_avg=get_format(recipe.exp_avg),
            exp_avg_sq=get_format(recipe.exp_avg_sq),
            grad_link=link,
            widen_after=ONE_BYTE_MICRO_BATCHES if grad == "auto" else None,
        )


def weight_format(block: Block) -> Format:
    """A one-byte weight is E4M3 in the blocks that FP8 GEMMs take. Only embeddings have 1x128 blocks, in int8."""
    return INT8 if block is Block.TILE else E4M3


def slot_shape(shape: Sequence[int], *, stacked: bool = False) -> tuple[int, int]:
    """A parameter as a matrix: a vector is one row, and a kernel of several dimensions one row per output.

    `stacked` matrices lie one below the other.
    """
    if stacked:
        return matrix_shape(tuple(shape))
    count = torch.Size(shape).numel()
    return (shape[0], count // shape[0]) if len(shape) > 1 and count else (1, count)


def has_one_owner(storage: Storage, *, whole_matrix: bool) -> bool:
    """Whether a matrix is never cut into shards: under one scale, or for an update rule that needs it whole."""
    return whole_matrix or Block.TENSOR in (storage.weight, storage.former_weight)


def adam_moments(storage: Storage, rows: int, columns: int, device: torch.device) -> Moments:
    return AdamMoments({"exp_avg": storage.exp_avg, "exp_avg_sq": storage.exp_avg_sq}, rows, columns, device)


class ParameterState:
    """A parameter with its gradient, and the master and moments of the rows that this rank owns. "Slot" for short."""

    spreads = False  # whether values that are loaded before the first step go through `published.spread_masters`

    def __init__(
        self,
        name: str,
        parameter: torch.nn.Parameter,
        storage: Storage,
        clock: Clock,
        *,
        cuts: Sequence[int] | None = None,
        rank: int = 0,
        sharded: bool = False,
        part: int = 0,
        counted: bool = True,
        moments: Callable[[Storage, int, int, torch.device], Moments] = adam_moments,
        whole_matrix: bool = False,
    ) -> None:
        """`cuts[r]` rows fall to data-parallel rank r, which reduces them, and owns them if `sharded`.

        `part` tells the tensor-parallel pieces of one parameter apart. `counted` is false for a copy of a parameter
        that another rank counts in the gradient norm. `moments` and `whole_matrix` come from the update rule. The
        master is unset until `assign` is called.
        """
        self.name = name
        self.parameter = parameter
        self.storage = storage
        self.clock = clock
        self.rows, self.columns = slot_shape(parameter.shape, stacked=storage.stacked)
        self.cuts = tuple(cuts or (self.rows,))
        self.share = range(sum(self.cuts[:rank]), sum(self.cuts[: rank + 1]))
        self.sharded = sharded and len(self.cuts) > 1
        self.owned = self.share if self.sharded else range(self.rows)
        self.part = part
        self.counted = counted
        self.one_owner = has_one_owner(storage, whole_matrix=whole_matrix)
        self.on_gradient: Callable[[ParameterState], None] | None = None
        self.optimizer: Any = None  # the `fp8.optimizer.step.Optimizer` that trains it, which sets this
        self.rule: Any = None  # its `UpdateRule`, which a builder sets; None for AdamW
        self.dtype, self.device = parameter.dtype, parameter.device
        self.noise_label = "state", name, part
        self.copied_at: int | None = None  # the step at which a user last took a copy of the weight
        self._addressed = not isinstance(parameter, Stored | FakeTensor)

        wire = Wire.empty(self.rows, self.columns, storage.grad, self.device)
        self.grad = Accumulator(wire, clock, (name, part, rank), storage.widen_after)
        self.master = None if storage.master is None else self._new_master(storage.master)
        self.moments = moments(storage, len(self.owned), self.columns, self.device)
        self._view = Gradient(self.grad, parameter)
        parameter.__dict__["fp8_slot"] = self
        trainable = parameter.requires_grad  # one that is frozen for now takes no hooks
        parameter.requires_grad_().register_post_accumulate_grad_hook(_after_backward)
        parameter.requires_grad_(trainable)

    def face_users(self) -> None:
        """Track aliases of the weight and the gradient. Users' code needs that, and the trainer saves the cost."""
        self._view.track_aliases()
        if isinstance(self.parameter, Stored):
            self.parameter.track_aliases()
        self._pin = weakref.ref(self.parameter)  # `torch.utils.swap_tensors` refuses a tensor that has one

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled parameter leaves its training state behind, in a form that `weights_only` loading accepts."""
        return OrderedDict, ()

    def _new_master(self, fmt: Format) -> QTensor:
        if fmt is INT8:
            return QTensor(torch.zeros(len(self.owned), self.columns, dtype=torch.int8, device=self.device))
        return QTensor.empty(len(self.owned), self.columns, fmt, Block.TILE, self.device).zero_()

    @property
    def weight(self) -> QTensor:
        """All rows of the weight, as stored."""
        parameter = self.parameter
        if isinstance(parameter, Stored):  # a `Weight`
            return parameter.stored  # type: ignore[attr-defined]
        self._check_parameter()
        if not parameter.is_contiguous():  # its `.data` was set
            parameter.data = parameter.data.contiguous()
        return QTensor(parameter.detach().view(self.rows, self.columns))

    def _check_parameter(self) -> None:
        """A plain parameter's `.data` can be set to anything."""
        now = self.parameter
        if (now.dtype, now.device, now.shape) != (self.dtype, self.device, self._view.shape):
            raise RuntimeError(f"{self.name} has changed: {CHANGED_LAYOUT}")

    @property
    def exp_avg(self) -> QTensor:
        return self.moments["exp_avg"]

    @property
    def exp_avg_sq(self) -> QTensor:
        return self.moments["exp_avg_sq"]

    @property
    def owned_weight(self) -> QTensor:
        return self.weight.slice_rows(self.owned.start, self.owned.stop)

    @property
    def owned_grad(self) -> QTensor:
        return self.grad.matrix.slice_rows(self.owned.start, self.owned.stop)

    def take_gradient(self) -> bool:
        """Move a plain `.grad`, as autograd leaves the first one, into the accumulator. True if there is a gradient."""
        grad = self.parameter.grad
        if grad is not None and not (type(grad) is Gradient and grad.accumulator is self.grad):
            values = plain(grad)
            if self._view.aliases is not None:
                self._begin_sum()
            self.grad.add(values, restart=True)
            self.parameter.grad = self._view
        return grad is not None

    def require_gradient(self) -> None:
        """Give a parameter that this rank did not use a gradient of zeros."""
        if not self.take_gradient():
            if self._view.aliases is not None:
                self._begin_sum()
            self.grad.zero()
            self.parameter.grad = self._view

    def _begin_sum(self) -> None:
        """The buffer is about to be used again, so a user who kept the last `.grad` gets a copy of it."""
        self._check_parameter()
        last = weakref.ref(self._view)
        view = Gradient(self.grad, self.parameter)
        view.aliases = self._view.aliases
        self._view = view
        kept = last()
        view.release_aliases(*(() if kept is None else (kept,)))

    def changed(self) -> None:
        """Tell autograd and the caches of quantised copies that the weight's storage was written."""
        torch.autograd.graph.increment_version(self.parameter)

    def _chunks(self, rows: range) -> list[tuple[int, int]]:
        height = BLOCK_SIZE * max(1, _CHUNK_ELEMENTS // (BLOCK_SIZE * max(1, self.columns)))
        return [(start, min(start + height, rows.stop)) for start in range(rows.start, rows.stop, height)]

    def assign(self, values: torch.Tensor, start: int = 0) -> None:
        """Set the weight and the master from precise values: the whole parameter, or whole blocks from row `start` on.

        A weight under one scale must be set whole.
        """
        if values.numel() == 0:
            return
        source = QTensor.of(values.reshape(-1, self.columns))
        weight, master = self.weight, self.master
        if weight.scale is not None and weight.block is Block.TENSOR and source.rows != self.rows:
            raise ValueError(f"{self.name} has one scale, so it cannot be set in parts")
        if master is not None and master.format is not INT8:
            source = quantize(source, master.format)  # the weight is always the rounding of the stored master
        store(source, weight.slice_rows(start, start + source.rows))
        kept = range(max(start, self.owned.start), min(start + source.rows, self.owned.stop))
        for low, high in self._chunks(kept) if master is not None else ():
            assert master is not None
            piece = source.slice_rows(low - start, high - start)
            target = master.slice_rows(low - self.owned.start, high - self.owned.start)
            if master.format is INT8:
                target.data.copy_(kernels.residual_of(piece.dequantize(), weight.slice_rows(low, high)))
            else:
                kernels.cast(piece, target)
        self.changed()

    def overwrite(self, values: torch.Tensor, exported: torch.Tensor | None = None) -> None:
        """Take FP32 values for the whole FP8 weight, as from a state dict. `exported` is not needed."""
        self.parameter.overwrite(values.reshape(self.parameter.shape), loading=True)  # type: ignore[attr-defined]

    def sync_master(self) -> None:
        """Bring into the master whatever was written straight to a plain weight, as the next step would."""
        weight, master = self.owned_weight, self.master
        if master is None or weight.scale is not None:
            return
        for low, high in self._chunks(range(weight.rows)):
            held, written = master.slice_rows(low, high), weight.slice_rows(low, high)
            if not torch.equal(held.dequantize(self.dtype), written.data):
                kernels.cast(QTensor(kernels.master_values(written, held)), held)

    def refresh_weight(self) -> None:
        """Derive the owned rows of the weight from a full master whose bytes were just restored."""
        if self.master is not None and self.master.format is not INT8 and self.owned:
            store(self.master, self.owned_weight)
        self.changed()

    def master_values(self) -> torch.Tensor:
        """The FP32 values that the optimizer updates, for the owned rows."""
        weight = self.owned_weight
        values = torch.empty(weight.data.shape, dtype=torch.float32, device=self.device)
        for low, high in self._chunks(range(weight.rows)):
            master = None if self.master is None else self.master.slice_rows(low, high)
            values[low:high] = kernels.master_values(weight.slice_rows(low, high), master)
        return values

    def assign_moments(self, exp_avg: torch.Tensor, exp_avg_sq: torch.Tensor, start: int | None = None) -> None:
        """Set Adam's m and v from their values, for the owned rows or for those of them from row `start` on."""
        self.set_moments({"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}, start)

    def set_moments(self, values: Mapping[str, torch.Tensor], start: int | None = None) -> None:
        """Set all moments, by name, for the owned rows or for those of them from row `start` on."""
        if all(each.numel() for each in values.values()):
            matrices = {name: v.to(self.device, torch.float32).reshape(-1, self.columns) for name, v in values.items()}
            self.moments.assign(matrices, 0 if start is None else start - self.owned.start)

    def placement(self) -> tuple[object, ...]:
        """Cache key for this state's addresses, which change when a sum widens or a plain weight's `.data` is set."""
        address = self._addressed and self.parameter.is_contiguous() and self.parameter.data_ptr()
        return self, self.storage, self.grad.matrix, address

    def adam_state(self, factors_row: int) -> AdamState:
        """The owned rows as the AdamW kernels take them."""
        matrices = self.owned_weight, self.master, self.owned_grad, self.exp_avg, self.exp_avg_sq
        return AdamState(*matrices, factors_row, self.owned.start)

    def update(self, step: AdamStep, factors: torch.Tensor) -> None:
        """One AdamW step on the owned rows of this slot alone. `factors` is as `kernels.adamw` takes it."""
        self.changed()
        if self.owned:
            noise = Noise.keyed(self.clock.seed, self.clock.step, *self.noise_label)
            adamw_alone(kernels.adamw, self.adam_state(0), step, factors[None], noise.key)

    def ledger(self) -> dict[str, int]:
        """The bytes held, scales and padding included."""
        state = (self.master, *self.moments.values())
        return {
            "weights": self.weight.nbytes,
            "gradients": self.grad.wire.buffer.numel(),
            "optimizer": sum(part.nbytes for part in state if part is not None),
        }


def slot_of(parameter: torch.Tensor) -> ParameterState | None:
    """The training state of a parameter, if our optimizer trains it."""
    return parameter.__dict__.get("fp8_slot") or None  # a pickled slot comes back empty


@private.disable_dynamo
def _after_backward(parameter: torch.Tensor) -> None:
    """Not a method: the garbage collector cannot see through this kind of hook, so it would keep the slot for ever."""
    slot = slot_of(parameter)
    assert slot is not None
    if torch.is_grad_enabled() and parameter.grad is not None and parameter.grad.requires_grad:
        # After `backward(create_graph=True)`. The accumulator would lose the graph, so the step takes this gradient.
        if slot.on_gradient is None:
            return
        raise RuntimeError("backward(create_graph=True) is not supported with data parallelism: use autograd.grad")
    slot.take_gradient()
    if slot.on_gradient is not None:
        slot.on_gradient(slot)


def __getattr__(name: str) -> Any:
    if name != "empty_parameter":
        raise AttributeError(name)
    return forwarding("fp8.slot")(name)
