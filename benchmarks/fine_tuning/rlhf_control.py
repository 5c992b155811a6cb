"""The RLHF example, with each master moved at random among the values that round to the same BF16 weight.

Published weights lie exactly on BF16's grid, where a small step changes few BF16 weights and tips every E4M3 tie.
Spread out as a run's own masters are, they give both levels steps of the same size.
"""

from __future__ import annotations

import sys
from typing import Any
from unittest import mock

import torch

import fp8
from examples.rlhf.__main__ import main
from fp8.hugging_face import prepare


def spread(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """BF16 is the upper half of an FP32 value's bits."""
    lower_half = torch.randint(1 - 2**15, 2**15, values.shape, generator=generator, dtype=torch.int32)
    return (values.float().view(torch.int32) + lower_half * (values != 0)).view(torch.float32)


def prepare_spread(trainer: Any, level: str) -> fp8.AdamW:
    loaded = {id(parameter): parameter.detach().clone() for parameter in trainer.model.parameters()}
    optimizer, generator = prepare(trainer, level), torch.Generator().manual_seed(0)
    for slot in optimizer.slots:
        slot.assign(spread(loaded[id(slot.parameter)], generator))
    return optimizer


if __name__ == "__main__":
    with mock.patch("examples.rlhf.policy.prepare", prepare_spread):
        sys.exit(main())
