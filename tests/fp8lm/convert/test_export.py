import json
from unittest import mock

import pytest
import sentencepiece
import torch

from megatron.fp8lm.checkpoint import Checkpoint
from megatron.fp8lm.config import parse
from megatron.fp8lm.convert import tokenizer_files
from megatron.fp8lm.preprocess import train_tokenizer_main
from megatron.fp8lm.tokenizer.sentence_piece import SentencePieceTokenizer
from tests import workers
from tests.fp8lm.checkpoint.launches import launch, opened
from tests.fp8lm.checkpoint.test_stock import stock_model, without_a_gpu
from tests.fp8lm.published import CHAT, imported, logits, publish, refusal, run, save_tokenizer
from tests.training_runs import LLAMA, PP, TINY, TP, ZERO

transformers = pytest.importorskip("transformers")
TOKENS = torch.randint(300, (2, 16), generator=torch.Generator().manual_seed(0))
ROPE = "--position-embedding-type rope"
WORDS = "embedding.word_embeddings.weight"


@pytest.mark.parametrize(
    ("flags", "ranks", "expected"),
    [
        (f"{ROPE} --bf16 --opt-level O4 {TP} {PP}", 4, "GPTNeoXForCausalLM"),
        (
            f"{ROPE} --rotary-percent 0.5 --rotary-base 500 --disable-bias-linear --apply-layernorm-1p",
            1,
            "GPTNeoXForCausalLM",
        ),
        ("--untie-embeddings-and-output-weights --opt-level O1", 1, "GPT2LMHeadModel"),
        (f"{LLAMA} --bf16 --opt-level O3 {ZERO}", 2, "LlamaForCausalLM"),
    ],
)
def test_a_trained_model_computes_the_same_in_transformers(flags, ranks, expected, tmp_path):
    launch(f"{flags} --init-method-std 0.1 --save {tmp_path}/run", 2, ranks)
    assert expected in run(f"export-hf --load {tmp_path}/run --output {tmp_path}/out --dtype fp32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(theirs, logits(f"--load {tmp_path}/run --no-bf16", TOKENS), atol=2e-5, rtol=0)


def test_gpt2s_vocabulary_saved_at_tp_2_exports_its_50257_rows(tmp_path):
    flags = "--vocab-size 50257 --num-layers 1 --hidden-size 16 --global-batch-size 2"
    saved = launch(f"{flags} {TP} --save {tmp_path}/two", 1, 2).final.values[WORDS, "master"]
    launch(f"{flags} --load {tmp_path}/two --save {tmp_path}/one")
    for name in ("two", "one"):
        run(f"export-hf --load {tmp_path}/{name} --output {tmp_path}/{name}-out")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-out")
        assert model.config.vocab_size == len(saved) == 50257
        assert torch.equal(model.get_input_embeddings().weight, saved)
    save_tokenizer(tmp_path / "other")
    other = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}/other"
    assert "another tokenizer" in refusal(f"export-hf --load {tmp_path}/two --output {tmp_path}/out {other}")


def _masters(flags):
    with opened(flags) as (trainer, _, _):
        return {entry.name: (entry.slot.master_values(), entry.slot.weight.dequantize()) for entry in trainer.entries}


