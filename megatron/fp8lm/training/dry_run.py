"""--dry-run: build the first and the last pipeline stage at full size and trace a step, with no memory and no peers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fp8._torch_private import FakeTensorMode, unset_fake_temporarily
from fp8.recipe import Recipe
from megatron.fp8lm.checkpoint.directory import check_save_directory, check_unlocked
from megatron.fp8lm.checkpoint.loading import Loader, choose_source
from megatron.fp8lm.checkpoint.ranks import OneRank
from megatron.fp8lm.config.schema import ParallelConfig, PrecisionConfig, RunConfig
from megatron.fp8lm.data import Batch, Datasets
from megatron.fp8lm.data.datasets import local_datasets
from megatron.fp8lm.data.loader import Samples
from megatron.fp8lm.data.sources import resolve_sources
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.model import stored_name
from megatron.fp8lm.metrics import Reporter
from megatron.fp8lm.metrics.reporter import check_writable
from megatron.fp8lm.model.build import declare_model
from megatron.fp8lm.parallel.topology import pretend
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.training.feed import check_phase, check_remaining, samples_needed
from megatron.fp8lm.training.inputs import finds_documents
from megatron.fp8lm.training.loop import divergence_error
from megatron.fp8lm.training.summary import summarize
from megatron.fp8lm.training.trainer import Trainer


def first_rank(parallel: ParallelConfig, stage: int) -> int:
    return stage * parallel.world_size // parallel.pipeline_model_parallel_size


@contextlib.contextmanager
def fake_trainer(config: RunConfig, tokenizer: Tokenizer, stage: int) -> Iterator[Trainer]:
    """The first rank of a pipeline stage, made of fake tensors."""
    rank = first_rank(config.parallel, stage)
    with pretend(config.parallel, rank, torch.device("cpu")) as topology, FakeTensorMode(allow_non_fake_inputs=True):
        yield Trainer(config, tokenizer, topology)


def trace_step(trainer: Trainer, micro_batches: int) -> None:
    config = trainer.config
    shape = config.training.micro_batch_size, config.model.seq_length
    with unset_fake_temporarily():  # one document a row, which costs attention the most
        positions = torch.from_numpy(np.indices(shape)[1]) if finds_documents(config) else None
    tokens, labels = (torch.zeros(shape, dtype=torch.int64) for _ in range(2))
    batch = Batch(tokens, labels, torch.ones(shape), positions)
    trainer.launch_step(itertools.repeat(batch), micro_batches * shape[0] * trainer.topology.dp_size)
    trainer.optimizer.finish_weights()


def _check_paths(config: RunConfig) -> None:
    paths = {"--save": config.checkpoint.save, "--data-cache-path": config.data.data_cache_path}
    for flag, path in paths.items():
        try:
            if path is not None and not (
                flag == "--data-cache-path" and Path(path).is_dir()
            ):  # it may be a read-only cache
                check_writable(Path(path), is_directory=True)
        except OSError as error:
            raise UserError(f"{flag} {path} cannot be written: {error}") from None
    if config.checkpoint.save is not None:
        check_save_directory(Path(config.checkpoint.save))
        check_unlocked(Path(config.checkpoint.save))


def _whole_shapes(config: RunConfig, tokenizer: Tokenizer) -> dict[str, tuple[int, ...]]:
    """Of every stage's parameters, by the names under which they are saved."""
    alone = replace(config, parallel=ParallelConfig(), precision=PrecisionConfig())
    with pretend(alone.parallel, 0, torch.device("cpu")) as topology:
        outline = declare_model(alone, Recipe(), tokenizer.vocab_size, topology)
    return {stored_name(name, outline): declared.partition.shape for name, *_, declared in outline.sites}


def _rehearse_loading(config: RunConfig, tokenizer: Tokenizer, reporter: Reporter, train: Samples | None) -> None:
    """The checks of a real start, by the same code, up to the first step."""
    source = choose_source(config.checkpoint, config)
    if not source.candidates:
        if config.checkpoint.load is not None:
            reporter.message(f"{config.checkpoint.load} holds no checkpoint: would start from random weights")
        if config.data.phase_transition_iterations:
            resolve_sources(config, tokenizer, 0)
        return
    loader = Loader(source, config, tokenizer, OneRank(), reporter.message)
    shapes = _whole_shapes(config, tokenizer)
    with fake_trainer(config, tokenizer, 0) as trainer, unset_fake_temporarily():
        loader.rehearse(trainer, shapes)
    if trainer.watch.verdict is not None:
        raise divergence_error(trainer.watch.verdict, "Roll back with --ckpt-step")
    if config.data.phase_transition_iterations:
        check_phase(trainer, loader.resumed_run)
        resolve_sources(config, tokenizer, trainer.iteration)
    if train is None and samples_needed(trainer) > config.training.train_samples:  # else spare the slow indexing
        train = local_datasets(config, tokenizer, trainer.iteration, trainer.consumed_samples).train
    check_remaining(trainer, train, reporter)


def dry_run(config: RunConfig, tokenizer: Tokenizer, datasets: Datasets | None = None) -> None:
    """Without `datasets`, the data is the token files that `config` names."""
    stages = config.parallel.pipeline_model_parallel_size
    fewest = stages if config.parallel.virtual_pipeline_model_parallel_size else 1
    with Reporter(config, is_writer=True) as reporter:
        _check_paths(config)
        _rehearse_loading(config, tokenizer, reporter, None if datasets is None else datasets.train)
        for stage in sorted({0, stages - 1}):
            with fake_trainer(config, tokenizer, stage) as trainer:
                trace_step(trainer, fewest)
                reporter.message(summarize(trainer))
                reporter.message(f"traced a step on pipeline stage {stage + 1} of {stages}")
        reporter.message("dry run passed: flags, tokenizer and data files are in order. The table is a CPU's.")
