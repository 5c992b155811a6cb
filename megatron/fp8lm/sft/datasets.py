"""From files of conversations to the three splits of a run. Every rank does this alone, to the same result."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.data.input_files import Fault, cut_off_notices, expand_paths
from megatron.fp8lm.data.records import JsonRecord, read_json_records
from megatron.fp8lm.data.sources import SPLIT_NAMES
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.sft.conversations import MASK_READING, BadRecord, Conversation, conversation_of
from megatron.fp8lm.sft.rows import Row, Rows, SourcedExample, pack
from megatron.fp8lm.sft.template import ChatTemplate, Example, with_template
from megatron.fp8lm.sft.template_date import SETTING, TemplateDate
from megatron.fp8lm.tokenizer import Tokenizer, build_tokenizer

if TYPE_CHECKING:
    from megatron.fp8lm.data.datasets import Datasets

_FAULTS_SHOWN = 10
_MOST_NAMED = 30  # unused fields
Records = list[tuple[bytes, list[Example]]]  # the hash of each record's conversation, and its examples


@dataclass(frozen=True)
class Prepared:
    tokenizer: Tokenizer  # with the template that was used
    splits: list[list[Row]]
    notices: list[str]

    def datasets(self, config: RunConfig) -> Datasets:
        from megatron.fp8lm.data.datasets import Datasets  # which imports megatron-core

        training, length, (rows, *held_out) = config.training, config.model.seq_length, self.splits
        # With a batch to spare, which a run that resumes with another batch size may need.
        count = training.train_samples + training.batches.largest
        train = Rows(rows, length, count, config.data.epochs, training.seed)
        evaluated = training.eval_iters * training.batches.final
        valid, test = (Rows(part, length, evaluated, 1, None) if part else None for part in held_out)
        digest = hashlib.sha256(f"{training.seed} {[len(row) for row in rows]}".encode())
        for example in itertools.chain.from_iterable(rows):
            digest.update(example.ids.tobytes() + example.learned.tobytes())
        return Datasets(train, valid, test, digest.hexdigest())


def prepare(config: RunConfig, date: TemplateDate | None = None) -> Prepared:
    data, length = config.data, config.model.seq_length
    tokenizer, template_name = with_template(build_tokenizer(config.tokenizer), data.chat_template, date)
    if day := tokenizer.settings.get(SETTING):
        template_name += f", with the date {day}"
    reader = _Reader(config, ChatTemplate(tokenizer))
    if data.data_path:
        parts = _divide(reader.read(expand_paths(data.data_path, "--data-path")), data.split or "1")
    else:
        named = {"train": data.train_data_path, "valid": data.valid_data_path, "test": data.test_data_path}
        paths = [expand_paths(patterns, f"--{split}-data-path") for split, patterns in named.items()]
        parts = [reader.read(files) for files in paths]

    splits: list[list[Row]] = []
    notices = [f"conversations go through {template_name}", *tokenizer.notices, *reader.notices()]
    for name, records in zip(SPLIT_NAMES, parts, strict=True):
        examples = [example for _, group in records for example in group]
        seed = 0 if splits else config.training.seed  # held-out rows are the same for every seed
        splits.append(pack(examples, length, seed) if data.packing else [[example] for example in examples])
        if examples:
            tokens, answers = sum(len(e.ids) - 1 for e in examples), sum(int(e.learned.sum()) for e in examples)
            notices.append(
                f"{name} data: {len(examples):,} examples, {answers:,} answer tokens of {tokens:,}, "
                f"in {len(splits[-1]):,} rows that are {tokens / length / len(splits[-1]):.0%} full"
            )
    if not splits[0]:
        raise UserError("; ".join(["no example is left to train on", *reader.notices()]))
    return Prepared(tokenizer, splits, notices)


def _divide(records: Records, split: str) -> list[Records]:
    """By content, so that copies of a record fall on one side, whatever the seed and the order of the files."""
    shares = [*map(float, split.split(",")), 0.0, 0.0][:3]
    keys = sorted({key for key, _ in records})
    valid, test = (max(1, round(len(keys) * share / sum(shares))) if share else 0 for share in shares[1:])
    if keys and valid + test >= len(keys):
        raise UserError(f"--split {split} leaves none of {len(keys)} distinct records for training: use --split 1")
    sides = dict.fromkeys(keys[:valid], 1) | dict.fromkeys(keys[valid : valid + test], 2)
    return [[record for record in records if sides.get(record[0], 0) == side] for side in range(3)]


class _Reader:
    def __init__(self, config: RunConfig, template: ChatTemplate) -> None:
        self._data, self._length, self._template = config.data, config.model.seq_length, template
        self._faults: list[Fault] = []
        self._truncated = self._dropped = 0
        self._unused = UnusedFields()

    def read(self, paths: Sequence[str]) -> Records:
        records: Records = []
        hidden = None if os.environ.get("RANK", "0") == "0" else True
        for path in paths:
            seen = False
            for record in tqdm(read_json_records(path), path, unit=" records", leave=False, disable=hidden):
                seen, outcome = True, record if isinstance(record, Fault) else self._encode(record)
                if not isinstance(outcome, Fault):
                    records += [outcome] if outcome[1] else []
                elif self._data.skip_bad_records:
                    self._faults.append(outcome)
                else:
                    raise UserError(f"{outcome}. --skip-bad-records goes on past such records")
            if not seen:
                raise UserError(f"{path} holds no records")
        return records

    def _encode(self, record: JsonRecord) -> tuple[bytes, list[Example]] | Fault:
        try:
            conversation = conversation_of(record.fields)
            examples, unmade, unwritten = self._template.encode(conversation, self._length)
        except BadRecord as error:
            return record.fault(str(error))
        self._unused.add(record, conversation, unwritten)
        self._dropped += unmade
        fitted = (self._fit(example, record) for example in examples)
        kept = [SourcedExample(*example) for example in fitted if example is not None]
        for example in kept:
            example.path, example.line = record.path, record.line
        return hashlib.sha256(repr(conversation).encode()).digest(), list[Example](kept)

    def _fit(self, example: Example, record: JsonRecord) -> Example | None:
        if len(example.ids) - 1 <= self._length:
            return example
        if self._data.long_examples == "refuse":
            raise UserError(
                str(
                    record.fault(
                        f"it takes {len(example.ids) - 1:,} tokens or more, and --seq-length is {self._length}"
                    )
                )
            )
        answers = np.flatnonzero(example.learned[: self._length + 1])
        if self._data.long_examples == "drop" or not len(answers):
            self._dropped += 1
            return None
        self._truncated += 1
        return Example(*(values[: answers[-1] + 1].copy() for values in example))

    def notices(self) -> list[str]:
        notices = [f"skipped {fault}" for fault in self._faults[:_FAULTS_SHOWN]] + cut_off_notices(self._faults)
        notices += [f"bad records skipped: {len(self._faults):,}"] if self._faults else []
        if self._truncated or self._dropped:
            counts = f"{self._truncated:,} truncated, {self._dropped:,} dropped"
            notices.append(f"examples longer than --seq-length {self._length}: {counts}")
        return notices + self._unused.notices()


class UnusedFields:
    """The fields of records that reach no token, so that each is named once."""

    def __init__(self) -> None:
        self._records: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._more = self._saw_mask = False

    def add(self, record: JsonRecord, conversation: Conversation, unwritten: Iterable[str]) -> None:
        """`unwritten` are the fields that the template was given and made no use of."""
        self._saw_mask |= conversation.has_mask
        for name in sorted({*conversation.ignored, *unwritten}):
            if name in self._first or len(self._first) < _MOST_NAMED:
                self._first.setdefault(name, f"{record.path}:{record.line}")
                self._records[name] += 1
            else:
                self._more = True

    def notices(self) -> list[str]:
        named = [
            f"{name} in {count:,} record{'s' * (count > 1)} (first at {self._first[name]})"
            for name, count in self._records.items()
        ]
        listed = "; ".join(named) + "; and more" * self._more
        notices = [f"these fields have no effect, as neither the loss nor the chat template uses them: {listed}"]
        return notices * bool(named) + [MASK_READING] * self._saw_mask
