"""Where places in a text fall among its tokens, for any tokenizer and at a cost that is linear in the text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from megatron.fp8lm.tokenizer import Tokenizer

_SHORT = 512  # characters that are cheaper to encode whole
_MARGIN = 48  # characters, beyond which a cut seldom changes a token


def tokens_before(tokenizer: Tokenizer, text: str, ids: Sequence[int], ends: Iterable[int]) -> Iterator[int]:
    """For each of the rising `ends`, how many of the text's `ids` the text up to there shares.

    Only the stretch since the previous end is encoded again. Where that does not give the tokens that the whole text
    has there, the text is encoded from its start.
    """
    previous = count = 0
    for end in ends:
        if end == len(text):
            more: int | None = len(ids) - count
        elif end > _SHORT and previous > _MARGIN:
            more = _tokens_between(tokenizer, text, ids, count, previous, end)
        else:
            more = None
        count = _shared(tokenizer.encode_verbatim(text[:end]), ids) if more is None else count + more
        previous = end
        yield count


def _tokens_between(
    tokenizer: Tokenizer, text: str, ids: Sequence[int], count: int, start: int, end: int
) -> int | None:
    """`count` tokens lie before `start`."""
    around = tokenizer.encode_verbatim(text[start - _MARGIN : end + _MARGIN])
    first, last = (_shared(tokenizer.encode_verbatim(text[start - _MARGIN : cut]), around) for cut in (start, end))
    agrees = (
        0 < first <= last < len(around) and around[first - 1 : last + 1] == ids[count - 1 : count + last - first + 1]
    )
    return last - first if agrees else None


def _shared(part: Sequence[int], whole: Sequence[int]) -> int:
    """The length of their common start."""
    differing = (at for at, (ours, theirs) in enumerate(zip(part, whole, strict=False)) if ours != theirs)
    return next(differing, min(len(part), len(whole)))
