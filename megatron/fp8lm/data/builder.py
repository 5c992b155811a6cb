"""megatron-core's datasets and their builder, with our index cache and without barriers.

The sample order is computed by megatron-core's code throughout.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data.held_files import OpenFiles
from megatron.fp8lm.data.index_cache import Indices, cached_indices, content_hash
from megatron.fp8lm.data.order import Piece
from megatron.fp8lm.data.sources import Sources, check_token_ids
from megatron.fp8lm.tokenizer import Tokenizer

# Among many datasets, small indices are quicker to build than to store and map, and take little memory.
_MANY_DATASETS = 64
_SMALL_INDEX_BYTES = 1 << 16
# Interleaving compares every dataset for every sample. From so many comparisons on, about a second, it is cached.
_SLOW_BLEND = 10**9


def build_splits(config: RunConfig, sources: Sources, tokenizer: Tokenizer) -> list[Any]:
    """The training, validation and test sets: each a `SampleSet`, a `BlendedSet` or None. Involves no other rank.

    Several validation sets come as a list.
    """
    dataset_config: Any = _DatasetConfig(
        open_files=OpenFiles(sources.files, mmap_bin_files=config.data.mmap_bin_files),
        caches_small_indices=len(sources.files) < _MANY_DATASETS,
        with_positions=config.data.dataloader_inter_document_masking,
        multiple_validation_sets=config.data.multiple_validation_sets,
        random_seed=config.training.seed,
        sequence_length=config.model.seq_length,
        blend=sources.blend,
        split=sources.split,
        blend_per_split=sources.blend_per_split,
        path_to_cache=config.data.data_cache_path,
        mmap_bin_files=config.data.mmap_bin_files,
        tokenizer=_Vocabulary(tokenizer.vocab_size, tokenizer.eod, tokenizer.fingerprint),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=config.data.eod_mask_loss,
        create_attention_mask=False,
    )
    while True:
        try:
            return _Builder(sources, dataset_config).build()
        except _Oversampled:
            # Many datasets and few samples. Megatron stops here and asks for this very change.
            surplus = 10 * dataset_config.mid_level_dataset_surplus
            dataset_config = dataclasses.replace(dataset_config, mid_level_dataset_surplus=surplus)


@dataclasses.dataclass
class _DatasetConfig(GPTDatasetConfig):
    open_files: OpenFiles | None = None
    caches_small_indices: bool = True
    with_positions: bool = False  # of each token in its document


@dataclasses.dataclass(frozen=True)
class _Vocabulary:
    """What megatron-core's datasets ask of a tokenizer. Without a padding token, none is masked from the loss."""

    vocab_size: int
    eod: int
    unique_identifiers: str


class _Oversampled(Exception):
    """A blend drew more samples from one of its datasets than were indexed for it."""


