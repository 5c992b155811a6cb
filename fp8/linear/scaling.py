"""How a GEMM's operand gets its scales: from its own blocks, from its own amax, or from the amax of earlier steps.

`OperandCaster` casts an operand. Where scales are predicted, its `AmaxHistory` holds the largest magnitudes of the last
steps. Delayed scaling trusts that prediction, and clips what outgrows it. Guarded scaling has the kernel check it
against the values, and cast them again if it does not suit. Either way the stale scales are counted.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fp8 import kernels
from fp8._torch_private import is_fake
from fp8.formats import BLOCK_SIZE, E4M3, Block, Format, scale_for
from fp8.kernels.arguments import Outputs
from fp8.kernels.transfers import Download
from fp8.linear.fused_casts import FusedCast, Rescaled
from fp8.qtensor import QTensor
from fp8.quantization import amax_of
from fp8.recipe import Recipe

_GUARDED_HEADROOM = 2.0  # over the last step's largest magnitude
_REPAIRS = 2  # the place of their count in a guard


class AmaxHistory:
    """The largest magnitudes that one operand had in the last steps.

    It moves only when the optimizer steps, so every micro-batch and every recomputation of a step sees one scale.
    Until it holds a value, scales come from the tensor itself. The device makes that choice, so it does not matter
    when the host learns that the history is `filled`: that only spares a pass over the tensor.
    """

    guard: torch.Tensor | None = None  # under guarded scaling, what the producers take as `Outputs.guard`

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        guarded = recipe.scaling == "guarded"
        self.guard = torch.zeros(3, dtype=torch.float32, device=device) if guarded else None
        self.past = torch.zeros(1 if guarded else recipe.amax_history_len, dtype=torch.float32, device=device)
        self.current = torch.zeros(1, 1, dtype=torch.float32, device=device)
        self.held = torch.zeros_like(self.current)  # what `past` and the margin amount to; zero while it is empty
        self.filled = False

    @property
    def bound(self) -> torch.Tensor | None:
        """The magnitude that this step's scale must hold. If it is None, measure the tensor and ask `bound_given`."""
        return self.held if self.filled or self.guard is not None else None

    def bound_given(self, measured: torch.Tensor) -> torch.Tensor:
        """The `bound` for a tensor whose own amax is `measured`."""
        return torch.where(self.held > 0, self.held, measured * 2.0**self.recipe.margin)

    def amax(self, source: QTensor) -> torch.Tensor:
        """The `bound` for this matrix, which is measured only if the history may be empty."""
        return self.held if self.filled else self.bound_given(amax_of(source))

    def advance(self, applied: torch.Tensor) -> None:
        """End a step. One that was skipped, or that showed only zeros, leaves no trace."""
        _push(self.past[None], self.current, applied)
        _settle(self.past[None], self.current, self.held, self.recipe)

    def load(self, past: torch.Tensor) -> None:
        """Take over a history, newest first."""
        self.past.copy_(past)
        _settle(self.past[None], self.current, self.held, self.recipe)
        self.filled = False


def _push(past: torch.Tensor, current: torch.Tensor, applied: torch.Tensor) -> None:
    keep = applied & (current > 0) & current.isfinite()
    past.copy_(torch.where(keep, torch.cat([current, past[:, :-1]], 1), past))


def _settle(past: torch.Tensor, current: torch.Tensor, held: torch.Tensor, recipe: Recipe) -> None:
    amax = past.amax(1, keepdim=True) if recipe.amax_compute_algo == "max" else past[:, :1]
    torch.mul(amax, _GUARDED_HEADROOM if recipe.scaling == "guarded" else 2.0**recipe.margin, out=held)
    current.zero_()


class Histories:
    """A model's histories, moved into the rows of shared tensors so that a few launches advance them all."""

    def __init__(self, histories: Iterable[AmaxHistory]) -> None:
        self._all = list(histories)
        self._recipe = self._all[0].recipe
        if any(each.recipe != self._recipe for each in self._all):
            raise ValueError("an optimizer's amax histories must share one recipe")
        self._past = torch.stack([each.past for each in self._all])
        self._current = torch.cat([each.current for each in self._all])
        self._held = torch.cat([each.held for each in self._all])
        for each, *rows in zip(self._all, self._past, self._current[:, None], self._held[:, None], strict=True):
            each.past, each.current, each.held = rows
        self._guards = None
        if guards := [each.guard for each in self._all if each.guard is not None]:
            self._guards = torch.stack(guards)
            for each, guard in zip(self._all, self._guards, strict=True):
                each.guard = guard
        self.stale = torch.zeros((), dtype=torch.int64, device=self._held.device)  # so far; see `_count_stale`
        self._all_filled = False
        self._asked: Download | None = None

    def advance(self, applied: torch.Tensor) -> None:
        """End a step for all histories, as `AmaxHistory.advance` does for one."""
        self._count_stale()
        _push(self._past, self._current, applied)
        _settle(self._past, self._current, self._held, self._recipe)
        if not self._all_filled and self._guards is None:
            self._learn()

    def _count_stale(self) -> None:
        """Guarded scaling counts the casts that were repeated. Delayed scaling counts the operands that clipped."""
        if self._guards is not None:
            self.stale += self._guards[:, _REPAIRS].sum().long()
            self._guards.zero_()
            return
        limit = E4M3.largest * scale_for(self._held, E4M3)  # E5M2's largest value differs by a power of two
        self.stale += ((self._held > 0) & (self._current > limit) & self._current.isfinite()).sum()

    def reload(self) -> None:
        """Derive the bounds again, after the histories' `past` has been overwritten."""
        _settle(self._past, self._current, self._held, self._recipe)
        self._asked = None
        self._note([False] * len(self._all))
        self._learn()

    def _learn(self) -> None:
        if self._held.is_meta or is_fake(self._held):  # a trace shows the steps that follow the first
            self._note([True] * len(self._all))
            return
        self._asked = self._asked or Download(self._held.view(-1) > 0)
        if (filled := self._asked.poll()) is not None:
            self._asked = None
            self._note(filled)

    def _note(self, filled: list[bool]) -> None:
        for each, state in zip(self._all, filled, strict=True):
            each.filled = state
        self._all_filled = all(filled)


