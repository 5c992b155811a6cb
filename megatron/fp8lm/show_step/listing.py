"""A step's samples as lines of text, and the samples that stand out among them."""

from __future__ import annotations

import itertools
import statistics
import unicodedata
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron.fp8lm.data.order import Piece
from megatron.fp8lm.show_step.locating import Step
from megatron.fp8lm.tokenizer import Tokenizer

_STANDING_OUT = 3
_JOINERS = "\u200c\u200d"  # format characters that scripts and emoji need


class _Summary(NamedTuple):
    bits_per_token: float  # under zlib
    position: int
    longest: str  # the piece with the most tokens


def printable(line: str) -> str:
    """With escapes for whatever would steer a terminal, reorder the line or end it."""
    if line.isprintable():
        return line
    return "".join(ascii(character)[1:-1] if _steers(character) else character for character in line)


def _steers(character: str) -> bool:
    return character not in f"\t{_JOINERS}" and unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")


def list_step(step: Step) -> Iterator[str]:
    """Every line of a document starts with a bar, so that none can pass for a heading."""
    size, ranks = step.config.training.micro_batch_size, step.config.parallel.data_parallel_size
    yield f"step {step.iteration}: samples {step.positions[0]} to {step.positions[-1]}"
    summaries = []
    for position in step.positions:
        micro_batch, rank = divmod((position - step.positions.start) // size, ranks)
        pieces = [piece for piece in step.samples.pieces(position) if len(piece.ids)]
        yield ""
        yield f"sample {position}: micro-batch {micro_batch}, data-parallel rank {rank}{'' if pieces else ' (padding)'}"
        for piece in pieces:
            yield f"  {_name(piece)}, tokens {piece.first_token} to {piece.first_token + len(piece.ids) - 1}"
            yield from (f"  | {line}" for line in _text(piece.ids, step.tokenizer).split("\n"))
        if pieces:
            ids = np.concatenate([piece.ids for piece in pieces]).astype(np.int32)
            longest = max(pieces, key=lambda piece: len(piece.ids))
            summaries.append(_Summary(8 * len(zlib.compress(ids.tobytes())) / len(ids), position, _name(longest)))
    if len(summaries) > _STANDING_OUT:
        yield from _outliers(summaries)


def _name(piece: Piece) -> str:
    return f"{piece.source}, {piece.place}"


def _text(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    """Special tokens are spelt out, which SentencePiece would leave out. So is an id beyond the vocabulary."""
    special = {token: text for text, token in tokenizer.special_tokens().items()}

    def is_plain(token: int) -> bool:
        return 0 <= token < tokenizer.vocab_size and token not in special

    return "".join(
        tokenizer.decode(run) if plain else "".join(special.get(token, f"<id {token}>") for token in run)
        for plain, run in itertools.groupby(ids.tolist(), is_plain)
    )


def _outliers(summaries: list[_Summary]) -> Iterator[str]:
    """Spikes mostly come from long repetitions, which compress far better than text, or from noise, far worse."""
    median = statistics.median(summary.bits_per_token for summary in summaries)
    yield ""
    yield f"The least usual samples when compressed (median {median:.1f} bits a token; repetition is low, noise high):"
    for summary in sorted(summaries, key=lambda summary: -abs(summary.bits_per_token - median))[:_STANDING_OUT]:
        yield f"  sample {summary.position}: {summary.bits_per_token:.1f} bits, mostly {summary.longest}"
