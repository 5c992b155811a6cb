"""In FP32, with nothing quantised: the trainer against plain PyTorch, and each layout against one process."""

from __future__ import annotations

from benchmarks.in_process import open_trainer
from benchmarks.loss.plain_gpt import worst_difference
from benchmarks.runs import SMALL, corpus_flags, record, train
from megatron.fp8lm.data import build_datasets

STEPS = 20
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
LAYOUTS = {
    "DP=2": (2, "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
    "TP=2": (2, TP),
    "TP=2 with SP": (2, f"{TP} --sequence-parallel"),
    "PP=2": (2, PP),
    "interleaved PP=2": (2, f"{PP} --num-layers-per-virtual-pipeline-stage 1"),
    "TP=2 x PP=2 x DP=2": (8, f"{TP} {PP} --sequence-parallel --use-distributed-optimizer"),
}


def main() -> None:
    flags = (
        f"{corpus_flags(__doc__)} {SMALL.replace('--bf16', '')} --num-layers 4 --train-iters {STEPS} --log-interval 1"
    )
    flags += " --micro-batch-size 2 --global-batch-size 8 --lr-decay-style constant --lr-warmup-iters 0 --eval-iters 0"
    # The paper's rate for 7B. At 1e-3 without a warm-up the gradient norm spikes, and that magnifies rounding errors
    # until plain PyTorch differs from itself by 3e-4 when a batch's rows are merely reordered.
    flags += " --lr 3e-4"
    worst = {}
    with open_trainer(flags) as trainer:
        from megatron.fp8lm.training.feed import open_batches

        with open_batches(trainer, build_datasets(trainer.config, trainer.tokenizer).train) as batches:
            assert batches is not None
            worst["one process against torch.optim.AdamW"] = worst_difference(trainer, batches, STEPS)
    alone = train(flags).steps
    for name, (ranks, layout) in LAYOUTS.items():
        pairs = zip(train(f"{flags} {layout}", ranks).steps, alone, strict=True)
        worst[name] = max(abs(a[key] / b[key] - 1) for a, b in pairs for key in ("lm_loss", "grad_norm"))
    record("parity", {"steps": STEPS, "largest_relative_difference_in_loss_or_gradient_norm": worst})


if __name__ == "__main__":
    main()
