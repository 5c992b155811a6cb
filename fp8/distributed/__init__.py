"""FP8 on the wire, over stock NCCL and gloo."""

from fp8.distributed.collectives import all_gather, all_reduce, recv, reduce_scatter, send
from fp8.distributed.link import Link, Pending

__all__ = ["Link", "Pending", "all_gather", "all_reduce", "recv", "reduce_scatter", "send"]
