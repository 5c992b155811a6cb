"""The facts that every kind of output is made from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

TENSORS = ("input", "weight", "output_grad", "weight_grad")
LINKS = ("gradients", "weights", "tensor", "sequence", "pipeline", "context", "experts")
FIGURES = ("snr_db", "underflow", "saturation")
EXPERT_LOSSES = ("load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss")  # Megatron's
EXPERT_FIGURES = (*EXPERT_LOSSES, "expert_imbalance", "idle_experts", "dropped_share")
PAUSES = MappingProxyType({"save-checkpoint": "save_ms", "evaluate": "evaluate_ms"})  # keys in the metrics file


@dataclass(frozen=True)
class Figures:
    """What rounding did to a tensor. The two shares are of its non-zero values."""

    snr_db: float
    underflow: float  # became zero
    saturation: float  # were clipped


@dataclass(frozen=True)
class Health:
    """Of one step, over all ranks. What is not rounded is left out."""

    layers: Mapping[str, Mapping[str, Figures]]  # by module, in forward order, and then by one of TENSORS
    links: Mapping[str, Figures]


@dataclass(frozen=True)
class ExpertFigures:
    """How one step's tokens, of all ranks, spread over the experts."""

    figures: Mapping[str, float]  # those of EXPERT_FIGURES that the run has
    load: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by layer, each expert's tokens; not in every step


@dataclass(frozen=True)
class Origin:
    """The first tensor of a step to hold a NaN or an infinity."""

    tensor: str
    ranks: tuple[int, ...]  # all on which it did
    host: str  # of the first of them


@dataclass(frozen=True)
class GpuMemory:
    """GPU memory beyond what tensors take. Each figure is the worst on any rank."""

    peak_reserved_bytes: int  # by PyTorch's caching allocator, whose pools are one for each stream
    free_device_bytes: int  # after the allocator, the CUDA context, NCCL and other processes
    allocator_retries: int  # since the last report; each waited for the device and emptied the pools


@dataclass(frozen=True)
class Timing:
    """One timer, over the ranks on which it ran."""

    min_ms: float
    max_ms: float
    max_rank: int
    by_rank: Mapping[int, float] = field(default_factory=dict)  # with --timing-log-option all


@dataclass(frozen=True)
class RankTime:
    rank: int
    host: str
    compute_ms: float  # of a step, without the waits for other ranks
    ratio: float  # to the median of its pipeline stage


@dataclass(frozen=True)
class Stragglers:
    """--straggler-minmax-count ranks at each end, the most extreme first."""

    slowest: tuple[RankTime, ...]
    fastest: tuple[RankTime, ...]


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """One logged interval. Loss, time, throughput and traffic are means over its steps, and the two counts are sums."""

    iteration: int  # steps completed, so the first report says 1 or more
    consumed_samples: int
    global_batch_size: int
    learning_rate: float
    lm_loss: float
    grad_norm: float
    step_ms: float
    tokens_per_s: float
    peak_memory_bytes: int
    wire_bytes_by_link: Mapping[str, int] = field(default_factory=dict)  # sent in one step
    loss_scale: float = 1.0
    tflops_per_gpu: float | None = None  # shown with --log-throughput
    utilisation: Mapping[str, float] = field(default_factory=dict)  # that over each dense peak of a known GPU
    skipped_iterations: int = 0
    nan_iterations: int = 0
    origins: Mapping[int, Origin] = field(default_factory=dict)  # by skipped iteration
    health: Health | None = None  # of the last step alone
    gpu_memory: GpuMemory | None = None
    # Of all ranks: "scales_repaired" under guarded scaling, "scales_clipped" under delayed scaling, or neither.
    stale_scales: Mapping[str, int] = field(default_factory=dict)
    # "lm_loss" and "grad_norm" of each step up to `iteration`, NaN for one that was not run.
    by_step: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # Of the last step, if they were measured: "grad_norm", "params_norm", "max_attention_logit" and experts' figures.
    by_layer: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    params_norm: float | None = None  # with --log-params-norm
    max_attention_logit: float | None = None
    timers: Mapping[str, Timing] = field(default_factory=dict)
    stragglers: Stragglers | None = None
    experts: ExpertFigures | None = None  # of the last step alone

    @property
    def wire_bytes(self) -> int:
        return sum(self.wire_bytes_by_link.values())

    @property
    def expert_figures(self) -> Mapping[str, float]:
        return {} if self.experts is None else self.experts.figures


@dataclass(frozen=True)
class PauseReport:
    """The time that training stood still after an iteration."""

    iteration: int
    timer: str  # one of PAUSES
    timing: Timing


@dataclass(frozen=True)
class ValidationReport:
    iteration: int
    consumed_samples: int
    loss: float
    label: str  # empty during training; "validation set" or "test set" at its end
    sets: Mapping[str, float] = field(default_factory=dict)  # the loss of each of several sets; `loss` is their mean

    def by_set(self) -> dict[str, ValidationReport]:
        """A report for each set, under the suffix of its name in Megatron's log, and this one under none."""
        return {**{f"-{name}": replace(self, loss=loss, sets={}) for name, loss in self.sets.items()}, "": self}

    @property
    def on_test_set(self) -> bool:
        return self.label.startswith("test")

    @property
    def perplexity(self) -> float:
        # Capped as in Megatron. The order of the arguments lets a NaN through.
        return math.exp(min(self.loss, 20))
