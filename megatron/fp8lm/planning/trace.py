"""One step of the real trainer on one rank, with tensors that have no values, and what was seen of it.

Weights, gradients and optimizer state: the ledgers of real slots, dealt to ranks by the real placement.
"""

from __future__ import annotations

import contextlib
import gc
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch

from fp8._torch_private import FakeTensorMode
from fp8.distributed.link import Link
from fp8.fp4.gemms import Fp4Product
from fp8.fp4.matmul import Route
from fp8.optimizer.builder import OptimizerBuilder, ParameterSpec
from fp8.optimizer.muon import MuonRule
from fp8.optimizer.sharding import place
from fp8.parameter.restore import stored_parts
from fp8.parameter.state import ParameterState
from fp8.parameter.tensors import empty_parameter
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.model.parameters import Entry
from megatron.fp8lm.parallel.topology import Topology, pretend
from megatron.fp8lm.planning.cost import Cost, Tally
from megatron.fp8lm.planning.miniature import micro_batches
from megatron.fp8lm.planning.muon import MatrixUpdate, busiest_owner, trace_update
from megatron.fp8lm.planning.recorder import Outcomes, Recorder
from megatron.fp8lm.planning.stand_ins import GpuLink, MeanLink, TracedRouting, cuda_operators
from megatron.fp8lm.tokenizer.null import NullTokenizer
from megatron.fp8lm.training.dry_run import first_rank, trace_step
from megatron.fp8lm.training.experts import experts_of
from megatron.fp8lm.training.trainer import Trainer


@dataclass(frozen=True)
class Held:
    """What one tensor-parallel rank's piece of a parameter takes, before sharding."""

    name: str
    rows: int
    columns: int
    one_scale: bool  # or kept whole by Muon: either way it has one owner
    weights: int
    gradients: int
    optimizer: int
    # Of the whole parameter, without padding; all three are 0 for a tied copy.
    count: int
    saved_values: int
    saved_moments: int
    of_experts: bool = False
    muon: MatrixUpdate | None = field(default=None, compare=False)


def _unsharded(slot: ParameterState, device: torch.device) -> ParameterState:
    parameter = empty_parameter(slot.parameter.shape, slot.dtype, device, slot.storage.weight)
    spec = ParameterSpec(slot.name, parameter.shape, slot.storage, rule=slot.rule)
    return OptimizerBuilder([spec], slot.clock).state(spec, parameter)


