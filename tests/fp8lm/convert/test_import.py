import json
import shutil

import pytest
import torch

from megatron.fp8lm.checkpoint import Checkpoint
from megatron.fp8lm.convert.published import Published
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.preprocess import train_tokenizer_main
from tests.fp8lm.checkpoint.test_stock import MakesDirectory
from tests.fp8lm.published import (
    MODELS,
    VOCABULARY,
    imported,
    logits,
    logits_of_each,
    publish,
    refusal,
    run,
    write_lines,
)
from tests.training_runs import PP, TP

safetensors = pytest.importorskip("safetensors.torch")
TOKENS = torch.randint(VOCABULARY, (2, 60), generator=torch.Generator().manual_seed(0))


def tensors_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in safetensors.load_file(path).items()}


def assert_same_logits(found, model):
    torch.testing.assert_close(found, model(TOKENS).logits[..., :VOCABULARY], atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_transformers_and_the_weights_come_back(name, tmp_path):
    model = imported(name, tmp_path, shard="200KB")
    assert_same_logits(logits(f"--load {tmp_path}/checkpoint", TOKENS), model)
    run(f"export-hf --load {tmp_path}/checkpoint --output {tmp_path}/again --shard-gigabytes 0.0003")
    assert len(list(tmp_path.glob("again/*.safetensors"))) > 1
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "published"), rtol=0, atol=0)


def test_logits_are_the_same_under_tensor_and_pipeline_parallelism(tmp_path):
    names = "gpt2", "llama3", "mistral", "qwen3_long", "olmo2", "gemma3", "mixtral", "qwen3_moe", "olmoe"
    models = [imported(name, tmp_path / name) for name in names]
    variants = [f"--load {tmp_path}/{name}/checkpoint {TP} {PP}" for name in names]
    for found, model in zip(logits_of_each(variants, TOKENS, ranks=4), models, strict=True):
        assert_same_logits(found, model)


def test_experts_that_were_saved_in_one_tensor_import_alike(tmp_path):
    model = publish("mixtral", tmp_path / "published")
    model.save_pretrained(tmp_path / "published", save_original_format=False)
    assert tensors_in(tmp_path / "published")["model.layers.0.mlp.experts.down_proj"].dim() == 3
    run(f"import-hf --model {tmp_path}/published --save {tmp_path}/checkpoint")
    assert_same_logits(logits(f"--load {tmp_path}/checkpoint", TOKENS), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_keep_their_dtype_and_bits(dtype, tmp_path):
    imported("llama", tmp_path, dtype=dtype)
    run(f"export-hf --load {tmp_path}/checkpoint --output {tmp_path}/again")
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "published"), rtol=0, atol=0)


def test_spare_embeddings_survive_import_training_tuning_and_export(tmp_path):
    model = imported("qwen2", tmp_path, vocab_size=320, num_hidden_layers=1)
    torch.testing.assert_close(logits(f"--load {tmp_path}/checkpoint", TOKENS), model(TOKENS).logits, atol=2e-5, rtol=0)
    run(f"generate --load {tmp_path}/checkpoint --temperature 100 --max-new-tokens 40")  # it picks no spare row
    shape = """--num-layers 1 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 96 --group-query-attention
        --num-query-groups 2 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
        --add-qkv-bias --untie-embeddings-and-output-weights --seq-length 96 --norm-epsilon 1e-6"""
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}/published"
    still = "--lr 1e-30 --train-iters 1 --eval-iters 0 --micro-batch-size 1"
    training = f"pretrain --load {tmp_path}/checkpoint {shape} {tokenizer} --mock-data {still}"
    assert "below the tokenizer's 259" in refusal(f"{training} --padded-vocab-size 200")
    assert f"{model.num_parameters():,} parameters" in run(f"{training} --save {tmp_path}/trained")
    data = write_lines(tmp_path / "chat.jsonl", [{"instruction": "Q", "output": "A", "source": "web"}])
    said = run(f"sft --load {tmp_path}/trained --save {tmp_path}/tuned --data-path {data} --split 1 --no-bf16 {still}")
    assert said.count("a record's 'source' in 1 record") == 1
    assert "Qwen2ForCausalLM" in run(f"export-hf --load {tmp_path}/tuned --output {tmp_path}/again")
    assert json.loads((tmp_path / "again/config.json").read_text())["vocab_size"] == 320
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "published"), rtol=0, atol=0)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return publish("gpt2", folder), folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "published")


