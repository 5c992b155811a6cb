"""Recipes: which format each GEMM, piece of state and link uses. A level is the name of one."""

from __future__ import annotations

import math
import typing
from dataclasses import asdict, dataclass, fields, replace
from types import MappingProxyType
from typing import Any, Literal

from fp8._moved import forwarding

# "native" is the model's own dtype: BF16 in mixed precision.
LinkFormat = Literal["native", "e4m3", "e5m2", "int8"]
TransferFormat = Literal["native", "e4m3", "e5m2", "int8", "int8-hadamard"]
Moment = Literal["fp32", "bf16", "fp16", "e4m3"]

# The most micro-batches that `grad="auto"` sums in one byte; docs/results.md has the measurement behind it.
ONE_BYTE_MICRO_BATCHES = 256

FP4_OPTIONS = MappingProxyType(
    {
        "dge-occ": (
            "fp4_scaling",
            "fp4_dge",
            "fp4_dge_k",
            "fp4_occ",
            "fp4_occ_alpha",
            "fp4_compensation",
            "fp4_operands",
        ),
        "nvfp4": ("fp4_hadamard", "fp4_stochastic_rounding", "fp4_four_over_six", "fp4_remove_mean"),
    }
)
FP4_SWITCHES = (("fp4_dge", "fp4_dge_k"), ("fp4_occ", "fp4_occ_alpha"), ("fp4_occ", "fp4_compensation"))


