"""What traced work asks of the GPU, the host and the links, before any assumption is applied.

Times are at the vendor's quoted peaks. `Prices` turns them into projected seconds under one set of assumptions, so
one trace serves a range.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.planning.assumptions import Assumptions
from megatron.fp8lm.planning.cluster import Cluster

# What limits an operator's arithmetic. The GEMMs are named as their constants are. "flash" is attention that only
# FlashAttention can take, whichever backend SDPA would choose.
Unit = Literal[
    "none",
    "bf16",
    "fp8",
    "tiles_by_squares",
    "tiles_by_tiles",
    "mxfp8",
    "grouped_bf16",
    "grouped_fp8",
    "attention",
    "flash",
]


class Launch(NamedTuple):
    """One operator that runs on the GPU. Its three times are seconds, and the longest counts once priced."""

    name: str
    memory: float
    unit: Unit = "none"
    arithmetic: float = 0.0
    instructions: float = 0.0
    tiny_kernels: int = 0  # that the same call launches after its main one


class Collective(NamedTuple):
    """The host's call of NCCL."""

    name: str


class Transfer(NamedTuple):
    """A tensor-, context- or expert-parallel message that the computation waits for."""

    seconds: float
    collectives: int
    meanwhile: tuple[Launch, ...]  # queued between its start and the wait
    link: str = "tensor"


class Wait(NamedTuple):
    """The host reads a value from the GPU, and so cannot run ahead past this point."""

    since_last: tuple[Launch | Collective | Transfer, ...]  # in order, from the last wait or the start of the pass


Demand = Launch | Collective | Transfer | Wait


class Tally(dict[Demand, float]):
    """How often each demand occurs. Differences between traces make the counts fractional."""

    @staticmethod
    def of(demands: Iterable[Demand]) -> Tally:
        return Tally(Counter(demands))

    def count(self, kind: type[Demand]) -> float:
        return sum(times for demand, times in self.items() if isinstance(demand, kind))

    def __add__(self, other: Tally) -> Tally:
        total = self | {demand: self.get(demand, 0.0) + times for demand, times in other.items()}
        return Tally({demand: times for demand, times in total.items() if times})

    def __mul__(self, factor: float) -> Tally:
        return Tally({demand: times * factor for demand, times in self.items()})


@dataclass(frozen=True)
class Cost:
    """Demands, and the mean bytes that a rank sends on each link.

    `seconds`, `launches` and `aside_seconds` sum all of those up, as `Recorder` prices them. A plan prices anew.
    """

    seconds: float = 0.0
    launches: float = 0.0
    tensor: float = 0.0
    pipeline: float = 0.0
    gradients: float = 0.0
    weights: float = 0.0
    aside_seconds: float = 0.0
    demands: Tally = field(default_factory=Tally)
    aside: Tally = field(default_factory=Tally)  # the demands of the gradient and weight links, on their own streams
    ends: Tally = field(default_factory=Tally)  # what a step's first and last micro-batches do more, or less
    context: float = 0.0  # bytes, as for the other links
    experts: float = 0.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> Cost:
        return Cost(*(value * factor for value in vars(self).values()))

    def __sub__(self, other: Cost) -> Cost:
        return self + other * -1


@dataclass(frozen=True)
class Work:
    """A pipeline stage's step."""

    each: Cost  # for each micro-batch
    once: Cost
    buckets: float
    of_experts: float = 0.0  # the share of the gradients' and weights' bytes that goes among the experts' replicas


REFERENCE_TOKENS = 2048  # the sequence for which `Assumptions.attention` is given


def attention_share(config: RunConfig, cluster: Cluster, *, flash: bool = False) -> float:
    """Of the BF16 peak. From Hopper on PyTorch chooses cuDNN, which is much faster there, unless it is ruled out."""
    assumed, tokens = cluster.assumptions, config.model.seq_length
    ramp = (1 + assumed.attention_tokens / REFERENCE_TOKENS) / (1 + assumed.attention_tokens / tokens)
    flash = flash or config.model.attention_backend == "flash" or config.training.deterministic_mode
    return assumed.attention * ramp * (assumed.flash if flash and cluster.gpu.capability >= (9, 0) else 1)


