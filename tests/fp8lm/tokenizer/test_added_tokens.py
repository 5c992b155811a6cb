import json

import pytest

from megatron.fp8lm.cli import main
from megatron.fp8lm.convert.published import Published
from megatron.fp8lm.convert.tokenizer_files import for_transformers
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import tokenizer_from_files
from megatron.fp8lm.tokenizer.hugging_face import load_hugging_face
from tests.fp8lm.published import SPECIAL, save_tokenizer
from tests.training_runs import TINY, VOCABULARY

TEXT = "a <x> b<y>c <|end|> <|start|>"


def token(text, **options):
    return {"content": text, "special": True, "normalized": False, **options}


def declare(folder, configuration, **files):
    save_tokenizer(folder)
    files["tokenizer_config"] = json.loads((folder / "tokenizer_config.json").read_text()) | configuration
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


@pytest.mark.parametrize(
    ("configuration", "files"),
    [
        ({"added_tokens_decoder": {"260": token("<y>", special=False), "259": token("<x>", lstrip=True)}}, {}),
        ({"added_tokens_decoder": {"259": token("<x>"), "300": token("<y>")}, "eos_token": "<y>"}, {}),
        ({"added_tokens_decoder": {"258": token("<|end|>", rstrip=True)}}, {}),
        ({"pad_token": "<y>"}, {"added_tokens": {"<y>": 260, "<x>": 259}}),
        ({"additional_special_tokens": ["<x>"], "pad_token": "<y>"}, {}),
        ({}, {"special_tokens_map": {"sep_token": {"content": "<x>", "rstrip": True}}}),
    ],
)
def test_declared_tokens_get_transformers_ids_and_keep_them_in_an_export(configuration, files, tmp_path):
    load = pytest.importorskip("transformers").AutoTokenizer.from_pretrained
    folder = declare(tmp_path / "in", configuration, **files)
    theirs, ours = load(folder), tokenizer_from_files(load_hugging_face(folder).files())
    assert (ours.encode(TEXT), ours.vocab_size, ours.eod) == (theirs.encode(TEXT), len(theirs), theirs.eos_token_id)
    for name, content in for_transformers(ours, 96)[0].items():
        (tmp_path / name).write_bytes(content)
    again = load(tmp_path)
    assert again.encode(TEXT) == theirs.encode(TEXT)
    assert set(again.all_special_tokens) == set(theirs.all_special_tokens)


def test_a_definition_that_has_every_declared_token_keeps_its_fingerprint(tmp_path):
    decoder = {str(256 + number): token(text) for number, text in enumerate(SPECIAL)}
    plain, declared = declare(tmp_path / "a", {}), declare(tmp_path / "b", {"added_tokens_decoder": decoder})
    assert load_hugging_face(plain).fingerprint == load_hugging_face(declared).fingerprint


def test_tokens_that_move_or_have_no_embedding_are_named(tmp_path):
    folder = declare(tmp_path, {"added_tokens_decoder": {"270": token("<x>"), "271": token("<y>")}})
    tokenizer = Published(folder).tokenizer(260)
    assert tokenizer.vocab_size == 260
    assert "'<x>' is 259 and not 270" in tokenizer.notices[0] and "no embedding for: '<y>'" in tokenizer.notices[1]


@pytest.mark.parametrize("decoder", [["<x>"], {"first": token("<x>")}, {"259": {"content": 5}}])
def test_malformed_declarations_are_one_error(decoder, tmp_path):
    with pytest.raises(UserError, match="malformed"):
        load_hugging_face(declare(tmp_path, {"added_tokens_decoder": decoder}))


def test_a_run_that_was_trained_without_the_declared_tokens_resumes_under_the_same_flags(tmp_path, capsys):
    model = TINY.replace("--tokenizer-type NullTokenizer", "--tokenizer-type HuggingFaceTokenizer")
    model = model.replace(f"--vocab-size {VOCABULARY}", f"--tokenizer-model {declare(tmp_path / 'tokens', {})}")
    run = f"{model} --num-layers 1 --distributed-backend gloo --data-cache-path {tmp_path} --exit-interval 1"
    words = ["pretrain", *f"{run} --save {tmp_path}/run --load {tmp_path}/run".split()]
    assert main(words) == 0
    declare(tmp_path / "tokens", {"additional_special_tokens": ["<x>"]})
    assert main(words) == 0
    out = capsys.readouterr().out
    assert out.count("declared beside tokenizer.json are left out") == 1 and "resumed at iteration 1" in out
