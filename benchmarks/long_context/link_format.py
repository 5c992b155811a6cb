"""What each format on the context link costs, tensor by tensor, on the activations of a trained model.

Transformers runs SmolLM2 in FP32 on one sequence. Each trial rounds some of attention's tensors in every layer, in
1x128 blocks of one token's heads, as the link does. It reports the KL divergence from the exact model's predictions,
and the relative L2 error of the gradient of all layer weights.
"""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import fp8
from benchmarks.fine_tuning.pretrained import SMOLLM2_BASE
from benchmarks.runs import record

TOKENS = 512
FORWARD = ("queries", "keys and values", "outputs")
TENSORS = (*FORWARD, *(f"gradients of {name}" for name in FORWARD))


def _rounded(x: torch.Tensor, fmt: str) -> torch.Tensor:
    """`x` is [1, heads, tokens, channels]."""
    rows = x.transpose(1, 2).flatten(2)[0]
    values = rows.bfloat16().float() if fmt == "bf16" else fp8.quantize(rows, fmt).dequantize()
    return values.view(1, x.shape[2], x.shape[1], -1).transpose(1, 2)


def _register_attention(rounded: Collection[str], fmt: str) -> None:
    def link(x: torch.Tensor, name: str) -> torch.Tensor:
        x = x + (_rounded(x.detach(), fmt) - x.detach() if name in rounded else 0)
        if f"gradients of {name}" in rounded:
            x.register_hook(lambda grad: _rounded(grad, fmt))
        return x

    def attention(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> Any:
        inputs = link(q, "queries"), link(k, "keys and values"), link(v, "keys and values")
        out = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        return link(out, "outputs").transpose(1, 2), None

    AttentionInterface.register("over_a_link", attention)


def _trial(model: Any, ids: torch.Tensor, rounded: Collection[str], fmt: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities and the gradient."""
    _register_attention(rounded, fmt)
    result = model(ids, labels=ids, use_cache=False)
    grads = torch.autograd.grad(result.loss, list(model.model.layers.parameters()))
    return result.logits[0].detach().log_softmax(-1), torch.cat([grad.flatten() for grad in grads])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="plain text, such as WikiText-2's test set")
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")[: 16 * TOKENS]
    ids = AutoTokenizer.from_pretrained(SMOLLM2_BASE)(text, return_tensors="pt").input_ids[:, :TOKENS]
    _register_attention((), "bf16")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2_BASE, dtype=torch.float32, attn_implementation="over_a_link")
    exact, exact_grad = _trial(model, ids, (), "bf16")

    def errors(rounded: Collection[str], fmt: str) -> dict[str, float]:
        predicted, grad = _trial(model, ids, rounded, fmt)
        divergence = F.kl_div(predicted, exact, reduction="batchmean", log_target=True)
        error = torch.linalg.vector_norm(grad - exact_grad, dtype=torch.float64) / exact_grad.double().norm()
        return {"kl_nats": float(f"{divergence:.3g}"), "gradient_error_percent": round(100 * float(error), 3)}

    results = {name: {fmt: errors([name], fmt) for fmt in ("int8", "e4m3")} for name in TENSORS}
    results["all"] = {fmt: errors(TENSORS, fmt) for fmt in ("int8", "e4m3", "bf16")}
    record("context_link_format", {"model": SMOLLM2_BASE, "tokens": ids.shape[1], "rounded": results})


if __name__ == "__main__":
    main()
