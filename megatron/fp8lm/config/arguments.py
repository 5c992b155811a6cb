"""A command line read into values, with every mistake in it.

argparse stops at the first mistake, and on a cluster each retry costs a wait in the queue, so the words are split here.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from megatron.fp8lm.config.flags import PRETRAIN, RENAMED, Command, Flag
from megatron.fp8lm.config.flags.hints import IDLE_VALUES
from megatron.fp8lm.config.megatron_only import BY_VALUE, MEGATRON_ONLY
from megatron.fp8lm.config.megatron_only.feature import Feature
from megatron.fp8lm.config.presets import defaults_for, undisplaced
from megatron.fp8lm.config.refusals import explain_unknown, refusal
from megatron.fp8lm.errors import UserError


class Arguments:
    """Values by key (`--num-layers` is "num_layers"): the last one given, else one taken from elsewhere, else None."""

    def __init__(self, argv: Sequence[str], command: Command = PRETRAIN) -> None:
        self._command, self._flags = command, command.flags
        self.errors: list[str] = []
        self.notices: list[str] = []
        self.without_effect: list[str] = []
        self.given: dict[str, Any] = {}
        self.unreadable: set[str] = set()  # keys whose mistake is already reported
        self._written: dict[str, str] = {}
        self._unimplemented: dict[str, tuple[Any, str]] = {}  # by name: the value, and the flag as written
        for name, words in self._split(argv):
            self._read(name, words)
        self._taken: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        if "preset" in self.given:
            self.take(defaults_for(self.given["preset"], self.given), f"from --preset {self['preset']}")

    def take(self, values: Mapping[str, Any], origin: str = "the default") -> None:
        """Values for flags that were not given. They replace any that were taken before."""
        values = undisplaced(values, self.given)
        self._taken.update(values)
        self._origins.update(dict.fromkeys(values, origin))

    def substitute(self, key: str, values: Mapping[str, Any]) -> None:
        """Let the flag of `key` stand for these values, in place of any that were given."""
        self.given.update(values)
        self._written.update(dict.fromkeys(values, self._written[key]))

    def drop(self, key: str, reason: str) -> None:
        """List a given flag as having no effect, and forget its value."""
        self.without_effect.append(f"{self.show(key)} ({reason})")
        del self.given[key]

    def origin(self, key: str) -> str | None:
        """Where a value for `key` was taken from, even if a given one overrides it."""
        return self._origins.get(key)

    def raise_errors(self) -> None:
        """One UserError that lists every mistake, if there is any."""
        if errors := list(dict.fromkeys(self.errors)):
            raise UserError(
                errors[0] if len(errors) == 1 else "\n  ".join([f"{len(errors)} mistakes in the flags", *errors])
            )

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, self._taken.get(key))

    def get(self, key: str, default: Any) -> Any:
        return default if self[key] is None else self[key]

    def values_for(self, config: type, **resolved: Any) -> dict[str, Any]:
        """The values that bear the names of a dataclass's fields, with `resolved` ones in their place."""
        return {field.name: self[field.name] for field in fields(config) if self[field.name] is not None} | resolved

    def show(self, key: str, default: object = None) -> str:
        """A flag for a message: as the user wrote it, or with where its value came from."""
        if key in self._written:
            return self._written[key]
        name = "--" + key.replace("_", "-")
        if key in self._taken:
            value = "" if self[key] is True else f" {self[key]}"
            return f"{name}{value} ({self._origins[key]})"
        return name if default is None else f"{name} {default} (the default)"

    def require(self, *keys: str) -> bool:
        """Whether all of these have values. Those that lack one are reported."""
        missing = [key for key in keys if self[key] is None]
        if "preset" not in self.unreadable:
            self.errors += [f"{self.show(key)} is required" for key in missing if key not in self.unreadable]
        return not missing

    def readable(self, *keys: str) -> bool:
        """Whether rules about these keys can be checked without repeating a mistake that is already reported."""
        return self.unreadable.isdisjoint(keys)

    def refuse_without(self, met: object, needed: str, *keys: str) -> None:
        """Refuse the given flags among `keys` unless their condition is met, or they only repeat an idle default."""
        for key in () if met else filter(self.given.__contains__, keys):
            if self.is_idle(key):
                self.without_effect.append(f"{self.show(key)} (the default)")
            else:
                self.errors.append(f"{self.show(key)} needs {needed}")

    def is_idle(self, key: str) -> bool:
        """Whether a flag that needs another is given with Megatron's default."""
        return key in IDLE_VALUES and self.given.get(key) == IDLE_VALUES[key]

    def ignore_without(self, met: object, reason: str, *keys: str) -> None:
        """The same for flags that cannot change results, which are listed instead."""
        if not met:
            self.without_effect += [f"{self.show(key)} ({reason})" for key in keys if key in self.given]

    def at_most_one(self, *keys: str) -> None:
        present = [self.show(key) for key in keys if self[key] is not None and self[key] is not False]
        if len(present) > 1:
            self.errors.append(f"{' and '.join(present)} exclude each other: keep one")

    def judge_unimplemented(self) -> None:
        """Refuse the flags that turn on or tune a feature which only Megatron has, and list those that leave it off."""
        for name, (value, written) in self._unimplemented.items():
            flag, feature = MEGATRON_ONLY[name]
            if flag in feature.switch_flags:
                if flag.is_off(value):
                    self.without_effect.append(written)
                else:
                    self.errors.append(refusal(written, feature))
            elif (switch := self._implemented_switch(feature)) is not None:
                self.errors.append(refusal(written, feature, option_of=switch))
            else:  # a switch that is not implemented is refused itself
                self.without_effect.append(f"{written} (no {feature.first_switch})")

    def _implemented_switch(self, feature: Feature) -> str | None:
        """The flag, if any, by which this run has turned on a feature that fp8-lm has in part."""
        keys = [flag.key for flag in feature.switch_flags if not flag.is_off(self[flag.key])]
        for name, value in feature.switch_values:
            key = Flag(name, None).key
            keys += [key] if self[key] == value else []
        return self.show(keys[0]) if keys else None

    def _split(self, argv: Sequence[str]) -> list[tuple[str, list[str]]]:
        groups: list[tuple[str, list[str]]] = []
        for word in argv:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                groups.append((name, [value] if equals else []))
            elif groups:
                groups[-1][1].append(word)
            else:
                self.errors.append(f"{word!r} follows no flag")
        return groups

    def _read(self, name: str, words: list[str]) -> None:
        flag = self._flags.get(RENAMED.get(name, name))
        written = shlex.join([name, *words])
        if flag is None and self._command.trains and name in MEGATRON_ONLY:
            try:
                self._unimplemented[name] = _value(MEGATRON_ONLY[name][0], words), written
            except ValueError as error:
                self.errors.append(f"{written}: {error}")
            return
        if flag is None:
            message, meant = explain_unknown(name, self._command)
            self.errors.append(message)
            if meant is not None:
                self.unreadable.add(self._flags[meant].key)
            return
        try:
            self.given[flag.key] = _value(flag, words)
            self._written[flag.key] = written
        except ValueError as error:
            feature = BY_VALUE.get((flag.name, " ".join(words)))
            self.errors.append(f"{written}: {error}" if feature is None else refusal(written, feature))
            self.unreadable.add(flag.key)


def _value(flag: Flag, words: list[str]) -> Any:
    if flag.kind is None:
        if words:
            raise ValueError("this flag takes no value")
        return flag.sets[1] if flag.sets else True
    if not words:
        raise ValueError("a value is missing")
    if flag.count != "many" and len(words) != flag.count:
        raise ValueError(f"this flag takes {'one value' if flag.count == 1 else f'{flag.count} values'}")
    values = tuple(flag.kind(word) for word in words)
    return values[0] if flag.count == 1 else values
