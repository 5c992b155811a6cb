"""Flags for the model's architecture."""

from megatron.fp8lm.config.flags.definition import FRACTION, POSITIVE, SIZE, Flag, field_choice
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.config.values import Choice, Real, Text

MODEL = (
    Flag("--num-layers", SIZE, "required without a preset"),
    Flag("--hidden-size", SIZE, "required without a preset"),
    Flag("--num-attention-heads", SIZE, "required without a preset"),
    Flag("--seq-length", SIZE, "required without a preset"),
    Flag("--max-position-embeddings", SIZE, "(the sequence length)"),
    Flag("--ffn-hidden-size", SIZE, "(4 × hidden, or two thirds of that with SwiGLU)"),
    Flag("--kv-channels", SIZE, "the width of a head (hidden / heads)"),
    Flag("--group-query-attention", None, "let heads share keys and values"),
    Flag("--num-query-groups", SIZE, "the number of key and value heads (1)"),
    Flag("--position-embedding-type", field_choice(ModelConfig, "position_embedding_type"), "(learned_absolute)"),
    Flag("--rotary-base", SIZE, "(10000)"),
    Flag("--rotary-percent", Real(1, with_zero=False, with_high=True), "the share of each head that rotates (1.0)"),
    Flag("--use-rope-scaling", None, "rescale the low frequencies as Llama 3.1 does"),
    Flag("--rope-scaling-factor", POSITIVE, "(8.0)"),
    Flag("--normalization", field_choice(ModelConfig, "normalization"), "(LayerNorm)"),
    Flag("--norm-epsilon", POSITIVE, "(1e-5)"),
    Flag("--apply-layernorm-1p", None, "store a norm's weight as its distance from 1"),
    Flag("--swiglu", None, "a gated MLP in place of GELU"),
    Flag("--openai-gelu", None, "GELU by the tanh approximation"),
    Flag("--disable-bias-linear", None, "no biases in linear layers", sets=("add_bias_linear", False)),
    Flag("--add-qkv-bias", None, "keep the bias of the QKV projection"),
    Flag("--untie-embeddings-and-output-weights", None, "give the output layer its own weight"),
    Flag("--make-vocab-size-divisible-by", SIZE, "pad each tensor-parallel shard of the vocabulary (128)"),
    Flag("--padded-vocab-size", SIZE, "embeddings to train and save, with spare ones (the checkpoint's)"),
    Flag("--hidden-dropout", FRACTION, "(0.1)"),
    Flag("--attention-dropout", FRACTION, "(0.1)"),
    Flag("--init-method-std", POSITIVE, "(0.02)"),
    Flag("--attention-backend", field_choice(ModelConfig, "attention_backend"), "(auto)"),
    Flag("--spec", Text("MODULE NAME"), "a layer of your own: see docs/layers.md", count="many"),
    Flag("--no-layer-fusion", None, "run every layer in its plain form", sets=("layer_fusion", False)),
    Flag("--transformer-impl", Choice(("local", "transformer_engine")), "ours (local), or a baseline at O0"),
)
