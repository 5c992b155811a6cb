"""FP8 checkpoints for serving, out and in. Transformers is the judge of the format."""

import json

import pytest
import torch

from megatron.fp8lm.checkpoint import Checkpoint
from megatron.fp8lm.convert import fp8_export
from megatron.fp8lm.convert.mapping import rules
from tests import workers
from tests.fp8lm.checkpoint.launches import opened
from tests.fp8lm.published import publish, refusal, run
from tests.training_runs import LLAMA, TP, VOCABULARY, ZERO, assemble, batches_for, pieces

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from safetensors.torch import load_file, save_file  # noqa: E402

MODEL = f"{LLAMA} --num-layers 1 --hidden-size 256 --ffn-hidden-size 256 --kv-channels 128 --global-batch-size 4 --bf16"
OWN, MOVED, WIDE = "hold the run's own bytes and scales", "do not line up with the run's", "stay wide, because"
ALL = "7 matrices (q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj)"
RUNS = {  # on two ranks, with what the export must say
    "O4": (f"--opt-level O4 {ZERO}", f"{ALL} {OWN}"),
    "O3 at TP=2": (f"--opt-level O3 {TP}", f"{ALL} {OWN}"),
    "O1, one scale": (f"--opt-level O1 --fp8-recipe delayed {TP}", f"{ALL} {OWN}"),
    "O2, narrow heads and shards": (f"--opt-level O2 --kv-channels 64 --ffn-hidden-size 384 {TP}", MOVED),
    "O4, a wide layer": (
        "--opt-level O4 --num-layers 2 --pipeline-model-parallel-size 2 --first-last-layers-bf16 "
        "--num-layers-at-end-in-bf16 0 --embedding-weight-format e4m3",
        f"{ALL} {WIDE} the run kept",
    ),
    "narrow keys": ("--opt-level O4 --kv-channels 32", f"3 matrices (q_proj, k_proj, v_proj) {WIDE}"),
    "192": ("--opt-level O4 --hidden-size 192", f"{ALL} {WIDE}"),
    "576": ("--opt-level O3 --hidden-size 576 --kv-channels 64", f"{ALL} {WIDE}"),
}
MIXTURES = {
    "experts at EP=2": ("--opt-level O4 --num-experts 4 --expert-model-parallel-size 2", f"w1, w3, w2) {OWN}"),
    "divided experts": (f"--opt-level O3 --num-experts 2 {TP}", f"w1, w3, w2) {OWN}"),
    "narrow experts": ("--opt-level O4 --num-experts 2 --moe-ffn-hidden-size 96", f"6 matrices (w1, w3, w2) {WIDE}"),
}


