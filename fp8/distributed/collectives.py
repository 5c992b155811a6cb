"""`torch.distributed`'s collectives with one byte a value on the wire, for tensors of any shape.

`group` is a process group, or a `Link`, which also counts bytes and can reduce in two hops. With `async_op` a call
returns a handle, and its output is ready after `wait()`. Every 128 values share a scale, sent in the same message.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F

from fp8.distributed.channel import Channel
from fp8.distributed.link import Link, Pending, Stages
from fp8.formats import BLOCK_SIZE, get_format
from fp8.parameter.stored import plain
from fp8.wire import Wire

Group = dist.ProcessGroup | Link | None


def _channel(group: Group, fmt: str, *tensors: torch.Tensor) -> Channel:
    for tensor in tensors:
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"FP8 collectives take float32, bfloat16 or float16 tensors, not {tensor.dtype}")
    if fmt not in ("e4m3", "e5m2", "int8"):
        raise ValueError(f"the wire format is {fmt!r}: choose from e4m3, e5m2, int8")
    return Channel(group if isinstance(group, Link) else Link(group), get_format(fmt))


def _row_width(count: int) -> int:
    """Long rows, of 512 values, suit a GPU; short messages are not padded that far."""
    return 4 * BLOCK_SIZE if count >= 1 << 16 else BLOCK_SIZE


def _rows(tensor: torch.Tensor, pieces: int = 1) -> torch.Tensor:
    """A flat copy or view of `tensor` as a matrix, with each of its equal pieces padded to whole rows."""
    count = tensor.numel() // pieces
    flat = plain(tensor).detach().reshape(pieces, count)
    width = _row_width(count)
    return (F.pad(flat, (0, -count % width)) if count % width else flat).reshape(-1, width)


def _write(output: torch.Tensor, matrix: torch.Tensor, pieces: int = 1) -> None:
    if output.numel():
        output.detach().copy_(matrix.view(pieces, -1)[:, : output.numel() // pieces].reshape(output.shape))


def _run(channel: Channel, stages: Stages[None], async_op: bool, *tensors: torch.Tensor) -> Pending[None] | None:
    if async_op:
        return channel.link.start(stages, tensors[0].device, keep=tensors)
    Pending(stages).wait()
    return None


def _run_in_pairs(stages: Stages[None], async_op: bool) -> Pending[None] | None:
    """With no side stream: a send queued there behind a receive could wait for it for ever."""
    pending = Pending(stages)
    if async_op:
        return pending
    pending.wait()
    return None


def _check_sizes(whole: torch.Tensor, part: torch.Tensor, ranks: int) -> None:
    if whole.numel() != ranks * part.numel():
        raise ValueError(f"{whole.numel()} values are not {part.numel()} for each of {ranks} ranks")


def all_reduce(
    tensor: torch.Tensor, group: Group = None, *, fmt: str = "e4m3", async_op: bool = False
) -> Pending[None] | None:
    """Replace `tensor` by its sum over the ranks. All ranks get the same bits."""
    channel = _channel(group, fmt, tensor)

    def stages() -> Stages[None]:
        if channel.link.size > 1 and tensor.numel():
            _write(tensor, (yield from channel.all_reduce_stages(_rows(tensor))))

    return _run(channel, stages(), async_op, tensor)


def reduce_scatter(
    output: torch.Tensor, tensor: torch.Tensor, group: Group = None, *, fmt: str = "e4m3", async_op: bool = False
) -> Pending[None] | None:
    """Sum `tensor` over the ranks, and write the r-th of its equal pieces to rank r's `output`."""
    channel = _channel(group, fmt, output, tensor)
    _check_sizes(tensor, output, channel.link.size)

    def stages() -> Stages[None]:
        if tensor.numel():
            _write(output, (yield from channel.reduce_scatter_stages(_rows(tensor, channel.link.size))))

    return _run(channel, stages(), async_op, output, tensor)


def all_gather(
    output: torch.Tensor, tensor: torch.Tensor, group: Group = None, *, fmt: str = "e4m3", async_op: bool = False
) -> Pending[None] | None:
    """Write every rank's `tensor` to `output`, in rank order. A rank's own piece is rounded like the others."""
    channel = _channel(group, fmt, output, tensor)
    _check_sizes(output, tensor, channel.link.size)

    def stages() -> Stages[None]:
        if tensor.numel():
            gathered = yield from channel.all_gather_stages(channel.encode(_rows(tensor)))
            _write(output, gathered.dequantize(output.dtype), channel.link.size)

    return _run(channel, stages(), async_op, output, tensor)


def send(
    tensor: torch.Tensor, dst: int, group: Group = None, *, fmt: str = "e4m3", async_op: bool = False
) -> Pending[None] | None:
    """Send `tensor` to the global rank `dst`."""
    channel = _channel(group, fmt, tensor)

    def stages() -> Stages[None]:
        message = channel.encode(_rows(tensor)).buffer
        channel.link.meter.sent += message.numel()
        yield dist.isend(message, dst, channel.link.group)

    return _run_in_pairs(stages(), async_op)


def recv(
    tensor: torch.Tensor, src: int, group: Group = None, *, fmt: str = "e4m3", async_op: bool = False
) -> Pending[None] | None:
    """Fill `tensor` with what the global rank `src` sends: as many values, in the same `fmt`."""
    channel = _channel(group, fmt, tensor)

    def stages() -> Stages[None]:
        width = _row_width(tensor.numel())
        wire = Wire.empty(-(-tensor.numel() // width), width, get_format(fmt), tensor.device)
        yield dist.irecv(wire.buffer, src, channel.link.group)
        _write(tensor, wire.matrix().dequantize(tensor.dtype))

    return _run_in_pairs(stages(), async_op)
