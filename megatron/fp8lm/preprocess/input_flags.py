"""The flags that say what to read, and what to do about bad records. Both commands take them."""

import argparse
import sys
from typing import NoReturn

from megatron.fp8lm.data.input_files import Fault, cut_off_notices, expand_paths, selection_notices
from megatron.fp8lm.data.records import Inputs
from megatron.fp8lm.errors import UserError

_FAULTS_SHOWN = 10


class InputParser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)
        add = self.add_argument
        add("--input", required=True, nargs="+", action="extend", metavar="FILE", help="files, folders or patterns")
        add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="the fields to read (default: text)")
        add("--input-format", choices=("auto", "jsonl", "text"), default="auto", help="default: decided for each file")
        add(
            "--text-documents",
            choices=("paragraph", "line", "file"),
            default="paragraph",
            help="what one document of plain text is (default: a paragraph, ended by a blank line)",
        )
        add("--skip-bad-records", action="store_true", help="count bad records and go on, instead of stopping")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above zero, not {text!r}")
    return int(text)


def inputs_from_flags(flags: argparse.Namespace) -> Inputs:
    keys = tuple(dict.fromkeys(flags.json_keys))
    paths = expand_paths(flags.input)
    for notice in selection_notices(flags.input, paths):
        print(notice, file=sys.stderr)
    return Inputs(paths, keys, flags.input_format, flags.text_documents)


class FaultLog:
    """Stops at the first fault or, when skipping, names the first few and counts them all."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self._count = 0
        self._losses: list[str] = []

    def add(self, fault: Fault) -> None:
        if not self._skip:
            raise UserError(f"{fault}. Nothing was written; --skip-bad-records goes on past such records")
        self._count += 1
        self._losses += cut_off_notices([fault])
        if self._count <= _FAULTS_SHOWN:
            print(f"skipped {fault}", file=sys.stderr)

    def print_count(self) -> None:
        if self._skip:
            print(*self._losses, f"bad records skipped: {self._count:,}", sep="\n")
