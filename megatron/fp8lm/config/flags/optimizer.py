"""Flags for the optimizer and its learning rate and weight decay schedules."""

from megatron.fp8lm.config.flags.definition import AMOUNT, COUNT, FRACTION, POSITIVE, SIZE, Flag, field_choice
from megatron.fp8lm.config.schema import ScheduleConfig
from megatron.fp8lm.config.values import Choice

OPTIMIZER = (
    Flag("--optimizer", Choice(("adam",), otherwise="AdamW is the only optimizer")),
    Flag("--lr", POSITIVE, "the peak learning rate; required without a preset"),
    Flag("--min-lr", AMOUNT, "(0)"),
    Flag("--decoupled-lr", POSITIVE, "the peak learning rate of embeddings and the output layer"),
    Flag("--decoupled-min-lr", AMOUNT, "(--min-lr)"),
    Flag("--lr-decay-style", field_choice(ScheduleConfig, "lr_decay_style"), "(linear)"),
    Flag("--lr-decay-iters", SIZE, "(the whole run)"),
    Flag("--lr-decay-samples", SIZE),
    Flag("--lr-warmup-iters", COUNT, "(0)"),
    Flag("--lr-warmup-samples", COUNT),
    Flag("--lr-warmup-fraction", FRACTION, "as a share of the decay"),
    Flag("--lr-warmup-init", AMOUNT, "the learning rate that warm-up starts from (0)"),
    Flag("--lr-wsd-decay-style", field_choice(ScheduleConfig, "lr_wsd_decay_style"), "(exponential)"),
    Flag("--lr-wsd-decay-iters", SIZE, "the length of WSD's final decay"),
    Flag("--lr-wsd-decay-samples", SIZE),
    Flag("--weight-decay", AMOUNT, "(0.01)"),
    Flag("--weight-decay-incr-style", field_choice(ScheduleConfig, "wd_incr_style"), "(constant)"),
    Flag("--start-weight-decay", AMOUNT),
    Flag("--end-weight-decay", AMOUNT),
    Flag("--no-embedding-weight-decay", None, "exempt the embeddings", sets=("embedding_weight_decay", False)),
    Flag("--apply-wd-to-qk-layernorm", None, "decay the norms of queries and keys, unlike other vectors"),
    Flag("--adam-beta1", FRACTION, "(0.9)"),
    Flag("--adam-beta2", FRACTION, "(0.999)"),
    Flag("--adam-eps", POSITIVE, "(1e-8)"),
    Flag("--clip-grad", AMOUNT, "the largest gradient norm; 0 for no clipping (1.0)"),
)
