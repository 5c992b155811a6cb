"""GPT-125M at O0, O4 and the speed setting, by `fp8lm compare`, for as long as the check has time left.

The text is the source of Python's standard library and of PyTorch, which any machine that runs this has. No run goes
through it more than once.
"""

from __future__ import annotations

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.bench import Bench, Failed, Skipped
from megatron.fp8lm import compare, preprocess
from megatron.fp8lm.data import stdlib_corpus

LEVELS = ("O4", "speed")
# The paper's model and optimizer, with a batch that is small enough for many steps.
FLAGS = "--preset gpt-125m --split 98,2,0 --lr-warmup-fraction 0.05 --health-interval 0 --save-interval 1000000"
ON_A_GPU = "--micro-batch-size 8 --global-batch-size 16 --eval-iters 4 --padded-vocab-size 50304"
ON_A_CPU = """
    --num-layers 1 --hidden-size 64 --num-attention-heads 2 --ffn-hidden-size 128 --seq-length 32 --micro-batch-size 2
    --global-batch-size 2 --eval-iters 1 --num-workers 0 --distributed-backend gloo
"""
TRIAL_STEPS, FEWEST_STEPS, MOST_SEEDS = 5, 100, 3
LEAST_SECONDS = 60  # for the text, the trial and the fewest steps
_MARGIN = 0.8  # of the time that is left


def _prepare(bench: Bench, folder: Path) -> tuple[list[str], int]:
    """The flags that name the text, and its number of tokens."""
    sample, text, model = (str(folder / name) for name in ("sample.jsonl", "text.jsonl", "tokenizer.model"))
    packages = [] if bench.cpu else [Path(torch.__file__).parent]
    for path, size in ((sample, 2_000_000), (text, 60_000_000)):
        stdlib_corpus.write(path, size // 200 if bench.cpu else size, packages)
    tokenizer = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model]
    preprocess.train_tokenizer_main(
        ["--input", sample, "--vocab-size", "400" if bench.cpu else "4096", "--output", model]
    )
    preprocess.main(["--input", text, "--output-prefix", str(folder / "tokens"), "--append-eod", *tokenizer])
    prefix = folder / "tokens_text_document"
    return ["--data-path", str(prefix), *tokenizer], prefix.with_suffix(".bin").stat().st_size // 2


def _compare(flags: list[str], output: Path, steps: int, seeds: int) -> dict[str, Any]:
    own = f"--train-iters {steps} --eval-interval {steps} --seeds {seeds} --levels {' '.join(LEVELS)}"
    compare.main([*flags, *own.split(), "--output", str(output)])
    summary: dict[str, Any] = json.loads((output / "summary.json").read_text())
    if diverged := [level["name"] for level in summary["levels"] if level["diverged_seeds"]]:
        raise Failed(f"{' and '.join(diverged)} diverged", summary)
    return summary


def lengths(seconds: float, a_step: float, a_seed: float, most_steps: int) -> tuple[int, int]:
    """The steps and the seeds that fit in `seconds`, where a step of all levels and a seed's overhead take so long.

    Length comes first: more seeds are trained only once the text is used up.
    """
    steps = min(most_steps, int((seconds - a_seed) / a_step))
    return steps, max(1, min(MOST_SEEDS, int(seconds / (a_seed + max(1, steps) * a_step))))


def gpt_125m(bench: Bench) -> dict[str, Any]:
    advice = "run it alone, with --only loss"
    if bench.seconds_left() < LEAST_SECONDS:
        raise Skipped(f"only {bench.seconds_left():.0f} s are left: {advice}")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)
        data, tokens = _prepare(bench, folder)
        flags = [*f"{FLAGS} {ON_A_CPU if bench.cpu else ON_A_GPU}".split(), *data]
        started = time.monotonic()
        trial = _compare(flags, folder / "trial", TRIAL_STEPS, 1)
        batch = trial["tokens"] // TRIAL_STEPS
        a_step = sum(batch / level["tokens_per_s"] for level in trial["levels"])
        most = TRIAL_STEPS if bench.cpu else int(0.95 * tokens) // batch
        steps, seeds = lengths(_MARGIN * bench.seconds_left(), a_step, time.monotonic() - started, most)
        if steps < min(most, FEWEST_STEPS):
            raise Skipped(f"the time left allows only {max(0, steps)} steps: {advice}")
        return _compare(flags, folder / "comparison", steps, 1 if bench.cpu else seeds)
