"""Our losses beside those of Megatron-LM's own loop: from the same start, and when a run changes hands twice.

python -m benchmarks.megatron_lm.parity [CASE ...]    (with megatron-core 0.21)
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from benchmarks.megatron_lm.launcher import Losses, export, fp8lm, has_megatron_lm, megatron_lm
from megatron.fp8lm.checkpoint.directory import folder_name
from megatron.fp8lm.data import stdlib_corpus
from megatron.fp8lm.data.token_files import TokenFileWriter, token_dtype

RESULT = Path(__file__).resolve().parents[1] / "results" / "megatron_lm_parity.json"
GPT = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 4 --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --weight-decay 0.1 --adam-beta2 0.95
    --tokenizer-type NullTokenizer --split 9,1,0 --eval-iters 0 --eval-interval 1000
"""
LLAMA = """
    --position-embedding-type rope --normalization RMSNorm --swiglu --ffn-hidden-size 128 --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
"""
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
DEEP = "--num-layers 4 --micro-batch-size 2"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
ZERO = "--use-distributed-optimizer"
EP = "--expert-model-parallel-size 2"
EXPERTS = "--num-experts 4 --moe-aux-loss-coeff 0.01 --moe-token-dispatcher-type alltoall --no-moe-grouped-gemm"
BIASED = """
    --moe-layer-freq [0]+[1] --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-shared-expert-intermediate-size 32 --moe-shared-expert-gate
"""
BY_STEPS = "--train-iters 30 --global-batch-size 8 --lr-warmup-fraction 0.11"


class Layout(NamedTuple):
    flags: str = ""
    ranks: int = 1


class RoundTrip(NamedTuple):
    run: str  # the flags that both trainers share
    megatron: Layout
    ours: Layout
    back: Layout  # Megatron's, for the last ten steps


SAME_START = MappingProxyType(
    {
        "data": Layout(f"{LLAMA} {ZERO}", 2),
        "tensor": Layout(f"{LLAMA} {TP}", 2),
        "pipeline": Layout(PP, 2),
        "all_three": Layout(f"{TP} {PP} --micro-batch-size 2", 8),
    }
)
ROUND_TRIPS = MappingProxyType(
    {
        "default_layout": RoundTrip(f"{BY_STEPS} --bf16", Layout(ZERO, 2), Layout(TP, 2), Layout(ZERO, 2)),
        "fully_reshardable": RoundTrip(
            f"{LLAMA} {BY_STEPS} --bf16",
            Layout(f"{TP} {ZERO} --dist-ckpt-optim-fully-reshardable", 2),
            Layout(f"--context-parallel-size 2 {ZERO}", 2),
            Layout(f"{TP} {ZERO}", 2),
        ),
        "interleaved": RoundTrip(
            f"{DEEP} {BY_STEPS} --bf16 --qk-layernorm",
            Layout(f"{INTERLEAVED} {ZERO}", 2),
            Layout(ZERO, 2),
            Layout(f"{PP} --decoder-first-pipeline-num-layers 1 {ZERO}", 2),
        ),
        "experts": RoundTrip(
            f"{LLAMA} {BY_STEPS} {EXPERTS} --bf16",
            Layout(f"{EP} {ZERO}", 2),
            Layout(f"{PP} {ZERO}", 2),
            Layout(f"{EP} {ZERO}", 2),
        ),
        "experts_biased_shared": RoundTrip(
            f"{LLAMA} {BY_STEPS} {EXPERTS} {BIASED} --bf16", Layout(ZERO, 2), Layout(f"{EP} {ZERO}", 2), Layout()
        ),
        "plain_optimizer_fp16": RoundTrip(
            f"{LLAMA} {BY_STEPS} --fp16 --initial-loss-scale 1024 --loss-scale-window 4",
            Layout(),
            Layout(PP, 2),
            Layout(),
        ),
    }
)


