"""Block-scaled operands as MXFP8, the block scaling that Blackwell's tensor cores have.

MXFP8 gives every 32 values along the shared dimension a power of two, stored as its exponent byte (E8M0). Our 1x128
and 128x128 scales are powers of two already, so repeating each exponent describes the same values: no byte of data
changes, and a checkpoint has the same operands on Hopper and on Blackwell.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fp8.formats import BLOCK_SIZE, Block
from fp8.qtensor import QTensor

BLOCK = 32
_FOUR_COPIES = 0x01010101


def swizzled_scales(operand: QTensor) -> torch.Tensor:
    """An operand's scales as flat E8M0, in cuBLASLt's order. A NaN scale stays NaN, which is 0xFF.

    Groups of 128 rows by 4 scales follow each other along the rows. Within one, rows r, r + 32, r + 64 and r + 96 are
    neighbours. A row's four scales in a group are one of ours, so each is written as one 32-bit word.
    """
    scale = operand.scale
    assert scale is not None and operand.block is not Block.TENSOR
    across = scale.shape[1]
    if operand.block is Block.SQUARE:
        ordered = scale[:, :, None, None].expand(-1, across, BLOCK, BLOCK_SIZE // BLOCK)
    else:
        whole = F.pad(scale, (0, 0, 0, -len(scale) % BLOCK_SIZE), value=1.0) if len(scale) % BLOCK_SIZE else scale
        ordered = whole.unflatten(0, (-1, BLOCK_SIZE // BLOCK, BLOCK)).permute(0, 3, 2, 1)
    words = torch.empty(ordered.shape, dtype=torch.int32, device=scale.device)
    torch.bitwise_right_shift(ordered.view(torch.int32), 23, out=words)
    return words.mul_(_FOUR_COPIES).view(-1).view(torch.float8_e8m0fnu)
