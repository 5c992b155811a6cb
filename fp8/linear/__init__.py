"""The linear layer: its three GEMMs, the casts that feed them, and its splits across tensor-parallel ranks."""

from fp8._moved import forwarding

__getattr__ = forwarding(__name__)
