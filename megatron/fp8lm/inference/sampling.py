"""Text from a model, a token at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.model import SavedModel
from megatron.fp8lm.tokenizer import Tokenizer

_DECODED_CONTEXT = 8  # tokens
NO_CACHE = (
    "this model's layer mixes tokens or reads positions other than through CoreAttention and SelfAttention.tables, so "
    "there is no key-value cache: each token reads the whole context again"
)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 64
    temperature: float = 0.0  # zero takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 1234
    kv_cache: bool = True

    def choose(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        best, tokens = logits.double().topk(min(self.top_k or len(logits), len(logits)))
        chances = ((best - best[0]) / self.temperature).softmax(0)
        chances[chances.cumsum(0) - chances >= self.top_p] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=generator)])


class _Decoder:
    """Text for new tokens. A few earlier ones are decoded with them, as some tokenizers drop a leading space."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._ids = list(prompt)
        self._shown = len(tokenizer.decode(prompt))

    def add(self, token: int) -> str:
        self._ids.append(token)
        text = self._tokenizer.decode(self._ids)
        if text.endswith("\ufffd"):  # which is the start of a character that the next token will complete
            return ""
        new = text[self._shown :]
        self._shown = len(text)
        context = self._tokenizer.decode(self._ids[-_DECODED_CONTEXT:])
        if context.strip() and "\ufffd" not in context:  # so it starts on a whole character, and keeps what follows
            self._ids = self._ids[-_DECODED_CONTEXT:]
            self._shown = len(context)
        return new

    def rest(self) -> str:
        return self._tokenizer.decode(self._ids)[self._shown :]


def generate(model: SavedModel, prompt: Sequence[int], sampling: Sampling, stops: set[int]) -> Iterator[str]:
    """Collective. The new text in pieces, the same on every rank.

    The model sees the last --seq-length tokens. Once that drops some, every position changes, and no cache applies.
    """
    tokenizer, length = model.tokenizer, model.config.model.seq_length
    generator = torch.Generator().manual_seed(sampling.seed)
    ids = list(prompt) or [tokenizer.eod]
    decoder = _Decoder(tokenizer, ids)
    cache = model.new_cache() if sampling.kv_cache and model.can_cache else None
    for _ in range(sampling.max_new_tokens):
        cache = cache if len(ids) <= length else None
        hidden = model.hidden(torch.tensor([ids[-length:] if cache is None else ids[cache.length :]]), cache)
        chosen = torch.tensor(-1)
        if hidden is not None and (logits := next(model.logits(hidden[:, -1]))[0].cpu()).isfinite().all():
            chosen.fill_(sampling.choose(logits[: tokenizer.vocab_size], generator))  # spare embeddings have no text
        dist.broadcast(chosen, dist.get_world_size() - 1, model.topology.control)
        if chosen < 0:
            raise UserError(f"the model's logits are not finite in this precision ({model.describe()})")
        if int(chosen) in stops:
            break
        ids.append(int(chosen))
        if text := decoder.add(ids[-1]):
            yield text
    yield decoder.rest()
