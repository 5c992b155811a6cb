"""Megatron's TikTokenizer: byte-pair ranks from a JSON list, after a block of special tokens. `tiktoken` runs it."""

import base64
import json
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, Self

import tokenizers

from megatron.fp8lm.data.json_values import parse_json
from megatron.fp8lm.errors import UserError, first_line
from megatron.fp8lm.tokenizer.base import Tokenizer, read_tokenizer_file

RANKS_FILE = "tiktoken.json"
DEFAULT_VOCAB_SIZE = 1 << 17
DEFAULT_SPECIAL_COUNT = 1000
DEFAULT_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_END_TOKEN = "</s>"

# How text is cut into words before merging. These define the tokenizer, so they equal Megatron's.
_LEAD = r"[^\r\n\p{L}\p{N}]"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOL = r"[^\s\p{L}\p{N}]"
_SPACES = r"\s+(?!\S)|\s+"
_CASED_WORD = rf"{_LEAD}?{_UPPER}*{_LOWER}+|{_LEAD}?{_UPPER}+{_LOWER}*"
PATTERNS = MappingProxyType(
    {
        "v1": rf"{_LEAD}?+\p{{L}}+|\p{{N}}| ?{_SYMBOL}++[\r\n]*|\s*[\r\n]|{_SPACES}",
        "v2": rf"{_CASED_WORD}|\p{{N}}| ?{_SYMBOL}+[\r\n/]*|\s*[\r\n]+|{_SPACES}",
    }
)


class TikTokenizer(Tokenizer):
    """Adds no token. A special token that is spelt out in the text becomes its id, and `</s>` ends a document."""

    kind = "tiktoken"

    def __init__(self, pattern: str, special: Sequence[str], pieces: Sequence[bytes]) -> None:
        import tiktoken

        self._pattern = pattern
        self._special = {text: token for token, text in enumerate(special)}
        self._ranks = {piece: token for token, piece in enumerate(pieces, len(special))}
        self._encoding = tiktoken.Encoding(
            self.kind, pat_str=PATTERNS[pattern], mergeable_ranks=self._ranks, special_tokens=self._special
        )
        self.vocab_size = len(special) + len(pieces)
        self.eod = self._special[_END_TOKEN]
        named = {"bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<pad>"}
        self.settings = {name: text for name, text in named.items() if text in self._special}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `_model_files`."""
        return cls(saved["pattern"], saved["special_tokens"], [base64.b64decode(piece) for piece in saved["pieces"]])

    def encode(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(text, allowed_special="all")
        except ValueError as error:  # its regular expressions give up on very long runs of one character
            raise UserError(f"tiktoken cannot cut this text into words: {first_line(error)}") from error

    def special_tokens(self) -> dict[str, int]:
        return self._special

    def hugging_face_definition(self) -> str:
        """A tokenizer.json that gives the same ids."""
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = (byte for byte in range(256) if byte not in printable)
        alphabet = {byte: byte for byte in printable} | {byte: 256 + at for at, byte in enumerate(others)}
        ids = {piece.decode("latin-1").translate(alphabet): token for piece, token in self._ranks.items()}
        if shared := ids.keys() & self._special.keys():
            raise UserError(f"{min(shared)!r} is a special token and an ordinary one, which Transformers cannot hold")
        # tiktoken joins whichever neighbours make the piece of the lowest rank.
        cuts = ((piece[:at], piece[at:]) for piece in ids for at in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        converted = tokenizers.Tokenizer(tokenizers.models.BPE(self._special | ids, merges, ignore_merges=True))
        converted.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [
                tokenizers.pre_tokenizers.Split(tokenizers.Regex(PATTERNS[self._pattern]), "isolated"),
                tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        converted.decoder = tokenizers.decoders.ByteLevel()
        converted.add_tokens([tokenizers.AddedToken(text, normalized=False, special=True) for text in self._special])
        return converted.to_str()

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _model_files(self) -> dict[str, bytes]:
        pieces = [base64.b64encode(piece).decode() for piece in self._ranks]
        saved = {"pattern": self._pattern, "special_tokens": list(self._special), "pieces": pieces}
        return {RANKS_FILE: json.dumps(saved).encode()}


def load_tiktoken(
    path: str, pattern: str | None, vocab_size: int | None, special_count: int | None, named: Sequence[str] | None
) -> TikTokenizer:
    """None takes Megatron's default. The file's first entries fill what the special tokens leave of `vocab_size`."""
    special = _special_tokens(named or DEFAULT_SPECIAL_TOKENS, special_count or DEFAULT_SPECIAL_COUNT)
    pieces = _read_pieces(path)
    size = vocab_size or DEFAULT_VOCAB_SIZE
    if not len(special) + 256 <= size <= len(special) + len(pieces):
        raise UserError(
            f"--vocab-size is {size}{'' if vocab_size else ' by default'}, but {len(special)} special tokens and "
            f"{path} allow from {len(special) + 256} to {len(special) + len(pieces)}"
        )
    return TikTokenizer(pattern or "v2", special, pieces[: size - len(special)])


def _special_tokens(named: Sequence[str], count: int) -> list[str]:
    if len(named) > count:
        raise UserError(f"--tiktoken-num-special-tokens {count} is too few for the {len(named)} that have names")
    special = [*named, *(f"<SPECIAL_{token}>" for token in range(len(named), count))]
    if _END_TOKEN not in special or len(set(special)) < count or not all(special):
        raise UserError(f"--tiktoken-special-tokens must be distinct and not empty, and include {_END_TOKEN}")
    return special


def _read_pieces(path: str) -> list[bytes]:
    try:
        entries = parse_json(read_tokenizer_file(path))
        pieces = [base64.b64decode(entry["token_bytes"], validate=True) for entry in entries]
        ranks = [entry["rank"] for entry in entries]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f'{path} is not a TikTokenizer vocabulary: a JSON list of {{"rank": N, "token_bytes": BASE64}} '
            f"({first_line(error)})"
        ) from error
    if ranks != list(range(len(ranks))) or len(set(pieces)) < len(pieces) or not all(pieces):
        raise UserError(f"the tokens in {path} must be distinct and not empty, with ranks that count up from 0")
    if pieces[:256] != [bytes([byte]) for byte in range(256)]:
        raise UserError(f"the first 256 tokens in {path} must be the single bytes, in order")
    return pieces
