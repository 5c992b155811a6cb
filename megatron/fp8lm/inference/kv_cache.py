"""A key-value cache, with which a forward pass takes only the tokens that are new.

No layer needs to know of it, so a user's own (--spec) is served too. For the length of a pass, hooks hand each
`CoreAttention` the earlier keys and values along with the new ones, and move the positions on. A rank caches its own
layers and heads, in the activations' dtype.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from megatron.fp8lm.model.gpt import GPT
from megatron.fp8lm.model.modules import CoreAttention, SelfAttention

_LEAST_SPARE = 256  # tokens of room after a buffer has grown
_PROBE_TOKENS = 4
PROBE_LENGTH = 2 * _PROBE_TOKENS  # positions that `suits_cache` needs
_PROBE_TOLERANCE = 0.01  # above a last place of BF16, and far below what a wrong position or a missing token does


class _Entry:
    """The keys and values of one attention: [2, tokens, batch, heads, channels]."""

    def __init__(self, window: int | None) -> None:
        self._window = window
        self._buffer: torch.Tensor | None = None
        self._used = 0

    def extended(self, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Add these, and return all that their queries can see."""
        kept = self._used if self._window is None else min(self._used, self._window - 1)
        if self._buffer is None or self._used + len(k) > self._buffer.shape[1]:
            needed = kept + len(k)
            grown = k.new_empty(2, needed + max(_LEAST_SPARE, needed // 4), *k.shape[1:])
            if self._buffer is not None:
                grown[:, :kept] = self._buffer[:, self._used - kept : self._used]
            self._buffer = grown
            self._used = kept
        seen = self._buffer[:, self._used - kept : self._used + len(k)]
        seen[0, kept:] = k
        seen[1, kept:] = v
        self._used += len(k)
        return seen.unbind()


class KVCache:
    """Of one batch of sequences, on one rank."""

    def __init__(self, chunk: GPT) -> None:
        self.length = 0  # tokens that have passed
        self._parts = _Parts(chunk)
        self._entries: list[_Entry] = []  # in the order of the calls

    @contextlib.contextmanager
    def extending(self, tokens: int) -> Iterator[None]:
        """Around a forward pass of the next so many `tokens`."""
        earlier = iter(self._entries[:])

        def with_earlier(module: CoreAttention, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            q, k, v, *rest = inputs
            if (entry := next(earlier, None)) is None:
                self._entries.append(entry := _Entry(module.window))
            return q, *entry.extended(k, v), *rest

        with self._parts.starting_at(self.length, tokens), contextlib.ExitStack() as hooks:
            for module in self._parts.attentions:
                hooks.enter_context(module.register_forward_pre_hook(with_earlier))
            yield
        self.length += tokens


class _Parts:
    """The modules of a chunk that look at positions or at other tokens."""

    def __init__(self, chunk: GPT) -> None:
        modules = list(chunk.decoder.modules())
        # A subclass's own mathematics may assume as many queries as keys.
        self.attentions = [module for module in modules if type(module) is CoreAttention]
        self._rotating = [m for m in modules if isinstance(m, SelfAttention) and m.tables[0] is not None]
        self._learned = chunk.embedding.position_embeddings if chunk.pre_process else None

    @contextlib.contextmanager
    def starting_at(self, first: int, tokens: int) -> Iterator[None]:
        """In this context a pass of so many `tokens` begins at position `first`."""
        with contextlib.ExitStack() as undo:
            if self._learned is not None:
                undo.enter_context(self._learned.register_forward_pre_hook(lambda _, inputs: inputs[0] + first))
            rows: dict[int, Any] = {}  # copied, as a slice may not be aligned for the kernels
            for module in self._rotating:
                tables: Any = module.tables
                undo.callback(setattr, module, "tables", tables)
                if id(tables[0]) not in rows:
                    rows[id(tables[0])] = tuple(table[first : first + tokens].clone() for table in tables)
                module.tables = rows[id(tables[0])]
            yield


@torch.no_grad()
def suits_cache(chunk: GPT, hidden_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether these layers see other tokens through `CoreAttention` alone, and positions through `tables` alone.

    Collective among tensor-parallel ranks. With attention's mixing taken out, a few tokens must then give the same
    heads and outputs after other tokens as on their own. Those others are copies, so that every scale stays the same.
    """
    parts = _Parts(chunk)
    x = torch.randn(_PROBE_TOKENS, 1, hidden_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def observed(inputs: torch.Tensor, first: int) -> list[torch.Tensor]:
        seen: list[torch.Tensor] = []

        def unmixed(module: CoreAttention, heads: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
            if len(heads) < 3:  # passed by keyword, where the cache's hook does not reach
                return output
            seen.extend(head.clone() for head in heads[:3])
            return heads[0].flatten(2).contiguous()

        with parts.starting_at(first, len(inputs)), contextlib.ExitStack() as hooks:
            for module in parts.attentions:
                hooks.enter_context(module.register_forward_hook(unmixed))
            seen += [layer(hidden_states=inputs)[0] - inputs for layer in chunk.decoder.layers]
        return [values[-_PROBE_TOKENS:].float() for values in seen]

    pairs = zip(observed(torch.cat([x, x]), 0), observed(x, _PROBE_TOKENS), strict=True)
    return all(bool((after - alone).norm() <= _PROBE_TOLERANCE * after.norm()) for after, alone in pairs)
