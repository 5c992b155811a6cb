"""`python -m benchmarks.loss.simulated_state VARIANT [compare] FLAGS`: train with state that fp8-lm does not offer.

VARIANT is the formats of master, m and v, as in "bf16,e4m3,fp16", or "feedback" or "feedback-stochastic".
The state is held in FP32 and rounded after each update, so these runs show a format's numerics and not its memory.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from unittest import mock

import torch

from fp8 import kernels
from fp8.formats import E4M3, Block
from fp8.kernels import AdamStep, Noise
from fp8.optimizer.updates import AdamWRule, Groups
from fp8.parameter.moments import second_moment
from fp8.parameter.state import ParameterState
from fp8.qtensor import QTensor
from fp8.quantization import quantize, store
from megatron.fp8lm.cli import main as fp8lm


def round_state(slot: ParameterState, formats: list[str]) -> None:
    """The paper's state: master, m and v each under one scale, rounded to nearest, with no floor under v."""
    for part, fmt in zip((slot.master, slot.exp_avg, slot.exp_avg_sq), formats, strict=True):
        assert part is not None
        kernels.cast(quantize(part, fmt, Block.TENSOR), part)
    slot.refresh_weight()


def feed_error_back(slot: ParameterState, step: AdamStep, factors: torch.Tensor, stochastic: bool) -> None:
    """No master: round the weight, and add to m what makes later steps repay the rounding error."""
    assert slot.master is not None
    if stochastic:
        drawn = QTensor.empty(slot.rows, slot.columns, E4M3, Block.TILE, slot.device).zero_()
        kernels.accumulate(drawn, slot.master, Noise.keyed("weight", slot.clock.step, slot.name))
        store(drawn, slot.weight)
    rounded = slot.weight.dequantize()
    denominator = second_moment(slot.exp_avg_sq).sqrt() * factors[3] + step.eps
    debt = (rounded - slot.master.data) * denominator * ((1 - step.beta1) / step.beta1 / step.lr) / factors[2]
    kernels.accumulate(slot.exp_avg, QTensor(debt), Noise.keyed("feedback", slot.clock.step, slot.name))
    slot.master.data.copy_(rounded)


def simulated(variant: str, update: Callable[[AdamWRule, Groups, torch.Tensor], None]) -> Callable[..., None]:
    def update_and_round(updater: AdamWRule, groups: Groups, factors: torch.Tensor) -> None:
        update(updater, groups, factors)
        for step, slots in groups:
            for slot in slots:
                if slot.storage.weight is None or step.lr == 0:
                    continue
                assert slot.optimizer is not None
                own = factors[slot.optimizer.slots.index(slot)]
                if variant.startswith("feedback"):
                    feed_error_back(slot, step, own, stochastic=variant == "feedback-stochastic")
                else:
                    round_state(slot, variant.split(","))

    return update_and_round


def main() -> None:
    with mock.patch.object(AdamWRule, "update", simulated(sys.argv[1], AdamWRule.update)):
        sys.exit(fp8lm(sys.argv[2:] if sys.argv[2:3] == ["compare"] else ["pretrain", *sys.argv[2:]]))


if __name__ == "__main__":
    main()
