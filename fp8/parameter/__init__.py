"""A parameter's weight, gradient, master and moments as they are stored, and the tensors that PyTorch sees.

From the bottom up: `stored` and `mirror` (tensor subclasses), `main_grad` (the gradient's sum), `moments`, `state` (all
of them for one parameter), `restore` (from saved state), `masters` (from a user's write) and `tensors` (FP8 weights).
"""

from fp8._moved import forwarding

__getattr__ = forwarding(__name__)
