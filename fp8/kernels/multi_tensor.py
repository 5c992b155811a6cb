"""Kernels that work on many matrices in one launch, with the same bits as one call for each.

A native kernel finds its matrices in a table on the device, laid out as in csrc/tables.h. Any sequence of operands
will do, but a `Table` is checked and copied to the device only once, however often it is used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from fp8.formats import BLOCK_SIZE, Block, scale_for
from fp8.kernels import striped
from fp8.kernels.arguments import AdamStep, Noise
from fp8.kernels.dispatch import adamw_fields, step_fields
from fp8.kernels.operands import BLOCK, FORMAT, SQUARE, TENSOR, Fields, Operands
from fp8.kernels.operators import operator
from fp8.kernels.transfers import upload
from fp8.qtensor import QTensor

# As in csrc/tables.h.
ADAMW_PIECE_TILES = BLOCK_SIZE
SQUARES_PIECE_ROWS = 8
MULTIPLY_PIECE_TILES = 32
MOST_KEYS = 768

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AdamState:
    """One matrix's operands of `kernels.adamw`, its row of the factors, and the global position of its first row."""

    weight: QTensor
    master: QTensor | None
    grad: QTensor
    exp_avg: QTensor
    exp_avg_sq: QTensor
    factors_row: int
    noise_row: int = 0

    @property
    def one_scale(self) -> bool:
        return self.weight.scale is not None and self.weight.block is Block.TENSOR


class _Entry(NamedTuple):
    index: int  # type: ignore[assignment]
    call: Operands
    pieces: int
    words: list[int]


class _Launch:
    """Some entries of a table, and their description on the device."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self.call = entries[0].call
        self.indices = [entry.index for entry in entries]
        rows = []
        pieces = 0
        for entry in entries:
            rows.append([pieces, *entry.words])
            pieces += entry.pieces
        self._words = upload(rows, torch.int64, self.call.device)
        self.fields = self._words.data_ptr(), len(rows), pieces


class Table(tuple[T, ...]):
    """Operands that stay where they are from call to call. It keeps their memory alive."""

    def launches(self, plan: Callable[[Sequence[T]], list[list[_Entry]]]) -> list[_Launch]:
        """What `plan` makes of the operands, leaving out those that have no values."""
        made = self.__dict__.setdefault("made", {})
        if plan not in made:
            groups = plan(self)
            if len({entry.call.device for group in groups for entry in group}) > 1:
                raise ValueError("the matrices of a table must be on one device")
            busy = [[entry for entry in group if not entry.call.idle] for group in groups]
            made[plan] = [_Launch(group) for group in busy if group]
        return made[plan]


def _table(operands: Sequence[T]) -> Table[T]:
    return operands if isinstance(operands, Table) else Table(operands)


def _words(matrix: Fields) -> list[int]:
    """A `Matrix` as it lies in little-endian memory, where its format and its block share a word."""
    return [*matrix[:FORMAT], matrix[FORMAT] | matrix[BLOCK] << 32, *matrix[BLOCK + 1 :]] if matrix else [0] * 8


def _pieces(call: Operands, tiles: int) -> int:
    return -(-call.rows * -(-call.columns // BLOCK_SIZE) // tiles)


def _plan_squares(sources: Sequence[QTensor]) -> list[list[_Entry]]:
    entries = []
    first_row = 0
    for index, source in enumerate(sources):
        call = Operands(source.data, "source")
        if call.rows and not call.columns:
            raise ValueError("a source has rows but no columns")
        words = [first_row, *_words(call.matrix(source, "source"))]
        entries.append(_Entry(index, call, -(-call.rows // SQUARES_PIECE_ROWS), words))
        first_row += call.rows
    return [entries]


@operator("out")
def row_squares_many(sources: Sequence[QTensor], out: torch.Tensor) -> None:
    """`row_squares` of every source, one after another in `out`."""
    rows = [source.data.shape[0] for source in sources]
    for launch in _table(sources).launches(_plan_squares):
        if not launch.call.launch("row_squares_many", launch.fields, launch.call.floats(out, "out", sum(rows))):
            parts = out.view(-1).split(rows)
            for index in launch.indices:
                striped.row_squares(sources[index], parts[index])


def _plan_multiply(targets: Sequence[torch.Tensor]) -> list[list[_Entry]]:
    entries = []
    for index, target in enumerate(targets):
        call = Operands(target, "target")
        words = [0, *_words(call.target(QTensor(target), "target"))]
        entries.append(_Entry(index, call, _pieces(call, MULTIPLY_PIECE_TILES), words))
    return [entries]


@operator("targets")
def multiply_many(targets: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply plain matrices in place by the one FP32 element of `factor`, in FP32 and rounding to nearest."""
    for launch in _table(targets).launches(_plan_multiply):
        if not launch.call.launch("multiply_many", launch.fields, launch.call.floats(factor, "factor", 1)):
            for index in launch.indices:
                striped.multiply(QTensor(targets[index]), factor)


