import pytest
import torch

from benchmarks.in_process import open_saved, saved_logits
from megatron.fp8lm.inference import kv_cache, sampling
from megatron.fp8lm.inference.sampling import Sampling, generate
from megatron.fp8lm.model.attention import rotate
from megatron.fp8lm.model.layer import Layer, SelfAttention
from megatron.fp8lm.preprocess import train_tokenizer_main
from megatron.fp8lm.tokenizer.hugging_face import load_hugging_face
from megatron.fp8lm.tokenizer.sentence_piece import SentencePieceTokenizer
from tests import workers
from tests.fp8lm.checkpoint.launches import opened
from tests.fp8lm.published import _call, save_tokenizer
from tests.training_runs import GEMMA3, LLAMA, PP, TP, sample

MODELS = {
    "learned": "",
    "rotary": LLAMA,
    "windows": f"{GEMMA3} --rotary-percent 0.5",
    "gated": "--position-embedding-type rope --spec examples.gated_attention GatedLayer",
}
PIECES = 6, 1, 1, 3, 1, 1, 1, 1, 1


class ShiftingLayer(Layer):
    """Its MLP also reads the token before."""

    def plain(self, x, packing):
        x = x + self.self_attention(self.input_layernorm(x), packing)
        return x + self.mlp(self.pre_mlp_layernorm(x + torch.cat([0 * x[:1], x[:-1]])))


class OwnPositions(SelfAttention):
    def attend(self, x, packing):
        q, k, v = self.project(x)
        return self.core_attention(rotate(q, *self.own), rotate(k, *self.own), v, packing)


class OwnPositionsLayer(Layer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.self_attention = OwnPositions(self.context, None, fp8=self.fp8)
        self.self_attention.own = self.rotary and (self.rotary.cos, self.rotary.sin)


def save(flags, folder):
    with opened(f"{flags} --num-layers 2 --init-method-std 0.15 --save {folder}") as (trainer, checkpoints, _):
        trainer.iteration = 1
        checkpoints.save(trainer, "data")
    spec = flags[flags.index("--spec") :] if "--spec" in flags else ""
    return f"--load {folder} {spec} --distributed-backend gloo"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save(flags, tmp_path_factory.mktemp(name)) for name, flags in MODELS.items()}


def _errors(variants):
    """On the last stage, the relative error of the logits that come a few tokens at a time."""
    errors, tokens = [], torch.stack([sample(index, 15) for index in range(2)])
    for flags in variants:
        with open_saved(flags) as model:
            assert model.can_cache
            whole, cache = saved_logits(model, tokens), model.new_cache()
            pieces = [model.hidden(piece, cache) for piece in tokens.split(PIECES, 1)]
            if whole is not None:
                cached = torch.cat(list(model.logits(torch.cat(pieces, 1).flatten(0, 1)))).view_as(whole)
                errors.append(float((cached - whole).norm() / whole.norm()))
    return errors


def test_cached_logits_are_those_of_the_whole_sequence(saved, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_SPARE", 1)
    assert max(_errors(f"{flags} --no-bf16" for flags in saved.values())) < 1e-5
    levels = [f"{saved['windows']} --opt-level O{level}" for level in range(5)]
    assert max(_errors([*levels, f"{saved['learned']} --opt-level O4", f"{saved['gated']} --opt-level O4"])) < 0.02


def test_the_cache_is_divided_like_the_model(saved):
    variants = [f"{saved[name]} {TP} {PP} --no-bf16" for name in ("learned", "gated")]
    *exact, rounded = workers.run(4, _errors, [*variants, f"{saved['windows']} {TP} {PP} --opt-level O4"])[-1]
    assert max(exact) < 1e-5 and rounded < 0.02


def test_each_token_passes_once_and_the_text_is_the_same_beyond_the_sequence_length(saved):
    with open_saved(f"{saved['learned']} --no-bf16") as model:
        passed = []
        model._chunk.register_forward_pre_hook(lambda _, inputs: passed.append(inputs[0].shape[1]))
        cached, plain = (
            list(generate(model, [1, 2, 3], Sampling(16, 1.0, kv_cache=on), set())) for on in (True, False)
        )
    assert cached == plain and len(set(cached)) > 5
    assert passed == [3, *[1] * 13, 16, 16, *range(3, 17), 16, 16]


def test_a_windows_cache_does_not_grow():
    entry = kv_cache._Entry(window=4)
    for position in range(1000):
        keys, _ = entry.extended(*torch.full((2, 1, 1, 1, 1), position))
    assert keys.flatten().tolist() == [996, 997, 998, 999] and entry._buffer.shape[1] < 300


@pytest.mark.parametrize("layer", ["ShiftingLayer", "OwnPositionsLayer"])
def test_a_layer_that_the_cache_cannot_serve_goes_without_and_says_so(layer, tmp_path):
    flags = save(f"--position-embedding-type rope --spec {__name__} {layer}", tmp_path)
    (status, text, notes), plain = (
        _call(f"generate {flags} --max-new-tokens 8 {more}") for more in ("", "--no-kv-cache")
    )
    assert (status, text) == plain[:2] == (0, text) and sampling.NO_CACHE in notes and sampling.NO_CACHE not in plain[2]


def test_text_in_pieces_is_the_text_decoded_whole(tmp_path):
    save_tokenizer(tmp_path)
    train_tokenizer_main(["--input", __file__, "--vocab-size", "400", "--output", f"{tmp_path}/sp.model"])
    for tokenizer in load_hugging_face(str(tmp_path)), SentencePieceTokenizer((tmp_path / "sp.model").read_bytes(), ""):
        ids = tokenizer.encode("the text of naïve 日本語のテキスト 🙂🙂 and            more of the text " * 3)
        decoder = sampling._Decoder(tokenizer, ids[:1])
        assert tokenizer.decode(ids[:1]) + "".join(map(decoder.add, ids[1:])) + decoder.rest() == tokenizer.decode(ids)
        assert len(decoder._ids) < 20
