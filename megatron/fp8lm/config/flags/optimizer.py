"""Flags for the optimizer and its learning rate and weight decay schedules."""

from megatron.fp8lm.config.flags.definition import AMOUNT, COUNT, FRACTION, POSITIVE, SIZE, Flag, field_choice
from megatron.fp8lm.config.schema import OptimizerConfig, ScheduleConfig
from megatron.fp8lm.config.values import Choice, Integer

OPTIMIZER = (
    Flag("--optimizer", Choice(("adam", "muon", "dist_muon")), "dist_muon is muon, sharded (adam, which is AdamW)"),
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
MUON = (
    Flag("--muon-momentum", FRACTION, "(0.9)"),
    Flag("--muon-nesterov", None, "look ahead along the momentum"),
    Flag("--muon-scale-mode", field_choice(OptimizerConfig, "muon_scale_mode"), "of the update, by shape (spectral)"),
    Flag("--muon-extra-scale-factor", POSITIVE, "0.2 gives updates about the size of AdamW's (1)"),
    Flag("--muon-num-ns-steps", Integer(1, 99), "of the Newton-Schulz iteration (5)"),
    Flag("--muon-coefficient-type", field_choice(OptimizerConfig, "muon_coefficient_type"), "(quintic)"),
    Flag(
        "--muon-fp32-matmul-prec",
        field_choice(OptimizerConfig, "muon_fp32_matmul_prec"),
        "medium iterates in BF16, and the others in FP32 (medium)",
    ),
    Flag("--muon-no-split-qkv", None, "orthogonalise Q, K and V as one matrix", sets=("muon_split_qkv", False)),
    Flag("--muon-split-qkv-per-head", None, "or each of their heads alone"),
    Flag(
        "--muon-tp-mode",
        Choice(("duplicated", "distributed", "auto", "layer_sharded", "blockwise")),
        "matrices are always orthogonalised whole, so blockwise is refused where they are cut",
    ),
    Flag("--muon-scalar-optimizer", Choice(("adam",), otherwise="all that Muon leaves is updated by Adam")),
    Flag("--moe-router-skip-muon", None, "always so: routers are updated by Adam"),
)
