"""Megatron's flags that cannot change results, and are accepted with a notice that they have no effect here.

A flag that another group defines is that group's, so implementing one needs no edit here. `listed` gives the notation.
"""

from types import MappingProxyType

from megatron.fp8lm.config.flags.definition import listed

# Implemented flags that need another, by key, with Megatron's defaults. A script may spell these out in any case.
IDLE_VALUES = MappingProxyType(
    {
        "rotary_base": 10000,
        "rotary_percent": 1.0,
        "rope_scaling_factor": 8.0,
        "rotary_scaling_factor": 1.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 0.0,
        "num_query_groups": 1,
        "num_virtual_stages_per_pipeline_rank": 1,
        "num_layers_at_start_in_bf16": 1,
        "num_layers_at_end_in_bf16": 1,
        "fp8_recipe": "delayed",
        "fp8_margin": 0,
        "fp8_amax_history_len": 1,
        "fp8_amax_compute_algo": "most_recent",
        "lr_wsd_decay_style": "exponential",
        "tiktoken_num_special_tokens": 1000,
    }
)
TEXT_ENCODING = listed(
    """
    --tokenizer-hf-include-special-tokens --tokenizer-hf-no-include-special-tokens --tokenizer-hf-no-use-fast
    --tokenizer-hf-use-fast --disable-tokenizer-sentencepiece-ignore-extra-whitespaces
    --no-tokenizer-sentencepiece-ignore-extra-whitespaces --tokenizer-sentencepiece-legacy --legacy-tokenizer
    --use-gigatoken
    """,
    "pretraining reads tokens, not text",
)
HINTS = (
    # Kernels and their fusions.
    *listed("""
        --cross-entropy-fusion-impl= --cross-entropy-loss-fusion --no-bias-dropout-fusion --no-bias-gelu-fusion
        --no-bias-swiglu-fusion --no-gradient-accumulation-fusion --no-gradient-reduce-div-fusion
        --no-masked-softmax-fusion --no-rope-fusion --no-persist-layer-norm --use-flash-attn --flash-attention-version=
        --use-mcore-models --use-legacy-models --use-precision-aware-optimizer --use-fused-weighted-squared-relu
        --fused-residual-rmsnorm --fused-single-qkv-rope --use-transformer-engine-op-fuser --use-te-activation-func
        --use-grouped-gemm-for-dense-mlp --cuda-graph-impl= --cuda-graph-modules=... --cuda-graph-pair-hybrid-layers
        --cuda-graph-scope=... --cuda-graph-thd-max-packed-sequences= --cuda-graph-warmup-steps= --enable-cuda-graph
        --external-cuda-graph --optimizer-cuda-graph --triton-autotune-block-sizes=... --triton-autotune-chaos
        --triton-autotune-config-invariant=... --triton-autotune-enumerate-autotuners --triton-autotune-mode=
        --triton-autotune-modules=... --triton-autotune-on-miss= --triton-autotune-record-path=
        --triton-autotune-table-path=... --triton-autotune-verify-every= --triton-autotune-verify-strict
        --disable-jit-fuser --te-rng-tracker --fp8-interval= --reuse-grad-buf-for-mxfp8-param-ag
        --mlp-chunks-for-training= --onnx-safe= --enable-experimental --test-mode
        """),
    # Communication and its overlap.
    *listed("""
        --disable-tp-comm-bulk-dgrad --disable-tp-comm-bulk-wgrad --disable-tp-comm-overlap-ag
        --disable-tp-comm-overlap-rs --disable-tp-comm-split-ag --disable-tp-comm-split-rs --no-tp-comm-bulk-dgrad
        --no-tp-comm-bulk-wgrad --no-tp-comm-overlap-ag --no-tp-comm-overlap-rs --no-tp-comm-split-ag
        --no-tp-comm-split-rs --tp-comm-bootstrap-backend= --tp-comm-overlap --tp-comm-overlap-cfg=
        --tp-comm-overlap-rs-dgrad --no-async-tensor-model-parallel-allreduce --no-overlap-p2p-communication
        --overlap-p2p-communication-warmup-flush --no-scatter-gather-tensors-in-pipeline --use-ring-exchange-p2p
        --pipeline-model-parallel-comm-backend= --microbatch-group-size-per-virtual-pipeline-stage=
        --defer-embedding-wgrad-compute --delay-wgrad-compute --wgrad-deferral-limit= --disable-align-grad-reduce
        --no-align-grad-reduce --no-align-param-gather --overlap-param-gather-with-optimizer-step
        --ddp-average-in-collective --ddp-pad-buckets-for-high-nccl-busbw --use-nccl-ub --disable-symmetric-registration
        --nccl-communicator-config-path= --sharp-enabled-group= --use-sharp --high-priority-a2a-comm-stream
        --high-priority-stream-groups=... --create-all-gather-group --create-separate-param-all-gather-groups
        --disable-gloo-process-groups --use-tp-pp-dp-mapping --distributed-timeout-seconds-after-init=
        --disable-check-optimizer-step-success --no-check-optimizer-step-success --skip-sync-grad-norm-across-mp
        --train-sync-interval= --local-rank=
        """),
    # How experts are multiplied and reached, and the settings of those of their features that are refused.
    *listed("""
        --moe-grouped-gemm --no-moe-grouped-gemm --disable-moe-grouped-gemm --moe-use-legacy-grouped-gemm
        --moe-use-grouped-tensor --moe-single-grouped-bias --moe-single-grouped-weight --moe-permute-fusion
        --use-grouped-gemm-for-shared-expert --moe-router-fusion --no-moe-router-aux-loss-fusion
        --disable-moe-router-aux-loss-fusion --moe-router-padding-for-fp8 --moe-router-padding-for-quantization
        --moe-pad-expert-input-to-capacity --moe-pad-experts-for-cuda-graph-inference --moe-token-dispatcher-type=
        --moe-enable-deepep --moe-deepep-num-sms= --moe-flex-dispatcher-backend= --moe-flex-dispatcher-num-sms=
        --moe-hybridep-num-blocks-permute= --moe-hybridep-num-blocks-unpermute= --moe-hybridep-num-sms=
        --moe-hybridep-num-sms-preprocessing= --moe-hybridep-pad-uneven-dispatch-inputs --moe-hybridep-routing-map-mode=
        --moe-permute-fusion-into-hybridep --moe-ncclep-zero-copy --moe-megakernel-backend=
        --moe-megakernel-backend-config= --moe-paged-stash --moe-paged-stash-buffer-size-factor-cpu=
        --moe-paged-stash-buffer-size-factor-cuda= --moe-paged-stash-page-size= --moe-shared-expert-overlap
        --overlap-moe-expert-parallel-comm --overlap-dispatch-backward-with-experts-wgrad
        --ep-overlap-early-attn-memory-release --moe-virtual-expert-load-balance
        --expert-data-parallel-sharding-strategy= --expert-num-distributed-optimizer-instances=
        --expert-outer-dp-sharding-strategy= --gtp-expert-remat-nccl-ub=... --moe-upcycling-granularity=
        --moe-router-qb-num-bins= --moe-router-quantile-balancing-ema= --moe-router-quantile-balancing-estimation-scope=
        """),
    # Start-up, memory and data loading.
    *listed("""
        --no-initialization --init-model-with-meta-device --lazy-mpu-init --distribute-saved-activations
        --disable-clone-scatter-output-in-embedding --no-clone-scatter-output-in-embedding --disable-manual-gc-eval
        --no-manual-gc-eval --eval-empty-cuda-cache --disable-pad-vocab-size --no-pad-vocab-size --disable-pin-memory
        --no-pin-memory --disable-persistent-workers --no-persistent-workers --no-create-attention-mask-in-dataloader
        --num-dataset-builder-threads= --dataloader-defer-npy-index-mmap --dataloader-fast-cache-load
        --per-dataset-sequences-path= --object-storage-cache-path= --s3-cache-path= --disable-msc
        --enable-msc --exit-signal-handler-for-dataloader --exit-signal-handler-for-training
        """),
    # How checkpoints are written and read.
    *listed("""
        --async-ckpt-cpu-priority= --async-ckpt-io-priority= --async-ckpt-use-cpu-shm --auto-detect-ckpt-format
        --ckpt-assume-constant-structure --ckpt-drop-redundant-extra-state --ckpt-fully-parallel-load
        --ckpt-fully-parallel-load-exchange-algo= --ckpt-fully-parallel-load-per-rank-objects
        --ckpt-fully-parallel-load-process-group= --ckpt-fully-parallel-save --ckpt-fully-parallel-save-process-group=
        --ckpt-pg-tensors-cache-create --ckpt-pg-tensors-cache-path= --disable-ckpt-load-validate-sharding-integrity
        --dist-ckpt-format= --dist-ckpt-optim-fully-reshardable --dist-ckpt-save-pre-mcore-014 --dist-ckpt-strictness=
        --dist-ckpt-workers= --no-ckpt-fully-parallel-save --no-ckpt-load-validate-sharding-integrity
        --stream-ckpt-dequant --use-dist-ckpt --use-persistent-ckpt-worker
        --distrib-optim-fully-reshardable-mem-efficient --async-strategy= --async-write-results-mp-mode=
        --verify-integrity --disable-save-tokenizer-assets --no-save-tokenizer-assets
        --disable-use-tokenizer-model-from-checkpoint-args --no-use-tokenizer-model-from-checkpoint-args
        """),
    # Logs, timers, profiles and telemetry.
    *listed("""
        --log-batch-size-to-tensorboard --log-device-memory-used --log-energy --log-learning-rate-to-tensorboard
        --log-memory-interval= --log-memory-to-tensorboard --log-num-zeros-in-grad
        --log-progress --log-world-size-to-tensorboard
        --no-log-learnig-rate-to-tensorboard --no-log-loss-scale-to-tensorboard --disable-log-loss-scale-to-tensorboard
        --logging-level= --tensorboard-queue-size= --tensor-metrics=...
        --no-barrier-with-level-1-timing --disable-straggler-on-startup --straggler-ctrlr-port=
        --no-one-logger --one-logger-async --one-logger-project= --one-logger-run-name=
        --app-tag-run-name= --app-tag-run-version= --otel-enabled --otel-service-name= --otel-span-groups=
        --wandb-run-id= --config-logger-dir= --dump-param-to-param-group-map= --pytorch-profiler-collect-callstack
        --pytorch-profiler-collect-chakra --pytorch-profiler-collect-shapes --record-memory-history --record-shapes
        --memory-snapshot-path= --disable-flight-recorder-dump-on-timeout
        --disable-flight-recorder-extra-dump-on-exec --disable-flight-recorder-include-only-active
        --flight-recorder-dump-path= --flight-recorder-include-stack-trace --flight-recorder-trace-buffer-size=
        --no-flight-recorder-dump-on-timeout --no-flight-recorder-extra-dump-on-exec
        --no-flight-recorder-include-only-active --run-workload-inspector-server --gpu-sniff-test-interval=
        --check-weight-hash-across-dp-replicas-interval=
        """),
    *listed(
        """
        --inference-batch-times-seqlen-threshold= --inference-coordinator-port= --inference-cuda-graph-all-prefills
        --inference-cuda-graph-max-tokens= --inference-cuda-graph-scope= --inference-disable-triton-nvls-kernels
        --inference-dynamic-batching --inference-dynamic-batching-allow-stale-multimodal-embeddings
        --inference-dynamic-batching-async-sched-mode= --inference-dynamic-batching-block-size=
        --inference-dynamic-batching-buffer-size-gb= --inference-dynamic-batching-cuda-graph-max-tokens=
        --inference-dynamic-batching-cuda-graph-mixed-prefill-count=
        --inference-dynamic-batching-cuda-graph-sizing-distribution= --inference-dynamic-batching-logprobs-mode=
        --inference-dynamic-batching-mamba-memory-ratio= --inference-dynamic-batching-max-requests=
        --inference-dynamic-batching-max-tokens= --inference-dynamic-batching-media-cache-coordinator-policy=
        --inference-dynamic-batching-media-cache-routing-weight= --inference-dynamic-batching-num-cuda-graphs=
        --inference-dynamic-batching-paused-buffer-size-gb= --inference-dynamic-batching-prefix-cache-ttl-seconds=
        --inference-dynamic-batching-prefix-caching --inference-dynamic-batching-prefix-caching-coordinator-policy=
        --inference-dynamic-batching-prefix-caching-eviction-policy=
        --inference-dynamic-batching-prefix-caching-mamba-gb= --inference-dynamic-batching-prefix-caching-routing-alpha=
        --inference-dynamic-batching-sampling-backend= --inference-dynamic-batching-track-generated-token-events
        --inference-dynamic-batching-track-paused-request-events --inference-dynamic-batching-unified-memory-level=
        --inference-dynamic-batching-vision-embedding-cache-max-bytes= --inference-flashinfer-mxfp8-token-capacity=
        --inference-fuse-tp-communication --inference-gc-mode= --inference-grouped-gemm-backend=
        --inference-kv-cache-management-mode= --inference-logging-step-interval= --inference-max-batch-size=
        --inference-max-requests= --inference-max-seq-length= --inference-moe-disable-fused-quant-kernels
        --inference-moe-nvfp4-recipe= --inference-moe-router-backend= --inference-moe-token-dispatcher-type=
        --inference-rng-tracker --inference-shards= --inference-shortcut-moe-overlap
        --inference-static-kv-memory-pointers --inference-text-gen-server-logging
        --inference-use-synchronous-zmq-collectives --inference-wandb-logging
        --no-inference-dynamic-batching-prefix-caching --no-inference-shortcut-moe-overlap
        --no-inference-static-kv-memory-pointers --no-inference-text-gen-server-logging
        --no-inference-use-synchronous-zmq-collectives --no-inference-wandb-logging --max-tokens-to-oom=
        --use-legacy-static-engine --decode-only-cuda-graphs --disable-chunked-prefill --enable-chunked-prefill
        --num-speculative-tokens= --use-same-sampling-seed-across-dp-ranks --host= --coordinator-host=
        --disagg-kv-transport-backend= --flash-decode --nccl-all-reduce-for-prefill --mlp-chunks-for-prefill=
        --symmetric-ar-type=
        """,
        "for Megatron's inference server",
    ),
    *listed(
        """
        --bert-embedder-type= --bert-load= --bert-no-binary-head --output-bert-embeddings --mask-prob= --short-seq-prob=
        --sample-rate= --ict-head-size= --ict-load= --biencoder-projection-dim= --biencoder-shared-query-context-model
        --titles-data-path= --query-in-block-prob= --use-one-sent-docs --evidence-data-path=
        --retriever-report-topk-accuracies=... --retriever-score-scaling --retriever-seq-length= --block-data-path=
        --embedding-path= --indexer-batch-size= --indexer-log-interval=
        """,
        "for BERT and retrieval models",
    ),
    *TEXT_ENCODING,
    *listed("--trust-remote-code", "no code is run from a tokenizer's files"),
    *listed("--use-cpu-initialization", "the initial weights are the same on every device"),
    *listed(
        "--attention-softmax-in-fp32 --apply-query-key-layer-scaling --no-query-key-layer-scaling",
        "the softmax is always in FP32",
    ),
    *listed("--recompute-modules=...", "selective recomputation covers attention alone"),
    *listed("--ddp-reduce-scatter-with-fp32-accumulation", "gradients are always summed in FP32"),
    *listed(
        "--muon-no-concurrent-groups --muon-ns-batch-size= --muon-use-syrk --layer-wise-param-layout=",
        "Muon's work is scheduled in one way",
    ),
    *listed("--muon-split-mla-qkv", "no multi-latent attention"),
    *listed("--ddp-num-buckets=", "--ddp-bucket-size sets the buckets"),
    *listed("--num-distributed-optimizer-instances=", "state is sharded over all data-parallel ranks"),
    *listed("--decrease-batch-size-if-needed", "a batch must divide among the ranks"),
    *listed("--eval-micro-batch-size= --start-eval-at-iter=", "validation keeps the training batch and starts at once"),
    *listed("--tensorboard-log-interval=", "TensorBoard follows --log-interval"),
    *listed(
        """
        --non-persistent-ckpt-type= --non-persistent-global-ckpt-dir= --non-persistent-local-ckpt-algo=
        --non-persistent-local-ckpt-dir= --non-persistent-save-interval= --replication --replication-factor=
        --replication-jump=
        """,
        "only --save-interval saves",
    ),
    *listed(
        "--save-activations-interval= --save-dgrads-interval= --save-params-interval= --save-wgrads-interval=",
        "no tensors are dumped",
    ),
    *listed(
        "--check-for-large-grads --check-for-spiky-loss --spiky-loss-factor= --rerun-mode=",
        "--divergence-patience watches the loss",
    ),
    *listed(
        """
        --inprocess-active-world-size= --inprocess-barrier-timeout= --inprocess-completion-timeout=
        --inprocess-empty-cuda-cache --inprocess-granularity= --inprocess-hard-timeout= --inprocess-heartbeat-interval=
        --inprocess-heartbeat-timeout= --inprocess-last-call-wait= --inprocess-max-iterations=
        --inprocess-monitor-process-interval= --inprocess-monitor-thread-interval=
        --inprocess-progress-watchdog-interval= --inprocess-restart --inprocess-soft-timeout=
        --inprocess-termination-grace-time= --adlr-autoresume --adlr-autoresume-interval= --enable-ft-package
        --calc-ft-timeouts --ft-num-warmup-iters=
        """,
        "the scheduler or torchrun restarts a job",
    ),
)