def test_an_old_pickled_file_with_masks_and_no_prefix_is_read(original, folder, tmp_path):
    state = {key.removeprefix("transformer."): values for key, values in original[0].state_dict().items()}
    torch.save(state | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text("\ufeff" + (folder / "config.json").read_text().replace("\n", "\r\n"))
    run(f"import-hf --model {folder} --save {tmp_path}/checkpoint")
    assert_same_logits(logits(f"--load {tmp_path}/checkpoint", TOKENS), original[0])


def test_a_head_that_differs_is_kept_though_the_config_ties_it(folder, tmp_path):
    head = torch.randn(VOCABULARY, 64)
    safetensors.save_file(tensors_in(folder) | {"lm_head.weight": head}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    run(f"import-hf --model {folder} --save {tmp_path}/checkpoint")
    assert torch.equal(Checkpoint(tmp_path / "checkpoint/iter_0000000").values("output_layer.weight"), head)


def test_a_pickle_runs_no_code(folder, tmp_path):
    (folder / "model.safetensors").unlink()
    torch.save({"wte.weight": MakesDirectory(tmp_path / "trace")}, folder / "pytorch_model.bin")
    assert "more than plain tensors" in refusal(f"import-hf --model {folder} --save {tmp_path}/checkpoint")
    assert not (tmp_path / "trace").exists()


_LLAMA = {"model_type": "llama", "intermediate_size": 8, **MODELS["llama"][1]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "mamba"}, "'mamba', which is not supported"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"n_layer": "4"}, "n_layer must be a whole number"),
        ({"n_layer": 5}, "lacks transformer.h.4.ln_1.weight"),
        ({"n_layer": 3}, "holds transformer.h.3."),
        ({"n_positions": 64}, "wpe.weight has shape [96, 64]"),
        ({"vocab_size": 100}, "too few for its tokenizer's 259"),
        ({**_LLAMA, "rope_scaling": {"type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({**_LLAMA, "rope_scaling": {"type": "linear"}}, "factor must be a number, not None"),
        ({**_LLAMA, "model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types must be"),
        ({**_LLAMA, "model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ({**_LLAMA, "mlp_bias": True}, "attention_bias is False"),
        ({**_LLAMA, "model_type": "gpt_neox"}, "use_parallel_residual is True"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(folder, tmp_path, changes, expected):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    assert expected in refusal(f"import-hf --model {folder} --save {tmp_path}/checkpoint")
    assert not (tmp_path / "checkpoint").exists()


def test_damaged_weights_leave_no_checkpoint(folder, tmp_path):
    command, file = f"import-hf --model {folder} --save {tmp_path}/checkpoint", folder / "model.safetensors"
    state = {name: values.clone() for name, values in tensors_in(folder).items()}
    state["transformer.h.2.ln_1.bias"][3] = torch.nan
    safetensors.save_file(state, file)
    assert "transformer.h.2.ln_1.bias holds a NaN" in refusal(command)
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == [".lock"]
    file.write_bytes(file.read_bytes()[:-100])
    assert "cut short" in refusal(command)


def test_nothing_is_overwritten(folder, tmp_path):
    saved = tmp_path / "checkpoint"
    run(f"import-hf --model {folder} --save {saved}")
    assert "already holds a checkpoint" in refusal(f"import-hf --model {folder} --save {saved}")
    training = "--use-checkpoint-args --mock-data --micro-batch-size 1 --lr 1e-3 --train-iters 1"
    assert "--save it elsewhere" in refusal(f"pretrain --load {saved} --save {saved} {training}")
    assert "is not empty" in refusal(f"export-hf --load {saved} --output {folder}")


def test_a_tokenizer_without_a_definition_keeps_its_start_its_end_and_its_added_tokens(tmp_path):
    model = tmp_path / "tokenizer.model"
    train_tokenizer_main(["--input", __file__, "--vocab-size", "400", "--output", str(model)])
    bare = Published(str(tmp_path)).tokenizer()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|end|>": 400}))
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({**config, "add_prefix_space": False}))
    tokenizer = Published(str(tmp_path)).tokenizer()
    assert (tokenizer.vocab_size, tokenizer.eod) == (401, 400)
    assert tokenizer.encode("the model<|end|>") == [bare.special_tokens()["<s>"], *bare.encode("the model"), 400]


def test_a_tokenizer_that_needs_its_own_code_is_refused_and_none_runs(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"its own format")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="Transformers could not make one"):
        Published(str(tmp_path)).tokenizer()
    assert not (tmp_path / "ran").exists()


def test_a_multimodal_gemma_gives_its_language_model_in_bf16_and_its_image_token_is_left_out(tmp_path):
    source = tmp_path / "published"
    # The square root of this width is no BF16 number, and the tokenizer's last token has no embedding.
    publish("gemma3", source, dtype=torch.bfloat16, hidden_size=72, vocab_size=VOCABULARY - 1, num_hidden_layers=2)
    language = {name: values.clone() for name, values in tensors_in(source).items()}
    whole = {f"language_model.{name}": values for name, values in language.items()}
    safetensors.save_file(whole | {"vision_tower.weight": torch.ones(3)}, source / "model.safetensors")
    text = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    said = run(f"import-hf --model {source} --save {tmp_path}/checkpoint")
    assert "left out the vision tower" in said and "no embedding for: '<|end|>'" in said
    assert "Gemma3ForCausalLM" in run(f"export-hf --load {tmp_path}/checkpoint --output {tmp_path}/again")
    torch.testing.assert_close(tensors_in(tmp_path / "again"), language, rtol=0, atol=0)


def test_a_bias_on_attentions_output_alone_is_refused(tmp_path):
    publish("qwen3", tmp_path / "published", attention_bias=True, num_hidden_layers=1)
    assert "o_proj.bias is not zero" in refusal(f"import-hf --model {tmp_path}/published --save {tmp_path}/checkpoint")


def test_an_import_goes_on_at_a_longer_context_with_yarn_and_exports_that(tmp_path):
    transformers = pytest.importorskip("transformers")
    imported("ministral", tmp_path)
    training = f"""pretrain --load {tmp_path}/checkpoint --use-checkpoint-args --mock-data --lr 1e-3 --train-iters 1
        --eval-iters 0 --micro-batch-size 1 --seq-length 128 --max-position-embeddings 128"""
    assert "another architecture: qk_layernorm was False" in refusal(f"{training} --qk-layernorm")
    yarn = """--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 32
        --mscale 0.7 --no-yarn-correction-range-round-to-int"""
    said = run(f"{training} {yarn} --save {tmp_path}/long")
    assert "was rope and is yarn" in said and "interpolation_factor was 2.5 and is None" in said
    assert "window" not in "".join(line for line in said.splitlines() if "differs" in line)
    run(f"export-hf --load {tmp_path}/long --output {tmp_path}/out")
    run(f"import-hf --model {tmp_path}/out --save {tmp_path}/again")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for name in ("long", "again"):
        assert_same_logits(logits(f"--load {tmp_path}/{name}", TOKENS), theirs)