def write_bytes_corpus(folder: Path) -> str:
    """The data flags for Python's standard library, a byte to a token."""
    stdlib_corpus.write(text := folder / "corpus.jsonl", 200_000)
    documents = [json.loads(line)["text"].encode() for line in text.read_text().splitlines()]
    with TokenFileWriter(str(folder / "bytes"), token_dtype(256)) as writer:
        writer.add(np.frombuffer(b"".join(documents), np.uint8), np.array(list(map(len, documents))))
        writer.commit()
    return f"--data-path {folder / 'bytes'}"


def largest_gap(losses: Losses, reference: Losses, steps: Iterable[int]) -> float:
    """Relative. A trainer that took other steps than `steps` is an error."""
    if list(losses) != list(steps):
        raise RuntimeError(f"expected iterations {steps}, and got {list(losses)}")
    return float(np.max([abs(loss / reference[step] - 1) for step, loss in losses.items()]))


def same_start(folder: Path, data: str, layout: Layout) -> dict[str, float]:
    """Twenty steps in FP32, from the weights that Megatron has after one."""
    run = f"{GPT} {data} --vocab-size 256 --train-iters 20 --global-batch-size 8 --lr-warmup-iters 3"
    start = folder / ("llama" if LLAMA in layout.flags else "gpt")
    if not start.exists():
        megatron_lm(f"{run} {LLAMA * (start.name == 'llama')} --exit-interval 1 --save-interval 1 --save {start}")
    run += f" {layout.flags} --load {start} --finetune"
    theirs, ours = megatron_lm(run, layout.ranks), fp8lm(run, layout.ranks)
    difference = float(np.max([abs(ours[step] - theirs[step]) for step in range(1, 21)]))
    return {"first_loss": theirs[1], "last_loss": theirs[20], "largest_difference": difference}


def round_trip(folder: Path, data: str, case: RoundTrip, variants: Sequence[str]) -> dict[str, Any]:
    """Megatron takes steps 1 to 10, we take 11 to 20 under each variant's flags, and Megatron 21 to 30.

    Each gap is to Megatron's uninterrupted run. Its vocabulary of 300 is padded.
    """
    run = f"{GPT} {data} --vocab-size 300 {case.run} --save-interval 10"
    reference = megatron_lm(f"{run} {case.megatron.flags} --save {folder}/megatron", case.megatron.ranks)
    results: dict[str, Any] = {"first_loss": reference[1], "last_loss": reference[30]}
    for number, variant in enumerate(variants):
        saved, back = folder / f"ours_{number}", folder / f"back_{number}"
        handing = f"--load {folder}/megatron/{folder_name(10)} --save {saved} --exit-interval 20"
        ours = fp8lm(f"{run} {case.ours.flags} {variant} {handing}", case.ours.ranks)
        export(f"--load {saved} --output {back}")
        theirs = megatron_lm(f"{run} {case.back.flags} --load {back}", case.back.ranks)
        results[variant] = {
            "taken_over": largest_gap(ours, reference, range(11, 21)),
            "given_back": largest_gap(theirs, reference, range(21, 31)),
        }
    return results


def main(names: Sequence[str]) -> None:
    if not has_megatron_lm():
        sys.exit("this needs megatron-core 0.21, whose wheel has Megatron-LM's training loop")
    results: dict[str, Any] = json.loads(RESULT.read_text()) if names and RESULT.exists() else {}
    results |= {"device": "cpu", **{name: version(name) for name in ("torch", "megatron-core")}}
    with tempfile.TemporaryDirectory() as temporary:
        data = write_bytes_corpus(folder := Path(temporary))
        for name in names or (*SAME_START, *ROUND_TRIPS):
            if name in SAME_START:
                results[name] = same_start(folder, data, SAME_START[name])
            else:
                variants = ["--opt-level O0", *(["--opt-level O4"] if "--bf16" in ROUND_TRIPS[name].run else [])]
                variants += ["--no-load-optim"] * (name == "default_layout")  # what losing the moments would cost
                results[name] = round_trip(folder / name, data, ROUND_TRIPS[name], variants)
            print(name, json.dumps(results[name]), flush=True)
            RESULT.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
