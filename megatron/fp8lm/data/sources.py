"""Which files each split draws on and how many samples it needs, checked before anything is allocated."""

import itertools
import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from megatron.fp8lm.config.schema import DataConfig, RunConfig
from megatron.fp8lm.data.document_ends import missing_end_warnings
from megatron.fp8lm.data.mapping import check_map_count
from megatron.fp8lm.data.phases import phase_after, phases
from megatron.fp8lm.data.token_files import TokenFiles, inspect_token_files
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

SPLIT_NAMES = ("training", "validation", "test")
_SPLIT_FLAGS = ("--train-data-path", "--valid-data-path", "--test-data-path")
_MOST_IN_A_BLEND = 32_766  # megatron-core numbers them in 16 bits
_INSPECTING_THREADS = 8  # which hide a network file system's latency

Blend = tuple[list[str], list[float] | None]  # prefixes and weights, as megatron-core takes them


@dataclass(frozen=True)
class Sources:
    """Either `blend` and `split`, or `blend_per_split`, or neither for mock data."""

    samples: tuple[int, int | None, int]  # for training, validation and test; 0 builds none, and None one epoch
    blend: Blend | None
    split: str | None
    blend_per_split: list[Blend | None] | None
    files: dict[str, TokenFiles]  # by prefix


def check_data(config: RunConfig, tokenizer: Tokenizer) -> list[str]:
    """Raise `UserError` unless the files are whole, fit the tokenizer and can fill every split. Returns warnings."""
    return missing_end_warnings(config.data, resolve_sources(config, tokenizer).files.values(), tokenizer.eod)


def resolve_sources(config: RunConfig, tokenizer: Tokenizer, iteration: int | None = None) -> Sources:
    """For the phase that follows `iteration` steps. Until that is known, for the shortest phase."""
    data, seq_length = config.data, config.model.seq_length
    if seq_length < 2:
        raise UserError("--seq-length must be at least 2")
    evaluation = config.training.eval_iters * config.training.batches.final
    candidates = phases(config) if iteration is None else [phase_after(config, iteration)]
    samples = (min(phase.samples for phase in candidates), None if data.full_validation else evaluation, evaluation)
    if data.mock_data:
        return Sources(samples, None, None, None, {})

    shared = _parse_blend(data.data_path, "--data-path")
    if shared:
        blends: list[Blend | None] = [shared] * 3
        bounds = _split_bounds(data.split or "")
    else:
        paths = (data.train_data_path, data.valid_data_path, data.test_data_path)
        blends = [_parse_blend(words, flag) for words, flag in zip(paths, _SPLIT_FLAGS, strict=True)]
        bounds = [0.0, 1.0]
        if blends[0] is None:
            raise UserError("there is nothing to train on: give --data-path, --train-data-path or --mock-data")

    _check_validation(data, blends[1])
    spans = [bounds[split : split + 2] if shared else bounds for split in range(3)]
    used = {
        split: blend
        for split, blend in enumerate(blends)
        if blend and samples[split] != 0 and spans[split][1] > spans[split][0]
    }
    prefixes = dict.fromkeys(prefix for blend in blends if blend for prefix in blend[0])
    sample_sets = sum(len(blend[0]) for blend in used.values())
    check_map_count(len(prefixes) * (1 + data.mmap_bin_files) + sample_sets, len(prefixes))
    with ThreadPoolExecutor(_INSPECTING_THREADS) as pool:
        files = dict(zip(prefixes, pool.map(inspect_token_files, prefixes), strict=True))
    for found in files.values():
        check_token_ids(*found.probed_ids, tokenizer.vocab_size, found.prefix)
    for split, blend in used.items():
        tokens = [_tokens_between(files[prefix], *spans[split]) for prefix in blend[0]]
        _check_size(config, split, blend, tokens, samples[split])
    return Sources(samples, shared, data.split if shared else None, None if shared else blends, files)


def check_token_ids(lowest: int, highest: int, vocab_size: int, prefix: str) -> None:
    if lowest < 0 or highest >= vocab_size:
        raise UserError(
            f"{prefix}.bin holds token id {lowest if lowest < 0 else highest}, but the tokenizer's ids run from 0 to "
            f"{vocab_size - 1}; use the tokenizer that made the file (for NullTokenizer, a larger --vocab-size)"
        )


def _parse_blend(words: Sequence[str], flag: str) -> Blend | None:
    if not words:
        return None
    numbers = [_number(word) for word in words]
    if sum(number is None for number in numbers) > _MOST_IN_A_BLEND:
        raise UserError(f"{flag}: a blend has at most {_MOST_IN_A_BLEND:,} datasets")
    if all(number is None for number in numbers):
        return [word.strip() for word in words], None
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(words):
        raise UserError(f"{flag} takes prefixes alone or a weight before each, as in: 0.7 web 0.3 code")
    if not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"{flag}: every weight must be above zero; leave out a dataset that should not be used")
    return [word.strip() for word in words[1::2]], weights


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _split_bounds(split: str) -> list[float]:
    """Where the three splits start and end, as fractions of the documents, in megatron-core's arithmetic."""
    shares = [_number(word) for word in re.findall(r"[.0-9]+", split)]
    if not 1 <= len(shares) <= 3 or None in shares or "-" in split or not shares[0]:
        raise UserError(f"--split must be up to three shares, the first above zero, as in 98,2,0; not {split!r}")
    padded = np.array(shares + [0.0] * (3 - len(shares)), dtype=np.float64)
    return [0.0, *itertools.accumulate((padded / padded.sum()).tolist())]


def _tokens_between(files: TokenFiles, start: float, end: float) -> int:
    return files.tokens_before(round(end * files.sequences)) - files.tokens_before(round(start * files.sequences))


def _check_validation(data: DataConfig, blend: Blend | None) -> None:
    if blend is None or not (data.full_validation or data.multiple_validation_sets):
        return
    if blend[1] is not None:
        flag = "--multiple-validation-sets" if data.multiple_validation_sets else "--full-validation"
        raise UserError(f"{flag} takes validation datasets without weights: name them in --valid-data-path")
    if data.validation_set_names and len(data.validation_set_names) != len(blend[0]):
        raise UserError(f"--validation-set-names has {len(data.validation_set_names)} names for {len(blend[0])} sets")


def _check_size(config: RunConfig, split: int, blend: Blend, tokens: list[int], samples: int | None) -> None:
    """megatron-core never returns from an empty split, and gives a short blend without saying so."""
    data, seq_length = config.data, config.model.seq_length
    prefixes, weights = blend
    name = SPLIT_NAMES[split]
    is_blended = len(prefixes) > 1 and not (name == "validation" and data.multiple_validation_sets)
    single_pass = samples is None or (weights is None and is_blended)
    for prefix, count in zip(prefixes, tokens, strict=True):
        if count < (seq_length + 1 if single_pass else 2):
            fix = f"; --split {data.split} divides whole documents, so change it or use more of them"
            raise UserError(
                f"the {name} part of {prefix} has {count} tokens, too few for a sample{fix if data.data_path else ''}"
            )
    if name == "training" and data.dataloader_type == "cyclic":  # which repeats, given a micro-batch for each rank
        samples = config.training.micro_batch_size * config.parallel.data_parallel_size
    available = sum((count - 1) // seq_length for count in tokens)
    if single_pass and samples is not None and available < samples:
        raise UserError(
            f"the {name} data holds {available:,} samples and the run needs {samples:,}. A blend without weights is "
            "read only once; put a weight before each prefix to let it repeat"
        )
