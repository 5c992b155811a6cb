"""A feature of Megatron's, and the flags that belong to it."""

from __future__ import annotations

from dataclasses import dataclass

from megatron.fp8lm.config.flags.definition import Flag, listed


@dataclass(frozen=True)
class Feature:
    """`switches` turn it on, and `options` have an effect only then. Both are in the notation of `listed`.

    A switch may also be one value of a flag that exists here, written `--optimizer:muon`.
    """

    effect: str  # completes "it would have ..."
    switches: str
    options: str = ""
    instead: str = ""

    @property
    def switch_flags(self) -> tuple[Flag, ...]:
        return listed(" ".join(word for word in self.switches.split() if ":" not in word))

    @property
    def switch_values(self) -> list[tuple[str, str]]:
        """Each as (the flag's name, its value)."""
        return [(word.partition(":")[0], word.partition(":")[2]) for word in self.switches.split() if ":" in word]

    @property
    def first_switch(self) -> str:
        """As a user would write it, for messages."""
        return self.switches.split()[0].partition("=")[0].replace(":", " ")

    @property
    def option_flags(self) -> tuple[Flag, ...]:
        return listed(self.options)
