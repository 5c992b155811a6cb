"""Everything that depends on which megatron-core is installed, and on its assumption that there is a GPU."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from megatron.fp8lm.errors import UserError

OLDEST, NEWEST = (0, 16, 1), (0, 21)  # tested at both ends


def check_release(version: str) -> None:
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:3])
    if release < OLDEST or release[:2] > NEWEST:
        low, high = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST))
        raise UserError(f"megatron-core {version} is not supported: install a release from {low} to {high}")


def core_release() -> str | None:
    """Of the megatron-core that an import finds. A checkout on the path comes before the one that pip knows of."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        if (spec := importlib.util.find_spec("megatron.core")) and spec.origin:
            declared = Path(spec.origin).with_name("package_info.py").read_text("utf-8")
            if len(parts := re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", declared, re.MULTILINE)) == 3:
                return ".".join(parts) + "".join(re.findall(r"^PRE_RELEASE = .(\w*)", declared, re.MULTILINE))
    try:
        return importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        return None


def import_core() -> None:
    """Import megatron-core without its warnings about Apex and Transformer Engine, which our layers replace."""
    if (release := core_release()) is None:
        raise UserError("megatron-core is not installed: pip install megatron-core")
    check_release(release)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("megatron.core.models.gpt")


def transformer_engine_release(device: torch.device) -> str | None:
    """None unless megatron-core has found Transformer Engine, and it can run on this device."""
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.utils import get_te_version

    return str(get_te_version()) if HAVE_TE and device.type == "cuda" else None


def transformer_engine_layer(*, qk_layernorm: bool = False) -> Any:
    """The spec of megatron-core's own layer. Its module warns about Apex, which that layer does not use."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    return get_gpt_layer_with_transformer_engine_spec(qk_layernorm=qk_layernorm)


def transformer_config(**fields: Any) -> Any:
    """megatron-core's `TransformerConfig`. Release 0.16 warns that one of its own defaults is deprecated."""
    from megatron.core.transformer.transformer_config import TransformerConfig

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")
        return TransformerConfig(**fields)


@contextlib.contextmanager
def building_model() -> Iterator[None]:
    """`GPTModel` checks and sets Transformer Engine's variables, which our layers never read. 0.21 also logs that the
    class takes no new features, which concerns us and not the user."""
    logger = logging.getLogger("megatron.core.models.gpt.gpt_model")
    hidden = _pop_engine_variables()
    try:
        with mock.patch.object(logger, "disabled", True):
            yield
    finally:
        _pop_engine_variables()
        os.environ.update(hidden)


def _pop_engine_variables() -> dict[str, str]:
    """No other variable is touched: NCCL's threads are running, and read theirs when they first need them."""
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("NVTE_")}


class _TorchWithoutCuda:
    """Stands in for `torch` in the pipeline schedules, whose token counter is made with device="cuda"."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def zeros(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.zeros(*args, **{**kwargs, "device": "cpu"})


@contextlib.contextmanager
def redirected_to(device: torch.device) -> Iterator[None]:
    """Without a GPU, redirect the uses of CUDA in the parts of megatron-core that we call. PyTorch is untouched."""
    with contextlib.ExitStack() as stack:
        if device.type != "cuda":
            for target, replacement in {
                "megatron.core.pipeline_parallel.schedules.torch": _TorchWithoutCuda(),
                # Recomputation also saves and restores the CPU's generator, which is the only one here.
                "megatron.core.tensor_parallel.random._get_cuda_rng_state": lambda *args, **kwargs: None,
                "megatron.core.tensor_parallel.random._set_cuda_rng_state": lambda *args, **kwargs: None,
            }.items():
                stack.enter_context(mock.patch(target, replacement))
        yield
