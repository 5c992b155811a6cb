"""What to say about a flag that is not implemented: what it would have done, its equivalent, or its likely spelling."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from megatron.fp8lm.config.flags import FLAGS, GROUPS, PRETRAIN, Command
from megatron.fp8lm.config.megatron_only import MEGATRON_ONLY, OF_THE_MODEL
from megatron.fp8lm.config.megatron_only.feature import Feature

# Flags of DeepSpeed's fork and names that Megatron has dropped, as shell patterns. The first match counts.
_ADVICE = (
    ("--deepspeed-activation-checkpointing --partition-activations", "use --recompute-granularity full"),
    (
        "--deepspeed* --ds-* --zero-*",
        "it would have configured DeepSpeed; use --use-distributed-optimizer, which shards as ZeRO stage 1 does",
    ),
    ("--no-pipeline-parallel", "use --pipeline-model-parallel-size 1"),
    ("--batch-size", "use --micro-batch-size"),
    ("--lr-warmup-steps --warmup-steps", "use --lr-warmup-iters"),
    ("--lr-decay-steps", "use --lr-decay-iters"),
    ("--virtual-pipeline-model-parallel-size", "use --num-virtual-stages-per-pipeline-rank"),
    ("--warmup", "use --lr-warmup-fraction"),
    ("--model-parallel-size", "use --tensor-model-parallel-size"),
    ("--checkpoint-num-layers", "use --recompute-num-layers"),
)


def refusal(written: str, feature: Feature, *, option_of: str | None = None) -> str:
    """The error for a flag that turns `feature` on, or that is an `option_of` a flag that has."""
    if option_of is not None:
        return f"{written} is refused: it would have changed how {option_of} works, and that setting is fixed here"
    message = f"{written} is refused: it would have {feature.effect}"
    if feature in OF_THE_MODEL:
        return f"{message}. It defines the model, so weights trained with it do not suit a run without it"
    return f"{message}; {feature.instead}" if feature.instead else f"{message}, which fp8-lm does not support"


def explain_unknown(name: str, command: Command = PRETRAIN) -> tuple[str, str | None]:
    """The error for a flag that `command` does not take, and the flag that was probably meant, if any."""
    flags = command.flags
    if name in FLAGS:
        message = f"{name} does not apply to `fp8lm {command.name}`"
        if FLAGS[name] in dict(GROUPS)["model"]:
            return f"{message}, which takes the model as its files describe it", None
        return f"{message}: remove it", None
    if name in MEGATRON_ONLY:
        flag, feature = MEGATRON_ONLY[name]
        if flag in feature.switch_flags:
            return refusal(name, feature), None
        return f"{name} does not apply to `fp8lm {command.name}`", None
    if meant := _spelt_like(name, flags, 0.95):
        return f"{name} is unknown: did you mean {meant[0]}?", meant[0]
    for patterns, advice in _ADVICE:
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"{name} is refused: {advice}", None
    completions = [known for known in flags if known.startswith(name)]
    meant = completions if len(completions) == 1 else _spelt_like(name, flags, 0.7)
    if meant:
        return f"{name} is unknown: did you mean {meant[0]}?", meant[0]
    return f"{name} is unknown: `fp8lm {command.name} --help` lists the flags", None


def _spelt_like(name: str, flags: Iterable[str], cutoff: float) -> list[str]:
    """Flags of which `name` could be a misspelling, the closest first. One of another meaning is no suggestion."""
    dashed = name.replace("_", "-")
    words = dashed.strip("-").split("-")

    def means_the_same(flag: str) -> bool:
        known = flag.strip("-").split("-")
        if len({spelling[0] in ("no", "disable") for spelling in (words, known)}) > 1:
            return difflib.SequenceMatcher(None, words[0], known[0]).ratio() >= 0.7 or "".join(words) == "".join(known)
        each_word = all(difflib.get_close_matches(word, known, 1, 0.7) for word in words)
        return each_word or difflib.SequenceMatcher(None, "".join(words), "".join(known)).ratio() >= 0.9

    return [flag for flag in difflib.get_close_matches(dashed, list(flags), 5, cutoff) if means_the_same(flag)]
