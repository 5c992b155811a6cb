"""Megatron's architectures that fp8-lm lacks. Each defines the model."""

from megatron.fp8lm.config.megatron_only.feature import Feature

FEATURES = (
    Feature(
        "added layers that predict several tokens ahead",
        "--mtp-num-layers=0",
        options="""
        --mtp-ce-loss-weight= --mtp-detach-heads --mtp-hsm --mtp-hybrid-override-pattern= --mtp-kd-logit-temperature=
        --mtp-kd-loss-scale= --mtp-kl-loss-weight= --mtp-loss-early-backward --mtp-loss-scaling-factor=
        --mtp-normalize-loss-by-main-tokens --mtp-standalone --mtp-use-repeated-layer --freeze-base-model-for-mtp
        --keep-mtp-in-bf16
        """,
    ),
    Feature(
        "replaced attention by multi-head latent attention",
        "--multi-latent-attention",
        options="""
        --q-lora-rank= --kv-lora-rank= --attention-latent-norm-epsilon= --qk-head-dim= --qk-pos-emb-head-dim=
        --v-head-dim= --output-projection-groups= --output-projection-lora-rank= --cache-mla-latents
        --mla-down-proj-fusion --original-max-position-embeddings=
        """,
    ),
    Feature(
        "replaced softmax attention by a linear or a sparse kind",
        "--experimental-attention-variant= --linear-attention-type= --sparse-attention-type=",
        options="""
        --disable-dsa-indexer-kpool-always-select-tail --disable-dsa-indexer-qk-proj-use-quantization
        --disable-dsa-indexer-rotate-activation --disable-dsa-indexer-scoring-relu
        --disable-dsa-indexer-weights-proj-use-quantization --dsa-fwd-use-dense-attn --dsa-indexer-head-dim=
        --dsa-indexer-k-norm-epsilon= --dsa-indexer-k-norm-fp32 --dsa-indexer-kpool=
        --dsa-indexer-kpool-use-quantization --dsa-indexer-loss-coeff= --dsa-indexer-mode= --dsa-indexer-n-heads=
        --dsa-indexer-rope-interleaved --dsa-indexer-skip-topk-offset= --dsa-indexer-topk= --dsa-indexer-topk-freq=
        --dsa-indexer-use-sparse-loss --dsa-indexer-weights-proj-output-dtype= --dsa-kernel-backend=
        --dsa-reset-indexer-on-load --no-dsa-indexer-kpool-always-select-tail --no-dsa-indexer-qk-proj-use-quantization
        --no-dsa-indexer-rotate-activation --no-dsa-indexer-scoring-relu --no-dsa-indexer-weights-proj-use-quantization
        --csa-compress-ratios= --csa-compress-rotary-base= --csa-dense-mode --csa-window-size= --gdn-conv-pad-alignment=
        --gdn-gated-output-norm-fusion --gdn-kernel-backend= --gdn-pre-gated-delta-rule-fusion --linear-attention-freq=
        --linear-conv-kernel-dim= --linear-cp-layout= --linear-cp-mode= --linear-key-head-dim= --linear-num-key-heads=
        --linear-num-value-heads= --linear-value-head-dim=
        """,
    ),
    Feature(
        "mixed state-space layers such as Mamba's into the model",
        """
        --hybrid-layer-pattern= --hybrid-override-pattern= --is-hybrid-model --hybrid-attention-ratio=0
        --hybrid-mlp-ratio=0
        """,
        options="""
        --disable-mamba-mem-eff-path --mamba-head-dim= --mamba-inference-conv-states-dtype=
        --mamba-inference-ssm-states-dtype= --mamba-kernel-backend= --mamba-num-groups= --mamba-num-heads=
        --mamba-replay-buffer-len= --mamba-replay-ssm --mamba-state-dim= --mamba-training-ssm-states-dtype=
        --gdp-cutedsl-kernel --gdp-g-clamp-value= --gdp-num-chunk-states-to-recompute= --gdp-num-householder=
        --rmsnorm-impl=
        """,
    ),
    Feature(
        "given each layer a shape of its own",
        "--heterogeneous-layers-config-encoded-json= --heterogeneous-layers-config-path=",
    ),
    Feature("built the layers from a spec of your own", "--spec=..."),
    Feature(
        "carried several residual streams through each layer",
        "--enable-mhc-connections --wide-residual=",
        options="""
        --disable-mhc-learned-output-contract --mhc-fused-backend= --mhc-init-gating-factor= --mhc-keep-mappings-in-fp32
        --mhc-norm-eps-inside-sqrt --mhc-num-residual-streams= --mhc-recompute-attn-cuda-graph-split
        --mhc-recompute-layer-num= --mhc-sinkhorn-iterations= --no-mhc-learned-output-contract --use-fused-mhc
        --wide-residual-learned-retention --wide-residual-retention-init= --wide-residual-retention-max-forget=
        --wide-residual-streamwise-sigmoid-init-scale= --residual-stream-recompute-num-layers=
        """,
    ),
    Feature(
        "taken the residual from each norm's output, not from its input", "--apply-residual-connection-post-layernorm"
    ),
    Feature(
        "scaled the initial weights, logits and learning rates with the width (muP)",
        "--use-mup",
        options="""
        --mup-attn-scale-power= --mup-base-head-dim= --mup-base-hidden-size= --mup-embedding-mult= --mup-output-mult=
        --mup-width-mult=
        """,
    ),
    Feature("scaled queries and keys to unit length", "--qk-l2-norm"),
    Feature("gated the output of attention", "--attention-output-gate"),
    Feature("bounded attention logits with a tanh", "--attn-logit-softcapping="),
    Feature("added a sink to attention's softmax", "--softmax-type=vanilla"),
    Feature("rotated neighbouring channels in RoPE, and not the two halves of a head", "--rotary-interleaved"),
    Feature("left RoPE out of some layers", "--no-rope-freq="),
    Feature("given latent attention YaRN (for ordinary attention, --position-embedding-type yarn)", "--rope-type=rope"),
    Feature(
        "encoded the time, height and width of image tokens in RoPE",
        "--position-embedding-type:mrope",
        options="--mrope-section=...",
    ),
    Feature(
        "added T5's learned position biases to attention",
        "--position-embedding-type:relative",
        options="--relative-attention-max-distance= --relative-attention-num-buckets=",
    ),
    Feature("used a gated MLP with a sigmoid approximation of GELU", "--quick-geglu"),
    Feature(
        "shifted or clamped the input of the MLP's activation function",
        """
        --glu-linear-offset=0.0 --activation-func-clamp-value= --activation-func-tanh-clamp-scale=
        --activation-func-tanh-clamp-scale-linear=
        """,
    ),
    Feature("added sentinel tokens to the vocabulary", "--vocab-extra-ids=0"),
    Feature("changed the tokenizer's class", "--tokenizer-metadata="),
    Feature(
        "trained an encoder and a decoder, as in T5",
        """
        --decoder-num-layers= --encoder-pipeline-model-parallel-size=0 --encoder-tensor-model-parallel-size=0
        --pipeline-model-parallel-split-rank=
        """,
        options="--decoder-seq-length=",
    ),
    Feature(
        "trained a model that attends to retrieved text (Retro)",
        "--retro-project-dir= --retro-add-retriever",
        options="""
        --retro-attention-gate= --retro-cyclic-train-iters= --retro-encoder-attention-dropout=
        --retro-encoder-hidden-dropout= --retro-encoder-layers= --retro-no-verify-neighbor-count --retro-num-neighbors=
        --retro-num-retrieved-chunks=
        """,
    ),
    Feature(
        "trained a vision model",
        "--vision-pretraining",
        options="""
        --vision-backbone-type= --vision-pretraining-type= --swin-backbone-type= --dino-bottleneck-size=
        --dino-freeze-last-layer= --dino-head-hidden-size= --dino-local-crops-number= --dino-local-img-size=
        --dino-norm-last-layer --dino-teacher-temp= --dino-warmup-teacher-temp= --dino-warmup-teacher-temp-epochs=
        --num-classes= --img-h= --img-w= --num-channels= --patch-dim= --classes-fraction= --data-per-class-fraction=
        --head-lr-mult= --mask-type= --mask-factor= --iter-per-epoch=
        """,
    ),
)
