"""The flags of `fp8lm compare`: those of pretraining, resolved once for the baseline and once for each level."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fp8.recipe import LEVELS
from megatron.fp8lm.config import CheckpointConfig, RunConfig, parse
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.experts import TRANSFER_KEYS
from megatron.fp8lm.config.flags import DIRECTORY, GROUPS, RENAMED, SIZE, Command, Flag
from megatron.fp8lm.config.flags.precision import FP4, PRECISION
from megatron.fp8lm.config.values import Integer, Text
from megatron.fp8lm.errors import UserError

BASELINE = "O0"
PAGE, FIGURES = "report.html", "summary.json"
MOST_LEVELS, MOST_SEEDS = 23, 100  # with the baseline, the most runs that a report can tell apart
_SPEED = "O4 --optimize-for speed"
_OWN = (
    Flag(
        "--levels",
        Text("LEVEL"),
        'O1 to O4, speed, or a level with flags of its own: "NAME=O4 --fp4-format e2m1" (the flags\' level, or O4)',
        count="many",
    ),
    Flag("--seeds", Integer(1, MOST_SEEDS), "runs of each level, from --seed on; one gives no interval (3)"),
    Flag("--steps", SIZE, "end each run after so many, under the schedule of the whole run (all that are left)"),
    Flag("--output", DIRECTORY, "for the runs and the report; the same command goes on from there (comparison)"),
    Flag("--keep-checkpoints", None, "keep each run's last checkpoint (only while the run is unfinished)"),
)
COMPARE = Command(
    "compare",
    "Train the same steps at O0 and at other levels, and print the loss gap, memory, traffic and speed.\n"
    "It takes the flags of pretraining. The baseline leaves out those for precision, and --load is only read.",
    (("comparison", _OWN), *GROUPS),
    trains=True,
)
_OF_THE_DTYPE = {
    "bf16",
    "fp16",
    "loss_scale",
    "initial_loss_scale",
    "min_loss_scale",
    "loss_scale_window",
    "hysteresis",
}
_OF_THE_RECIPE = {*(flag.key for flag in (*PRECISION, *FP4)), "msamp", *TRANSFER_KEYS} - _OF_THE_DTYPE
# Where a production run writes. A comparison must not add to that.
_OUTPUTS = ("save", "metrics_file", "tensorboard_dir", "wandb_project")
_SAVING = ("keep_last_checkpoints", "save_retain_interval", "no_save_optim", "no_save_rng")


@dataclass(frozen=True)
class Comparison:
    levels: Mapping[str, RunConfig]  # by name, the baseline first
    output: Path
    seeds: int = 1
    steps: int | None = None  # None trains to the end
    keep_checkpoints: bool = False
    given: Collection[str] = ()  # the keys of the user's flags; other intervals follow the length of the runs
    may_start_afresh: bool = False  # --load is the script's own --save, so it may hold no checkpoint yet
    notices: tuple[str, ...] = ()
    legend: tuple[str, ...] = ()  # what the levels' names stand for

    @property
    def baseline(self) -> RunConfig:
        return next(iter(self.levels.values()))

    @property
    def stopping(self) -> CheckpointConfig:
        """The conditions hold for the comparison as a whole, and a signal always saves the run that is under way."""
        return replace(self.baseline.checkpoint, exit_signal_handler=True)


def folder_name(level: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", level.replace(" --", " ")).strip("._")


def _without(argv: Sequence[str], keys: Collection[str]) -> list[str]:
    """`argv` without the flags of these keys, and their values."""
    flags, kept, keeps = COMPARE.flags, [], True
    for word in argv:
        if word.startswith("--"):
            name = word.partition("=")[0]
            flag = flags.get(RENAMED.get(name, name))
            keeps = flag is None or flag.key not in keys
        kept += [word] * keeps
    return kept


def _read_level(text: str) -> tuple[str, list[str]]:
    """A level's name, and the flags that it adds."""
    match = re.fullmatch(rf"(?:([^=]+)=)?({'|'.join(LEVELS)}|speed)(\s+--.*)?", text.strip(), re.DOTALL)
    if match is None:
        raise UserError(
            f"--levels {shlex.quote(text)}: give {', '.join(LEVELS)} or speed, each as a word of its own, or quote one "
            'with its flags, as in "fp4=O4 --fp4-format e2m1"'
        )
    name, level, more = match.groups("")
    try:
        words = shlex.split(f"--opt-level {_SPEED if level == 'speed' else level}{more}")
    except ValueError as error:
        raise UserError(f"--levels {shlex.quote(text)}: {str(error).lower()}") from None
    name = " ".join((name or text).split())
    if not 0 < len(folder_name(name).encode()) <= 200 or folder_name(name) in (PAGE, FIGURES):
        raise UserError(f"--levels {shlex.quote(text)} needs a short name for its folder: write NAME= before the level")
    return name, words


