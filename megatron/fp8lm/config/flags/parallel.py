"""Flags for the parallel layout and its communication."""

from megatron.fp8lm.config.flags.definition import SIZE, Flag, negation
from megatron.fp8lm.config.values import Choice, Real, Text

PARALLEL = (
    Flag("--tensor-model-parallel-size", SIZE, "(1)"),
    Flag("--sequence-parallel", None, "split norms and dropout along the sequence"),
    negation("sequence-parallel"),
    Flag("--pipeline-model-parallel-size", SIZE, "(1)"),
    Flag("--num-layers-per-virtual-pipeline-stage", SIZE, "interleave the pipeline"),
    Flag("--num-virtual-stages-per-pipeline-rank", SIZE, "the same, given as a count of stages"),
    Flag("--decoder-first-pipeline-num-layers", SIZE, "layers on the first stage"),
    Flag("--decoder-last-pipeline-num-layers", SIZE, "layers on the last stage"),
    Flag("--context-parallel-size", SIZE, "ranks that share each sequence (1)"),
    Flag(
        "--cp-comm-type",
        Choice(("a2a", "all_gather", "p2p", "a2a+p2p"), {"allgather": "all_gather"}),
        "how they exchange; p2p and a2a+p2p mean the default (a2a if the key-value heads divide, else all_gather)",
        count="many",
    ),
    Flag("--account-for-embedding-in-pipeline-split", None, "count the embedding as one of the first stage's layers"),
    Flag("--account-for-loss-in-pipeline-split", None, "count the loss as one of the last stage's layers"),
    Flag("--pipeline-model-parallel-layout", Text("LAYOUT"), 'the layers of each chunk, such as "Et|(tt|)*2tL"'),
    Flag("--use-distributed-optimizer", None, "shard masters and moments over data-parallel ranks"),
    negation("use-distributed-optimizer"),
    Flag("--overlap-grad-reduce", None, "reduce gradients during the backward pass"),
    negation("overlap-grad-reduce"),
    Flag("--overlap-param-gather", None, "gather weights during the next forward pass"),
    negation("overlap-param-gather"),
    Flag("--ddp-bucket-size", SIZE, "parameters in one reduction"),
    Flag("--distributed-backend", Choice(("nccl", "gloo")), "(nccl on GPUs, gloo without)"),
    Flag("--distributed-timeout-minutes", Real(1e6, with_zero=False), "how long to wait for another rank (10)"),
)
