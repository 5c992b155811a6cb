"""Short runs of the real trainer on a tiny model, for tests that compare one run with another."""

import itertools
from dataclasses import dataclass

import torch

from benchmarks.in_process import open_trainer
from megatron.fp8lm.data import Batch
from tests import workers

VOCABULARY = 300
TINY = f"""
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 16 --micro-batch-size 2 --global-batch-size 8
    --lr 3e-3 --train-iters 100 --hidden-dropout 0 --attention-dropout 0 --weight-decay 0.1
    --mock-data --tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --eval-iters 0
"""
LLAMA = """
    --position-embedding-type rope --normalization RMSNorm --swiglu --ffn-hidden-size 96 --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
"""
QWEN3 = f"{LLAMA} --qk-layernorm"
OLMO2 = f"{QWEN3} --qk-layernorm-across-heads --norm-placement post"
GEMMA3 = f"""
    {QWEN3.replace("--swiglu", "--geglu")} --norm-placement both --apply-layernorm-1p --scale-embeddings
    --softmax-scale 0.2 --window-size 4,0 --window-attn-skip-freq 2 --window-rotary-base 50
"""
TP, SP = "--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
ZERO = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 20000"


def trainer_for(flags):
    return open_trainer(f"{TINY} {flags} --distributed-backend gloo")


def sample(index, length):
    """A learnable sequence: counting in steps of 1 to 3, from a start that depends on the index."""
    return (index * 37 + torch.arange(length + 1) * (1 + index % 3)) % VOCABULARY


def batches_for(trainer, uneven_masks=False):
    size, length = trainer.config.training.micro_batch_size, trainer.config.model.seq_length
    topology = trainer.topology
    for start in itertools.count(trainer.consumed_samples + topology.dp_rank * size, size * topology.dp_size):
        indices = range(start, start + size)
        rows = torch.stack([sample(index, length) for index in indices])
        kept = torch.tensor([1 + index * 5 % length if uneven_masks else length for index in indices])
        yield Batch(rows[:, :-1], rows[:, 1:], (torch.arange(length) < kept[:, None]).float())


def pieces(trainer):
    """This rank's decoded weights: (name, partition, values)."""
    trainer.optimizer.finish_weights()
    return [(e.name, e.partition, e.slot.weight.dequantize().view(e.partition.local_shape)) for e in trainer.entries]


def assemble(by_rank):
    """Whole weights from every rank's `pieces`. Fails if two ranks hold different values for one element."""
    whole = {}
    for name, partition, values in itertools.chain.from_iterable(by_rank):
        target = whole.setdefault(name, torch.full(partition.shape, torch.nan))
        for local, start, length in partition.spans():
            old = target.narrow(partition.axis or 0, start, length)
            if target.dim() > 1 and partition.of_experts:
                old = old.narrow(1, partition.first_column, values.shape[1])
            new = values.narrow(partition.axis or 0, local, length)
            assert old.isnan().all() or torch.equal(old, new), f"the copies of {name} differ"
            old.copy_(new)
    return whole


@dataclass
class Outcome:
    losses: list
    norms: list
    initial: dict
    final: dict
    scaling: list  # each rank's amax histories
    sent: dict  # bytes by link, from all ranks


def _train(variants, steps, uneven_masks):
    outcomes = []
    for flags in variants:
        with trainer_for(flags) as trainer:
            initial, batches = pieces(trainer), batches_for(trainer, uneven_masks)
            results = [trainer.train_step(batches) for _ in range(steps)]
            final = pieces(trainer)
            sent = {name: meter.sent for name, meter in trainer.topology.meters().items()}
            outcomes.append((results, initial, final, trainer.optimizer.scaling_state(), sent))
    return outcomes


def train(ranks, *variants, steps=3, uneven_masks=False, nodes=1):
    """An `Outcome` for each set of flags, from `ranks` real processes."""
    outcomes = []
    for by_rank in zip(*workers.run(ranks, _train, variants, steps, uneven_masks, nodes=nodes), strict=True):
        results, initial, final, scaling, sent = zip(*by_rank, strict=True)
        assert all(other == results[0] for other in results), "the ranks report different steps"
        losses, norms = [step.loss for step in results[0]], [step.grad_norm for step in results[0]]
        total = {link: sum(counts[link] for counts in sent) for link in sent[0]}
        outcomes.append(Outcome(losses, norms, assemble(initial), assemble(final), list(scaling), total))
    return outcomes


def assert_identical(a, b):
    assert (a.losses, a.norms) == (b.losses, b.norms)
    torch.testing.assert_close(a.final, b.final, rtol=0, atol=0)