def _train(folder):
    weights = []
    for index, (flags, _) in enumerate((RUNS | MIXTURES).values()):
        with opened(f"{MODEL} {flags} --save {folder}/{index}") as (trainer, checkpoints, _):
            for entry in trainer.entries:  # rows of several sizes, so that blocks have different scales
                rows = torch.arange(entry.slot.rows)[:, None] + trainer.topology.tp_rank * 64
                values = entry.slot.weight.dequantize()
                if entry.partition.axis is not None:
                    entry.slot.assign(values * 2.0 ** (rows // 64 % 3))
            trainer.train_step(batches_for(trainer))
            checkpoints.save(trainer, "data")
            weights.append(pieces(trainer))
    return weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each run's checkpoint, and the weights that its GEMMs would read next."""
    folder = tmp_path_factory.mktemp("runs")
    by_run = zip(RUNS | MIXTURES, *workers.run(2, _train, folder), strict=True)
    return {name: (folder / str(index), assemble(by_rank)) for index, (name, *by_rank) in enumerate(by_run)}


def mapping_of(checkpoint):
    return rules("llama", Checkpoint(checkpoint / "iter_0000001").config().model, VOCABULARY)


@pytest.mark.parametrize("name", RUNS)
def test_transformers_loads_the_weights_that_the_run_multiplied(name, trained, tmp_path):
    checkpoint, weights = trained[name]
    said = run(f"export-hf --load {checkpoint} --output {tmp_path}/out --dtype fp8")
    assert RUNS[name][1] in said
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    files, saved = load_file(tmp_path / "out/model.safetensors"), Checkpoint(checkpoint / "iter_0000001")
    changed = 0
    for rule in mapping_of(checkpoint):
        wide = ".layers." in rule.name and files[next(iter(rule.parts))].dtype is torch.bfloat16
        for part, expected in rule.split((saved.values(rule.name) if wide else weights[rule.name]).bfloat16()):
            changed += int((model.get_parameter(part) != expected).sum())
            torch.testing.assert_close(model.get_parameter(part), expected, rtol=0, atol=1e-5)
    assert changed == sum(int(line.split()[-3]) for line in said.splitlines() if MOVED in line) < 200

    # With a GPU, Transformers keeps in FP8 every linear layer that the config does not list.
    scaled = {key.removesuffix(".weight_scale_inv") for key in files}
    linears = {key for key, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    settings = json.loads((tmp_path / "out/config.json").read_text()).get("quantization_config")
    if name in ("192", "576"):
        assert settings is None and not linears & scaled and "no matrix is left for FP8" in said
    else:
        assert set(settings["modules_to_not_convert"]) == set(settings["ignored_layers"]) == linears - scaled


@pytest.mark.parametrize("name", MIXTURES)
def test_transformers_loads_the_experts_that_the_run_multiplied(name, trained, tmp_path):
    from transformers.quantizers.quantizers_utils import should_convert_module

    checkpoint, weights = trained[name]
    assert MIXTURES[name][1] in run(f"export-hf --load {checkpoint} --output {tmp_path}/out --dtype fp8")
    mixture = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[0].mlp
    saved, wide = Checkpoint(checkpoint / "iter_0000001"), name == "narrow experts"
    for ours, theirs in {
        "experts.linear_fc1": "experts.gate_up_proj",
        "experts.linear_fc2": "experts.down_proj",
    }.items():
        key = f"decoder.layers.0.mlp.{ours}.weight"
        expected = saved.values(key) if wide else weights[key]
        assert torch.equal(mixture.get_parameter(theirs).flatten(0, 1), expected.bfloat16())
    assert torch.equal(mixture.gate.weight, saved.values("decoder.layers.0.mlp.router.weight").bfloat16())
    skipped = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert should_convert_module("model.layers.0.mlp.experts", skipped) != wide


def test_the_files_hold_the_checkpoints_bytes_and_scales_and_import_again(trained, tmp_path):
    checkpoint, _ = trained["O4"]
    run(f"export-hf --load {checkpoint} --output {tmp_path}/out --dtype fp8 --shard-gigabytes 0.0005")
    files = {
        key: tensor for path in (tmp_path / "out").glob("*.safetensors") for key, tensor in load_file(path).items()
    }
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in files.values())
    assert set(index["weight_map"]) == set(files)
    saved = Checkpoint(checkpoint / "iter_0000001")
    stored = saved.stored("decoder.layers.0.self_attention.linear_qkv.weight", "weight", 0, range(1024))
    keys = "model.layers.0.self_attn.k_proj.weight"  # the third block of rows in each group of four
    assert torch.equal(
        files[keys].view(torch.uint8), stored.data.view(torch.uint8).view(8, 128, -1)[2::4].flatten(0, 1)
    )
    assert torch.equal(files[f"{keys}_scale_inv"], stored.scale[2::4])

    publish("llama", tmp_path / "tokenizer")
    run(f"import-hf --model {tmp_path}/out --tokenizer-model {tmp_path}/tokenizer --save {tmp_path}/back")
    back = Checkpoint(tmp_path / "back/iter_0000000")
    for name in saved.parameters:
        assert torch.equal(back.values(name), saved.multiplied(name).bfloat16().float())


def test_an_export_that_transformers_would_misread_does_not_appear(trained, tmp_path, monkeypatch):
    def doubled(self, rule, tensors=fp8_export.Fp8Export.tensors):
        return {key: 2 * each if key.endswith("_inv") else each for key, each in tensors(self, rule).items()}

    monkeypatch.setattr(fp8_export.Fp8Export, "tensors", doubled)
    assert "decodes model.layers.0" in refusal(
        f"export-hf --load {trained['O4'][0]} --output {tmp_path}/out --dtype fp8"
    )
    assert not (tmp_path / "out").exists()
    assert "--dtype fp8 needs --format transformers" in refusal(
        f"export-hf --load {trained['O4'][0]} --output {tmp_path}/out --dtype fp8 --format megatron-core"
    )


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "gpt_neox",
        "llama3",
        "mistral",
        "qwen2",
        "qwen3",
        "olmo2",
        "gemma3",
        "arcee",
        "mixtral",
        "qwen3_moe",
        "olmoe",
    ],
)
def test_a_wide_model_of_each_family_is_rounded_once_unless_it_is_gpt2_and_imports_again(name, tmp_path):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {} if name == "gpt2" else {"intermediate_size": 128} | ({} if name == "gpt_neox" else {"head_dim": 64})
    sizes |= {"moe_intermediate_size": 256} if name == "qwen3_moe" else {}
    original = publish(name, tmp_path / "wide", **sizes)
    run(f"import-hf --model {tmp_path}/wide --save {tmp_path}/checkpoint")
    expected = "Conv1D" if name == "gpt2" else "are rounded to it here"
    assert expected in run(f"export-hf --load {tmp_path}/checkpoint --output {tmp_path}/out --dtype fp8")
    loaded = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").named_parameters())
    for key, values in original.named_parameters():
        error = float(((loaded[key] - values).norm() / values.norm()).detach())
        rounded = ".layers." in key and values.dim() > 1 and ".gate." not in key
        assert 0.02 < error < 0.03 if rounded else error == 0
    run(f"import-hf --model {tmp_path}/out --save {tmp_path}/back")
    run(f"export-hf --load {tmp_path}/back --output {tmp_path}/decoded")
    decoded = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoded").named_parameters())
    torch.testing.assert_close(decoded, loaded, rtol=0, atol=0)


