"""Every figure in the docs, by subject. Run one with `python -m benchmarks.SUBJECT.NAME`."""

from fp8 import _moved

_moved.serve()
