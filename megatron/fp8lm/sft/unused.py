"""What the records hold that reaches no token, so that each such field is named once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from megatron.fp8lm.data.records import JsonRecord
from megatron.fp8lm.sft.conversations import MASK_READING, Conversation

_MOST_NAMED = 30


class UnusedFields:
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
