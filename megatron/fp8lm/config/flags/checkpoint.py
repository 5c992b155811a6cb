"""Flags for saving, loading and stopping."""

from megatron.fp8lm.config.flags.definition import DIRECTORY, PATH, POSITIVE, SIZE, Flag
from megatron.fp8lm.config.values import Choice

CHECKPOINT = (
    Flag("--save", DIRECTORY, "where checkpoints go"),
    Flag("--save-interval", SIZE, "(only at the end and on stopping)"),
    Flag("--async-save", None, "write while training goes on"),
    Flag("--keep-last-checkpoints", SIZE, "delete older ones after each save (keep all)"),
    Flag("--save-retain-interval", SIZE, "keep the multiples of this step, and delete other older checkpoints"),
    Flag("--ckpt-format", Choice(("torch_dist", "torch", "torch_dcp", "fsdp_dtensor")), "always torch_dist"),
    Flag("--no-save-optim", None),
    Flag("--no-save-rng", None),
    Flag("--load", DIRECTORY, "resume from here if it holds a checkpoint"),
    Flag("--ckpt-step", SIZE, "load this iteration; in --save, later checkpoints are set aside (the newest)"),
    Flag("--exit-on-missing-checkpoint", None, "and fail if it holds none"),
    Flag("--finetune", None, "load weights alone and start at step 0"),
    Flag("--pretrained-checkpoint", DIRECTORY, "--finetune from here, unless --load holds a checkpoint"),
    Flag("--use-checkpoint-args", None, "take the architecture and the tokenizer from --load"),
    Flag("--no-load-optim", None),
    Flag("--no-load-rng", None),
    Flag("--override-opt-param-scheduler", None, "take the learning rate schedule from the flags"),
    Flag("--use-checkpoint-opt-param-scheduler", None, "take it from the checkpoint"),
    Flag("--exit-interval", SIZE, "save and exit at multiples of this step"),
    Flag("--exit-duration-in-mins", POSITIVE, "save and exit after this long"),
    Flag("--exit-signal-handler", None, "save and exit on SIGTERM, SIGUSR1 or SIGHUP"),
    Flag("--stop-file", PATH, "save and exit once this file exists"),
)