class OperandCaster:
    """Casts the inputs, or the output gradients, of one layer.

    Each method returns the operand and its transpose, as far as asked for, from one read. With block scales, `squares`
    puts the transpose in 128x128 blocks, not in 1x128 ones.
    """

    def __init__(self, fmt: Format, recipe: Recipe, device: torch.device) -> None:
        self.format = fmt
        self.block = Block.TILE if recipe.blockwise else Block.TENSOR
        self.history = AmaxHistory(recipe, device) if recipe.predicts_scales else None

    def __call__(
        self, source: QTensor, straight: bool, transposed: bool, record: bool, *, squares: bool = False
    ) -> tuple[QTensor | None, QTensor | None]:
        """Cast a matrix that is in memory. 1x128 blocks that arrived over a link are used as they are."""
        history = self.history
        data = source.data
        if history is not None and history.bound is not None:  # the kernel makes the scale, which saves ten launches
            return self.produce(Rescaled(source, data.dtype), straight, transposed, record)
        scale = seen = None
        if self.block is Block.TENSOR:
            scale = scale_for(amax_of(source) if history is None else history.amax(source), self.format)
            seen = history.current if history is not None and record else None
        rows, columns = data.shape
        ready = straight and data.dtype is self.format.dtype and source.block is self.block is Block.TILE
        target = self._empty(rows, columns, scale, data.device) if straight and not ready else None
        flipped = self._empty(columns, rows, scale, data.device, squares) if transposed else None
        if target is not None or flipped is not None:
            kernels.cast(source, target, flipped, seen)
        return source if ready else target, flipped

    def produce(
        self, source: FusedCast, straight: bool, transposed: bool, record: bool, *, squares: bool = False
    ) -> tuple[QTensor | None, QTensor | None]:
        """Cast the values of a fused kernel, as it computes them."""
        scale = bound = seen = guard = None
        if self.block is Block.TENSOR:
            scale = source.scale
            history = self.history
            if scale is None:
                guard = None if history is None else history.guard
                source, bound = self._bounded(source)
                scale = torch.empty_like(bound)
            seen = history.current if history is not None and record else None
        target = self._empty(source.rows, source.columns, scale, source.device) if straight else None
        flipped = self._empty(source.columns, source.rows, scale, source.device, squares) if transposed else None
        if straight or transposed:
            source.write(Outputs(target, flipped, seen, bound, guard=guard))
        else:
            source.write(Outputs(amax=seen))
        return target, flipped

    def _bounded(self, source: FusedCast) -> tuple[FusedCast, torch.Tensor]:
        """The magnitude that one scale must hold, and where to take the values from once that is known."""
        if self.history is not None and (known := self.history.bound) is not None:
            return source, known
        amax = torch.zeros(1, 1, dtype=torch.float32, device=source.device)
        if self.history is not None:
            source.write(Outputs(amax=amax))  # and then again, so that the bits are the same as with a known bound
            return source, self.history.bound_given(amax)
        # The values wait in 1x128 blocks, which is less to read than the kernel's inputs. Moving them under one
        # power-of-two scale rounds again only those that become subnormal.
        tiles = source.tiles(self.format)
        source.write(Outputs(tiles, amax=amax))
        return Rescaled(tiles, source.dtype), amax

    def _empty(
        self, rows: int, columns: int, scale: torch.Tensor | None, device: torch.device, squares: bool = False
    ) -> QTensor:
        """New block scales lie as tensor cores read them: row-major for 128x128 blocks, column-major for 1x128."""
        data = torch.empty(rows, columns, dtype=self.format.dtype, device=device)
        if scale is not None:
            return QTensor(data, scale, Block.TENSOR)
        across = -(-columns // BLOCK_SIZE)
        if squares:
            block = Block.SQUARE
            grid = (-(-rows // BLOCK_SIZE), across)
            strides = (across, 1)
        else:
            block = Block.TILE
            grid = (rows, across)
            strides = (1, rows)
        return QTensor(data, torch.empty_strided(grid, strides, dtype=torch.float32, device=device), block)
