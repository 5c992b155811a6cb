"""What a GPU would make of a program, found without one: where the host waits, and where streams race."""

import collections
import contextlib
import traceback
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8.distributed.link import Link, Pending

aten = torch.ops.aten
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _caller():
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    frame = next(frame for frame in reversed(frames) if frame.filename != __file__)
    return f"{frame.name} in {frame.filename.rpartition('/')[2]}"


class _Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a stored weight or gradient, whose own operations then come here
            return NotImplemented
        return self.run(func, args, kwargs or {})


def _call(func, args, kwargs):
    if func.overloadpacket is aten._scaled_mm_v2 and args[0].is_meta:  # whose meta kernel refuses ragged blocks
        return args[0].new_empty(len(args[0]), args[1].shape[1], dtype=args[9])
    return func(*args, **kwargs)


class HostWaits(_Watcher):
    """Lists the callers that read a value from the `device`, or copy to it and wait. It also counts collectives."""

    def __init__(self, device):
        super().__init__()
        self.device, self.callers, self.collectives = device, [], collections.Counter()

    def run(self, func, args, kwargs):
        if func.namespace == "c10d":
            self.collectives[func.overloadpacket.__name__] += 1
        places = {tensor.device.type for tensor in _tensors(args)}
        if func in _INDEXING:
            reads = any(index.dtype is torch.bool for index in _tensors(args[1]))
        else:
            reads = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)
        if func in (aten._to_copy.default, aten.copy_.default):
            places.add((kwargs.get("device") or args[0].device).type)
            reads = len(places) > 1 and not (kwargs.get("non_blocking") or any(args[2:]))
        if reads and self.device in places:
            self.callers.append(_caller())
        return _call(func, args, kwargs)

    @contextlib.contextmanager
    def watching(self):
        """These do not pass through the dispatcher."""
        tolist, tensor = torch.Tensor.tolist, torch.tensor

        def listing(values):
            if values.device.type == self.device:
                self.callers.append(_caller())
            return tolist(torch.ones(values.shape, dtype=values.dtype) if values.is_meta else values)

        def making(*args, device=None, **kwargs):
            if isinstance(device, torch.device) and device.type == self.device:
                self.callers.append(_caller())
            return tensor(*args, device=device, **kwargs)

        with mock.patch.object(torch.Tensor, "tolist", listing), mock.patch.object(torch, "tensor", making), self:
            yield self


class _Stream:
    """`after[s]` counts the operations of stream s that are sure to have run before this stream's next."""

    device = None

    def __init__(self):
        self.after, self.freed = collections.Counter(), []

    def wait_stream(self, other):
        self.after |= other.after

    wait_event = wait_stream

    def record_event(self):
        event = _Stream()
        event.wait_stream(self)
        return event


class Races(_Watcher):
    """Gives every link a side stream, and lists what touches memory that another stream may still be using.

    As in PyTorch's allocator, freed memory goes at once to the next operation of the stream that allocated it.
    """

    def __init__(self):
        super().__init__()
        self.found, self.side_operations = [], 0
        self.queued = []  # each operator's name, and its stream: 'main', 'side', or 'group' for NCCL's own
        self.current = self.main = _Stream()
        self._uses = {}  # for each storage, the latest operation by (first byte, end, whether it wrote, stream)
        self._watched = []

    def _note_storage(self, tensor, stream):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._uses:
            self._uses[storage._cdata] = {}
            self._watched.append(weakref.finalize(storage, self._free, storage._cdata, stream))
        return self._uses[storage._cdata]

    def _free(self, key, stream):
        stream.freed.append(self._uses.pop(key))

    def _touch(self, tensor, writes, func):
        stream, uses, size = self.current, self._note_storage(tensor, self.main), tensor.element_size()
        low = size * tensor.storage_offset()
        high = low + size * (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)))
        for (start, end, wrote, other), count in uses.items():
            if count > stream.after[other] and (writes or wrote) and start < high and low < end:
                self.found.append(f"{func} from {_caller()} races")
        uses[low, high, writes, stream] = stream.after[stream]

    def run(self, func, args, kwargs):
        result, stream = _call(func, args, kwargs), self.current
        if func.is_view or func is aten._unsafe_view.default:
            return result
        stream.after[stream] += 1
        self.side_operations += stream is not self.main
        while stream.freed:
            if any(count > stream.after[use[3]] for use, count in stream.freed.pop().items()):
                self.found.append(f"memory still in use may be reused from {_caller()}")
        given = {**dict(zip((a.name for a in func._schema.arguments), args, strict=False)), **kwargs}
        detached = any(a.name == "async_op" and given.get(a.name, a.default_value) for a in func._schema.arguments)
        where = "group" if detached else "main" if stream is self.main else "side"
        self.queued.append((func.overloadpacket.__name__, where))
        for index, argument in enumerate(func._schema.arguments):
            writes = argument.is_write or (func.namespace == "c10d" and index == 0 and "send" not in str(func))
            for tensor in _tensors(given.get(argument.name)):
                if tensor.numel() and not func.__name__.startswith(("new_", "empty_like")):
                    self._touch(tensor, writes, func)
        for tensor in _tensors(result):
            if tensor.untyped_storage()._cdata not in self._uses:
                self._note_storage(tensor, stream)
                self._touch(tensor, True, func)
        return result

    @contextlib.contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def watching(self):
        streams = collections.defaultdict(_Stream)

        def start(link, stages, device, keep=None):
            return Pending(stages, streams[link], keep)

        cuda = mock.patch.multiple(torch.cuda, current_stream=lambda device=None: self.current, stream=self._on)
        try:
            with cuda, mock.patch.object(Link, "start", start), self:
                yield self
        finally:
            for finalizer in self._watched:
                finalizer.detach()
