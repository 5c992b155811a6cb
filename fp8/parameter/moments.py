"""The state that an update rule keeps for the rows of a parameter that this rank owns, such as Adam's m and v."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fp8 import kernels
from fp8.formats import Block, Format
from fp8.qtensor import QTensor


class Moments(dict[str, QTensor]):
    """Matrices by name, which start at zero. The names are their keys in `optimizer.state` and in all that is saved."""

    def __init__(self, formats: Mapping[str, Format], rows: int, columns: int, device: torch.device) -> None:
        for name, fmt in formats.items():
            self[name] = QTensor.empty(rows, columns, fmt, Block.TILE, device).zero_()

    def decode(self, name: str, stored: QTensor) -> torch.Tensor:
        """The FP32 values that the moment `name` has when it is `stored` so, here or in a saved state."""
        return stored.dequantize()

    def assign(self, values: Mapping[str, torch.Tensor], first_row: int) -> None:
        """Set all moments from FP32 matrices of equal height, from `first_row` on."""
        for name, moment in self.items():
            rows = values[name]
            kernels.cast(QTensor(rows.contiguous()), moment.slice_rows(first_row, first_row + len(rows)))

    def zero_(self) -> None:
        for moment in self.values():
            moment.zero_()


class AdamMoments(Moments):
    """Adam's m and v. A one-byte v is stored as its square root."""

    NAMES = "exp_avg", "exp_avg_sq"

    def decode(self, name: str, stored: QTensor) -> torch.Tensor:
        return second_moment(stored) if name == "exp_avg_sq" else stored.dequantize()

    def assign(self, values: Mapping[str, torch.Tensor], first_row: int) -> None:
        m, v = values["exp_avg"], values["exp_avg_sq"]
        target = self["exp_avg_sq"].slice_rows(first_row, first_row + len(v))
        super().assign({"exp_avg": m, "exp_avg_sq": v.sqrt() if holds_root(target) else v}, first_row)
        if target.scale is not None:  # as in a step, v must not flush to zero under a non-zero m
            codes = target.data.view(torch.int8 if holds_root(target) else torch.int16)
            codes.masked_fill_((codes == 0) & ((m != 0) | (v != 0)), 1)


def holds_root(exp_avg_sq: QTensor) -> bool:
    """Whether v is stored as its square root, which halves the range of exponents that one byte must cover."""
    return exp_avg_sq.data.element_size() == 1


def second_moment(exp_avg_sq: QTensor) -> torch.Tensor:
    """Adam's v, in FP32."""
    values = exp_avg_sq.dequantize()
    return values.square_() if holds_root(exp_avg_sq) else values
