"""Flags for datasets and the tokenizer."""

from megatron.fp8lm.config.flags.definition import COUNT, DIRECTORY, NAME, PATH, PREFIXES, SIZE, Flag, field_choice
from megatron.fp8lm.config.schema import DataConfig, TokenizerConfig
from megatron.fp8lm.config.values import Choice, Text

DATA = (
    Flag("--data-path", PREFIXES, "datasets, without .bin or .idx, to divide by --split", count="many"),
    Flag("--split", Text("TRAIN,VALID,TEST"), "(969,30,1)"),
    Flag("--train-data-path", PREFIXES, "in place of --data-path and --split", count="many"),
    Flag("--valid-data-path", PREFIXES, count="many"),
    Flag("--test-data-path", PREFIXES, count="many"),
    Flag("--data-args-path", PATH, "a file that holds the words of --data-path"),
    Flag("--per-split-data-args-path", PATH, 'a JSON file with a blend under "train", "valid" and "test"'),
    Flag("--phase-transition-iterations", Text("N,N"), "stop there, and read the next launch's data from its start"),
    Flag("--full-validation", None, "validate on every held-out sample, not on --eval-iters batches"),
    Flag("--multiple-validation-sets", None, "a loss for each dataset in --valid-data-path"),
    Flag("--validation-set-names", NAME, "(0 1 ...)", count="many"),
    Flag("--mock-data", None, "made-up tokens"),
    Flag("--data-cache-path", DIRECTORY, "where sample indices are kept"),
    Flag("--no-mmap-bin-files", None, "read .bin files without mapping them", sets=("mmap_bin_files", False)),
    Flag("--num-workers", COUNT, "loader threads for each rank (2)"),
    Flag("--eod-mask-loss", None, "no loss at the ends of documents"),
    Flag("--reset-attention-mask", None, "no attention across an end-of-document token"),
    Flag("--reset-position-ids", None, "learned positions restart after an end-of-document token"),
    Flag("--dataloader-inter-document-masking", None, "both of those, at the documents' bounds in the .idx file"),
    Flag(
        "--dataloader-type",
        field_choice(DataConfig, "dataloader_type", "no loader of your own can be passed in"),
        "cyclic shuffles the samples again, and repeats them without end (single)",
    ),
    Flag("--no-data-sharding", None, "cyclic: every rank draws from all samples", sets=("data_sharding", False)),
    Flag("--data-impl", Choice(("mmap",), {"infer": "mmap"}, "only the .bin and .idx format is read")),
    Flag("--tokenizer-type", field_choice(TokenizerConfig, "tokenizer_type"), "(GPT2BPETokenizer)"),
    Flag("--tokenizer-model", PATH, "a SentencePiece or tiktoken file, a Hub name, or a directory"),
    Flag("--vocab-file", PATH, "GPT2BPETokenizer"),
    Flag("--merge-file", PATH, "GPT2BPETokenizer"),
    Flag("--vocab-size", SIZE, "NullTokenizer, and TikTokenizer (131072)"),
    Flag("--tiktoken-pattern", Choice(("v1", "v2")), "how TikTokenizer cuts words (v2)"),
    Flag("--tiktoken-num-special-tokens", SIZE, "(1000)"),
    Flag("--tiktoken-special-tokens", Text("TOKEN"), "the first of them (<unk> <s> </s> <mask> ...)", count="many"),
)
