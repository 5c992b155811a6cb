"""Checked access to Transformers' config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megatron.fp8lm.errors import UserError


class Settings:
    """A config.json, whose mistakes and unsupported values are refused by name."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin = values, origin

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**53 or value % 1:
            raise UserError(f"{self.origin}: {key} must be a whole number above zero, not {value!r}")
        return int(value)

    def real(self, key: str, default: float | None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 2**53:
            raise UserError(f"{self.origin}: {key} must be a number, not {value!r}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.real(key, default)):
            raise UserError(f"{self.origin}: {key} must be above zero")
        return value

    def only(self, key: str, default: Any, *supported: Any) -> Any:
        value = self.get(key, default)
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise UserError(f"{self.origin} is not supported: its {key} is {value!r}, and fp8-lm has only {choices}")
        return value

    def part(self, key: str) -> Settings:
        """The object under `key`, which may be absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise UserError(f"{self.origin}: {key} must be an object, not {values!r}")
        return Settings(values, self.origin)
