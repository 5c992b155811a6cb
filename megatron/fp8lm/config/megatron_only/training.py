"""Megatron's optimizers, numerics and data pipelines that fp8-lm lacks. Each changes what a run computes."""

from megatron.fp8lm.config.megatron_only.feature import Feature

FEATURES = (
    Feature(
        "updated the weights by another rule than AdamW's or Muon's",
        "--optimizer:sgd --optimizer:lion --optimizer:soap --optimizer:adaptive_muon",
        options="--sgd-momentum= --lion-beta1= --lion-beta2=",
        instead="use --optimizer adam or muon",
    ),
    Feature(
        "shrunk the query and key weights of heads whose logits grow too large",
        "--qk-clip",
        options="--qk-clip-alpha= --qk-clip-threshold=",
    ),
    Feature("applied weight decay to norms' weights", "--rmsnorm-weight-decay-mult=0"),
    Feature("enlarged short embeddings after each step", "--embedding-min-norm="),
    Feature("drawn the initial embeddings with a standard deviation of their own", "--embedding-init-method-std="),
    Feature("drawn the initial weights from Xavier's uniform distribution", "--init-method-xavier-uniform"),
    Feature("seeded each data-parallel rank differently", "--data-parallel-random-init"),
    Feature(
        "multiplied the learning rate by factors that change at given samples",
        "--step-lr-rescale-schedule=",
        options="--step-lr-rescale-warmup-samples=",
    ),
    Feature("stretched the schedules beyond --train-iters", "--max-steps=", instead="use --lr-decay-iters"),
    Feature("frozen every weight", "--freeze-all-layers"),
    Feature(
        "left out the steps that a file lists, as --iterations-to-skip does", "--result-rejected-tracker-filename="
    ),
    Feature(
        "distilled from a teacher's stored logits, or stored them",
        "--logits-save-dir= --logits-load-dir=",
        options="""
        --logits-load-decode-threads= --logits-load-ignore-errors --logits-load-ignore-hash --logits-load-kd-loss-alpha=
        --logits-load-msc-prefetch-depth= --logits-save-dtype= --logits-save-top-k= --logits-save-top-p=
        --logits-save-top-p-min-k=
        """,
    ),
    Feature("kept the residual stream in FP32", "--fp32-residual-connection"),
    Feature(
        "chosen the dtype of the logits or of the cross-entropy", "--output-logit-dtype=bf16 --fp16-lm-cross-entropy"
    ),
    Feature("sent the loss's gradient to the output layer in MXFP8", "--cross-entropy-mxfp8-grad"),
    Feature("made cuBLAS add the partial sums of BF16 GEMMs in FP32", "--disable-bf16-reduced-precision-matmul"),
    Feature(
        "accumulated the gradients of the named parameters in FP32",
        "--ddp-param-name-patterns-for-fp32-local-accumulation=...",
        instead="--main-grads-dtype fp32 does so for all",
    ),
    Feature("computed attention in FP8", "--fp8-dot-product-attention --fp8-multi-head-attention"),
    Feature(
        "quantized with code or settings of your own",
        """
        --fp8-recipe:custom --fp4-recipe:custom --te-precision-config-file= --kitchen-config-file=
        --kitchen-recipe-number= --use-kitchen-attention
        """,
        options="--fp4-quantizer-factory= --fp8-quantizer-factory= --kitchen-attention-backend=",
    ),
    Feature(
        "stored and gathered the weights in FP4",
        "--fp4-param-gather",
        instead="from --opt-level O1 up they are stored and gathered in FP8, and packed from that",
    ),
    Feature(
        "made each sample's result independent of its batch, bit for bit",
        "--batch-invariant-mode",
        options="--batch-invariant-backend= --batch-invariant-collective= --batch-invariant-peer-tp-size=",
    ),
    Feature("taken batches from the calling script", "--dataloader-type:external --train-full-dataset"),
    Feature(
        "rearranged samples to teach filling in the middle",
        "--fim-data",
        options="""
        --fim-eod-token= --fim-fragment-rate= --fim-middle-token= --fim-no-prefix= --fim-pad-token= --fim-prefix-token=
        --fim-rate= --fim-split-sample= --fim-spm-rate= --fim-suffix-token=
        """,
    ),
    Feature(
        "packed sequences of different lengths across ranks",
        "--use-varlen-dataset --sequence-packing-scheduler=",
        options="""
        --varlen-mock-dataset-config-json= --varlen-sbhd-validation --pad-packed-seq-alignment=
        --max-seq-length-per-sample=
        """,
    ),
    Feature(
        "built another number of spare samples for a blend, which changes their order",
        "--mid-level-dataset-surplus=0.005",
    ),
    Feature(
        "changed which tokens count as padding or end a document",
        "--allow-ambiguous-pad-tokens --null-tokenizer-eod-id= --null-tokenizer-pad-id=-1",
    ),
    Feature(
        "validated on batches of another size",
        "--eval-global-batch-size=",
        instead="use --eval-iters to set the number of samples",
    ),
)
