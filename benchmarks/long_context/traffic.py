"""The context link's bytes by the operating system's counter, and the activations that a rank saves. Needs root.

Four torchrun ranks talk over the loopback device of a namespace of their own. They run a micro-batch's two passes and
reduce no gradient, so that the context link is all that the counter sees. Saved activations are the bytes of the
tensors that the forward pass leaves behind, up to the output layer.
"""

from __future__ import annotations

import os
import subprocess
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.communication.namespaces import namespace
from benchmarks.communication.traffic import sent_on_loopback
from benchmarks.in_process import open_trainer
from benchmarks.runs import KEEP_MEMORY, ROOT, STANDARD, SYNTHETIC, launcher, record

RANKS, TOKENS = 4, 1024
# Llama 3's layer at a quarter of its width, with heads enough for an all-to-all among four.
MODEL = f"""
    {STANDARD} {SYNTHETIC} --num-layers 1 --hidden-size 1024 --ffn-hidden-size 3584 --swiglu --normalization RMSNorm
    --disable-bias-linear --num-attention-heads 8 --group-query-attention --num-query-groups 4 --seq-length {TOKENS}
    --micro-batch-size 1 --opt-level O4 --distributed-backend gloo
"""


def measure(flags: str) -> dict[str, int]:
    """Bytes sent by all ranks, by both counts, and those that this rank saves."""
    with open_trainer(f"{MODEL} {flags}") as trainer:
        from megatron.fp8lm.planning.recorder import Recorder

        shard = trainer.model.context.context_parallel
        tokens = torch.randint(512, (1, TOKENS), generator=torch.Generator().manual_seed(0))
        before = sent_on_loopback()
        dist.barrier()  # no rank sends until all have read the counter
        with trainer.optimizer.no_sync(), Recorder() as recorder:
            hidden = trainer.model.chunks[0](tokens if shard is None else shard.take(tokens, 1))
            saved = recorder.live
            hidden.backward(torch.randn_like(hidden))
        counted = sent_on_loopback() - before
        dist.barrier()
    return {"os": counted, "wire": 0 if shard is None else RANKS * shard.link.meter.sent, "saved": saved}


def compare(flags: str, whole: int) -> dict[str, Any]:
    narrow, wide = measure(flags), measure(f"{flags} --cp-link-format native")
    return {
        "os_bytes": {"bf16": wide["os"], "int8": narrow["os"]},
        "int8_over_bf16_bytes": round(narrow["os"] / wide["os"], 4),
        "os_over_wire_bytes": {
            "bf16": round(wide["os"] / wide["wire"], 4),
            "int8": round(narrow["os"] / narrow["wire"], 4),
        },
        "saved_over_one_rank": {"bf16": round(wide["saved"] / whole, 4), "int8": round(narrow["saved"] / whole, 4)},
    }


def main() -> None:
    if "RANK" not in os.environ:
        with namespace("context") as name:
            command = ["ip", "netns", "exec", name, *launcher(RANKS), "-m", "benchmarks.long_context.traffic"]
            environment = {**os.environ, **KEEP_MEMORY, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            subprocess.run(command, check=True, cwd=ROOT, env=environment)
        return
    dist.init_process_group("gloo")
    whole = measure("")["saved"]
    results = {
        f"{method}, {size} ranks": compare(f"--context-parallel-size {size} --cp-comm-type {method}", whole)
        for method in ("a2a", "all_gather")
        for size in (2, RANKS)
    }
    if dist.get_rank() == 0:
        record("context_traffic", {"saved_bytes_on_one_rank": whole, **results})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