@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
def test_fine_tuning_seeds_the_masters_from_the_files_bf16_values(level, tmp_path):
    model = imported("gpt2", tmp_path, dtype=torch.bfloat16)
    shape = "--max-position-embeddings 96 --tokenizer-type SavedTokenizer --vocab-size 259"
    tokenizer = f"--tokenizer-model {tmp_path}/checkpoint/iter_0000000/tokenizer"
    (held,) = workers.run(1, _masters, f"--load {tmp_path}/checkpoint {shape} {tokenizer} --bf16 --opt-level {level}")
    master, weight = held["decoder.layers.1.mlp.linear_fc1.weight"]
    values = model.transformer.h[1].mlp.c_fc.weight.float().t()
    assert (master.bfloat16().float() - values).norm() <= 1e-5 * values.norm()  # they are spread within BF16's rounding
    assert (weight - values).norm() > 0.02 * values.norm()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--normalization RMSNorm", "GELU with --normalization RMSNorm"),
        (f"{LLAMA} --rotary-percent 0.5", "--swiglu with --rotary-percent 0.5"),
    ],
)
def test_an_architecture_that_transformers_lacks_is_refused_by_name(flags, expected, tmp_path):
    launch(f"{flags} --save {tmp_path}/run")
    assert expected in refusal(f"export-hf --load {tmp_path}/run --output {tmp_path}/out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    imported("llama", folder)
    return folder / "checkpoint"


def test_a_wrong_mapping_exports_nothing(llama, tmp_path):
    from megatron.fp8lm.convert import mapping

    split = mapping.Rule.split

    def gate_for_up(rule, values):
        return split(rule, values.roll(96, 0) if rule.name.endswith("3.mlp.linear_fc1.weight") else values)

    with mock.patch.object(mapping.Rule, "split", gate_for_up):
        assert "the logits differ" in refusal(f"export-hf --load {llama} --output {tmp_path}/out")
    assert not (tmp_path / "out").exists()


def test_the_tokenizer_and_its_template_travel_and_a_killed_export_is_cleared(llama, tmp_path):
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial/model-00001-of-00002.safetensors").touch()
    run(f"export-hf --load {llama} --output {tmp_path}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (CHAT, 256)
    assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["model.safetensors"]


def test_a_damaged_checkpoint_is_not_exported(tmp_path):
    launch(f"--save {tmp_path}/run --no-save-optim", 2, save_at=(1, 2))
    shard = tmp_path / "run/iter_0000002/__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-5000])
    assert "iter_0000002/__0_0.distcp is cut short" in refusal(
        f"export-hf --load {tmp_path}/run --output {tmp_path}/out"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [None, {"model_type": "bpe", "byte_fallback": True}, {"model_type": "unigram"}])
def test_a_sentencepiece_model_gives_the_same_ids_in_transformers(options, tmp_path):
    if options is None:
        train_tokenizer_main(["--input", __file__, "--vocab-size", "500", "--output", f"{tmp_path}/sp.model"])
    else:
        size = {"vocab_size": 500, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(input=__file__, model_prefix=f"{tmp_path}/sp", **size, **options)
    ours = SentencePieceTokenizer((tmp_path / "sp.model").read_bytes(), "sp.model")
    files, ids = tokenizer_files.for_transformers(ours, 2048)
    for name, content in {**files, "config.json": b'{"model_type": "llama"}'}.items():
        (tmp_path / name).write_bytes(content)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    with open(__file__) as file:
        texts = [*file, "", " a  b ", "東京 🙂"]
    assert [theirs.encode(text) for text in texts] == [ours.encode_verbatim(text) for text in texts]
    assert theirs.decode(ours.encode("def test(x)")) == "def test(x)"
    assert ours.eod in ours.encode_verbatim("x</s>y")
    assert ids["eos_token_id"] == theirs.eos_token_id == ours.eod


def test_a_qkv_bias_with_a_tokenizer_that_is_not_qwens_is_exported_as_a_llama(tmp_path):
    publish("qwen2", tmp_path / "published", vocab_size=400, num_hidden_layers=1)
    train_tokenizer_main(["--input", __file__, "--vocab-size", "400", "--output", f"{tmp_path}/own/tokenizer.model"])
    run(f"import-hf --model {tmp_path}/published --tokenizer-model {tmp_path}/own --save {tmp_path}/checkpoint")
    said = run(f"export-hf --load {tmp_path}/checkpoint --output {tmp_path}/out")
    assert "LlamaForCausalLM" in said and "not a Qwen2, because" in said
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load(tmp_path / "out")(TOKENS).logits, load(tmp_path / "published")(TOKENS).logits)
    run(f"import-hf --model {tmp_path}/out --save {tmp_path}/again")
    first, second = (Checkpoint(tmp_path / name / "iter_0000000") for name in ("checkpoint", "again"))
    assert first.parameters.keys() == second.parameters.keys()
    assert all(torch.equal(first.values(name), second.values(name)) for name in first.parameters)


def _load_into_stock(folder, flags):
    import torch.distributed as dist
    from megatron.core import dist_checkpointing, parallel_state

    without_a_gpu()
    parallel_state.initialize_model_parallel(2)
    model = stock_model(parse(f"{TINY} {flags}".split(), 1).model)
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = dist_checkpointing.load({"model": model.sharded_state_dict(metadata=metadata)}, str(folder / "release"))
    model.load_state_dict(state["model"])
    assert state["checkpoint_version"] == 3.0
    with opened(f"{flags} {TP} --load {folder.parent}/run") as (trainer, _, _):
        ours = {e.name: e.slot.master_values().view(e.partition.local_shape).bfloat16() for e in trainer.entries}
    theirs = {key: value.data for key, value in model.named_parameters()}
    for key in {"embedding.word_embeddings.weight", "output_layer.weight"} & ours.keys() if dist.get_rank() else ():
        ours[key][300 - 256 :] = Checkpoint(folder / "release").values(key, range(300)).mean(0)  # and not zeros
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    return dist.get_rank(), len(ours)


@pytest.mark.parametrize("flags", ["", LLAMA], ids=["gpt", "llama"])
def test_stock_megatron_core_loads_an_export_under_another_layout(flags, tmp_path):
    launch(f"{flags} --bf16 --opt-level O1 {PP} --save {tmp_path}/run", 1, 2)
    run(f"export-hf --load {tmp_path}/run --output {tmp_path}/stock --format megatron-core")
    count = len(Checkpoint(tmp_path / "run/iter_0000001").parameters)
    assert workers.run(2, _load_into_stock, tmp_path / "stock", f"{flags} --bf16 --opt-level O1") == [
        (0, count),
        (1, count),
    ]
    assert json.loads((tmp_path / "stock/model.json").read_text())["vocab_size"] == 300


def test_a_stock_checkpoint_exports_with_its_flags(llama, tmp_path):
    run(f"export-hf --load {llama} --output {tmp_path}/stock --format megatron-core")
    command = f"export-hf --load {tmp_path}/stock --output {tmp_path}/out"
    assert "give its model's and its tokenizer's flags" in refusal(command)
    shape = f"{LLAMA.replace('--untie-embeddings-and-output-weights', '')} --num-layers 4 --hidden-size 64"
    shape += " --num-attention-heads 4 --max-position-embeddings 96 --norm-epsilon 1e-6"
    tokenizer = f"--tokenizer-type SavedTokenizer --tokenizer-model {tmp_path}/stock/tokenizer"
    run(f"{command} {shape} {tokenizer} --dtype fp32")
    tokens = TOKENS % 259
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    torch.testing.assert_close(theirs, logits(f"--load {llama}", tokens), atol=2e-5, rtol=0)
