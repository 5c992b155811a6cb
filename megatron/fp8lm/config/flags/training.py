"""Flags for the run as a whole: its length, batches, validation and recomputation."""

from megatron.fp8lm.config.flags.definition import COUNT, POSITIVE, SIZE, Flag
from megatron.fp8lm.config.presets import PRESETS
from megatron.fp8lm.config.values import Choice, Integer, Text

RUN = (
    Flag("--preset", Choice(tuple(PRESETS)), "defaults for a known model; any other flag overrides them"),
    Flag("--dry-run", None, "check the command without training"),
    Flag("--gpus", SIZE, "the number of ranks that --dry-run checks for"),
    Flag("--seed", Integer(0, 2**31 - 1), "for weights, data order, dropout and rounding (1234)"),
    Flag("--deterministic-mode", None, "use only kernels that repeat bit for bit"),
)
TRAINING = (
    Flag("--micro-batch-size", SIZE, "required without a preset"),
    Flag("--global-batch-size", SIZE, "(micro-batch × data-parallel size)"),
    Flag("--rampup-batch-size", COUNT, "start, increment, and samples until the global batch size", count=3),
    Flag("--step-batch-size-schedule", Text("TOKENS:SIZE"), 'such as "0:768 250B:1536"', count="many"),
    Flag("--train-iters", SIZE, "the length of the run; this or --train-samples is required"),
    Flag("--train-samples", SIZE),
    Flag("--iterations-to-skip", SIZE, "pass over these steps' data without training on it", count="many"),
    Flag("--eval-iters", Integer(-1), "batches in a validation; 0 for none (100)"),
    Flag("--eval-interval", SIZE, "(1000)"),
    Flag("--calculate-per-token-loss", None, "average over the batch's tokens, not over micro-batches"),
    Flag("--divergence-patience", COUNT, "non-finite or high-loss steps that end a run; 0 for never (100)"),
    Flag("--divergence-factor", POSITIVE, "a loss is high above this many times its recent level (1.5)"),
    Flag("--recompute-granularity", Choice(("full", "selective")), "recompute whole layers, or attention alone"),
    Flag("--recompute-method", Choice(("uniform", "block")), "all layers in groups, or the first few (uniform)"),
    Flag("--recompute-num-layers", SIZE, "the size of a group, or of the block (1)"),
    Flag("--manual-gc", None, "collect Python's garbage on all ranks at the same steps"),
    Flag("--manual-gc-interval", COUNT, "(0: only around validation)"),
    Flag("--empty-unused-memory-level", Integer(0, 2), "how often the GPU's cached memory is released (0)"),
)
