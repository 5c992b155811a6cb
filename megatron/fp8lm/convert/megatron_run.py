"""A whole run as a checkpoint that Megatron-LM's own --load resumes: weights, masters, moments and progress.

One checkpoint serves all of Megatron's optimizers under any layout. The state has the weights' shapes, which is the
plain optimizer's layout and the distributed one's `fully_reshardable`. They look for the masters under different keys,
so the index lists the same bytes under both. Each ignores the parts of the shared state that are the other's.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fp8.formats import round_up
from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in, shards
from megatron.fp8lm.checkpoint.directory import TRACKER, folder_name
from megatron.fp8lm.checkpoint.inheritance import model_values
from megatron.fp8lm.checkpoint.megatron_format.index import ROUTER_BIAS
from megatron.fp8lm.checkpoint.megatron_format.optimizer_state import PARTS
from megatron.fp8lm.checkpoint.megatron_format.progress import LOSS_SCALE_FIELDS, SCHEDULE_FIELDS
from megatron.fp8lm.checkpoint.reader import stripes
from megatron.fp8lm.checkpoint.takeover import MegatronCheckpoint, overtaken_notices
from megatron.fp8lm.convert import for_megatron
from megatron.fp8lm.convert.staging import staged
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.build import DTYPES
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS

_MASTERS, _PLAIN_MASTERS = "optimizer.state.param.", "optimizer.state.fp32_param."


def export_run(
    load: Path, step: int | None, output: Path, dtype: str | None, adam: str | None, expert_optimizer: str | None = None
) -> None:
    """`adam` is the kind that Megatron will use, "fused" or "torch"; by default, what it would choose here.

    `expert_optimizer` is "separate" if Megatron will give the experts an optimizer of their own, and else "shared".
    """
    checkpoint = _open(load, step)
    config, iteration = checkpoint.config(), checkpoint.run["state"]["iteration"]
    dtype, adam = dtype or config.precision.dtype, adam or _installed_adam()
    if expert_optimizer is not None and config.model.num_experts is None:
        raise UserError(f"--megatron-expert-optimizer needs a model with experts, and {checkpoint.directory} has none")
    separate = _had_expert_optimizer(checkpoint) if expert_optimizer is None else expert_optimizer == "separate"
    shared = _shared_state(checkpoint, adam, separate=separate)
    export = _Export(checkpoint, DTYPES[dtype])
    with staged(output, TRACKER, [checkpoint.directory / "SHA256SUMS"]) as folder:
        (directory := folder / folder_name(iteration)).mkdir()
        tensors = shards.write_shard(directory, 0, export.pieces())
        tensors |= {key.replace(_MASTERS, _PLAIN_MASTERS): tensor for key, tensor in tensors.items()}
        for_megatron.write_index(directory, tensors, config.model, iteration, shared)
        for_megatron.write_description(folder, config.model, checkpoint.tokenizer())
        (folder / TRACKER).write_text(str(iteration))
        export.check(MegatronCheckpoint(directory))
    for notice in overtaken_notices(checkpoint.directory):
        print(notice)
    print(f"exported {checkpoint.directory} to {output} in {dtype}, for Megatron-LM's --load; all reads back equal")
    if config.model.z_loss_coeff:
        print("Megatron-LM has no --z-loss-coeff, so it will go on without that term")
    if checkpoint.has_optimizer and config.model.num_experts is not None:
        needs = "needs" if separate else "cannot have"
        print(f"Megatron {needs} expert parallelism to resume this optimizer: see --megatron-expert-optimizer")
    if not checkpoint.has_optimizer:
        print("it was saved with --no-save-optim, so Megatron needs --no-load-optim")
    elif adam == "fused":
        print("without --use-distributed-optimizer, Megatron must use a fused Adam: see --megatron-adam")
    else:
        print("without --use-distributed-optimizer, Megatron must use PyTorch's Adam: see --megatron-adam")


def _open(load: Path, step: int | None) -> Checkpoint:
    if not (candidates := checkpoints_in(load, step)):
        raise UserError(f"--load {load} holds no checkpoint")
    checkpoint = Checkpoint(candidates[0])
    if checkpoint.is_stock:
        raise UserError(f"{checkpoint.directory} is Megatron's own checkpoint, which it resumes as it is")
    if checkpoint.weights_only:
        raise UserError(f"{checkpoint.directory} holds weights and no run to resume: use --format megatron-core")
    if checkpoint.has_optimizer and checkpoint.config().optimizer.optimizer == "muon":
        raise UserError(
            f"{checkpoint.directory} was trained with --optimizer muon, whose state cannot be handed to Megatron: "
            "--format megatron-core exports its weights"
        )
    for_megatron.check_model(checkpoint.config().model, for_megatron_lm=True)
    return checkpoint


def _had_expert_optimizer(checkpoint: Checkpoint) -> bool:
    """Under the layout in which Megatron last ran this model, or else under the run's."""
    config = checkpoint.config()
    layout = checkpoint.run.get("megatron", {}).get("layout") or asdict(config.parallel)
    tensor = layout.get("tensor_model_parallel_size") or 1
    divided = (layout.get("expert_tensor_parallel_size") or tensor) != tensor
    return config.model.num_experts is not None and ((layout.get("expert_model_parallel_size") or 1) > 1 or divided)


