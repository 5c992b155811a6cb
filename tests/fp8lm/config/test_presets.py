import pytest
import torch

from megatron.fp8lm.config.presets import PRESETS
from tests.fp8lm.command_lines import refusal, resolved

SHRINK = """--num-layers 2 --hidden-size 128 --num-attention-heads 8 --seq-length 32 --global-batch-size 4
    --train-iters 20 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --mock-data
    --expert-model-parallel-size 1"""


def preset(name, flags, world_size=1):
    return resolved(flags, world_size, base=f"--preset {name}")


def matrix_parameters(config):
    model = config.model
    attention = 2 * (model.num_attention_heads + model.num_query_groups) * model.kv_channels
    layer = (attention + (3 if model.swiglu else 2) * model.ffn_hidden_size) * model.hidden_size
    tables = 2 if model.untie_embeddings_and_output_weights else 1
    return model.num_layers * layer + tables * config.tokenizer.vocab_size * model.hidden_size


@pytest.mark.parametrize(
    ("name", "billions", "data_parallel_size", "tokens"),
    [
        ("gpt-125m", 0.1235, 128, 100e9),
        ("gpt-7b", 6.65, 128, 100e9),
        ("gpt-13b", 12.84, 64, 100e9),
        ("gpt-175b", 174.6, 4, 40e9),
        ("llama2-7b", 6.738, 128, 100e9),
        ("llama3-8b", 8.030, 128, 100e9),
        ("qwen3-8b", 8.191, 128, 100e9),
    ],
)
def test_presets_have_their_published_sizes(name, billions, data_parallel_size, tokens):
    config = preset(name, "--dry-run --gpus 128")
    assert matrix_parameters(config) == pytest.approx(billions * 1e9, rel=1e-3)
    assert config.parallel.data_parallel_size == data_parallel_size
    assert config.training.train_samples * config.model.seq_length == pytest.approx(tokens, rel=1e-3)
    assert config.schedule.lr_warmup_steps == 1000 * config.training.batches.largest


def _released(name):
    """Transformers' defaults are Mixtral 8x7B's, and Qwen3-30B-A3B's but for these."""
    transformers = pytest.importorskip("transformers")
    if name == "mixtral-8x7b":
        return transformers.MixtralForCausalLM(transformers.MixtralConfig())
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True)
    return transformers.Qwen3MoeForCausalLM(config)


@pytest.mark.parametrize(("name", "count"), [("mixtral-8x7b", 46_702_792_704), ("qwen3-30b-a3b", 30_532_122_624)])
def test_a_mixture_has_as_many_parameters_as_in_transformers(name, count):
    from megatron.fp8lm.training.summary import count_parameters

    with torch.device("meta"):
        theirs = _released(name)
    config = preset(name, "--dry-run")
    assert count_parameters(config.model, config.tokenizer.vocab_size) == theirs.num_parameters() == count
    assert config.model.moe_router_topk == theirs.config.num_experts_per_tok
    assert config.model.norm_epsilon == theirs.config.rms_norm_eps
    assert (config.parallel.world_size, config.parallel.expert_ranks) == (8, 8)


def test_experts_and_heads_shrink_with_the_hidden_size():
    model = preset("qwen3-30b-a3b", f"{SHRINK} --hidden-size 512").model
    assert (model.moe_ffn_hidden_size, model.kv_channels) == (192, 128)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_shrinks_and_says_that_its_warm_up_did(name):
    config = preset(name, f"{SHRINK} --lr 1e-2")
    assert config.model.ffn_hidden_size <= 4 * 128
    assert (config.schedule.lr_warmup_steps, config.schedule.min_lr) == (8, pytest.approx(1e-3))
    assert "cut to a tenth" in config.notices[0]


@pytest.mark.parametrize(("heads", "tensor", "groups"), [(32, 1, 8), (8, 1, 2), (2, 1, 1), (4, 2, 2), (64, 1, 16)])
def test_query_groups_follow_the_heads(heads, tensor, groups):
    flags = f"{SHRINK} --num-attention-heads {heads} --tensor-model-parallel-size {tensor}"
    assert preset("llama3-8b", flags, tensor).model.num_query_groups == groups


def test_flags_win_wherever_they_stand():
    assert resolved("--preset gpt-7b --mock-data", base="--hidden-size 64").model.hidden_size == 64


def test_a_flag_displaces_the_presets_other_form_of_it():
    flags = "--mock-data --fp16 --train-samples 64 --step-batch-size-schedule 0:8 --lr-warmup-fraction 0.5"
    config = preset("gpt-125m", f"{flags} --no-use-distributed-optimizer")
    assert (config.precision.dtype, config.training.train_iters, config.schedule.lr_warmup_steps) == ("fp16", 8, 32)
    assert not config.parallel.overlap_param_gather


def test_errors_say_which_values_came_from_the_preset():
    assert "--tensor-model-parallel-size 8 (from --preset gpt-175b)" in refusal("--mock-data", base="--preset gpt-175b")


def test_real_data_needs_a_real_tokenizer():
    assert "needs --tokenizer-model" in refusal("--data-path web", base="--preset llama2-7b")
    assert preset("llama2-7b", "--data-path web --tokenizer-model m").tokenizer.tokenizer_type == "Llama2Tokenizer"
