"""Flags for commands that run a saved model forwards, resolved to the `RunConfig` that builds it."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import DIRECTORY, FLAGS, GROUPS, SIZE, Flag
from megatron.fp8lm.config.resolve import resolve
from megatron.fp8lm.config.schema import PrecisionConfig, RunConfig


def _flags(names: str) -> tuple[Flag, ...]:
    return tuple(FLAGS[name] for name in names.split())


LOAD = Flag("--load", DIRECTORY, "a checkpoint, or a directory of them for its newest")
STEP = Flag("--ckpt-step", SIZE, "the iteration to load from that directory (the newest)")
_PRECISION = (
    Flag("--opt-level", FLAGS["--opt-level"].kind, "multiply and store weights as this level does (O0)"),
    Flag("--bf16", None, "BF16 activations (the default once any of these flags is given)"),
    Flag("--no-bf16", None, "FP32 activations", sets=("bf16", False)),
    *_flags(
        """
        --fp16 --fp8-format --fp8-recipe --fp8-output-proj --weight-format --embedding-weight-format
        --first-last-layers-bf16 --num-layers-at-start-in-bf16 --num-layers-at-end-in-bf16 --tp-link-format
        --pp-link-format --fp4-format --fp4-recipe --fp4-scaling --fp4-occ-alpha --no-fp4-occ --no-fp4-compensation
        --fp4-operands --fp4-four-over-six --fp4-remove-mean --moe-dispatch-fwd-dtype --moe-combine-fwd-dtype
        """
    ),
)
_RUNNING = (
    STEP,
    Flag("--seq-length", SIZE, "the most tokens that the model sees at once (the checkpoint's)"),
    *_flags(
        """
        --attention-backend --tensor-model-parallel-size --pipeline-model-parallel-size
        --decoder-first-pipeline-num-layers --decoder-last-pipeline-num-layers
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split --distributed-backend
        --distributed-timeout-minutes --expert-model-parallel-size --expert-tensor-parallel-size
        """
    ),
)
RUNNING_GROUPS = (("precision (as it was trained, unless any of these is given)", _PRECISION), ("running", _RUNNING))
_NOT_ARCHITECTURE = (
    "--seq-length --hidden-dropout --attention-dropout --init-method-std --attention-backend --transformer-impl"
)
STOCK_GROUP = (
    "for a checkpoint from stock Megatron that does not record them",
    (
        *(flag for flag in dict(GROUPS)["model"] if flag.name not in _NOT_ARCHITECTURE.split()),
        *_flags("--tokenizer-type --tokenizer-model --vocab-file --merge-file --vocab-size"),
        *_flags("--tiktoken-pattern --tiktoken-num-special-tokens --tiktoken-special-tokens"),
    ),
)
# What a `RunConfig` must have, and no forward pass reads.
NO_TRAINING = MappingProxyType({"micro_batch_size": 1, "train_iters": 1, "lr": 1.0, "mock_data": True})
BF16 = PrecisionConfig(dtype="bf16")


def _route_every_token(args: Arguments) -> None:
    """A capacity would make a token's output depend on the rest of its batch, and on the tokens after it."""
    if args["moe_expert_capacity_factor"] is not None:
        args.notices.append(f"No token is dropped here: {args.show('moe_expert_capacity_factor')} applies to training.")
    args.take({"moe_expert_capacity_factor": None, "moe_router_force_load_balancing": False})
    if args["add_bias_linear"] is not False:  # experts with biases cannot be divided
        args.take({"expert_tensor_parallel_size": 1})


def resolve_inference(args: Arguments, world_size: int) -> RunConfig:
    if not args.require("load"):
        args.raise_errors()
    args.take({**NO_TRAINING, "bf16": True})
    from megatron.fp8lm.checkpoint.embeddings import with_saved_embeddings
    from megatron.fp8lm.checkpoint.inheritance import inherit

    saved = inherit(args)
    if saved is None:
        if args["num_layers"] is None:
            args.errors.append(f"{args['load']} is from stock Megatron: give its model's and its tokenizer's flags")
            args.raise_errors()
        if args["seq_length"] is None and args["max_position_embeddings"] is not None:
            args.take({"seq_length": args["max_position_embeddings"]})
    if args["num_experts"]:
        _route_every_token(args)
    config = resolve(args, world_size)
    if saved is None or any(flag.key in args.given for flag in _PRECISION):
        return with_saved_embeddings(config)
    # These commands never split the sequence, so the link that carried the run's activations carries them now.
    recipe = saved.precision.recipe
    recipe = replace(recipe, tensor_link=recipe.sequence_link) if saved.parallel.sequence_parallel else recipe
    return replace(config, precision=replace(saved.precision, recipe=recipe, transformer_impl="local"))