def _installed_adam() -> str:
    from megatron.core.optimizer import USING_PYTORCH_OPTIMIZER

    return "torch" if USING_PYTORCH_OPTIMIZER else "fused"


class _Export:
    """The tensors, a stripe of rows at a time."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype, self._model = checkpoint, dtype, checkpoint.config().model
        self._parts = PARTS if checkpoint.has_optimizer else PARTS[:1]

    def pieces(self) -> Iterator[shards.Piece]:
        for name, parameter in self._checkpoint.parameters.items():
            shape = for_megatron.padded_shape(name, parameter.shape, self._model)
            pieces = functools.partial(for_megatron.pieces_of, name, shape, self._model)
            for part, row, values in self._stripes(name, shape):
                if part == "master":
                    yield from pieces(self._weight(name, values), row)
                if self._checkpoint.has_optimizer and not name.endswith(ROUTER_BIAS):
                    yield from pieces(values, row, _MASTERS if part == "master" else f"optimizer.state.{part}.")

    def check(self, written: MegatronCheckpoint) -> None:
        if self._checkpoint.has_optimizer:
            written.open_optimizer()
        for name, parameter in self._checkpoint.parameters.items():
            for part, row, values in self._stripes(name, parameter.shape):
                expected = values if self._checkpoint.has_optimizer else self._weight(name, values).float()
                if not torch.equal(_read(written, name, part, range(row, row + len(values))), expected):
                    raise UserError(f"nothing was exported: the {part} of {name} does not read back as it was written")

    def _stripes(self, name: str, padded: tuple[int, ...]) -> Iterator[tuple[str, int, torch.Tensor]]:
        """(part, first row, FP32 values), where a vector is one row."""
        height, width = (1, *self._checkpoint.parameters[name].shape)[-2:]
        padding = stripes(range(height, (1, *padded)[-2]), width)
        for part in self._parts:
            total = torch.zeros(width, dtype=torch.float64)
            for rows in stripes(range(height), width):
                values = _read(self._checkpoint, name, part, rows)
                if padding and part == "master":
                    total += values.sum(0)
                yield part, rows.start, values
            for rows in padding:
                yield part, rows.start, (total / height).float().expand(len(rows), width)

    def _weight(self, name: str, master: torch.Tensor) -> torch.Tensor:
        weight = master if name.endswith(ROUTER_BIAS) else master.to(self._dtype)
        if not weight.isfinite().all():
            raise UserError(f"{name} is not finite in {self._dtype}: export an earlier checkpoint with --ckpt-step")
        return weight


def _read(checkpoint: Checkpoint, name: str, part: str, rows: range) -> torch.Tensor:
    return checkpoint.values(name, rows) if part == "master" else checkpoint.moment(name, part, rows)


def _shared_state(checkpoint: Checkpoint, adam: str, *, separate: bool) -> dict[str, Any]:
    """What Megatron keeps in `common.pt`."""
    state = checkpoint.run["state"]
    shared: dict[str, Any] = {
        "args": argparse.Namespace(**_arguments(checkpoint)),
        "content_metadata": {
            "distrib_optim_sharding_type": "fully_reshardable",
            "singleton_local_shards": False,
            "chained_optim_avoid_prefix": True,
        },
    }
    scheduler = {name: state["schedule"][name] for name in SCHEDULE_FIELDS} | {"num_steps": state["schedule_samples"]}
    warmup = checkpoint.run.get("megatron", {}).get("lr_warmup_steps")
    if warmup is not None and round(warmup) == scheduler["lr_warmup_steps"]:
        scheduler["lr_warmup_steps"] = warmup  # Megatron leaves a fraction's unrounded, and compares it exactly
    shared["opt_param_scheduler"] = scheduler
    if checkpoint.has_optimizer:
        dense, experts = (_optimizer_state(checkpoint, adam, of_experts=each) for each in (False, True))
        shared["optimizer"] = {0: dense, 1: experts} if separate else dense
    return shared


def _arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """The flags that Megatron compares with its own or takes under --use-checkpoint-args, and the data position."""
    config, state, lineage = checkpoint.config(), checkpoint.run["state"], checkpoint.run.get("megatron", {})
    model, training = config.model, config.training
    # Megatron reads on through the validation set, from one validation to the next.
    validations = state["iteration"] // training.eval_interval - lineage.get("iteration", 0) // training.eval_interval
    validated = validations * training.eval_iters * training.batches.final
    embeddings = checkpoint.parameters[WORD_EMBEDDINGS].shape[0]
    return {
        **model_values(model),
        "moe_layer_freq": model.moe_layer_freq if isinstance(model.moe_layer_freq, int) else list(model.moe_layer_freq),
        **{
            name: _one_or_list(getattr(model, name))
            for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
        },
        **{name: value for name, value in asdict(config.tokenizer).items() if value is not None},
        "layernorm_epsilon": model.norm_epsilon,
        "layernorm_zero_centered_gamma": model.apply_layernorm_1p,
        "padded_vocab_size": round_up(embeddings, model.make_vocab_size_divisible_by),
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "global_batch_size": training.batches.final,
        "seed": training.seed,
        "consumed_train_samples": state["consumed_samples"],
        "consumed_valid_samples": lineage.get("consumed_valid_samples", 0) + validated,
        "no_save_optim": not checkpoint.has_optimizer,
        "no_save_rng": True,
        "add_position_embedding": True,
        "data_parallel_random_init": False,
        **lineage.get("arguments", {}),
    }


def _one_or_list(values: tuple[object, ...]) -> object:
    return values[0] if len(values) == 1 else list(values)


def _optimizer_state(checkpoint: Checkpoint, adam: str, *, of_experts: bool) -> dict[str, Any]:
    """The state dicts of the FP32, the mixed-precision and the distributed optimizer in one, without their tensors."""
    settings, state = checkpoint.config().optimizer, checkpoint.run["state"]
    steps = max(parameter.steps for parameter in checkpoint.parameters.values())
    group = {
        **{name: state["schedule"][name] for name in ("max_lr", "min_lr")},
        "wd_mult": 1.0,
        "lr_mult": 1.0,
        "is_expert_parallel": of_experts,
        "is_decoupled_lr": False,
        "lr": 0.0,
        "weight_decay": 0.0,  # the scheduler sets these as it loads
        "betas": (settings.adam_beta1, settings.adam_beta2),
        "eps": settings.adam_eps,
        "default_config": True,
        "bias_correction": True,
        "step": steps,
    }
    decoupled = {"max_lr": settings.decoupled_lr, "min_lr": settings.decoupled_min_lr, "default_config": False}
    overrides: list[Any] = [{}, *([decoupled] if settings.decoupled_lr is not None else []), {"wd_mult": 0.0}]

    def inner() -> dict[str, Any]:
        """PyTorch's Adam needs a step count for each parameter, and the fused ones take no such state."""
        counted = {"common_step": torch.tensor(float(steps))} if adam == "torch" else {}
        return {"state": counted, "param_groups": [group | override for override in overrides]}

    optimizer = {**inner(), "optimizer": inner(), "param_state_sharding_type": "fully_reshardable"}
    if (loss_scale := state["loss_scale"]) is not None:
        scaler = {theirs: loss_scale[ours] for ours, theirs in LOSS_SCALE_FIELDS}
        optimizer["grad_scaler"] = scaler | {"scale": torch.tensor([float(scaler["scale"])])}
    return optimizer
