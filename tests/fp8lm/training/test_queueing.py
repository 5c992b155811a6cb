"""A GPU's step, traced on meta tensors as one rank of a larger job: it is queued without waits and without races."""

import contextlib
import itertools

import pytest
import torch

from megatron.fp8lm.config import parse
from megatron.fp8lm.data import Batch
from megatron.fp8lm.mcore_compat import import_core
from tests.device_model import HostWaits, Races
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TINY, TP, VOCABULARY, ZERO

SMALL = f"{TINY} --num-layers 1"
DELAYED, TENSORWISE = "--fp8-recipe delayed", "--fp8-recipe tensorwise"
CP = "--context-parallel-size 2"


@contextlib.contextmanager
def watched(flags, ranks=1, replicas=1, rank=0):
    """Yields the trainer, what runs a step of two micro-batches, and the two watchers."""
    import_core()
    from megatron.fp8lm.parallel.topology import pretend
    from megatron.fp8lm.planning.stand_ins import cuda_operators
    from megatron.fp8lm.tokenizer.null import NullTokenizer
    from megatron.fp8lm.training.trainer import Trainer

    flags = flags if "--fp16" in flags else f"--bf16 {flags}"
    config = parse(f"{SMALL} --global-batch-size {4 * replicas} {flags}".split(), ranks)
    with pretend(config.parallel, rank, torch.device("meta")) as topology, cuda_operators():
        trainer = Trainer(config, NullTokenizer(VOCABULARY), topology)
        tokens = torch.zeros(2, 16, dtype=torch.int64)
        batches = itertools.repeat(Batch(tokens, tokens, torch.ones(2, 16)))
        with Races().watching() as races, HostWaits("meta").watching() as waits:
            yield trainer, lambda: trainer.train_step(batches), races, waits


# Flags, ranks, data-parallel replicas, and the rank that is traced.
JOBS = {
    "O3 with NVFP4": (f"--opt-level O3 --fp4-recipe nvfp4 {SP}", 2, 1, 0),
    "O0 in FP16, TP and DP": (f"--fp16 {TP} {ZERO}", 4, 2, 1),
    "O0 with delayed products": (f"--fp8-format hybrid {DELAYED} --hidden-dropout 0.1", 1, 1, 0),
    "O1 with FP4": ("--opt-level O1 --fp4-recipe dge-occ --fp8-grad-reduce autoscale --overlap-grad-reduce", 2, 2, 0),
    "O2, one scale a tensor": (f"--opt-level O2 {TENSORWISE} {ZERO} --calculate-per-token-loss", 4, 4, 3),
    "O2 among many replicas": (f"--opt-level O2 {ZERO}", 40, 40, 1),
    "O3, SP and the first stage": (f"--opt-level O3 {DELAYED} {SP} {PP} {ZERO} --num-layers 2", 8, 2, 0),
    "O4, context all-to-all": (f"--opt-level O4 {CP} {ZERO} --reset-attention-mask", 4, 2, 1),
    "O4, gathered context": (f"--opt-level O4 {LLAMA} {CP} {SP} {ZERO} --reset-attention-mask", 4, 1, 3),
    "O4, the last interleaved stage": (f"--opt-level O4 {LLAMA} {TP} {INTERLEAVED} {ZERO} --num-layers 4", 8, 2, 7),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_step_waits_for_the_device_once_and_its_streams_never_race(job):
    with watched(*JOBS[job]) as (trainer, step, races, waits):
        step(), step()
        trainer.optimizer.finish_weights()
    assert waits.callers == ["train_step in trainer.py"] * 2
    assert races.found == [] and bool(races.side_operations) == (JOBS[job][1] > 1)
    assert [name for name, stream in races.queued if stream == "group"] == []


def test_the_models_notice_a_scale_that_is_read_and_weights_that_are_not_waited_for():
    with watched(f"--opt-level O2 {ZERO}", 2, 2) as (trainer, step, races, waits):
        step()
        weight = next(slot.weight for slot in reversed(trainer.optimizer.gatherer.buckets[0]) if slot.rows > 128)
        weight.dequantize()
        weight.data.tolist(), torch.ones(1).to("meta"), torch.ones(1).to("meta", non_blocking=True)
        trainer.optimizer.finish_weights()
    assert len(waits.callers) == 1 + 2 and any("fp8lm.cast" in race for race in races.found)


def test_collectives_for_scales_do_not_grow_with_depth():
    counts = []
    for layers in (1, 2):
        flags = f"--opt-level O3 {SP} {DELAYED} --fp8-grad-reduce autoscale --num-layers {layers}"
        with watched(flags, 4, 2) as (_, step, _, waits):
            step()
        counts.append(waits.collectives)
    # For each micro-batch a layer has two gathers and two reduce-scatters each way, and two more gathers for dW.
    assert counts[1].total() - counts[0].total() == 2 * 10 and counts[1]["allreduce_"] == counts[0]["allreduce_"]
