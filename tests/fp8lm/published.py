"""Tiny Transformers models saved as published ones are, and ways to run commands on them."""

import contextlib
import copy
import io
import json
import shlex

import pytest
import tokenizers
import torch

from benchmarks.in_process import open_saved, saved_logits
from megatron.fp8lm.cli import main
from tests import workers

CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|start|>", "<|end|>"]
VOCABULARY = 256 + len(SPECIAL)
_SHAPE = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "max_position_embeddings": 96}
_GATED = {**_SHAPE, "intermediate_size": 96, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_MIXED = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
_LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 10000.0}}
_YARN = {
    "rope_parameters": {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
}
MODELS = {
    "gpt2": ("gpt2", {**_SHAPE, "attn_pdrop": 0.0, "resid_pdrop": 0.0}),
    "llama": ("llama", {**_GATED, "tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {
            **_GATED,
            **dict.fromkeys(("attention_bias", "mlp_bias"), True),
            "head_dim": 32,
            "max_position_embeddings": 16384,
            "rope_parameters": {**_LLAMA3, "original_max_position_embeddings": 8192, "rope_theta": 500000.0},
        },
    ),
    "mistral": ("mistral", {**_GATED, "sliding_window": 16}),
    "ministral": ("ministral", {**_GATED, "head_dim": 16, "sliding_window": 9, "layer_types": _MIXED, **_LINEAR}),
    "qwen3": ("qwen3", {**_GATED, "head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_long": (
        "qwen3",
        {**_GATED, "head_dim": 16, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2, **_YARN},
    ),
    "olmo2": ("olmo2", {**_GATED, "pad_token_id": None}),
    "gemma3": (
        "gemma3_text",
        {
            **_GATED,
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 16,
            "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "pad_token_id": None,
        },
    ),
    "mixtral": ("mixtral", {**_GATED, "num_local_experts": 4, "sliding_window": 16}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            **_GATED,
            **_EXPERTS,
            "moe_intermediate_size": 32,
            "head_dim": 32,
            "norm_topk_prob": True,
            "mlp_only_layers": [1],
        },
    ),
    "olmoe": ("olmoe", {**_GATED, **_EXPERTS, "pad_token_id": None}),
    "arcee": ("arcee", _GATED),
    "qwen2": ("qwen2", _GATED),
    "gpt_neox": ("gpt_neox", {**_SHAPE, "intermediate_size": 96, "use_parallel_residual": False}),
}


def save_tokenizer(folder, template=CHAT):
    """A token for each byte, and the special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": SPECIAL[0], "chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def publish(name, folder, dtype=torch.float32, shard="1GB", template=CHAT, **changes):
    """Every weight is random, gains and biases too, so that no mistake in the mapping can hide."""
    transformers = pytest.importorskip("transformers")
    kind, settings = MODELS[name]
    settings = copy.deepcopy(
        {"vocab_size": VOCABULARY, "eos_token_id": 256, "bos_token_id": 256, **settings, **changes}
    )
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and key.endswith("weight") and "gemma" not in kind  # Gemma's count from 1
        parameter.data.normal_(float(is_gain), 0.1, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder, template)
    return model.eval()


def imported(name, folder, **changes):
    """The model, with its checkpoint in folder/checkpoint."""
    model = publish(name, folder / "published", **changes)
    run(f"import-hf --model {folder}/published --save {folder}/checkpoint")
    return model


def _call(command):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(shlex.split(command))
    return status, out.getvalue(), err.getvalue()


def run(command, ranks=1):
    """What rank 0 prints."""
    by_rank = [_call(command)] if ranks == 1 else workers.run(ranks, _call, command, join=False)
    assert [status for status, *_ in by_rank] == [0] * ranks, by_rank[0][2]
    assert not any(out for _, out, _ in by_rank[1:])
    return by_rank[0][1]


def refusal(command):
    status, _, message = _call(command)
    assert status == 2
    return message


def _logits(flags, tokens):
    with open_saved(f"{flags} --distributed-backend gloo") as model:
        return saved_logits(model, tokens)


def logits(flags, tokens, ranks=1):
    return _logits(flags, tokens) if ranks == 1 else workers.run(ranks, _logits, flags, tokens)[-1]


def _each_logits(variants, tokens):
    return [_logits(flags, tokens) for flags in variants]


def logits_of_each(variants, tokens, ranks):
    """In one launch."""
    return workers.run(ranks, _each_logits, variants, tokens)[-1]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
