"""Flags for datasets and the tokenizer."""

from megatron.fp8lm.config.flags.definition import COUNT, DIRECTORY, PATH, PREFIXES, SIZE, Flag, field_choice
from megatron.fp8lm.config.schema import TokenizerConfig
from megatron.fp8lm.config.values import Choice, Text

DATA = (
    Flag("--data-path", PREFIXES, "datasets, without .bin or .idx, to divide by --split", count="many"),
    Flag("--split", Text("TRAIN,VALID,TEST"), "(969,30,1)"),
    Flag("--train-data-path", PREFIXES, "in place of --data-path and --split", count="many"),
    Flag("--valid-data-path", PREFIXES, count="many"),
    Flag("--test-data-path", PREFIXES, count="many"),
    Flag("--mock-data", None, "made-up tokens"),
    Flag("--data-cache-path", DIRECTORY, "where sample indices are kept"),
    Flag("--no-mmap-bin-files", None, "read .bin files without mapping them", sets=("mmap_bin_files", False)),
    Flag("--num-workers", COUNT, "loader threads for each rank (2)"),
    Flag("--eod-mask-loss", None, "no loss at the ends of documents"),
    Flag("--reset-attention-mask", None, "no attention across an end-of-document token"),
    Flag("--reset-position-ids", None, "learned positions restart after an end-of-document token"),
    Flag("--dataloader-inter-document-masking", None, "both of those, at the documents' bounds in the .idx file"),
    Flag("--dataloader-type", Choice(("single",), otherwise="the dataset itself shuffles and repeats")),
    Flag("--data-impl", Choice(("mmap",), {"infer": "mmap"}, "only the .bin and .idx format is read")),
    Flag("--tokenizer-type", field_choice(TokenizerConfig, "tokenizer_type"), "(GPT2BPETokenizer)"),
    Flag("--tokenizer-model", PATH, "a SentencePiece model, a Hugging Face name or directory, or a saved one"),
    Flag("--vocab-file", PATH, "GPT2BPETokenizer"),
    Flag("--merge-file", PATH, "GPT2BPETokenizer"),
    Flag("--vocab-size", SIZE, "NullTokenizer"),
)
