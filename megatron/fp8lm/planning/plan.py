"""What is known of a job before it runs."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from megatron.fp8lm.config.schema import ParallelConfig, RunConfig
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.cost import Work
from megatron.fp8lm.planning.reserve import Reserve

FORMAT_VERSION = 1
LINKS = ("tensor", "pipeline", "gradients", "weights")


def links_of(parallel: ParallelConfig) -> tuple[str, ...]:
    """The links that a job meters."""
    has_experts = parallel.expert_tensor_parallel_size is not None
    others = {"context": parallel.context_parallel_size > 1, "experts": has_experts and parallel.expert_ranks > 1}
    return *LINKS, *(link for link, used in others.items() if used)


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # saved for backward passes, when the most micro-batches are outstanding
    buffers: int  # all else: operands, logits, messages and caches

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        return self.state + self.activations + self.buffers


@dataclass(frozen=True)
class Stage:
    layers: int
    memory: Memory  # of its most loaded rank
    least_peak: int  # of its least loaded one
    sent: dict[str, int]  # by link: the mean over its ranks, for a step
    idle_in_pools: int = 0  # what the links' streams have reserved and do not use at the peak


@dataclass(frozen=True)
class MicroBatch:
    """Seconds for one micro-batch on one stage."""

    gpu: dict[str, float]  # by operator
    host: float
    pipeline: float

    @property
    def total(self) -> float:
        return max(sum(self.gpu.values()), self.host) + self.pipeline


@dataclass(frozen=True)
class StepTime:
    """Seconds, in parts that add up."""

    micro_batches: float  # on the slowest stage, with the messages that they wait for
    bubble: float
    exchange: float  # what computation does not hide of the data-parallel traffic, its kernels and its host time
    update: float

    @property
    def total(self) -> float:
        return self.micro_batches + self.bubble + self.exchange + self.update


@dataclass(frozen=True)
class Plan:
    config: RunConfig  # with the recipe that the device will run
    cluster: Cluster | None  # None for a run on CPUs, which has no projected time
    vocab_size: int
    parameters: int
    checkpoint_bytes: int
    stages: tuple[Stage, ...]
    time: StepTime | None
    flops_per_token: int
    notices: tuple[str, ...]
    # These four are for GPUs only.
    step_seconds_range: tuple[float, float] | None = None  # with all constants at their fast ends, and at their slow
    micro_batch: MicroBatch | None = None  # on the slowest stage
    reserve: Reserve | None = None
    work: tuple[Work, ...] = ()  # for `timing.step_time` to price under other assumptions

    @property
    def heaviest_stage(self) -> int:
        return max(range(len(self.stages)), key=lambda index: self.stages[index].memory.peak)

    @property
    def memory(self) -> Memory:
        return self.stages[self.heaviest_stage].memory

    @property
    def usable_bytes(self) -> int:
        """What is left of a GPU's memory for tensors."""
        assert self.cluster is not None and self.reserve is not None
        return max(0, self.cluster.gpu.memory_bytes - self.reserve.total)

    @property
    def fits(self) -> bool | None:
        return None if self.cluster is None else self.memory.peak <= self.usable_bytes

    @property
    def wire_bytes_by_link(self) -> dict[str, int]:
        """What all ranks send together in a step, as the metrics file counts it."""
        ranks = self.config.parallel.world_size // len(self.stages)
        return {link: ranks * sum(stage.sent[link] for stage in self.stages) for link in self.stages[0].sent}

    @property
    def tokens_per_s(self) -> float:
        assert self.time is not None
        return self.config.training.batches.largest * self.config.model.seq_length / self.time.total

    @property
    def tokens_per_s_range(self) -> tuple[float, float]:
        assert self.time is not None and self.step_seconds_range is not None
        tokens, (fast, slow) = self.tokens_per_s * self.time.total, self.step_seconds_range
        return tokens / slow, tokens / fast

    @property
    def tflops_per_gpu(self) -> float:
        return self.flops_per_token * self.tokens_per_s / self.config.parallel.world_size / 1e12

    def to_json(self) -> dict[str, Any]:
        config, parallel, wire = self.config, self.config.parallel, self.wire_bytes_by_link
        values = {
            "version": FORMAT_VERSION,
            "parameters": self.parameters,
            "peak_memory_bytes": self.memory.peak,
            "memory_bytes": asdict(self.memory),
            "heaviest_stage": self.heaviest_stage,
            "stages": [
                {
                    "layers": stage.layers,
                    "peak_memory_bytes": stage.memory.peak,
                    "least_peak_memory_bytes": stage.least_peak,
                    "memory_bytes": asdict(stage.memory),
                    "wire_bytes_per_rank": stage.sent,
                }
                for stage in self.stages
            ],
            "wire_bytes": sum(wire.values()),
            "wire_bytes_by_link": wire,
            "checkpoint_bytes": self.checkpoint_bytes,
            "opt_level": config.precision.opt_level,
            "gpus": parallel.world_size,
            "layout": {
                "tensor": parallel.tensor_model_parallel_size,
                "pipeline": parallel.pipeline_model_parallel_size,
                "virtual": parallel.virtual_pipeline_model_parallel_size,
                "data": parallel.data_parallel_size,
                "context": parallel.context_parallel_size,
                "cp_comm_type": parallel.cp_comm_type,
                "expert": parallel.expert_model_parallel_size,
                "expert_tensor": parallel.expert_tensor_parallel_size,
                "micro_batch_size": config.training.micro_batch_size,
                "global_batch_size": config.training.batches.largest,
                "recompute": config.training.recompute_granularity,
            },
            "notices": list(self.notices),
        }
        if self.cluster is None or self.time is None:
            return values | {"device": "cpu"}
        assert self.step_seconds_range and self.micro_batch and self.reserve
        cluster, each = self.cluster, self.micro_batch
        return values | {
            "device": self.cluster.gpu.key,
            "usable_memory_bytes": self.usable_bytes,
            "reserved_memory_bytes": asdict(self.reserve),
            "fits": self.fits,
            "step_ms": 1000 * self.time.total,
            "step_ms_by_part": {part: 1000 * seconds for part, seconds in asdict(self.time).items()},
            "step_ms_range": [1000 * seconds for seconds in self.step_seconds_range],
            "micro_batch_ms": {
                "gpu": {name: 1000 * each.gpu[name] for name in sorted(each.gpu, key=each.gpu.__getitem__)[::-1]},
                "host": 1000 * each.host,
                "pipeline": 1000 * each.pipeline,
            },
            "tokens_per_s": self.tokens_per_s,
            "tokens_per_s_range": list(self.tokens_per_s_range),
            "tflops_per_gpu": self.tflops_per_gpu,
            "gpus_per_node": self.cluster.gpus_per_node,
            "network_gbit_per_s": self.cluster.network_gbit_per_s,
            "assumptions": asdict(cluster.assumptions)
            | {"usable": cluster.assumptions.usable or self.usable_bytes / cluster.gpu.memory_bytes},
            "measured": list(cluster.measured),
        }
