"""Flags for logs, metrics and profiles."""

from megatron.fp8lm.config.flags.definition import COUNT, DIRECTORY, NAME, PATH, SIZE, Flag
from megatron.fp8lm.config.values import Choice, Integer

LOGGING = (
    Flag("--log-interval", SIZE, "(100)"),
    Flag("--log-throughput", None, "add TFLOP/s to the log line"),
    Flag("--metrics-file", PATH, "append JSON Lines here"),
    Flag("--tensorboard-dir", DIRECTORY),
    Flag("--log-validation-ppl-to-tensorboard", None),
    Flag(
        "--health-interval", COUNT, "measure underflow, saturation and noise; 0 for never (100, in whole log intervals)"
    ),
    Flag(
        "--no-check-for-nan-in-loss-and-grad",
        None,
        "skip a non-finite step without naming the tensor",
        sets=("check_for_nan_in_loss_and_grad", False),
    ),
    Flag("--log-params-norm", None, "log the weights' norm, and each layer's weight and gradient norms"),
    Flag("--log-max-attention-logit", None, "measure it, by layer, in each logged step"),
    Flag("--timing-log-level", Integer(0, 2), "1 times a step's phases and saves; 2 also its passes and links (0)"),
    Flag("--timing-log-option", Choice(("max", "minmax", "all")), "which ranks' times are shown (minmax)"),
    Flag("--log-timers-to-tensorboard", None, "and to Weights & Biases"),
    Flag("--log-straggler", None, "name the slowest and the fastest rank, by their own computation"),
    Flag("--straggler-minmax-count", SIZE, "ranks to name at each end (1)"),
    Flag("--wandb-project", NAME, "log to this Weights & Biases project"),
    Flag("--wandb-exp-name", NAME, "the run's name there"),
    Flag("--wandb-entity", NAME, "the team or user that owns the project"),
    Flag("--wandb-save-dir", DIRECTORY, "for its local files (wandb, under --save)"),
    Flag("--nvtx-ranges", None, "name the parts of every step for Nsight Systems, also without --profile"),
    Flag("--profile", None, "mark a range of steps for Nsight Systems; on a CPU, write a trace"),
    Flag("--profile-step-start", COUNT, "(10)"),
    Flag("--profile-step-end", SIZE, "(12)"),
    Flag("--profile-ranks", COUNT, "(all)", count="many"),
    Flag("--use-pytorch-profiler", None, "write PyTorch's trace of that range to --tensorboard-dir"),
)