class SampleSet(GPTDataset):
    """Samples from one split of one pair of token files."""

    config: Any

    def __init__(self, digest: str, *arguments: Any, check_files: Callable[[], None] = lambda: None) -> None:
        self._digest = digest
        self._check_files = check_files
        super().__init__(*arguments)

    @staticmethod
    def build_low_level_dataset(dataset_path: str | None, config: Any) -> Any:
        if dataset_path is None:
            return MockGPTDataset.build_low_level_dataset(dataset_path, config)
        return config.open_files.open(dataset_path)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        self._check_files()  # before, as reading a mapped file that was cut short kills the process
        try:
            sample = super().__getitem__(index)
            if self.config.with_positions:
                sample["positions"] = self._positions(index)
        finally:
            self._check_files()
        # On a GPU, an id beyond the embedding is a device assertion that names nothing; within its padding, silence.
        tokens, last = sample["tokens"].numpy(), int(sample["labels"][-1])
        lowest, highest = min(int(tokens.min()), last), max(int(tokens.max()), last)
        check_token_ids(lowest, highest, self.config.tokenizer.vocab_size, self.dataset_path)
        return sample

    def _positions(self, index: int) -> torch.Tensor:
        """Each token's position in its part of a document, by the lengths in the .idx file."""
        row, length = self.shuffle_index[index], self.config.sequence_length
        (first, offset), (last, _) = self.sample_index[row : row + 2]
        ends = np.cumsum(self.dataset.sequence_lengths[self.document_index[first:last]], dtype=np.int64) - offset
        starts = np.zeros(length, dtype=np.int64)
        starts[ends[ends < length]] = ends[ends < length]
        return torch.from_numpy(np.arange(length) - np.maximum.accumulate(starts))

    def pieces(self, index: int) -> list[Piece]:
        """The documents of a sample, with the last label. Its ids are not checked, since they may be the fault."""
        place = self.shuffle_index[index]
        (first, start), (last, end) = self.sample_index[place : place + 2].tolist()
        pieces = []
        for at in range(first, last + 1):
            sequence = int(self.document_index[at])
            offset = start if at == first else 0
            ids = self.dataset.get(sequence, offset=offset, length=end + 1 - offset if at == last else None)
            document, before = self.dataset.locate(sequence) if self.dataset_path else (sequence, 0)
            pieces.append(Piece(self.dataset_path or "--mock-data", f"document {document + 1}", before + offset, ids))
        return pieces

    @property
    def fingerprint(self) -> str:
        """A hash of the sample order. It comes from the indices, not from the number of samples asked for."""
        digest = hashlib.sha256(f"{self._digest} {self.config.sequence_length}".encode())
        for index in (self.document_index, self.shuffle_index):
            digest.update(content_hash([len(index), index[:: len(index) // 256 + 1].tolist()]).encode())
        return digest.hexdigest()

    def _build_document_sample_shuffle_indices(self) -> Indices:
        config, build = self.config, super()._build_document_sample_shuffle_indices
        documents = [int(self.indices[0]), len(self.indices)]
        key = [self._digest, documents, self.num_samples, config.sequence_length, config.random_seed]
        is_cached = config.caches_small_indices or self._index_bytes() > _SMALL_INDEX_BYTES
        with _building_in_memory(self):
            return cached_indices(
                _cache_directory(config, self.dataset_path) if is_cached else None,
                key,
                ("documents", "samples", "shuffle"),
                build,
                required=bool(config.path_to_cache),
            )

    def _index_bytes(self) -> int:
        """Roughly: 4 bytes for each document of each epoch, and 12 for each sample."""
        if 4 * len(self.indices) > _SMALL_INDEX_BYTES:
            return 4 * len(self.indices)  # already large, so the lengths need not be read
        tokens = self._get_num_tokens_per_epoch()
        return self._get_num_epochs(tokens) * (4 * len(self.indices) + 12 * tokens // self.config.sequence_length)


def _cache_directory(config: GPTDatasetConfig, prefix: str | None) -> Path | None:
    if config.path_to_cache:
        return Path(config.path_to_cache)
    return Path(prefix, "cache", "fp8lm_indices") if prefix else None


class MockSampleSet(SampleSet, MockGPTDataset):
    """Megatron's synthetic documents, which count upwards."""


class BlendedSet(BlendedDataset):
    """Samples interleaved from several `SampleSet`s by weight."""

    config: Any

    @property
    def fingerprint(self) -> str:
        # The size is left out: a longer interleaving begins with the shorter one.
        return content_hash([self.weights, [dataset.fingerprint for dataset in self.datasets]])

    def pieces(self, index: int) -> list[Piece]:
        return self.datasets[self.dataset_index[index]].pieces(self.dataset_sample_index[index])

    def _build_indices(self) -> Indices:
        build = super()._build_indices
        is_slow = (self.size or sum(self.weights)) * len(self.datasets) > _SLOW_BLEND
        directory = _cache_directory(self.config, self.datasets[0].dataset_path if is_slow else None)
        required = bool(self.config.path_to_cache)
        key = [self.weights, self.size, [len(dataset) for dataset in self.datasets]]
        with _building_in_memory(self):
            try:
                return cached_indices(directory, key, ("blend", "blend_samples"), build, required=required)
            except IndexError as error:
                if self.config.mid_level_dataset_surplus > len(self.datasets):
                    raise
                raise _Oversampled from error


@contextmanager
def _building_in_memory(dataset: SampleSet | BlendedSet) -> Iterator[None]:
    """Only with no data source and no cache path does megatron-core build on any rank and touch no file."""
    config = dataset.config
    dataset.config = dataclasses.replace(config, blend=None, blend_per_split=None, path_to_cache=None)
    loggers = [logging.getLogger(kind.__module__) for kind in (GPTDataset, BlendedDataset)]

    def is_accurate(record: logging.LogRecord) -> bool:
        return "path_to_cache is None" not in record.getMessage()

    for logger in loggers:
        logger.addFilter(is_accurate)
    try:
        yield
    finally:
        dataset.config = config
        for logger in loggers:
            logger.removeFilter(is_accurate)


class _Builder(BlendedMegatronDatasetBuilder):
    """Overrides the two methods that hold barriers, at which the other ranks would wait for a rank 0 that failed."""

    def __init__(self, sources: Sources, config: GPTDatasetConfig) -> None:
        super().__init__(SampleSet if sources.files else MockSampleSet, list(sources.samples), lambda: True, config)

    def build_generic_dataset(
        self, kind: type, is_built_on_rank: Callable[[], bool], synchronize_ranks: bool, *arguments: Any
    ) -> SampleSet | BlendedSet | None:
        if kind is BlendedDataset:
            return None if arguments[0][0] is None else BlendedSet(*arguments)
        opened, prefix, _, _, split, _ = arguments
        if self.sizes[split.value] == 0:
            return None
        if not prefix:
            return kind("mock", *arguments)
        return kind(opened.files.digest, *arguments, check_files=opened.watch.check)

    def _build_megatron_datasets_parallel(self, prefixes: list[str], split: Any, sizes: list[Any]) -> list[list[Any]]:
        built = [
            self._build_megatron_dataset_splits(prefix, split, size)
            for prefix, size in zip(prefixes, sizes, strict=True)
        ]
        return [list(datasets) for datasets in zip(*built, strict=True)]
