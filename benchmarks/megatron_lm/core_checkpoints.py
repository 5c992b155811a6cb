"""Checkpoints of a run, written by the installed megatron-core's own model, optimizers and distributed checkpointing.

This needs no `megatron.training`, so it serves every supported release. No step is taken: the weights are random, and
each element's master and moments are `state_of` its weight, so a reader can check where every value belongs.
"""

from __future__ import annotations

import argparse
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from megatron.fp8lm.checkpoint.directory import TRACKER, folder_name
from megatron.fp8lm.config.schema import RunConfig

ITERATION, ADAM_STEPS, VALIDATED = 10, 9, 24  # one step was skipped
LOSS_SCALE = 512.0
_VOCABULARIES = ("embedding.word_embeddings.", "output_layer.")
_SHARED_FIELDS = """num_layers hidden_size num_attention_heads num_query_groups ffn_hidden_size normalization
    add_bias_linear add_qkv_bias"""
_EXPERT_FIELDS = """moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_score_function moe_router_enable_expert_bias"""


def state_of(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    weight = weight.detach().float()
    return {"master": weight * (1 + 2**-13), "exp_avg": weight * -1e-3, "exp_avg_sq": weight.square() * 1e-4}


def write(
    root: Path,
    config: RunConfig,
    layout: str | None,
    adapt: Callable[[Any], None] = lambda chunk: None,
    core: dict[str, Any] | None = None,
    optimizer: dict[str, Any] | None = None,
    recorded: dict[str, Any] | None = None,
) -> None:
    """Collective, after `without_cuda.install`. `layout` is the distributed optimizer's, or None for the plain one.

    `adapt` may change each model chunk. The others override Megatron's two configs and the recorded flags.
    """
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    parallel, dtype = config.parallel, config.precision.dtype
    parallel_state.initialize_model_parallel(
        parallel.tensor_model_parallel_size,
        parallel.pipeline_model_parallel_size,
        parallel.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=parallel.expert_model_parallel_size,
        expert_tensor_parallel_size=parallel.expert_tensor_parallel_size,
    )
    precision = {"bf16": dtype == "bf16", "fp16": dtype == "fp16"}
    chunks = _model_chunks(config, precision | (core or {}), adapt, distributed=layout is not None)
    settings = {"lr": config.optimizer.lr, "min_lr": config.optimizer.min_lr, **(optimizer or {})}
    settings["use_distributed_optimizer"] = layout is not None
    adam = get_megatron_optimizer(OptimizerConfig(initial_loss_scale=LOSS_SCALE, **precision, **settings), chunks)
    _set_state(adam)
    scheduler = OptimizerParamScheduler(adam, **asdict(config.schedule))
    scheduler.step(config.training.batches.samples_after(ADAM_STEPS))

    content = {"chained_optim_avoid_prefix": True, **({"distrib_optim_sharding_type": layout} if layout else {})}
    metadata = content | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {f"model{i}": chunk.module.sharded_state_dict(metadata=metadata) for i, chunk in enumerate(chunks)}
    state["optimizer"] = adam.sharded_state_dict(state, metadata=metadata)
    consumed = config.training.batches.samples_after(ITERATION)
    arguments = {"consumed_train_samples": consumed, "consumed_valid_samples": VALIDATED, "seed": config.training.seed}
    arguments["expert_model_parallel_size"] = parallel.expert_model_parallel_size
    state |= {"args": argparse.Namespace(**arguments | (recorded or {})), "iteration": ITERATION}
    state |= {"opt_param_scheduler": scheduler.state_dict(), "checkpoint_version": 3.0}
    (folder := root / folder_name(ITERATION)).mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(folder), content_metadata=content)
    (root / TRACKER).write_text(str(ITERATION))
    torch.distributed.barrier()
    with mock.patch("torch.distributed.destroy_process_group"):  # the next checkpoint uses the same groups
        parallel_state.destroy_model_parallel()


def _model_chunks(
    config: RunConfig, settings: dict[str, Any], adapt: Callable[[Any], None], *, distributed: bool
) -> list[Any]:
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.transformer_config import TransformerConfig

    model, parallel = config.model, config.parallel
    dtype = torch.bfloat16 if settings["bf16"] else torch.float16 if settings["fp16"] else torch.float32
    core = TransformerConfig(
        **{name: getattr(model, name) for name in _SHARED_FIELDS.split()},
        **{name: value for name, value in asdict(parallel).items() if name.endswith("model_parallel_size")},
        num_layers_in_first_pipeline_stage=parallel.decoder_first_pipeline_num_layers,
        **_experts(config),
        gated_linear_unit=model.swiglu,
        pipeline_dtype=dtype,
        use_cpu_initialization=True,
        perform_initialization=False,
        **settings,
    )
    multiple = model.make_vocab_size_divisible_by * parallel.tensor_model_parallel_size
    virtual, chunks = parallel.virtual_pipeline_model_parallel_size, []
    for stage in range(virtual) if virtual else [None]:
        chunk = GPTModel(
            core,
            get_gpt_decoder_block_spec(
                core, use_transformer_engine=False, normalization=model.normalization, vp_stage=stage
            ),
            vocab_size=-(-(config.tokenizer.vocab_size or 0) // multiple) * multiple,
            max_sequence_length=model.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=not model.untie_embeddings_and_output_weights,
            position_embedding_type=model.position_embedding_type.replace("rope", "none"),  # it has no weights
            vp_stage=stage,
        ).to(dtype)
        for name, parameter in chunk.named_parameters():
            where = (name, stage, parallel_state.get_pipeline_model_parallel_rank())
            is_tied = chunk.share_embeddings_and_output_weights and name.startswith(_VOCABULARIES)
            shard = parallel_state.get_tensor_model_parallel_rank() * getattr(parameter, "tensor_model_parallel", 0)
            shard = _expert_shard(name) if ".experts." in name else shard
            seed = zlib.crc32(repr((None if is_tied else where, shard)).encode())
            parameter.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(seed))
        adapt(chunk)
        buckets = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed,
            overlap_grad_reduce=parallel.overlap_grad_reduce,
            bucket_size=parallel.ddp_bucket_size,
        )
        chunks.append(DistributedDataParallel(core, buckets, chunk, disable_bucketing=bool(stage)))
    return chunks


def _experts(config: RunConfig) -> dict[str, Any]:
    model, parallel = config.model, config.parallel
    if model.num_experts is None:
        return {}
    return {
        **{name: getattr(model, name) for name in _EXPERT_FIELDS.split()},
        "num_moe_experts": model.num_experts,
        "moe_layer_freq": model.moe_layer_freq if isinstance(model.moe_layer_freq, int) else list(model.moe_layer_freq),
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
        "expert_tensor_parallel_size": parallel.expert_tensor_parallel_size,
        "activation_func": torch.nn.functional.silu if model.swiglu else torch.nn.functional.gelu,
    }


def _expert_shard(name: str) -> object:
    from megatron.core import parallel_state

    is_divided = not name.endswith("linear_fc2.bias")
    return (
        parallel_state.get_expert_model_parallel_rank(),
        parallel_state.get_expert_tensor_parallel_rank() * is_divided,
    )


def _set_state(chained: Any) -> None:
    for optimizer in chained.chained_optimizers:
        for master in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            state = state_of(master)
            master.data.copy_(state.pop("master"))
            optimizer.optimizer.state[master].update(state, step=torch.tensor(float(ADAM_STEPS)))
