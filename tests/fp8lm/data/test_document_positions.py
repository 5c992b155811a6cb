import numpy as np
import pytest
import torch

from megatron.fp8lm.data import check_data
from megatron.fp8lm.data.builder import build_splits
from megatron.fp8lm.data.sources import resolve_sources
from megatron.fp8lm.data.token_files import TokenFileWriter, token_dtype
from megatron.fp8lm.model.packing import positions_in_documents
from tests.fp8lm.data.samples import run


def training_set(*flags):
    config, tokenizer = run(*flags, "--dataloader-inter-document-masking", train_iters=30)
    return build_splits(config, resolve_sources(config, tokenizer), tokenizer)[0]


@pytest.mark.parametrize("blended", [False, True])
def test_documents_are_found_by_the_index_file_without_any_end_token(tmp_path, blended):
    """Each document counts from zero, so a token is its own position, less that of the sample's first."""
    lengths = np.random.default_rng(0).integers(1, 20, 40)
    paths = [str(tmp_path / name) for name in "ab"[: 1 + blended]]
    for path in paths:
        with TokenFileWriter(path, token_dtype(100)) as writer:
            writer.add(np.concatenate([np.arange(length) for length in lengths]), lengths)
            writer.commit()
    samples = training_set("--data-path", *([1, paths[0], 2, paths[1]] if blended else paths), "--split", "8,1,1")
    for index in range(120):
        tokens, positions = samples[index]["tokens"], samples[index]["positions"]
        in_first_document = (tokens == 0).cumsum(0) == 0
        assert torch.equal(positions, tokens - tokens[0] * in_first_document)


def test_mock_documents_end_with_their_end_token():
    samples = training_set("--mock-data", "--vocab-size", 5000, "--seq-length", 4096, "--max-position-embeddings", 4096)
    found = [samples[index] for index in range(8)]
    expected = positions_in_documents(torch.stack([sample["tokens"] for sample in found]), 4999)
    assert torch.equal(torch.stack([sample["positions"] for sample in found]), expected)
    assert (expected[:, 1:] == 0).any()


def test_files_without_the_end_token_are_named_when_a_flag_looks_for_it(tmp_path):
    document = np.arange(20)
    files = {
        "appended": [np.append(document, 99)] * 9,
        "packed": [np.insert(document, 7, 99)] * 9,
        "single": [np.tile(document, 9)],
        "bare": [document] * 9,
        "also-bare": [document] * 9,
    }
    for name, documents in files.items():
        with TokenFileWriter(str(tmp_path / name), token_dtype(100)) as writer:
            writer.add(np.concatenate(documents), np.array([len(each) for each in documents]))
            writer.commit()

    def warnings(flags, names=files):
        return check_data(*run("--train-data-path", *(tmp_path / name for name in names), *flags.split()))

    (warning,) = warnings("--reset-attention-mask --eod-mask-loss")
    assert f"{tmp_path}/bare.bin and 1 more of the files do not end in the end-of-document token (99)" in warning
    assert "--reset-attention-mask and --eod-mask-loss cannot" in warning and "--append-eod" in warning
    assert warnings("--reset-attention-mask", ["appended", "packed", "single"]) == []
    assert warnings("") == warnings("--reset-attention-mask --dataloader-inter-document-masking") == []
