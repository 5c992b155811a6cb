"""Network namespaces that last for one measurement. They need root and iproute2, and reach nothing but each other."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def namespace(label: str) -> Iterator[str]:
    """The name of a new namespace with its loopback device up."""
    name = f"fp8lm-{label}-{os.getpid()}"
    ip(f"netns add {name}")
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")
