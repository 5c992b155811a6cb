"""The flags that stock Megatron records in a checkpoint are used and checked, in both releases' layouts."""

import argparse
import enum
import io
import json

import pytest
import torch

from megatron.fp8lm.checkpoint import DamagedCheckpoint, shards
from megatron.fp8lm.checkpoint.megatron_format.arguments import recorded_arguments
from megatron.fp8lm.checkpoint.megatron_format.torch_dist import torch_dist_files
from megatron.fp8lm.config import parse
from tests.fp8lm.checkpoint.commands import RUN, fp8lm
from tests.fp8lm.checkpoint.test_stock import MakesDirectory

SHAPES = {
    "embedding.word_embeddings.weight": (128, 32),
    "decoder.final_layernorm.weight": (32,),
    "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight": (32,),
    "decoder.layers.0.self_attention.linear_qkv.weight": (96, 32),
    "decoder.layers.0.self_attention.linear_proj.weight": (32, 32),
    "decoder.layers.0.mlp.linear_fc1.layer_norm_weight": (32,),
    "decoder.layers.0.mlp.linear_fc1.weight": (128, 32),
    "decoder.layers.0.mlp.linear_fc2.weight": (32, 64),
    "optimizer.state.exp_avg": (4,),
}
LLAMA = "--position-embedding-type rope --normalization RMSNorm --swiglu --ffn-hidden-size 64 --disable-bias-linear"
TRAIN = "--micro-batch-size 1 --lr 1e-3 --train-iters 1 --mock-data"


class Backend(enum.Enum):
    AUTO = 5


RECORDED = {
    "num_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "group_query_attention": False,
    "num_query_groups": 1,
    "ffn_hidden_size": 64,
    "seq_length": 128,
    "max_position_embeddings": 256,
    "position_embedding_type": "rope",
    "rotary_base": 500000,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "layernorm_zero_centered_gamma": False,
    "swiglu": True,
    "add_bias_linear": False,
    "softmax_type": "vanilla",
    "tokenizer_type": "NullTokenizer",
    "vocab_size": 100,
    "padded_vocab_size": 128,
    "make_vocab_size_divisible_by": 128,
    "tensor_model_parallel_size": 1,
    "attention_backend": Backend.AUTO,
    "params_dtype": torch.bfloat16,
}


def write_stock(root, recorded, *, among_the_chunks=True):
    (folder := root / "iter_0000100").mkdir(parents=True)
    pieces = [shards.Piece(name, shape, (0,) * len(shape), 0.2 * torch.randn(shape)) for name, shape in SHAPES.items()]
    tensors = shards.write_shard(folder, 0, pieces)
    state = {} if recorded is None else {"args": argparse.Namespace(**recorded), "total": torch.ones(1)}
    torch.save([state], item := io.BytesIO())
    if among_the_chunks:
        objects = {"common_state/shard_0_1": shards.Chunk((), (), "__0_1.distcp", 0, item.tell(), None)}
        files = torch_dist_files(tensors, 100, objects) | {"__0_1.distcp": item.getvalue()}
        del files["common.pt"]
    else:
        files = torch_dist_files(tensors, 100, None, state)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("among_the_chunks", [False, True])
def test_use_checkpoint_args_takes_the_model_and_the_tokenizer_and_runs_no_code(tmp_path, among_the_chunks):
    write_stock(tmp_path, RECORDED | {"spec": MakesDirectory(tmp_path / "trace")}, among_the_chunks=among_the_chunks)
    taken = parse(f"--load {tmp_path} --finetune --use-checkpoint-args {TRAIN}".split())
    given = parse(f"{RUN} {LLAMA} --max-position-embeddings 256 --rotary-base 500000 --norm-epsilon 1e-6".split()[1:])
    assert (taken.model, taken.tokenizer) == (given.model, given.tokenizer)
    assert not (tmp_path / "trace").exists()


def test_an_export_needs_no_flags(tmp_path):
    write_stock(tmp_path / "stock", RECORDED)
    status, printed = fp8lm(f"export-hf --load {tmp_path}/stock --output {tmp_path}/out --format megatron-core")
    assert status == 0, printed
    model = json.loads((tmp_path / "out/model.json").read_text())
    assert (model["rotary_base"], model["norm_epsilon"], model["vocab_size"]) == (500000, 1e-6, 100)


def test_the_export_of_a_checkpoint_that_records_nothing_takes_the_flag_that_it_asks_for(tmp_path):
    write_stock(tmp_path / "stock", None)
    command = f"export-hf --load {tmp_path}/stock --output {tmp_path}/out --format megatron-core {LLAMA} --num-layers 1"
    command += " --hidden-size 32 --num-attention-heads 2 --vocab-size 100"
    assert fp8lm(command) == (2, "fp8lm: error: --seq-length is required\n")
    status, printed = fp8lm(f"{command} --seq-length 16")
    assert (status, "records no settings" in printed) == (0, True)


@pytest.mark.parametrize(
    ("recorded", "flags", "status", "expected"),
    [
        (RECORDED, "--finetune", 0, "rotary_base was 500000 and is 10000"),
        (RECORDED | {"make_vocab_size_divisible_by": 8}, "--finetune", 0, "--padded-vocab-size 128"),
        (RECORDED | {"spec": ["own", "layer"]}, "--finetune", 0, "from --spec ['own', 'layer']"),
        (RECORDED, "", 2, "add --finetune"),
        (RECORDED, "--finetune --apply-layernorm-1p", 2, "apply_layernorm_1p was False and is True"),
        (RECORDED, "--finetune --num-attention-heads 4", 2, "num_attention_heads was 2 and is 4"),
        (RECORDED | {"rotary_interleaved": True}, "--finetune", 2, "rotary_interleaved = True, which fp8-lm does not"),
        (RECORDED | {"position_embedding_type": "mrope"}, "--finetune", 2, "position_embedding_type = 'mrope'"),
        (None, "--finetune --num-layers 2", 2, "lacks decoder.layers.1."),
        (None, "--finetune --use-checkpoint-args", 2, "records no model"),
    ],
)
def test_the_flags_are_checked_against_the_record_by_a_run_and_by_a_dry_run(
    tmp_path, recorded, flags, status, expected
):
    write_stock(tmp_path, recorded)
    for mode in ("", "--dry-run"):
        ended, printed = fp8lm(f"{RUN} {LLAMA} --train-iters 1 --load {tmp_path} {flags} {mode}")
        assert ended == status and expected in printed, printed


def test_a_record_that_cannot_be_read_is_damage(tmp_path):
    folder = write_stock(tmp_path, RECORDED, among_the_chunks=False)
    (folder / "common.pt").write_bytes((folder / "common.pt").read_bytes()[:200])
    with pytest.raises(DamagedCheckpoint, match="cannot be read"):
        recorded_arguments(folder)
