"""A checkpoint's weights written for Transformers or for stock megatron-core, and checked before they appear."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fp8.recipe import Recipe
from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from megatron.fp8lm.checkpoint.directory import TRACKER
from megatron.fp8lm.checkpoint.megatron_format.index import ROUTER_BIAS
from megatron.fp8lm.config.schema import PrecisionConfig, RunConfig
from megatron.fp8lm.convert import architectures, for_megatron, tokenizer_files, verification
from megatron.fp8lm.convert.fp8_export import Fp8Export
from megatron.fp8lm.convert.mapping import Rule, rules
from megatron.fp8lm.convert.staging import staged
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.model import check_fit, open_checkpoint
from megatron.fp8lm.model.build import DTYPES, Outline, declare_model
from megatron.fp8lm.overwriting import run_inputs
from megatron.fp8lm.parallel.topology import join
from megatron.fp8lm.tokenizer import Tokenizer, build_tokenizer

Values = Callable[[str], torch.Tensor]  # a parameter as it is exported, by our name
Tensors = Callable[[Rule], dict[str, torch.Tensor]]  # what the files hold of a parameter, by their names


def export_model(config: RunConfig, output: Path, dtype: str, stock: bool, shard_bytes: int) -> None:
    """`dtype` is "fp32", "bf16", "fp16", or "fp8" for Transformers, where what stays wide has the run's dtype."""
    wide = config.precision.dtype if dtype == "fp8" else dtype
    if stock:
        _check_for_megatron(config)
    tokenizer = build_tokenizer(config.tokenizer)
    described = (
        None if stock else architectures.write_config(config.model, config.model.embeddings(tokenizer.vocab_size))
    )
    with join(config) as topology, staged(output, TRACKER if stock else "config.json", run_inputs(config)) as folder:
        checkpoint, notices = open_checkpoint(config, tokenizer, topology)
        # Only Gemma's norm weights count from 1 there. Weights move to their origin before they are rounded.
        model = config.model
        if described is not None:
            traits = architectures.FAMILIES[described["model_type"]].traits
            model = replace(model, apply_layernorm_1p=traits.get("apply_layernorm_1p", False))
        shift = config.model.apply_layernorm_1p - model.apply_layernorm_1p
        outline = declare_model(
            replace(config, model=model, precision=PrecisionConfig()), Recipe(), tokenizer.vocab_size, topology
        )
        shapes = check_fit(checkpoint, outline, topology)
        values = _rounded(checkpoint, shapes, wide, shift)
        if described is None:
            for_megatron.write(folder, config.model, shapes, values, tokenizer)
            outcome = "megatron-core's torch_dist format; every weight reads back equal"
        else:
            described |= {"torch_dtype": str(DTYPES[wide]).removeprefix("torch.")}
            in_fp8 = partial(Fp8Export, checkpoint, config.precision, outline) if dtype == "fp8" else None
            outcome = _for_transformers(folder, described, outline, values, tokenizer, shard_bytes, in_fp8)
    if tokenizer.kind == "null":
        notices.append("NullTokenizer has no files, so no tokenizer was written")
    print(*config.notices, *notices, f"exported {checkpoint.directory} to {output} in {dtype} as {outcome}", sep="\n")


def _check_for_megatron(config: RunConfig) -> None:
    """The flags do not inherit --spec, so the checkpoint's own record is asked too."""
    for_megatron.check_model(config.model, for_megatron_lm=False)
    checkpoint = Checkpoint(checkpoints_in(Path(str(config.checkpoint.load)), config.checkpoint.ckpt_step)[0])
    if not checkpoint.is_stock:
        for_megatron.check_model(checkpoint.config().model, for_megatron_lm=False)


def _rounded(checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]], dtype: str, shift: int) -> Values:
    def values(name: str) -> torch.Tensor:
        shape = shapes[name]
        precise = checkpoint.values(name, range(shape[0]) if len(shape) > 1 else None)  # a stock vocabulary is padded
        precise = precise + shift if shift and name.endswith("layernorm.weight") else precise
        rounded = precise if name.endswith(ROUTER_BIAS) else precise.to(DTYPES[dtype])
        if not all(bound.isfinite() for bound in rounded.aminmax()):
            fix = ": use --dtype bf16" if precise.isfinite().all() else ""
            raise UserError(f"{name} is not finite in {dtype}{fix}")
        return rounded

    return values


