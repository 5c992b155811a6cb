"""A trainer or a saved model in the calling process, for measurements and tests that look inside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from megatron.fp8lm.config import parse
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.inference import GENERATE
from megatron.fp8lm.inference.flags import resolve_inference
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.tokenizer import build_tokenizer

if TYPE_CHECKING:
    from megatron.fp8lm.inference.model import SavedModel
    from megatron.fp8lm.training.trainer import Trainer


@contextlib.contextmanager
def open_trainer(flags: str) -> Iterator[Trainer]:
    """Initialised, and one rank of the default process group if there is one."""
    import_core()
    from megatron.fp8lm.parallel.topology import join
    from megatron.fp8lm.training.trainer import Trainer

    config = parse(flags.split(), dist.get_world_size() if dist.is_initialized() else 1)
    with join(config) as topology:
        trainer = Trainer(config, build_tokenizer(config.tokenizer), topology)
        trainer.initialize()
        yield trainer
        trainer.optimizer.finish_weights()


@contextlib.contextmanager
def open_saved(flags: str) -> Iterator[SavedModel]:
    """The model that `fp8lm generate` would run with these flags."""
    import_core()
    from megatron.fp8lm.inference.model import SavedModel, open_checkpoint
    from megatron.fp8lm.parallel.topology import join

    config = resolve_inference(
        Arguments(flags.split(), GENERATE), dist.get_world_size() if dist.is_initialized() else 1
    )
    tokenizer = build_tokenizer(config.tokenizer)
    with join(config) as topology:
        yield SavedModel(open_checkpoint(config, tokenizer, topology)[0], config, tokenizer, topology)


def saved_logits(model: SavedModel, tokens: torch.Tensor) -> torch.Tensor | None:
    """[batch, sequence, vocabulary] on the last pipeline stage."""
    hidden = model.hidden(tokens)
    return None if hidden is None else torch.cat(list(model.logits(hidden.flatten(0, 1)))).view(*tokens.shape, -1).cpu()
