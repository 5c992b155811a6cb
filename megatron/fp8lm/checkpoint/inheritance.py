"""What a run inherits from a checkpoint: the flags of its architecture and tokenizer, and its vocabulary."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron.fp8lm.checkpoint import foreign
from megatron.fp8lm.checkpoint.directory import checkpoints_in, folder_name
from megatron.fp8lm.checkpoint.manifest import TOKENIZER_DIRECTORY, Manifest, has_manifest
from megatron.fp8lm.checkpoint.megatron_format import arguments
from megatron.fp8lm.checkpoint.shards import DamagedCheckpoint
from megatron.fp8lm.checkpoint.takeover import MegatronCheckpoint
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.schema import CheckpointConfig, ModelConfig, RunConfig
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer

_TOKENIZER_KEYS = frozenset({"tokenizer_type", "tokenizer_model", "vocab_file", "merge_file"})
_ORIGIN = "from the checkpoint"


def model_values(model: ModelConfig) -> dict[str, Any]:
    """The values of the flags that give this model."""
    values = asdict(model) | {"group_query_attention": model.num_query_groups != model.num_attention_heads}
    del values["attention_backend"], values["layer_fusion"]  # matters of the machine
    del values["spec"]  # a checkpoint must not choose code to import
    return values


def inherit(args: Arguments) -> RunConfig | None:
    """Fill `args` from the newest readable checkpoint in --load, and return its config; None if it is a stock one."""
    root, damage = Path(args["load"]), None
    for path in checkpoints_in(root, _step_to_read(args)):
        try:
            if not has_manifest(path):
                _inherit_stock(args, path)
                return None
            manifest = Manifest(path)
            manifest.tokenizer_files()
        except DamagedCheckpoint as error:
            damage = damage or error
            continue
        saved = RunConfig.from_dict(manifest.run["config"])
        values = model_values(saved.model)
        if _TOKENIZER_KEYS.isdisjoint(args.given):
            values |= {"tokenizer_type": "SavedTokenizer", "tokenizer_model": str(path / TOKENIZER_DIRECTORY)}
        args.take(values, _ORIGIN)
        return replace(saved, precision=saved.precision.at(manifest.run.get("state", {}).get("iteration", 0)))
    if damage is not None:
        raise UserError(f"--load {root} holds no intact checkpoint: {damage}")
    published = os.path.exists(root / "config.json") or not os.path.exists(root)
    advice = "; `fp8lm import-hf` makes one from a Hugging Face model" if published else ""
    if os.path.isdir(root / "checkpoints"):
        advice = f": did you mean {root / 'checkpoints'}?"
    raise UserError(f"--load {root} holds no checkpoint{foreign.describe(root) or advice}")


def use_checkpoint_args(args: Arguments) -> None:
    """--use-checkpoint-args: `inherit`, from a checkpoint that must record its model."""
    if inherit(args) is None and args.origin("num_layers") != _ORIGIN:
        args.errors.append(
            f"--use-checkpoint-args: {args['load']} is from stock Megatron and records no model, so give its flags"
        )


def _step_to_read(args: Arguments) -> int | None:
    """A run that has rolled back to --ckpt-step may have pruned that checkpoint since; its later ones say the same."""
    step, load = args["ckpt_step"], args["load"]
    in_place = args["save"] is not None and os.path.realpath(args["save"]) == os.path.realpath(load)
    return None if step is None or (in_place and not Path(load, folder_name(step)).exists()) else int(step)


def _inherit_stock(args: Arguments, path: Path) -> None:
    recorded = arguments.recorded_arguments(path)
    values = arguments.model_settings(recorded, path)
    if "num_query_groups" in values:
        values["group_query_attention"] = values["num_query_groups"] != values.get("num_attention_heads")
    if _TOKENIZER_KEYS.isdisjoint(args.given):
        values |= arguments.tokenizer_settings(recorded)
    args.take(values, _ORIGIN)


def _newest_run(directory: str | None) -> dict[str, Any] | None:
    """The record of the newest readable checkpoint. What is wrong there is the loader's to say."""
    with suppress(UserError):
        for path in filter(has_manifest, [] if directory is None else checkpoints_in(Path(directory))):
            with suppress(DamagedCheckpoint):
                return Manifest(path).run
    return None


def _megatron_embeddings(options: CheckpointConfig) -> int | None:
    """The embeddings of the run of Megatron's that --load would take over."""
    if options.load is None or options.finetune:
        return None
    with suppress(UserError):
        for path in checkpoints_in(Path(options.load), options.ckpt_step):
            with suppress(DamagedCheckpoint):
                checkpoint = MegatronCheckpoint(path)
                return None if checkpoint.weights_only else checkpoint.embeddings
    return None


def with_saved_padding(config: RunConfig) -> RunConfig:
    """`config` with the --padded-vocab-size of the checkpoint that it will load."""
    if config.model.padded_vocab_size is not None:
        return config
    options = config.checkpoint
    run = options.load and (_newest_run(options.load) or _newest_run(options.save))
    rows = run["config"]["model"].get("padded_vocab_size") if run else _megatron_embeddings(options)
    return replace(config, model=replace(config.model, padded_vocab_size=rows))


def with_saved_tokens(config: RunConfig, tokenizer: Tokenizer) -> tuple[RunConfig, Tokenizer]:
    """A checkpoint that was trained on a tokenizer.json without the tokens declared beside it goes on without them."""
    if tokenizer.without_declared is None:
        return config, tokenizer
    run = _newest_run(config.checkpoint.save) or _newest_run(config.checkpoint.load)
    with suppress(UserError):  # its end token may be among those
        if run is not None and (plain := tokenizer.without_declared()).fingerprint == run["tokenizer"]:
            notice = "The tokens declared beside tokenizer.json are left out, as they were when this model was trained."
            return replace(config, notices=(*config.notices, notice)), plain.with_settings(**tokenizer.settings)
    return config, tokenizer