def held_for(entry: Entry, muon: MatrixUpdate | None = None) -> Held:
    slot = entry.slot
    whole = _unsharded(slot, torch.device("meta"))
    count = math.prod(entry.partition.shape) * entry.primary
    saved = {part: held.nbytes * count // whole.parameter.numel() for part, held in stored_parts(whole).items()}
    moments = sum(saved[name] for name in whole.moments)
    return Held(
        entry.name,
        slot.rows,
        slot.columns,
        slot.one_owner,
        **whole.ledger(),
        count=count,
        saved_values=sum(saved.values()) - moments,
        saved_moments=moments,
        of_experts=entry.partition.of_experts,
        muon=muon,
    )


def _cuts(parameters: Sequence[Held], ranks: int) -> list[tuple[int, ...]]:
    return place([(held.rows, held.columns, held.one_scale) for held in parameters], ranks)


def muon_cost(parameters: Sequence[Held], ranks: int) -> Cost:
    """What Muon adds to a step, where so many data-parallel ranks share the optimizer."""
    if not any(held.muon for held in parameters):
        return Cost()
    dealt = zip(parameters, _cuts(parameters, ranks), strict=True)
    return busiest_owner([(held.muon, cut.index(held.rows)) for held, cut in dealt if held.muon], ranks)


def optimizer_shards(parameters: Sequence[Held], ranks: int) -> tuple[int, int]:
    """The bytes of masters and moments on the least and on the most loaded of the data-parallel ranks."""
    loads = np.zeros(ranks, dtype=np.int64)
    for held, cut in zip(parameters, _cuts(parameters, ranks), strict=True):
        loads += np.array(cut, dtype=np.int64) * (held.optimizer // held.rows)
    return int(loads.min()), int(loads.max())


_Kind = Literal["forward", "backward", "embedding", "update"]  # "embedding" is the end of a backward pass


@dataclass(frozen=True)
class Phase:
    peak: int  # bytes beyond the parameters' state
    outstanding: int  # micro-batches whose layers hold activations
    draining: bool  # the last backward pass has begun
    computing_peak: int = 0  # as `peak`, without what the links' streams allocated


@dataclass(frozen=True)
class Trace:
    parameters: tuple[Held, ...]
    phases: tuple[Phase, ...]
    saved: int  # what a micro-batch holds between its passes; 0 if no two were ever outstanding together
    lasting: int  # what outlives the step beside the state: caches and tables
    each: Cost  # for each micro-batch
    once: Cost
    stream_pools: int = 0  # the sum of the peaks of the links' streams
    loop_reasons: frozenset[str] = frozenset()  # why experts are not multiplied in one grouped call


@dataclass
class _Span:
    kind: _Kind
    live: int  # at its start, like the next
    spent: Cost
    peak: int = 0
    computing_peak: int = 0


class _Timeline:
    """Cuts a step at the start of each pass."""

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        self._recorder, self._meters = recorder, trainer.topology.meters()
        self.spans: list[_Span] = []
        for chunk in trainer.model.chunks:
            chunk.register_forward_pre_hook(lambda *_: self.begin("forward"))
            self._begin_at_gradient(chunk, "backward")
            if chunk.pre_process:
                self._begin_at_gradient(chunk.embedding, "embedding")
        trainer.model.core.finalize_model_grads_func = lambda *_, **__: self.begin("update")

    def _begin_at_gradient(self, module: torch.nn.Module, kind: _Kind) -> None:
        def watch(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
            output.register_hook(lambda _: self.begin(kind))

        module.register_forward_hook(watch)

    def begin(self, kind: _Kind) -> None:
        recorder = self._recorder
        if self.spans:
            self.spans[-1].peak = recorder.peak
            self.spans[-1].computing_peak = recorder.peak_by_stream[None]
        recorder.begin_pass()
        recorder.peak = recorder.live
        recorder.peak_by_stream[None] = recorder.live_by_stream[None]
        self.spans.append(_Span(kind, recorder.live, self.spent()))

    def spent(self) -> Cost:
        recorder = self._recorder
        sent: dict[str, Any] = {name: meter.sent for name, meter in self._meters.items()}
        tallies: dict[str, Any] = {"demands": Tally.of(recorder.demands), "aside": Tally.of(recorder.aside_demands)}
        return Cost(recorder.seconds, recorder.launches, aside_seconds=recorder.aside_seconds, **tallies, **sent)


def _stand_ins(topology: Topology, recorder: Recorder, gpu: Outcomes | None, **speeds: float | None) -> Topology:
    def stand_in(link: Link, name: str) -> Link:
        return MeanLink(link.group, link.meter) if gpu is None else GpuLink(link, recorder, speeds.get(name), name=name)

    named = {name: getattr(topology, name) for name in ("tensor", "context", "gradients", "weights", "tied")}
    links: dict[str, Any] = {name: stand_in(link, name) for name, link in named.items() if link is not None}
    if (experts := topology.experts) is not None:
        links["experts"] = replace(
            experts,
            tokens=stand_in(experts.tokens, "experts"),
            gradients=stand_in(experts.gradients, "gradients"),
            weights=stand_in(experts.weights, "weights"),
        )
    return replace(topology, **links)


@contextlib.contextmanager
def watched_trainer(
    config: RunConfig,
    vocab_size: int,
    stage: int,
    gpu: Outcomes | None,
    tensor_speed: float | None,
    context_speed: float | None = None,
    expert_speed: float | None = None,
) -> Iterator[tuple[Trainer, Recorder]]:
    """The first rank of a pipeline stage: on a CPU, or on a GPU with links of so many bytes a second."""
    parallel, recorder = config.parallel, Recorder(gpu)
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # so that the result does not depend on when it runs
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # each process group adds its rank to tracebacks
        device = torch.device("cpu" if gpu is None else "meta")
        topology = stack.enter_context(pretend(parallel, first_rank(parallel, stage), device))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True) if gpu is None else cuda_operators())
        stack.enter_context(recorder)
        topology = _stand_ins(topology, recorder, gpu, tensor=tensor_speed, context=context_speed, experts=expert_speed)
        trainer = Trainer(config, NullTokenizer(vocab_size), topology)
        if gpu is not None:
            for experts in experts_of(trainer.model):
                experts.forecast = TracedRouting(recorder, gpu.cluster.assumptions.imbalance)
                experts.choose_gemms(gpu.cluster.gpu)
            trainer.optimizer.load_scaling_state({})  # delayed scales, as in every step but the first
            for product in trainer.model.products().values():
                if isinstance(product, Fp4Product):
                    product.route = Route.on(gpu.cluster.gpu, has_blocks=trainer.recipe.fp4 == "nvfp4")
        yield trainer, recorder


def trace(
    config: RunConfig,
    vocab_size: int,
    stage: int,
    gpu: Outcomes | None,
    tensor_speed: float | None,
    context_speed: float | None = None,
    expert_speed: float | None = None,
) -> Trace:
    """A whole step of `watched_trainer`."""
    count = micro_batches(config)
    with watched_trainer(config, vocab_size, stage, gpu, tensor_speed, context_speed, expert_speed) as (
        trainer,
        recorder,
    ):
        timeline = _Timeline(trainer, recorder)
        with mock.patch.object(MuonRule, "step"):  # see `planning.muon`
            trace_step(trainer, count)
        timeline.begin("update")
        stream_pools = sum(size for stream, size in recorder.peak_by_stream.items() if stream is not None)
        updates = {
            slot: trace_update(_unsharded(slot, slot.device), recorder, timeline.spent)
            for slot in trainer.optimizer.slots
            if isinstance(slot.rule, MuonRule)
        }
    state = sum(trainer.optimizer.memory().values())
    *spans, end = timeline.spans
    costs = [after.spent - span.spent for span, after in zip(spans, timeline.spans[1:], strict=True)]
    backward = [index for index, span in enumerate(spans) if span.kind == "backward"]

    phases, outstanding = [], 0
    for index, span in enumerate(spans):
        outstanding += span.kind == "forward"
        phases.append(Phase(span.peak - state, outstanding, index >= backward[-1], span.computing_peak - state))
        outstanding -= span.kind == "backward"
    in_a_row = len(backward) > 1 and all(span.kind != "forward" for span in spans[backward[-2] :])
    # The middle passes are typical: the first fill caches and start the sums, and the last check and send them.
    typical = Cost()
    for kind in ("forward", "backward", "embedding"):
        if passes := [cost for span, cost in zip(spans, costs, strict=True) if span.kind == kind]:
            typical += passes[len(passes) // 2]
    each = replace(typical, gradients=0.0, weights=0.0, aside_seconds=0.0, aside=Tally())
    once = sum(costs, Cost()) - each * count
    update = sum((cost for span, cost in zip(spans, costs, strict=True) if span.kind == "update"), Cost())
    return Trace(
        parameters=tuple(held_for(entry, updates.get(entry.slot)) for entry in trainer.entries),
        phases=tuple(phases),
        saved=spans[backward[-2]].live - spans[backward[-1]].live if in_a_row else 0,
        lasting=end.live - state,
        each=each,
        once=replace(once, demands=update.demands, ends=(once - update).demands),
        stream_pools=stream_pools,
        loop_reasons=frozenset(
            each.obstacle for each in experts_of(trainer.model) if each.obstacle and gpu is not None
        ),
    )
