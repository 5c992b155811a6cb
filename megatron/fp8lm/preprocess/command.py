"""`fp8lm preprocess`: text to Megatron's .bin and .idx."""

import argparse
import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from tqdm import tqdm

from megatron.fp8lm.data.records import Inputs, read_records
from megatron.fp8lm.data.token_files import TokenFileWriter, token_dtype
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.overwriting import refuse_overwriting, tokenizer_inputs
from megatron.fp8lm.preprocess.encode import Encoder, encode_records
from megatron.fp8lm.preprocess.input_flags import FaultLog, InputParser, inputs_from_flags, positive_integer
from megatron.fp8lm.tokenizer import TOKENIZER_TYPES, build_tokenizer
from megatron.fp8lm.tokenizer.tik_token import PATTERNS


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parser().parse_args(argv)
    inputs = inputs_from_flags(flags)
    if not os.path.basename(flags.output_prefix):
        raise UserError(f"--output-prefix must end in a name, as in {Path(flags.output_prefix, 'corpus')}")
    read = [*map(Path, inputs.paths), *tokenizer_inputs(flags)]
    for key, suffix in itertools.product(inputs.json_keys, (".bin", ".idx")):
        refuse_overwriting(f"--output-prefix {flags.output_prefix}", _prefix(flags.output_prefix, key) + suffix, read)
    encoder = Encoder(build_tokenizer(flags), inputs.json_keys, flags.append_eod)
    for notice in encoder.tokenizer.notices:
        print(f"note: {notice}")
    faults = FaultLog(flags.skip_bad_records)
    try:
        written = _write(inputs, encoder, flags.output_prefix, flags.workers, faults)
    except OSError as error:
        raise UserError(f"cannot write to --output-prefix {flags.output_prefix}: {error.strerror}") from error
    for output in written:
        empty = f" ({output.empty_documents:,} empty)" if output.empty_documents else ""
        print(f"wrote {output.prefix}.bin and .idx: {output.documents:,} documents{empty}, {output.tokens:,} tokens")
    faults.print_count()


def _parser() -> argparse.ArgumentParser:
    parser = InputParser(
        "fp8lm preprocess", "Tokenise Parquet, JSON Lines or plain text (also .gz and .zst) for training."
    )
    add = parser.add_argument
    add("--output-prefix", required=True, metavar="PREFIX", help="writes PREFIX_KEY_document.bin and .idx")
    add("--tokenizer-type", required=True, choices=TOKENIZER_TYPES, metavar="TYPE", help=", ".join(TOKENIZER_TYPES))
    add("--tokenizer-model", help="a SentencePiece or tiktoken file; or a tokenizer.json, its directory or Hub name")
    add("--vocab-file", help="GPT-2's vocab.json")
    add("--merge-file", help="GPT-2's merges.txt")
    add("--vocab-size", type=positive_integer, help="the size of NullTokenizer's or TikTokenizer's vocabulary")
    add("--tiktoken-pattern", choices=PATTERNS, help="how TikTokenizer cuts words (default: v2)")
    add("--tiktoken-num-special-tokens", type=positive_integer, metavar="N", help="(default: 1000)")
    add("--tiktoken-special-tokens", "--tokenizer-special-tokens", nargs="+", metavar="TOKEN", help="the first of them")
    add("--append-eod", action="store_true", help="end each document with the end-of-document token")
    add("--workers", type=positive_integer, default=1, help="tokenising processes (default: 1)")
    return parser


def _prefix(output_prefix: str, key: str) -> str:
    return f"{output_prefix}_{key}_document"


def _write(inputs: Inputs, encoder: Encoder, prefix: str, workers: int, faults: FaultLog) -> list[TokenFileWriter]:
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    dtype = token_dtype(encoder.tokenizer.vocab_size)
    with ExitStack() as stack:
        writers = [stack.enter_context(TokenFileWriter(_prefix(prefix, key), dtype)) for key in encoder.keys]
        progress = stack.enter_context(tqdm(unit=" tokens", unit_scale=True, leave=False, disable=None))
        for chunk in stack.enter_context(closing(encode_records(read_records(inputs), encoder, workers))):
            for fault in chunk.faults:
                faults.add(fault)
            for writer, tokens, lengths in zip(writers, chunk.tokens, chunk.lengths, strict=True):
                writer.add(tokens, lengths)
                progress.update(len(tokens))
        for key, writer in zip(encoder.keys, writers, strict=True):
            if writer.tokens == 0:
                raise UserError(f"--input holds no usable text for the key {key!r}; nothing was written")
        for writer in writers:
            writer.commit()
    return writers
