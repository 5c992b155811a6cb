"""What runs when, and for how long at most. This module does not import PyTorch.

Stages run one after another, and the lanes of a stage side by side, each in a process of its own. Compiling is slow
and needs no GPU, so it shares a stage with the build and the tests; whatever is timed waits to have the GPU alone.
The figures that settle the most come first, so that a check which is cut short still has them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from types import MappingProxyType

ENGINE = "--transformer-impl transformer_engine"
FAST_ACCUMULATION = "tensorwise with fast accumulation"
GEMM_KINDS = ("bf16", "tensorwise", "tiles by squares", "tiles by tiles", "mxfp8")
MICRO_BATCH, LARGE_MICRO_BATCH = 2, 8  # of GPT-7B: its preset's, and what the memory that O4 saves has room for
COMPILED, SPEED = "compiled bf16", "O4 speed"
_HEADLINE = MappingProxyType({"O0": "", "O4": "--opt-level O4", SPEED: "--opt-level O4 --optimize-for speed"})


@dataclass(frozen=True)
class Job:
    """`function` is "module.name" in this package. It gets the bench and `arguments`, and returns plain values."""

    name: str
    seconds: float
    function: str
    arguments: tuple[object, ...] = ()
    needed: bool = False  # if it fails, no later stage is worth its time


@dataclass(frozen=True)
class Stage:
    """Time that earlier stages left over is added to `seconds`."""

    seconds: float
    lanes: tuple[tuple[Job, ...], ...]
    needed: bool = False  # if a job of it fails, nothing later can work

    @property
    def jobs(self) -> list[Job]:
        return [job for lane in self.lanes for job in lane]


def at_micro_batch(name: str, count: int) -> str:
    return name if count == MICRO_BATCH else f"{name} at micro-batch {count}"


def headline_recipes() -> dict[str, str]:
    """The flags of the runs that the targets need."""
    runs = {**_HEADLINE, "O4 mxfp8": "--opt-level O4 --fp8-recipe mxfp8"}
    return {
        at_micro_batch(name, count): f"{flags} --micro-batch-size {count}"
        for count in (MICRO_BATCH, LARGE_MICRO_BATCH)
        for name, flags in runs.items()
    }


def recipes() -> dict[str, str]:
    """The flags of each run of the trainer, with those that the targets need first."""
    levels = ("O4", "O2", "O3", "O1")
    runs = headline_recipes() | {level: f"--opt-level {level}" for level in levels[1:]}
    runs["Transformer Engine bf16"] = ENGINE
    runs["Transformer Engine delayed"] = f"{ENGINE} --fp8-format hybrid --fp8-amax-history-len 16"
    runs["O4 without the residual"] = "--opt-level O4 --no-master-residual"
    runs["O4 with Muon"] = "--opt-level O4 --optimizer muon --muon-extra-scale-factor 0.2"
    runs["O0 with FP8 GEMMs"] = "--fp8-format e4m3"
    for scaling in ("tensorwise", "delayed"):
        runs |= {f"{level} {scaling}": f"--opt-level {level} --fp8-recipe {scaling}" for level in levels}
    runs["O2 hybrid delayed"] = "--opt-level O2 --fp8-format hybrid --fp8-recipe delayed"
    runs["O4 with cached transposes"] = "--opt-level O4 --keep-fp8-transpose-cache"
    for scaling in ("tensorwise", "blockwise"):
        runs[f"Transformer Engine {scaling}"] = f"{ENGINE} --fp8-format e4m3 --fp8-recipe {scaling}"
    short = f"--global-batch-size {2 * MICRO_BATCH}"  # emulated FP4 takes up to a second for a micro-batch
    return runs | {f"O4 {fp4}": f"--opt-level O4 --fp4-recipe {fp4} {short}" for fp4 in ("nvfp4", "dge-occ")}


def _layer_jobs() -> list[Job]:
    layouts = [("7B", "gpt-7b", 1, MICRO_BATCH), ("175B TP8", "gpt-175b", 8, 1)]
    return [
        Job(f"layer {model} {name}", 20, "layers.layer", (preset, ranks, micro_batch, flags))
        for model, preset, ranks, micro_batch in layouts
        for name, flags in _HEADLINE.items()
    ]


def _expert_jobs() -> list[Job]:
    """A rank's share of Qwen3-30B-A3B's experts on one node, with as many tokens as it would receive there."""
    share = "--num-experts 16 --expert-model-parallel-size 1 --moe-router-force-load-balancing"
    return [
        Job(f"layer experts {name}", 20, "layers.layer", ("qwen3-30b-a3b", 1, 1, f"{share} {flags}"))
        for name, flags in _HEADLINE.items()
    ]


def _most_valuable_first() -> tuple[Job, ...]:
    return (
        *(Job(f"gemms {kind}", 45, "gemms.sustained", (kind,)) for kind in (*GEMM_KINDS, FAST_ACCUMULATION)),
        *(Job(f"train {name}", 30, "training.train", (flags,)) for name, flags in headline_recipes().items()),
        Job("profile speed", 20, "training.profile", (_HEADLINE[SPEED],)),
        Job("profile", 20, "training.profile", (_HEADLINE["O4"],)),
        Job("kernels", 30, "kernels.native"),
        Job("attention", 15, "gemms.attention"),
        *_layer_jobs(),
        Job("target model", 50, "training.target_model"),
    )


def stages(cpu: bool) -> list[Stage]:
    """On a CPU, the same jobs run in one process, so that PyTorch and megatron-core are imported once."""
    shards = 1 if cpu else 6
    plain = [(name, MICRO_BATCH) for name in (COMPILED, "torchao tensorwise", "torchao rowwise")]
    baselines = [
        (Job(f"train {at_micro_batch(name, count)}", 110, "baselines.train", (name, count)),)
        for name, count in [*plain, (COMPILED, LARGE_MICRO_BATCH)]
    ]
    compiled = [(Job(f"compiled kernels {i}", 100, "kernels.compiled", (i, shards)),) for i in range(shards)]
    suites = {
        "kernel": "tests/fp8/kernels",
        "library": "tests/fp8 --ignore tests/fp8/kernels",
        "trainer": "tests/fp8lm",
    }
    suites = {"table": "tests/fp8/test_gpus.py"} if cpu else {k: f"-m gpu {paths}" for k, paths in suites.items()}
    tests = [(Job(f"{name} tests", 95, "checks.tests", (chosen,)),) for name, chosen in suites.items()]
    checks = (Job("doctor", 40, "checks.doctor"),), (Job("demo", 90, "checks.demo"),)
    others = {name: flags for name, flags in recipes().items() if name not in headline_recipes()}
    rest = (
        *_expert_jobs(),
        *(Job(f"train {name}", 30, "training.train", (flags, 1)) for name, flags in others.items()),
        Job("products", 15, "kernels.products"),
        Job("largest model", 50, "training.largest_model"),
    )
    plan = [
        Stage(20, ((Job("device", 20, "checks.device"),),), needed=True),
        Stage(125, ((Job("build", 100, "checks.build", needed=True),), *baselines)),
        Stage(215, (_most_valuable_first(),)),
        Stage(110, (*tests, *checks, *compiled)),
        Stage(110, (rest,)),
        Stage(5, ((Job("loss", 600, "loss.gpt_125m"),),)),  # and all the time that is left
    ]
    if cpu:
        return [Stage(900, (tuple(replace(job, seconds=300) for stage in plan for job in stage.jobs),))]
    return plan


def selected(plan: Sequence[Stage], patterns: Sequence[str]) -> list[Stage]:
    """The jobs that match, after the check for a device. Empty if none does."""

    def matches(job: Job) -> bool:
        return any(fnmatchcase(job.name, pattern) for pattern in patterns)

    def kept(lane: tuple[Job, ...]) -> tuple[Job, ...]:
        return tuple(job for job in lane if job.name == "device" or matches(job))

    if not any(matches(job) for stage in plan for job in stage.jobs):
        return []
    return [replace(stage, lanes=tuple(map(kept, stage.lanes))) for stage in plan]
