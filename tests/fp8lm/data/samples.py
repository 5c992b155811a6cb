"""Small token files and the runs that read them."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

from megatron.fp8lm.config import parse
from megatron.fp8lm.data.token_files import TokenFileWriter, token_dtype
from megatron.fp8lm.tokenizer import build_tokenizer

SEQ_LENGTH = 8


def write_tokens(prefix, *, documents=60, vocab_size=100, seed=0):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(3, 40, documents)
    with TokenFileWriter(str(prefix), token_dtype(vocab_size)) as writer:
        writer.add(generator.integers(0, vocab_size, lengths.sum()), lengths)
        writer.commit()
    return str(prefix)


def run(*flags, train_iters=10, eval_iters=2, vocab_size=100, seed=7, train_samples=None):
    """A config and its tokenizer. The global batch is 4."""
    length = f"--train-samples {train_samples}" if train_samples else f"--train-iters {train_iters}"
    fixed = f"""--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length {SEQ_LENGTH} --lr 1e-3
        --max-position-embeddings {SEQ_LENGTH} --micro-batch-size 2 --global-batch-size 4 --seed {seed}
        {length} --eval-iters {eval_iters}
        --tokenizer-type NullTokenizer --vocab-size {vocab_size}"""
    config = parse([*fixed.split(), *map(str, flags)], 1)
    return config, build_tokenizer(config.tokenizer)


def contents(dataset, count):
    return [dataset[index]["tokens"].tolist() for index in range(count)]


def megatrons(kind, sizes, cache, **source):
    config = GPTDatasetConfig(
        random_seed=7,
        sequence_length=SEQ_LENGTH,
        path_to_cache=str(cache),
        tokenizer=SimpleNamespace(vocab_size=100, eod=99, unique_identifiers="null"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        **source,
    )
    with mock.patch("torch.distributed.get_rank", return_value=0):  # release 0.16 asks, with or without a group
        return BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()
