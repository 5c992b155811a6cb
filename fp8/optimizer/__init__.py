"""The step: reducing gradients across data-parallel ranks, clipping, the update rule, and gathering weights."""

from fp8._moved import forwarding

__getattr__ = forwarding(__name__)
