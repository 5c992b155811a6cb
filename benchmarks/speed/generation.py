"""CPU time to generate some tokens and ten times as many, with the key-value cache and without it."""

from __future__ import annotations

import argparse
import contextlib
import io
import tempfile
import time
from typing import TYPE_CHECKING

import torch

from benchmarks.in_process import open_saved
from benchmarks.runs import record
from megatron.fp8lm import cli

if TYPE_CHECKING:
    from megatron.fp8lm.inference.model import SavedModel

MODEL = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 1024 --position-embedding-type rope --swiglu
    --normalization RMSNorm --mock-data --tokenizer-type NullTokenizer --vocab-size 4095 --micro-batch-size 1
    --train-iters 1 --lr 1e-4 --eval-iters 0 --num-workers 0 --bf16 --distributed-backend gloo
"""
CASES = (("O0", "O0", True), ("O4", "O4", True), ("O0, no cache", "O0", False))
PROMPT = range(8)


def seconds(model: SavedModel, tokens: int, *, kv_cache: bool) -> float:
    from megatron.fp8lm.inference.sampling import Sampling, generate

    started = time.process_time()
    for _ in generate(model, PROMPT, Sampling(tokens, kv_cache=kv_cache), stops=set()):
        pass
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=50, choices=range(1, 101), metavar="N", help="the fewer (50)")
    few = parser.parse_args().tokens
    torch.set_num_threads(1)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(["pretrain", *MODEL.split(), "--save", folder]) == 0
        for name, level, kv_cache in CASES:
            with open_saved(f"--load {folder} --opt-level {level} --distributed-backend gloo") as model:
                seconds(model, 2, kv_cache=kv_cache)  # warm-up
                before, long, after = (seconds(model, count, kv_cache=kv_cache) for count in (few, 10 * few, few))
            short = (before + after) / 2
            times = {str(few): round(short, 3), str(10 * few): round(long, 3)}
            results[name] = {"seconds_by_tokens": times, "ratio": round(long / short, 1)}
    record("generation", results)


if __name__ == "__main__":
    main()
