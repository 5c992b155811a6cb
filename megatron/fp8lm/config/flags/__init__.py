"""Every flag that `fp8lm pretrain` accepts, one module for each subject.

Defaults live in the schema, and rules between flags in the resolvers.
"""

from __future__ import annotations

import textwrap
from types import MappingProxyType

from megatron.fp8lm.config.flags import (
    checkpoint,
    data,
    experts,
    hints,
    logging,
    model,
    older,
    optimizer,
    parallel,
    precision,
    training,
)
from megatron.fp8lm.config.flags.definition import (
    AMOUNT,
    COUNT,
    DIRECTORY,
    FRACTION,
    NAME,
    PATH,
    POSITIVE,
    PREFIXES,
    SIZE,
    Command,
    Flag,
)
from megatron.fp8lm.config.flags.older import RENAMED

__all__ = [
    "AMOUNT",
    "COUNT",
    "DIRECTORY",
    "FLAGS",
    "FRACTION",
    "GROUPS",
    "HINTS",
    "NAME",
    "PATH",
    "POSITIVE",
    "PREFIXES",
    "PRETRAIN",
    "RENAMED",
    "SIZE",
    "Command",
    "Flag",
    "help_text",
]

_IMPLEMENTED = (
    ("run", training.RUN),
    ("model", model.MODEL),
    ("experts", experts.EXPERTS),
    ("precision", precision.PRECISION),
    ("FP4", precision.FP4),
    ("parallelism", parallel.PARALLEL),
    ("training", training.TRAINING),
    ("optimizer", optimizer.OPTIMIZER),
    ("Muon", optimizer.MUON),
    ("data", data.DATA),
    ("checkpoints and stopping", checkpoint.CHECKPOINT),
    ("logging", logging.LOGGING),
    ("older spellings", older.OLDER),
)
_IMPLEMENTED_NAMES = frozenset(flag.name for _, group in _IMPLEMENTED for flag in group).union(RENAMED)
HINTS = tuple(flag for flag in hints.HINTS if flag.name not in _IMPLEMENTED_NAMES)
_WITHOUT_EFFECT = "accepted, with no effect here"
GROUPS = (*_IMPLEMENTED, (_WITHOUT_EFFECT, HINTS))
FLAGS = MappingProxyType({flag.name: flag for _, group in GROUPS for flag in group})
PRETRAIN = Command(
    "pretrain", "Flags keep Megatron's names and meanings. Defaults are in brackets.", GROUPS, trains=True
)


def help_text(command: Command = PRETRAIN) -> str:
    lines = [f"usage: fp8lm {command.name} FLAGS", "", command.description]
    for title, group in command.groups:
        lines += ["", f"{title}:"]
        if title == _WITHOUT_EFFECT:
            names = " ".join(flag.name for flag in group)
            lines += textwrap.wrap(names, 120, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            continue
        for flag in group:
            values = [flag.kind.metavar] if flag.kind else []
            values = [*values, "..."] if flag.count == "many" else values * flag.count
            usage = " ".join([flag.name, *values])
            if len(usage) > 44 and flag.help:
                lines += [f"  {usage}", textwrap.indent(flag.help, " " * 48)]
            else:
                lines.append(f"  {usage:<46}{flag.help}".rstrip())
    return "\n".join(lines)