def _for_transformers(
    folder: Path,
    described: dict[str, Any],
    outline: Outline,
    values: Values,
    tokenizer: Tokenizer,
    shard_bytes: int,
    in_fp8: Callable[[list[Rule], Values], Fp8Export] | None,
) -> str:
    model, why = outline.context.model, ""
    _write_description(folder, described, tokenizer, model.max_position_embeddings)
    llama_serves = described["model_type"] == "qwen2" and not described["use_sliding_window"]
    if llama_serves and verification.tokenizer_difference(folder, tokenizer):
        llama = architectures.write_config(model, outline.context.vocab_size, as_llama=True)
        described = llama | {"torch_dtype": described["torch_dtype"]}
        _write_description(folder, described, tokenizer, model.max_position_embeddings)
        why = (
            "\nIt is a Llama with attention_bias and not a Qwen2, because Transformers makes every Qwen2's tokenizer "
            "split text as Qwen's does, and this one splits it otherwise"
        )
    verification.check_tokenizer(folder, tokenizer)

    dtype = getattr(torch, described["torch_dtype"])
    mapping = rules(described["model_type"], model, outline.context.vocab_size)
    if in_fp8 is None:
        _write_weights(folder, mapping, lambda rule: dict(rule.split(values(rule.name))), dtype, shard_bytes)
        difference = verification.check_logits(folder, outline, values)
    else:
        export, by_name = in_fp8(mapping, values), {rule.name: rule for rule in mapping}
        described = described | export.settings(described["model_type"])
        _write_description(folder, described, tokenizer, model.max_position_embeddings)
        _write_weights(folder, mapping, export.tensors, dtype, shard_bytes)
        loaded = rules(described["model_type"], model, outline.context.vocab_size, stacked=True)
        encoded = list(filter(export.encodes, loaded))
        difference = verification.check_logits(folder, outline, lambda name: export.values(by_name[name]), encoded)
        why += "".join(f"\n{notice}" for notice in export.notices())
    return f"{described['architectures'][0]}; in Transformers its FP32 logits differ from ours by {difference:.1e}{why}"


def _write_description(folder: Path, described: dict[str, Any], tokenizer: Tokenizer, max_length: int) -> None:
    """All but the weights."""
    files, ids = tokenizer_files.for_transformers(tokenizer, max_length)
    generation = {**tokenizer.settings.get("generation_config", {})}
    generation |= {key: token for key, token in ids.items() if generation.get(key) is None and token is not None}
    for name, content in {"config.json": described | ids, "generation_config.json": generation}.items():
        files[name] = json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
    for name, data in files.items():
        (folder / name).write_bytes(data)


def _write_weights(folder: Path, mapping: list[Rule], held: Tensors, dtype: torch.dtype, shard_bytes: int) -> None:
    """Files are sized as if all tensors had `dtype`, so FP8 ones are smaller than `shard_bytes`."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from megatron.fp8lm.convert.published import INDEX_SUFFIX, WEIGHTS_FILE

    groups = list(_shards(mapping, shard_bytes // dtype.itemsize))
    places: dict[str, str] = {}
    size = 0
    for number, group in enumerate(groups, 1):
        name = WEIGHTS_FILE if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors: dict[str, torch.Tensor] = {}
        for rule in group:
            tensors.update(rule.split(torch.zeros(rule.shape, dtype=dtype)) if rule.absent else held(rule))
        try:
            save_file(tensors, folder / name, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / name).chmod((folder / "config.json").stat().st_mode)  # the library makes it private
        places |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(groups) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / (WEIGHTS_FILE + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")


def _shards(mapping: list[Rule], elements: int) -> Iterator[list[Rule]]:
    group: list[Rule] = []
    held = 0
    for rule in mapping:
        if group and held + math.prod(rule.shape) > elements:
            yield group
            group, held = [], 0
        group.append(rule)
        held += math.prod(rule.shape)
    yield group