def _plan_adamw(states: Sequence[AdamState]) -> list[list[_Entry]]:
    kinds: tuple[list[_Entry], list[_Entry]] = [], []  # weights under one scale take a second pass, so go apart
    for index, state in enumerate(states):
        call = Operands(state.weight.data, "weight")
        matrices = adamw_fields(call, state.weight, state.master, state.grad, state.exp_avg, state.exp_avg_sq)
        block = matrices[0][BLOCK]
        down, across = Block.SQUARE.grid(call.rows, call.columns)
        pieces = down * across if block == SQUARE else _pieces(call, ADAMW_PIECE_TILES)
        words = [state.factors_row, state.noise_row, *(word for matrix in matrices for word in _words(matrix))]
        kinds[block == TENSOR].append(_Entry(index, call, pieces, words))
    return [kind[start : start + MOST_KEYS] for kind in kinds for start in range(0, len(kind), MOST_KEYS)]


@operator("states.weight", "states.master", "states.exp_avg", "states.exp_avg_sq")
def adamw_many(states: Sequence[AdamState], step: AdamStep, factors: torch.Tensor, keys: Sequence[int]) -> None:
    """`adamw` on every state, with the noise of its key. A weight under one scale takes both passes and its new scale.

    `factors` is [rows, 4], and each state names its row.
    """
    if len(keys) != len(states):
        raise ValueError(f"there are {len(states)} states, but {len(keys)} keys")
    rows = [state.factors_row for state in states]
    if rows and not 0 <= min(rows) <= max(rows) < len(factors):
        raise ValueError(f"factors has {len(factors)} rows, but the states name rows {min(rows)} to {max(rows)}")
    for launch in _table(states).launches(_plan_adamw):
        call = launch.call
        indices = launch.indices
        scratch = None
        if states[indices[0]].one_scale:
            scratch = torch.zeros(len(indices), 2, dtype=torch.float32, device=call.device)
        own_keys = tuple(map(keys.__getitem__, indices))
        fields = launch.fields, step_fields(step), call.floats(factors, "factors", 4 * len(factors)), own_keys
        if not call.launch("adamw_many", *fields, 0 if scratch is None else scratch.data_ptr()):
            for index in indices:
                adamw_alone(striped.adamw, states[index], step, factors, keys[index])


def adamw_alone(adamw: Callable[..., None], state: AdamState, step: AdamStep, factors: torch.Tensor, key: int) -> None:
    """What `adamw_many` does to one state, in terms of an `adamw` for one matrix."""
    weight = state.weight
    own = factors[state.factors_row]
    matrices = weight, state.master, state.grad, state.exp_avg, state.exp_avg_sq
    arguments = (*matrices, step, own, Noise(key, state.noise_row))
    if weight.scale is None or not state.one_scale:
        adamw(*arguments, None, None)
        return
    amax = torch.zeros_like(weight.scale)
    adamw(*arguments, None, amax)
    scale = torch.where(own[0] != 0, scale_for(amax, weight.format), weight.scale)
    adamw(*arguments, scale, None)
    weight.scale.copy_(scale)
