"""The training run."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.stopping import StopConditions

if TYPE_CHECKING:
    from megatron.fp8lm.tokenizer import Tokenizer


def prepare(config: RunConfig) -> tuple[RunConfig, Tokenizer]:
    """Check the files, import megatron-core, and settle what the flags leave to a checkpoint or to this machine."""
    from megatron.fp8lm.checkpoint.embeddings import with_saved_embeddings
    from megatron.fp8lm.checkpoint.inheritance import with_saved_padding, with_saved_tokens
    from megatron.fp8lm.data import check_data
    from megatron.fp8lm.mcore_compat import import_core
    from megatron.fp8lm.tokenizer import build_tokenizer

    config, tokenizer = with_saved_tokens(config, build_tokenizer(config.tokenizer))
    config = replace(config, notices=(*config.notices, *check_data(config, tokenizer)))
    import_core()
    from megatron.fp8lm.planning.micro_batch import for_this_machine

    return for_this_machine(with_saved_embeddings(with_saved_padding(config)), tokenizer.vocab_size), tokenizer


def pretrain(config: RunConfig) -> None:
    """Train as `config` says, or only check it if it is a dry run. Files are checked before the slow imports."""
    with StopConditions(config.checkpoint) as stop:  # it may fork, so it comes before anything can open CUDA
        config, tokenizer = prepare(config)
        if config.training.dry_run:
            from megatron.fp8lm.training.dry_run import dry_run

            dry_run(config, tokenizer)
        else:
            from megatron.fp8lm.training.loop import run

            run(config, tokenizer, stop)