@dataclass(frozen=True)
class Recipe:
    """The defaults are O0. "fp16" state is scaled. Vectors (biases, norms) always keep FP32 state."""

    # GEMMs. "hybrid" is E4M3 with E5M2 output gradients. "auto" scaling is blockwise on Hopper, mxfp8 on Blackwell
    # and tensorwise elsewhere. "guarded" predicts one scale an operand from the last step, and casts again whatever
    # that scale does not suit; its weights are stored in blocks. The last three fields belong to delayed scaling.
    product: Literal["native", "e4m3", "hybrid"] = "native"
    scaling: Literal["auto", "blockwise", "tensorwise", "delayed", "guarded", "mxfp8"] = "auto"
    cache_transpose: bool = False  # keep the transposed FP8 weight for a step: one more byte a parameter
    margin: int = 0
    amax_history_len: int = 16
    amax_compute_algo: Literal["max", "most_recent"] = "max"

    # State. A weight is all-gathered as it is stored. "auto" gradients are E4M3 for up to ONE_BYTE_MICRO_BATCHES
    # micro-batches a step and BF16 beyond. "residual" and "none" make the one-byte weight the master.
    weight: Literal["native", "e4m3"] = "native"
    grad: Literal["auto", "fp32", "bf16", "e4m3"] = "fp32"
    master: Literal["fp32", "fp16", "residual", "none"] = "fp32"
    exp_avg: Moment = "fp32"
    exp_avg_sq: Moment = "fp32"
    activations: Literal["native", "e4m3"] = "native"  # what norms and activation functions save

    # Embeddings and the output layer. Their masters and moments follow the fields above, except that a native
    # weight keeps an FP16 master where those ask for "residual" or "none". "int8" has 1x128 blocks under any scaling.
    embedding_weight: Literal["native", "e4m3", "int8"] = "native"
    embedding_grad: Literal["fp32", "bf16"] = "fp32"
    head_product: Literal["native", "fp8"] = "native"

    # Links. With sequence parallelism `sequence_link` carries what `tensor_link` carries without it.
    grad_link: Literal["fp32", "bf16", "e4m3"] = "fp32"
    grad_reduce: Literal["all-to-all", "autoscale"] = "all-to-all"
    tensor_link: LinkFormat = "native"
    sequence_link: LinkFormat = "native"
    pipeline_link: LinkFormat = "native"

    # FP4 GEMMs in the linear layers, in place of `product`. FP4_OPTIONS says which recipe the others belong to.
    fp4: Literal["off", "dge-occ", "nvfp4"] = "off"
    fp4_scaling: Literal["vector", "tensor"] = "vector"
    fp4_dge: bool = True
    fp4_dge_k: float = 5.0
    fp4_occ: bool = True
    fp4_occ_alpha: float = 0.99
    fp4_compensation: bool = True
    fp4_hadamard: bool = True
    fp4_stochastic_rounding: bool = True

    # The link between context-parallel ranks: attention's inputs, its output, and their gradients.
    context_link: LinkFormat = "native"

    # The link to other ranks' experts: tokens out, outputs back, and then the gradients of each, in reverse.
    dispatch_fwd_link: TransferFormat = "native"
    combine_fwd_link: TransferFormat = "native"
    combine_bwd_link: TransferFormat = "native"
    dispatch_bwd_link: TransferFormat = "native"

    # False runs the weight-gradient GEMM in the model's dtype. The forward and input-gradient GEMMs stay FP8.
    fp8_wgrad: bool = True

    # More of FP4. `fp4_operands` leaves one operand in FP8, as the paper's ablations do.
    fp4_operands: Literal["both", "weights", "inputs"] = "both"
    fp4_four_over_six: bool = False
    fp4_remove_mean: bool = False

    # The momentum of matrices that Muon updates. "auto" is int8 where `exp_avg` is one byte, and else the same.
    momentum: Literal["auto", "fp32", "bf16", "fp16", "e4m3", "int8"] = "auto"

    def __post_init__(self) -> None:
        for name, allowed in choices().items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}: choose from {', '.join(allowed)}")
        if not 0 <= self.margin <= 16:
            raise ValueError(f"margin is {self.margin}: it counts powers of two, from 0 to 16")
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len is {self.amax_history_len}: it must be at least 1")
        if self.scaling != "delayed":
            for field in fields(self):
                delayed_only = field.name in ("margin", "amax_history_len", "amax_compute_algo")
                if delayed_only and getattr(self, field.name) != field.default:
                    raise ValueError(f"{field.name} has an effect only with scaling 'delayed'")
        if self.product == "native":
            if self.scaling == "delayed" or self.cache_transpose or self.head_product == "fp8":
                raise ValueError("delayed scaling, cache_transpose and head_product need product 'e4m3' or 'hybrid'")
            if self.scaling in ("guarded", "mxfp8"):
                raise ValueError(f"scaling {self.scaling!r} is a kind of FP8 GEMM: it needs product 'e4m3'")
            if self.scaling != "auto" and "e4m3" not in (self.weight, self.embedding_weight):
                raise ValueError(f"scaling {self.scaling!r} has no effect without FP8 GEMMs or FP8 weights")
        if self.scaling == "mxfp8" and self.product == "hybrid":
            raise ValueError("scaling 'mxfp8' multiplies E4M3 alone: use product 'e4m3'")
        if self.master in ("residual", "none") and self.weight != "e4m3":
            raise ValueError(f"master {self.master!r} needs weight 'e4m3'")
        if self.grad_reduce == "autoscale" and self.grad_link != "e4m3":
            raise ValueError("grad_reduce 'autoscale' needs grad_link 'e4m3'")
        if not self.fp8_wgrad and not self.multiplies_in_fp8:
            raise ValueError("fp8_wgrad has an effect only with FP8 GEMMs")
        self._check_fp4()

    def _check_fp4(self) -> None:
        changed = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        for owner, options in FP4_OPTIONS.items():
            if self.fp4 != owner and (stray := sorted(changed.intersection(options))):
                raise ValueError(f"{stray[0]} has an effect only with fp4 {owner!r}")
        for switch, option in FP4_SWITCHES:
            if option in changed and switch in changed:
                raise ValueError(f"{option} has no effect without {switch}")
        idle = {"weights": ("fp4_occ", "fp4_occ_alpha", "fp4_compensation"), "inputs": ("fp4_dge", "fp4_dge_k")}
        if stray := sorted(changed.intersection(idle.get(self.fp4_operands, ()))):
            raise ValueError(f"{stray[0]} has no effect with fp4_operands {self.fp4_operands!r}")
        if not 1 <= self.fp4_dge_k < math.inf:
            raise ValueError(
                f"fp4_dge_k is {self.fp4_dge_k}: it must be at least 1, which is the straight-through rule"
            )
        if not 0.5 < self.fp4_occ_alpha < 1:
            raise ValueError(f"fp4_occ_alpha is {self.fp4_occ_alpha}: it is a quantile, above 0.5 and below 1")
        for_fp8 = self.product == "hybrid" or self.scaling == "delayed" or self.cache_transpose
        if self.fp4 != "off" and self.scaling in ("guarded", "mxfp8") and not self.multiplies_in_fp8:
            raise ValueError(f"scaling {self.scaling!r} is for FP8 GEMMs, which fp4 replaces")
        if self.fp4 != "off" and for_fp8 and not self.multiplies_in_fp8:
            raise ValueError("product 'hybrid', delayed scaling and cache_transpose are for FP8, which fp4 replaces")

    @property
    def blockwise(self) -> bool:
        """Whether operands have block scales. `hardware.resolve` replaces "auto" where they cannot."""
        return self.scaling in ("auto", "blockwise", "mxfp8")

    @property
    def blockwise_weights(self) -> bool:
        """Whether FP8 weights are stored in 128x128 blocks, and not under one scale."""
        return self.scaling not in ("tensorwise", "delayed")

    @property
    def predicts_scales(self) -> bool:
        """Whether operands' scales come from earlier steps."""
        return self.scaling in ("delayed", "guarded")

    @property
    def scaling_name(self) -> str:
        """`scaling`, with what "auto" means once `hardware.resolve` has left it."""
        return "blockwise" if self.scaling == "auto" else self.scaling

    @property
    def multiplies_in_fp8(self) -> bool:
        """Whether any layer uses `product`. With FP4 only the output layer can."""
        return self.product != "native" and (self.fp4 == "off" or self.head_product == "fp8")

    @property
    def momentum_format(self) -> str:
        """`momentum`, with "auto" settled."""
        if self.momentum != "auto":
            return self.momentum
        return "int8" if self.exp_avg == "e4m3" else self.exp_avg

    def without_fp4(self) -> Recipe:
        """The recipe whose GEMMs FP4 has replaced. It stores everything alike."""
        return Recipe(**{name: value for name, value in asdict(self).items() if not name.startswith("fp4")})

    @staticmethod
    def for_level(level: str, **overrides: Any) -> Recipe:
        """The recipe that a level names, with any of its parts replaced."""
        if level not in LEVELS:
            raise ValueError(f"unknown level {level!r}: choose from {', '.join(LEVELS)}")
        return Recipe(**{**LEVELS[level], **overrides})

    def for_micro_batches(self, count: int) -> Recipe:
        """This recipe with `grad="auto"` settled for steps of up to `count` micro-batches on each rank."""
        if self.grad != "auto":
            return self
        return replace(self, grad="e4m3" if count <= ONE_BYTE_MICRO_BATCHES else "bf16")


def choices() -> dict[str, tuple[str, ...]]:
    """The allowed values of each of a recipe's named choices."""
    hints = typing.get_type_hints(Recipe)
    return {name: typing.get_args(hint) for name, hint in hints.items() if typing.get_origin(hint) is Literal}


_O1 = {"product": "e4m3", "weight": "e4m3", "grad": "auto", "embedding_grad": "bf16", "grad_link": "e4m3"}
_O2 = {**_O1, "master": "fp16", "exp_avg": "e4m3", "exp_avg_sq": "fp16"}
_O3 = {**_O2, "embedding_weight": "int8", "tensor_link": "e4m3", "sequence_link": "e4m3", "pipeline_link": "int8"}
_O3 |= {"context_link": "int8", "dispatch_fwd_link": "e4m3", "combine_bwd_link": "e4m3"}
_O3 |= {"combine_fwd_link": "int8-hadamard", "dispatch_bwd_link": "int8-hadamard"}
_O4 = {**_O3, "master": "residual", "exp_avg_sq": "e4m3", "activations": "e4m3"}
LEVELS = MappingProxyType({"O0": {}, "O1": _O1, "O2": _O2, "O3": _O3, "O4": _O4})

__getattr__ = forwarding(__name__)
