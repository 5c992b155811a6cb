"""Build the run's datasets on every rank, so that all ranks succeed or all fail."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data.builder import build_splits
from megatron.fp8lm.data.index_cache import content_hash
from megatron.fp8lm.data.loader import Samples
from megatron.fp8lm.data.order import Cyclic, Padded, Shifted
from megatron.fp8lm.data.phases import first_sample
from megatron.fp8lm.data.sources import resolve_sources
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

T = TypeVar("T")
_INDEXING_TIMEOUT = timedelta(hours=4)


@dataclass(frozen=True)
class Datasets:
    """A split is None when it has no data or the run takes no samples from it."""

    train: Samples | None
    valid: Samples | None
    test: Samples | None
    fingerprint: str  # equal for two runs that see the same training samples in the same order
    valid_sets: Mapping[str, Samples] = field(default_factory=dict)  # --multiple-validation-sets, in place of `valid`
    first_sample: int = 0  # of `train`, whose earlier samples belong to other phases


def local_datasets(config: RunConfig, tokenizer: Tokenizer, iteration: int = 0, consumed_samples: int = 0) -> Datasets:
    """The datasets of a run that stands at `iteration`, which matters only with phases. Involves no other rank."""
    data, parallel = config.data, config.parallel
    train, valid, test = build_splits(config, resolve_sources(config, tokenizer, iteration), tokenizer)
    fingerprint = "" if train is None else train.fingerprint
    if data.dataloader_type == "cyclic":
        micro_batch_size = config.training.micro_batch_size
        train = Cyclic(train, micro_batch_size, parallel.data_parallel_size, sharding=data.data_sharding)
        fingerprint = content_hash([fingerprint, train.settings])
    if first := first_sample(config, iteration, consumed_samples):
        train = Shifted(train, first)

    sets = [samples for samples in (valid if isinstance(valid, list) else [valid]) if samples is not None]
    if data.full_validation:
        stages = parallel.pipeline_model_parallel_size if parallel.virtual_pipeline_model_parallel_size else 1
        least_batch = config.training.micro_batch_size * parallel.data_parallel_size * stages
        sets = [Padded(samples, least_batch) for samples in sets]
    if not data.multiple_validation_sets:
        return Datasets(train, sets[0] if sets else None, test, fingerprint, first_sample=first)
    names = data.validation_set_names or map(str, range(len(sets)))
    return Datasets(train, None, test, fingerprint, dict(zip(names, sets, strict=False)), first)


def build_datasets(config: RunConfig, tokenizer: Tokenizer, iteration: int = 0, consumed_samples: int = 0) -> Datasets:
    """`local_datasets`, collective over all ranks."""

    def build() -> Datasets:
        return local_datasets(config, tokenizer, iteration, consumed_samples)

    # Indexing a large corpus can outlast the job's timeout. gloo still notices at once if rank 0 dies.
    group = dist.new_group(backend="gloo", timeout=_INDEXING_TIMEOUT)
    # Rank 0 goes first and fills the cache. A rank that cannot see that cache builds the same indices itself.
    first = _fail_together(lambda: build() if dist.get_rank() == 0 else None, group)
    datasets = _fail_together(lambda: first or build(), group)
    fingerprints = _gather(datasets.fingerprint, group)
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise UserError(f"ranks 0 and {rank} see different training data; copy the same files to every node")
    dist.destroy_process_group(group)
    return datasets


def _fail_together(step: Callable[[], T], group: Any) -> T:
    """Run `step` on every rank. If it raises on any, raise on all."""
    try:
        result = step()
    except Exception as error:
        _gather((isinstance(error, UserError), str(error)), group)
        raise
    for rank, failure in enumerate(_gather(None, group)):
        if failure is not None:
            is_user_error, message = failure
            raise (UserError if is_user_error else RuntimeError)(f"on rank {rank}: {message}")
    return result


def _gather(value: object, group: Any) -> list[Any]:
    values: list[Any] = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values
