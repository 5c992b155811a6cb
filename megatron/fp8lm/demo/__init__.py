"""`fp8lm demo`: train one small GPT in BF16 and in FP8 on Python's own standard library. It downloads nothing."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron.fp8lm import preprocess
from megatron.fp8lm.data import stdlib_corpus
from megatron.fp8lm.environment import require_one_process

TEXT_BYTES = 4_000_000
FLAGS = """
    --num-layers 2 --hidden-size 128 --num-attention-heads 2 --position-embedding-type rope --seq-length 64 --bf16
    --micro-batch-size 32 --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95
    --weight-decay 0.1 --hidden-dropout 0 --attention-dropout 0 --split 95,5,0 --eval-iters 16 --num-workers 0
"""


def _prepare(folder: Path) -> list[str]:
    """Write the text, a tokenizer and the token files, and return the flags that name them."""
    text, model = str(folder / "text.jsonl"), str(folder / "tokenizer.model")
    print(f"Took {stdlib_corpus.write(Path(text), TEXT_BYTES):,} documents from Python's standard library.")
    tokenizer = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model]
    preprocess.train_tokenizer_main(["--input", text, "--vocab-size", "512", "--output", model])
    preprocess.main(["--input", text, "--output-prefix", str(folder / "tokens"), "--append-eod", *tokenizer])
    return ["--data-path", str(folder / "tokens_text_document"), *tokenizer]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("fp8lm demo", description=__doc__)
    parser.add_argument("--opt-level", choices=["O1", "O2", "O3", "O4"], default="O4", help="of the FP8 run (O4)")
    parser.add_argument("--train-iters", type=int, default=450, help="steps of each run (450)")
    options = parser.parse_args(argv)
    require_one_process("the demo")

    from megatron.fp8lm.config import parse
    from megatron.fp8lm.mcore_compat import import_core

    with tempfile.TemporaryDirectory(prefix="fp8lm-demo-") as folder:
        flags = [*FLAGS.split(), *_prepare(Path(folder)), "--train-iters", str(options.train_iters)]
        configs = [parse([*flags, "--opt-level", level], 1) for level in ("O0", options.opt_level)]
        import_core()
        from megatron.fp8lm.demo.comparison import compare

        compare(*configs)
