"""One call that moves a Transformers or TRL trainer to a level, with its reference and reward models.

    trainer = RLOOTrainer(...)
    fp8.hugging_face.prepare(trainer, "O4")
    trainer.train()

A trainer's constructor loads, casts, moves and wraps its models, so they are converted after it. Only the given
trainer and its own accelerator are changed.
"""

from __future__ import annotations

import glob
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback

from fp8.accelerate import hand_over
from fp8.conversion.initialize import initialize
from fp8.conversion.modules import is_converted
from fp8.optimizer.adamw import AdamW
from fp8.recipe import Recipe

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    trainer: Trainer,
    opt_level: str = "O2",
    *,
    exclude: Sequence[str] = (),
    quantize_frozen: bool = True,
    **options: Any,
) -> AdamW:
    """Convert the trainer's model and optimizer, and freeze its reference and reward models. Returns the optimizer.

    The arguments are those of `fp8.initialize`, but frozen weights are stored in FP8 unless told otherwise, and `seed`
    is the trainer's. `exclude` applies to the model and to its reference.
    """
    overrides = {field.name: options[field.name] for field in fields(Recipe) if field.name in options}
    _check_trainer(trainer)
    _check_ranks(trainer, options)
    _check_trl_options(trainer.args, Recipe.for_level(opt_level, **overrides), quantize_frozen)
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    model = trainer.model
    if trainer.args.bf16_full_eval or trainer.args.fp16_full_eval:  # with these the trainer moves it only later
        model.to(trainer.args.device)
    _, optimizer = initialize(
        model,
        trainer.create_optimizer(),
        opt_level,
        exclude=[*patterns, *_task_heads(model)],
        quantize_frozen=quantize_frozen,
        **{"seed": trainer.args.seed, **options},
    )
    trainer.optimizer = optimizer
    trainer.add_callback(_SameParameters(optimizer))
    hand_over(trainer.accelerator, optimizer)

    rewards: list[tuple[object, list[str]]] = [(reward, []) for reward in getattr(trainer, "reward_funcs", ())]
    for other, kept in [(getattr(trainer, "ref_model", None), patterns), *rewards]:
        if isinstance(other, nn.Module) and not is_converted(other):
            inner = trainer.accelerator.unwrap_model(other, keep_torch_compile=False)
            freeze(inner, opt_level, exclude=kept, quantize_frozen=quantize_frozen, **overrides)
    return optimizer


def freeze(
    model: Model, opt_level: str = "O2", *, exclude: Sequence[str] = (), quantize_frozen: bool = True, **overrides: Any
) -> Model:
    """Convert a model that is only ever evaluated. It then computes what a model trained at this level would."""
    model.requires_grad_(False).eval()
    patterns = [*([exclude] if isinstance(exclude, str) else exclude), *_task_heads(model)]
    return initialize(model, None, opt_level, exclude=patterns, quantize_frozen=quantize_frozen, **overrides)[0]


def _task_heads(model: nn.Module) -> list[str]:
    """Patterns for the small layers that give a score or a class: rounding there would go straight into the result."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or inner.base_model is inner or inner.get_output_embeddings() is not None:
        return []
    heads = [child for child in inner.children() if child is not inner.base_model]
    return [glob.escape(name) for name, module in model.named_modules() if module in heads]


def _check_trainer(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"prepare takes a Transformers or TRL trainer, not {type(trainer).__name__}")
    if is_converted(trainer.model):
        raise ValueError("the trainer's model is converted already: call prepare once, and in place of fp8.initialize")
    if isinstance(trainer.optimizer, AcceleratedOptimizer):
        raise ValueError("this trainer has trained already: call prepare before train")
    if trainer.model_init is not None:
        raise ValueError("model_init would replace the converted model: pass the model itself")
    args = trainer.args
    dtypes = {parameter.dtype for parameter in trainer.model.parameters()}
    if (args.bf16_full_eval and dtypes != {torch.bfloat16}) or (args.fp16_full_eval and dtypes != {torch.float16}):
        raise ValueError("bf16_full_eval and fp16_full_eval would cast the converted model: load it in that dtype")


def _check_ranks(trainer: Trainer, options: Mapping[str, Any]) -> None:
    args = trainer.args
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.parallelism_config is not None:
        raise ValueError("FSDP, DeepSpeed and parallelism_config are not supported: launch with plain torchrun")
    if args.n_gpu > 1:
        raise ValueError("several GPUs in one process mean DataParallel: launch with torchrun, or make one GPU visible")
    if "data_parallel" in options:
        raise ValueError("data_parallel cannot be chosen: the trainer deals its batches to all ranks")
    if args.ddp_bucket_cap_mb is not None:
        raise ValueError("ddp_bucket_cap_mb would have no effect: pass bucket_elements to prepare")
    if args.ddp_broadcast_buffers:
        raise ValueError("ddp_broadcast_buffers is not supported: buffers are copied from rank 0 only once")
    if options.get("shard_optimizer") and args.save_strategy != "no" and not args.save_only_model:
        raise ValueError(
            "shard_optimizer needs save_only_model or save_strategy='no': the trainer saves rank 0's optimizer alone"
        )


def _check_trl_options(args: object, recipe: Recipe, quantize_frozen: bool) -> None:
    stored = {recipe.weight, recipe.embedding_weight} != {"native"}
    if stored and getattr(args, "use_vllm", False):
        raise ValueError("use_vllm is not supported: vLLM cannot take FP8 weights as they are stored")
    if stored and quantize_frozen and getattr(args, "sync_ref_model", False):
        raise ValueError("sync_ref_model needs quantize_frozen=False: a moving average of FP8 weights would stall")
    rounds = stored or recipe.product != "native" or recipe.fp4 != "off"
    if rounds and getattr(args, "precompute_ref_log_probs", False):
        raise ValueError("precompute_ref_log_probs is not supported: it has used a reference that is not yet in FP8")


class _SameParameters(TrainerCallback):
    """Stops a run whose parameters were replaced after `prepare`, as they would never be updated."""

    def __init__(self, optimizer: AdamW) -> None:
        self.optimizer = optimizer

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        present = {id(parameter) for parameter in model.parameters()}
        for slot in self.optimizer.slots:
            if id(slot.parameter) not in present:
                raise RuntimeError(
                    f"{slot.name} was replaced after prepare. Resizing and merging do that, and so does resuming "
                    "an adapter that is not in float32"
                )
