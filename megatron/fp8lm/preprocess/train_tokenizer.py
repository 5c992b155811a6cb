"""`fp8lm train-tokenizer`: a SentencePiece BPE model that keeps code, spaces and newlines as they are."""

import heapq
import io
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import sentencepiece

from megatron.fp8lm.data.atomic_file import AtomicFile
from megatron.fp8lm.data.input_files import Fault
from megatron.fp8lm.data.records import Inputs, read_records, record_texts
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.overwriting import refuse_overwriting
from megatron.fp8lm.preprocess.input_flags import FaultLog, InputParser, inputs_from_flags, positive_integer

_PASSAGE_CHARACTERS = 2048
_FIXED_PIECES = 256 + 3  # a piece for each byte, then unknown, beginning and end of sentence


def main(argv: Sequence[str] | None = None) -> None:
    parser = InputParser("fp8lm train-tokenizer", "Train a SentencePiece BPE tokenizer on Parquet, JSON Lines or text.")
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="the model to write, for --tokenizer-model")
    add("--vocab-size", required=True, type=positive_integer, help=f"above {_FIXED_PIECES}, for bytes and specials")
    add(
        "--sample-characters",
        type=positive_integer,
        default=100_000_000,
        help="train on a uniform sample of this size when the input is larger (default: 100000000)",
    )
    flags = parser.parse_args(argv)
    inputs, output, faults = inputs_from_flags(flags), Path(flags.output), FaultLog(flags.skip_bad_records)
    if not _FIXED_PIECES < flags.vocab_size < 2**31:
        raise UserError(f"--vocab-size must be above {_FIXED_PIECES}, the bytes and special tokens, and below 2^31")
    if output.is_dir():
        raise UserError(f"--output {output} is a directory; name the model file to write")
    refuse_overwriting(f"--output {output}", output, inputs.paths)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with AtomicFile(output) as file:
            passages = _sample(_passages(inputs, faults), flags.sample_characters)
            file.stream.write(_train(passages, flags.vocab_size))
            file.commit()
    except OSError as error:
        raise UserError(f"cannot write --output {output}: {error.strerror}") from error
    print(f"wrote {output}: {flags.vocab_size:,} tokens, trained on {sum(map(len, passages)):,} characters")
    faults.print_count()


def _passages(inputs: Inputs, faults: FaultLog) -> Iterator[str]:
    """Documents in parts, because SentencePiece drops long ones."""
    for record in read_records(inputs):
        texts = record if isinstance(record, Fault) else record_texts(record, inputs.json_keys)
        if isinstance(texts, Fault):
            faults.add(texts)
            continue
        for text in texts:
            for start in range(0, len(text), _PASSAGE_CHARACTERS):
                yield text[start : start + _PASSAGE_CHARACTERS]


def _sample(passages: Iterable[str], characters: int) -> list[str]:
    """The passages that draw the highest lots, holding no more than the sample in memory."""
    lots = random.Random(0)
    kept: list[tuple[float, str]] = []
    size = 0
    for passage in passages:
        heapq.heappush(kept, (lots.random(), passage))
        size += len(passage)
        while size > characters and len(kept) > 1:
            size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in kept]


def _train(passages: list[str], vocab_size: int) -> bytes:
    if not any(passage.strip() for passage in passages):
        raise UserError("--input holds no usable text; nothing was written")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            max_sentence_length=4 * _PASSAGE_CHARACTERS,
            # Together these make decoding return the text that was encoded.
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            num_threads=1,  # The count is stored in the model, so it must not follow the machine.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(_explain(str(error), vocab_size)) from error
    return model.getvalue()


def _explain(message: str, vocab_size: int) -> str:
    if found := re.search(r"value <= (\d+)", message):
        return f"the input is too small for --vocab-size {vocab_size}; it fills at most {found[1]}"
    if found := re.search(r"required_chars\. \d+ vs (\d+)", message):
        return f"--vocab-size {vocab_size} cannot hold the input's alphabet; use at least {found[1]}"
    return f"SentencePiece could not train on the input: {message}"
