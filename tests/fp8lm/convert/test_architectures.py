"""config.json in both directions, without weights."""

from dataclasses import replace

import pytest

from megatron.fp8lm.config import parse
from megatron.fp8lm.convert.architectures import read_config, write_config
from megatron.fp8lm.errors import UserError
from tests.training_runs import GEMMA3, LLAMA, OLMO2, QWEN3, TINY

YARN = "--position-embedding-type yarn --rotary-scaling-factor 4"


def model_of(flags):
    return parse(f"{TINY} {flags}".split()).model


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (f"{LLAMA} --window-size 7,0", "mistral"),
        (f"{LLAMA} --window-size 7,0 --window-attn-skip-freq [0]+[1]*3", "ministral"),
        (f"{LLAMA} --add-qkv-bias --window-size 7,0 --window-attn-skip-freq 2 {YARN}", "qwen2"),
        (f"{QWEN3} --add-qkv-bias --rotary-seq-len-interpolation-factor 2", "qwen3"),
        (OLMO2, "olmo2"),
        (f"{GEMMA3} {YARN}", "gemma3_text"),
        (LLAMA.replace("--swiglu", "--squared-relu"), "arcee"),
        (f"--squared-relu {YARN} --rotary-percent 0.5", "gpt_neox"),
        ("--squared-relu", "gpt2"),
        (f"{LLAMA} --num-experts 4 --window-size 7,0 --moe-input-jitter-eps 0.01 --moe-aux-loss-coeff 0.02", "mixtral"),
        (f"{QWEN3} --num-experts 4 --moe-ffn-hidden-size 32 --moe-layer-freq [0]+[1]*3 --window-size 7,0", "qwen3_moe"),
        (f"{LLAMA} --qk-layernorm --qk-layernorm-across-heads --num-experts 4 --moe-router-pre-softmax", "olmoe"),
    ],
)
def test_a_written_config_reads_back_as_the_same_model(flags, kind):
    model = model_of(flags)
    assert read_config(write_config(model, 300), "it") == (kind, model, 300)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--qk-layernorm", "GELU with --qk-layernorm"),
        (f"{LLAMA} --norm-placement both", "--norm-placement both"),
        (f"{LLAMA} --scale-embeddings --softmax-scale 0.5", "--scale-embeddings and --softmax-scale 0.5"),
        (f"{LLAMA} --use-rope-scaling --rotary-seq-len-interpolation-factor 2", "--rotary-seq-len-interpolation"),
        (f"{QWEN3} --window-size 3,0 --window-rotary-base 10", "--window-rotary-base 10"),
        (QWEN3.replace("--disable-bias-linear", ""), "biases"),
        (f"{OLMO2} --window-size 3,0", "--window-size 3,0"),
        (f"{GEMMA3} --softmax-scale 0.3", "--softmax-scale 0.3"),
        (f"{LLAMA} --num-experts 4 --moe-router-pre-softmax --moe-layer-freq 2", "pre-softmax and --moe-layer-freq 2"),
        (f"{LLAMA} --num-experts 4 --moe-router-score-function sigmoid --add-qkv-bias", "sigmoid and --add-qkv-bias"),
        (f"{QWEN3} --num-experts 4 --moe-shared-expert-intermediate-size 32", "--moe-shared-expert-intermediate-size"),
        (f"{QWEN3} --num-experts 4 --window-size 7,0 --window-attn-skip-freq 2", "--window-attn-skip-freq 2"),
        ("--num-experts 4", "MixtralForCausalLM, cannot express --normalization LayerNorm"),
        (f"{LLAMA} --spec examples.gated_attention GatedLayer", "--spec examples.gated_attention GatedLayer"),
    ],
)
def test_what_no_architecture_expresses_is_named(flags, named):
    with pytest.raises(UserError, match=named):
        write_config(model_of(flags), 300)


def test_a_gemma_config_of_transformers_4_leaves_out_its_defaults():
    transformers = pytest.importorskip("transformers")
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    found = read_config({"model_type": "gemma3", "text_config": text}, "it")
    assert found == read_config(transformers.Gemma3TextConfig(**text).to_dict(), "it")
    windows = {"window_size": (1023, 0), "window_attn_skip_freq": 6, "window_rotary_base": 10000}
    assert found[1] == replace(found[1], rotary_base=10**6, rotary_seq_len_interpolation_factor=8, **windows)
