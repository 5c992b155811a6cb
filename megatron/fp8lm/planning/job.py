"""A job as its flags give it, so that a search can try others and hand back flags that training accepts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron.fp8lm.config import RunConfig, parse
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.experts import EXPERT, EXPERT_TENSOR
from megatron.fp8lm.config.pipeline import UNEVEN
from megatron.fp8lm.errors import UserError

MOST_GPUS, MOST_REPLICAS, MOST_LAYERS = 1 << 17, 1 << 14, 1 << 11
TENSOR, PIPELINE, MICRO = "tensor_model_parallel_size", "pipeline_model_parallel_size", "micro_batch_size"
CONTEXT = "context_parallel_size"
CHUNKS = "num_virtual_stages_per_pipeline_rank"
INTERLEAVED = frozenset({CHUNKS, "num_layers_per_virtual_pipeline_stage"})


@dataclass(frozen=True)
class Job:
    flags: tuple[str, ...]
    gpus: int | None  # None for one copy of the model

    @staticmethod
    def of(flags: Sequence[str], gpus: int | None) -> Job:
        """Flags that training needs and a plan does not may be left out."""
        args, filled = Arguments(flags), []
        if args["lr"] is None and "lr" not in args.unreadable:
            filled += ["--lr", "1"]
        if args["train_iters"] is None and args["train_samples"] is None and args.readable("train_iters"):
            filled += ["--train-iters", str(10**9)]
        if not any(key.endswith("data_path") for key in (*args.given, *args.unreadable)):
            filled += ["--mock-data"]
        return Job((*flags, *filled), gpus)

    @property
    def given(self) -> frozenset[str]:
        """The keys that the user set, where a preset did not."""
        return frozenset(Arguments(self.flags).given)

    def with_flags(self, flags: str) -> Job:
        return replace(self, flags=(*self.flags, *flags.split()))

    def config(self) -> RunConfig:
        config = parse([*self.flags, "--dry-run", *(() if self.gpus is None else ("--gpus", str(self.gpus)))])
        for name, size, limit in (
            ("GPUs", config.parallel.world_size, MOST_GPUS),
            ("data-parallel ranks", config.parallel.replicas, MOST_REPLICAS),
            ("layers", config.model.num_layers, MOST_LAYERS),
        ):
            if size > limit:
                raise UserError(f"a plan covers up to {limit:,} {name}, and this job has {size:,}")
        return config

    def config_if_valid(self) -> RunConfig | None:
        try:
            return self.config()
        except UserError:
            return None


def choices(job: Job, key: str, values: Sequence[int]) -> list[str]:
    """A flag for each value, or no flag if the user has chosen."""
    return [""] if key in job.given else [f"--{key.replace('_', '-')} {value}" for value in values]


def joined(*flags: str) -> str:
    return " ".join(filter(None, flags))


def reference(job: Job) -> RunConfig:
    """The job's config, without the parts of a preset's layout that these GPUs or this batch might rule out."""
    if job.gpus is None:
        raise UserError("--search and --largest need --gpus")
    if PIPELINE not in job.given and job.given & (UNEVEN | INTERLEAVED):
        raise UserError("uneven or interleaved stages belong to one pipeline: give --pipeline-model-parallel-size too")
    experts = (EXPERT, EXPERT_TENSOR) if Arguments(job.flags)["num_experts"] else ()
    plain = joined(*(choices(job, key, [1])[0] for key in (TENSOR, PIPELINE, MICRO, *experts)))
    # Data parallelism alone may leave a batch too small for the ranks, which another layout can mend.
    return replace(job, gpus=None).with_flags(plain).config()
