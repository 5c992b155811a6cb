"""`fp8lm report`: one self-contained HTML page that compares runs. Nothing here imports torch."""

from megatron.fp8lm.metrics.html.command import main

__all__ = ["main"]
