"""What fp8-lm lacks of Megatron's mixtures of experts. These options are refused once --num-experts is given."""

from megatron.fp8lm.config.megatron_only.feature import Feature

FEATURES = (
    Feature(
        "replaced MLPs by mixtures of experts, with a router that picks some for each token",
        "--num-experts=0",
        options="""
        --moe-apply-probs-on-input --moe-enable-routing-replay --moe-expert-rank-capacity-factor= --moe-extended-tp
        --moe-latent-size= --moe-mlp-glu-interleave-size= --moe-num-hash-layers= --moe-router-force-biased=
        --moe-routing-trace-capture-hidden-states --moe-routing-trace-capture-logits
        --moe-routing-trace-dump-weights --moe-routing-trace-max-training-iters= --moe-routing-trace-path=
        --moe-shared-expert-glu-interleave-size= --moe-shortcut-connection --moe-shortcut-disable-mtp
        --moe-shortcut-parallel --moe-shortcut-post-norm --moe-training-matches-inference --moe-ep-invariant-combine
        --moe-use-norm-before-up-proj --moe-use-upcycling --expert-tensor-parallel-num-weight-shards=
        --save-tokens-per-expert-interval=
        """,
    ),
)
