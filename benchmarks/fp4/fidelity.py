"""The FP4 paper's fidelity table, on the inputs of every linear layer in pretrained models' blocks."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from benchmarks.runs import record
from fp8.conversion.modules import linear_layers
from fp8.fp4.packed import Packed
from fp8.fp4.packing import pack_blocks, pack_rows
from fp8.qtensor import QTensor

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOKENS = 512
CASTS: dict[str, Callable[[torch.Tensor], Packed]] = {
    "one scale a tensor": functools.partial(pack_rows, one_scale=True),
    "direct cast": pack_rows,
    "clamp at 0.999": functools.partial(pack_rows, alpha=0.999, compensate=False),
    **{f"clamp and compensate at {a}": functools.partial(pack_rows, alpha=a) for a in (0.999, 0.99, 0.97)},
    "NVFP4 blocks": lambda x: pack_blocks(QTensor(x)),
}


@torch.no_grad()
def fidelity(name: str, text: str) -> dict[str, dict[str, float]]:
    """Means over the layers."""
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    cosines: dict[str, list[float]] = {cast: [] for cast in CASTS}
    ratios: dict[str, list[float]] = {cast: [] for cast in CASTS}

    def measure(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        x = inputs[0][0]
        for cast, pack in CASTS.items():
            rounded = pack(x).dequantize()
            cosines[cast].append(100 * F.cosine_similarity(rounded.view(-1), x.reshape(-1), 0).item())
            ratios[cast].append(20 * (x.norm() / (rounded - x).norm()).log10().item())

    for layer in linear_layers(model).values():
        layer.register_forward_pre_hook(measure)
    model(**AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=TOKENS))
    means = {cast: [round(statistics.mean(each[cast]), 2) for each in (cosines, ratios)] for cast in CASTS}
    return {cast: {"cosine_percent": cosine, "snr_db": ratio} for cast, (cosine, ratio) in means.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"plain text, of which the first {TOKENS} tokens are used")
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")[: 20 * TOKENS]
    record("fp4_fidelity", {name: fidelity(name, text) for name in MODELS})


if __name__ == "__main__":
    main()
