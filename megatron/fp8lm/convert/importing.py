"""A Transformers model written as a checkpoint of iteration 0, with its weights exactly as the files hold them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch

from fp8.formats import FORMAT_OF_DTYPE
from megatron.fp8lm.checkpoint import checkpoints_in, manifest, shards
from megatron.fp8lm.checkpoint.directory import SaveDirectory, folder_name
from megatron.fp8lm.checkpoint.inheritance import model_values
from megatron.fp8lm.checkpoint.manifest import Placement
from megatron.fp8lm.checkpoint.megatron_format.torch_dist import torch_dist_files
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.resolve import resolve
from megatron.fp8lm.config.schema import ModelConfig, RunConfig
from megatron.fp8lm.convert.architectures import CLASSES, is_multimodal, read_config
from megatron.fp8lm.convert.fp8_import import Fp8Weights, block_size, is_fp8
from megatron.fp8lm.convert.mapping import NAMES, Rule, rules
from megatron.fp8lm.convert.published import Published, Weights
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.flags import NO_TRAINING
from megatron.fp8lm.tokenizer import Tokenizer

_BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")  # masks and tables, not weights
# Gemma 3 from 4B on, as Transformers 4 and 5 name its parts.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
_LANGUAGE = re.compile(r"^(model\.)?language_model\.")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def import_model(name: str, save: Path, revision: str | None = None, tokenizer_model: str | None = None) -> None:
    if checkpoints_in(save):
        raise UserError(f"--save {save} already holds a checkpoint: name another directory")
    source = Published(name, revision)
    if (described := source.json("config.json")) is None:
        adapter = source.find("adapter_config.json") is not None
        raise UserError(f"{name} has no config.json" + ("; merge this adapter into its base model first" * adapter))
    in_fp8 = is_fp8(described)
    block = block_size(described, name) if in_fp8 else None
    kind, model, rows = read_config(described | {"quantization_config": None} if in_fp8 else described, name)
    tokenizer = (source if tokenizer_model is None else Published(tokenizer_model)).tokenizer(rows)
    generation = source.json("generation_config.json") or {"eos_token_id": described.get("eos_token_id")}
    tokenizer = tokenizer.with_settings(generation_config=generation)
    if rows < tokenizer.vocab_size:
        raise UserError(f"{name} has {rows:,} embeddings, too few for its tokenizer's {tokenizer.vocab_size:,} tokens")
    model = replace(model, padded_vocab_size=rows if rows > tokenizer.vocab_size else None)
    _run_config(model, torch.float32, save, name)  # before any weights are downloaded

    weights = Fp8Weights(source.weight_files(), block, name) if in_fp8 else Weights(source.weight_files())
    model, mapping, stored = _match(weights, kind, model, rows, name)
    dtype = weights.kinds[stored[next(iter(mapping[-1].parts))]][1]
    config = _run_config(model, dtype, save, name)
    try:
        with contextlib.closing(SaveDirectory(save)) as directory:
            final = _write(directory, _pieces(mapping, weights, stored), config, tokenizer, name)
    except OSError as error:
        raise UserError(f"cannot write to --save {save}: {error.strerror or error}") from error

    for notice in (*tokenizer.notices, *weights.notices):
        print(notice)
    if is_multimodal(described):
        print("left out the vision tower and its projector: this is the language model alone")
    print(f"imported {name} ({CLASSES[kind]}, {model.num_layers} layers, {FORMAT_OF_DTYPE[dtype].name}) to {final}")


def _run_config(model: ModelConfig, dtype: torch.dtype, save: Path, name: str) -> RunConfig:
    args = Arguments(())
    tokenizer = {"tokenizer_type": "SavedTokenizer", "tokenizer_model": str(save / folder_name(0) / "tokenizer")}
    args.take({**NO_TRAINING, **tokenizer, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16})
    args.take(model_values(model), f"from {name}")
    return resolve(args, 1)


def _match(
    weights: Weights, kind: str, model: ModelConfig, rows: int, name: str
) -> tuple[ModelConfig, list[Rule], dict[str, str]]:
    """The model, untied if its files say so; its mapping; and the name that each tensor of that has in the files."""
    names = NAMES[kind]
    head, words = f"{names.head}.weight", f"{names.base}{names.words}.weight"
    stored = {}
    for key in weights.kinds:
        if not _BUFFERS.fullmatch(key) and not (kind == "gemma3_text" and _VISION.fullmatch(key)):
            own = _LANGUAGE.sub("", key)
            stored[head if own in (head, "lm_head.weight") else names.base + own.removeprefix(names.base)] = key
    if not model.untie_embeddings_and_output_weights and head in stored:
        if words not in stored or torch.equal(weights.read(stored[words]), weights.read(stored[head])):
            stored.setdefault(words, stored.pop(head))
        else:
            model = replace(model, untie_embeddings_and_output_weights=True)

    mapping = rules(kind, model, rows, stacked=any(part.endswith(".experts.down_proj") for part in stored))
    expected = {part: rule.their_shape(part) for rule in mapping for part in rule.parts}
    if missing := [part for part in expected if part not in stored]:
        raise UserError(f"{name} lacks {missing[0]} ({len(missing)} tensors in all), which a {CLASSES[kind]} has")
    if extra := [key for part, key in stored.items() if part not in expected]:
        raise UserError(f"{name} holds {extra[0]} ({len(extra)} tensors in all), which a {CLASSES[kind]} does not have")
    for part, shape in expected.items():
        found, dtype = weights.kinds[stored[part]]
        if found != shape:
            raise UserError(f"{stored[part]} has shape {list(found)} in {name}, and {list(shape)} by its config.json")
        if dtype not in _DTYPES:
            allowed = "FP32, BF16 or FP16, or FP8 under a quantization_config"
            raise UserError(f"{stored[part]} is {dtype} in {name}: weights must be {allowed}")
    for part in (part for rule in mapping if rule.absent for part in rule.parts):
        if weights.read(stored[part]).any():
            raise UserError(
                f"{name} is not supported: its attention_bias is True and {stored[part]} is not zero, and fp8-lm has "
                "that bias only together with the MLP's"
            )
    return model, mapping, stored


def _pieces(mapping: list[Rule], weights: Weights, stored: dict[str, str]) -> Iterator[shards.Piece]:
    for rule in (rule for rule in mapping if not rule.absent):
        values = rule.join(lambda part: weights.read(stored[part]))
        if not all(bound.isfinite() for bound in values.aminmax()):
            raise UserError(f"{' or '.join(stored[part] for part in rule.parts)} holds a NaN or an infinity")
        yield shards.Piece(manifest.data_key(rule.name, "weight"), tuple(values.shape), (0,) * values.dim(), values)


def _write(
    directory: SaveDirectory, pieces: Iterator[shards.Piece], config: RunConfig, tokenizer: Tokenizer, name: str
) -> Path:
    staging = directory.stage(0)
    try:
        tensors = shards.write_shard(staging, 0, pieces)
        parameters = {
            key.partition(".")[2]: manifest.StoredParameter(t.shape, {"weight": None}, {0: Placement.whole(t.shape)})
            for key, t in tensors.items()
        }
        run = {"imported": name, "tokenizer": tokenizer.fingerprint, "origin": None, "config": asdict(config)}
        files = manifest.describe(run, parameters, tensors, tokenizer.files())
        manifest.write_files(staging, {**files, **torch_dist_files(tensors, 0)})
        return directory.commit(staging, 0)
    finally:
        directory.discard(staging)
