"""Transformers loads what was exported, and must compute what our own layers do.

Both sides hold one layer at a time in FP32, with the weights rounded as they were exported. Transformers maps a wide
export's files, but decodes an FP8 export whole.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from megatron.fp8lm.convert.mapping import Rule
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.build import Outline
from megatron.fp8lm.model.parameters import WORD_EMBEDDINGS
from megatron.fp8lm.tokenizer import Tokenizer

TOLERANCE = 1e-3  # times the logits' standard deviation
_TOKENS = 64
_TEXTS = (
    "The quick brown fox jumps over 12,345.6 lazy dogs; it isn't tired.",
    "  two  spaces,\ta tab,\n\nblank lines and a trailing space ",
    "naïve café, Straße, 東京, привет, 🙂",
    "def f(x):\n    return {'a': [x ** 2]}\n",
)


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[Any]:
    import transformers
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def check_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    if difference := tokenizer_difference(folder, tokenizer):
        raise UserError(f"nothing was exported: {difference}; --format megatron-core keeps the tokenizer as it is")


def tokenizer_difference(folder: Path, tokenizer: Tokenizer) -> str | None:
    """How the tokenizer that Transformers builds from `folder` differs from ours, if it does."""
    if tokenizer.kind == "null":
        return None
    with _quiet_transformers() as transformers:
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
    # SentencePiece's `encode` takes no text for a special token.
    spelt = list(tokenizer.special_tokens()) if tokenizer.kind == "huggingface" else []
    for text in (*_TEXTS, *spelt):
        if (found := theirs.encode(text)) != (expected := tokenizer.encode(text)):
            built = f"Transformers loads this model's tokenizer as a {type(theirs).__name__}"
            return f"{built}, which encodes {text!r} as {found}, where the model was trained on {expected}"
    return None


def check_logits(
    folder: Path, outline: Outline, values: Callable[[str], torch.Tensor], encoded: Iterable[Rule] = ()
) -> float:
    """The largest difference between two logits. Transformers must also decode the `encoded` weights to `values`."""
    model = _load(folder)
    for rule in encoded:
        for part, expected in rule.split(values(rule.name)):
            if not torch.equal(model.get_parameter(part), expected):
                raise UserError(f"nothing was exported: Transformers decodes {part} to other values than ours")
    context = outline.context
    length = min(_TOKENS, context.model.seq_length)
    tokens = torch.randint(context.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    ours = _our_logits(outline, values, tokens)
    difference, allowed = float((_their_logits(model, tokens) - ours).abs().max()), TOLERANCE * float(ours.std())
    if not difference <= allowed:
        raise UserError(
            f"nothing was exported: in Transformers the logits differ from ours by {difference:.2g}, "
            f"and rounding explains at most {allowed:.2g}"
        )
    return difference


@torch.no_grad()
def _our_logits(outline: Outline, values: Callable[[str], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    def through(part: nn.Module, x: torch.Tensor) -> Any:
        modules = set(part.modules())
        sites = [site for site in outline.sites if site[1] in modules]
        for name, module, attribute, _ in sites:
            setattr(module, attribute, values(name).float())
        y = part.eval()(x)
        for _, module, attribute, declared in sites:
            setattr(module, attribute, declared)
        return y

    (chunk,) = outline.chunks
    x = through(chunk.embedding, tokens)
    for layer in chunk.decoder.layers:
        x, _ = through(layer, x)
    x = through(chunk.decoder.final_layernorm, x)
    untied = outline.context.model.untie_embeddings_and_output_weights
    return chunk.output_layer.logits(x[:, 0], values("output_layer.weight" if untied else WORD_EMBEDDINGS).float())


def _load(folder: Path) -> Any:
    with _quiet_transformers() as transformers:
        config = transformers.AutoConfig.from_pretrained(folder)
        if hasattr(config, "quantization_config"):
            config.quantization_config["dequantize"] = True  # as on a CPU, also where there is a GPU
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype="auto", output_loading_info=True
        )
    if faults := {kind: sorted(map(str, keys))[:4] for kind, keys in report.items() if keys}:
        raise UserError(f"nothing was exported: Transformers does not load it cleanly ({faults})")
    return model


@torch.no_grad()
def _their_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The weights keep the files' dtype. Each module gets an FP32 copy only while it runs."""
    mapped = {parameter: parameter.data for parameter in model.parameters()}

    def widen(module: nn.Module, *unused: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = mapped[parameter].float()

    def restore(module: nn.Module, *unused: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = mapped[parameter]

    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma's, which was rounded to the files' dtype
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)
    return model.eval()(tokens, use_cache=False).logits[0]