@dataclass(frozen=True)
class Prices:
    assumed: Assumptions
    attention: float  # its share of the peak
    latency: float = 0.0  # of a tensor-parallel collective, in seconds
    context_latency: float = 0.0
    flash: float | None = None  # FlashAttention's share, where that is not `attention`
    expert_latency: float = 0.0

    @staticmethod
    def of(config: RunConfig, cluster: Cluster) -> Prices:
        parallel = config.parallel
        return Prices(
            cluster.assumptions,
            attention_share(config, cluster),
            latency=cluster.latency(parallel.tensor_model_parallel_size),
            context_latency=cluster.latency(parallel.context_parallel_size, cluster.context_ranks_in_node(parallel)),
            flash=attention_share(config, cluster, flash=True),
            expert_latency=cluster.latency(parallel.expert_ranks),
        )

    def _share(self, unit: Unit) -> float:
        if unit in ("none", "attention"):
            return self.attention
        if unit == "flash":
            return self.flash or self.attention
        if unit in ("grouped_bf16", "grouped_fp8"):
            return self.assumed.grouped * (self.assumed.bf16 if unit == "grouped_bf16" else self.assumed.fp8)
        constant: float = getattr(self.assumed, unit)
        return constant if unit in ("bf16", "fp8") else constant * self.assumed.fp8

    def launch(self, launch: Launch) -> float:
        assumed, floor = self.assumed, self.assumed.kernel_us / 1e6
        bounds = launch.memory / assumed.memory, launch.instructions / assumed.issue, floor
        seconds = max(launch.arithmetic / self._share(launch.unit), *bounds)
        if launch.tiny_kernels:  # a guard's, the last of which now and then has work to do
            seconds += launch.tiny_kernels * floor + seconds * assumed.repairs * assumed.repair_cost
        return seconds

    def transfer(self, transfer: Transfer) -> float:
        """The part that the computation waits for."""
        latency = {"context": self.context_latency, "experts": self.expert_latency}.get(transfer.link, self.latency)
        seconds = transfer.collectives * latency + transfer.seconds / self.assumed.links
        return seconds - self.assumed.overlap * min(seconds, sum(map(self.launch, transfer.meanwhile)))

    def idle(self, wait: Wait) -> tuple[float, float]:
        """The seconds that the GPU and the host stand idle before a wait. No kernel starts before it is queued."""
        host = gpu = working = 0.0
        for demand in wait.since_last:
            if isinstance(demand, Collective):
                host += self.assumed.collective_host_us / 1e6
                continue
            seconds = self.transfer(demand) if isinstance(demand, Transfer) else self.launch(demand)
            host += isinstance(demand, Launch) * self.assumed.launch_us / 1e6
            gpu = max(gpu, host) + seconds
            working += seconds
        end = max(gpu, host)
        return end - working, end - host

    def by_operator(self, demands: Tally) -> dict[str, float]:
        """The GPU's seconds. GEMMs go by their kind, messages by their link, and what waits cost it is "idle"."""
        seconds: dict[str, float] = defaultdict(float)
        for demand, times in demands.items():
            if isinstance(demand, Transfer):
                seconds[f"{demand.link}_link"] += times * self.transfer(demand)
            elif isinstance(demand, Wait):
                seconds["idle"] += times * self.idle(demand)[0]
            elif isinstance(demand, Launch):
                names = {"none": demand.name, "attention": "attention", "flash": "attention"}
                seconds[names.get(demand.unit, f"gemm_{demand.unit}")] += times * self.launch(demand)
        return dict(seconds)

    def gpu(self, demands: Tally) -> float:
        return sum(self.by_operator(demands).values())

    def host(self, demands: Tally) -> float:
        launches, collectives = demands.count(Launch), demands.count(Collective)
        waiting = sum(times * self.idle(demand)[1] for demand, times in demands.items() if isinstance(demand, Wait))
        return waiting + (launches * self.assumed.launch_us + collectives * self.assumed.collective_host_us) / 1e6

    def busy(self, cost: Cost) -> float:
        """The host runs ahead of the GPU, so the slower of the two sets the pace."""
        return max(self.gpu(cost.demands), self.host(cost.demands))


def reference_seconds(demands: Iterable[Demand], cluster: Cluster) -> float:
    """The GPU's time apart from any job: attention is at its reference rate, and messages have no latency."""
    return Prices(cluster.assumptions, cluster.assumptions.attention).gpu(Tally.of(demands))
