"""Checkpoints to and from the installed megatron-core's own distributed checkpointing."""

import argparse
import io
import os
import pickle
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.fp8lm.checkpoint import Checkpoint, DamagedCheckpoint
from megatron.fp8lm.checkpoint.directory import TRACKER
from megatron.fp8lm.config import parse
from tests import workers
from tests.fp8lm.checkpoint.launches import SMALL, launch, opened, refusal
from tests.training_runs import LLAMA, TINY, TP

GPT = "--num-layers 2 --bf16 --opt-level O1"
LAYOUTS = {
    "gpt": (GPT, {}),
    "llama": (f"{GPT} {LLAMA}", {}),
    "llama_by_layer": (f"{GPT} {LLAMA}", {"singleton_local_shards": True}),
}


def without_a_gpu():
    warnings.simplefilter("ignore")
    mock.patch("torch.cuda.current_device", lambda: "cpu").start()
    mock.patch("torch.cuda.synchronize", lambda: None).start()


def stock_model(model):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_config import TransformerConfig

    shared = ("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "ffn_hidden_size")
    config = TransformerConfig(
        **{name: getattr(model, name) for name in (*shared, "normalization", "add_bias_linear")},
        gated_linear_unit=model.swiglu,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=model.normalization),
        vocab_size=512,
        max_sequence_length=model.max_position_embeddings,
        share_embeddings_and_output_weights=not model.untie_embeddings_and_output_weights,
        position_embedding_type=model.position_embedding_type.replace("rope", "none"),  # it has no weights
    ).bfloat16()


def _save_stock(root):
    """Returns each model's parameters as this rank held them."""
    from megatron.core import dist_checkpointing, parallel_state

    without_a_gpu()
    parallel_state.initialize_model_parallel(2)
    held = {}
    for name, (flags, options) in LAYOUTS.items():
        model = stock_model(parse(f"{TINY} {flags}".split(), 1).model)
        for key, parameter in model.named_parameters():
            torch.manual_seed(sum(key.encode()) + dist.get_rank() * getattr(parameter, "tensor_model_parallel", 0))
            parameter.data.normal_()
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        state = {"model": model.sharded_state_dict(metadata={"dp_cp_group": group, **options})}
        state["args"] = argparse.Namespace(lr=1.0)
        if name == "gpt":
            moment = torch.ones(4)
            state["optimizer"] = dist_checkpointing.ShardedTensor.from_rank_offsets(
                "optimizer.state.exp_avg", moment, (0, dist.get_rank(), 2)
            )
        (root / name / "iter_0000100").mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, root / name / "iter_0000100")
        (root / name / TRACKER).write_text("100")
        held[name] = {key: parameter.detach().float() for key, parameter in model.named_parameters()}
    return held


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    return root, workers.run(2, _save_stock, root)


def _local_masters(flags):
    with opened(flags) as (trainer, _, _):
        assert trainer.iteration == 0
        return {entry.name: entry.slot.master_values().view(entry.partition.local_shape) for entry in trainer.entries}


@pytest.mark.parametrize("name", LAYOUTS)
def test_stock_weights_seed_the_masters_with_their_own_values(stock, name):
    root, held = stock
    flags = f"{LAYOUTS[name][0]} {TP} --load {root / name} --finetune"
    for rank, masters in enumerate(workers.run(2, _local_masters, flags)):
        expected = {key: values.clone() for key, values in held[rank][name].items()}
        for key in {"embedding.word_embeddings.weight", "output_layer.weight"} & expected.keys():
            expected[key][300 - 256 * rank :] = 0  # the padding is not loaded
        rounded = {key: values.bfloat16().float() for key, values in masters.items()}  # they are spread off E4M3's ties
        torch.testing.assert_close(rounded, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--load {0}/gpt", "add --finetune"),
        ("--load {0}/gpt --no-load-optim --save {0}/gpt", "--save it elsewhere"),
        ("--load {0}/gpt --finetune --num-layers 3", "lacks decoder.layers.2."),
        ("--load {0}/gpt --finetune --num-layers 1", "holds decoder.layers.1."),
        ("--load {0}/gpt --finetune --vocab-size 600", "word_embeddings.weight has shape [512, 64]"),
    ],
)
def test_what_a_stock_checkpoint_cannot_give_is_refused(stock, flags, expected):
    assert expected in refusal(f"{GPT} {flags.format(stock[0])}")


class MakesDirectory:
    """Unpickling this without restriction leaves a trace."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_in_a_checkpoint_runs(stock, tmp_path):
    folder, trace = shutil.copytree(stock[0] / "llama" / "iter_0000100", tmp_path / "copy"), tmp_path / "trace"
    name, payload = "decoder.final_layernorm.weight", io.BytesIO()
    torch.save(MakesDirectory(trace), payload)
    (folder / "common.pt").write_bytes(payload.getvalue())
    assert "loaded the weights" in launch(f"{LAYOUTS['llama'][0]} --load {folder}").said

    checkpoint = Checkpoint(folder)
    windows = checkpoint._shards.tensors[f"weight.{name}"].windows
    chunk = windows[0].chunk._replace(file="common.pt", start=0, length=len(payload.getvalue()))
    windows[0] = windows[0]._replace(chunk=chunk)
    with pytest.raises(DamagedCheckpoint, match="holds no plain tensor"):
        checkpoint.values(name)

    (folder / ".metadata").write_bytes(pickle.dumps(MakesDirectory(trace)))
    with pytest.raises(DamagedCheckpoint, match=r"asks for posix\.mkdir"):
        Checkpoint(folder)
    assert not trace.exists()


def _load_with_megatron_core(folder):
    from megatron.core import dist_checkpointing

    without_a_gpu()
    tensors = dist_checkpointing.load_plain_tensors(str(folder))
    return {key: value.float() for key, value in tensors.items() if isinstance(value, torch.Tensor)}


def test_megatron_core_reads_our_tensors(tmp_path):
    saved = launch(f"{SMALL} {TP} --save {tmp_path}", 1, 2).final
    (tensors,) = workers.run(1, _load_with_megatron_core, tmp_path / "iter_0000001")
    name = "decoder.layers.1.mlp.linear_fc2.weight"  # each rank has one tile of each row
    for part in ("master", "exp_avg", "exp_avg_sq"):
        scales = tensors[f"{part}_scale.{name}"].flatten(1).repeat_interleave(128, 1)
        assert torch.equal(tensors[f"{part}.{name}"] * scales, saved.values[name, part])
