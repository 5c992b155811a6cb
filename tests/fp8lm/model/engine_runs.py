"""Trains with our layers and with megatron-core's over the stand-in, on two ranks, and prints what happened as JSON.

It is a program because the stand-in must be in place before megatron-core is first imported.
"""

import json
import logging
import os
import sys
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

from tests.fp8lm.model import engine_stand_in

ENGINE = "--transformer-impl transformer_engine"


def train(flags):
    from megatron.core.tensor_parallel import random

    from megatron.fp8lm.training.summary import summarize
    from tests.training_runs import batches_for, trainer_for

    engine_stand_in.SEEN.clear()
    with (
        trainer_for(f"--num-layers 2 --global-batch-size 4 {flags}") as trainer,
        mock.patch.object(random, "_get_cuda_rng_state", lambda **_: torch.get_rng_state()),
        mock.patch.object(random, "_set_cuda_rng_state", lambda state, **_: torch.set_rng_state(state)),
    ):
        batches, reducer, early = batches_for(trainer), trainer.optimizer.reducer, []
        finish = trainer.optimizer.finish_gradients
        trainer.optimizer.finish_gradients = lambda: (early.append(reducer._started if reducer else 0), finish())
        steps = [trainer.train_step(batches) for _ in range(2)]
        return {
            "curve": [value for step in steps for value in (step.loss, step.grad_norm)],
            "names": [entry.name for entry in trainer.entries],
            "layer": type(trainer.model.chunks[0].decoder.layers[0].mlp.linear_fc1).__name__,
            "products": sorted({repr(seen) for seen in engine_stand_in.SEEN}),
            "buckets sent during the backward pass": early[0],
            "attention variables": [os.getenv(f"NVTE_{name}_ATTN") for name in ("FLASH", "FUSED", "UNFUSED")],
            "table": summarize(trainer),
        }


def rank_main(rank, folder, runs):
    from megatron.fp8lm.model import transformer_engine

    transformer_engine.transformer_engine_release = lambda device: engine_stand_in.RELEASE
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    results = {flags: train(flags) for flags in runs}
    dist.barrier()
    if rank == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", NVTE_FUSED_ATTN="0")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    engine_stand_in.install()
    import megatron.fp8lm.training.loop  # noqa: F401  (once, for both ranks)

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(rank_main, (folder, sys.argv[1:]), nprocs=2, start_method="fork")


if __name__ == "__main__":
    main()
