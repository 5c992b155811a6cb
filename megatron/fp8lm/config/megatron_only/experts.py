"""Megatron's mixtures of experts, which fp8-lm lacks."""

from megatron.fp8lm.config.megatron_only.feature import Feature

FEATURES = (
    Feature(
        "replaced MLPs by mixtures of experts, with a router that picks some for each token",
        "--num-experts=0",
        options="""
        --disable-moe-grouped-gemm --disable-moe-router-aux-loss-fusion --moe-apply-probs-on-input
        --moe-aux-loss-coeff=... --moe-combine-bwd-dtype= --moe-deepep-num-sms= --moe-dispatch-fwd-dtype=
        --moe-enable-deepep --moe-enable-routing-replay --moe-ep-invariant-combine --moe-expert-capacity-factor=
        --moe-expert-rank-capacity-factor= --moe-extended-tp --moe-ffn-hidden-size= --moe-flex-dispatcher-backend=
        --moe-flex-dispatcher-num-sms= --moe-grouped-gemm --moe-hybridep-num-blocks-permute=
        --moe-hybridep-num-blocks-unpermute= --moe-hybridep-num-sms= --moe-hybridep-num-sms-preprocessing=
        --moe-hybridep-pad-uneven-dispatch-inputs --moe-hybridep-routing-map-mode= --moe-input-jitter-eps=
        --moe-latent-size= --moe-layer-freq= --moe-layer-recompute --moe-megakernel-backend=
        --moe-megakernel-backend-config= --moe-mlp-glu-interleave-size= --moe-ncclep-zero-copy --moe-num-hash-layers=
        --moe-pad-expert-input-to-capacity --moe-pad-experts-for-cuda-graph-inference --moe-paged-stash
        --moe-paged-stash-buffer-size-factor-cpu= --moe-paged-stash-buffer-size-factor-cuda=
        --moe-paged-stash-page-size= --moe-per-layer-logging --moe-permute-fusion --moe-permute-fusion-into-hybridep
        --moe-router-bias-update-rate= --moe-router-dtype= --moe-router-enable-expert-bias --moe-router-force-biased=
        --moe-router-force-load-balancing --moe-router-fusion --moe-router-group-topk=
        --moe-router-load-balancing-type=... --moe-router-num-groups= --moe-router-padding-for-fp8
        --moe-router-padding-for-quantization --moe-router-pre-softmax --moe-router-qb-num-bins=
        --moe-router-quantile-balancing-ema= --moe-router-quantile-balancing-estimation-scope=
        --moe-router-score-function= --moe-router-skip-muon --moe-router-topk= --moe-router-topk-scaling-factor=
        --moe-routing-trace-capture-hidden-states --moe-routing-trace-capture-logits --moe-routing-trace-dump-weights
        --moe-routing-trace-max-training-iters= --moe-routing-trace-path= --moe-shared-expert-gate
        --moe-shared-expert-glu-interleave-size= --moe-shared-expert-intermediate-size= --moe-shared-expert-overlap
        --moe-shortcut-connection --moe-shortcut-disable-mtp --moe-shortcut-parallel --moe-shortcut-post-norm
        --moe-single-grouped-bias --moe-single-grouped-weight --moe-token-dispatcher-type= --moe-token-drop-policy=
        --moe-training-matches-inference --moe-upcycling-granularity= --moe-use-grouped-tensor
        --moe-use-legacy-grouped-gemm --moe-use-norm-before-up-proj --moe-use-upcycling
        --moe-virtual-expert-load-balance --moe-z-loss-coeff= --no-moe-grouped-gemm --no-moe-router-aux-loss-fusion
        --overlap-moe-expert-parallel-comm --expert-data-parallel-sharding-strategy=
        --expert-num-distributed-optimizer-instances= --expert-outer-dp-sharding-strategy=
        --expert-tensor-parallel-num-weight-shards= --expert-tensor-parallel-size= --gtp-expert-remat-nccl-ub=...
        --overlap-dispatch-backward-with-experts-wgrad --save-tokens-per-expert-interval=
        --use-grouped-gemm-for-shared-expert --ep-overlap-early-attn-memory-release
        """,
    ),
)
