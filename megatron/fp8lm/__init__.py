"""Megatron training in FP8: the trainer and the `fp8lm` command."""

from fp8 import _moved

_moved.serve()
__getattr__ = _moved.forwarding(__name__)
