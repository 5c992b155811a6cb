"""Our tokenizers as the files that Transformers reads."""

from __future__ import annotations

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers

from megatron.fp8lm.errors import UserError
from megatron.fp8lm.tokenizer import Tokenizer
from megatron.fp8lm.tokenizer.hugging_face import DEFINITION_FILE, EXTRA_TOKENS, NAMED_TOKENS, TEMPLATE_FILE
from megatron.fp8lm.tokenizer.sentence_piece import MODEL_FILE
from megatron.fp8lm.tokenizer.tik_token import TikTokenizer

_SPACE = "▁"


def for_transformers(tokenizer: Tokenizer, max_length: int) -> tuple[dict[str, bytes], dict[str, int | None]]:
    """The files by name, and the token ids that a model's config repeats."""
    special, own = tokenizer.special_tokens(), tokenizer.files()
    named = {name: tokenizer.settings[name] for name in NAMED_TOKENS if tokenizer.settings.get(name) in special}
    ids = {
        "bos_token_id": special.get(named.get("bos_token", ""), tokenizer.eod),
        "eos_token_id": tokenizer.eod,
        "pad_token_id": special.get(named.get("pad_token", "")),
    }
    if tokenizer.kind == "null":
        return {}, ids
    files = {name: own[name] for name in (DEFINITION_FILE, MODEL_FILE) if name in own}
    if isinstance(tokenizer, TikTokenizer):
        files[DEFINITION_FILE] = tokenizer.hugging_face_definition().encode()
    elif DEFINITION_FILE not in files:
        files[DEFINITION_FILE] = _from_sentence_piece(own[MODEL_FILE]).encode()
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild the tokenizer its own way
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_length,
        "clean_up_tokenization_spaces": False,
        "eos_token": tokenizer.spelling(tokenizer.eod),
        **named,
    }
    if extra := [token for token in tokenizer.settings.get(EXTRA_TOKENS, ()) if token in special]:
        config[EXTRA_TOKENS] = extra
    files["tokenizer_config.json"] = json.dumps(config, indent=2).encode() + b"\n"
    if "chat_template" in tokenizer.settings:
        files[TEMPLATE_FILE] = tokenizer.settings["chat_template"].encode()
    return files, ids


def _from_sentence_piece(content: bytes) -> str:
    """A tokenizer.json that gives the same ids."""
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    training, normalising, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if training.model_type == training.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        converted = tokenizers.Tokenizer(models.Unigram(scored, training.unk_id, training.byte_fallback))
    elif training.model_type == training.BPE:
        ids = {piece.piece: token for token, piece in enumerate(proto.pieces)}
        # SentencePiece joins whichever neighbours make the piece of the highest score.
        joined = sorted((piece for piece in proto.pieces if piece.type == kinds.NORMAL), key=lambda piece: -piece.score)
        cuts = ((piece.piece[:at], piece.piece[at:]) for piece in joined for at in range(1, len(piece.piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        unknown = proto.pieces[training.unk_id].piece
        options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": training.byte_fallback}
        converted = tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    else:
        raise UserError("only BPE and unigram SentencePiece models can be exported to Transformers")

    before: list[Any] = []
    after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalising.precompiled_charsmap:
        before.append(normalizers.Precompiled(normalising.precompiled_charsmap))
    if normalising.remove_extra_whitespaces:
        before += [
            normalizers.Replace(tokenizers.Regex(pattern), by) for pattern, by in ((" +", " "), (r"\A | \z", ""))
        ]
    if normalising.add_dummy_prefix:
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", 1, 0))
    converted.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    converted.decoder = decoders.Sequence(after)
    whole = {kinds.CONTROL: True, kinds.UNKNOWN: True, kinds.USER_DEFINED: False}  # whether they are special
    pieces = (piece for piece in proto.pieces if piece.type in whole)
    converted.add_tokens([tokenizers.AddedToken(p.piece, normalized=False, special=whole[p.type]) for p in pieces])
    return converted.to_str()
