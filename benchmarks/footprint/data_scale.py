"""Data at scale: memory against a corpus's size, blends of thousands of shards, and what a change of blend reads.

python -m benchmarks.footprint.data_scale
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import platform
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, cast
from unittest import mock

import numpy as np
import psutil

from benchmarks.footprint.pages import filled, table
from megatron.fp8lm.cli import main as fp8lm
from megatron.fp8lm.config import parse
from megatron.fp8lm.data.token_files import TokenFileWriter, token_dtype
from megatron.fp8lm.tokenizer import build_tokenizer

ROOT = Path(__file__).parents[2]
RESULT, PAGE = ROOT / "benchmarks/results/data_scale.json", ROOT / "docs/data.md"
MEGABYTES = 20, 200
FORMS = "corpus.jsonl", "corpus.jsonl.zst", "corpus.parquet", "folder"
OPEN_FILES = 1024
BLENDS = (500, 200), (5000, 200), (5000, 20_000)  # shards, and documents in each
MODEL = """
    --num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 64 --micro-batch-size 8 --lr 1e-3
    --tokenizer-type NullTokenizer --vocab-size 100 --distributed-backend gloo
"""


def in_new_process(start_method: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *arguments).result()


def write_corpus(folder: Path, megabytes: int) -> None:
    """Documents of 4 kB in every form. The Parquet file is one row group, and the folder has 25 shards a megabyte."""
    import pyarrow.parquet
    import zstandard

    ids = np.random.default_rng(0).integers(10**8, 10**9, (250 * megabytes, 400))
    texts = [" ".join(map(str, row.tolist())) for row in ids]
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts]
    (folder / "folder").mkdir(parents=True)
    (folder / "corpus.jsonl").write_bytes(b"".join(lines))
    (folder / "corpus.jsonl.zst").write_bytes(zstandard.compress(b"".join(lines), 1))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / "corpus.parquet", row_group_size=len(texts))
    for at in range(0, len(texts), 10):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts[at : at + 10]}), folder / f"folder/{at:06}.parquet")


def preprocess(source: Path) -> dict[str, float]:
    flags = f"--output-prefix {source.parent}/out --tokenizer-type NullTokenizer --vocab-size {10**9}"
    with contextlib.redirect_stdout(None):
        assert fp8lm(f"preprocess --input {source} {flags}".split()) == 0
    peak_kilobytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"peak_bytes": 1024 * peak_kilobytes, "cpu_s": time.process_time()}


def corpus_memory() -> dict[str, list[dict[str, float]]]:
    results: dict[str, list[dict[str, float]]] = {form: [] for form in FORMS}
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process("spawn", write_corpus, Path(folder), megabytes)
            for form in FORMS:
                results[form].append(in_new_process("spawn", preprocess, Path(folder, form)))
    return results


def write_tokens(prefix: Path, documents: int, seed: int) -> None:
    generator = np.random.default_rng(seed)
    lengths = generator.integers(8, 56, documents)
    with TokenFileWriter(str(prefix), token_dtype(100)) as writer:
        writer.add(generator.integers(0, 100, lengths.sum()), lengths)
        writer.commit()


def train_on_blend(blend: Path, flags: str) -> dict[str, float]:
    """A real run that validates and saves. Descriptors and maps are counted after its steps."""
    from megatron.fp8lm.training import loop

    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    figures, train, started = {}, loop.train, time.process_time()

    def measured(*arguments: Any) -> bool:
        figures["start_up_cpu_s"] = time.process_time() - started
        finished = train(*arguments)
        figures["descriptors"] = psutil.Process().num_fds()
        figures["maps"] = len(Path("/proc/self/maps").read_text().splitlines())
        return finished

    with tempfile.TemporaryDirectory() as run, mock.patch.object(loop, "train", measured):
        length = "--train-iters 5000 --exit-interval 20 --eval-interval 20 --eval-iters 5 --split 90,10"
        with contextlib.redirect_stdout(None):
            assert fp8lm(f"pretrain {MODEL} {length} --data-args-path {blend} --save {run} {flags}".split()) == 0
    return figures


def blends() -> list[dict[str, Any]]:
    """To spare the disk, shards are hard links to ten pairs of files. Each is still checked, indexed and mapped."""
    import megatron.fp8lm.training.loop  # noqa: F401  (so that no run is charged for the imports)

    results = []
    for shards, documents in BLENDS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for shard in range(shards):
                if shard < 10:
                    write_tokens(folder / str(shard), documents, shard)
                for suffix in (".bin", ".idx") if shard >= 10 else ():
                    os.link(folder / f"{shard % 10}{suffix}", folder / f"{shard}{suffix}")
            (folder / "blend").write_text("".join(f"1 {folder}/{shard}\n" for shard in range(shards)))
            for launch, flags in (("first", ""), ("second, `--no-mmap-bin-files`", "--no-mmap-bin-files")):
                figures = in_new_process("fork", train_on_blend, folder / "blend", flags)
                results.append({"shards": shards, "documents": documents, "launch": launch, **figures})
    return results


def share_read(*, with_phases: bool) -> float:
    """The last tenth of a run goes to new data that is just large enough for it: the share of its tokens read."""
    from megatron.fp8lm.data.datasets import local_datasets
    from megatron.fp8lm.data.order import TracedSamples

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        write_tokens(Path(folder, "new"), 16_000, 0)
        tokens = Path(folder, "new.bin").stat().st_size // 2
        steps = (tokens - 1) // (8 * 64)
        flags = f"{MODEL} --train-data-path {folder}/new --train-iters {10 * steps} --eval-iters 0"
        config = parse((flags + f" --save {folder} --phase-transition-iterations {9 * steps}" * with_phases).split())
        train = local_datasets(config, build_tokenizer(config.tokenizer), 9 * steps, 72 * steps).train
        pieces = (piece for at in range(72 * steps, 80 * steps) for piece in cast(TracedSamples, train).pieces(at))
        return len({(p.place, p.first_token + at) for p in pieces for at in range(len(p.ids))}) / tokens


def main() -> None:
    corpora, many = corpus_memory(), blends()
    shares = {"without_phases": share_read(with_phases=False), "with_phases": share_read(with_phases=True)}
    settings = {"python": platform.python_version(), "megabytes": MEGABYTES, "open_files": OPEN_FILES}
    RESULT.write_text(json.dumps({**settings, "corpora": corpora, "blends": many, "read": shares}, indent=1) + "\n")
    blocks = {
        "corpora": table(
            ["input", *(f"{size} MB" for size in MEGABYTES)],
            [
                [f"`{form}`", *(f"{run['peak_bytes'] / 1e6:.0f} MB, {run['cpu_s']:.1f} s" for run in runs)]
                for form, runs in corpora.items()
            ],
        ),
        "blends": table(
            ["shards", "documents in each", "launch", "start-up", "open files", "memory maps"],
            [
                [
                    *(f"{run[key]:,}" for key in ("shards", "documents")),
                    run["launch"],
                    f"{run['start_up_cpu_s']:.1f} s",
                    *(f"{run[key]:,}" for key in ("descriptors", "maps")),
                ]
                for run in many
            ],
        ),
        "phases": table(
            ["the new data is named", "share of its tokens that is read"],
            [
                ["with no transition", f"{shares['without_phases']:.1%}"],
                ["at a transition", f"{shares['with_phases']:.1%}"],
            ],
        ),
    }
    PAGE.write_text(filled(PAGE.read_text(), blocks))
    print(*blocks.values(), sep="\n\n")


if __name__ == "__main__":
    main()
