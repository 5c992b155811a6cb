import base64
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from megatron.core.tokenizers.text.libraries import tiktoken_tokenizer as theirs

from megatron.fp8lm.cli import main
from megatron.fp8lm.config.schema import TokenizerConfig
from megatron.fp8lm.convert.tokenizer_files import for_transformers
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import build_tokenizer, tokenizer_from_files
from megatron.fp8lm.tokenizer.tik_token import PATTERNS

MERGED = ["th", "he", "the", " the", "in", "ing", "  ", "12", "\n\n", "é", "lC", "Ca", "se", "Case", "./", " t", "el"]
PIECES = [*(bytes([byte]) for byte in range(256)), *map(str.encode, MERGED)]
TEXT = "the thing  in 123 camelCase é 日本./\n\n<s>x</s><SPECIAL_9> \t\r\n"
SPECIAL = ("<pad>", "<unk>", "<s>", "<mask>", "</s>", "<cls>", "<sep>", "[INST]")


def write(path, pieces=PIECES):
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    Path(path).write_text(json.dumps(entries))
    return str(path)


def build(path, vocab_size=282, **settings):
    settings = {"tiktoken_num_special_tokens": 10} | settings
    return build_tokenizer(TokenizerConfig("TikTokenizer", path, vocab_size=vocab_size, **settings))


@pytest.mark.parametrize(("pattern", "special"), [("v1", None), ("v2", SPECIAL)])
def test_ids_are_megatrons_also_after_saving_and_exporting(tmp_path, pattern, special):
    path = write(tmp_path / "vocab.json")
    ours = build(path, tiktoken_pattern=pattern, tiktoken_special_tokens=special)
    reference = theirs.TikTokenTokenizer(path, special and list(special), 10, pattern=pattern, vocab_size=282)
    assert PATTERNS[pattern] == getattr(theirs, f"_PATTERN_TIKTOKEN_{pattern.upper()}")
    assert (ours.vocab_size, ours.eod) == (reference.vocab_size, reference.eod)
    ids = ours.encode(TEXT)
    assert ours.decode(ids) == TEXT
    assert ids == reference.text_to_ids(TEXT)

    saved = tokenizer_from_files(ours.files())
    assert (saved.encode(TEXT), saved.fingerprint) == (ids, ours.fingerprint)
    exported = tokenizers.Tokenizer.from_str(for_transformers(saved, 8)[0]["tokenizer.json"].decode())
    assert exported.encode(TEXT).ids == ids and exported.decode(ids, skip_special_tokens=False) == TEXT


@pytest.mark.parametrize(
    ("pieces", "settings", "message"),
    [
        (PIECES, {"vocab_size": None}, "131072 by default, but 10 special tokens and .* allow from 266 to 283"),
        (PIECES[1:], {}, "the single bytes"),
        ([*PIECES, b"th"], {}, "must be distinct"),
        (PIECES, {"tiktoken_special_tokens": ("<s>",)}, "include </s>"),
        (PIECES, {"tiktoken_num_special_tokens": 3}, "too few"),
    ],
    ids=range(5),
)
def test_mistakes_are_named(tmp_path, pieces, settings, message):
    with pytest.raises(UserError, match=message):
        build(write(tmp_path / "vocab.json", pieces), **settings)


def test_a_file_of_another_kind_is_named(tmp_path):
    (tmp_path / "f").write_text('{"model": {}}')
    with pytest.raises(UserError, match="not a TikTokenizer vocabulary"):
        build(f"{tmp_path}/f")


def test_it_preprocesses_trains_and_travels_in_the_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text(json.dumps({"text": TEXT}))
    flags = f"""--tokenizer-type TikTokenizer --tokenizer-model {write("vocab.json")} --vocab-size 282
        --tiktoken-pattern v1 --tiktoken-num-special-tokens 10 --tokenizer-special-tokens {" ".join(SPECIAL)}"""
    expected = build("vocab.json", tiktoken_pattern="v1", tiktoken_special_tokens=SPECIAL)
    assert main(f"preprocess --input in.jsonl --output-prefix c --append-eod {flags}".split()) == 0
    assert np.fromfile("c_text_document.bin", np.uint16).tolist() == [*expected.encode(TEXT), 4]
    run = """--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 --lr 1e-3
        --train-iters 1 --eval-iters 0 --train-data-path c_text_document --save run --distributed-backend gloo"""
    assert main(f"pretrain {run} {flags}".split()) == 0
    saved = build_tokenizer(TokenizerConfig("SavedTokenizer", "run/iter_0000001/tokenizer"))
    assert saved.fingerprint == expected.fingerprint
