"""Continued pretraining of SmolLM2-135M, whose outliers are real, at O4 against O0.

The runs are judged as users would serve them: exported, and then run by Transformers on text that they did not see.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
from pathlib import Path

import torch
import transformers

from benchmarks.comparisons import compare, folder_of, gaps
from benchmarks.fine_tuning.pretrained import SMOLLM2_BASE, fp8lm, imported
from benchmarks.runs import ROOT, WORK, record
from megatron.fp8lm.compare.summary import Gap

LENGTH, HELD_OUT_ROWS, HELD_OUT_EVERY = 256, 24, 20
# A thirtieth of the 3e-3 at which SmolLM2 was trained: near the end of its decay.
FLAGS = f"""
    --use-checkpoint-args --bf16 --seq-length {LENGTH} --micro-batch-size 2 --global-batch-size 2 --train-iters 48
    --lr 1e-4 --min-lr 1e-5 --lr-decay-style linear --lr-warmup-iters 4 --adam-beta2 0.95 --split 100,0,0 --seed 1
    --hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --num-workers 0 --save-interval 48 --health-interval 0
    --keep-checkpoints
"""


def tokenised(corpus: Path, model: Path) -> tuple[Path, list[str]]:
    """The prefix of the training tokens, and the documents that are held out."""
    folder = (WORK / f"smollm2-{hashlib.sha256(corpus.read_bytes()).hexdigest()[:16]}").relative_to(ROOT)
    lines = corpus.read_bytes().strip().splitlines(keepends=True)
    if not (ROOT / folder / "tokens_text_document.idx").exists():
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
        (ROOT / folder / "text.jsonl").write_bytes(b"".join(line for i, line in enumerate(lines) if i % HELD_OUT_EVERY))
        tokenizer = "--tokenizer-type", "SavedTokenizer", "--tokenizer-model", model / "iter_0000000" / "tokenizer"
        files = "--input", folder / "text.jsonl", "--output-prefix", folder / "tokens"
        fp8lm("preprocess", *files, "--append-eod", *tokenizer)
    return folder / "tokens_text_document", [json.loads(line)["text"] for line in lines[::HELD_OUT_EVERY]]


def exported(level: str) -> Path:
    run = folder_of("smollm2") / level / "seed-1"
    if not (run / "exported").exists():
        fp8lm("export-hf", "--load", run / "checkpoints", "--output", run / "exported", "--dtype", "bf16")
    return run / "exported"


@torch.no_grad()
def held_out_losses(model: str | Path, documents: list[str]) -> list[float]:
    """Of the start of some documents, in FP32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2_BASE)
    rows = [ids[:LENGTH] for ids in tokenizer(documents)["input_ids"] if len(ids) >= LENGTH]
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    chosen = torch.tensor(rows[:: max(1, len(rows) // HELD_OUT_ROWS)][:HELD_OUT_ROWS])
    return [float(network(row[None], labels=row[None]).loss) for row in chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='JSON Lines with a "text" field, of 500 documents or more')
    model = imported(SMOLLM2_BASE)
    prefix, documents = tokenised(parser.parse_args().corpus.resolve(), model)
    summary = compare("smollm2", f"--load {model} --data-path {prefix} {FLAGS}", {"O4": "O4"})
    models: dict[str, str | Path] = {"before": SMOLLM2_BASE, "O0": exported("O0"), "O4": exported("O4")}
    losses = {name: held_out_losses(each, documents) for name, each in models.items()}
    base = statistics.fmean(losses["O0"])
    gap = Gap.of([100 * (own - theirs) / base for own, theirs in zip(losses["O4"], losses["O0"], strict=True)])
    assert gap is not None and gap.margin is not None
    results = {
        "tokens": summary["tokens"],
        "training_gap_percent": gaps(summary)["training_gap_percent"]["O4"]["mean"],
        "held_out_tokens": len(losses["O0"]) * (LENGTH - 1),
        "held_out_loss": {name: round(statistics.fmean(each), 4) for name, each in losses.items()},
        "exported_gap_percent": {"mean": round(gap.mean, 3), "margin_over_documents": round(gap.margin, 3)},
    }
    record("loss_continued", results)


if __name__ == "__main__":
    main()