def quantised(folder, block, scale_dtype, **settings):
    """A published Llama with ragged blocks, rewritten in FP8 block by block. Returns what its matrices stand for."""
    publish("llama", folder, torch.bfloat16, hidden_size=192, num_hidden_layers=1, intermediate_size=136)
    tensors, meant = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        wide = tensors[key].float() * torch.linspace(1, 9, len(tensors[key]))[:, None]
        height, width = block or wide.shape
        scales = torch.tensor([[each.abs().max() / 448 for each in row.split(width, 1)] for row in wide.split(height)])
        scales = scales.log2().ceil().exp2() if scale_dtype.itemsize == 1 else scales.to(scale_dtype).float()
        spread = torch.kron(scales, torch.ones(height, width))[: len(wide), : wide.shape[1]]
        tensors[key] = (wide / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        meant[key] = tensors[key].float() * spread
        written = (
            (scales.log2() + 127).byte().view(scale_dtype) if scale_dtype.itemsize == 1 else scales.to(scale_dtype)
        )
        if block is None:
            tensors |= {f"{key}_scale": written[0, 0], key.replace(".weight", ".input_scale"): torch.tensor(1.0)}
        else:
            tensors[f"{key}_scale_inv"] = written
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return meant


@pytest.mark.parametrize(
    ("block", "scale_dtype"),
    [
        ([128, 128], torch.float32),
        ([128, 128], torch.bfloat16),
        ([128, 128], torch.float8_e8m0fnu),
        ([32, 64], torch.uint8),
        (None, torch.float32),
    ],
)
def test_an_fp8_model_imports_as_the_values_that_it_stands_for(block, scale_dtype, tmp_path):
    meant = quantised(tmp_path / "fp8", block, scale_dtype)
    said = run(f"import-hf --model {tmp_path}/fp8 --save {tmp_path}/checkpoint")
    assert "decoded 7 FP8 matrices" in said and ("left out 7 fixed scales" in said) == (block is None)
    checkpoint = Checkpoint(tmp_path / "checkpoint/iter_0000000")
    for rule in rules("llama", checkpoint.config().model, 259):
        if meant.keys() >= rule.parts.keys():
            assert torch.equal(checkpoint.values(rule.name), rule.join(meant.pop))
    assert not meant


@pytest.mark.parametrize(
    ("settings", "scale", "expected"),
    [
        ({"weight_block_size": [64, 128]}, 1.0, "by the weight_block_size"),
        ({"weight_block_size": [128]}, 1.0, "two positive whole numbers"),
        ({"quant_method": "compressed-tensors"}, 1.0, "quantised"),
        ({}, None, "with a model.layers.0.mlp.up_proj.weight_scale_inv beside it"),
        ({}, torch.nan, "holds a NaN"),
    ],
)
def test_a_damaged_fp8_model_is_refused_by_its_fault(settings, scale, expected, tmp_path):
    quantised(tmp_path, [128, 128], torch.float32, **settings)
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight_scale_inv"
    tensors = {name: each.clone() for name, each in tensors.items() if name != key or scale}
    save_file(tensors | ({key: tensors[key] * scale} if scale else {}), tmp_path / "model.safetensors")
    assert expected in refusal(f"import-hf --model {tmp_path} --save {tmp_path}/checkpoint")