def _level_flags(args: Arguments) -> dict[str, list[str]]:
    own = args.get("opt_level", "O3" if args["msamp"] else "O4")
    if not args["levels"] and own == BASELINE:
        has_more = (args.given.keys() & _OF_THE_RECIPE) - {"opt_level"}
        return {f"{BASELINE} with these flags": []} if has_more else {"O4": ["--opt-level", "O4"]}
    texts = args["levels"] or [own]
    if len(texts) > MOST_LEVELS:
        raise UserError(f"--levels names {len(texts)} levels, and one report holds {MOST_LEVELS}")
    levels: dict[str, list[str]] = {}
    for name, words in map(_read_level, texts):
        if folder_name(name) in map(folder_name, (BASELINE, *levels)):
            raise UserError(f"--levels names {name} twice ({BASELINE} is always trained): write NAME= before the level")
        levels[name] = words
    return levels


def _check_paired(name: str, config: RunConfig, baseline: RunConfig) -> None:
    def shared(run: RunConfig) -> dict[str, object]:
        training = run.training
        return {
            "model": replace(run.model, attention_backend="auto", layer_fusion=True),
            "data": (run.data, run.tokenizer, training.iterations_to_skip),
            "seed": training.seed,
            "batch size or length": (training.batches, training.train_iters),
            "validation": (training.eval_iters, training.eval_interval),
            "logging": run.logging,
            "checkpoint or stopping": (run.checkpoint, training.dry_run),
        }

    if differing := [part for part, value in shared(config).items() if value != shared(baseline)[part]]:
        raise UserError(f"--levels: {name} changes the {differing[0]}, which all runs must share with {BASELINE}")


def parse_comparison(argv: Sequence[str], world_size: int = 1) -> Comparison:
    args = Arguments(argv, COMPARE)
    args.raise_errors()
    level_flags, output = _level_flags(args), Path(args.get("output", "comparison"))
    unused = [key for key in (*_OUTPUTS, *_SAVING) if key in args.given]
    in_place = bool(args["save"] and args["load"]) and Path(args["save"]).resolve() == Path(args["load"]).resolve()
    # --save stays for the parser, whose rules for the other flags depend on it.
    common = _without(argv, {*(flag.key for flag in _OWN), *unused} - {"save"})
    common += [] if args["save"] else ["--save", str(output)]

    for key in ("load", "save"):
        if args[key] and output.resolve().is_relative_to(Path(args[key]).resolve()):
            raise UserError(
                f"--output {output} lies in {args.show(key)}, which a comparison leaves alone: name another"
            )

    plain = _without(common, _OF_THE_RECIPE)
    try:
        levels = {BASELINE: parse(plain, world_size)}
    except UserError as error:
        raise UserError(f"for the baseline, {BASELINE}: {error}") from None
    for name, words in level_flags.items():
        try:
            levels[name] = parse([*(plain if words[1:2] == [BASELINE] else common), *words], world_size)
        except UserError as error:
            raise UserError(f"for {name}: {error}") from None
        _check_paired(name, levels[name], levels[BASELINE])
    notices = []
    if unused:
        shown = ", ".join(map(args.show, unused))
        notices.append(f"These flags have no effect here, as the runs write to {output} alone: {shown}.")
    recipe = [args.show(key) for key in args.given if key in _OF_THE_RECIPE - {"opt_level"}]
    if recipe and all(level_flags.values()):
        notices.append(f"These flags apply to the levels above {BASELINE}: {', '.join(recipe)}.")
    return Comparison(
        levels,
        output,
        seeds=args.get("seeds", 3),
        steps=args["steps"],
        keep_checkpoints=bool(args["keep_checkpoints"]),
        given=frozenset(args.given),
        may_start_afresh=in_place,
        notices=tuple(notices),
        legend=tuple(
            f"{name} is {shlex.join(words[1:])}."
            for name, words in level_flags.items()
            if words[2:] and "--" not in name
        ),
    )
