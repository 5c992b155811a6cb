"""Moving a user's PyTorch model to a level, in place, and back."""

from fp8._moved import forwarding

__getattr__ = forwarding(__name__)
