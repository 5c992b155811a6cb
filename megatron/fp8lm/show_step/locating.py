"""From a run's flags or checkpoints to the samples of one of its steps."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from megatron.fp8lm.checkpoint import DamagedCheckpoint, checkpoints_in
from megatron.fp8lm.checkpoint.inheritance import with_saved_tokens
from megatron.fp8lm.checkpoint.manifest import TOKENIZER_DIRECTORY, Manifest, has_manifest
from megatron.fp8lm.config import parse
from megatron.fp8lm.config.schema import RunConfig, TokenizerConfig
from megatron.fp8lm.data.order import TracedSamples
from megatron.fp8lm.data.phases import phase_after
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.sft.datasets import Prepared, prepare
from megatron.fp8lm.sft.flags import parse_tuning
from megatron.fp8lm.tokenizer import Tokenizer, build_tokenizer


@dataclass(frozen=True)
class Step:
    iteration: int  # from 1
    positions: range  # in `samples`
    samples: TracedSamples
    config: RunConfig
    tokenizer: Tokenizer
    notices: list[str]


@dataclass(frozen=True)
class _Saved:
    """A checkpoint of the run, which ties an iteration to a position in the data."""

    directory: Path
    record: dict[str, Any]
    config: RunConfig
    iteration: int
    consumed_samples: int


def locate_step(step: int, words: Sequence[str]) -> Step:
    """`words` are `--load DIR`, or the run's flags after an optional `pretrain` or `sft`."""
    notices: list[str] = []
    prepared: Prepared | None = None
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    if len(parts) == 2 and parts[0] == "--load":
        config, saved = _from_checkpoints(Path(parts[1]), step)
        prepared = prepare(config) if config.data.instruction_tuning else None
    else:
        config, prepared = _from_flags(words)
        saved = None if config.checkpoint.save is None else _nearest(Path(config.checkpoint.save), step)
        config = _with_layout(config, saved, notices, gpus_given="--gpus" in parts)

    start = _first_sample(config, step, saved, notices)
    import_core()
    from megatron.fp8lm.data.datasets import local_datasets

    if prepared is None:
        _, tokenizer = with_saved_tokens(config, build_tokenizer(config.tokenizer))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Could not determine rank")  # megatron-core's, outside a job
            datasets = local_datasets(config, tokenizer, step - 1, start)
    else:
        tokenizer, datasets = prepared.tokenizer, prepared.datasets(config)
    positions = range(start, start + config.training.batches.size_at(start))
    if datasets.train is None or positions.stop > len(datasets.train):
        raise UserError(f"step {step} lies beyond the run's training data")
    if saved and _in_phase(config, saved, step) and saved.record["data"] != datasets.fingerprint:
        notices.append(
            f"these samples or their order differ from those that {saved.directory} was trained on, so the run may "
            "have seen other documents"
        )
    if step in config.training.iterations_to_skip:
        notices.append(f"--iterations-to-skip leaves step {step} out")
    return Step(step, positions, cast(TracedSamples, datasets.train), config, tokenizer, notices)


def _nearest(root: Path, step: int) -> _Saved | None:
    """The first readable checkpoint that has taken this step, or else the newest."""
    nearest = None
    for path in filter(has_manifest, checkpoints_in(root)):  # the newest comes first
        with suppress(DamagedCheckpoint):
            record = Manifest(path).run
            if "data" not in record:  # an imported model has no run behind it
                continue
            state = record["state"]
            if nearest is not None and state["iteration"] < step:
                break
            config = RunConfig.from_dict(record["config"])
            nearest = _Saved(path, record, config, state["iteration"], state["consumed_samples"])
    return nearest


def _in_phase(config: RunConfig, saved: _Saved, step: int) -> bool:
    return phase_after(config, max(0, saved.iteration - 1)) == phase_after(config, step - 1)


def _from_checkpoints(root: Path, step: int) -> tuple[RunConfig, _Saved | None]:
    saved = _nearest(root, step)
    if saved is None:
        raise UserError(f"--load {root} holds no checkpoint that fp8lm has trained: give the run's flags instead")
    if not _in_phase(saved.config, saved, step):
        raise UserError(f"{root} has no checkpoint from the phase of step {step}: give that phase's flags instead")
    tokenizer = TokenizerConfig("SavedTokenizer", str(saved.directory / TOKENIZER_DIRECTORY))
    # As a dry run that resumes there: it then waits for no other rank, and takes a chat template's date from it.
    training = replace(saved.config.training, dry_run=True)
    checkpoint = replace(saved.config.checkpoint, save=str(saved.directory))
    return replace(saved.config, tokenizer=tokenizer, training=training, checkpoint=checkpoint), saved


def _from_flags(words: Sequence[str]) -> tuple[RunConfig, Prepared | None]:
    """As a dry run, which takes --gpus and needs no ranks."""
    flags = [*(words[1:] if words[0] in ("pretrain", "sft") else words), "--dry-run"]
    if words[0] == "sft":
        prepared = prepare(parse_tuning(flags, 1))
        return parse_tuning(flags, 1, [len(rows) for rows in prepared.splits]), prepared
    config = parse(flags)
    if config.data.mock_data and "--mock-data" not in flags:
        raise UserError("the flags name no data: give all of the run's flags, or --load DIR alone")
    return config, None


def _with_layout(config: RunConfig, saved: _Saved | None, notices: list[str], *, gpus_given: bool) -> RunConfig:
    """Flags do not say how many ranks the run had, nor which micro-batch --optimize-for speed chose."""
    training = config.training
    if saved is None:
        if not gpus_given:
            notices.append("one data-parallel rank is assumed: --gpus gives the run's number of ranks")
        if not training.micro_batch_chosen:
            notices.append("a micro-batch of 1 is assumed: --micro-batch-size gives the one that the run chose")
        return config
    if not training.micro_batch_chosen:
        training = replace(training, micro_batch_size=saved.config.training.micro_batch_size)
    if gpus_given:
        return replace(config, training=training)
    if training.batches.final == training.micro_batch_size != saved.config.training.batches.final:
        raise UserError(f"the global batch size follows the ranks: add --gpus {saved.config.parallel.world_size}")
    return replace(config, parallel=saved.config.parallel, training=training)


def _first_sample(config: RunConfig, step: int, saved: _Saved | None, notices: list[str]) -> int:
    """The samples consumed before `step`. If the batch size was changed on the way, a checkpoint knows better."""
    training, batches = config.training, config.training.batches
    if saved is None or batches.samples_after(saved.iteration) == saved.consumed_samples:
        if step > training.train_iters:
            raise UserError(f"the run has {training.train_iters} steps, so there is no step {step}")
        return batches.samples_after(step - 1)
    if step > saved.iteration:
        return saved.consumed_samples + batches.after(saved.consumed_samples).samples_after(step - 1 - saved.iteration)
    notices.append(f"the run changed its batch size: it is taken to be the same from step {step} to {saved.iteration}")
    start = saved.consumed_samples - (saved.iteration - step + 1) * batches.size_at(saved.consumed_samples - 1)
    if start < 0:
        raise UserError(f"step {step} had another batch size than {saved.directory}: give the flags that it ran with")
    return start
