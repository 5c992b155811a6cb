"""The format of the embeddings where the flags leave it to the level: int8, unless the checkpoint calls for another."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp8.parameter.published import SAMPLED_ROWS, flat_columns
from fp8.recipe import LEVELS
from megatron.fp8lm.checkpoint.directory import checkpoints_in
from megatron.fp8lm.checkpoint.reader import Checkpoint
from megatron.fp8lm.checkpoint.shards import DamagedCheckpoint
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.errors import UserError

_OUTPUT_LAYERS = "output_layer.weight", "embedding.word_embeddings.weight"  # the second serves where it is tied
_OVERRIDE = "--embedding-weight-format int8 overrides that"


def with_saved_embeddings(config: RunConfig) -> RunConfig:
    """`config` with the embeddings of the run that it resumes, or with wide ones for weights that int8 would harm."""
    precision, options = config.precision, config.checkpoint
    if precision.embedding_weight_chosen:
        return config
    choice = None
    if options.load is not None and (own := _newest(options.save, None)) is not None:
        choice = _choice(own, resumes=True)  # as when a job is requeued
    elif (loaded := _newest(options.load, options.ckpt_step)) is not None:
        choice = _choice(loaded, resumes=not options.finetune)
    precision = replace(precision, embedding_weight_chosen=True)
    if choice is None:
        return replace(config, precision=precision)
    precision = replace(precision, recipe=replace(precision.recipe, embedding_weight=choice[0]))
    return replace(config, precision=precision, notices=(*config.notices, choice[1]))


def _newest(directory: str | None, step: int | None) -> Checkpoint | None:
    """The newest readable checkpoint. What is wrong there is the loader's to say."""
    with suppress(UserError):
        for path in [] if directory is None else checkpoints_in(Path(directory), step):
            with suppress(DamagedCheckpoint):
                return Checkpoint(path)
    return None


def _choice(checkpoint: Checkpoint, *, resumes: bool) -> tuple[Any, str] | None:
    """A format other than int8, and the notice that gives the reason."""
    if resumes and not checkpoint.weights_only:
        saved = checkpoint.run["config"]["precision"]
        kept = saved["recipe"]["embedding_weight"]
        if kept == "int8":
            return None
        if kept != "native" or "embedding_weight" in LEVELS[saved["opt_level"]]:
            return kept, f"The embeddings stay {kept}, as this run has stored them so far; {_OVERRIDE}."
    name = next((name for name in _OUTPUT_LAYERS if name in checkpoint.parameters), None)
    if name is None:
        return None
    with suppress(DamagedCheckpoint):
        rows = range(min(SAMPLED_ROWS, checkpoint.parameters[name].shape[0]))
        if count := flat_columns(checkpoint.values(name, rows)):
            return "native", (
                f"The embeddings stay in the model's dtype, one more byte for each of their parameters: {count} of the "
                f"output layer's columns vary by less than one byte resolves; {_OVERRIDE}."
            )
    return None
