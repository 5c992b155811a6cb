"""FP8 training for PyTorch. Importing this package changes nothing in PyTorch.

Its names load on first use, so that `fp8.recipe` can be read before PyTorch is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fp8 import _moved

if TYPE_CHECKING:
    from fp8 import accelerate as accelerate
    from fp8 import distributed
    from fp8 import hugging_face as hugging_face
    from fp8.conversion.initialize import initialize, leave_fp4, revert
    from fp8.conversion.summary import describe
    from fp8.formats import Block
    from fp8.optimizer.adamw import AdamW
    from fp8.optimizer.clipping import clip_grad_norm_
    from fp8.qtensor import QTensor
    from fp8.quantization import quantize
    from fp8.recipe import Recipe

__all__ = [
    "AdamW",
    "Block",
    "QTensor",
    "Recipe",
    "clip_grad_norm_",
    "describe",
    "distributed",
    "initialize",
    "leave_fp4",
    "quantize",
    "revert",
]

_MODULES = {
    "AdamW": "optimizer.adamw",
    "Block": "formats",
    "QTensor": "qtensor",
    "Recipe": "recipe",
    "clip_grad_norm_": "optimizer.clipping",
    "describe": "conversion.summary",
    "initialize": "conversion.initialize",
    "leave_fp4": "conversion.initialize",
    "quantize": "quantization",
    "revert": "conversion.initialize",
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "accelerate", "hugging_face"):  # `import *` leaves out the two for other libraries
        return importlib.import_module(f"fp8.{name}")
    if name not in _MODULES:
        return _moved.forwarding(__name__)(name)
    return getattr(importlib.import_module(f"fp8.{_MODULES[name]}"), name)


_moved.serve()
