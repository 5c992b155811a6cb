"""The perplexity of a file or a folder: of all its text, or of the answers in its conversations."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from megatron.fp8lm.data.input_files import Fault, expand_paths
from megatron.fp8lm.data.records import Inputs, read_json_records, read_records, record_texts
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.inference.model import SavedModel
from megatron.fp8lm.inference.scoring import Ids, score, start_token, windows
from megatron.fp8lm.sft.conversations import BadRecord, conversation_of
from megatron.fp8lm.sft.datasets import UnusedFields
from megatron.fp8lm.sft.template import ChatTemplate
from megatron.fp8lm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Corpus:
    path: str
    requests: list[tuple[Ids, Ids]]
    text_bytes: int | None = None
    notices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.requests:
            raise UserError(f"{self.path} holds nothing to score")

    def measure(self, model: SavedModel, batch_tokens: int) -> dict[str, float]:
        """Bits a byte can be compared between tokenizers, and the other figures cannot."""
        total = -sum(result.log_likelihood for result in score(model, self.requests, batch_tokens))
        tokens = sum(len(ids) for _, ids in self.requests)
        figures = {"items": tokens, "loss": total / tokens, "perplexity": math.exp(min(total / tokens, 700))}
        return figures | ({"bits_per_byte": total / self.text_bytes / math.log(2)} if self.text_bytes else {})


def text_corpus(path: str, tokenizer: Tokenizer, length: int, stride: int, limit: int | None) -> Corpus:
    """Plain text is one document, and JSON Lines holds one on each line. Each token is scored once."""
    requests: list[tuple[Ids, Ids]] = []
    size = 0
    for record in read_records(Inputs(expand_paths([path], "--text"), text_documents="file"), announce_text=False):
        texts = record if isinstance(record, Fault) else record_texts(record, ("text",))
        if isinstance(texts, Fault):
            raise UserError(str(texts).removesuffix(" (see --json-keys)"))
        whole = windows(tokenizer.encode_verbatim(texts[0]), start_token(tokenizer), length, stride)
        kept = whole if limit is None else whole[: limit - len(requests)]
        text = texts[0] if len(kept) == len(whole) else tokenizer.decode(token for _, ids in kept for token in ids)
        requests += kept
        size += len(text.encode())
        if len(requests) == limit:
            break
    return Corpus(path, requests, size)


def answer_corpus(path: str, template: ChatTemplate, length: int, limit: int | None) -> Corpus:
    """The tokens that `fp8lm sft` has a loss on, so none beyond `length` in a conversation."""
    requests: list[tuple[Ids, Ids]] = []
    unused = UnusedFields()
    records = itertools.chain.from_iterable(map(read_json_records, expand_paths([path], "--conversations")))
    for record in itertools.islice(records, limit):
        if isinstance(record, Fault):
            raise UserError(str(record))
        try:
            conversation = conversation_of(record.fields)
            examples, _, unwritten = template.encode(conversation, length)
        except BadRecord as error:
            raise UserError(str(record.fault(str(error)))) from None
        unused.add(record, conversation, unwritten)
        for ids, learned in examples:
            edges = np.flatnonzero(np.diff(learned[: length + 1], prepend=False, append=False))
            requests += [(ids[:start].tolist(), ids[start:stop].tolist()) for start, stop in edges.reshape(-1, 2)]
    return Corpus(path, requests, notices=tuple(unused.notices()))
