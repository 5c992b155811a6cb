"""A parameter's weight, gradient, master and moments as they are stored, and the tensors that PyTorch sees."""

from fp8._moved import forwarding

__getattr__ = forwarding(__name__)
