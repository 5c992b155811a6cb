"""Megatron's other ways to place, start and use a model, which fp8-lm lacks."""

from megatron.fp8lm.config.megatron_only.feature import Feature

FEATURES = (
    Feature(
        "sharded weights and gradients over data-parallel ranks (FSDP)",
        "--use-torch-fsdp2 --use-megatron-fsdp --use-custom-fsdp",
        options="""
        --disable-strict-fsdp-dtensor-load --fsdp-db-use-persist-buf-on-alloc-fail --fsdp-double-buffer
        --fsdp-manual-registration --hfsdp-param-gather-overlap --megatron-fsdp-enable-fine-grained-param-gather
        --megatron-fsdp-grad-comm-dtype= --megatron-fsdp-main-grads-dtype= --megatron-fsdp-main-params-dtype=
        --megatron-fsdp-max-pool-double-buffer --megatron-fsdp-version= --no-megatron-fsdp-padded-shards
        --no-strict-fsdp-dtensor-load --torch-fsdp2-no-reshard-after-forward --data-parallel-sharding-strategy=
        --outer-dp-sharding-strategy= --overlap-outer-communication --suggested-communication-unit-size=
        --enable-full-sharding-in-hsdp
        """,
        instead="use --use-distributed-optimizer, which shards masters and moments",
    ),
    Feature(
        "sharded weights over more ranks than tensor parallelism has",
        "--tensor-parallel-num-sequence-shards= --tensor-parallel-num-weight-shards=",
        options="""
        --gtp-remat-nccl-ub=... --gtp-remat-opt-in-modules=... --gtp-remat-reduce-scatter-with-fp32-accumulation
        """,
        instead="use --use-distributed-optimizer, which shards masters and moments",
    ),
    Feature(
        "kept the optimizer's state in the host's memory",
        "--optimizer-cpu-offload",
        options="""
        --optimizer-offload-fraction= --use-torch-optimizer-for-cpu-offload --overlap-cpu-optimizer-d2h-h2d
        --no-pin-cpu-grads --no-pin-cpu-params
        """,
        instead="--opt-level O4 shrinks it on the GPU",
    ),
    Feature(
        "moved saved activations to the host's memory",
        "--cpu-offloading-num-layers=0 --fine-grained-activation-offloading",
        options="""
        --cpu-offloading-retain-pinned-cpu-buffers --offload-modules=... --min-offloaded-tensor-size=
        --delay-offload-until-cuda-graph --delta-offload-bytes-across-pp-ranks= --activation-offload-fraction=
        --fine-grained-offloading-buffer-size-gib= --fine-grained-offloading-max-inflight-offloads=
        """,
        instead="use --recompute-granularity full",
    ),
    Feature(
        "split each sequence among ranks",
        "--context-parallel-size=1",
        options="--cp-comm-type=... --hierarchical-context-parallel-sizes=... --attention-cp-layout=",
    ),
    Feature(
        "chosen a context-parallel size for each micro-batch",
        "--dynamic-context-parallel --hybrid-context-parallel",
        options="--min-dynamic-context-parallel-size= --max-seqlen-per-dp-cp-rank=",
    ),
    Feature(
        "given the embedding a pipeline stage of its own",
        "--standalone-embedding-stage",
        instead="use --pipeline-model-parallel-layout",
    ),
    Feature(
        "put every rank on its first visible GPU",
        "--external-gpu-device-mapping",
        instead="let each rank see all of its node's GPUs",
    ),
    Feature(
        "run one rank alone, with no communication", "--fake-process-group", instead="use --dry-run or `fp8lm plan`"
    ),
    Feature("read more flags from a YAML file", "--yaml-cfg=", instead="give them on the command line"),
    Feature(
        "saved and stopped on that signal",
        "--exit-signal=SIGTERM|SIGUSR1|SIGHUP",
        instead="--exit-signal-handler answers SIGTERM, SIGUSR1 and SIGHUP",
    ),
    Feature(
        "taken the parallel sizes from the checkpoint",
        "--use-mp-args-from-checkpoint-args",
        instead="give the sizes as flags; a checkpoint loads under any",
    ),
    Feature("resumed as if the checkpoint were of another iteration", "--override-ckpt-iteration="),
    Feature("started from the checkpoint's master weights, without its moments", "--load-main-params-from-ckpt"),
    Feature(
        "converted the checkpoint and exited",
        "--ckpt-convert-format=",
        options="--ckpt-convert-save= --ckpt-convert-update-legacy-dist-opt-format",
        instead="use `fp8lm export-hf`",
    ),
    Feature("validated and tested without training", "--skip-train", instead="use `fp8lm eval`"),
    Feature(
        "tuned the model on conversations",
        "--sft --tokenizer-type:SFTTokenizer",
        options="--sft-loss-log-mode= --sft-mock-dataset-config-json= --sft-tokenizer-prompt-format= --chat-template=",
        instead="use `fp8lm sft`",
    ),
    Feature(
        "read the vocabulary of a BERT or a multimodal model",
        """
        --tokenizer-type:BertWordPieceLowerCase --tokenizer-type:BertWordPieceCase --tokenizer-type:MultimodalTokenizer
        --tokenizer-type:NullMultimodalTokenizer
        """,
    ),
    Feature(
        "built layers that can only generate", "--transformer-impl:inference_optimized", instead="use `fp8lm generate`"
    ),
    Feature(
        "trained by reinforcement learning",
        "--perform-rl-step",
        options="""
        --rl-consumption-granularity= --rl-default-temperature= --rl-default-top-k= --rl-default-top-p=
        --rl-durable-rollout-bank --rl-generation-batch-size= --rl-generation-lag=
        --rl-importance-sampling-truncation-coef= --rl-inference-expert-model-parallel-size=
        --rl-inference-expert-tensor-model-parallel-size= --rl-inference-logprobs-is-correction
        --rl-inference-model-unified-memory-level= --rl-inference-parsers=...
        --rl-inference-pipeline-model-parallel-size= --rl-inference-tensor-model-parallel-size=
        --rl-kv-cache-management-mode= --rl-max-inflight-requests= --rl-num-parallel-generation-batches=
        --rl-num-parallel-generations= --rl-offload-inference-model-weights
        --rl-offload-inference-model-weights-when-idle --rl-offload-optimizer-during-inference
        --rl-parallel-generation-tasks= --rl-partial-rollouts --rl-persist-cuda-graphs --rl-profile --rl-profile-dir=
        --rl-prompts-per-eval= --rl-rollout-bank-dir= --rl-rollout-bank-max-bytes= --rl-rollout-only
        --rl-sequence-packing-algo= --rl-sequence-packing-max-sequences-per-bin= --rl-skip-bos-token
        --rl-submission-granularity= --rl-training-cuda-graphs --rl-use-sequence-packing --rl-verify-model-weights-swap
        --no-rl-inference-logprobs-is-correction --no-rl-offload-inference-model-weights --no-rl-partial-rollouts
        --no-rl-persist-cuda-graphs --no-rl-skip-bos-token --no-rl-training-cuda-graphs --no-rl-use-sequence-packing
        --no-rl-verify-model-weights-swap --grpo-clamp-eps-lower= --grpo-clamp-eps-upper= --grpo-entropy-term-weight=
        --grpo-filter-groups-with-same-reward --grpo-group-size= --grpo-iterations= --grpo-kl-beta=
        --grpo-prompts-per-step= --langrl-env-config= --refit-execution-batch-bytes= --refit-method=
        """,
        instead="examples/rlhf does so with the library",
    ),
    Feature(
        "injected faults, to test recovery",
        "--error-injection-rate=0 --fault-injector-ranks= --fault-injector-num-ranks=",
        options="""
        --error-injection-type= --fault-injector-delay-start-iteration= --fault-injector-fault-delay=
        --fault-injector-fault-probabilities= --fault-injector-fault-types= --fault-injector-mtti-seconds=
        --fault-injector-offset-seconds= --fault-injector-seed=
        """,
    ),
)
