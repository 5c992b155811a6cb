"""Write every projected table of the README and the docs. With --submit, first run the paper's rows under SLURM."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.footprint.pages import filled
from benchmarks.paper_tables import headline, largest, nemo, submission
from benchmarks.paper_tables.figures import projected
from benchmarks.paper_tables.rows import GPUS, Setting, rows, settings
from benchmarks.paper_tables.tables import Results, blocks
from benchmarks.runs import ROOT
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.command import planner_for
from megatron.fp8lm.planning.job import Job
from megatron.fp8lm.planning.text import describe

PAGE, README, PICTURE = ROOT / "docs" / "paper-tables.md", ROOT / "README.md", ROOT / "docs" / "largest-model.png"
PLANNING = ROOT / "docs" / "planning.md"
KEPT = ROOT / "benchmarks" / "results" / "paper_tables.json"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.paper_tables", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--submit", action="store_true", help="queue each row that has no result yet, and wait")
    add("--sbatch", default="", metavar="OPTIONS", help="for sbatch, as in --sbatch='--partition gpu'")
    add("--models", nargs="+", choices=GPUS, default=list(GPUS), help="submit these models' rows only")
    add("--shrink", action="store_true", help="tiny models on two ranks; the page goes to --runs, and the docs stay")
    add("--runs", type=Path, default=ROOT / "runs" / "paper-tables", help="for metrics and logs; all nodes must see it")
    add("--keep-projections", action="store_true", help="fill in measurements alone, which takes seconds")
    return parser


def _project(shrunk: bool) -> dict[str, object]:
    configs = {setting.name: Job.of(setting.flags, setting.gpus).config() for setting in settings(shrunk)}
    planner = planner_for(next(iter(configs.values())), Cluster())
    figures = {name: projected(planner.plan(config)) for name, config in configs.items()}
    rounded = {name: {key: float(f"{value:.6g}") for key, value in each.items()} for name, each in figures.items()}
    if shrunk:
        return {"rows": rounded}
    return {
        "rows": rounded,
        "example": describe(planner.plan(configs[Setting("175B", 1, "O4").name])),
        "operating_points": headline.operating_points(planner),
        "nemo": nemo.project(),
        "largest": largest.largest_models(planner),
        "long_context": largest.long_context(planner),
    }


def projected_blocks(kept: Mapping[str, Any]) -> dict[str, str]:
    """The blocks that no measurement changes."""
    return headline.blocks(kept["operating_points"]) | {
        "example": f"```\n{kept['example']}\n```",
        "against nemo": nemo.as_table(kept["nemo"]),
        "largest": largest.as_table(kept["largest"]),
        "long context": kept["long_context"],
    }


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    every, folder, failed = settings(options.shrink), options.runs.resolve(), []
    if not options.submit and (options.sbatch or options.models != list(GPUS)):
        raise UserError("--sbatch and --models need --submit")
    if options.shrink and options.keep_projections:
        raise UserError("--keep-projections is for the full-size rows: remove it or --shrink")
    if options.submit:
        chosen = [setting for setting in every if setting.model in options.models]
        failed = submission.submit(chosen, folder, shlex.split(options.sbatch))
    measured = {setting: figures for setting in every if (figures := submission.result(setting, folder))}

    kept = json.loads(KEPT.read_text() if options.keep_projections else json.dumps(_project(options.shrink)))
    texts = blocks(Results(rows(options.shrink), {setting: kept["rows"][setting.name] for setting in every}, measured))
    where = " and ".join(submission.devices(list(measured), folder)) or "a device that the logs do not name"
    texts["runs"] = f"{len(measured)} of the {len(every)} jobs have run" + f", on {where}" * bool(measured) + "."
    if options.shrink:
        folder.mkdir(parents=True, exist_ok=True)
        page = folder / "shrunk.md"
        page.write_text("".join(f"## {name}\n\n{text}\n\n" for name, text in texts.items()), encoding="utf-8")
    else:
        texts |= projected_blocks(kept)
        KEPT.write_text(json.dumps(kept, indent=1) + "\n")
        for page in (README, PLANNING, PAGE):
            page.write_text(filled(page.read_text(encoding="utf-8"), texts), encoding="utf-8")
        if not options.keep_projections:
            largest.draw(kept["largest"], PICTURE)
    print(f"wrote {page}. {texts['runs']}")
    problems = [f"{setting.name} did not finish: see {folder / setting.name}.log" for setting in failed]
    problems += [f"{name}: a difference has no note" for name, text in texts.items() if "UNEXPLAINED" in text]
    print("".join(f"{problem}\n" for problem in problems), end="", file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
