"""The command line of `fp8lm plan`. Mistakes are answered before the slow imports."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from fp8 import gpus
from megatron.fp8lm.config import RunConfig
from megatron.fp8lm.config.values import Integer, Real
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning.assumptions import Assumptions, parse_constant
from megatron.fp8lm.planning.cluster import NETWORKS, Cluster
from megatron.fp8lm.planning.job import MOST_GPUS, Job, reference
from megatron.fp8lm.planning.measured import read_report
from megatron.fp8lm.planning.plan import Plan
from megatron.fp8lm.planning.text import describe, describe_layouts

if TYPE_CHECKING:
    from megatron.fp8lm.planning.planner import Planner

_ABOUT_GPUS = ("gpu", "gpus_per_node", "network", "assume", "measured", "search", "largest")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _explaining(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse drops the message of a ValueError."""

    def checked(word: str) -> Any:
        try:
            return convert(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _network(word: str) -> float:
    with contextlib.suppress(ValueError):
        if (rate := NETWORKS.get(word.lower()) or Real(1e6)(word)) >= 0.001:
            return rate
    raise ValueError(f"give Gbit/s for each GPU, from 0.001 to a million, or one of {', '.join(NETWORKS)}")


def _assumption(word: str) -> tuple[str, float]:
    name, _, value = word.partition("=")
    return name, parse_constant(name, value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="fp8lm plan",
        usage="%(prog)s FLAGS --gpus N [OPTIONS]",
        description="Project a job's memory, traffic, checkpoint size and step time. FLAGS are `fp8lm pretrain`'s; "
        "with --distributed-backend gloo the plan is for CPUs, and has no step time.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    defaults = ", ".join(name if value is None else f"{name}={value:g}" for name, value in vars(Assumptions()).items())
    add("--gpus", type=_explaining(Integer(1, MOST_GPUS)), metavar="N", help="(as many as one copy of the model takes)")
    add("--gpu", type=_explaining(gpus.named), metavar="NAME", help=f"{', '.join(g.key for g in gpus.GPUS)} (h100)")
    add("--gpus-per-node", type=_explaining(Integer(1, 1024)), metavar="N", help="(8; 72 for gb200)")
    networks = f"{', '.join(NETWORKS)}, or Gbit/s for each GPU (ib-ndr)"
    add("--network", type=_explaining(_network), metavar="NAME", help=networks)
    add("--assume", type=_explaining(_assumption), nargs="+", action="extend", metavar="NAME=X", help=f"({defaults})")
    add("--measured", type=Path, metavar="REPORT", help="take the GPU and its rates from gpu-check's JSON report")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--search", action="store_true", help="find the fastest layouts and micro-batches that fit")
    goal.add_argument("--largest", action="store_true", help="find the largest model of this family that fits")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _cluster(options: argparse.Namespace, config: RunConfig) -> Cluster | None:
    if config.parallel.distributed_backend == "gloo":
        if named := [f"--{key.replace('_', '-')}" for key in _ABOUT_GPUS if getattr(options, key)]:
            raise UserError(f"--distributed-backend gloo trains on CPUs: remove it, or {' and '.join(named)}")
        return None
    gpu, measured = (
        read_report(options.measured, options.gpu) if options.measured else (options.gpu or Cluster().gpu, {})
    )
    given = dict(options.assume or ())
    return Cluster(
        gpu,
        options.gpus_per_node or max(Cluster.gpus_per_node, gpu.nvlink_peers),
        options.network or Cluster.network_gbit_per_s,
        Assumptions(**measured | given),
        given=tuple(given),
        measured=tuple(name for name in measured if name not in given),
    )


def planner_for(config: RunConfig, cluster: Cluster | None) -> Planner:
    """Reads the tokenizer, for its size, and imports megatron-core."""
    from megatron.fp8lm.mcore_compat import import_core
    from megatron.fp8lm.tokenizer import build_tokenizer

    vocab_size = build_tokenizer(config.tokenizer).vocab_size
    import_core()
    from megatron.fp8lm.planning.planner import Planner

    return Planner(vocab_size, cluster)


def _with_advice(plan: Plan, planner: Planner) -> Plan:
    notices = [f"note: {notice}" for notice in plan.notices]
    if (warning := planner.warning(plan.config)) is not None:
        notices.append(f"warning: {warning}")
    return replace(plan, notices=tuple(notices))


def _nothing_fits(what: str, job: Job, cluster: Cluster) -> UserError:
    return UserError(
        f"no {what} fits on {job.gpus:,} {cluster.gpu.name} and divides the "
        "global batch among them: try more GPUs, a higher --opt-level, a shorter sequence or another batch size"
    )


def _answer(options: argparse.Namespace, job: Job, planner: Planner) -> tuple[dict[str, Any], str]:
    """As JSON and as text."""
    from megatron.fp8lm.planning.micro_batch import planned
    from megatron.fp8lm.planning.search import best_layouts, largest_model

    if not (options.search or options.largest):
        plan = _with_advice(planner.plan(planned(job.config(), planner)), planner)
        return plan.to_json(), describe(plan)
    assert planner.cluster is not None
    found = best_layouts(job, planner) if options.search else list(filter(None, [largest_model(job, planner)]))
    if not found:
        raise _nothing_fits("layout" if options.search else "model of this family", job, planner.cluster)
    plan, flags = _with_advice(found[0].plan, planner), found[0].flags
    values, advice = plan.to_json() | {"flags": flags.split()}, f"Add these flags: {flags}\n\n" * bool(flags)
    if options.largest:
        return values, f"The largest model that fits has {plan.parameters:,} parameters.\n{advice}{describe(plan)}"
    keys = ("layout", "peak_memory_bytes", "step_ms", "tokens_per_s", "tokens_per_s_range")
    values["layouts"] = [{"flags": f.flags.split()} | {key: f.plan.to_json()[key] for key in keys} for f in found]
    table = describe_layouts([each.plan for each in found])
    return values, f"The fastest layouts that fit:\n{table}\n{advice}{describe(plan)}"


def main(argv: Sequence[str]) -> None:
    options, flags = _parser().parse_known_args(argv)
    job = Job.of(flags, options.gpus)
    config = reference(job) if options.search or options.largest else job.config()
    cluster = _cluster(options, config)
    if config.precision.transformer_impl == "transformer_engine":
        raise UserError("Transformer Engine's layers cannot be traced without a GPU: remove --transformer-impl")
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
        values, text = _answer(options, job, planner_for(config, cluster))
    print(json.dumps(values, indent=1) if options.json else text)
